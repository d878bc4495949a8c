//! `--leader-elect`: P1 to P3.

use std::{process::Command, time::SystemTime};

use operator_tests::*;

use crate::fixture_in;

/// So long that a standby which takes over within a test's patience must have been handed the
/// Lease.
const NEVER_EXPIRES: &str = "10m";

fn replica(harness: &Harness, modules: &str, lease: &str) -> Command {
    let mut command = fixture_in(harness, modules);
    command.args([
        "--leader-elect",
        "--lease-duration",
        lease,
        "--own-namespace",
        harness.namespace(),
    ]);
    command
}

async fn leader(command: &mut Command) -> Program {
    let program = Program::start(command).await;
    program.until_logged("took the Lease").await;
    program
}

fn leases(harness: &Harness) -> Objects {
    harness.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases")
}

fn time_of(line: &str) -> SystemTime {
    line.split(' ').next().unwrap().parse::<k8s_openapi::jiff::Timestamp>().unwrap().into()
}

/// Asserts that `one` logs `text` and `other` has not, so that a reworded message fails the test.
async fn assert_only_in(one: &Program, other: &Program, text: &str) {
    one.until_logged(text).await;
    assert!(!other.log().contains(text), "{}", other.log());
}

async fn until_done_by(harness: &Harness, name: &str, program: &Program) {
    harness.widgets().until(name, |widget| widget["status"]["by"] == program.id()).await.unwrap();
}

#[tokio::test]
async fn a_frozen_leader_wakes_up_deposed_and_takes_no_further_step() {
    let harness = harness!();
    let mut first = leader(&mut replica(&harness, "replicated", "8s")).await;
    harness.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    let other_user =
        harness.plane().user(&format!("{}-second", harness.namespace())).await.unwrap();
    let second = Program::start(
        replica(&harness, "replicated", "8s").env("KUBECONFIG", other_user.kubeconfig()),
    )
    .await;

    first.freeze();
    second.until_logged("working").await;
    // All that the handler waits for has come, so only the fence stands between it and its write.
    harness.set_labels("a", json!({"go": "on"})).await;
    until_done_by(&harness, "a", &second).await;
    let (steps, writes) = (first.log().matches("working").count(), harness.writes().await.len());
    first.thaw();
    first.until_logged("lost the Lease").await;
    first.until_logged("standing by").await;
    // The freeze may have caught one step half-way.
    assert!(first.log().matches("working").count() <= steps + 1);
    assert!(harness.writes().await[writes..].iter().all(|write| write.contains("leases")));
    assert_only_in(&second, &first, "succeeded").await;
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_another_starts_and_can_lead_again() {
    let harness = harness!();
    let proxy = FaultProxy::start(harness.plane()).await.unwrap();
    let first = leader(
        replica(&harness, "replicated", "8s")
            .env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap()),
    )
    .await;
    harness.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    let mut second = Program::start(&mut replica(&harness, "replicated", "8s")).await;

    let outage = proxy.inject(Fault::refuse());
    let taken_over = time_of(&second.until_logged("working").await);
    assert!(
        time_of(first.log().lines().rfind(|line| line.contains("working")).unwrap()) < taken_over
    );
    first.until_health("/readyz", 503, "the election").await;

    drop(outage);
    harness.set_labels("a", json!({"go": "on"})).await;
    until_done_by(&harness, "a", &second).await;
    second.stop().await;
    harness.create("b", json!({})).await;
    until_done_by(&harness, "b", &first).await;
    first.until_logged("name=\"a\" handler=\"follow/daemon\"").await;
    // What it remembered of its own attempt counts for nothing against the other's record.
    until_done_by(&harness, "a", &second).await;
}

#[tokio::test]
async fn a_handler_that_blocks_past_the_renew_deadline_writes_nothing() {
    let harness = harness!();
    let program = leader(&mut replica(&harness, "replicated", "8s")).await;
    harness.create("a", json!({"spec": {"mode": "blocks"}})).await;
    until_done_by(&harness, "a", &program).await;
    let log = program.log();
    let places = ["made a child: false", "lost the Lease", "made a child: true"]
        .map(|line| log.find(line).unwrap());
    assert!(places.is_sorted());
    assert_eq!(harness.at("/api/v1/namespaces/NS/configmaps").list().await.unwrap().len(), 1);
}

