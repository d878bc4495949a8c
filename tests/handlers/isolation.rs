//! One bad object hurts only itself.

use operator_tests::*;

mod bad_objects {
    use super::*;

    #[on::create]
    async fn create(widget: &Widget, journal: Journal) -> Value {
        journal.note(format!("create {}", widget.name_any()));
        json!({
            "padding": if widget.spec.mode == "huge" { "x".repeat(2 << 20) } else { String::new() },
        })
    }

    #[on::delete]
    async fn delete(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {} {}", widget.name_any(), widget.spec.size));
    }

    #[tokio::test]
    async fn one_that_does_not_decode_is_warned_of_once_and_handled_when_fixed() {
        let harness = harness!();
        harness.create("bad", json!({"spec": {"size": "large"}})).await;
        let _running = harness.run(harness.operator().concurrency(1)).await;
        assert_says!(
            harness.until_event("Undecodable").await["message"],
            "spec.size: expected u32"
        );
        harness.set_labels("bad", json!({"still": "bad"})).await;
        harness.create("good", json!({})).await;
        harness.until_recorded("good", "create/create").await;
        assert!(harness.writes().await.iter().all(|write| write.ends_with("good")));
        harness.set_spec("bad", json!({"size": 1})).await;
        harness.until_recorded("bad", "create/create").await;
        assert_eq!(harness.complaints().len(), 1);
    }

    #[tokio::test]
    async fn one_that_stopped_decoding_is_cleaned_up_from_an_earlier_state_or_once_it_is_mended() {
        let harness = harness!();
        let running = harness.start_operator().await;
        let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
        for (name, damage) in [
            ("remembered", json!({"size": "large"})),
            ("forgotten", json!({"size": "large"})),
            ("deep", json!({"deep": deep})),
        ] {
            harness.create(name, json!({"spec": {"size": 7}})).await;
            harness.until_recorded(name, "create/create").await;
            harness.kubectl(&[
                "patch",
                "widgets.test.example.com",
                name,
                "--type=merge",
                "-p",
                &json!({"spec": damage}).to_string(),
            ]);
        }
        harness.widgets().delete("remembered").await.unwrap();
        harness.widgets().until_gone("remembered").await.unwrap();
        running.stop().await.unwrap();
        let _running = harness.start_operator().await;
        harness.kubectl(&[
            "delete",
            "widgets.test.example.com",
            "forgotten",
            "deep",
            "--wait=false",
        ]);
        for name in ["forgotten", "deep"] {
            harness.until_logged(&format!("uninstall widgets.test.example.com/{name} -n")).await;
        }
        assert_eq!(harness.journal().starting_with("delete"), ["delete remembered 7"]);

        let mended = json!({"spec": {"size": 8, "deep": null}}).to_string();
        for name in ["forgotten", "deep"] {
            harness.kubectl(&[
                "patch",
                "widgets.test.example.com",
                name,
                "--type=merge",
                "-p",
                &mended,
            ]);
            harness.widgets().until_gone(name).await.unwrap();
        }
        assert_eq!(
            harness.journal().starting_with("delete")[1..],
            ["delete forgotten 8", "delete deep 8"]
        );
    }

