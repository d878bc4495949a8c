use k8s_openapi::api::core::v1::ServiceAccount;
use operator_runtime::prelude::*;

// In your crate this is `mod database;`. Here is a part of what kopium writes there.
mod database {
    use kube::CustomResource;
    use serde::{Deserialize, Serialize};

    #[derive(CustomResource, Serialize, Deserialize, Clone, Debug, Default)]
    #[kube(group = "example.com", version = "v1", kind = "Database", plural = "databases")]
    #[kube(namespaced, status = "DatabaseStatus", schema = "disabled")]
    pub struct DatabaseSpec {
        pub size: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub version: Option<String>,
    }

    #[derive(Serialize, Deserialize, Clone, Debug, Default)]
    pub struct DatabaseStatus {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub conditions: Option<Vec<k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition>>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub endpoint: Option<String>,
    }
}
use database::{Database, DatabaseSpec};

/// Orders a Database for a ServiceAccount, and notes there where it is.
#[on::reconcile(labels = "needs-database")]
async fn order(account: &ServiceAccount, databases: Children<Database>, edit: Edit) -> Result<()> {
    let wanted =
        Database::new(&account.name_any(), DatabaseSpec { size: 10, ..Default::default() });
    let database = databases.apply(wanted).await?;
    require_ready(&database)?;
    edit.annotation(
        "example.com/database",
        database.status.and_then(|it| it.endpoint).unwrap_or_default(),
    );
    Ok(())
}

fn operator() -> Operator {
    Operator::new("orders.example.com")
}
