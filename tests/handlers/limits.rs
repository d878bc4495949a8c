//! `concurrency`, `rate`, `debounce`, and what `Attempt::trigger` says.

use operator_tests::*;
use parking_lot::Mutex;

type Starts = Arc<Mutex<Vec<Instant>>>;

mod two_at_once {
    use super::*;

    #[on::create(concurrency = 2, labels = "!quick")]
    async fn slow(widget: &Widget, journal: Journal) {
        journal.note(format!("slow + {}", widget.name_any()));
        journal.until_set("go").await;
        tokio::time::sleep(Duration::from_millis(10)).await;
        journal.note("slow -");
    }

    #[on::reconcile]
    async fn quick(_widget: &Widget, journal: Journal) {
        journal.note("quick");
    }

    #[tokio::test]
    async fn two_calls_run_and_the_objects_that_wait_hold_no_worker() {
        let harness = harness!();
        harness.create_many(100).await;
        let _running = harness.run(harness.operator().concurrency(3)).await;
        // One worker is left, and it serves the other handler of the 98 that wait.
        harness.journal().until_count("quick", 98).await;
        harness.create("late", json!({"metadata": {"labels": {"quick": ""}}})).await;
        harness.journal().until_count("quick", 99).await;
        assert_eq!(harness.journal().count("slow +"), 2);
        harness
            .until_health(
                "/metrics",
                200,
                "operator_limited_objects{resource=\"widgets.test.example.com\"} 98",
            )
            .await;

        // Those that go while they wait must pass their turn on.
        let started = harness.journal().starting_with("slow +");
        let waiting = (0..100)
            .map(|n| format!("w{n}"))
            .filter(|name| !started.contains(&format!("slow + {name}")));
        for name in waiting.take(10) {
            harness.widgets().delete(&name).await.unwrap();
        }
        harness
            .until_health(
                "/metrics",
                200,
                "operator_limited_objects{resource=\"widgets.test.example.com\"} 88",
            )
            .await;
        harness.journal().set("go");
        harness.journal().until_count("slow -", 90).await;
        let running =
            harness.journal().starting_with("slow").into_iter().scan(0, |running, line| {
                *running += if line.starts_with("slow +") { 1 } else { -1 };
                Some(*running)
            });
        assert_eq!((running.max(), harness.journal().count("slow +")), (Some(2), 90));
    }

    #[tokio::test]
    async fn a_bad_limit_is_refused_at_start() {
        let harness = harness!();
        let refusal =
            |change: fn(_) -> _| harness.refusal(harness.operator().configure("slow", change));
        assert_says!(refusal(|it| it.concurrency(0)).await, "at least 1");
        assert_says!(refusal(|it| it.rate("often")).await, "`often` is not a rate");
        assert_says!(refusal(|it| it.debounce(Duration::from_secs(1))).await, "has no `debounce`");
        assert_says!(refusal(|it| it.fields("spec.mode")).await, "has no operator");
    }
}

mod rated {
    use super::*;

    /// An update stores its intent between its turn and its start, and each first attempt fails.
    #[on::field(field = "spec.size", rate = "1/h", backoff = "1ms")]
    async fn call(widget: &Widget, attempt: Attempt, starts: State<Starts>) -> Result<Value> {
        starts.lock().push(Instant::now());
        ensure!(attempt.count() > 1, "try again");
        Ok(json!({"size": widget.spec.size}))
    }

    #[tokio::test]
    async fn the_rate_is_never_exceeded_and_no_run_is_lost() {
        let (harness, starts) = (harness!(), Starts::default());
        harness.create_many(25).await;
        let operator =
            harness.operator().state(starts.clone()).configure("call", |it| it.rate("5/s"));
        let _running = harness.run(operator).await;
        for n in 0..25 {
            harness
                .widgets()
                .until(&format!("w{n}"), |widget| widget["status"]["size"] == n)
                .await
                .unwrap();
        }
        let starts = starts.lock();
        assert_eq!(starts.len(), 50);
        // The limiter reads the clock just before the handler does, and a busy machine can come
        // between.
        let spans: Vec<_> = starts.windows(6).map(|six| six[5] - six[0]).collect();
        assert!(spans.iter().all(|span| *span > Duration::from_millis(500)), "{spans:?}");
        assert!(starts[49] - starts[0] > Duration::from_millis(8500), "{spans:?}");
    }
}

