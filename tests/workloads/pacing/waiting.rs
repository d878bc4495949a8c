//! What is applied while a restart waits, and which restarts do not wait.

use operator_tests::*;

use super::scene::*;

const KINDS: [&str; 3] = ["Members", "Deployment", "StatefulSet"];

fn workloads_of(scene: &Scene, kind: &str) -> Objects {
    scene.harness.at(if kind == "Deployment" { DEPLOYMENTS } else { SETS })
}

/// The Ship `a` has a window that is closed.
async fn behind_a_window(kind: &str, mut spec: Value) -> Scene {
    spec["window"] = closed_window();
    Scene::new(1, [ship("a", kind, spec)]).await
}

#[tokio::test]
async fn drift_is_repaired_and_scaling_works_and_it_stays_ready_and_nothing_is_written_at_rest() {
    for kind in KINDS {
        let mut scene = behind_a_window(kind, json!({})).await;
        let workloads = workloads_of(&scene, kind);
        // What another writer has added to the template must outlast the wait.
        let note = json!({"spec": {"template": {"metadata": {"annotations": {"note": "x"}}}}});
        if kind != "Members" {
            workloads.patch("a", note).await.unwrap();
            scene.come_to_rest().await;
        }
        let before = workloads.get("a").await.unwrap().unwrap();
        let pods = scene.uids("a").await;
        let ships = History::of(&scene.harness, SHIPS).await;
        scene.release("app:2").await;
        assert_eq!(scene.reasons().await, ["OutsideWindow"], "{kind}");
        let pending = scene.condition("a", "RestartPending").await;
        assert_says!(pending["message"], "/a waits for its window, at 2100-01-01T00:00:00Z");
        let last = scene.harness.at(SHIPS).get("a").await.unwrap().unwrap();
        for ship in ships.up_to(&last).await {
            assert_eq!(condition(&ship, "Ready")["status"], "True", "{kind}: {ship}");
        }

        workloads.patch("a", json!({"spec": {"revisionHistoryLimit": 1}})).await.unwrap();
        scene.edit("a", json!({"replicas": 3})).await;
        let after = workloads.get("a").await.unwrap().unwrap();
        assert_eq!(after["spec"]["revisionHistoryLimit"], 7);
        assert_eq!(after["spec"]["template"], before["spec"]["template"]);
        assert_eq!(scene.images("a").await, ["app:1"; 3], "{kind}");
        let now = scene.uids("a").await;
        assert!(pods.iter().all(|uid| now.contains(uid)));
        scene.edit("a", json!({"replicas": 1})).await;
        assert_eq!(scene.images("a").await, ["app:1"], "{kind}");

        let earlier_writes = scene.harness.writes().await.len();
        scene.release("app:2").await;
        scene.pass(Duration::from_secs(86_400)).await;
        let at_each_start = "patch customresourcedefinitions ships.fleet.example.com";
        assert_eq!(scene.harness.writes().await[earlier_writes..], [at_each_start], "{kind}");
        assert_eq!(scene.condition("a", "Ready").await["status"], "True");
        assert_eq!(scene.reasons().await, ["OutsideWindow"]);
        assert_eq!(scene.harness.complaints(), [""; 0]);
    }
}

#[tokio::test]
async fn an_edit_of_the_template_takes_the_waiting_change_along_with_no_turn() {
    for kind in KINDS {
        let mut scene = behind_a_window(kind, json!({})).await;
        scene.release("app:2").await;
        scene.edit("a", json!({"tag": "mine"})).await;
        assert_eq!(scene.images("a").await, ["app:2"; 2], "{kind}");
        assert_eq!(scene.reasons().await, ["-"]);
        assert!(scene.harness.at(LEASES).get(LEASE).await.unwrap().is_none());
        // The edit was no leave for later releases.
        scene.release("app:3").await;
        assert_eq!(scene.images("a").await, ["app:2"; 2], "{kind}");
    }
}

