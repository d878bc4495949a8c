//! One bad object hurts only itself.

use operator_tests::*;

mod bad_objects {
    use super::*;

    #[on::create]
    async fn create(widget: &Widget, journal: Journal) -> Value {
        journal.note(format!("create {}", widget.name_any()));
        json!({"padding": if widget.spec.mode == "huge" { "x".repeat(2 << 20) } else { String::new() }})
    }

    #[on::delete]
    async fn delete(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {} {}", widget.name_any(), widget.spec.size));
    }

    #[tokio::test]
    async fn one_that_does_not_decode_is_warned_of_once_and_handled_when_fixed() {
        let scene = scene!();
        scene.create("bad", json!({"spec": {"size": "large"}})).await;
        let _running = scene.run(scene.operator().concurrency(1)).await;
        assert_says!(scene.until_event("Undecodable").await["message"], "spec.size: expected u32");
        scene.set_labels("bad", json!({"still": "bad"})).await;
        scene.create("good", json!({})).await;
        scene.until_recorded("good", "create/create").await;
        assert!(scene.writes().await.iter().all(|write| write.ends_with("good")));
        scene.set_spec("bad", json!({"size": 1})).await;
        scene.until_recorded("bad", "create/create").await;
        assert_eq!(scene.complaints().len(), 1);
    }

    #[tokio::test]
    async fn one_that_stopped_decoding_can_still_be_deleted() {
        let scene = scene!();
        let running = scene.start().await;
        let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
        for (name, damage) in [
            ("remembered", json!({"size": "large"})),
            ("forgotten", json!({"size": "large"})),
            ("deep", json!({"deep": deep})),
        ] {
            scene.create(name, json!({"spec": {"size": 7}})).await;
            scene.until_recorded(name, "create/create").await;
            scene.kubectl(&[
                "patch",
                "widgets.test.example.com",
                name,
                "--type=merge",
                "-p",
                &json!({"spec": damage}).to_string(),
            ]);
        }
        scene.widgets.delete("remembered").await.unwrap();
        scene.widgets.until_gone("remembered").await.unwrap();
        running.stop().await;
        let _running = scene.start().await;
        scene.kubectl(&["delete", "widgets.test.example.com", "forgotten", "deep", "--wait=false"]);
        scene.widgets.until_gone("forgotten").await.unwrap();
        scene.widgets.until_gone("deep").await.unwrap();
        assert_eq!(scene.journal.starting_with("delete"), ["delete remembered 7"]);
        assert_says!(
            scene.until_event("CleanupSkipped").await["message"],
            "delete/delete: not run"
        );
    }

    #[tokio::test]
    async fn a_result_that_is_too_large_is_reported_and_not_repeated() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({"spec": {"mode": "huge"}})).await;
        scene.until_recorded("w", "create/create").await;
        assert_says!(scene.until_event("ResultRejected").await["message"], "too large");
        assert_eq!(scene.journal.lines(), ["create w"]);
    }
}

mod ping_pong {
    use super::*;

    #[on::field(field = "status.ping")]
    async fn pong(widget: &Widget, journal: Journal) -> Value {
        journal.note("pong");
        json!({"pong": widget.status.as_ref().unwrap()["ping"]})
    }

    #[on::create]
    #[on::field(field = "status.pong")]
    async fn ping(_widget: &Widget, journal: Journal) -> Value {
        json!({"ping": journal.count("pong")})
    }

    #[tokio::test]
    async fn handlers_that_wake_each_other_for_ever_are_slowed() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({})).await;
        scene.until_logged("so it is slowed").await;
        let (rounds, slowed_at) = (scene.journal.count("pong"), Instant::now());
        assert!((10..=12).contains(&rounds), "{rounds}");
        scene.journal.until_count("pong", rounds + 2).await;
        assert!(slowed_at.elapsed() > Duration::from_secs(1));
        assert_eq!(scene.complaints().len(), 1);
    }
}

