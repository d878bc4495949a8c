//! `--leader-elect`: P1 to P3.

use std::{process::Command, time::SystemTime};

use operator_tests::*;

use crate::fixture_in;

/// So long that a standby which takes over within a test's patience must have been handed the
/// Lease.
const NEVER_EXPIRES: &str = "10m";

fn replica(scene: &Scene, modules: &str, lease: &str) -> Command {
    let mut command = fixture_in(scene, modules);
    command.args([
        "--leader-elect",
        "--lease-duration",
        lease,
        "--own-namespace",
        &scene.namespace,
    ]);
    command
}

async fn leader(command: &mut Command) -> Program {
    let program = Program::start(command).await;
    program.until_logged("took the Lease").await;
    program
}

fn leases(scene: &Scene) -> Objects {
    scene.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases")
}

fn time_of(line: &str) -> SystemTime {
    line.split(' ').next().unwrap().parse::<k8s_openapi::jiff::Timestamp>().unwrap().into()
}

async fn until_done_by(scene: &Scene<'_>, name: &str, program: &Program) {
    scene.widgets.until(name, |widget| widget["status"]["by"] == program.id()).await.unwrap();
}

#[tokio::test]
async fn a_frozen_leader_wakes_up_deposed_and_takes_no_further_step() {
    let scene = scene!();
    let mut first = leader(&mut replica(&scene, "replicated", "8s")).await;
    scene.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    let other_user = scene.plane.user(&format!("{}-second", scene.namespace)).await.unwrap();
    let second = Program::start(
        replica(&scene, "replicated", "8s").env("KUBECONFIG", other_user.kubeconfig()),
    )
    .await;

    first.freeze();
    second.until_logged("working").await;
    // All that the handler waits for has come, so only the fence stands between it and its write.
    scene.set_labels("a", json!({"go": "on"})).await;
    until_done_by(&scene, "a", &second).await;
    let (steps, writes) = (first.log().matches("working").count(), scene.writes().await.len());
    first.thaw();
    first.until_logged("lost the Lease").await;
    first.until_logged("standing by").await;
    // The freeze may have caught one step half-way.
    assert!(first.log().matches("working").count() <= steps + 1);
    assert!(scene.writes().await[writes..].iter().all(|write| write.contains("leases")));
    assert!(!first.log().contains("succeeded"));
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_another_starts_and_can_lead_again() {
    let scene = scene!();
    let proxy = FaultProxy::start(scene.plane).await.unwrap();
    let first = leader(
        replica(&scene, "replicated", "8s")
            .env("KUBECONFIG", proxy.kubeconfig(&scene.user).unwrap()),
    )
    .await;
    scene.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    let mut second = Program::start(&mut replica(&scene, "replicated", "8s")).await;

    let outage = proxy.inject(Fault::refuse());
    let taken_over = time_of(&second.until_logged("working").await);
    assert!(
        time_of(first.log().lines().rfind(|line| line.contains("working")).unwrap()) < taken_over
    );
    first.until_health("/readyz", 503, "the election").await;

    drop(outage);
    scene.set_labels("a", json!({"go": "on"})).await;
    until_done_by(&scene, "a", &second).await;
    second.stop().await;
    scene.create("b", json!({})).await;
    until_done_by(&scene, "b", &first).await;
    first.until_logged("name=\"a\" handler=\"follow/daemon\"").await;
    // What it remembered of its own attempt counts for nothing against the other's record.
    until_done_by(&scene, "a", &second).await;
}

#[tokio::test]
async fn a_handler_that_blocks_past_the_renew_deadline_writes_nothing() {
    let scene = scene!();
    let program = leader(&mut replica(&scene, "replicated", "8s")).await;
    scene.create("a", json!({"spec": {"mode": "blocks"}})).await;
    until_done_by(&scene, "a", &program).await;
    let log = program.log();
    let places = ["made a child: false", "lost the Lease", "made a child: true"]
        .map(|line| log.find(line).unwrap());
    assert!(places.is_sorted());
    assert_eq!(scene.at("/api/v1/namespaces/NS/configmaps").list().await.unwrap().len(), 1);
}

#[tokio::test]
async fn the_times_in_a_lease_count_for_nothing() {
    let scene = scene!();
    // Renewed in the distant past by its own account, and without our label.
    let spec = json!({"holderIdentity": "skewed", "leaseDurationSeconds": 10, "renewTime": "2001-01-01T00:00:00.000000Z"});
    leases(&scene).create(json!({"metadata": {"name": OPERATOR}, "spec": spec})).await.unwrap();
    let program = Program::start(&mut replica(&scene, "replicated", "8s")).await;
    program.until_logged("standing by").await;
    let renewed = SystemTime::now();
    leases(&scene)
        .patch(OPERATOR, json!({"spec": {"renewTime": "2999-01-01T00:00:00.000000Z"}}))
        .await
        .unwrap();
    assert!(
        time_of(&program.until_logged("took the Lease").await)
            >= renewed + Duration::from_millis(9_990)
    );
    assert_eq!(leases(&scene).get(OPERATOR).await.unwrap().unwrap()["spec"]["leaseTransitions"], 1);
}

#[tokio::test]
async fn sigterm_finishes_the_running_handler_and_then_hands_the_lease_over() {
    let scene = scene!();
    let mut first = leader(&mut replica(&scene, "replicated", NEVER_EXPIRES)).await;
    let second = Program::start(&mut replica(&scene, "replicated", NEVER_EXPIRES)).await;
    scene.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    first.terminate();
    first.until_logged("stopping").await;
    scene.create("b", json!({})).await;
    scene.set_labels("a", json!({"go": "on"})).await;
    assert!(first.exited().await.unwrap().success());

    until_done_by(&scene, "b", &second).await;
    second.until_logged("name=\"a\" handler=\"tick/timer\"").await;
    until_done_by(&scene, "a", &first).await;
    assert!(
        time_of(&first.until_logged("succeeded").await)
            < time_of(&second.until_logged("took the Lease").await)
    );
    assert_eq!([first.complaints(), second.complaints()].concat(), [""; 0]);
}

#[tokio::test]
async fn a_standby_whose_watch_lags_repeats_nothing_when_it_takes_over() {
    let scene = scene!();
    let mut first = leader(&mut replica(&scene, "replicated", NEVER_EXPIRES)).await;
    scene.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    let proxy = FaultProxy::start(scene.plane).await.unwrap();
    let second = Program::start(
        replica(&scene, "replicated", NEVER_EXPIRES)
            .env("KUBECONFIG", proxy.kubeconfig(&scene.user).unwrap()),
    )
    .await;
    let lag = proxy.inject(Fault::stall().on(|request| request.is_watch()));
    scene.set_labels("a", json!({"go": "on"})).await;
    lag.until_fired().await;
    scene.until_recorded("a", "work/create").await;
    first.stop().await;
    second.until_logged("ticking").await;
    assert!(!second.log().contains("work/create"));
}

#[tokio::test]
async fn a_standby_is_ready_serves_webhooks_and_runs_no_timer_or_daemon() {
    let plane = ControlPlane::start().await.unwrap();
    let scene = scene!(&plane);
    let first = leader(&mut replica(&scene, "replicated", NEVER_EXPIRES)).await;
    // Only the standby has the webhook, so each denial is its answer.
    let standby = Program::start(
        replica(&scene, "replicated,gate", NEVER_EXPIRES)
            .args(["--webhook-url", &format!("https://{}", free_address())]),
    )
    .await;
    scene.create("a", json!({})).await;
    let denial =
        async || scene.widgets.patch("a?dryRun=All", json!({"spec": {"size": 101}})).await.err();
    assert_says!(until("a denial", denial).await.unwrap(), "too large");
    until("some ticks", async || (first.log().matches("ticking").count() >= 5).then_some(()))
        .await
        .unwrap();
    standby
        .until_health("/metrics", 200, "operator_objects{resource=\"widgets.test.example.com\"} 1")
        .await;
    assert_says!(standby.until_health("/metrics", 200, "").await, "\noperator_leader 0");
    assert_says!(first.until_health("/metrics", 200, "").await, "\noperator_leader 1");
    assert!(!standby.log().contains("handler="), "{}", standby.log());
}

#[tokio::test]
async fn a_replica_that_may_not_hold_a_lease_says_so() {
    let scene = scene!();
    scene
        .user
        .allow(
            None,
            json!([{"apiGroups": ["test.example.com"], "resources": ["*"], "verbs": ["*"]}]),
        )
        .await
        .unwrap();
    let program = Program::spawn(&mut replica(&scene, "plain", "8s"));
    assert_says!(
        program.until_health("/readyz", 503, "cannot list").await,
        "the election",
        "leases"
    );
    scene.user.allow_everything().await.unwrap();
    program.until_logged("took the Lease").await;
}
