//! Deleting, unmatching and stopping follow one set of rules.

use operator_tests::*;

mod unmatching {
    use super::*;

    #[on::daemon(labels = "on")]
    async fn follow(_widget: &Widget, stop: Stop, journal: Journal) {
        journal.note("following");
        stop.wait().await;
        journal.note("stopping");
        journal.until_set("stopped").await;
        journal.note("stopped");
    }

    #[on::update(labels = "on", field = "spec.size", finally = unlock)]
    async fn resize(_widget: &Widget, journal: Journal) -> Result<()> {
        journal.note("resize");
        bail!(Waiting::new("for ever").after(Duration::from_secs(3600)))
    }

    async fn unlock(_widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("finally {:?}", attempt.ending().unwrap()));
    }

    #[on::delete(labels = "on", unmatched)]
    async fn clean_up(_widget: &Widget, journal: Journal) {
        journal.note("delete");
    }

    #[tokio::test]
    async fn stops_daemons_then_runs_finally_then_deletes_and_keeps_the_change_due() {
        let harness = harness!();
        let _running = harness.run(harness.operator().concurrency(1)).await;
        harness.create("w", json!({"metadata": {"labels": {"on": ""}}})).await;
        harness.journal().until("following").await;
        harness.set_spec("w", json!({"size": 1})).await;
        harness.journal().until("resize").await;
        harness.set_labels("w", json!({"on": null})).await;
        harness.journal().until("stopping").await;
        harness
            .widgets()
            .until("w", |widget| record(widget).to_string().contains("overtaken"))
            .await
            .unwrap();
        harness.journal().set("stopped");
        harness.widgets().until("w", |widget| finalizers(widget).is_empty()).await.unwrap();
        assert_eq!(
            harness.journal().lines(),
            ["following", "resize", "stopping", "stopped", "finally Overtaken", "delete"]
        );
        harness.set_labels("w", json!({"on": ""})).await;
        harness.journal().until_count("resize", 2).await;
    }
}

mod beside_a_daemon {
    use super::*;

    #[on::daemon]
    async fn follow(_widget: &Widget, stop: Stop, edit: Edit, journal: Journal) {
        journal.note("following");
        journal.until_set("resizing").await;
        edit.status(json!({"during": true})).label("during", "yes");
        stop.wait().await;
        journal.note("stopped");
    }

    #[on::update(field = "spec.size")]
    async fn resize(_widget: &Widget, journal: Journal) {
        journal.note("resize");
        journal.set("resizing");
        journal.until_set("finish").await;
    }

    #[tokio::test]
    async fn a_long_handler_holds_up_neither_its_edits_nor_its_stop() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("following").await;
        harness.set_spec("w", json!({"size": 1})).await;
        let is_edited = |it: &Value| {
            it["status"]["during"] == true && it["metadata"]["labels"]["during"] == "yes"
        };
        harness.widgets().until("w", is_edited).await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        harness.journal().until("stopped").await;
        harness.journal().set("finish");
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(harness.journal().lines(), ["following", "resize", "stopped"]);
    }
}

mod deleted_before_the_start {
    use super::*;

    #[on::update(field = "spec.size")]
    async fn resize(widget: &Widget, stop: Stop, journal: Journal) {
        journal.note(format!("resize {}", widget.metadata.deletion_timestamp.is_some()));
        stop.wait().await;
    }

    #[on::delete]
    async fn clean_up(_widget: &Widget) {}

    #[tokio::test]
    async fn a_handler_finds_its_stop_set() {
        let harness = harness!();
        let _running = harness.run(harness.operator()).await;
        harness.create("w", json!({})).await;
        harness.until_recorded("w", "resize/update/spec.size").await;
        // The operator stores its intent to run the handler, and hears of the deletion before it
        // gets the reply to that write.
        let reply = harness.inject_checked(Fault::stall().on(|request| request.method == "PATCH"));
        harness.set_spec("w", json!({"size": 1})).await;
        harness
            .widgets()
            .until("w", |widget| record(widget).to_string().contains("open"))
            .await
            .unwrap();
        harness.widgets().delete("w").await.unwrap();
        let deleting = "operator_stuck_deletions{resource=\"widgets.test.example.com\"} 1";
        harness.until_health("/metrics", 200, deleting).await;
        reply.until_fired().await;
        drop(reply);
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(harness.journal().lines(), ["resize false"]);
    }
}

mod keys {
    use super::*;

    #[on::update(field = "spec.size", finally = unlock)]
    async fn resize(_widget: &Widget) {}

    async fn unlock(widget: &Widget, attempt: Attempt, journal: Journal) -> Result<()> {
        journal.note(attempt.idempotency_key());
        ensure!(
            widget.spec.mode != "waiting",
            Waiting::new("not yet").after(Duration::from_secs(3600))
        );
        std::future::pending().await
    }

    #[on::delete(labels = "on", unmatched)]
    async fn clean_up(_widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(attempt.idempotency_key());
        std::future::pending().await
    }

    /// With no grace period a stop cancels the handler, and stores as little as a crash does.
    async fn keys_across(harness: &Harness, cause: Value, edits: &[Value]) -> Vec<String> {
        let start = async || harness.run(harness.operator().grace_period(Duration::ZERO)).await;
        let running = start().await;
        harness.create("w", json!({"metadata": {"labels": {"on": ""}}})).await;
        harness.until_recorded("w", "resize/update/spec.size").await;
        harness.widgets().patch("w", cause).await.unwrap();
        for (count, edit) in (1..).zip(edits) {
            harness.journal().until_count("", count).await;
            harness.widgets().patch("w", edit.clone()).await.unwrap();
        }
        harness.journal().until_count("", edits.len() + 1).await;
        running.stop().await.unwrap();
        let _running = start().await;
        harness.journal().until_count("", edits.len() + 2).await;
        let mut keys = harness.journal().lines();
        keys.dedup();
        keys
    }

    #[tokio::test]
    async fn a_finally_has_one_key_through_an_edit_and_a_crash() {
        let (cause, edit) =
            (json!({"spec": {"size": 1, "mode": "waiting"}}), json!({"spec": {"mode": ""}}));
        assert_eq!(keys_across(&harness!(), cause, &[edit]).await.len(), 1);
    }

    #[tokio::test]
    async fn an_unmatched_delete_has_one_key_through_a_crash() {
        assert_eq!(
            keys_across(&harness!(), json!({"metadata": {"labels": null}}), &[]).await.len(),
            1
        );
    }
}

mod moved_on {
    use super::*;

    #[on::field(field = "spec.mode", new = "backup", backoff = "1h")]
    async fn back_up(_widget: &Widget) -> Result<()> {
        bail!("the bucket is full")
    }

    #[tokio::test]
    async fn a_retry_that_is_dropped_gives_a_warning() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"mode": "backup"}})).await;
        harness.until_event("HandlerFailed").await;
        harness.set_spec("w", json!({"mode": "idle"})).await;
        assert_says!(
            harness.until_event("RetryDropped").await["message"],
            "back_up/field/spec.mode",
            "the bucket is full"
        );
    }
}
