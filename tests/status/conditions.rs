//! Conditions: from outcomes, from `Edit`, shared, and beside other writers'.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use operator_tests::*;

/// Waits until each of these conditions is `True` for the Widget's generation.
async fn until_true(harness: &Harness, name: &str, kinds: &[&str]) -> Value {
    let holds = |widget: &Value| {
        let mut all = kinds.iter().map(|kind| condition(widget, kind));
        all.all(|it| {
            it["status"] == "True" && it["observedGeneration"] == widget["metadata"]["generation"]
        })
    };
    harness.widgets().until(name, holds).await.unwrap()
}

/// Asserts that `settled` is not written while five new Widgets converge, one after the other.
async fn assert_at_rest(harness: &Harness, settled: &Value, kinds: &[&str]) {
    for _ in 0..5 {
        let later = harness.create("", json!({"metadata": {"generateName": "later-"}})).await;
        until_true(harness, later["metadata"]["name"].as_str().unwrap(), kinds).await;
    }
    let now = harness.widgets().get(settled["metadata"]["name"].as_str().unwrap()).await.unwrap();
    assert_eq!(now.as_ref(), Some(settled));
}

mod outcomes {
    use super::*;

    #[on::reconcile(condition = "Ready", backoff = "1h")]
    async fn converge(widget: &Widget) -> Result<()> {
        match &*widget.spec.mode {
            "waiting" => bail!(Waiting::new("for a disk")),
            "failing" => bail!("no disk"),
            _ => Ok(()),
        }
    }

    #[tokio::test]
    async fn follow_the_outcome_and_move_their_time_only_on_a_transition() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"mode": "waiting"}})).await;
        let long_ago = "2020-01-01T00:00:00Z";
        let seeded = json!([
            {"type": "Other", "status": "True"},
            {"type": "Ready", "status": "False", "lastTransitionTime": long_ago},
        ]);
        harness
            .widgets()
            .patch("w/status", json!({"status": {"conditions": seeded}}))
            .await
            .unwrap();
        let _running = harness.start_operator().await;
        let observed = async |generation: u32| {
            let mut widget = harness
                .widgets()
                .until("w", |widget| {
                    widget["status"]["conditions"][1]["observedGeneration"] == generation
                })
                .await
                .unwrap();
            assert_eq!(widget["status"]["conditions"][0], seeded[0]);
            let ready = widget["status"]["conditions"][1].take();
            format!(
                "{} {} {} {}",
                ready["status"],
                ready["reason"],
                ready["message"],
                ready["lastTransitionTime"] == long_ago
            )
            .replace('"', "")
        };
        assert_eq!(observed(1).await, "False Waiting for a disk true");
        harness.set_spec("w", json!({"mode": "failing"})).await;
        assert_eq!(observed(2).await, "False Retrying no disk true");
        harness.set_spec("w", json!({"mode": "fine"})).await;
        assert_eq!(observed(3).await, "True Succeeded  false");
        assert_says!(
            harness.kubectl(&["wait", "--for=condition=Ready", "widgets.test.example.com/w"]),
            "condition met"
        );
    }
}

mod shared {
    use super::*;

    #[on::reconcile(condition = "Ready")]
    async fn quick(_widget: &Widget) {}

    #[on::reconcile(condition = "Ready")]
    async fn slow(_widget: &Widget, journal: Journal) -> Result<()> {
        journal.note("slow");
        ensure!(
            journal.is_set("ready"),
            Waiting::new("for a disk").after(Duration::from_millis(50))
        );
        Ok(())
    }

    #[tokio::test]
    async fn is_true_only_when_all_its_handlers_are_done_and_no_restart_flips_it() {
        let harness = harness!();
        let history = History::of(&harness, WIDGETS).await;
        harness.create("w", json!({})).await;
        for _ in 0..2 {
            let (runs, running) = (harness.journal().count("slow"), harness.start_operator().await);
            harness.journal().until_count("slow", runs + 3).await;
            running.stop().await.unwrap();
        }
        harness.journal().set("ready");
        let running = harness.start_operator().await;
        let ready = until_true(&harness, "w", &["Ready"]).await;
        running.stop().await.unwrap();
        let _running = harness.start_operator().await;
        assert_at_rest(&harness, &ready, &["Ready"]).await;

        let states = history.up_to(&ready).await;
        let said: Vec<_> = states
            .iter()
            .filter_map(|state| condition(state, "Ready")["status"].as_str())
            .collect();
        assert_eq!(said, ["False", "True"]);
    }
}

