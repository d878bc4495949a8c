//! `Edit::commit` of values that the object had when the handler was called.

use operator_tests::*;

#[on::create]
async fn provision(_widget: &Widget, edit: Edit, journal: Journal) {
    journal.note("called");
    journal.until_set("commit").await;
    let committed = edit.status(json!({"intent": 1})).annotation("intent", "yes").commit().await;
    journal.note(format!("committed {}", committed.is_ok()));
    journal.until_set("end").await;
}

/// Has the handler called with a Widget that has all that the handler is about to commit.
async fn call(harness: &Harness) -> RunningOperator {
    harness.create("w", json!({"metadata": {"annotations": {"intent": "yes"}}})).await;
    harness.widgets().patch("w/status", json!({"status": {"intent": 1}})).await.unwrap();
    let running = harness.start_operator().await;
    harness.journal().until("called").await;
    running
}

#[tokio::test]
async fn it_stores_the_value_again_if_somebody_has_removed_it() {
    let harness = harness!();
    let _running = call(&harness).await;
    let stall = harness.inject_checked(Fault::stall().on(|request| request.is_watch()));
    harness.widgets().patch("w/status", json!({"status": {"intent": null}})).await.unwrap();
    stall.until_fired().await;
    harness.journal().set("commit");
    harness.journal().until("committed true").await;
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(widget["status"]["intent"], 1);
}

#[tokio::test]
async fn it_fails_if_the_object_has_gone() {
    let harness = harness!();
    let _running = call(&harness).await;
    harness.widgets().delete("w").await.unwrap();
    harness.journal().set("commit");
    harness.journal().until("committed").await;
    assert_eq!(harness.journal().lines(), ["called", "committed false"]);
}
