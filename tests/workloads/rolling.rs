//! Members restart one at a time, and a bad template can be taken back.

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use operator_tests::{
    workloads::{with_image, workload},
    *,
};

use super::ring::{PODS, Scene, careless_stops};

const TEN_MINUTES: Duration = Duration::from_secs(600);

async fn three() -> Scene {
    Scene::ready(json!({"replicas": 3})).await
}

#[tokio::test]
async fn outdated_members_go_from_the_top_and_the_primary_last() {
    let mut scene = three().await;
    let set = scene.stateful_set().await;
    assert_eq!(set["spec"]["updateStrategy"], json!({"type": "OnDelete"}));
    assert_eq!(set["spec"]["podManagementPolicy"], "Parallel");
    let history = History::of(&scene.harness, PODS).await;
    scene.set_option("primary", Some("w-2")).await;
    scene.edit(with_image("app:2")).await;
    scene.until_ready().await;
    assert_eq!(scene.take_offers(), ["w-1", "w-0", "w-2"]);
    assert_eq!(scene.images().await, ["app:2"; 3]);
    assert_eq!(careless_stops(&history.all(), &[]), [""; 0]);

    scene.harness.kubectl(&["rollout", "restart", "statefulset/w"]);
    scene.until_ready().await;
    assert_eq!(scene.take_offers(), ["w-1", "w-0", "w-2"]);
    assert_eq!(scene.harness.complaints(), [""; 0]);
}

#[tokio::test]
async fn a_set_at_rest_costs_no_request_and_only_its_own_pods_are_watched() {
    let scene = three().await;
    let before = scene.harness.requests().await.len();
    scene.harness.restart().await.unwrap();
    scene.until_ready().await;
    let mut requests = scene.harness.requests().await.split_off(before);
    requests.retain(|it| ["pods", "persistentvolumeclaims"].contains(&&*it.resource));
    assert!(!requests.is_empty());
    for request in requests {
        assert_says!(request.uri, "labelSelector=rings.example.com%2Fmember-of");
    }
}

#[tokio::test]
async fn a_change_of_a_pod_wakes_a_second_reconciler() {
    let scene = three().await;
    assert_eq!(scene.ring().await["status"]["up"], json!(["w-0", "w-1", "w-2"]));
    // An annotation changes nothing in the StatefulSet's status.
    let calls = scene.harness.calls_of("count").len();
    let annotation = json!({"metadata": {"annotations": {"role": "primary"}}});
    scene.harness.objects::<Pod>().patch("w-1", annotation).await.unwrap();
    scene.harness.settle().await.unwrap();
    assert_eq!(scene.harness.calls_of("count").len(), calls + 1);

    scene.crash(&scene.pod("w-1").await).await;
    assert_says!(scene.come_to_rest().await["message"], "w-1 is not ready", "CrashLoopBackOff");
    assert_eq!(scene.ring().await["status"]["up"], json!(["w-0", "w-2"]));
}

#[tokio::test]
async fn a_template_that_cannot_start_stops_at_its_first_member_and_going_back_heals_it() {
    for (image, cause) in [("crash:1", "CrashLoopBackOff"), ("nowhere:1", "Unschedulable")] {
        let mut scene = three().await;
        let before = scene.uids().await;
        scene.edit(with_image(image)).await;
        scene.come_to_rest().await;
        scene.harness.advance(TEN_MINUTES * 2).await.unwrap();
        assert_says!(
            scene.come_to_rest().await["message"],
            "w-2 is not ready",
            cause,
            "w-1 is next"
        );
        assert_eq!(scene.images().await, ["app:1", "app:1", image]);

        // `apply` does it, so it needs no word from the handler.
        scene.set_option("check", Some("never")).await;
        scene.edit(with_image("app:1")).await;
        scene.until_ready().await;
        assert_eq!(scene.uids().await[..2], before[..2]);
        scene.harness.until_event("MemberReplaced").await;
    }
}