mod scheduling {
    use super::*;

    #[on::create]
    async fn create(widget: &Widget, journal: Journal) -> Result<()> {
        journal.note(widget.name_any());
        ensure!(
            widget.spec.mode != "waiting",
            Waiting::new("for ever").after(Duration::from_secs(3600))
        );
        journal.until_set("go").await;
        Ok(())
    }

    #[on::event(labels = "live")]
    async fn seen(_widget: &Widget) {}

    #[tokio::test]
    async fn workers_are_bounded_and_a_live_change_goes_ahead_of_the_backlog() {
        let scene = scene!();
        scene.create("a-waiting", json!({"spec": {"mode": "waiting"}})).await;
        scene.create_many(40).await;
        let _running = scene.run(scene.operator().concurrency(2)).await;
        scene.journal.until_count("w", 2).await;
        scene.create("live", json!({})).await;
        scene.until_health("/healthz", 200, "\"objects\": 42").await;
        assert_eq!(scene.journal.lines().len(), 3);
        scene.journal.set("go");
        scene.journal.until_count("w", 40).await;
        assert!(scene.journal.lines()[..6].contains(&"live".into()), "{:?}", scene.journal.lines());
    }
}

mod reserved_keys {
    use super::*;

    /// serde_json reads a map that begins with this key as its own `RawValue`.
    const KEY: &str = "$serde_json::private::RawValue";

    #[on::create]
    #[on::update]
    async fn look(widget: &Widget, diff: Diff, journal: Journal, attempt: Attempt) {
        let paths: Vec<_> = diff.iter().map(|change| change.path()).collect();
        journal.note(format!("{:?} {} {paths:?}", attempt.cause(), widget.name_any()));
    }

    #[on::validate]
    async fn admit(widget: &Widget, journal: Journal) {
        journal.note(format!("admit {}", widget.name_any()));
    }

    #[tokio::test]
    async fn in_an_object_fail_no_list_watch_webhook_or_record() {
        let scene = scene!();
        let create = |name: &str, value: Value| {
            let widget = json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": {"extra": [{KEY: value}]}});
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, widget.to_string()).unwrap();
            let mut kubectl = scene.plane.kubectl().unwrap();
            kubectl.args(["create", "--namespace", &scene.namespace, "-f"]).arg(file.path());
            // On a thread, since the webhook needs this one.
            tokio::task::spawn_blocking(move || {
                (kubectl.output().unwrap().status.success(), file).0
            })
        };
        let operator = || scene.operator().webhook_url(format!("https://{}", free_address()));
        assert!(create("listed", json!(1)).await.unwrap());
        let running = scene.run(operator()).await;
        scene.journal.until("Create listed").await;
        until("the webhook", async || {
            scene.widgets.create(json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "metadata": {"generateName": "plain-"}, "spec": {}})).await.unwrap();
            (scene.journal.count("admit plain") > 0).then_some(())
        })
        .await
        .unwrap();
        assert!(create("watched", json!("2")).await.unwrap());
        scene.journal.until(r#"Create watched ["spec.extra"]"#).await;
        assert_eq!(scene.journal.count("admit watched"), 1);
        running.stop().await;

        let _running = scene.run(operator()).await;
        // The server may still call the first run's address.
        until("the new webhook", async || {
            crate::webhooks::try_widget(&scene, json!({})).await.ok()
        })
        .await
        .unwrap();
        scene.create("last", json!({})).await;
        scene.until_recorded("last", "look/create").await;
        assert_eq!(
            (scene.journal.count("Create listed"), scene.journal.count("Create watched")),
            (1, 1)
        );
        assert_eq!((scene.journal.count("Update"), scene.complaints()), (0, vec![]));
    }
}

