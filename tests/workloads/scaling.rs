//! Members come at once, and leave one at a time.

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::api::DeleteParams;
use operator_tests::{
    workloads::{claim_template, with_image},
    *,
};

use super::ring::{PODS, Scene, careless_stops};

#[tokio::test]
async fn leaving_members_go_first_from_the_top_and_their_claims_stay() {
    let claims = [claim_template(json!({}))];
    let mut scene = Scene::ready(json!({"replicas": 1, "volumeClaimTemplates": claims})).await;
    scene.edit(json!({"replicas": 4})).await;
    scene.until_ready().await;
    assert_eq!(scene.take_offers(), [""; 0]);

    let history = History::of(&scene.harness, PODS).await;
    let mut change = with_image("app:2");
    change["replicas"] = 2.into();
    scene.edit(change).await;
    scene.until_ready().await;
    assert_eq!(scene.take_offers(), ["w-3 leaving", "w-2 leaving", "w-1", "w-0"]);
    assert_eq!(careless_stops(&history.all(), &[]), [""; 0]);
    assert_eq!(scene.capacities().await.len(), 4);

    scene.edit(json!({"replicas": 0})).await;
    scene.until_ready().await;
    assert_eq!(scene.take_offers(), ["w-1 leaving", "w-0 leaving"]);
}

#[tokio::test]
async fn a_member_that_never_came_up_leaves_at_once() {
    let mut set = with_image("unready:1");
    set["replicas"] = 3.into();
    set["podManagementPolicy"] = "OrderedReady".into();
    let mut scene = Scene::empty().await;
    scene.edit(set).await;
    assert_says!(scene.come_to_rest().await["message"], "w-1 has no pod");
    scene.edit(json!({"replicas": 1})).await;
    scene.come_to_rest().await;
    assert_eq!(scene.take_offers(), ["w-2 unready leaving", "w-1 unready leaving"]);
}

#[tokio::test]
async fn a_set_that_is_made_again_keeps_the_members_that_have_yet_to_leave() {
    let mut scene = Scene::ready(json!({"replicas": 3})).await;
    let before = scene.uids().await;
    scene.set_option("check", Some("draining")).await;
    scene.edit(json!({"replicas": 1})).await;
    scene.come_to_rest().await;
    let sets = Api::<StatefulSet>::namespaced(scene.harness.client(), scene.harness.namespace());
    let old = scene.stateful_set().await;
    sets.delete("w", &DeleteParams::orphan()).await.unwrap();
    assert_says!(scene.come_to_rest().await["message"], "draining; w-2 is next to leave");
    assert_ne!(scene.stateful_set().await["metadata"]["uid"], old["metadata"]["uid"]);
    assert_eq!(scene.uids().await, before);
}

#[tokio::test]
async fn a_cache_that_lags_behind_a_scale_up_removes_no_member() {
    let mut scene = Scene::ready(json!({"replicas": 1})).await;
    scene.set_option("check", Some("draining")).await;
    let of_sets = Fault::stall().on(|it| it.is_watch() && it.uri.contains("statefulsets"));
    let lag = scene.harness.inject_checked(of_sets);
    scene.harness.kubectl(&["scale", "statefulset/w", "--replicas=3"]);
    lag.until_fired().await;
    // This is applied over the set that the cache has, with one replica.
    scene.edit(with_image("app:2")).await;
    let is_applied =
        |set: &Value| set["spec"]["template"]["spec"]["containers"][0]["image"] == "app:2";
    let set = scene.harness.objects::<StatefulSet>().until("w", is_applied).await.unwrap();
    assert_eq!(set["spec"]["replicas"], 3);
}

#[tokio::test]
async fn a_scale_down_that_is_taken_back_during_the_drain_removes_nobody() {
    let mut scene = Scene::ready(json!({"replicas": 2})).await;
    let before = scene.uids().await;
    let stopping = scene.stage.stopping.clone().lock_owned().await;
    scene.edit(json!({"replicas": 1})).await;
    until("an offer", async || scene.stage.offers.lock().pop()).await.unwrap();
    scene.edit(json!({"replicas": 2})).await;
    drop(stopping);
    scene.until_ready().await;
    assert_eq!(scene.uids().await, before);
    assert_eq!(scene.stateful_set().await["metadata"]["generation"], 1);
}
