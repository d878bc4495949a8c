//! What errors, panics and time limits lead to.

use operator_tests::*;

fn open(widget: &Value, key: &str) -> Value {
    record(widget)["handlers"][key]["open"].take()
}

mod limited {
    use super::*;

    #[derive(Debug)]
    struct Wrapper(Permanent);

    impl std::fmt::Display for Wrapper {
        fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            out.write_str("wrapped")
        }
    }

    impl std::error::Error for Wrapper {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }

    #[on::create(retries = 2, backoff = "10ms", timeout = "300ms", on_failure = give_up)]
    async fn first(widget: &Widget, attempt: Attempt, journal: Journal) -> Result<()> {
        journal.note(format!(
            "{} {} {}",
            widget.name_any(),
            attempt.count(),
            attempt.idempotency_key()
        ));
        match &*widget.spec.mode {
            "error" => bail!("plain"),
            "panic" => panic!("boom"),
            "hang" => std::future::pending().await,
            "temporary" => bail!(Temporary::new("later").after(Duration::from_millis(5))),
            "source" => Err(Wrapper(Permanent::new("never"))).context("outer"),
            "context" => "x".parse::<u8>().map(drop).context(Permanent::new("never")),
            "waiting" if journal.count("waiting") < 8 => {
                bail!(Waiting::new("not yet").after(Duration::from_millis(5)))
            }
            _ => Ok(()),
        }
    }

    async fn give_up(_widget: &Widget, attempt: Attempt, edit: Edit) {
        edit.status(json!({"gaveUp": attempt.last_error()}));
    }

    #[on::create]
    async fn second(widget: &Widget, journal: Journal) {
        journal.note(format!("second {}", widget.name_any()));
    }

    #[on::delete]
    async fn delete(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {}", widget.name_any()));
    }

    #[tokio::test]
    async fn each_kind_of_failure_gets_its_attempts_and_then_parks() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        for (mode, attempts, error) in [
            ("error", 3, "plain"),
            ("panic", 3, "panicked: boom"),
            ("hang", 3, "timed out after 300ms"),
            ("temporary", 3, "later"),
            ("source", 1, "outer: wrapped: never"),
            ("context", 1, "never: invalid digit found in string"),
        ] {
            harness.create(mode, json!({"spec": {"mode": mode}})).await;
            let widget = harness
                .widgets()
                .until(mode, |widget| open(widget, "first/create")["parked"] == true)
                .await
                .unwrap();
            assert_eq!(
                (harness.journal().count(mode), &widget["status"]["gaveUp"]),
                (attempts, &json!(error))
            );
        }
        assert_eq!(harness.journal().count("second"), 0);

        harness.set_spec("error", json!({"mode": "fixed"})).await;
        harness.until_recorded("error", "second/create").await;
        let key = harness.journal().lines()[0].rsplit(' ').next().unwrap().to_owned();
        assert_eq!(
            harness.journal().starting_with("error"),
            [1, 2, 3, 1].map(|count| format!("error {count} {key}"))
        );

        harness.widgets().delete("panic").await.unwrap();
        harness.widgets().until_gone("panic").await.unwrap();
        assert_eq!(harness.journal().starting_with("delete"), ["delete panic"]);
    }

    #[tokio::test]
    async fn waiting_spends_no_retry_raises_no_warning_and_writes_once() {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness.create("waiting", json!({"spec": {"mode": "waiting"}})).await;
        harness.until_recorded("waiting", "second/create").await;
        running.stop().await.unwrap();
        assert_eq!(harness.journal().count("waiting 1"), 8);
        assert_eq!(harness.complaints(), [""; 0]);
        assert_eq!(
            harness.writes().await.len(),
            4,
            "the finalizer, the wait, and one for each handler"
        );
    }

    #[tokio::test]
    async fn the_count_survives_a_restart_and_options_can_be_configured() {
        let harness = harness!();
        let operator = || {
            harness
                .operator()
                .configure("first", |handler| handler.retries(1).backoff(Duration::from_hours(1)))
        };
        let running = harness.run(operator()).await;
        harness.create("w", json!({"spec": {"mode": "error"}})).await;
        harness.journal().until("w 1").await;
        running.stop().await.unwrap();
        let _running = harness.run(operator()).await;
        harness.advance(Duration::from_hours(2)).await.unwrap();
        harness
            .widgets()
            .until("w", |widget| open(widget, "first/create")["parked"] == true)
            .await
            .unwrap();
        assert_eq!(
            harness.journal().lines().iter().map(|line| &line[..3]).collect::<Vec<_>>(),
            ["w 1", "w 2"]
        );
    }
}

mod policies {
    use super::*;

    #[on::update(id = "deadline", deadline = "500ms", backoff = "1h")]
    #[on::update(id = "permanent", errors = "permanent")]
    #[on::update(id = "ignored", errors = ignore)]
    #[on::delete(id = "lenient", errors = "ignore", labels = "lenient")]
    #[on::delete(id = "strict", errors = "permanent", labels = "!lenient")]
    async fn fail(_widget: &Widget, journal: Journal) -> Result<()> {
        journal.note("call");
        bail!("no")
    }

    #[tokio::test]
    async fn update_handlers_fail_each_in_their_own_way_and_block_nobody() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.until_recorded("w", "ignored/update").await;
        harness.set_spec("w", json!({"size": 1})).await;
        let widget = harness
            .widgets()
            .until("w", |widget| {
                open(widget, "deadline/update")["parked"] == true
                    && open(widget, "ignored/update").is_null()
            })
            .await
            .unwrap();
        assert_says!(
            open(&widget, "deadline/update")["error"],
            "deadline has passed; before that: no"
        );
        assert_eq!(
            (&open(&widget, "permanent/update")["parked"], harness.journal().count("call")),
            (&json!(true), 3)
        );
    }

    #[tokio::test]
    async fn a_failed_delete_keeps_the_finalizer_unless_errors_are_ignored() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        for name in ["strict", "lenient"] {
            harness.create(name, json!({"metadata": {"labels": {name: ""}}})).await;
            harness.until_recorded(name, &format!("{name}/delete")).await;
            harness.widgets().delete(name).await.unwrap();
        }
        harness.widgets().until_gone("lenient").await.unwrap();
        let kept = harness
            .widgets()
            .until("strict", |widget| open(widget, "strict/delete")["parked"] == true)
            .await
            .unwrap();
        assert_eq!(finalizers(&kept), [FINALIZER]);
        assert_says!(
            harness.until_event("HandlerGaveUp").await["message"],
            "strict/delete",
            "the object is kept"
        );
    }
}

mod preemption {
    use super::*;

    #[on::create(backoff = "1h")]
    async fn create(widget: &Widget, stop: Stop, journal: Journal) -> Result<()> {
        journal.note(format!("create {}", widget.name_any()));
        if widget.spec.mode == "long" {
            stop.wait().await;
        }
        bail!("unfinished")
    }

    #[on::delete]
    async fn delete(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {}", widget.name_any()));
    }

    #[tokio::test]
    async fn deletion_cuts_short_a_back_off_and_a_handler_that_listens() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        for mode in ["retrying", "long"] {
            harness.create(mode, json!({"spec": {"mode": mode}})).await;
            harness.journal().until(&format!("create {mode}")).await;
            harness.widgets().delete(mode).await.unwrap();
            harness.widgets().until_gone(mode).await.unwrap();
        }
        assert_eq!(
            harness.journal().lines(),
            ["create retrying", "delete retrying", "create long", "delete long"]
        );
    }
}
