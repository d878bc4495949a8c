//! Shows that a long step, such as a download, is still going on and has not hung.
//!
//! The SDK's xtask compiles this file too, so it uses only the standard library.

use std::{
    io::{IsTerminal, Write, stderr},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_secs(10);

/// Prints "still `doing`" every ten seconds, until the returned guard is dropped.
///
/// The guard is one end of a channel on which nothing is ever sent. Dropping it closes the channel,
/// which ends the thread that prints.
#[must_use]
pub fn report(doing: &'static str) -> Sender<()> {
    let (guard, channel) = mpsc::channel();
    let began = Instant::now();
    thread::spawn(move || print_until_closed(&channel, doing, began));
    guard
}

fn print_until_closed(channel: &Receiver<()>, doing: &str, began: Instant) {
    // On a terminal, the line replaces the step's own progress bar.
    let erase_line = if stderr().is_terminal() { "\r\x1b[K" } else { "" };
    while channel.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        let seconds = began.elapsed().as_secs();
        // The test runner would capture `eprintln!`, and show the line only after a failure.
        let _ = writeln!(stderr(), "{erase_line}... still {doing} ({seconds} s)");
    }
}
