//! The command `check-crds`: tells whether this release's CRDs can replace the installed CRDs
//! without the loss of stored data. The Helm chart runs the command before a rollback.

use serde_json::json;

use super::{CommandContext, Report, cannot};
use crate::{Error, commands::manifests::crds_if_any, crd_losses, net::in_a_pod};

/// The advice that goes with each CRD that would lose data.
const KEEP_INSTALLED: &str =
    "To keep that data, deploy this release with the CRD that is installed";
/// The advice that is added when the command fails in a pod, as it does in the chart's rollback
/// hook. Helm leaves the stopped rollback pending, and refuses to upgrade until that has ended.
const AFTER_A_STOPPED_ROLLBACK: &str = "If this stops a `helm rollback`, Helm leaves that as pending. \
                                        To end it, roll back to the revision that is deployed.\n";

pub(crate) async fn run(context: &CommandContext) -> Result<Report, Error> {
    let mut text = String::new();
    let mut problems = Vec::new();
    for crd in crds_if_any(&context.config)? {
        let action = format!("check the CRD {}", crd.name);
        match crd_losses::find(&context.api, &crd).await.map_err(cannot(action))? {
            None => text += &format!("The CRD {} is safe to apply.\n", crd.name),
            Some(loss) => {
                let why = loss.explain(KEEP_INSTALLED);
                text += &format!("The CRD {} must not be applied: {why}.\n", crd.name);
                problems.push(json!({"crd": crd.name, "message": why}));
            }
        }
    }
    let needs_attention = !problems.is_empty();
    if needs_attention && in_a_pod() {
        text += AFTER_A_STOPPED_ROLLBACK;
    }
    Ok(Report { text, json: json!({"problems": problems}), needs_attention })
}
