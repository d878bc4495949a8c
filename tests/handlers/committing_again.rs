//! `Edit::commit` after an earlier attempt's commit has failed.

use operator_tests::*;

#[on::create]
async fn provision(_widget: &Widget, edit: Edit, journal: Journal) -> Result<()> {
    let intent = journal.count("committed") + 1;
    let committed = edit.status(json!({"intent": intent})).commit().await;
    journal.note(format!("committed {}", committed.is_ok()));
    bail!(Waiting::new("for the next attempt"))
}

#[tokio::test]
async fn it_fails_while_the_record_has_the_earlier_value_that_a_restart_would_write() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    let status_outage = harness
        .inject_checked(Fault::reply(503, "busy").on(|request| request.uri.contains("/status")));
    harness.create("w", json!({})).await;
    harness.widgets().until("w", |widget| !record(widget)["results"].is_null()).await.unwrap();
    let _record_outage = harness.inject_checked(
        Fault::reply(503, "busy")
            .on(|request| request.method == "PATCH" && !request.uri.contains("/status")),
    );
    drop(status_outage);
    harness.widgets().until("w", |widget| widget["status"]["intent"] == 2).await.unwrap();
    harness.journal().until_count("committed", 2).await;
    assert_eq!(harness.journal().count("committed true"), 0);
}
