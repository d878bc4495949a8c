//! What an exploration says: its progress, and its findings.

use std::{fmt::Display, io::Write as _};

use super::{
    outcome::Outcome,
    point::{FaultPoint, Mishap},
    write::StableNames,
};

pub(super) const REPLAY: &str = "OPERATOR_TESTKIT_REPLAY";
const FINDINGS_SHOWN: usize = 10;
const WRITES_SHOWN: usize = 30;

/// The test runner names each test's thread after it.
fn test_name() -> Option<String> {
    std::thread::current().name().filter(|name| *name != "main").map(Into::into)
}

/// Past the test runner's capture, which would hold it back until the end.
pub(super) fn progress(text: impl Display) {
    let line = format!("{}: {text}\n", test_name().unwrap_or("explore".into()));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub(super) fn list(findings: &[String]) -> String {
    let more =
        findings.len().checked_sub(FINDINGS_SHOWN + 1).map(|more| format!("and {} more", more + 1));
    findings
        .iter()
        .take(FINDINGS_SHOWN)
        .cloned()
        .chain(more)
        .map(|finding| format!("\n  {finding}"))
        .collect()
}

pub(super) fn failure(
    point: &FaultPoint,
    findings: &[String],
    run: &Outcome,
    stable: &StableNames,
) -> String {
    let mut lines: Vec<_> = (run.writes.iter().enumerate())
        .map(|(index, write)| {
            let who = if write.is_scenarios { "scenario" } else { "operator" };
            format!("\n  {who}: {}", write.name(&run.writes[..index], stable))
        })
        .collect();
    let struck_at = run.struck_at.unwrap_or_default();
    if point.mishap != Mishap::HeldWatch && run.struck_at.is_some() {
        lines.insert(struck_at, "\n  -- the fault --".into());
    }
    let first = struck_at.saturating_sub(WRITES_SHOWN / 3);
    let writes: String = lines.iter().skip(first).take(WRITES_SHOWN).map(String::as_str).collect();
    let which =
        if first > 0 || lines.len() > WRITES_SHOWN { "Some of its writes" } else { "Its writes" };
    let unreached =
        if run.struck_at.is_none() { " (the run failed before it came to that)" } else { "" };
    format!(
        "With {point}{unreached}:{}\n{which}:{writes}\nTo replay it: {REPLAY}='{point}' cargo \
         test {}",
        list(findings),
        test_name().unwrap_or_default()
    )
}
