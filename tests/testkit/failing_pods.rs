//! Which pods a failure covers, and for how long.

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::Pod,
};
use operator_tests::{workloads::with_image, *};

use super::controllers::{come_to_rest, edit, pod_states, running};

#[tokio::test]
async fn a_failure_after_a_new_image_spares_the_old_pods() {
    let harness = running("StatefulSet", json!({"replicas": 3})).await;
    edit::<StatefulSet>(&harness, with_image("app:2")).await;
    harness.workloads().fail::<StatefulSet>("w", "it exits").await.unwrap();
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:1 ready", "app:1 ready", "app:2 unready"]);

    harness.workloads().succeed::<StatefulSet>("w").await.unwrap();
    assert_eq!(pod_states(&harness).await, ["app:2 ready"; 3]);
}

#[tokio::test]
async fn a_failure_covers_later_templates_and_ends_with_a_rollback() {
    let harness = running("Deployment", json!({})).await;
    edit::<Deployment>(&harness, with_image("app:2")).await;
    harness.workloads().fail::<Deployment>("w", "it exits").await.unwrap();
    edit::<Deployment>(&harness, with_image("app:3")).await;
    come_to_rest(&harness).await;
    let mut states = pod_states(&harness).await;
    states.sort();
    assert_eq!(states, ["app:1 ready", "app:3 unready"]);

    edit::<Deployment>(&harness, with_image("app:1")).await;
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:1 ready"]);
    require_ready(&harness.get::<Deployment>("w").await.unwrap()).unwrap();
}

#[tokio::test]
async fn the_successor_of_a_failed_pod_starts_afresh() {
    let harness = running("StatefulSet", json!({})).await;
    harness.workloads().fail::<Pod>("w-0", "it exits").await.unwrap();
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:1 unready"]);

    harness.objects::<Pod>().delete("w-0").await.unwrap();
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:1 ready"]);
}

#[tokio::test]
async fn a_pod_that_the_test_has_made_unready_stays_so() {
    let harness = running("StatefulSet", json!({})).await;
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    harness.objects::<Pod>().patch("w-0/status", unready).await.unwrap();
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:1 unready"]);
    let status = harness.get::<StatefulSet>("w").await.unwrap().status.unwrap();
    assert_eq!(status.ready_replicas, None);

    harness.workloads().succeed::<StatefulSet>("w").await.unwrap();
    assert_eq!(pod_states(&harness).await, ["app:1 ready"]);
}

#[tokio::test]
async fn a_second_failure_does_not_heal_the_pods_of_the_first() {
    let harness = running("StatefulSet", json!({"updateStrategy": {"type": "OnDelete"}})).await;
    harness.workloads().fail::<StatefulSet>("w", "it exits").await.unwrap();
    edit::<StatefulSet>(&harness, with_image("app:2")).await;
    harness.workloads().fail::<StatefulSet>("w", "it still exits").await.unwrap();
    assert_eq!(pod_states(&harness).await, ["app:1 unready"]);
}

#[tokio::test]
async fn succeed_says_why_a_pod_cannot_run() {
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]);
    let harness = running("Deployment", json!({"template": {"spec": {"volumes": volumes}}})).await;
    let error = harness.workloads().succeed::<Deployment>("w").await.unwrap_err();
    assert_says!(error, "the claim absent is missing");
}
