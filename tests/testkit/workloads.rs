//! The testkit's stand-in for the kubelet, and `require_ready` on what it writes.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{ConfigMap, Pod},
};
use operator_runtime::Readiness;
use operator_tests::*;

fn workload<K: serde::de::DeserializeOwned>(kind: &str) -> K {
    let pod = json!({
        "containers": [{"name": "main", "image": "app"}],
        "restartPolicy": (kind == "Job").then_some("Never"),
    });
    let spec = match kind {
        "Pod" => pod,
        "Job" => json!({"template": {"spec": pod}}),
        _ => {
            json!({
                "serviceName": "c",
                "selector": {"matchLabels": {"kind": kind}},
                "template": {"metadata": {"labels": {"kind": kind}}, "spec": pod},
            })
        }
    };
    serde_json::from_value(json!({"metadata": {"name": "c"}, "spec": spec})).unwrap()
}

#[on::reconcile]
async fn serve(
    _parent: &ConfigMap,
    deployments: Children<Deployment>,
    sets: Children<StatefulSet>,
    daemons: Children<DaemonSet>,
    pods: Children<Pod>,
    jobs: Children<Job>,
) -> Result<()> {
    require_ready(&deployments.apply(workload("Deployment")).await?)?;
    require_ready(&sets.apply(workload("StatefulSet")).await?)?;
    require_ready(&daemons.apply(workload("DaemonSet")).await?)?;
    require_ready(&pods.apply(workload("Pod")).await?)?;
    require_ready(&jobs.apply(workload("Job")).await?)
}

fn operator() -> Operator {
    Operator::new("workloads.example.com").module(module_path!())
}

async fn last_error(harness: &Harness) -> String {
    harness.settle().await.unwrap();
    harness.calls().pop().unwrap().error.unwrap_or_default()
}

const PARENT: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: parent}}";

#[tokio::test]
async fn become_ready_by_themselves() {
    let harness = Harness::builder().run_workloads().given(PARENT).start(operator).await.unwrap();
    assert_eq!(last_error(&harness).await, "");
    assert!(Readiness::of(&harness.get::<Pod>("c-0").await.unwrap()).is_ready());
}

#[tokio::test]
async fn fail_and_succeed_step_by_step() {
    let harness = Harness::builder().given(PARENT).start(operator).await.unwrap();
    let workloads = harness.workloads();
    assert_says!(last_error(&harness).await, "Deployment c is not ready");
    workloads.fail::<Deployment>("c", "no such image").await.unwrap();
    assert_says!(last_error(&harness).await, "Deployment c has failed", "no such image");
    workloads.succeed::<Deployment>("c").await.unwrap();
    workloads.fail::<StatefulSet>("c", "no disk").await.unwrap();
    assert_says!(last_error(&harness).await, "StatefulSet c is not ready: 0 of 1 pods are ready");
    workloads.succeed::<StatefulSet>("c").await.unwrap();
    workloads.fail::<DaemonSet>("c", "no device").await.unwrap();
    assert_says!(last_error(&harness).await, "DaemonSet c is not ready: 0 of 1");
    workloads.succeed::<DaemonSet>("c").await.unwrap();
    workloads.fail::<Pod>("c", "it exits").await.unwrap();
    assert_says!(last_error(&harness).await, "Pod c has failed", "CrashLoopBackOff");
    workloads.succeed::<Pod>("c").await.unwrap();
    workloads.fail::<Job>("c", "the schema is locked").await.unwrap();
    assert_says!(last_error(&harness).await, "Job c has failed", "the schema is locked");
    assert_says!(workloads.succeed::<Job>("c").await.unwrap_err(), "has ended the other way");
    assert!(!workloads.step().await.unwrap());
    assert_says!(workloads.succeed::<ConfigMap>("parent").await.unwrap_err(), "is no workload");
}
