//! Who gets a turn, and when a turn ends.

use operator_tests::*;

use super::scene::*;

fn members(names: &[&str]) -> Vec<Value> {
    names.iter().map(|name| ship(name, "Members", json!({}))).collect()
}

#[tokio::test]
async fn each_kind_of_workload_restarts_in_its_turn() {
    let kinds = [("a", "Members"), ("b", "Deployment"), ("c", "StatefulSet"), ("d", "DaemonSet")];
    let mut scene = Scene::new(1, kinds.map(|(name, kind)| ship(name, kind, json!({})))).await;
    scene.release("slow:1").await;
    // Each pod takes most of the timeout, and each is progress.
    let mut holders = Vec::new();
    while let [holder] = &scene.holders().await[..] {
        for (other, _) in kinds {
            let has_begun = scene.images(other).await.contains(&"slow:1".into());
            assert_eq!(has_begun, other == holder || holders.contains(&other.to_owned()));
        }
        holders.push(holder.clone());
        scene.pass(Duration::from_secs(400)).await;
    }
    holders.dedup();
    holders.sort();
    assert_eq!(holders, ["a", "b", "c", "d"]);
    assert_eq!(scene.reasons().await, ["-"; 4]);
    assert_eq!(scene.harness.complaints(), [""; 0]);
}

#[tokio::test]
async fn a_turn_outlasts_a_crash_and_is_freed_when_its_holder_is_gone() {
    let mut scene = Scene::new(1, members(&["a", "b", "c"])).await;
    scene.release("crash:1").await;
    let first = scene.holders().await;
    scene.harness.crash().await.unwrap();
    scene.release("crash:1").await;
    assert_eq!(scene.holders().await, first);

    scene.harness.at(SHIPS).delete(&first[0]).await.unwrap();
    scene.come_to_rest().await;
    let second = scene.holders().await;
    assert!(second.len() == 1 && second != first, "{second:?}");

    // The parent stays, and makes its set no more.
    scene.edit(&second[0], json!({"kind": "None"})).await;
    scene.harness.at(SETS).delete(&second[0]).await.unwrap();
    scene.pass(Duration::from_secs(10)).await;
    let third = scene.holders().await;
    assert!(third.len() == 1 && third != first && third != second, "{third:?}");
}

#[tokio::test]
async fn a_workload_that_its_handler_holds_up_lets_the_others_go_first() {
    let mut scene = Scene::new(1, [ship("a", "Members", json!({"declines": true}))]).await;
    let behind_a_window = ship("b", "Members", json!({"window": closed_window()}));
    scene.harness.apply(&behind_a_window.to_string()).await.unwrap();
    scene.come_to_rest().await;
    scene.release("app:2").await;
    scene.edit("b", json!({"window": null})).await;
    assert_eq!(scene.reasons().await, ["-", "WaitingForTurn"]);

    scene.pass(TIMEOUT).await;
    scene.harness.until_event("TurnGivenBack").await;
    assert_eq!(scene.images("b").await, ["app:2"; 2]);
    assert_eq!(scene.images("a").await, ["app:1"; 2]);
    scene.edit("a", json!({"declines": false})).await;
    assert_eq!(scene.images("a").await, ["app:2"; 2]);
    assert_eq!(scene.harness.complaints(), [""; 0]);
}

#[tokio::test]
async fn a_paused_object_does_not_hold_up_the_line() {
    let mut scene = Scene::new(1, members(&["a", "b", "c"])).await;
    assert_eq!(scene.command("app:1", &["rollout", "pause"]).0, 0);
    scene.release("slow:1").await;
    scene.command("app:1", &["rollout", "resume"]);
    scene.come_to_rest().await;
    let holder = scene.holders().await.remove(0);
    let mut waiting = vec!["a", "b", "c"];
    waiting.retain(|name| *name != holder);
    // Whichever of the two is ahead, the other must get its turn.
    for (paused, other) in [(waiting[0], waiting[1]), (waiting[1], waiting[0])] {
        for (name, value) in [(paused, json!("true")), (other, Value::Null)] {
            let pause = json!({"metadata": {"annotations": {"test.example.com/paused": value}}});
            scene.harness.at(SHIPS).patch(name, pause).await.unwrap();
        }
        for _ in 0..5 {
            scene.pass(Duration::from_secs(400)).await;
        }
        assert_eq!(scene.images(other).await, ["slow:1"; 2]);
    }
}

#[tokio::test]
async fn if_turns_cannot_be_read_or_written_only_an_edit_restarts_anything() {
    for is_only_writes in [false, true] {
        let mut scene = Scene::new(1, members(&["a", "b"])).await;
        let refusal = scene.harness.inject_checked(Fault::reply(500, "").on(move |request| {
            request.uri.contains("/leases") && (request.method != "GET" || !is_only_writes)
        }));
        scene.release("app:2").await;
        scene.pass(TIMEOUT).await;
        assert_eq!(scene.reasons().await, ["WaitingForTurn"; 2]);
        assert_eq!([scene.images("a").await, scene.images("b").await].concat(), ["app:1"; 4]);
        assert_says!(scene.harness.complaints().concat(), "TurnsUnavailable", LEASE);
        scene.edit("a", json!({"tag": "mine"})).await;
        assert_eq!(scene.images("a").await, ["app:2"; 2]);

        drop(refusal);
        scene.pass(Duration::from_secs(10)).await;
        assert_eq!(scene.images("b").await, ["app:2"; 2]);
    }
}

#[tokio::test]
async fn a_malformed_lease_stops_the_rollout_until_it_is_deleted() {
    let mut scene = Scene::new(1, members(&["a"])).await;
    let metadata = json!({"name": LEASE, "annotations": {"test.example.com/turns": "{"}});
    scene.harness.at(LEASES).create(json!({"metadata": metadata})).await.unwrap();
    scene.release("app:2").await;
    assert_says!(scene.condition("a", "RestartPending").await["message"], "delete the Lease");
    scene.harness.at(LEASES).delete(LEASE).await.unwrap();
    scene.pass(Duration::from_secs(10)).await;
    assert_eq!(scene.images("a").await, ["app:2"; 2]);
}

#[tokio::test]
async fn a_template_that_the_server_refuses_keeps_no_turn() {
    let mut scene = Scene::new(1, [ship("a", "Deployment", json!({}))]).await;
    scene.release("").await;
    assert_says!(scene.condition("a", "Ready").await["message"], "image");
    assert_eq!(scene.holders().await, [""; 0]);
    assert_eq!(scene.images("a").await, ["app:1"; 2]);
}
