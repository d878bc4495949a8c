//! `Refs`.

use k8s_openapi::api::core::v1::Secret;
use operator_tests::*;

use crate::replicas::shards;

const SECRETS: &str = "/api/v1/namespaces/NS/secrets";

fn value(secret: &Secret) -> String {
    String::from_utf8(secret.data.as_ref().unwrap()["key"].0.clone()).unwrap()
}

/// Creates or changes the Secret, or with `None` deletes it.
async fn set(harness: &Harness, name: &str, value: Option<&str>) {
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name},
        "stringData": {"key": value},
    });
    match value {
        Some(_) => drop(harness.at(SECRETS).apply(secret).await.unwrap()),
        None => drop(harness.at(SECRETS).delete(name).await),
    }
}

mod interleaved {
    use super::*;

    /// A Widget of the mode `gated` stops before and after its read, until the test lets it go on.
    #[on::reconcile]
    async fn copy(widget: &Widget, secrets: Refs<Secret>, journal: Journal) -> Result<Value> {
        gate(widget, &journal, "before").await;
        let secret = secrets.get("s").await?;
        gate(widget, &journal, "after").await;
        Ok(json!({"seen": secret.as_ref().map_or("none".into(), value)}))
    }

    async fn gate(widget: &Widget, journal: &Journal, stage: &str) {
        if widget.spec.mode == "gated" && journal.is_set(&format!("stop {stage}")) {
            journal.note(format!("stopped {stage}"));
            journal.until_set("go").await;
        }
    }

    /// Changes the Secret at moments that the seed picks, and checks that each Widget ends with the
    /// last value.
    async fn rounds(harness: &Harness, seed: u64) {
        let (mut rng, journal) = (fastrand::Rng::with_seed(seed), harness.journal());
        harness.create_many(6).await;
        harness.create("gated", json!({"spec": {"mode": "gated"}})).await;
        let mut last = None;
        let mut change = async |rng: &mut fastrand::Rng| {
            last = (last.is_none() || rng.u8(..3) > 0).then(|| rng.u32(..).to_string());
            set(harness, "s", last.as_deref()).await;
            last.clone()
        };
        let moments = ["before", "after", "reply", "watch", "relist"];
        for round in 0..15 {
            let wanted = match moments[round % moments.len()] {
                stage @ ("before" | "after") => {
                    let stops = journal.count("stopped");
                    journal.clear("go");
                    journal.set(&format!("stop {stage}"));
                    change(&mut rng).await;
                    journal.until_count("stopped", stops + 1).await;
                    let wanted = change(&mut rng).await;
                    journal.clear(&format!("stop {stage}"));
                    journal.set("go");
                    wanted
                }
                "reply" => {
                    let stall = harness.inject_checked(
                        Fault::stall().on(|request| request.uri.ends_with("/secrets/s")),
                    );
                    change(&mut rng).await;
                    stall.until_fired().await;
                    change(&mut rng).await
                }
                "watch" => {
                    let stall = harness.inject_checked(
                        Fault::stall()
                            .on(|request| request.is_watch() && request.uri.contains("secrets")),
                    );
                    change(&mut rng).await;
                    stall.until_fired().await;
                    harness.set_spec("gated", json!({"size": round})).await;
                    change(&mut rng).await
                }
                _ => {
                    // Each event becomes a 410, so only a list can tell of the change.
                    let gone =
                        json!({"type": "ERROR", "object": {"status": "Failure", "code": 410}})
                            .to_string()
                            + "\n";
                    let is_watch = |request: &operator_testkit::Proxied| {
                        request.is_watch() && request.uri.contains("secrets")
                    };
                    let expiry = harness
                        .inject_checked(Fault::rewrite(move |_| gone.clone().into()).on(is_watch));
                    let wanted = change(&mut rng).await;
                    expiry.until_fired().await;
                    wanted
                }
            };
            let wanted = wanted.unwrap_or("none".into());
            let all_have_it = async || {
                harness
                    .widgets()
                    .list()
                    .await
                    .unwrap()
                    .iter()
                    .all(|widget| widget["status"]["seen"] == wanted)
                    .then_some(())
            };
            until(&format!("round {round} of seed {seed}"), all_have_it).await.unwrap();
        }
    }