#[tokio::test]
async fn a_member_that_runs_but_is_not_ready_gets_ten_minutes() {
    let mut scene = three().await;
    scene.edit(with_image("unready:1")).await;
    scene.come_to_rest().await;
    scene.edit(with_image("app:1")).await;
    assert_says!(
        scene.come_to_rest().await["message"],
        "w-2 is not ready, and gets 10m to recover"
    );
    scene.harness.advance(TEN_MINUTES / 2).await.unwrap();
    scene.come_to_rest().await;
    assert_eq!(scene.take_offers(), ["w-2"]);

    scene.harness.advance(TEN_MINUTES / 2).await.unwrap();
    scene.until_ready().await;
    assert_eq!(scene.take_offers(), ["w-2 unready"]);
}

#[tokio::test]
async fn a_check_that_never_passes_shows_its_message_and_the_members_stay_up() {
    let mut scene = three().await;
    let before = scene.uids().await;
    scene.set_option("check", Some("the replica lags")).await;
    scene.edit(with_image("app:2")).await;
    scene.harness.advance(TEN_MINUTES * 6).await.unwrap();
    let ready = scene.come_to_rest().await;
    assert_eq!(ready["reason"], "Waiting");
    assert_says!(ready["message"], "the replica lags; w-2 is next to restart");
    assert_eq!(scene.uids().await, before);
}

#[tokio::test]
async fn a_member_that_dies_after_the_choice_stops_the_roll_though_the_watches_lag() {
    let mut scene = three().await;
    let before = scene.uids().await;
    let stopping = scene.stage.stopping.clone().lock_owned().await;
    scene.edit(with_image("app:2")).await;
    until("an offer", async || scene.stage.offers.lock().pop()).await.unwrap();
    let lag = scene.harness.inject_checked(Fault::stall().on(|request| request.is_watch()));
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    scene.harness.objects::<Pod>().patch("w-0/status", unready).await.unwrap();
    lag.until_fired().await;
    drop(stopping);
    let has_declined = async || {
        let mut errors = scene.harness.calls().into_iter().filter_map(|call| call.error);
        errors.find(|error| error.contains("the members have changed meanwhile"))
    };
    until("`stop` to decline", has_declined).await.unwrap();
    drop(lag);
    scene.come_to_rest().await;
    assert_eq!(scene.uids().await, before);
}

#[tokio::test]
async fn a_change_that_is_not_safe_names_its_field_and_changes_nothing() {
    let mut scene = three().await;
    let labels = json!({"tier": "db"});
    for (change, undo, field) in [
        (json!({"serviceName": "other"}), json!({"serviceName": null}), "spec.serviceName"),
        (
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}),
            json!({"selector": null, "template": null}),
            "spec.selector",
        ),
    ] {
        let before = scene.stateful_set().await;
        scene.edit(change).await;
        let ready = scene.come_to_rest().await;
        assert_eq!(ready["reason"], "UnsafeChange");
        assert_says!(ready["message"], field);
        assert_eq!(scene.stateful_set().await, before);
        scene.edit(undo).await;
        scene.until_ready().await;
    }
}

#[tokio::test]
async fn somebody_elses_set_and_its_pods_are_left_alone() {
    let mut scene = Scene::empty().await;
    scene
        .harness
        .apply(&workload("StatefulSet", json!({"serviceName": "theirs"})).to_string())
        .await
        .unwrap();
    scene.harness.workloads().succeed::<StatefulSet>("w").await.unwrap();
    scene.edit(with_image("app:2")).await;
    let refused = async || scene.harness.calls_of("serve").pop()?.error;
    assert_says!(until("the refusal", refused).await.unwrap(), "does not belong to this parent");
    assert_eq!(scene.images().await, ["app:1"]);
    assert!(!scene.pod("w-0").await["metadata"]["labels"].to_string().contains("member-of"));
}
