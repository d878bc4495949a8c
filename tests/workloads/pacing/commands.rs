//! `rollout`, and paced restarts in `plan`, `inspect`, the metrics and the chart.

use std::collections::HashSet;

use operator_tests::*;

use super::scene::*;
use crate::{
    commands::generated_files::{helm, succeed},
    fixture, fixture_in, outcome,
};

async fn pod_uids(scene: &Scene) -> HashSet<String> {
    let pods = scene.harness.at(PODS).list().await.unwrap();
    pods.iter().map(|pod| pod["metadata"]["uid"].to_string()).collect()
}

fn plan(scene: &Scene, image: &str) -> Value {
    // What the command prints on stderr follows the JSON.
    let (_, output) = scene.command(image, &["plan", "-o", "json"]);
    serde_json::Deserializer::from_str(&output).into_iter().next().unwrap().unwrap()
}

/// Rolls the release out, and returns how many pods it has restarted.
async fn restarts_of(scene: &mut Scene, image: &str) -> usize {
    let before = pod_uids(scene).await;
    scene.release(image).await;
    before.difference(&pod_uids(scene).await).count()
}

#[tokio::test]
async fn the_count_of_a_plan_is_the_pods_that_then_restart() {
    let ships = [
        ship("a", "Members", json!({"replicas": 3})),
        ship("b", "Deployment", json!({"replicas": 2})),
        ship("c", "StatefulSet", json!({"replicas": 4})),
        ship("d", "DaemonSet", json!({})),
        ship("e", "Unpaced", json!({"replicas": 1})),
    ];
    let mut scene = Scene::new(2, ships).await;
    assert_eq!(plan(&scene, "app:1")["summary"]["podRestarts"], 0);
    let writes = scene.harness.at(LEASES).list().await.unwrap();
    let summary = plan(&scene, "app:2")["summary"].take();
    assert_eq!(scene.harness.at(LEASES).list().await.unwrap(), writes);
    assert_says!(
        scene.command("app:2", &["plan"]).1,
        "10 restarts would wait",
        "/a) OUTDATES PODS, paced: WaitingForTurn",
        "/b) RESTARTS PODS, paced: WaitingForTurn",
        "/e) RESTARTS PODS\n",
    );
    assert_eq!(summary["waitingPods"], 10);
    assert_eq!(summary["podRestarts"], restarts_of(&mut scene, "app:2").await);
}

#[tokio::test]
async fn a_plan_counts_only_the_members_that_a_rollback_or_a_stalled_roll_has_left() {
    let ships = ["a", "b"].map(|name| ship(name, "Members", json!({"replicas": 3})));
    let mut scene = Scene::new(1, ships).await;
    scene.release("crash:1").await;
    // One member has the new image, and five are still to get it.
    assert_eq!(plan(&scene, "crash:1")["summary"]["podRestarts"], 5);
    let summary = plan(&scene, "app:1")["summary"].take();
    assert_eq!([&summary["podRestarts"], &summary["waitingPods"]], [1, 0]);
    assert_eq!(restarts_of(&mut scene, "app:1").await, 1);
}