#[tokio::test]
async fn an_earlier_edit_that_left_the_template_alone_does_not_ask_for_a_later_restart() {
    let mut scene = behind_a_window("Members", json!({})).await;
    scene.edit("a", json!({"declines": false})).await;
    scene.release("app:2").await;
    assert_eq!(scene.reasons().await, ["OutsideWindow"]);
}

#[tokio::test]
async fn a_release_that_is_rolled_back_while_it_waits_restarts_nothing() {
    for kind in KINDS {
        let mut scene = behind_a_window(kind, json!({})).await;
        let pods = scene.uids("a").await;
        scene.release("app:2").await;
        scene.release("app:1").await;
        assert_eq!(scene.reasons().await, ["-"]);
        assert_eq!(scene.uids("a").await, pods, "{kind}");
    }
}

#[tokio::test]
async fn kubectl_rollout_restart_begins_at_once_and_leaves_the_release_waiting() {
    let mut scene = behind_a_window("Members", json!({})).await;
    scene.release("app:2").await;
    let pods = scene.uids("a").await;
    scene.harness.kubectl(&["rollout", "restart", "statefulset/a"]);
    scene.come_to_rest().await;
    assert!(scene.uids("a").await.iter().all(|uid| !pods.contains(uid)));
    assert_eq!(scene.images("a").await, ["app:1"; 2]);
    assert_eq!(scene.reasons().await, ["OutsideWindow"]);
}

#[tokio::test]
async fn a_restart_that_was_asked_for_stays_so_through_a_crash() {
    let mut scene = behind_a_window("Members", json!({"declines": true})).await;
    let pods = scene.uids("a").await;
    scene.edit("a", json!({"tag": "mine"})).await;
    scene.harness.crash().await.unwrap();
    scene.release("app:1").await;
    assert_eq!(scene.uids("a").await, pods);
    scene.edit("a", json!({"declines": false})).await;
    assert!(scene.uids("a").await.iter().all(|uid| !pods.contains(uid)));
    assert_eq!(scene.reasons().await, ["-"]);
}

#[tokio::test]
async fn the_template_stays_through_a_replacement_of_the_set() {
    for kind in ["Members", "StatefulSet"] {
        let mut scene = behind_a_window(kind, json!({"storage": "1Gi"})).await;
        scene.harness.kubectl(&["rollout", "restart", "statefulset/a"]);
        scene.come_to_rest().await;
        let before = scene.harness.at(SETS).get("a").await.unwrap().unwrap();
        let pods = scene.uids("a").await;
        scene.release("app:2").await;
        scene.edit("a", json!({"storage": "2Gi"})).await;
        let after = scene.harness.at(SETS).get("a").await.unwrap().unwrap();
        assert_ne!(after["metadata"]["uid"], before["metadata"]["uid"]);
        assert_eq!(after["spec"]["template"], before["spec"]["template"], "{kind}");
        assert_eq!(scene.reasons().await, ["OutsideWindow"]);
        scene.release("app:1").await;
        assert_eq!(scene.uids("a").await, pods, "{kind}");
        assert_eq!(scene.reasons().await, ["-"]);
    }
}

#[tokio::test]
async fn a_set_that_has_stored_nothing_waits_only_if_its_template_would_change() {
    for (image, reason) in [("app:1", "-"), ("app:2", "OutsideWindow")] {
        let mut scene = behind_a_window("Unpaced", json!({})).await;
        let pods = scene.uids("a").await;
        scene.harness.stop().await.unwrap();
        let paced = json!({"spec": {"kind": "Members"}});
        scene.harness.at(SHIPS).patch("a", paced).await.unwrap();
        scene.release(image).await;
        assert_eq!(scene.reasons().await, [reason]);
        assert_eq!(scene.uids("a").await, pods);
        assert_eq!(scene.condition("a", "Ready").await["status"], "True");
    }
}

