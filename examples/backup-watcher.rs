// Follows Velero's backups, with no Rust type for them. It runs as it is under a kubeconfig with
// short-lived credentials, such as EKS's, and waits if Velero is not installed yet.

use operator_runtime::prelude::*;

#[on::resume("velero.io", "v1", "backups", plannable)]
#[on::create("velero.io", "v1", "backups", plannable)]
async fn seen(backup: &DynamicObject) {
    tracing::info!("following the backup {}", backup.name_any());
}

// A notification would go here. This handler is not `plannable`, so `plan` would never send it.
#[on::field("velero.io", "v1", "backups", field = "status.phase")]
async fn finished(backup: &DynamicObject, events: Events) {
    match backup.data["status"]["phase"].as_str() {
        Some("Completed") => events.normal("BackupCompleted", "the backup is complete"),
        Some(phase) if phase.contains("Failed") => {
            events.warning("BackupFailed", format!("the backup is {phase}"))
        }
        _ => {}
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("backups.example.com").cli().await
}
