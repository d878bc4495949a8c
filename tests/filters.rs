//! Which objects and changes reach a handler.

use operator_tests::*;

async fn watch_uris(scene: &Scene<'_>) -> Vec<String> {
    scene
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

    #[on::create(labels = "app=db,tier in (a,b),!skip", annotations = "note=two words", field = "spec.mode", value = "on", when = is_large)]
    async fn create(widget: &Widget, journal: Journal) {
        journal.note(widget.name_any());
        if widget.name_any() == "gated" {
            journal.until_set("go").await;
        }
    }

    fn matching() -> Value {
        json!({"metadata": {"labels": {"app": "db", "tier": "a"}, "annotations": {"note": "two words"}}, "spec": {"mode": "on", "size": 11}})
    }

    #[tokio::test]
    async fn every_filter_must_hold_and_other_objects_get_no_write() {
        let scene = scene!();
        let _running = scene.run(scene.operator().concurrency(1)).await;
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
            scene.create(&format!("w{n}"), widget).await;
        }
        scene.until_recorded("w5", "create/create/spec.mode").await;
        assert_eq!(scene.until_writes(1).await, ["patch widgets w5"]);
        assert_says!(watch_uris(&scene).await[0], "labelSelector=app%3Ddb");

        scene.set_spec("w4", json!({"size": 11})).await;
        scene.set_labels("w1", json!({"skip": null})).await;
        scene.journal.until_count("w", 3).await;
        assert_eq!(scene.journal.lines(), ["w5", "w4", "w1"]);
    }

    #[tokio::test]
    async fn an_object_that_leaves_a_filtered_watch_in_mid_handler_still_gets_its_record() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("gated", matching()).await;
        scene.journal.until("gated").await;
        scene.set_labels("gated", json!({"skip": ""})).await;
        scene.create("after", matching()).await;
        scene.journal.until("after").await;
        scene.journal.set("go");
        scene.until_recorded("gated", "create/create/spec.mode").await;
        scene.set_labels("gated", json!({"skip": null})).await;
        scene.create("last", matching()).await;
        scene.until_recorded("last", "create/create/spec.mode").await;
        assert_eq!(scene.journal.lines(), ["gated", "after", "last"]);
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
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({"spec": {"size": 3}})).await;
        scene.until_recorded("w", "any/update/spec.size").await;
        for (done, size) in
            [json!(2), json!(1), json!(2), json!(null), json!(5)].into_iter().enumerate()
        {
            scene.set_spec("w", json!({"size": size})).await;
            scene.journal.until_count("any", done + 1).await;
            scene.until_recorded("w", "exact/update/spec.size").await;
            scene.until_recorded("w", "gone/update/spec.size").await;
        }
        scene.set_spec("w", json!({"mode": "ready"})).await;
        scene.journal.until("ready").await;
        let picked: Vec<_> =
            scene.journal.lines().into_iter().filter(|line| !line.starts_with("any")).collect();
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
        let scene = scene!();
        let running = scene.start().await;
        for name in ["plain", "thorough"] {
            scene.create(name, json!({"metadata": {"labels": {name: ""}}})).await;
            scene.widgets.until(name, |widget| finalizers(widget) == [FINALIZER]).await.unwrap();
        }
        running.stop().await;
        for name in ["plain", "thorough"] {
            scene.set_labels(name, json!({name: null})).await;
        }
        let _running = scene.start().await;
        for name in ["plain", "thorough"] {
            scene.widgets.until(name, |widget| finalizers(widget).is_empty()).await.unwrap();
        }
        assert_eq!(scene.journal.lines(), ["thorough Unmatched"]);
        assert!(watch_uris(&scene).await.iter().all(|uri| !uri.contains("labelSelector")));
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
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({})).await;
        for size in 1..=3 {
            scene.set_spec("w", json!({"size": size})).await;
        }
        let widget =
            scene.widgets.until("w", |widget| widget["status"]["events"] == 4).await.unwrap();
        scene.widgets.delete("w").await.unwrap();
        scene.journal.until("Event(Deleted)").await;
        assert_eq!(
            scene.journal.lines(),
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
        let scene = scene!();
        let _running = scene.run(scene.operator().concurrency(1)).await;
        let ticking = json!({"metadata": {"labels": {"ticks": ""}}});
        for name in ["w", "blocker"] {
            scene.create(name, ticking.clone()).await;
            scene.journal.until(name).await;
        }
        scene.set_labels("w", json!({"ticks": null})).await;
        scene.set_labels("w", json!({"ticks": ""})).await;
        scene.create("last", ticking).await;
        scene.until_health("/healthz", 200, "\"objects\": 3").await;
        let ticks = scene.journal.count("w");
        scene.journal.set("go");
        scene.journal.until_count("w", ticks + 3).await;
    }
}
