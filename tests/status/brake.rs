//! What a rival or the server keeps undoing is written less and less often, with one warning.

use operator_tests::*;

/// The messages of the Events with this reason. An Event that was repeated counts each time.
async fn warnings(harness: &Harness, reason: &str) -> Vec<String> {
    let mut messages = Vec::new();
    for event in harness.json_events().await {
        if event["reason"] == reason {
            assert_eq!(event["type"], "Warning");
            let count = event["series"]["count"].as_u64().or(event["count"].as_u64());
            for _ in 0..count.unwrap_or(1) {
                messages.push(event["message"].to_string());
            }
        }
    }
    messages
}

mod rival {
    use super::*;

    const REWRITES_AT_ONCE: usize = 8;

    #[on::reconcile]
    async fn serve(_widget: &Widget, edit: Edit) -> Value {
        edit.label("team", "ours");
        json!({"team": "ours"})
    }

    /// Sends `undoing` to `target` again and again. `pointer` leads to the field that it changes.
    async fn is_slowed(target: &str, undoing: Value, pointer: &str) {
        let harness = harness!();
        let widgets = harness.widgets();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.settle().await.unwrap();

        let target = format!("{target}?fieldManager=team-labeller");
        let mut rewrites = 0;
        loop {
            widgets.patch(&target, undoing.clone()).await.unwrap();
            if !is_ours_after(&harness, Duration::ZERO, pointer).await {
                break;
            }
            rewrites += 1;
            // On a slow machine, the first waits may be over before the test looks.
            assert!(rewrites < REWRITES_AT_ONCE + 8, "there is no brake");
        }
        assert!(rewrites >= REWRITES_AT_ONCE, "only {rewrites} rewrites came at once");

        // The operator never gives up, but a few rounds later it waits longer than at first.
        for _ in 0..5 {
            let is_ours = async || {
                is_ours_after(&harness, Duration::from_secs(10), pointer).await.then_some(())
            };
            until("the next rewrite", is_ours).await.unwrap();
            widgets.patch(&target, undoing.clone()).await.unwrap();
        }
        assert!(!is_ours_after(&harness, Duration::from_secs(2), pointer).await);
        assert!(is_ours_after(&harness, Duration::from_secs(3600), pointer).await);

        let warnings = warnings(&harness, "Contested").await;
        assert_eq!(warnings.len(), 1, "{warnings:?}");
        assert_says!(warnings[0], "team-labeller");
    }

    async fn is_ours_after(harness: &Harness, wait: Duration, pointer: &str) -> bool {
        harness.advance(wait).await.unwrap();
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        widget.pointer(pointer).unwrap() == "ours"
    }

    #[tokio::test]
    async fn a_label_that_keeps_being_undone_is_written_less_often() {
        let undoing = json!({"metadata": {"labels": {"team": "theirs"}}});
        is_slowed("w", undoing, "/metadata/labels/team").await;
    }

    #[tokio::test]
    async fn a_status_field_that_keeps_being_undone_is_written_less_often() {
        is_slowed("w/status", json!({"status": {"team": "theirs"}}), "/status/team").await;
    }
}

mod pruned_conditions {
    use super::*;

    /// Lets a timer tick for an object whose CRD prunes the `status` and `reason` of a condition.
    async fn ticks_write_nothing(harness: &Harness, kind: &str, subresources: Value) {
        let text = json!({"type": "string"});
        let condition = json!({
            "type": "object",
            "properties": {"type": text, "message": text, "lastTransitionTime": text},
        });
        let status = json!({
            "x-kubernetes-preserve-unknown-fields": null,
            "properties": {"conditions": {"type": "array", "items": condition}},
        });
        let version = json!({
            "subresources": subresources,
            "schema": {"openAPIV3Schema": {"properties": {"status": status}}},
        });
        harness.install(crd(kind, json!({}), version)).await;
        let _running = harness.start_operator().await;
        let object = format!("{{apiVersion: {OPERATOR}/v1, kind: {kind}, metadata: {{name: w}}}}");
        harness.apply(&object).await.unwrap();
        harness.until_event("FieldsDropped").await;
        harness.advance(Duration::from_secs(1)).await.unwrap();

        let writes = harness.writes().await.len();
        let ticks = harness.calls_of("probe").len();
        for _ in 0..8 {
            harness.advance(Duration::from_secs(60)).await.unwrap();
        }
        assert!(harness.calls_of("probe").len() >= ticks + 8);
        assert_eq!(harness.writes().await.len(), writes);
        assert_eq!(warnings(harness, "FieldsDropped").await.len(), 1);
    }

    mod no_subresource {
        use super::*;

        #[on::timer("test.example.com", "v1", "flatgauges", interval = "1s", condition = "Ready")]
        async fn probe(_gauge: &DynamicObject) {}

        #[tokio::test]
        async fn a_timer_does_not_write_them_at_each_tick() {
            ticks_write_nothing(&harness!(), "FlatGauge", json!(null)).await;
        }
    }

    mod subresource {
        use super::*;

        #[on::timer("test.example.com", "v1", "tersegauges", interval = "1s", condition = "Ready")]
        async fn probe(_gauge: &DynamicObject) {}

        #[tokio::test]
        async fn a_timer_does_not_write_them_at_each_tick() {
            ticks_write_nothing(&harness!(), "TerseGauge", json!({"status": {}})).await;
        }
    }
}