mod debounced {
    use super::*;

    #[on::update(field = "spec.size", debounce = "1h")]
    async fn resize(widget: &Widget, journal: Journal) {
        journal.note(format!("resize {}", widget.spec.size));
    }

    #[on::reconcile(debounce = "1h", condition = "Ready")]
    async fn serve(widget: &Widget, journal: Journal) {
        journal.note(format!("serve {}", widget.spec.size));
    }

    #[on::reconcile(condition = "Ready")]
    async fn prompt(widget: &Widget, journal: Journal) {
        journal.note(format!("prompt {}", widget.spec.size));
    }

    #[tokio::test]
    async fn a_start_is_not_put_off_and_a_change_is_while_others_go_on() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        let _running = harness.start_operator().await;
        harness
            .widgets()
            .until("w", |widget| condition(widget, "Ready")["status"] == "True")
            .await
            .unwrap();
        for size in 1..=3 {
            harness.set_spec("w", json!({"size": size})).await;
            harness.journal().until(&format!("prompt {size}")).await;
        }
        assert_eq!(
            (harness.journal().starting_with("serve"), harness.journal().count("resize")),
            (vec!["serve 0".into()], 0)
        );
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        assert_eq!(condition(&widget, "Ready")["observedGeneration"], 1);
    }

    #[tokio::test]
    async fn constant_change_does_not_starve_it_and_the_last_state_is_handled() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        let quiet = |it: operator_runtime::HandlerOptions| it.debounce(Duration::from_millis(400));
        let _running = harness
            .run(harness.operator().configure("resize", quiet).configure("serve", quiet))
            .await;
        harness.until_recorded("w", "resize/update/spec.size").await;
        let (mut size, began) = (0, Instant::now());
        let has_run = async || {
            size += 1;
            harness.set_spec("w", json!({"size": size})).await;
            (harness.journal().count("resize") > 0 && harness.journal().count("serve") > 1)
                .then_some(())
        };
        until("a run under constant change", has_run).await.unwrap();
        harness.journal().until(&format!("resize {size}")).await;
        harness.journal().until(&format!("serve {size}")).await;
        assert!(harness.journal().count("resize") as u128 <= began.elapsed().as_millis() / 400);
    }
}

mod triggers {
    use k8s_openapi::api::core::v1::{ConfigMap, Service};

    use super::*;

    #[on::reconcile(backoff = "10ms", watches(Service))]
    async fn serve(
        _widget: &Widget,
        maps: Children<ConfigMap>,
        attempt: Attempt,
        journal: Journal,
    ) -> Result<Requeue> {
        maps.apply(serde_json::from_value(json!({"metadata": {"name": "c"}}))?).await?;
        tracing::info!("serving");
        journal.note(attempt.trigger());
        match journal.lines().len() {
            1 => bail!("not yet"),
            2 => bail!(Waiting::new("soon").after(Duration::from_millis(10))),
            3 => Ok(Requeue::after(Duration::from_millis(10))),
            _ => Ok(Requeue::never()),
        }
    }

    #[tokio::test]
    async fn each_run_knows_why_it_came_and_the_log_says_so() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        let (_running, namespace) = (harness.start_operator().await, harness.namespace());
        harness.journal().until_count("requeue", 2).await;
        harness.set_spec("w", json!({"size": 1})).await;
        harness.journal().until("object").await;
        harness.at("/api/v1/namespaces/NS/configmaps").delete("c").await.unwrap();
        harness.journal().until("child").await;
        let service = json!({"metadata": {"name": "s"}, "spec": {"clusterIP": "None"}});
        harness.at("/api/v1/namespaces/NS/services").create(service).await.unwrap();
        harness.journal().until("watched").await;
        assert_eq!(
            harness.journal().lines().join(", "),
            format!(
                "start, retry, requeue, requeue, object, child ConfigMap {namespace}/c, watched \
                 Service {namespace}/s"
            )
        );
        assert_says!(harness.log(), format!("trigger=\"child ConfigMap {namespace}/c\"}}"));
    }
}