#[tokio::test]
async fn a_workload_that_is_adopted_or_undone_keeps_its_pods_until_its_turn() {
    let scene = Scene::new(1, []).await;
    scene.harness.kubectl(&["create", "deployment", "a", "--image=old:1"]);
    scene.come_to_rest().await;
    let before = scene.harness.at(DEPLOYMENTS).get("a").await.unwrap().unwrap();
    let ship = |name| ship(name, "Deployment", json!({"window": closed_window()}));
    for name in ["a", "b"] {
        scene.harness.apply(&ship(name).to_string()).await.unwrap();
    }
    scene.come_to_rest().await;
    let after = scene.harness.at(DEPLOYMENTS).get("a").await.unwrap().unwrap();
    assert_eq!(after["spec"]["template"], before["spec"]["template"]);
    assert_eq!(after["spec"]["replicas"], 2);
    assert_eq!(scene.reasons().await, ["OutsideWindow", "-"]);

    // What `kubectl rollout undo` leaves, while a release waits.
    let mut scene = scene;
    scene.release("app:2").await;
    let image =
        r#"{"spec":{"template":{"spec":{"containers":[{"name":"main","image":"app:0"}]}}}}"#;
    scene.harness.kubectl(&["patch", "deployment/b", "--field-manager=kubectl", "-p", image]);
    scene.come_to_rest().await;
    assert_eq!(scene.images("b").await, ["app:0"; 2]);
    assert_eq!(scene.condition("b", "Ready").await["status"], "True");
}

#[tokio::test]
async fn pods_that_a_missing_set_has_left_outdated_wait_for_a_turn() {
    let mut scene = behind_a_window("Members", json!({})).await;
    scene.harness.stop().await.unwrap();
    scene.harness.kubectl(&["delete", "statefulset/a", "--cascade=orphan", "--wait=false"]);
    scene.come_to_rest().await;
    scene.release("app:2").await;
    assert_eq!(scene.images("a").await, ["app:1"; 2]);
    assert_eq!(scene.reasons().await, ["OutsideWindow"]);
    assert_eq!(scene.condition("a", "Ready").await["status"], "True");
    scene.edit("a", json!({"window": null})).await;
    assert_eq!(scene.images("a").await, ["app:2"; 2]);
}

#[tokio::test]
async fn renewed_data_ignores_the_window_and_leaves_the_release_waiting() {
    for kind in KINDS {
        let mut scene = behind_a_window(kind, json!({"settings": "settings"})).await;
        for (image, value, reason) in [("app:1", "b", "-"), ("app:2", "c", "OutsideWindow")] {
            scene.release(image).await;
            let pods = scene.uids("a").await;
            scene.change_settings(value).await;
            assert!(scene.uids("a").await.iter().all(|uid| !pods.contains(uid)), "{kind}");
            assert_eq!(scene.images("a").await, ["app:1"; 2], "{kind}");
            assert_eq!(scene.reasons().await, [reason]);
            assert_eq!(scene.holders().await, [""; 0]);
        }
    }
}

#[tokio::test]
async fn a_handler_that_runs_once_waits_with_its_restart() {
    let mut once = ship("a", "Once", json!({"window": closed_window()}));
    once["metadata"]["labels"] = json!({"once": "yes"});
    let mut scene = Scene::new(1, [once]).await;
    scene.release("app:2").await;
    let annotation = json!({"metadata": {"annotations": {"note": "x"}}});
    scene.harness.at(SHIPS).patch("a", annotation).await.unwrap();
    scene.come_to_rest().await;
    assert_eq!(scene.reasons().await, ["OutsideWindow"]);
    assert_eq!(scene.command("app:2", &["rollout", "release", "ship/a"]).0, 0);
    scene.come_to_rest().await;
    assert_eq!(scene.images("a").await, ["app:2"; 2]);
    assert_eq!(scene.reasons().await, ["-"]);
}

#[tokio::test]
async fn the_condition_goes_with_the_last_paced_workload() {
    let mut scene = behind_a_window("Deployment", json!({})).await;
    scene.release("app:2").await;
    assert_eq!(scene.reasons().await, ["OutsideWindow"]);
    scene.edit("a", json!({"kind": "None"})).await;
    assert_eq!(scene.reasons().await, ["-"]);
}
