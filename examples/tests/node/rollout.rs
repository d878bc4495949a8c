//! A bad release of the `database` example, on eight real PostgreSQL servers.

use operator_tests::{
    node::{OperatorProcess, PATIENCE, TestNamespace, images},
    *,
};

use crate::database::{DATABASES, EXPORTER, POSTGRES, alone, is_ready};

const BROKEN_EXPORTER: &str = "local.test/exporter:broken";
const COUNT: usize = 8;
const AT_ONCE: usize = 3;

/// Waits until this many Databases have a condition of this type and reason, and returns their names.
async fn until_count(
    namespace: &TestNamespace,
    count: usize,
    kind: &str,
    reason: &str,
) -> Vec<String> {
    let matching = async || {
        let mut databases = namespace.at(DATABASES).list().await.unwrap();
        databases.retain(|database| condition(database, kind)["reason"] == reason);
        let names = databases.iter().map(|it| it["metadata"]["name"].as_str().unwrap().to_owned());
        (databases.len() == count).then(|| names.collect())
    };
    until_within(PATIENCE * 2, &format!("{count} times {kind} {reason}"), matching).await.unwrap()
}

/// The UID of each Database's pod, and how often its containers have restarted.
async fn pods_of(namespace: &TestNamespace, names: &[String]) -> Vec<Value> {
    let mut pods = Vec::new();
    for name in names {
        let pod = namespace.pods().get(&format!("{name}-0")).await.unwrap().unwrap();
        assert!(is_ready(&pod), "{pod}");
        let containers = pod["status"]["containerStatuses"].as_array().unwrap();
        let restarts: Vec<_> = containers.iter().map(|it| &it["restartCount"]).collect();
        pods.push(json!([pod["metadata"]["uid"], restarts]));
    }
    pods
}

#[tokio::test]
async fn a_crashing_release_breaks_three_of_eight_and_halts_and_the_rollback_heals_them() {
    let _alone = alone().await;
    images::postgres(POSTGRES).unwrap();
    images::idle(EXPORTER).unwrap();
    images::broken(BROKEN_EXPORTER).unwrap();
    let namespace = TestNamespace::new().await;
    let mut operator = OperatorProcess::start(&namespace, env!("CARGO_BIN_EXE_database")).await;
    for index in 0..COUNT {
        let metadata = json!({"name": format!("db{index}")});
        let database = json!({
            "apiVersion": "example.com/v1",
            "kind": "Database",
            "metadata": metadata,
            "spec": {"size": 1},
        });
        namespace.at(DATABASES).create(database).await.unwrap();
    }
    let all = until_count(&namespace, COUNT, "Ready", "Succeeded").await;
    let before = pods_of(&namespace, &all).await;

    let timeout = ("OPERATOR_RESTART_TIMEOUT", "20s");
    operator.release(&[("EXPORTER_IMAGE", BROKEN_EXPORTER), timeout]).await;
    let spared = until_count(&namespace, COUNT - AT_ONCE, "RestartPending", "Halted").await;
    assert_eq!(until_count(&namespace, COUNT - AT_ONCE, "Ready", "Succeeded").await, spared);

    operator.release(&[("EXPORTER_IMAGE", EXPORTER)]).await;
    until_count(&namespace, COUNT, "Ready", "Succeeded").await;
    until_count(&namespace, 0, "RestartPending", "Halted").await;
    let after = pods_of(&namespace, &all).await;
    for (index, name) in all.iter().enumerate() {
        assert_eq!(after[index] == before[index], spared.contains(name), "{name}");
    }
    // Another test installs the chart, and Helm takes over no CRD that it has not made.
    namespace.kubectl(&["delete", "crd", "databases.example.com"]).await;
}