mod defaulted {
    use super::*;

    #[derive(Default, Serialize)]
    struct Status {
        #[serde(skip_serializing_if = "Option::is_none")]
        size: Option<u32>,
        conditions: Vec<Condition>,
    }

    #[on::reconcile(condition = "Sized")]
    async fn size(widget: &Widget) -> Status {
        Status { size: Some(widget.spec.size), ..Default::default() }
    }

    #[on::reconcile(condition = "Checked")]
    async fn check(_widget: &Widget) -> Status {
        Status::default()
    }

    #[tokio::test]
    async fn an_empty_list_in_a_result_erases_nothing() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        let other = json!({"type": "Other", "status": "True"});
        harness
            .widgets()
            .patch("w/status", json!({"status": {"conditions": [other]}}))
            .await
            .unwrap();
        let _running = harness.start_operator().await;
        let settled = until_true(&harness, "w", &["Sized", "Checked"]).await;
        assert_eq!(*condition(&settled, "Other"), other);
        assert_at_rest(&harness, &settled, &["Sized", "Checked"]).await;
    }
}

mod pruned {
    use super::*;

    #[on::timer("test.example.com", "v1", "pruners", interval = "10s", condition = "Fresh")]
    async fn tick(_pruner: &DynamicObject, journal: Journal) {
        journal.note("tick");
    }

    #[tokio::test]
    async fn a_timer_warns_once_and_stops_writing() {
        let harness = harness!();
        let text = json!({"type": "string"});
        let item =
            json!({"type": "object", "properties": {"type": text, "lastTransitionTime": text}});
        let fields = json!({"conditions": {"type": "array", "items": item}});
        let status = json!({"x-kubernetes-preserve-unknown-fields": null, "properties": fields});
        let version = json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}});
        harness.install(crd("Pruner", json!({}), version)).await;
        let _running = harness.start_operator().await;
        let pruner = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Pruner",
            "metadata": {"name": "p"},
        });
        harness.at("/apis/test.example.com/v1/namespaces/NS/pruners").create(pruner).await.unwrap();
        // Each tick comes in another second, so its condition has another time.
        until("35 ticks", async || {
            harness.advance(Duration::from_secs(10)).await.unwrap();
            (harness.journal().count("tick") >= 35).then_some(())
        })
        .await
        .unwrap();
        assert_eq!(harness.writes().await, ["patch pruners/status p"]);
        let complaints = harness.complaints();
        assert_eq!(complaints.len(), 1, "{complaints:#?}");
        assert_says!(complaints[0], "the server dropped", "conditions", ".status");
    }
}

mod flapping {
    use super::*;

    #[on::reconcile("test.example.com", "v1", "flappers", condition = "Ready")]
    async fn serve(flapper: &DynamicObject) -> Result<()> {
        ensure!(flapper.labels()["up"] == "True", Permanent::new("down"));
        Ok(())
    }

    #[tokio::test]
    async fn each_transition_is_written_although_the_server_prunes_a_field_of_it() {
        let harness = harness!();
        let text = json!({"type": "string"});
        let item = json!({"type": "object", "properties": {"type": text, "status": text}});
        let fields = json!({"conditions": {"type": "array", "items": item}});
        let status = json!({"x-kubernetes-preserve-unknown-fields": null, "properties": fields});
        let version = json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}});
        harness.install(crd("Flapper", json!({}), version)).await;
        let _running = harness.start_operator().await;
        let flappers = harness.at("/apis/test.example.com/v1/namespaces/NS/flappers");
        for up in ["True", "False", "True", "False"] {
            let metadata = json!({"name": "f", "labels": {"up": up}});
            flappers
                .apply(json!({
                    "apiVersion": "test.example.com/v1",
                    "kind": "Flapper",
                    "metadata": metadata,
                }))
                .await
                .unwrap();
            flappers
                .until("f", |flapper| condition(flapper, "Ready")["status"] == up)
                .await
                .unwrap();
        }
    }
}

