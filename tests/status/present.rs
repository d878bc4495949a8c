//! The SDK's conditions say what is true of the object now, and writing them wakes no handler.

use operator_tests::*;

mod waiting {
    use super::*;

    fn wait_for(what: &str) -> Result<()> {
        bail!(Waiting::new(format!("for {what}")).after(Duration::from_secs(3600)))
    }

    #[on::reconcile(condition = "Writable")]
    async fn elect(_widget: &Widget) -> Result<()> {
        wait_for("a primary")
    }

    #[on::reconcile(condition = "Ready")]
    async fn serve(_widget: &Widget) -> Result<()> {
        wait_for("the pods")
    }

    #[on::reconcile(condition = "Ready")]
    async fn expose(_widget: &Widget) -> Result<()> {
        wait_for("an address")
    }

    #[tokio::test]
    async fn reconcilers_do_not_wake_each_other_through_their_conditions() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        for start in 1..=2 {
            let running = harness.run(harness.operator().kstatus::<Widget>()).await;
            harness.advance(Duration::from_secs(60)).await.unwrap();
            running.stop().await.unwrap();
            // One write says that the work has begun, and each reconciler may have one more.
            let writes = harness.writes().await;
            assert!(writes.len() <= 4 * start, "{} writes", writes.len());
            for reconciler in ["elect", "serve", "expose"] {
                assert_eq!(harness.calls_of(reconciler).len(), start, "{reconciler}");
            }
        }
        assert_eq!(harness.complaints(), [""; 0]);
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        assert_eq!(condition(&widget, "Writable")["status"], "False");
        assert_eq!(condition(&widget, "Ready")["status"], "False");
        assert_eq!(condition(&widget, "Reconciling")["status"], "True");
    }
}

mod limited {
    use super::*;

    #[on::reconcile(condition = "Ready", rate = "1/h")]
    async fn serve(widget: &Widget, journal: Journal) {
        journal.note(format!("serve {}", widget.name_any()));
    }

    #[on::timer(condition = "Ready", interval = "500ms")]
    async fn probe(widget: &Widget, journal: Journal) {
        journal.note(format!("probe {} {}", widget.name_any(), widget.spec.size));
    }

    #[tokio::test]
    async fn a_timer_does_not_make_ready_true_for_a_reconciler_that_never_ran() {
        let harness = harness!();
        let history = History::of(&harness, WIDGETS).await;
        let _running = harness.start_operator().await;
        harness.create("first", json!({})).await;
        let is_ready = |widget: &Value| condition(widget, "Ready")["status"] == "True";
        harness.widgets().until("first", is_ready).await.unwrap();

        harness.create("second", json!({})).await;
        harness.journal().until_count("probe second", 10).await;
        assert_eq!(harness.journal().starting_with("serve"), ["serve first"]);
        let second = harness.widgets().get("second").await.unwrap().unwrap();
        assert!(!history.up_to(&second).await.iter().any(is_ready), "{}", second["status"]);
    }

    #[tokio::test]
    async fn a_timer_does_not_make_ready_true_for_an_edit_that_the_reconciler_has_not_seen() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        let widgets = harness.widgets();
        widgets.until("w", |widget| condition(widget, "Ready")["status"] == "True").await.unwrap();

        harness.set_spec("w", json!({"size": 1})).await;
        harness.journal().until_count("probe w 1", 10).await;
        assert_eq!(harness.journal().count("serve"), 1);
        let widget = widgets.get("w").await.unwrap().unwrap();
        let ready = condition(&widget, "Ready");
        assert!(ready["status"] != "True" || ready["observedGeneration"] == 1, "{ready}");
    }
}

/// Asserts that `kubectl wait` would return once the operator has nothing left to do.
async fn assert_ready_at(harness: &Harness, generation: u32) {
    harness.settle().await.unwrap();
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(widget["metadata"]["generation"], generation);
    assert_eq!(condition(&widget, "Ready")["status"], "True");
    assert_eq!(condition(&widget, "Ready")["observedGeneration"], generation);
}

mod on_create {
    use super::*;

    #[on::create(condition = "Ready")]
    async fn provision(_widget: &Widget) {}

    #[tokio::test]
    async fn ready_moves_to_the_generation_of_an_edit() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        assert_ready_at(&harness, 1).await;
        harness.set_spec("w", json!({"size": 1})).await;
        assert_ready_at(&harness, 2).await;
        harness.kubectl(&["wait", "widgets.test.example.com/w", "--for=condition=Ready"]);
        assert_eq!(harness.calls_of("provision").len(), 1);
    }

    #[tokio::test]
    async fn ready_moves_to_the_generation_of_an_edit_during_downtime() {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        assert_ready_at(&harness, 1).await;
        running.stop().await.unwrap();
        harness.set_spec("w", json!({"size": 1})).await;
        let _running = harness.start_operator().await;
        assert_ready_at(&harness, 2).await;
        assert_eq!(harness.calls_of("provision").len(), 1);
    }
}

mod on_a_field {
    use super::*;

    #[on::field(field = "spec.size", condition = "Ready")]
    async fn resize(_widget: &Widget) {}

    #[tokio::test]
    async fn ready_moves_to_the_generation_of_an_edit_of_another_field() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"size": 1}})).await;
        assert_ready_at(&harness, 1).await;
        harness.set_spec("w", json!({"mode": "fast"})).await;
        assert_ready_at(&harness, 2).await;
        assert_eq!(harness.calls_of("resize").len(), 1);
    }
}
