//! Runs the short commands that set up the node.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs a command to its end, and returns its standard output. An error has its standard error.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let ended = command.stdin(Stdio::null()).output();
    let ended = ended.with_context(|| format!("cannot run {program}"))?;
    let arguments: Vec<_> = command.get_args().map(|word| word.to_string_lossy()).collect();
    ensure!(
        ended.status.success(),
        "`{program} {}` failed with {}: {}",
        arguments.join(" "),
        ended.status,
        String::from_utf8_lossy(&ended.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&ended.stdout).into())
}

/// A command from words that are separated by spaces. No shell reads them.
pub(super) fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Runs [`command`] to its end.
pub(super) fn run(line: &str) -> Result<String> {
    output(&mut command(line))
}