#[tokio::test]
async fn rollout_shows_and_pauses_and_releases_and_resumes() {
    let ships = [
        ship("a", "Members", json!({})),
        ship("b", "Deployment", json!({})),
        ship("c", "Members", json!({"window": closed_window()})),
    ];
    let mut scene = Scene::new(1, ships).await;
    let rollout = |scene: &Scene, arguments: &[&str]| {
        scene.command("app:2", &[&["rollout"], arguments].concat())
    };
    assert_says!(rollout(&scene, &[]).1, "3 done, 0 running, 0 waiting");
    assert_eq!(rollout(&scene, &["pause"]).0, 0);
    scene.release("app:2").await;
    assert_eq!(scene.reasons().await, ["Paused"; 3]);
    assert_says!(rollout(&scene, &[]).1, "3 waiting", "is paused", "deployment/b", "Paused");
    assert_says!(scene.command("app:2", &["inspect"]).1, "RestartPending (Paused)");

    assert_says!(rollout(&scene, &["release", "ship/b"]).1, "/b has a turn");
    scene.come_to_rest().await;
    assert_eq!(scene.reasons().await, ["Paused", "-", "Paused"]);
    assert_eq!(scene.images("b").await, ["app:2"; 2]);
    assert_says!(rollout(&scene, &["release", "ship/b"]).1, "No restart of ship/b is waiting");

    assert_eq!(rollout(&scene, &["resume"]).0, 0);
    scene.come_to_rest().await;
    assert_eq!(scene.reasons().await, ["-", "-", "OutsideWindow"]);
    let status: Value = serde_json::from_str(&rollout(&scene, &["-o", "json"]).1).unwrap();
    assert_eq!([&status["done"], &status["waiting"]], [2, 1]);
    assert_eq!(status["workloads"][0]["reason"], "OutsideWindow");

    for (arguments, error) in [
        (&["release"][..], "name the object"),
        (&["release", "ship/z"], "there is no ship/z"),
        (&["pause", "ship/a"], "a pause is for all objects"),
    ] {
        let (code, output) = rollout(&scene, arguments);
        assert_ne!(code, 0);
        assert_says!(output, error);
    }
}

#[tokio::test]
async fn a_halt_shows_in_the_metrics_and_in_rollout_and_a_person_can_lift_it() {
    let scene = Scene::new(1, ["a", "b"].map(|name| ship(name, "Members", json!({})))).await;
    scene.harness.stop().await.unwrap();
    let _running = scene.harness.workloads().run();
    let mut command = fixture_in(&scene.harness, "fleet");
    command.env("IMAGE", "crash:1").args(["--restarts-at-once=1", "--restart-timeout=3s"]);
    let program =
        Program::start(command.args(["--own-namespace", scene.harness.namespace()])).await;
    let halted = r#"operator_restarts_pending{reason="Halted"} 1"#;
    let metrics = program.until_health("/metrics", 200, halted).await;
    assert_says!(metrics, "operator_rollout_halted 1", "operator_restart_turns 1");
    let broken = scene.holders().await.remove(0);
    let (code, status) = scene.command("crash:1", &["rollout"]);
    assert_eq!(code, 3);
    assert_says!(status, "1 waiting, 1 halted", format!("/{broken}; repair it"));

    let (_, said) = scene.command("crash:1", &["rollout", "release", &format!("ship/{broken}")]);
    assert_says!(said, "no longer halts");
    let other = if broken == "a" { "b" } else { "a" };
    let has_begun = async || scene.images(other).await.contains(&"crash:1".into()).then_some(());
    until("the other to restart", has_begun).await.unwrap();
}

#[test]
fn the_flags_are_checked_and_are_values_of_the_chart() {
    let operator = || {
        let mut command = fixture("fleet");
        command.env("IMAGE", "app:1").env_remove("OPERATOR_HEALTH_ADDR");
        command
    };
    for flag in ["--restarts-at-once=0", "--restarts-at-once=101", "--restart-timeout=0s"] {
        let (code, output) = outcome(operator().arg(flag));
        assert_ne!(code, 0);
        assert_says!(output, flag.split('=').next().unwrap(), "must be");
    }
    let folder = tempfile::tempdir().unwrap();
    let chart = folder.path().to_str().unwrap();
    succeed(operator().args(["chart", "--image=x:1", "--restart-timeout=1h", "--dir", chart]));
    for helm_name in HELMS {
        let render = |values: &[&str]| {
            succeed(helm(helm_name, folder.path()).args(["template", chart]).args(values))
        };
        let defaults = render(&[]);
        assert!(defaults.contains("--restart-timeout=1h") && !defaults.contains("--restarts-at"));
        let set = render(&["--set", "restartsAtOnce=5,restartTimeout=30m"]);
        assert_says!(set, "--restarts-at-once=5", "--restart-timeout=30m");
    }
}
