//! Jobs that the real controllers run, and clean up the moment that they may.

use k8s_openapi::api::{batch::v1::Job, core::v1::ConfigMap};
use operator_tests::{
    node::{PATIENCE, images},
    *,
};

use crate::BUILDING;

const IMAGE: &str = "once:1";

fn job(name: &str) -> Result<Job> {
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "c", "image": IMAGE}]});
    let spec = json!({"ttlSecondsAfterFinished": 0, "template": {"spec": pod}});
    Ok(serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?)
}

#[on::reconcile(labels = "schema")]
async fn migrate(_map: &ConfigMap, jobs: Children<Job>, edit: Edit) -> Result<()> {
    jobs.once("17", job("migration")?).await?;
    edit.annotation("migrated", "yes");
    Ok(())
}

#[on::timer(cron = "0 0 1 1 *", labels = "schema")]
async fn back_up(
    _map: &ConfigMap,
    attempt: Attempt,
    jobs: Children<Job>,
    edit: Edit,
) -> Result<()> {
    jobs.history(2).once(attempt.idempotency_key(), job("backup")?).await?;
    edit.annotation("backed-up", "yes");
    Ok(())
}

async fn scenario(harness: &Harness) -> Result<()> {
    let has = |key| move |map: &ConfigMap| map.annotations().contains_key(key);
    harness
        .apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: db, labels: {schema: a}}}")
        .await?;
    harness.until("db", has("migrated")).await?;
    harness.advance(Duration::from_hours(366 * 24)).await?;
    harness.until("db", has("backed-up")).await?;
    let jobs = harness.objects::<Job>();
    let are_gone = async || jobs.list().await.ok()?.is_empty().then_some(());
    Ok(until_within(PATIENCE, "the Jobs to be cleaned up", are_gone).await?)
}

#[tokio::test]
async fn no_fault_repeats_or_loses_a_job_with_a_ttl_of_zero() {
    let _no_build = BUILDING.read().await;
    images::script(IMAGE, "exit 0").unwrap();
    let operator = || Operator::new(OPERATOR).module(module_path!());
    let builder = Harness::builder().context("node").patience(PATIENCE);
    builder.explore(operator, scenario).await.unwrap();
}