mod restarted {
    use super::*;

    #[on::create]
    async fn back_up(_widget: &Widget, edit: Edit) {
        edit.condition("BackedUp", true, "Done", "");
    }

    #[on::reconcile]
    async fn size(widget: &Widget, edit: Edit) {
        edit.status(json!({"size": widget.spec.size, "conditions": []}));
    }

    #[tokio::test]
    async fn an_empty_list_in_an_edit_spares_what_an_earlier_process_set() {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.until_recorded("w", "back_up/create").await;
        running.stop().await.unwrap();
        harness.set_spec("w", json!({"size": 1})).await;
        let _running = harness.start_operator().await;
        let widget =
            harness.widgets().until("w", |widget| widget["status"]["size"] == 1).await.unwrap();
        assert_eq!(condition(&widget, "BackedUp")["status"], "True");
    }
}

mod edited {
    use super::*;

    #[on::reconcile(condition = "Ready", backoff = "1h")]
    async fn report(widget: &Widget, edit: Edit) -> Result<()> {
        match &*widget.spec.mode {
            "unknown" => _ = edit.condition("BackedUp", None, "NotChecked", "é".repeat(40_000)),
            "removed" => _ = edit.remove_condition("BackedUp"),
            "waiting" => {
                bail!(Waiting::new("3 of 7").reason("Migrating").after(Duration::from_secs(3600)))
            }
            "temporary" => bail!(Temporary::new("a 503").reason("ProviderDown")),
            "permanent" => bail!(Permanent::new("too large").reason("QuotaExceeded")),
            "bad reason" => bail!(Permanent::new("too large").reason(&widget.spec.mode)),
            other => _ = edit.condition(other, true, "Fine", "").status(json!({"seen": other})),
        }
        Ok(())
    }

    async fn after(harness: &Harness, mode: &str) -> Value {
        harness.set_spec("w", json!({"mode": mode})).await;
        let is_current = |it: &Value| {
            condition(it, "Ready")["observedGeneration"] == it["metadata"]["generation"]
        };
        harness.widgets().until("w", is_current).await.unwrap()
    }

    #[tokio::test]
    async fn one_type_is_set_cut_to_size_and_removed() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"mode": "Other"}})).await;
        let _running = harness.start_operator().await;
        until_true(&harness, "w", &["Other"]).await;
        let widget = after(&harness, "unknown").await;
        let backed_up = condition(&widget, "BackedUp");
        assert_eq!(
            (&backed_up["status"], &backed_up["observedGeneration"]),
            (&json!("Unknown"), &json!(2))
        );
        assert!((32_000..=32_768).contains(&backed_up["message"].as_str().unwrap().len()));
        let widget = after(&harness, "removed").await;
        assert!(condition(&widget, "BackedUp").is_null());
        assert_eq!(condition(&widget, "Other")["observedGeneration"], 1);
    }

    #[tokio::test]
    async fn an_error_gives_its_reason_and_what_is_invalid_gives_a_warning() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"mode": "Other"}})).await;
        let _running = harness.start_operator().await;
        for (mode, reason) in [
            ("waiting", "Migrating"),
            ("temporary", "ProviderDown"),
            ("permanent", "QuotaExceeded"),
            ("bad reason", "Failed"),
        ] {
            assert_eq!(condition(&after(&harness, mode).await, "Ready")["reason"], reason);
        }
        harness.until_logged("is not a condition reason").await;
        let widget = after(&harness, "bad type").await;
        assert!(condition(&widget, "bad type").is_null());
        assert_eq!(widget["status"]["seen"], "bad type");
        harness.until_logged("is not a condition type").await;
        harness.until_event("InvalidCondition").await;
    }
}

mod rival {
    use super::*;

    pub const MODULE: &str = module_path!();

    #[on::reconcile(replace)]
    async fn follow(widget: &Widget) -> Value {
        let generation = widget.metadata.generation;
        json!({
            "conditions": [{"type": "Rival", "status": "True", "observedGeneration": generation}],
        })
    }
}

