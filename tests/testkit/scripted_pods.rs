//! `builder.pods(..)`: pods that take their time, which `advance` makes pass.

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod},
};
use kube::api::DeleteParams;
use operator_testkit::PodBehavior;
use operator_tests::{
    workloads::{claim_template, workload},
    *,
};

use super::controllers::{come_to_rest, edit, pod_states};

/// Far more than the real time that a test takes, which counts too.
const HOUR: Duration = Duration::from_secs(3600);

async fn scripted(behavior: PodBehavior, kind: &str, mut spec: Value) -> Harness {
    spec["template"]["spec"]["terminationGracePeriodSeconds"] = HOUR.as_secs().into();
    let builder = Harness::builder().control_plane(ControlPlane::shared().unwrap());
    let harness =
        builder.pods(move |_| behavior).prepare(|| Operator::new(OPERATOR)).await.unwrap();
    harness.apply(&workload(kind, spec).to_string()).await.unwrap();
    come_to_rest(&harness).await;
    harness
}

async fn read_job(harness: &Harness) -> Value {
    harness.objects::<Job>().get("w").await.unwrap().unwrap()
}

#[tokio::test]
async fn a_pod_takes_its_time_to_become_ready_and_to_go() {
    let harness = scripted(PodBehavior::ReadyAfter(HOUR), "Deployment", json!({})).await;
    harness.advance(HOUR / 2).await.unwrap();
    assert_eq!(pod_states(&harness).await, ["app:1 unready"]);
    harness.advance(HOUR / 2).await.unwrap();
    assert_eq!(pod_states(&harness).await, ["app:1 ready"]);

    let deployments = Api::<Deployment>::namespaced(harness.client(), harness.namespace());
    deployments.delete("w", &DeleteParams::foreground()).await.unwrap();
    harness.advance(HOUR / 2).await.unwrap();
    assert_eq!(pod_states(&harness).await.len(), 1);
    assert!(deployments.get_opt("w").await.unwrap().is_some());
    harness.advance(HOUR / 2).await.unwrap();
    assert_eq!(pod_states(&harness).await, [""; 0]);
    assert!(deployments.get_opt("w").await.unwrap().is_none());
}

#[tokio::test]
async fn a_parallel_set_that_grows_back_in_time_keeps_its_claim() {
    let spec = json!({
        "podManagementPolicy": "Parallel",
        "volumeClaimTemplates": [claim_template(json!({}))],
        "persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"},
    });
    let harness = scripted(PodBehavior::Ready, "StatefulSet", spec).await;
    let uid = async || harness.get::<PersistentVolumeClaim>("data-w-0").await.unwrap().uid();
    let before = uid().await;
    for replicas in [0, 1] {
        edit::<StatefulSet>(&harness, json!({"replicas": replicas})).await;
        come_to_rest(&harness).await;
    }
    harness.advance(HOUR).await.unwrap();
    assert_eq!(uid().await, before);
}

#[tokio::test]
async fn a_job_counts_a_pod_that_has_been_deleted() {
    let spec = json!({"completions": 2, "completionMode": "Indexed"});
    let harness = scripted(PodBehavior::ReadyAfter(HOUR), "Job", spec).await;
    harness.advance(HOUR).await.unwrap();
    let pods = harness.objects::<Pod>();
    let first = pods.list().await.unwrap().remove(0);
    assert_eq!(first["status"]["phase"], "Succeeded");
    pods.delete(first["metadata"]["name"].as_str().unwrap()).await.unwrap();
    harness.advance(HOUR).await.unwrap();
    let job = read_job(&harness).await;
    assert_eq!(condition(&job, "Complete")["status"], "True");
    assert_eq!(job["status"]["completedIndexes"], "0,1");
}

#[tokio::test]
async fn one_advance_past_both_the_end_of_a_job_and_its_deadline_keeps_their_order() {
    for (deadline, ending) in [(HOUR * 2, "Complete"), (HOUR / 2, "Failed")] {
        let spec = json!({"activeDeadlineSeconds": deadline.as_secs()});
        let harness = scripted(PodBehavior::ReadyAfter(HOUR), "Job", spec).await;
        harness.advance(HOUR * 3).await.unwrap();
        assert_eq!(condition(&read_job(&harness).await, ending)["status"], "True");
    }
}

#[tokio::test]
async fn a_job_with_endless_retries_backs_off() {
    let harness = scripted(PodBehavior::CrashLoop, "Job", json!({"backoffLimit": i32::MAX})).await;
    assert_eq!(read_job(&harness).await["status"]["failed"], 7);
    harness.advance(HOUR).await.unwrap();
    assert_eq!(read_job(&harness).await["status"]["failed"], 8);
}

#[tokio::test]
async fn a_job_that_goes_as_soon_as_it_ends_can_be_made_to_fail() {
    let builder = Harness::builder().control_plane(ControlPlane::shared().unwrap());
    let harness = builder.run_workloads().prepare(|| Operator::new(OPERATOR)).await.unwrap();
    let job = workload("Job", json!({"ttlSecondsAfterFinished": 0})).to_string();
    let failing = harness.workloads().fail::<Job>("w", "the schema is locked");
    let (failed, applied) = tokio::join!(biased; failing, harness.apply(&job));
    applied.unwrap();
    failed.unwrap();
}