#[tokio::test]
async fn the_times_in_a_lease_count_for_nothing() {
    let harness = harness!();
    // Renewed in the distant past by its own account, and without our label.
    let spec = json!({
        "holderIdentity": "skewed",
        "leaseDurationSeconds": 10,
        "renewTime": "2001-01-01T00:00:00.000000Z",
    });
    leases(&harness).create(json!({"metadata": {"name": OPERATOR}, "spec": spec})).await.unwrap();
    let program = Program::start(&mut replica(&harness, "replicated", "8s")).await;
    program.until_logged("standing by").await;
    let renewed = SystemTime::now();
    leases(&harness)
        .patch(OPERATOR, json!({"spec": {"renewTime": "2999-01-01T00:00:00.000000Z"}}))
        .await
        .unwrap();
    assert!(
        time_of(&program.until_logged("took the Lease").await)
            >= renewed + Duration::from_millis(9_990)
    );
    assert_eq!(
        leases(&harness).get(OPERATOR).await.unwrap().unwrap()["spec"]["leaseTransitions"],
        1
    );
}

#[tokio::test]
async fn sigterm_finishes_the_running_handler_and_then_hands_the_lease_over() {
    let harness = harness!();
    let mut first = leader(&mut replica(&harness, "replicated", NEVER_EXPIRES)).await;
    let second = Program::start(&mut replica(&harness, "replicated", NEVER_EXPIRES)).await;
    harness.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    first.terminate();
    first.until_logged("stopping").await;
    harness.create("b", json!({})).await;
    harness.set_labels("a", json!({"go": "on"})).await;
    assert!(first.exited().await.unwrap().success());

    until_done_by(&harness, "b", &second).await;
    second.until_logged("name=\"a\" handler=\"tick/timer\"").await;
    until_done_by(&harness, "a", &first).await;
    assert!(
        time_of(&first.until_logged("succeeded").await)
            < time_of(&second.until_logged("took the Lease").await)
    );
    assert_eq!([first.complaints(), second.complaints()].concat(), [""; 0]);
}

#[tokio::test]
async fn a_standby_whose_watch_lags_repeats_nothing_when_it_takes_over() {
    let harness = harness!();
    let mut first = leader(&mut replica(&harness, "replicated", NEVER_EXPIRES)).await;
    harness.create("a", json!({"spec": {"mode": "gated"}})).await;
    first.until_logged("working").await;
    let proxy = FaultProxy::start(harness.plane()).await.unwrap();
    let second = Program::start(
        replica(&harness, "replicated", NEVER_EXPIRES)
            .env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap()),
    )
    .await;
    let lag = proxy.inject(Fault::stall().on(|request| request.is_watch()));
    harness.set_labels("a", json!({"go": "on"})).await;
    lag.until_fired().await;
    harness.until_recorded("a", "work/create").await;
    first.stop().await;
    second.until_logged("ticking").await;
    assert_only_in(&first, &second, "work/create").await;
}

#[tokio::test]
async fn a_standby_is_ready_serves_webhooks_and_runs_no_timer_or_daemon() {
    let plane = Arc::new(ControlPlane::start().await.unwrap());
    let harness = harness!(plane.clone());
    let first = leader(&mut replica(&harness, "replicated", NEVER_EXPIRES)).await;
    // Only the standby has the webhook, so each denial is its answer.
    let standby = Program::start(
        replica(&harness, "replicated,gate", NEVER_EXPIRES)
            .args(["--webhook-url", &format!("https://{}", free_address())]),
    )
    .await;
    harness.create("a", json!({})).await;
    let denial = async || {
        harness.widgets().patch("a?dryRun=All", json!({"spec": {"size": 101}})).await.err()
    };
    assert_says!(until("a denial", denial).await.unwrap(), "too large");
    until("some ticks", async || (first.log().matches("ticking").count() >= 5).then_some(()))
        .await
        .unwrap();
    standby
        .until_health("/metrics", 200, "operator_objects{resource=\"widgets.test.example.com\"} 1")
        .await;
    assert_says!(standby.until_health("/metrics", 200, "").await, "\noperator_leader 0");
    assert_says!(first.until_health("/metrics", 200, "").await, "\noperator_leader 1");
    assert_only_in(&first, &standby, "handler=").await;
}

#[tokio::test]
async fn a_replica_that_may_not_hold_a_lease_says_so() {
    let harness = harness!();
    harness
        .user()
        .allow(
            None,
            json!([{"apiGroups": ["test.example.com"], "resources": ["*"], "verbs": ["*"]}]),
        )
        .await
        .unwrap();
    let program = Program::spawn(&mut replica(&harness, "plain", "8s"));
    assert_says!(
        program.until_health("/readyz", 503, "cannot list").await,
        "the election",
        "leases"
    );
    harness.user().allow_everything().await.unwrap();
    program.until_logged("took the Lease").await;
}
