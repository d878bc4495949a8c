//! Runs `cargo test`, and repeats why each failed test failed as the last thing that is printed.
//!
//! Cargo prints a failure when the test's target ends, and then goes on with the other targets. A
//! CI service that keeps only the end of the output would show none of the failures.

use std::{
    io::{self, BufRead, BufReader, IsTerminal, Write},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use xtask::cargo;

/// The repetition is short, so that several failures fit into the end of a log.
const LINES_PER_TEST: usize = 4;
const CHARACTERS_PER_LINE: usize = 200;

/// Fails if cargo fails, with the start of each failed test's message.
pub fn run_tests(cargo_test: &mut Command) -> Result<()> {
    if io::stdout().is_terminal() {
        // A person can scroll back, and a pipe would turn off the colours.
        return cargo::run(cargo_test);
    }
    let mut cargo = cargo_test.stdout(Stdio::piped()).spawn().context("cannot run cargo")?;
    let pipe = cargo.stdout.take().context("cannot read cargo's output")?;
    let mut output = String::new();
    for line in BufReader::new(pipe).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?));
        io::stdout().write_all(line.as_bytes())?;
        output += &line;
    }
    let status = cargo.wait().context("cannot wait for cargo")?;
    ensure!(status.success(), "cargo failed with {status}{}", summary(&output));
    Ok(())
}

/// The name and the message of each failed test in cargo's `output`.
fn summary(output: &str) -> String {
    let mut summary = String::new();
    // What a failed test has printed follows the line `---- NAME stdout ----`.
    for section in output.split("\n---- ").skip(1) {
        let Some((test, printed)) = section.split_once(" stdout ----\n") else { continue };
        summary += &format!("\n{test}:");
        for line in message(test, printed) {
            let start: String = line.chars().take(CHARACTERS_PER_LINE).collect();
            summary += &format!("\n    {start}");
        }
    }
    summary
}

/// The first lines of the panic or the error that ended `test`.
fn message<'a>(test: &str, printed: &'a str) -> Vec<&'a str> {
    let lines: Vec<_> = printed.lines().filter(|line| !line.is_empty()).collect();
    let own_thread = format!("thread '{test}' ");
    // A handler may panic on purpose on the test's thread, so only the last panic is the failure.
    let start =
        lines.iter().rposition(|line| line.starts_with(&own_thread) || line.starts_with("Error: "));

    let mut message = Vec::new();
    // A doc test that does not compile has no panic, and begins with the compiler's error.
    for line in lines.into_iter().skip(start.unwrap_or(0)).take(LINES_PER_TEST) {
        if follows_a_message(line) {
            break;
        }
        message.push(line.strip_prefix(&own_thread).unwrap_or(line));
    }
    message
}

/// Whether `line` begins a backtrace, an operator's log, or the list of the failed tests.
fn follows_a_message(line: &str) -> bool {
    let beginnings = ["stack backtrace:", "note: run with", "--- ", "failures:"];
    beginnings.iter().any(|beginning| line.starts_with(beginning))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_has_what_ended_each_test_and_no_log() {
        let output = "
failures:

---- a::panics stdout ----

thread 'a::panics' (7) panicked at a.rs:1:1:
on purpose

thread 'a::panics' (7) panicked at a.rs:2:1:
waited in vain
note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace
--- the end of the operator's log
INFO running

---- b::returns stdout ----
a line of its own
Error: refused

failures:
    a::panics
    b::returns
";
        let expected = "
a::panics:
    (7) panicked at a.rs:2:1:
    waited in vain
b::returns:
    Error: refused";
        assert_eq!(summary(output), expected);
    }
}
