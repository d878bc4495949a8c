//! Which objects and changes reach a handler.

use operator_tests::*;

async fn watch_uris(harness: &Harness) -> Vec<String> {
    harness
        .requests()
        .await
        .into_iter()
        .filter(|request| request.verb == "watch")
        .map(|request| request.uri)
        .collect()
}

mod selectors {
    use super::*;

    fn is_large(widget: &Widget) -> bool {
        widget.spec.size > 10
    }

    #[on::create(
        labels = "app=db,tier in (a,b),!skip",
        annotations = "note=two words",
        field = "spec.mode",
        value = "on",
        when = is_large
    )]
    async fn create(widget: &Widget, journal: Journal) {
        journal.note(widget.name_any());
        if widget.name_any() == "gated" {
            journal.until_set("go").await;
        }
    }

    fn matching() -> Value {
        json!({
            "metadata": {
                "labels": {"app": "db", "tier": "a"},
                "annotations": {"note": "two words"},
            },
            "spec": {"mode": "on", "size": 11},
        })
    }

    #[tokio::test]
    async fn every_filter_must_hold_and_other_objects_get_no_write() {
        let harness = harness!();
        let _running = harness.run(harness.operator().concurrency(1)).await;
        let flaws = [
            json!({"metadata": {"labels": {"tier": "c"}}}),
            json!({"metadata": {"labels": {"skip": ""}}}),
            json!({"metadata": {"annotations": {"note": "other"}}}),
            json!({"spec": {"mode": "off"}}),
            json!({"spec": {"size": 10}}),
            json!({}),
        ];
        for (n, flaw) in flaws.iter().enumerate() {
            let mut widget = matching();
            operator_core::json::patch::merge(&mut widget, flaw);
            harness.create(&format!("w{n}"), widget).await;
        }
        harness.until_recorded("w5", "create/create/spec.mode").await;
        assert_eq!(harness.until_writes(1).await, ["patch widgets w5"]);
        assert_says!(watch_uris(&harness).await[0], "labelSelector=app%3Ddb");

        harness.set_spec("w4", json!({"size": 11})).await;
        harness.set_labels("w1", json!({"skip": null})).await;
        harness.journal().until_count("w", 3).await;
        assert_eq!(harness.journal().lines(), ["w5", "w4", "w1"]);
    }

    #[tokio::test]
    async fn an_object_that_leaves_a_filtered_watch_in_mid_handler_still_gets_its_record() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("gated", matching()).await;
        harness.journal().until("gated").await;
        harness.set_labels("gated", json!({"skip": ""})).await;
        harness.create("after", matching()).await;
        harness.journal().until("after").await;
        harness.journal().set("go");
        harness.until_recorded("gated", "create/create/spec.mode").await;
        harness.set_labels("gated", json!({"skip": null})).await;
        harness.create("last", matching()).await;
        harness.until_recorded("last", "create/create/spec.mode").await;
        assert_eq!(harness.journal().lines(), ["gated", "after", "last"]);
    }
}

mod transitions {
    use super::*;

    #[on::update(id = "any", field = "spec.size")]
    #[on::update(id = "exact", field = "spec.size", old = 1, new = 2)]
    #[on::update(id = "gone", field = "spec.size", new = absent)]
    #[on::update(id = "ready", field = "spec.size", when = is_ready)]
    async fn note(_widget: &Widget, handler: Handler, diff: Diff, journal: Journal) {
        journal.note(format!("{} {:?}", handler.0, diff.iter().collect::<Vec<_>>()));
    }

    fn is_ready(widget: &Widget) -> bool {
        widget.spec.mode == "ready"
    }

    struct Handler(String);

    impl operator_runtime::extract::Extract for Handler {
        fn extract(context: &operator_runtime::extract::Context) -> Result<Self> {
            Ok(Self(context.handler().split('/').next().unwrap().into()))
        }
    }