    #[tokio::test]
    async fn a_change_at_any_moment_around_the_read_wakes_the_reader() {
        let harness = harness!();
        let _running = harness.run(harness.operator()).await;
        rounds(&harness, 1).await;
    }

    #[tokio::test]
    async fn it_does_so_with_shards() {
        let harness = harness!();
        let start = |name| harness.run(shards::operator(&harness, name));
        let _replicas = [start("a").await, start("b").await];
        shards::until_shares(&harness, &[4, 4]).await;
        rounds(&harness, 2).await;
    }
}

mod required {
    use super::*;

    #[on::reconcile(condition = "Ready", labels = "!once")]
    async fn follow(
        widget: &Widget,
        secrets: Refs<Secret>,
        attempt: Attempt,
        events: Events,
        journal: Journal,
    ) -> Result<()> {
        journal.note(format!("{} {}", widget.name_any(), attempt.trigger()));
        let secret = match widget.spec.mode.split_once('/') {
            Some((namespace, name)) => secrets.require_in(namespace, name).await?,
            None => secrets.require(&widget.spec.mode).await?,
        };
        if widget.spec.size == 1 {
            events.warning("Spilled", value(&secret));
            bail!(Permanent::new(format!("cannot use {}", value(&secret))));
        }
        Ok(())
    }

    #[on::create(labels = "once", backoff = "1h")]
    async fn once(widget: &Widget, secrets: Refs<Secret>, journal: Journal) -> Result<()> {
        journal.note("once");
        secrets.get(&widget.spec.mode).await?.context("not yet")?;
        Ok(())
    }

    async fn until_says(harness: &Harness, name: &str, text: &str) -> Value {
        let says = |widget: &Value| condition(widget, "Ready").to_string().contains(text);
        condition(&harness.widgets().until(name, says).await.unwrap(), "Ready").clone()
    }

    async fn until_holds(harness: &Harness, count: usize) {
        harness
            .until_health(
                "/metrics",
                200,
                &format!("operator_objects{{resource=\"secrets\"}} {count}"),
            )
            .await;
    }