mod destructors {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    /// Notes its name, and then panics, when it is dropped.
    #[derive(Default)]
    struct Bomb(Option<(Journal, &'static str)>);

    impl Drop for Bomb {
        fn drop(&mut self) {
            if let Some((journal, name)) = &self.0 {
                journal.note(format!("dropped {name}"));
                panic!("the {name} went off");
            }
        }
    }

    #[derive(Debug)]
    struct Unprintable;

    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("no text")
        }
    }

    impl std::error::Error for Unprintable {}

    #[on::create(timeout = "200ms", retries = 0)]
    async fn create(widget: &Widget, memo: Memo<Bomb>, journal: Journal) -> Result<()> {
        match &*widget.spec.mode {
            "timeout" => {
                let _held = Bomb(Some((journal, "timeout")));
                std::future::pending().await
            }
            "payload" => std::panic::panic_any(Bomb(Some((journal, "payload")))),
            "memo" => memo.lock().0 = Some((journal, "memo")),
            "error" => bail!(Unprintable),
            _ => {}
        }
        Ok(())
    }

    #[on::daemon(labels = "daemon", grace = "100ms")]
    async fn follow(_widget: &Widget, journal: Journal) {
        journal.note("following");
        let _held = Bomb(Some((journal, "daemon")));
        std::future::pending().await
    }

    #[derive(Deserialize)]
    struct Decoded {}

    impl Drop for Decoded {
        fn drop(&mut self) {
            panic!("the object went off");
        }
    }

    #[on::create("", "v1", "configmaps", labels = "decoded")]
    async fn decode(_map: &Decoded) {}

    #[derive(Clone, PartialEq, Eq)]
    struct Unhashable;

    impl std::hash::Hash for Unhashable {
        fn hash<H: std::hash::Hasher>(&self, _: &mut H) {
            panic!("no hash");
        }
    }

    #[on::index(labels = "indexed")]
    async fn by_nothing(_map: &ConfigMap) -> (Unhashable, ()) {
        (Unhashable, ())
    }

    async fn still_works(scene: &Scene<'_>, running: Running) {
        scene.create("next", json!({})).await;
        scene.until_recorded("next", "create/create").await;
        running.stop().await;
    }

    #[tokio::test]
    async fn that_panic_when_a_handler_ends_fail_only_that_handler() {
        let scene = scene!();
        let running = scene.start().await;
        for (mode, says) in
            [("timeout", "timed out"), ("payload", "panicked"), ("error", "panicked")]
        {
            scene.create(mode, json!({"spec": {"mode": mode}})).await;
            let open = |widget: &Value| record(widget)["handlers"]["create/create"]["open"].clone();
            let parked =
                scene.widgets.until(mode, |widget| open(widget)["parked"] == true).await.unwrap();
            assert_says!(open(&parked)["error"], says);
        }
        assert_eq!(scene.journal.lines(), ["dropped timeout", "dropped payload"]);
        still_works(&scene, running).await;
    }

    #[tokio::test]
    async fn that_panic_in_a_memo_or_a_cancelled_daemon_do_not_hold_up_a_deletion() {
        let scene = scene!();
        let running = scene.start().await;
        scene
            .create("w", json!({"metadata": {"labels": {"daemon": ""}}, "spec": {"mode": "memo"}}))
            .await;
        scene.journal.until("following").await;
        scene.widgets.delete("w").await.unwrap();
        scene.widgets.until_gone("w").await.unwrap();
        scene.journal.until("dropped memo").await;
        assert_eq!(scene.journal.count("dropped daemon"), 1);
        still_works(&scene, running).await;
    }

    #[tokio::test]
    async fn of_a_decoded_object_and_an_index_keys_hash_may_panic_too() {
        let scene = scene!();
        let (running, maps) = (scene.start().await, scene.at("/api/v1/namespaces/NS/configmaps"));
        for (name, says) in
            [("decoded", "a destructor panicked"), ("indexed", "left out of the index")]
        {
            maps.create(json!({"metadata": {"name": name, "labels": {name: ""}}})).await.unwrap();
            scene.until_logged(says).await;
        }
        still_works(&scene, running).await;
    }
}
