//! Runs a throwaway PostgreSQL for each `Database`, as for previews and tests: a Deployment and a
//! Service that heal, a health check, and upgrades that survive a crash.

use std::time::Duration;

use k8s_openapi::{
    api::{apps::v1::Deployment, batch::v1::Job, core::v1::Service},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use operator_runtime::prelude::*;

const QUOTA_GIB: u32 = 1000;
const UPGRADING: &str = "db.example.com/upgrading";

/// A PostgreSQL server. Its password is the key `password` of the Secret with the same name.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Database", namespaced, status = "DatabaseStatus")]
#[kube(printcolumn = r#"{"name": "Version", "type": "string", "jsonPath": ".status.version"}"#)]
#[kube(printcolumn = r#"{"name": "Endpoint", "type": "string", "jsonPath": ".status.endpoint"}"#)]
struct DatabaseSpec {
    /// The most that it may store, in GiB.
    size: u32,
    /// The tag of the `postgres` image.
    #[serde(default = "default_version")]
    version: String,
}

fn default_version() -> String {
    "17.5".into()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
struct DatabaseStatus {
    endpoint: Option<String>,
    /// The size that has been granted.
    size: Option<u32>,
    /// The version that runs. It follows `spec.version` once the upgrade's checks have passed.
    version: Option<String>,
    healthy: Option<bool>,
    conditions: Option<Vec<Condition>>,
}

fn granted_size(db: &Database) -> Result<Option<u32>> {
    ensure!(db.spec.size <= QUOTA_GIB, Permanent::new(format!("size is over the quota of {QUOTA_GIB} GiB")));
    Ok(Some(db.spec.size))
}

#[on::create]
async fn provision(db: &Database, events: Events) -> Result<DatabaseStatus> {
    let size = granted_size(db)?;
    let endpoint = format!("{}.{}.svc:5432", db.name_any(), db.namespace().unwrap_or_default());
    events.normal("Provisioned", &endpoint);
    Ok(DatabaseStatus {
        endpoint: Some(endpoint),
        size,
        version: Some(db.spec.version.clone()),
        ..Default::default()
    })
}

#[on::update(field = "spec.size", retries = 5, backoff = "2s")]
async fn resize(db: &Database, diff: Diff, events: Events) -> Result<DatabaseStatus> {
    let size = granted_size(db)?;
    diff.iter().for_each(|change| events.normal("Resized", format!("{change:?}")));
    Ok(DatabaseStatus { size, ..Default::default() })
}

#[on::update(field = "spec.version", deadline = "1h", finally = end_upgrade)]
async fn upgrade(
    db: &Database,
    steps: Steps,
    jobs: Children<Job>,
    attempt: Attempt,
    edit: Edit,
) -> Result<DatabaseStatus> {
    edit.annotation(UPGRADING, &db.spec.version);
    for (step, script) in [
        ("connect", "pg_isready"),
        ("checkpoint", "psql -c CHECKPOINT"),
        ("rehearse", "pg_dumpall >/dev/null"),
    ] {
        let name = format!("{step}-{}", attempt.idempotency_key());
        steps.run(step, run_job(db, &jobs, &name, script)).await?;
    }
    Ok(DatabaseStatus { version: Some(db.spec.version.clone()), ..Default::default() })
}

/// Runs however the upgrade ended.
async fn end_upgrade(_db: &Database, jobs: Children<Job>, edit: Edit) -> Result<()> {
    edit.remove_annotation(UPGRADING);
    jobs.sync([]).await.map(drop)
}

async fn run_job(db: &Database, jobs: &Children<Job>, name: &str, script: &str) -> Result<()> {
    let env = json!([{"name": "PGHOST", "value": db.name_any()}, {"name": "PGUSER", "value": "postgres"}, password(db, "PGPASSWORD")]);
    let container = json!({"name": "step", "image": format!("postgres:{}", db.spec.version), "command": ["sh", "-c", script], "env": env});
    let spec = json!({"backoffLimit": 0, "template": {"spec": {"restartPolicy": "Never", "containers": [container]}}});
    let job = jobs.apply(serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?).await?;
    let status = job.status.unwrap_or_default();
    ensure!(status.failed.unwrap_or(0) == 0, Permanent::new(format!("the Job {name} failed")));
    ensure!(
        status.succeeded > Some(0),
        Waiting::new(format!("the Job {name} is running")).after(Duration::from_secs(2))
    );
    Ok(())
}

#[on::reconcile(condition = "Ready")]
async fn serve(db: &Database, deployments: Children<Deployment>, services: Children<Service>) -> Result<()> {
    let Some(DatabaseStatus { size: Some(size), version: Some(version), .. }) = &db.status else {
        bail!(Waiting::new("it is not provisioned yet"));
    };
    let (metadata, labels) = (json!({"name": db.name_any()}), json!({"db.example.com/name": db.name_any()}));
    let container = json!({
        "name": "postgres",
        "image": format!("postgres:{version}"),
        "env": [password(db, "POSTGRES_PASSWORD")],
        "readinessProbe": {"exec": {"command": ["pg_isready"]}},
        "resources": {"limits": {"ephemeral-storage": format!("{size}Gi")}},
    });
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": template});
    deployments.apply(serde_json::from_value(json!({"metadata": metadata, "spec": spec}))?).await?;
    let spec = json!({"selector": labels, "ports": [{"port": 5432}]});
    services.apply(serde_json::from_value(json!({"metadata": metadata, "spec": spec}))?).await?;
    Ok(())
}

#[on::timer(interval = "10s")]
async fn check_health(_db: &Database, deployments: Children<Deployment>) -> DatabaseStatus {
    let ready = deployments
        .list()
        .into_iter()
        .any(|deployment| deployment.status.and_then(|status| status.ready_replicas) > Some(0));
    DatabaseStatus { healthy: Some(ready), ..Default::default() }
}

#[on::delete]
async fn retire(db: &Database, services: Children<Service>, events: Events) -> Result<()> {
    // Clients are cut off first; the garbage collector takes the rest.
    for service in services.list() {
        services.delete(&service).await?;
    }
    events.normal("Retired", format!("{} no longer takes connections", db.name_any()));
    Ok(())
}

fn password(db: &Database, variable: &str) -> serde_json::Value {
    json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": db.name_any(), "key": "password"}}})
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("db.example.com").crd::<Database>().cli().await
}
