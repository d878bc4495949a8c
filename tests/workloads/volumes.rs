//! The members' volumes grow, and never shrink.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use operator_tests::{
    workloads::{claim_template, with_image},
    *,
};

use super::ring::{PODS, Scene, careless_stops};

/// The part of a set's spec with the claim templates `data` and `log`.
fn claims(class: &str, sizes: [&str; 2]) -> Value {
    let template = |(name, size): (&str, &str)| {
        let spec = json!({"storageClassName": class, "resources": {"requests": {"storage": size}}});
        claim_template(json!({"metadata": {"name": name}, "spec": spec}))
    };
    json!({"volumeClaimTemplates": Vec::from_iter(["data", "log"].into_iter().zip(sizes).map(template))})
}

/// Two members with two volumes of 1Gi, of a class with these fields. Returns the class's name too.
async fn two_members(class_fields: Value, policy: &str) -> (Scene, String) {
    let mut scene = Scene::empty().await;
    let name = scene.harness.namespace().to_owned();
    let mut class = json!({"metadata": {"name": name}, "provisioner": "example.com/none"});
    operator_core::json::patch::merge(&mut class, &class_fields);
    scene.harness.at("/apis/storage.k8s.io/v1/storageclasses").create(class).await.unwrap();
    let mut set = claims(&name, ["1Gi", "1Gi"]);
    set["replicas"] = 2.into();
    set["podManagementPolicy"] = policy.into();
    scene.edit(set).await;
    scene.until_ready().await;
    (scene, name)
}

fn template_sizes(set: &Value) -> [&Value; 2] {
    [0, 1].map(|index| {
        &set["spec"]["volumeClaimTemplates"][index]["spec"]["resources"]["requests"]["storage"]
    })
}

#[tokio::test]
async fn each_claim_grows_online_and_no_pod_restarts() {
    let (mut scene, class) =
        two_members(json!({"allowVolumeExpansion": true}), "OrderedReady").await;
    scene.harness.kubectl(&["rollout", "restart", "statefulset/w"]);
    scene.edit(json!({"podManagementPolicy": null})).await;
    scene.until_ready().await;
    let before = scene.uids().await;
    scene.edit(claims(&class, ["2Gi", "3072Mi"])).await;
    scene.until_ready().await;
    assert_eq!(scene.capacities().await, ["2Gi", "2Gi", "3Gi", "3Gi"]);
    assert_eq!(scene.uids().await, before);
    let set = scene.stateful_set().await;
    assert_eq!(template_sizes(&set), ["2Gi", "3Gi"]);
    assert_eq!(set["spec"]["podManagementPolicy"], "OrderedReady");
    assert_eq!(scene.harness.complaints(), [""; 0]);

    // A member that comes back finds the claims that it had.
    scene.edit(json!({"replicas": 1})).await;
    scene.edit(claims(&class, ["4Gi", "3Gi"])).await;
    scene.until_ready().await;
    scene.edit(claims(&class, ["5Gi", "3Gi"])).await;
    scene.until_ready().await;
    scene.edit(json!({"replicas": 3})).await;
    scene.until_ready().await;
    assert_eq!(scene.capacities().await, ["5Gi", "5Gi", "5Gi", "3Gi", "3Gi", "3Gi"]);
}

#[tokio::test]
async fn a_file_system_that_needs_a_restart_gets_one() {
    let offline = json!({"allowVolumeExpansion": true, "parameters": {"resize": "offline"}});
    let (mut scene, class) = two_members(offline, "Parallel").await;
    let history = History::of(&scene.harness, PODS).await;
    scene.edit(claims(&class, ["2Gi", "2Gi"])).await;
    assert_says!(scene.come_to_rest().await["message"], "has 1Gi of 2Gi (FileSystemResizePending)");
    assert_eq!(scene.take_offers(), [""; 0]);
    scene.harness.advance(Duration::from_secs(120)).await.unwrap();
    scene.until_ready().await;
    assert_eq!(scene.take_offers(), ["w-1", "w-0"]);
    assert_eq!(scene.capacities().await, ["2Gi"; 4]);
    assert_eq!(careless_stops(&history.all(), &[]), [""; 0]);
}

#[tokio::test]
async fn a_volume_grows_together_with_a_change_of_resources() {
    for resize in ["online", "offline"] {
        let fields = json!({"allowVolumeExpansion": true, "parameters": {"resize": resize}});
        let (mut scene, class) = two_members(fields, "Parallel").await;
        let mut change = claims(&class, ["2Gi", "1Gi"]);
        change["template"] = with_image("app:1")["template"].take();
        change["template"]["spec"]["containers"][0]["resources"] =
            json!({"requests": {"cpu": "2"}});
        scene.edit(change).await;
        scene.until_ready().await;
        assert_eq!(scene.take_offers(), ["w-1", "w-0"], "{resize}");
        assert_eq!(scene.capacities().await, ["2Gi", "2Gi", "1Gi", "1Gi"]);
        assert_eq!(
            scene.pod("w-0").await["spec"]["containers"][0]["resources"]["requests"]["cpu"],
            "2"
        );
    }
}

