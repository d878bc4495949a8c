//! The system's clock is set while the operator runs, as by NTP or after a VM has been paused.

use std::{fs, process::Command};

use k8s_openapi::jiff::Timestamp;
use operator_tests::*;

use crate::fixture_in;

#[tokio::test]
async fn cron_and_conditions_follow_the_wall_clock_and_intervals_and_leases_do_not() {
    let harness = harness!();
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("clock_step.so");
    let step = folder.path().join("step");
    let source = root().join("tests/support/clock_step.c");
    let compiled =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
    assert!(compiled.unwrap().success());

    let mut command = fixture_in(&harness, "hourly");
    command.env("LD_PRELOAD", &library).env("CLOCK_STEP", &step);
    command.args([
        "--leader-elect",
        "--lease-duration=30s",
        "--own-namespace",
        harness.namespace(),
    ]);
    let program = Program::start(&mut command).await;
    program.until_logged("took the Lease").await;
    harness.create("early", json!({})).await;
    program.until_logged("an hour has passed for early").await;

    let after_the_step = Timestamp::now().as_second() + 2 * 3600;
    fs::write(&step, "").unwrap();
    let has_ticked = |widget: &Value| widget["status"]["tickedAt"].as_i64() >= Some(after_the_step);
    harness.widgets().until("early", has_ticked).await.unwrap();

    harness.create("late", json!({})).await;
    let is_created = |widget: &Value| condition(widget, "Created")["status"] == "True";
    let late = harness.widgets().until("late", is_created).await.unwrap();
    let stamp = condition(&late, "Created")["lastTransitionTime"].as_str().unwrap().to_owned();
    assert!(stamp.parse::<Timestamp>().unwrap().as_second() >= after_the_step, "{stamp}");

    harness.create("failing", json!({"spec": {"mode": "fails"}})).await;
    let progress = |widget: &Value| record(widget)["handlers"]["create/create"]["open"].clone();
    let has_failed = |widget: &Value| progress(widget)["next"].is_number();
    let open = progress(&harness.widgets().until("failing", has_failed).await.unwrap());
    for member in ["since", "next"] {
        assert!(open[member].as_i64() >= Some(after_the_step * 1000), "{open}");
    }
    let is_after_the_step = |time: &Value| {
        time.as_str().unwrap().parse::<Timestamp>().unwrap().as_second() >= after_the_step
    };
    let event = harness.until_event("HandlerFailed").await;
    assert!(is_after_the_step(&event["firstTimestamp"]), "{event}");
    assert!(is_after_the_step(&event["lastTimestamp"]), "{event}");
    let leases = harness.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases");
    leases.until(OPERATOR, |lease| is_after_the_step(&lease["spec"]["renewTime"])).await.unwrap();

    assert_eq!(program.log().matches("an hour has passed for early").count(), 1);
    assert!(!program.log().contains("lost the Lease"));
}
