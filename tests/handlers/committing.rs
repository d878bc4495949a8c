//! `Edit::commit`, with which a handler has its edits stored before it goes on.

use operator_tests::*;

async fn commit(widget: &Widget, edit: &Edit, journal: &Journal) -> Result<()> {
    edit.status(json!({"intent": widget.spec.size})).annotation("intent", "yes");
    if widget.spec.mode == "invalid" {
        edit.label("intent", "not a label's value");
    }
    if let Err(error) = edit.commit().await {
        journal.note(format!("failed: {error:#}"));
        if edit.commit().await.is_ok() {
            journal.note("committed what was not stored");
        }
        bail!(Permanent::new("no intent"));
    }
    journal.note("committed");
    journal.until_set("go").await;
    journal.note("ended");
    Ok(())
}

#[on::create(labels = "by=create")]
#[on::reconcile(labels = "by=reconcile")]
#[on::daemon(labels = "by=daemon")]
async fn provision(widget: &Widget, edit: Edit, journal: Journal) -> Result<()> {
    commit(widget, &edit, &journal).await
}

async fn the_edits_are_stored_when_it_returns(by: &str) {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"by": by}}, "spec": {"size": 7}})).await;
    harness.journal().until("committed").await;
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(widget["status"]["intent"], 7);
    assert_eq!(widget["metadata"]["annotations"]["intent"], "yes");

    harness.journal().set("go");
    harness.journal().until("ended").await;
    harness.settle().await.unwrap();
    assert_eq!(harness.journal().lines(), ["committed", "ended"]);
}

#[tokio::test]
async fn a_create_handlers_edits_are_stored_when_it_returns() {
    the_edits_are_stored_when_it_returns("create").await;
}

#[tokio::test]
async fn a_reconcilers_edits_are_stored_when_it_returns_and_do_not_wake_the_reconciler() {
    the_edits_are_stored_when_it_returns("reconcile").await;
}

#[tokio::test]
async fn a_daemons_edits_are_stored_when_it_returns() {
    the_edits_are_stored_when_it_returns("daemon").await;
}

#[tokio::test]
async fn it_fails_if_the_write_does_and_the_edits_are_stored_later() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    let outage = Fault::reply(503, "busy").on(|request| request.uri.contains("/status")).times(1);
    let _outage = harness.inject_checked(outage);
    harness
        .create("w", json!({"metadata": {"labels": {"by": "create"}}, "spec": {"size": 7}}))
        .await;
    harness.widgets().until("w", |widget| widget["status"]["intent"] == 7).await.unwrap();
    assert_says!(harness.journal().lines()[0], "failed: cannot commit", "503");
}

#[tokio::test]
async fn it_fails_if_the_server_rejects_an_edit() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    let labels = json!({"by": "create"});
    harness.create("w", json!({"metadata": {"labels": labels}, "spec": {"mode": "invalid"}})).await;
    harness.until_event("HandlerGaveUp").await;
    let [line] = harness.journal().lines().try_into().unwrap();
    assert_says!(line, "failed: cannot commit", "metadata.labels");
}