#[tokio::test]
async fn a_class_that_cannot_expand_holds_up_nothing_else_and_the_size_can_be_taken_back() {
    let (mut scene, class) = two_members(json!({}), "Parallel").await;
    let before = scene.stateful_set().await;
    scene.edit(claims(&class, ["2Gi", "1Gi"])).await;
    scene.edit(with_image("app:2")).await;
    let ready = scene.come_to_rest().await;
    assert_eq!(ready["reason"], "VolumeCannotGrow");
    assert_says!(ready["message"], "data-w-0 cannot grow to 2Gi", "must support resize");
    assert_eq!(scene.images().await, ["app:2"; 2]);
    assert_eq!(scene.stateful_set().await["metadata"]["uid"], before["metadata"]["uid"]);

    scene.edit(claims(&class, ["1Gi", "1Gi"])).await;
    scene.until_ready().await;
}

#[tokio::test]
async fn a_quota_holds_a_growth_until_it_is_raised() {
    let (mut scene, class) = two_members(json!({"allowVolumeExpansion": true}), "Parallel").await;
    // No controller runs here that would count what is used.
    let quotas = scene.harness.at("/api/v1/namespaces/NS/resourcequotas");
    let hard = json!({"requests.storage": "5Gi"});
    quotas.create(json!({"metadata": {"name": "q"}, "spec": {"hard": hard}})).await.unwrap();
    let status = json!({"status": {"hard": hard, "used": {"requests.storage": "4Gi"}}});
    quotas.patch("q/status", status).await.unwrap();
    let claims_api = scene.harness.objects::<PersistentVolumeClaim>();
    let too_large = json!({"spec": {"resources": {"requests": {"storage": "9Gi"}}}});
    let is_in_force =
        async || claims_api.patch("log-w-0?dryRun=All", too_large.clone()).await.err();
    until("the quota", is_in_force).await.unwrap();

    scene.edit(claims(&class, ["2Gi", "1Gi"])).await;
    assert_says!(scene.come_to_rest().await["message"], "data-w-1 cannot grow", "exceeded quota");
    assert_eq!(template_sizes(&scene.stateful_set().await), ["1Gi", "1Gi"]);
    quotas.delete("q").await.unwrap();
    let is_lifted = async || claims_api.patch("log-w-0?dryRun=All", too_large.clone()).await.ok();
    until("the quota to go", is_lifted).await.unwrap();
    scene.harness.advance(Duration::from_secs(60)).await.unwrap();
    scene.until_ready().await;
    assert_eq!(scene.capacities().await, ["2Gi", "2Gi", "1Gi", "1Gi"]);
}

#[tokio::test]
async fn a_smaller_size_names_its_field_and_holds_up_nothing_else() {
    let (mut scene, class) = two_members(json!({"allowVolumeExpansion": true}), "Parallel").await;
    scene.edit(claims(&class, ["2Gi", "500Mi"])).await;
    scene.edit(with_image("app:2")).await;
    let ready = scene.come_to_rest().await;
    assert_eq!(ready["reason"], "VolumeCannotShrink");
    assert_says!(ready["message"], "spec.volumeClaimTemplates[1].spec.resources.requests.storage");
    assert_eq!(scene.images().await, ["app:2"; 2]);
    assert_eq!(scene.capacities().await, ["2Gi", "2Gi", "1Gi", "1Gi"]);
    assert_eq!(template_sizes(&scene.stateful_set().await), ["2Gi", "1Gi"]);
}

#[tokio::test]
async fn a_claim_template_that_is_renamed_added_or_dropped_is_refused() {
    let (mut scene, class) = two_members(json!({}), "Parallel").await;
    let before = scene.stateful_set().await;
    let [data, log] =
        [0, 1].map(|index| claims(&class, ["1Gi"; 2])["volumeClaimTemplates"][index].take());
    let other = claim_template(json!({"metadata": {"name": "other"}}));
    for templates in [json!([data, other]), json!([data, log, other]), json!([data])] {
        scene.edit(json!({"volumeClaimTemplates": templates})).await;
        assert_says!(
            scene.come_to_rest().await["message"],
            "spec.volumeClaimTemplates cannot change"
        );
        assert_eq!(scene.stateful_set().await, before);
    }
}

#[tokio::test]
async fn a_size_that_is_no_quantity_is_not_taken_for_an_outage() {
    let (mut scene, class) = two_members(json!({}), "Parallel").await;
    scene.edit(claims(&class, ["2 GB", "1Gi"])).await;
    let ready = scene.come_to_rest().await;
    assert_says!(ready["message"], "quantities must match");
    assert_eq!(ready["reason"], "Failed");
}
