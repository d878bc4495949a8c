//! A bad release stops itself.

use operator_tests::*;

use super::scene::*;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// Two of four Ships have got a crashing image, and have halted the rollout. Returns the others too.
async fn halted(kind: &str) -> (Scene, Vec<&'static str>) {
    let ships = NAMES.map(|name| ship(name, kind, json!({"settings": "settings"})));
    let mut scene = Scene::new(2, ships).await;
    scene.release("crash:1").await;
    let broken = scene.holders().await;
    let spared: Vec<_> = NAMES.into_iter().filter(|it| !broken.contains(&it.to_string())).collect();
    assert_eq!(spared.len(), 2);
    scene.pass(TIMEOUT - Duration::from_secs(120)).await;
    assert_eq!(scene.condition(spared[0], "RestartPending").await["reason"], "WaitingForTurn");
    scene.pass(Duration::from_secs(120)).await;
    for name in &spared {
        assert_eq!(scene.condition(name, "RestartPending").await["reason"], "Halted");
        assert_eq!(scene.condition(name, "Ready").await["status"], "True");
    }
    (scene, spared)
}

#[tokio::test]
async fn a_crashing_image_halts_the_rollout_and_the_rollback_needs_no_turn() {
    for kind in ["Members", "Deployment"] {
        let (mut scene, spared) = halted(kind).await;
        let event = scene.harness.until_event("RolloutHalted").await;
        assert_eq!(event["type"], "Warning");
        let pods = [scene.uids(spared[0]).await, scene.uids(spared[1]).await];
        scene.pass(TIMEOUT * 10).await;
        // Not even a pause holds up the rollback.
        scene.command("app:1", &["rollout", "pause"]);
        scene.release("app:1").await;
        for name in NAMES {
            assert_eq!(scene.images(name).await, ["app:1"; 2], "{kind}");
            assert_eq!(scene.condition(name, "Ready").await["status"], "True");
        }
        assert_eq!([scene.uids(spared[0]).await, scene.uids(spared[1]).await], pods);
        assert_eq!(scene.holders().await, [""; 0]);
        assert_eq!(scene.reasons().await, ["-"; 4]);
    }
}

#[tokio::test]
async fn a_fixed_release_heals_the_broken_workloads_and_then_goes_on() {
    let (mut scene, _) = halted("Members").await;
    scene.release("app:2").await;
    for name in NAMES {
        assert_eq!(scene.images(name).await, ["app:2"; 2]);
    }
    scene.harness.until_event("RolloutRecovered").await;
}

#[tokio::test]
async fn renewed_data_passes_the_halt_without_the_bad_image() {
    let (scene, spared) = halted("Members").await;
    let pods = scene.uids(spared[0]).await;
    scene.change_settings("renewed").await;
    assert!(scene.uids(spared[0]).await.iter().all(|uid| !pods.contains(uid)));
    for name in spared {
        assert_eq!(scene.images(name).await, ["app:1"; 2]);
        assert_eq!(scene.condition(name, "RestartPending").await["reason"], "Halted");
    }
}

#[tokio::test]
async fn a_workload_that_was_unready_before_its_turn_causes_no_halt() {
    let mut scene = Scene::new(1, [ship("b", "Members", json!({"window": closed_window()}))]).await;
    scene.release("crash:1").await;
    scene.harness.apply(&ship("a", "Deployment", json!({})).to_string()).await.unwrap();
    scene.come_to_rest().await;
    scene.release("slow:1").await;
    scene
        .harness
        .workloads()
        .fail::<k8s_openapi::api::apps::v1::Deployment>("a", "x")
        .await
        .unwrap();
    scene.edit("b", json!({"window": null})).await;
    assert_eq!(scene.holders().await, ["a"]);
    scene.pass(TIMEOUT).await;
    assert_eq!(scene.holders().await, ["b"]);
    scene.harness.until_event("TurnGivenBack").await;
}

#[tokio::test]
async fn a_member_that_is_slow_to_stop_keeps_its_turn() {
    let mut scene = Scene::new(1, NAMES.map(|name| ship(name, "Members", json!({})))).await;
    let pods = scene.harness.at(PODS);
    for name in NAMES {
        let hold = json!({"metadata": {"finalizers": ["example.com/slow"]}});
        pods.patch(&format!("{name}-1"), hold).await.unwrap();
    }
    scene.release("app:2").await;
    let holders = scene.holders().await;
    let name = format!("{}-1", holders[0]);
    // Its shutdown takes long, and its probe still passes.
    let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}});
    pods.patch(&format!("{name}/status"), ready).await.unwrap();
    scene.pass(TIMEOUT * 2).await;
    let set = scene.harness.at(SETS).get(&holders[0]).await.unwrap().unwrap();
    assert_eq!(set["status"]["availableReplicas"], 2, "the set does not look healthy");
    assert_eq!(scene.holders().await, holders);
    scene.harness.until_event("RolloutHalted").await;
}
