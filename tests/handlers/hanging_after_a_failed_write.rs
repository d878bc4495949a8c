//! A failed write of one handler's outcome is retried while a later handler hangs.

use operator_tests::*;

#[on::create]
async fn provision(_widget: &Widget, journal: Journal) -> Value {
    journal.note("create");
    journal.until_set("return").await;
    json!({"id": "i-1"})
}

#[on::create]
async fn restore(_widget: &Widget, journal: Journal) {
    journal.note("hanging");
    std::future::pending::<()>().await;
}

/// Has `restore` hang while `outage` fails the writes of what `provision` has returned, and
/// then ends the outage.
async fn hang_during(harness: &Harness, outage: Fault) {
    harness.create("w", json!({})).await;
    harness.journal().until("create").await;
    let outage = harness.inject_checked(outage);
    harness.journal().set("return");
    harness.journal().until("hanging").await;
    drop(outage);
}

#[tokio::test]
async fn the_result_is_stored_and_leaves_the_record_while_a_later_call_hangs() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    let outage = Fault::reply(503, "busy").on(|request| request.uri.contains("/status"));
    hang_during(&harness, outage).await;
    let is_stored =
        |widget: &Value| widget["status"]["id"] == "i-1" && record(widget)["results"].is_null();
    harness.widgets().until("w", is_stored).await.unwrap();
    assert_eq!(harness.journal().lines(), ["create", "hanging"]);
}

#[tokio::test]
async fn the_record_is_stored_while_a_later_call_hangs_so_a_crash_repeats_nothing() {
    let harness = harness!();
    let running = harness.start_operator().await;
    let outage = Fault::reply(503, "busy").on(|request| request.method == "PATCH");
    hang_during(&harness, outage).await;
    harness.until_recorded("w", "provision/create").await;
    drop(running);

    let _running = harness.start_operator().await;
    harness.journal().until_count("hanging", 2).await;
    harness.widgets().until("w", |widget| widget["status"]["id"] == "i-1").await.unwrap();
    assert_eq!(harness.journal().count("create"), 1);
}
