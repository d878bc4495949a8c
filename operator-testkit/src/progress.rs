//! Shows that a long step is still going on. The SDK's xtask compiles this file too.

use std::{
    io::{IsTerminal, Write, stderr},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_secs(10);

/// Prints "still `doing`" every ten seconds, until the result is dropped.
#[must_use]
pub fn report(doing: &'static str) -> Sender<()> {
    let ((guard, dropped), began) = (mpsc::channel(), Instant::now());
    thread::spawn(move || {
        // On a terminal, this takes the place of the step's own progress bar.
        let erase_line = if stderr().is_terminal() { "\r\x1b[K" } else { "" };
        while dropped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, which the test harness captures.
            let _ = writeln!(
                stderr(),
                "{erase_line}... still {doing} ({} s)",
                began.elapsed().as_secs()
            );
        }
    });
    guard
}