    #[tokio::test]
    async fn old_and_new_pick_changes_and_when_defers_them() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"size": 3}})).await;
        harness.until_recorded("w", "any/update/spec.size").await;
        for (done, size) in
            [json!(2), json!(1), json!(2), json!(null), json!(5)].into_iter().enumerate()
        {
            harness.set_spec("w", json!({"size": size})).await;
            harness.journal().until_count("any", done + 1).await;
            harness.until_recorded("w", "exact/update/spec.size").await;
            harness.until_recorded("w", "gone/update/spec.size").await;
        }
        harness.set_spec("w", json!({"mode": "ready"})).await;
        harness.journal().until("ready").await;
        let picked: Vec<_> =
            harness.journal().lines().into_iter().filter(|line| !line.starts_with("any")).collect();
        assert_eq!(
            picked,
            [
                "exact [spec.size: 1 -> 2]",
                "gone [spec.size: 2 -> absent]",
                "ready [spec.size: 3 -> 5]"
            ]
        );
    }
}

mod unmatching {
    use super::*;

    #[on::delete(id = "plain", labels = "plain")]
    #[on::delete(id = "thorough", labels = "thorough", unmatched = true)]
    async fn delete(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("{} {:?}", widget.name_any(), attempt.cause()));
    }

    #[tokio::test]
    async fn the_finalizer_comes_off_even_if_that_happened_during_downtime() {
        let harness = harness!();
        let running = harness.start_operator().await;
        for name in ["plain", "thorough"] {
            harness.create(name, json!({"metadata": {"labels": {name: ""}}})).await;
            harness
                .widgets()
                .until(name, |widget| finalizers(widget) == [FINALIZER])
                .await
                .unwrap();
        }
        running.stop().await.unwrap();
        for name in ["plain", "thorough"] {
            harness.set_labels(name, json!({name: null})).await;
        }
        let _running = harness.start_operator().await;
        for name in ["plain", "thorough"] {
            harness.widgets().until(name, |widget| finalizers(widget).is_empty()).await.unwrap();
        }
        assert_eq!(harness.journal().lines(), ["thorough Unmatched"]);
        assert!(watch_uris(&harness).await.iter().all(|uri| !uri.contains("labelSelector")));
    }
}

mod events {
    use super::*;

    #[on::event]
    async fn event(widget: &Widget, attempt: Attempt, journal: Journal) -> Result<Value> {
        journal.note(format!("{:?} {}", attempt.cause(), widget.spec.size));
        ensure!(widget.spec.size != 2, "not two");
        Ok(json!({"events": journal.lines().len()}))
    }

    #[tokio::test]
    async fn each_reaches_the_handler_once_but_not_the_echo_of_its_own_write() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        for size in 1..=3 {
            harness.set_spec("w", json!({"size": size})).await;
        }
        let widget =
            harness.widgets().until("w", |widget| widget["status"]["events"] == 4).await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        harness.journal().until("Event(Deleted)").await;
        assert_eq!(
            harness.journal().lines(),
            [
                "Event(Added) 0",
                "Event(Modified) 1",
                "Event(Modified) 2",
                "Event(Modified) 3",
                "Event(Deleted) 3"
            ]
        );
        assert_eq!(record(&widget), Value::Null);
    }
}

mod flapping {
    use super::*;

    #[on::timer(labels = "ticks", interval = "20ms", initial_delay = "50ms")]
    async fn tick(widget: &Widget, journal: Journal) {
        journal.note(widget.name_any());
        if widget.name_any() == "blocker" {
            journal.until_set("go").await;
        }
    }

    #[tokio::test]
    async fn an_object_that_leaves_and_returns_between_two_turns_goes_on() {
        let harness = harness!();
        let _running = harness.run(harness.operator().concurrency(1)).await;
        let ticking = json!({"metadata": {"labels": {"ticks": ""}}});
        for name in ["w", "blocker"] {
            harness.create(name, ticking.clone()).await;
            harness.journal().until(name).await;
        }
        harness.set_labels("w", json!({"ticks": null})).await;
        harness.set_labels("w", json!({"ticks": ""})).await;
        harness.create("last", ticking).await;
        harness.until_health("/healthz", 200, "\"objects\": 3").await;
        let ticks = harness.journal().count("w");
        harness.journal().set("go");
        harness.journal().until_count("w", ticks + 3).await;
    }
}
