//! The text that a crash test prints: its progress, and the report of a run that went wrong.
//!
//! Each *run* plays the test's scenario with one fault, which its [`FaultPoint`] names.
//!
//! The user docs quote these reports, so a change of their wording changes the docs too.

use std::{fmt::Display, io::Write as _};

use super::{
    outcome::Outcome,
    point::{FaultPoint, Mishap},
    write::{StableNames, Write},
};

/// The environment variable that names the one fault point to try.
pub(super) const REPLAY_VARIABLE: &str = "OPERATOR_TESTKIT_REPLAY";
const MAX_ITEMS_SHOWN: usize = 10;
const MAX_WRITES_SHOWN: usize = 30;
/// How many of the writes that are shown may come before the fault.
const MAX_WRITES_BEFORE_FAULT: usize = 10;

/// The name of the running test, which the test runner gives to the test's thread. A test that runs
/// on the main thread has no such name.
fn test_name() -> Option<String> {
    match std::thread::current().name() {
        None | Some("main") => None,
        Some(name) => Some(name.to_owned()),
    }
}

/// Prints a line at once. The test runner would capture `eprintln!` until the test has ended.
pub(super) fn progress(text: impl Display) {
    let line = format!("{}: {text}\n", test_name().as_deref().unwrap_or("explore"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Puts each item on a new, indented line, to follow a colon. A long list ends in "and 3 more".
pub(super) fn list(items: &[String]) -> String {
    let mut text = String::new();
    for item in items.iter().take(MAX_ITEMS_SHOWN) {
        text.push_str("\n  ");
        text.push_str(item);
    }
    if items.len() > MAX_ITEMS_SHOWN {
        text.push_str(&format!("\n  and {} more", items.len() - MAX_ITEMS_SHOWN));
    }
    text
}

/// The report of a run that went wrong: its fault point, what is wrong (`findings`), the writes
/// around the fault, and the command that replays the run. `stable` has the objects whose names are
/// the same in each run; any other name is shown as `*`.
pub(super) fn failure(
    point: &FaultPoint,
    findings: &[String],
    run: &Outcome,
    stable: &StableNames,
) -> String {
    let unreached =
        if run.has_reached_fault() { "" } else { " (the run failed before it came to that)" };
    let findings = list(findings);
    let writes = writes_around_fault(point, run, stable);
    format!("With {point}{unreached}:{findings}\n{writes}\n{}", how_to_replay(point))
}

/// The last line of a report. `run` is a fault point or an edit.
pub(super) fn how_to_replay(run: impl Display) -> String {
    let quoted = run.to_string().replace('\'', r"'\''");
    // With no name, the command runs every test.
    let test = test_name().unwrap_or_default();
    format!("To replay it: {REPLAY_VARIABLE}='{quoted}' cargo test {test}")
}

/// A line for each of the last of `writes`, with the objects' real names.
pub(super) fn last_writes(writes: &[Write]) -> String {
    let names = writes.iter().map(|write| write.object.clone()).collect();
    let lines =
        writes.iter().enumerate().skip(writes.len().saturating_sub(MAX_WRITES_BEFORE_FAULT));
    lines
        .map(|(index, write)| {
            format!("\n  {}: {}", write.author, write.name(&writes[..index], &names))
        })
        .collect::<Vec<_>>()
        .concat()
}

/// A heading, and a line for each write near the fault.
fn writes_around_fault(point: &FaultPoint, run: &Outcome, stable: &StableNames) -> String {
    let mut lines = Vec::new();
    for (index, write) in run.writes.iter().enumerate() {
        let name = write.name(&run.writes[..index], stable);
        lines.push(format!("\n  {}: {name}", write.author));
    }
    let mut first_shown = 0;
    if let Some(position) = run.writes_before_fault {
        first_shown = position.saturating_sub(MAX_WRITES_BEFORE_FAULT);
        // A late watch lasts for the whole run, so it has no place among the writes.
        if point.mishap != Mishap::LateWatch {
            lines.insert(position, "\n  -- the fault --".into());
        }
    }
    let is_excerpt = first_shown > 0 || lines.len() > MAX_WRITES_SHOWN;
    let heading = if is_excerpt { "Some of its writes" } else { "Its writes" };
    let shown: String = lines.into_iter().skip(first_shown).take(MAX_WRITES_SHOWN).collect();
    format!("{heading}:{shown}")
}
