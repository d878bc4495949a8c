//! The `database` example with a real PostgreSQL.

use std::path::Path;

use operator_tests::{
    node::{PATIENCE, Release, TestNamespace, images},
    *,
};

const IMAGE: &str = "local.test/database:1";
pub const EXPORTER: &str = "prometheuscommunity/postgres-exporter:v0.17.1";
pub const POSTGRES: &str = "postgres:17.5";
pub const DATABASES: &str = "/apis/example.com/v1/namespaces/NS/databases";
const PODS: &str = "/api/v1/namespaces/NS/pods";

/// A pod with psql, which logs in as the Database's documentation says.
async fn start_client(namespace: &TestNamespace, endpoint: &str) {
    let password = json!({"secretKeyRef": {"name": "orders", "key": "password"}});
    let (host, port) = endpoint.split_once(':').unwrap();
    let container = json!({
        "name": "client",
        "image": POSTGRES,
        "command": ["sleep", "100000"],
        "env": [
            {"name": "PGHOST", "value": host},
            {"name": "PGPORT", "value": port},
            {"name": "PGCONNECT_TIMEOUT", "value": "5"},
            {"name": "PGPASSWORD", "valueFrom": password},
        ],
    });
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 1});
    namespace.pods().create(json!({"metadata": {"name": "client"}, "spec": spec})).await.unwrap();
    namespace.until(PODS, "client", is_ready).await;
}

async fn query(namespace: &TestNamespace, sql: &str) -> Result<String, String> {
    let psql = ["exec", "client", "--", "psql", "--tuples-only", "--no-align", "--command", sql];
    Ok(namespace.try_kubectl(&psql).await?.trim().to_owned())
}

/// The operator that is installed by its chart handles every namespace, so no other test of this
/// example may run meanwhile.
pub async fn alone() -> tokio::sync::MutexGuard<'static, ()> {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    TURN.lock().await
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

#[tokio::test]
async fn serves_a_query_and_keeps_its_rows_through_a_deleted_pod_and_a_bad_image() {
    let _alone = alone().await;
    let binary = Path::new(env!("CARGO_BIN_EXE_database"));
    images::operator(IMAGE, binary).unwrap();
    images::postgres(POSTGRES).unwrap();
    images::idle(EXPORTER).unwrap();
    let release = Release::install(binary, IMAGE).await;
    let namespace = TestNamespace::new().await;
    namespace
        .kubectl(&["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/database.yaml")])
        .await;
    let database = namespace.until(DATABASES, "orders", is_ready).await;

    start_client(&namespace, database["status"]["endpoint"].as_str().unwrap()).await;
    let migrated = "SELECT count(*) FROM pg_extension WHERE extname = 'pgcrypto'";
    assert_eq!(query(&namespace, migrated).await.unwrap(), "1");
    query(&namespace, "CREATE TABLE orders AS SELECT generate_series(1, 1000) AS id")
        .await
        .unwrap();

    let old = namespace.pods().get("orders-0").await.unwrap().unwrap();
    namespace.pods().delete("orders-0").await.unwrap();
    let is_new = |pod: &Value| pod["metadata"]["uid"] != old["metadata"]["uid"] && is_ready(pod);
    namespace.until(PODS, "orders-0", is_new).await;
    // The Service follows the pod a moment later.
    let sum = async || query(&namespace, "SELECT count(*), sum(id) FROM orders").await.ok();
    assert_eq!(until_within(PATIENCE, "an answer", sum).await.unwrap(), "1000|500500");
    namespace.until(DATABASES, "orders", is_ready).await;

    // With `RollingUpdate`, the controller would never replace the crashing pod.
    images::script("postgres:crashing", "exit 1").unwrap();
    let databases = namespace.at(DATABASES);
    databases.patch("orders", json!({"spec": {"version": "crashing"}})).await.unwrap();
    let crashes =
        |db: &Value| condition(db, "Ready")["message"].to_string().contains("CrashLoopBackOff");
    namespace.until(DATABASES, "orders", crashes).await;
    databases.patch("orders", json!({"spec": {"version": "17.5"}})).await.unwrap();
    namespace.until(DATABASES, "orders", is_ready).await;
    assert_eq!(until_within(PATIENCE, "an answer", sum).await.unwrap(), "1000|500500");

    restore_a_scheduled_dump(&namespace).await;
    assert_eq!(sum().await.unwrap(), "1000|500500");
    assert_eq!(release.errors().await, [""; 0]);
    release.uninstall().await;
}

/// Waits for a backup, drops the table, and restores the dump that the status names.
async fn restore_a_scheduled_dump(namespace: &TestNamespace) {
    let databases = namespace.at(DATABASES);
    let backup = json!({"schedule": "*/5 * * * * *", "timeZone": "Asia/Kathmandu", "keep": 10});
    databases.patch("orders", json!({"spec": {"backup": backup}})).await.unwrap();
    let has_backup = |db: &Value| db["status"]["lastBackup"].is_string();
    let database = namespace.until(DATABASES, "orders", has_backup).await;
    databases.patch("orders", json!({"spec": {"backup": null}})).await.unwrap();
    query(namespace, "DROP TABLE orders").await.unwrap();

    let jobs = namespace.at("/apis/batch/v1/namespaces/NS/jobs").list().await.unwrap();
    let mut pods = jobs.iter().map(|job| job["spec"]["template"]["spec"].clone());
    let mut pod = pods.find(|pod| pod["containers"][0]["name"] == "dump").unwrap();
    let dump = format!("/backups/{}.dump", database["status"]["lastBackup"].as_str().unwrap());
    pod["containers"][0]["command"] = json!(["pg_restore", "--dbname=postgres", dump]);
    namespace.pods().create(json!({"metadata": {"name": "restore"}, "spec": pod})).await.unwrap();
    namespace.until(PODS, "restore", |pod| pod["status"]["phase"] == "Succeeded").await;
}
