//! The exit codes of an operator's binary, beside 0 for success and 1 for an error. Scripts and CI
//! jobs depend on them.

use std::process::ExitCode;

use crate::Error;

/// The arguments are wrong.
pub(super) const USAGE: u8 = 2;
/// The command ran, but found a problem or a change, or refused to act.
pub(super) const NEEDS_ATTENTION: u8 = 3;
/// `plan` found no change, but could not predict everything.
pub(super) const UNPREDICTED: u8 = 4;
/// A second signal has cut the shutdown short. A shell reports the same code after Ctrl-C.
pub(super) const INTERRUPTED: u8 = 130;

/// Prints `error` on stderr, and returns the code 1.
pub(super) fn print_error(error: &Error) -> ExitCode {
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
