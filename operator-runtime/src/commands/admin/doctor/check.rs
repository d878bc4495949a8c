//! The result of one check of `doctor`, and the report of all checks.
//!
//! The text lists only the warnings and the failures. The JSON lists every check.

use serde::Serialize;
use serde_json::json;

use super::Options;
use crate::commands::admin::{Report, table};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// The operator can run, but a person should know. It does not change the exit code.
    Warning,
    Failed,
}

#[derive(Serialize)]
pub(super) struct Check {
    /// What was checked, such as `login` or a permission.
    #[serde(rename = "check")]
    pub(super) subject: String,
    result: Verdict,
    /// What was found.
    pub(super) detail: String,
    /// What to do. Every failed check has a fix, and no other check has one.
    fix: Option<String>,
}

impl Check {
    pub(super) fn passed(subject: impl ToString, detail: impl ToString) -> Self {
        Self {
            subject: subject.to_string(),
            result: Verdict::Ok,
            detail: detail.to_string(),
            fix: None,
        }
    }

    pub(super) fn warning(subject: impl ToString, detail: impl ToString) -> Self {
        Self { result: Verdict::Warning, ..Self::passed(subject, detail) }
    }

    pub(super) fn failed(
        subject: impl ToString,
        detail: impl ToString,
        fix: impl ToString,
    ) -> Self {
        let fix = Some(fix.to_string());
        Self { result: Verdict::Failed, fix, ..Self::passed(subject, detail) }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.result == Verdict::Failed
    }
}

/// The fixes of the failed checks. A fix that consecutive checks share is listed once, as when ten
/// permissions are missing and one command grants them all.
pub(super) fn fixes(checks: &[Check]) -> Vec<&str> {
    let mut fixes: Vec<_> = checks.iter().filter_map(|check| check.fix.as_deref()).collect();
    fixes.dedup();
    fixes
}

pub(super) fn report(checks: &[Check], options: &Options<'_>) -> Report {
    let mut passed = Vec::new();
    let mut rows = Vec::new();
    for check in checks {
        match check.result {
            Verdict::Ok => passed.push(check),
            Verdict::Warning => rows.push(row("warning", check)),
            Verdict::Failed => rows.push(row("FAILED", check)),
        }
    }

    let mut text = String::new();
    if !rows.is_empty() {
        text += &table::render(["RESULT", "CHECK", "DETAIL"], rows);
        text.push('\n');
    }
    // The login is checked first, and a failed login ends the run. So if any check has passed, the
    // first such check is the login, whose detail names the user.
    if let Some(login) = passed.first() {
        text += &format!("{} checks passed, as {}.\n", passed.len(), login.detail);
        if let Some(user) = options.user {
            text += &format!("The permissions are those of {user}.\n");
        }
    }
    let failed = checks.iter().filter(|check| check.has_failed()).count();
    if failed > 0 {
        text += &format!("{failed} of {} checks failed. To fix that:\n", checks.len());
        for fix in fixes(checks) {
            text += &format!("  {fix}\n");
        }
    }
    Report { text, json: json!({"ok": failed == 0, "checks": checks}), needs_attention: failed > 0 }
}

fn row(result: &str, check: &Check) -> [String; 3] {
    [result.to_owned(), check.subject.clone(), check.detail.clone()]
}
