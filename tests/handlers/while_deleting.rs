//! A reconciler with `while_deleting` goes on while a deletion waits for a delete handler.

use operator_tests::*;

mod backup {
    use super::*;

    #[on::reconcile(while_deleting)]
    async fn fail_over(widget: &Widget, journal: Journal) -> Value {
        journal.note(format!("fail over {}", widget.spec.size));
        json!({"primary": widget.spec.size})
    }

    #[on::reconcile]
    async fn serve(widget: &Widget, journal: Journal) {
        journal.note(format!("serve {}", widget.spec.size));
    }

    #[on::delete]
    async fn back_up(_widget: &Widget, journal: Journal) -> Result<()> {
        journal.note("back up");
        ensure!(journal.is_set("backed up"), Waiting::new("for the last backup"));
        Ok(())
    }

    #[tokio::test]
    async fn it_runs_until_the_delete_handler_has_finished_also_after_a_restart() {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness.create("w", json!({"metadata": {"finalizers": ["other.example.com/x"]}})).await;
        harness.settle().await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        harness.journal().until("back up").await;
        harness.set_spec("w", json!({"size": 1})).await;
        harness.widgets().until("w", |widget| widget["status"]["primary"] == 1).await.unwrap();

        running.stop().await.unwrap();
        harness.set_spec("w", json!({"size": 2})).await;
        let _running = harness.start_operator().await;
        harness.widgets().until("w", |widget| widget["status"]["primary"] == 2).await.unwrap();

        harness.journal().set("backed up");
        harness.advance(Duration::from_secs(11)).await.unwrap();
        harness
            .widgets()
            .until("w", |widget| !finalizers(widget).contains(&FINALIZER))
            .await
            .unwrap();
        harness.set_spec("w", json!({"size": 3})).await;
        harness.settle().await.unwrap();
        let journal = harness.journal();
        assert_eq!(
            [journal.count("fail over 3"), journal.count("serve 1"), journal.count("serve 2")],
            [0; 3]
        );
    }
}

mod teardown {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    #[on::reconcile(while_deleting)]
    async fn serve(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        let applied = maps
            .apply(serde_json::from_value(json!({"metadata": {"name": widget.name_any()}}))?)
            .await;
        journal.note(if applied.is_ok() { "applied" } else { "refused" });
        applied.map(drop)
    }

    #[on::delete]
    async fn tear_down(
        _widget: &Widget,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        maps.delete_all().await?;
        ensure!(
            journal.count("refused") > 0,
            Waiting::new("for the test").after(Duration::from_millis(100))
        );
        Ok(())
    }

    #[tokio::test]
    async fn it_does_not_make_again_what_a_delete_handler_has_deleted() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("applied").await;
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        let maps = harness.at("/api/v1/namespaces/NS/configmaps");
        assert_eq!(maps.get("w").await.unwrap(), None);
    }
}
