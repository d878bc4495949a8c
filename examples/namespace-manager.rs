// Gives each namespace a ServiceAccount named `deployer`, and restores it when it is deleted.

use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use operator_runtime::prelude::*;

const PROVIDED: &str = "namespaces.example.com/provided";

#[on::reconcile(plannable)]
async fn provide(
    namespace: &Namespace,
    accounts: Children<ServiceAccount>,
    edit: Edit,
    events: Events,
) -> Result<()> {
    let was_deleted = accounts.list().is_empty() && namespace.annotations().contains_key(PROVIDED);
    let metadata = json!({"name": "deployer", "namespace": namespace.name_any()});
    accounts.sync([serde_json::from_value(json!({"metadata": metadata}))?]).await?;
    edit.annotation(PROVIDED, "true");
    if was_deleted {
        events.warning(
            "AccountRestored",
            "the ServiceAccount deployer was deleted, and has been restored",
        );
    }
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("namespaces.example.com").cli().await
}
