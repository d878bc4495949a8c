//! `Workloads` does what the real controllers do, also for a test that scripts no pods.

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod},
};
use operator_tests::{
    workloads::{claim_template, with_image, workload},
    *,
};

/// Takes steps until nothing changes.
pub async fn come_to_rest(harness: &Harness) {
    let is_at_rest = async || (!harness.workloads().step().await.unwrap()).then_some(());
    until("the workloads to come to rest", is_at_rest).await.unwrap();
}

/// A harness with the workload `w`, at rest.
pub async fn running(kind: &str, spec: Value) -> Harness {
    let harness = harness!();
    harness.apply(&workload(kind, spec).to_string()).await.unwrap();
    come_to_rest(&harness).await;
    harness
}

pub async fn edit<K: Resource<DynamicType = ()> + 'static>(harness: &Harness, spec: Value) {
    harness.objects::<K>().patch("w", json!({"spec": spec})).await.unwrap();
}

/// Each pod's image and whether the pod is ready, in the order of the pods' names.
pub async fn pod_states(harness: &Harness) -> Vec<String> {
    let mut states = Vec::new();
    for pod in harness.objects::<Pod>().list().await.unwrap() {
        let image = pod["spec"]["containers"][0]["image"].as_str().unwrap();
        let is_ready = condition(&pod, "Ready")["status"] == "True";
        states.push(format!("{image} {}", if is_ready { "ready" } else { "unready" }));
    }
    states
}

async fn names<K: Resource<DynamicType = ()> + 'static>(harness: &Harness) -> Vec<String> {
    let objects = harness.objects::<K>().list().await.unwrap();
    objects.iter().map(|object| object["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn pods_below_a_partition_keep_their_revision() {
    let strategy = json!({"rollingUpdate": {"partition": 1}});
    let harness = running("StatefulSet", json!({"replicas": 2, "updateStrategy": strategy})).await;
    edit::<StatefulSet>(&harness, with_image("app:2")).await;
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:1 ready", "app:2 ready"]);
}

#[tokio::test]
async fn under_on_delete_the_status_shows_that_the_pods_are_outdated() {
    let harness = running("StatefulSet", json!({"updateStrategy": {"type": "OnDelete"}})).await;
    edit::<StatefulSet>(&harness, with_image("app:2")).await;
    come_to_rest(&harness).await;
    let status = harness.get::<StatefulSet>("w").await.unwrap().status.unwrap();
    assert_eq!(status.updated_replicas, None);
    assert_ne!(status.current_revision, status.update_revision);
}

#[tokio::test]
async fn ordinals_begin_at_their_start() {
    let harness = running("StatefulSet", json!({"replicas": 2, "ordinals": {"start": 5}})).await;
    assert_eq!(names::<Pod>(&harness).await, ["w-5", "w-6"]);
}

#[tokio::test]
async fn a_claim_goes_with_its_pod_if_the_retention_policy_says_so() {
    let spec = json!({
        "replicas": 2,
        "volumeClaimTemplates": [claim_template(json!({}))],
        "persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"},
    });
    let harness = running("StatefulSet", spec).await;
    edit::<StatefulSet>(&harness, json!({"replicas": 1})).await;
    come_to_rest(&harness).await;
    assert_eq!(names::<PersistentVolumeClaim>(&harness).await, ["data-w-0"]);
}

#[tokio::test]
async fn a_paused_deployment_rolls_nothing_out() {
    let harness = running("Deployment", json!({})).await;
    edit::<Deployment>(&harness, json!({"paused": true})).await;
    edit::<Deployment>(&harness, with_image("app:2")).await;
    come_to_rest(&harness).await;
    let status = harness.get::<Deployment>("w").await.unwrap().status.unwrap();
    assert_eq!(status.updated_replicas, None);
    assert_eq!(pod_states(&harness).await, ["app:1 ready"]);
}

#[tokio::test]
async fn a_claim_that_waits_for_its_first_consumer_is_pending_without_one() {
    let harness = harness!();
    let class = harness.namespace();
    let yaml = format!(
        "{{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {{name: {class}}},
          provisioner: example.com/none, volumeBindingMode: WaitForFirstConsumer}}"
    );
    harness.apply(&yaml).await.unwrap();
    let claims = harness.objects::<PersistentVolumeClaim>();
    claims.create(claim_template(json!({"spec": {"storageClassName": class}}))).await.unwrap();
    come_to_rest(&harness).await;
    assert_eq!(claims.get("data").await.unwrap().unwrap()["status"]["phase"], "Pending");
}

#[tokio::test]
async fn a_claim_has_the_labels_of_its_template() {
    let template = claim_template(json!({"metadata": {"labels": {"backup": "daily"}}}));
    let harness = running("StatefulSet", json!({"volumeClaimTemplates": [template]})).await;
    let claim = harness.get::<PersistentVolumeClaim>("data-w-0").await.unwrap();
    assert_eq!(json!(claim.labels()), json!({"app": "w", "backup": "daily"}));
}

#[tokio::test]
async fn a_member_has_its_identity_and_the_time_when_it_became_ready() {
    let harness = running("StatefulSet", json!({})).await;
    let pod = harness.objects::<Pod>().get("w-0").await.unwrap().unwrap();
    assert_eq!(pod["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"], "w-0");
    assert_eq!([&pod["spec"]["hostname"], &pod["spec"]["subdomain"]], ["w-0", "members"]);
    assert!(condition(&pod, "Ready")["lastTransitionTime"].is_string());
}

#[tokio::test]
async fn every_kind_of_workload_gets_pods() {
    let harness = running("Deployment", json!({"replicas": 2})).await;
    assert_eq!(pod_states(&harness).await, ["app:1 ready"; 2]);

    let harness = running("DaemonSet", json!({})).await;
    edit::<DaemonSet>(&harness, with_image("app:2")).await;
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:2 ready"]);

    let harness = running("Job", json!({"completions": 2})).await;
    assert_eq!(harness.get::<Job>("w").await.unwrap().status.unwrap().succeeded, Some(2));
    assert_eq!(names::<Pod>(&harness).await.len(), 2);
}

#[tokio::test]
async fn a_rollout_with_no_partition_field_ends() {
    let spec = json!({"replicas": 2, "updateStrategy": {"type": "RollingUpdate"}});
    let harness = running("StatefulSet", spec).await;
    edit::<StatefulSet>(&harness, with_image("app:2")).await;
    come_to_rest(&harness).await;
    assert_eq!(pod_states(&harness).await, ["app:2 ready"; 2]);
}

#[tokio::test]
async fn a_workload_whose_pods_are_refused_has_a_status_and_can_be_corrected() {
    async fn check<K: Resource<DynamicType = ()> + 'static>() {
        let harness = harness!();
        let class = |name: Value| json!({"template": {"spec": {"priorityClassName": name}}});
        harness.apply(&workload(&K::kind(&()), class("absent".into())).to_string()).await.unwrap();
        assert_says!(harness.workloads().step().await.unwrap_err(), "no PriorityClass");
        let refused = harness.objects::<K>().get("w").await.unwrap().unwrap();
        assert_eq!(refused["status"]["observedGeneration"], 1);

        edit::<K>(&harness, class(Value::Null)).await;
        come_to_rest(&harness).await;
        assert_eq!(pod_states(&harness).await, ["app:1 ready"]);
    }
    check::<Deployment>().await;
    check::<StatefulSet>().await;
}
