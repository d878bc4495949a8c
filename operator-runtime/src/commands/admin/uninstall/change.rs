//! What `uninstall` has removed from each object, and the report of all of it.

use serde::{Serialize, Serializer};
use serde_json::json;

use super::Options;
use crate::commands::admin::{Report, table};

/// What was removed from one object, or would be in a dry run. It is one row of the report.
#[derive(Serialize)]
pub(super) struct Change {
    pub(super) namespace: Option<String>,
    /// `kind/name`
    pub(super) object: String,
    pub(super) removes: Vec<Removed>,
    /// The object is terminating and this change removes our finalizer from it, so its delete
    /// handlers will never run.
    #[serde(rename = "deleting")]
    pub(super) skips_delete_handlers: bool,
    /// Why the write failed, if it did.
    pub(super) error: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Removed {
    Finalizer,
    Record,
    /// A whole webhook configuration.
    Webhooks,
}

impl Removed {
    fn name(self) -> &'static str {
        match self {
            Self::Finalizer => "finalizer",
            Self::Record => "record",
            Self::Webhooks => "webhooks",
        }
    }
}

impl Serialize for Removed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// Makes the command's report from `changes`. `refusal` is given only in a dry run, and says why
/// the real run would be refused.
pub(super) fn report(changes: &[Change], options: &Options<'_>, refusal: Option<String>) -> Report {
    let mut text = if changes.is_empty() {
        "There is nothing to remove.\n".into()
    } else {
        let rows = changes.iter().map(|change| row(change, options)).collect();
        table::render(["NAMESPACE", "OBJECT", "WHAT", "RESULT"], rows)
    };
    let failed = changes.iter().filter(|change| change.error.is_some()).count();
    if failed > 0 {
        let total = changes.len();
        text += &format!("\n{failed} of {total} failed. Mend the cause, and run this again.\n");
    }
    if let Some(refusal) = &refusal {
        text += &format!("\nWithout --dry-run this would be refused, since {refusal}.\n");
    }
    let json = json!({"dryRun": options.dry_run, "refused": refusal, "changes": changes});
    Report { text, json, needs_attention: failed > 0 }
}

fn row(change: &Change, options: &Options<'_>) -> [String; 4] {
    let removed = if options.dry_run { "would be removed" } else { "removed" };
    let result = match &change.error {
        Some(error) => format!("FAILED: {error}"),
        None if change.skips_delete_handlers => {
            format!("{removed}; the object goes without its delete handlers")
        }
        None => removed.to_owned(),
    };
    let what: Vec<_> = change.removes.iter().map(|part| part.name()).collect();
    let namespace = change.namespace.clone().unwrap_or_default();
    [namespace, change.object.clone(), what.join(", "), result]
}
