use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::Condition};
use operator_runtime::prelude::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Migration",
    namespaced,
    status = "MigrationStatus"
)]
struct MigrationSpec {
    image: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
struct MigrationStatus {
    completed: Option<String>,
    conditions: Option<Vec<Condition>>,
}

#[on::reconcile(condition = "Ready", replace, plannable)]
async fn migrate(migration: &Migration, jobs: Children<Job>) -> Result<MigrationStatus> {
    let image = &migration.spec.image;
    let pod =
        json!({"restartPolicy": "Never", "containers": [{"name": "migrate", "image": image}]});
    let job =
        json!({"metadata": {"name": migration.name_any()}, "spec": {"template": {"spec": pod}}});
    require_ready(&jobs.recreating().apply(serde_json::from_value(job)?).await?)?;
    // From here on, the Job has completed.
    Ok(MigrationStatus { completed: Some(image.clone()), conditions: None })
}

fn operator() -> Operator {
    Operator::new("migrations.example.com").crd::<Migration>()
}