    #[tokio::test]
    async fn a_missing_object_is_waited_for_and_only_what_is_referred_to_is_read_and_held() {
        let harness = harness!();
        set(&harness, "unrelated", Some("some-value")).await;
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"mode": "tls"}})).await;
        let name = format!("Secret {}/tls", harness.namespace());
        assert_eq!(
            until_says(&harness, "w", &format!("{name} does not exist")).await["reason"],
            "Waiting"
        );
        set(&harness, "unrelated", Some("other-value")).await;
        set(&harness, "tls", Some("some-value")).await;
        until_says(&harness, "w", "Succeeded").await;
        harness.set_labels("w", json!({"edited": "yes"})).await;
        harness.journal().until_count("w", 3).await;
        assert_eq!(
            harness.journal().lines(),
            ["w object".into(), format!("w reference {name}"), "w object".into()]
        );
        let reads = harness
            .requests()
            .await
            .into_iter()
            .filter(|it| it.verb == "get" && it.resource == "secrets");
        assert_eq!(reads.map(|it| it.name).collect::<Vec<_>>(), ["tls", "tls"]);
        until_holds(&harness, 1).await;
        harness.widgets().delete("w").await.unwrap();
        until_holds(&harness, 0).await;
        assert_eq!(harness.complaints(), [""; 0]);
    }

    #[tokio::test]
    async fn a_failed_create_is_tried_again_at_once_and_then_lets_go() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness
            .create("w", json!({"metadata": {"labels": {"once": ""}}, "spec": {"mode": "tls"}}))
            .await;
        harness.until_logged("not yet").await;
        set(&harness, "tls", Some("some-value")).await;
        harness.until_recorded("w", "once/create").await;
        until_holds(&harness, 0).await;
        assert_eq!(harness.journal().lines(), ["once", "once"]);
    }

    #[on::daemon(labels = "daemon")]
    async fn keep(_widget: &Widget, secrets: Refs<Secret>, journal: Journal) -> Result<()> {
        let found = secrets.get("late").await?;
        journal.note(format!("daemon {}", found.is_some()));
        journal.until_set("go").await;
        found.map(drop).context(Permanent::new("it is missing"))
    }

    #[tokio::test]
    async fn a_daemon_that_fails_on_what_has_changed_since_is_restarted() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness
            .create("w", json!({"metadata": {"labels": {"daemon": ""}}, "spec": {"mode": "late"}}))
            .await;
        harness.journal().until("daemon false").await;
        set(&harness, "late", Some("some-value")).await;
        harness.journal().until("w reference").await;
        harness.journal().set("go");
        harness.journal().until("daemon true").await;
    }

    #[tokio::test]
    async fn while_the_watch_is_down_each_run_asks_the_server() {
        let harness = harness!();
        let down =
            harness.inject_checked(Fault::refuse().on(|request| request.uri.contains("/secrets?")));
        let _running = harness.spawn(harness.operator()).unwrap();
        down.until_fired().await;
        harness.create("w", json!({"spec": {"mode": "tls"}})).await;
        until_says(&harness, "w", "does not exist").await;
        set(&harness, "tls", Some("some-value")).await;
        harness.set_labels("w", json!({"edited": "yes"})).await;
        until_says(&harness, "w", "Succeeded").await;
    }

    #[tokio::test]
    async fn a_bad_reference_says_why_and_a_secrets_value_is_scrubbed() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        set(&harness, "tls", Some("hunter2-marker")).await;
        for (name, spec, said) in [
            ("outside", json!({"mode": "default/tls"}), "the namespace default is not watched"),
            ("unnamed", json!({"mode": ""}), "may not be empty"),
            ("spills", json!({"mode": "tls", "size": 1}), "cannot use [hidden]"),
        ] {
            harness.create(name, json!({"spec": spec})).await;
            assert_eq!(until_says(&harness, name, said).await["reason"], "Failed");
        }
        harness.until_event("Spilled").await;
        assert!(
            !format!("{}{}", json!(harness.json_events().await), harness.log()).contains("hunter2")
        );
    }

    #[tokio::test]
    async fn the_harness_settles_only_after_a_changed_reference_was_handled() {
        let journal = Journal::default();
        let own = journal.clone();
        let operator = move || Operator::new(OPERATOR).module(module_path!()).state(own.clone());
        let builder = Harness::builder().given(crd("Widget", json!({}), json!({})).to_string());
        let harness = builder.start(operator).await.unwrap();
        harness
            .apply(
                "{apiVersion: test.example.com/v1, kind: Widget, metadata: {name: w}, spec: \
                 {mode: tls}}",
            )
            .await
            .unwrap();
        harness.settle().await.unwrap();
        let slow = harness
            .inject(Fault::delay(Duration::from_millis(500)).on(|request| request.is_watch()));
        harness.apply("{apiVersion: v1, kind: Secret, metadata: {name: tls}}").await.unwrap();
        harness.settle().await.unwrap();
        assert_eq!((journal.count("w reference"), slow.hits() > 0), (1, true));
    }

    #[tokio::test]
    async fn it_can_be_built_in_a_unit_test() {
        let secret =
            serde_json::from_value(json!({"metadata": {"name": "tls", "namespace": "a"}})).unwrap();
        let secrets: Refs<Secret> = [secret].into_iter().collect();
        assert!(
            secrets.get("tls").await.unwrap().is_some()
                && secrets.get_in("b", "tls").await.unwrap().is_none()
        );
        assert!(secrets.require("other").await.unwrap_err().is::<Waiting>());
    }
}