mod contended {
    use super::*;

    const OF_OPERATORS: [&str; 3] = ["Ready", "Sized", "Rival"];
    const ROUNDS: usize = 60;

    #[on::reconcile(condition = "Ready")]
    async fn serve(_widget: &Widget) {}

    #[on::reconcile]
    async fn size(widget: &Widget, edit: Edit) {
        edit.condition("Sized", true, "Measured", widget.spec.size.to_string());
    }

    /// Reads, changes its own condition and writes, as a controller made with client-go does.
    async fn plain_client(harness: &Harness, round: usize) {
        let write = async || {
            let widget = harness.widgets().get("w").await.unwrap().unwrap();
            let mut all = widget["status"]["conditions"].as_array().cloned().unwrap_or_default();
            let own = json!({"type": "Plain", "status": "True", "round": round});
            match all.iter_mut().find(|it| it["type"] == "Plain") {
                Some(place) => *place = own,
                None => all.push(own),
            }
            let metadata = json!({"resourceVersion": widget["metadata"]["resourceVersion"]});
            harness
                .widgets()
                .patch("w/status", json!({"metadata": metadata, "status": {"conditions": all}}))
                .await
                .ok()
        };
        until("a write without a conflict", write).await.unwrap();
    }

    #[tokio::test]
    async fn four_writers_lose_nothing_and_come_to_rest() {
        let harness = harness!();
        let history = History::of(&harness, WIDGETS).await;
        let rival =
            Operator::new("rival.example.com").module(rival::MODULE).namespace(harness.namespace());
        let _ours = harness.start_operator().await;
        let _theirs = harness.run(rival.health_addr(([127, 0, 0, 1], 0).into())).await;
        harness.create("w", json!({})).await;
        for round in 1..=ROUNDS {
            tokio::join!(
                harness.set_spec("w", json!({"size": round})),
                plain_client(&harness, round)
            );
        }
        let settled = until_true(&harness, "w", &OF_OPERATORS).await;
        assert_eq!(condition(&settled, "Plain")["round"], ROUNDS);
        assert_at_rest(&harness, &settled, &OF_OPERATORS).await;

        let states = history.up_to(&settled).await;
        let counters = OF_OPERATORS.map(|kind| (kind, "observedGeneration"));
        for (kind, counter) in counters.into_iter().chain([("Plain", "round")]) {
            let seen: Vec<_> =
                states.iter().map(|state| condition(state, kind)[counter].as_u64()).collect();
            assert!(seen.is_sorted(), "{kind} was lost or set back: {seen:?}");
        }
        let conflicts = harness.requests().await.into_iter().filter(|request| request.code == 409);
        assert!(conflicts.count() > 0);
    }
}

mod reverted {
    use super::*;

    #[on::reconcile(condition = "Ready")]
    async fn converge(_widget: &Widget) {}

    #[on::update(condition = "Resized")]
    async fn resize(_widget: &Widget, journal: Journal) {
        journal.note("resize");
    }

    #[tokio::test]
    async fn an_edit_that_is_taken_back_unseen_leaves_no_condition_behind() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        let until_observed = async |generation: u32| {
            let is_current =
                |it: &Value| it["status"] == "True" && it["observedGeneration"] == generation;
            let both = |widget: &Value| {
                (0..2).all(|index| is_current(&widget["status"]["conditions"][index]))
            };
            harness.widgets().until("w", both).await.unwrap();
        };
        harness.create("w", json!({"spec": {"size": 1}})).await;
        harness.until_recorded("w", "resize/update").await;
        harness.set_spec("w", json!({"size": 2})).await;
        until_observed(2).await;
        for (size, paused) in [(3, json!("true")), (2, Value::Null)] {
            let metadata = json!({"annotations": {"test.example.com/paused": paused}});
            harness
                .widgets()
                .patch("w", json!({"metadata": metadata, "spec": {"size": size}}))
                .await
                .unwrap();
        }
        until_observed(4).await;
        assert_eq!(harness.journal().count("resize"), 1);
    }
}