    #[tokio::test]
    async fn a_result_that_is_too_large_is_reported_and_not_repeated() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"mode": "huge"}})).await;
        harness.until_recorded("w", "create/create").await;
        assert_says!(harness.until_event("ResultRejected").await["message"], "too large");
        assert_eq!(harness.journal().lines(), ["create w"]);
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
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.until_logged("so it is slowed").await;
        let (rounds, slowed_at) = (harness.journal().count("pong"), Instant::now());
        assert!((8..=10).contains(&rounds), "{rounds}");
        harness.journal().until_count("pong", rounds + 2).await;
        assert!(slowed_at.elapsed() > Duration::from_secs(1));
        assert_eq!(harness.complaints().len(), 1);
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
        let harness = harness!();
        harness.create("a-waiting", json!({"spec": {"mode": "waiting"}})).await;
        harness.create_many(40).await;
        let _running = harness.run(harness.operator().concurrency(2)).await;
        harness.journal().until_count("w", 2).await;
        harness.create("live", json!({})).await;
        harness.until_health("/healthz", 200, "\"objects\": 42").await;
        assert_eq!(harness.journal().lines().len(), 3);
        harness.journal().set("go");
        harness.journal().until_count("w", 40).await;
        assert!(
            harness.journal().lines()[..6].contains(&"live".into()),
            "{:?}",
            harness.journal().lines()
        );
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
        let harness = harness!();
        let create = |name: &str, value: Value| {
            let widget = json!({
                "apiVersion": "test.example.com/v1",
                "kind": "Widget",
                "metadata": {"name": name},
                "spec": {"extra": [{KEY: value}]},
            });
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, widget.to_string()).unwrap();
            let mut kubectl = harness.plane().kubectl().unwrap();
            kubectl.args(["create", "--namespace", harness.namespace(), "-f"]).arg(file.path());
            // On a thread, since the webhook needs this one.
            tokio::task::spawn_blocking(move || {
                (kubectl.output().unwrap().status.success(), file).0
            })
        };
        let operator = || harness.operator().webhook_url(format!("https://{}", free_address()));
        assert!(create("listed", json!(1)).await.unwrap());
        let running = harness.run(operator()).await;
        harness.journal().until("Create listed").await;
        until("the webhook", async || {
            harness
                .widgets()
                .create(json!({
                    "apiVersion": "test.example.com/v1",
                    "kind": "Widget",
                    "metadata": {"generateName": "plain-"},
                    "spec": {},
                }))
                .await
                .unwrap();
            (harness.journal().count("admit plain") > 0).then_some(())
        })
        .await
        .unwrap();
        assert!(create("watched", json!("2")).await.unwrap());
        harness.journal().until(r#"Create watched ["spec.extra"]"#).await;
        assert_eq!(harness.journal().count("admit watched"), 1);
        running.stop().await.unwrap();

        let _running = harness.run(operator()).await;
        // The server may still call the first run's address.
        until("the new webhook", async || {
            crate::webhooks::local_run::try_widget(&harness, json!({})).await.ok()
        })
        .await
        .unwrap();
        harness.create("last", json!({})).await;
        harness.until_recorded("last", "look/create").await;
        assert_eq!(
            (harness.journal().count("Create listed"), harness.journal().count("Create watched")),
            (1, 1)
        );
        assert_eq!((harness.journal().count("Update"), harness.complaints()), (0, vec![]));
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

    async fn still_works(harness: &Harness, running: RunningOperator) {
        harness.create("next", json!({})).await;
        harness.until_recorded("next", "create/create").await;
        running.stop().await.unwrap();
    }

    #[tokio::test]
    async fn that_panic_when_a_handler_ends_fail_only_that_handler() {
        let harness = harness!();
        let running = harness.start_operator().await;
        for (mode, says) in
            [("timeout", "timed out"), ("payload", "panicked"), ("error", "panicked")]
        {
            harness.create(mode, json!({"spec": {"mode": mode}})).await;
            let open = |widget: &Value| record(widget)["handlers"]["create/create"]["open"].clone();
            let parked = harness
                .widgets()
                .until(mode, |widget| open(widget)["parked"] == true)
                .await
                .unwrap();
            assert_says!(open(&parked)["error"], says);
        }
        assert_eq!(harness.journal().lines(), ["dropped timeout", "dropped payload"]);
        still_works(&harness, running).await;
    }

    #[tokio::test]
    async fn that_panic_in_a_memo_or_a_cancelled_daemon_do_not_hold_up_a_deletion() {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness
            .create("w", json!({"metadata": {"labels": {"daemon": ""}}, "spec": {"mode": "memo"}}))
            .await;
        harness.journal().until("following").await;
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        harness.journal().until("dropped memo").await;
        assert_eq!(harness.journal().count("dropped daemon"), 1);
        still_works(&harness, running).await;
    }

    #[tokio::test]
    async fn of_a_decoded_object_and_an_index_keys_hash_may_panic_too() {
        let harness = harness!();
        let (running, maps) =
            (harness.start_operator().await, harness.at("/api/v1/namespaces/NS/configmaps"));
        for (name, says) in
            [("decoded", "a destructor panicked"), ("indexed", "left out of the index")]
        {
            maps.create(json!({"metadata": {"name": name, "labels": {name: ""}}})).await.unwrap();
            harness.until_logged(says).await;
        }
        still_works(&harness, running).await;
    }
}
