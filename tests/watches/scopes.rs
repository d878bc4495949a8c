//! Namespaces that come and go, and that fail one by one.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

use crate::{fixture, outcome, webhooks::local_run::try_widget};

/// Puts the namespace of `harness` into the team of this name, or into none.
async fn join(harness: &Harness, team: Option<&str>) {
    harness
        .at("/api/v1/namespaces")
        .patch(harness.namespace(), json!({"metadata": {"labels": {"team": team}}}))
        .await
        .unwrap();
}

/// An operator for the team that is named after the namespace of `harness`.
fn for_team(harness: &Harness) -> Operator {
    harness.cluster_operator().namespace_selector(format!("team={}", harness.namespace()))
}

async fn until_held(harness: &Harness, name: &str, is_held: bool) -> Value {
    harness
        .widgets()
        .until(name, |widget| finalizers(widget).contains(&FINALIZER) == is_held)
        .await
        .unwrap()
}

fn everything() -> Value {
    json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}])
}

mod coming_and_going {
    use super::*;

    #[on::create(finally = unlock)]
    async fn provision(widget: &Widget, journal: Journal) -> Result<()> {
        journal.note(format!("create {}", widget.name_any()));
        ensure!(widget.spec.mode != "waits", Waiting::new("not yet"));
        Ok(())
    }

    async fn unlock(widget: &Widget, journal: Journal) {
        journal.note(format!("finally {}", widget.name_any()));
    }

    #[on::reconcile]
    async fn serve(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        maps.sync([serde_json::from_value(json!({"metadata": {"name": widget.name_any()}}))?])
            .await?;
        journal.note(format!("serve {}", widget.name_any()));
        Ok(())
    }

    #[on::daemon]
    async fn follow(widget: &Widget, stop: Stop, journal: Journal) {
        journal.note(format!("daemon {}", widget.name_any()));
        stop.wait().await;
        journal.note(format!("stopped {}", widget.name_any()));
    }

    #[on::delete(unmatched)]
    async fn deprovision(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {}", widget.name_any()));
    }

    #[tokio::test]
    async fn a_namespace_is_handled_when_it_enters_and_freed_when_it_leaves() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        harness.create("x", json!({"spec": {"mode": "waits"}})).await;
        let _running = harness.run(for_team(&harness)).await;
        join(&harness, Some(harness.namespace())).await;
        for line in ["daemon w", "serve w", "serve x", "create x"] {
            harness.journal().until(line).await;
        }
        harness
            .until_health(
                "/readyz",
                200,
                &format!("widgets.test.example.com in {}", harness.namespace()),
            )
            .await;

        join(&harness, None).await;
        until_held(&harness, "w", false).await;
        until_held(&harness, "x", false).await;
        assert_eq!(
            ["stopped w", "finally x", "delete"].map(|line| harness.journal().count(line)),
            [1, 1, 0]
        );
        assert_eq!(harness.at("/api/v1/namespaces/NS/configmaps").list().await.unwrap().len(), 2);
        harness.until_health("/healthz", 200, "\"objects\": 0").await;
        assert!(!harness.until_health("/readyz", 200, "").await.contains(harness.namespace()));

        join(&harness, Some(harness.namespace())).await;
        until_held(&harness, "w", true).await;
        harness.journal().until_count("serve w", 2).await;
        harness.journal().until_count("daemon w", 2).await;
        assert_eq!(harness.journal().count("create w"), 1);
        assert!(
            harness.complaints().iter().all(|line| line.contains("no namespace is in the scope")),
            "{}",
            harness.log()
        );
    }

    #[tokio::test]
    async fn a_second_installations_objects_are_not_touched_and_it_can_take_a_namespace_over() {
        let (ours, theirs) = (harness!(), harness!());
        for harness in [&ours, &theirs] {
            join(harness, Some(harness.namespace())).await;
            harness.create("w", json!({})).await;
        }
        let _running = [theirs.run(for_team(&theirs)).await, ours.run(for_team(&ours)).await];
        ours.journal().until("daemon w").await;
        theirs.journal().until("daemon w").await;
        join(&ours, Some(theirs.namespace())).await;
        ours.journal().until("stopped w").await;
        theirs.journal().until_count("daemon w", 2).await;
        ours.create("later", json!({})).await;
        theirs.journal().until("daemon later").await;
        ours.until_health("/healthz", 200, "\"objects\": 0").await;
        until_held(&ours, "w", true).await;
        ours.widgets().delete("w").await.unwrap();
        ours.widgets().until_gone("w").await.unwrap();
        assert_eq!([&ours, &theirs].map(|harness| harness.journal().count("delete w")), [0, 1]);
        let is_theirs = |uri: &str| {
            uri.contains(&format!("/namespaces/{}/", theirs.namespace())) || uri.contains("later")
        };
        assert!(!ours.requests().await.iter().any(|request| is_theirs(&request.uri)));
    }

    #[tokio::test]
    async fn a_pattern_takes_namespaces_that_are_made_later() {
        let harness = harness!();
        let _running = harness
            .run(harness.cluster_operator().namespace(format!("{}-team-*", harness.namespace())))
            .await;
        harness.create("outside", json!({})).await;
        let name = format!("{}-team-a", harness.namespace());
        harness.at("/api/v1/namespaces").create(json!({"metadata": {"name": name}})).await.unwrap();
        let widget = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Widget",
            "metadata": {"name": "inside"},
            "spec": {},
        });
        harness.at(&WIDGETS.replace("NS", &name)).create(widget).await.unwrap();
        harness.journal().until("create inside").await;
        assert_eq!(harness.journal().count("create"), 1);
        assert_says!(
            harness.refusal(harness.operator().namespace("Team-*")).await,
            "a pattern like"
        );
        assert_says!(
            harness.refusal(harness.operator().namespace_selector("a b")).await,
            "--namespace-selector"
        );
    }

    #[tokio::test]
    async fn a_forbidden_namespace_holds_up_no_other() {
        let (harness, forbidden) = (harness!(), harness!());
        harness.user().allow(None, json!([])).await.unwrap();
        harness.user().allow(Some(harness.namespace()), everything()).await.unwrap();
        harness.create("w", json!({})).await;
        forbidden.create("x", json!({})).await;
        let _running = harness.spawn(harness.operator().namespace(forbidden.namespace())).unwrap();
        harness.journal().until("serve w").await;
        harness
            .until_health(
                "/readyz",
                503,
                &format!("configmaps in {}\": \"configmaps is forbidden", forbidden.namespace()),
            )
            .await;
        harness.user().allow(Some(forbidden.namespace()), everything()).await.unwrap();
        harness.journal().until("serve x").await;
    }
}

mod reading_across {
    use super::*;

    #[on::reconcile(labels = "!parent")]
    async fn count(_widget: &Widget, maps: Cache<ConfigMap>, journal: Journal) {
        journal.note(format!("sees {}", maps.list().len()));
    }

    #[tokio::test]
    async fn an_object_that_still_waits_for_a_list_is_freed_when_its_namespace_leaves() {
        let (harness, down) = (harness!(), harness!());
        harness.create("w", json!({"metadata": {"finalizers": [FINALIZER]}})).await;
        join(&harness, Some(harness.namespace())).await;
        join(&down, Some(harness.namespace())).await;
        let path = format!("{}/configmaps", down.namespace());
        let refusal =
            harness.inject_checked(Fault::refuse().on(move |request| request.uri.contains(&path)));
        let _running = harness.spawn(for_team(&harness)).unwrap();
        refusal.until_fired().await;
        harness
            .until_health(
                "/readyz",
                503,
                &format!("widgets.test.example.com in {}\": \"live", harness.namespace()),
            )
            .await;
        join(&harness, None).await;
        until_held(&harness, "w", false).await;
        assert_eq!(harness.journal().lines(), [""; 0]);
    }

    #[tokio::test]
    async fn a_handler_with_a_cache_waits_for_every_namespace() {
        let (harness, late) = (harness!(), harness!());
        harness.create("w", json!({})).await;
        late.at("/api/v1/namespaces/NS/configmaps")
            .create(json!({"metadata": {"name": "m"}}))
            .await
            .unwrap();
        let path = format!("{}/configmaps", late.namespace());
        let refusal = harness.inject_checked(
            Fault::refuse().on(move |request| request.uri.contains(&path)).times(3),
        );
        let _running = harness.run(harness.operator().namespace(late.namespace())).await;
        harness.journal().until("sees").await;
        assert_eq!((harness.journal().lines(), refusal.hits()), (vec!["sees 1".into()], 3));
    }
}

mod children_elsewhere {
    use super::*;

    #[on::reconcile]
    async fn publish(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        journal.note(format!("{} has {}", widget.name_any(), maps.list().len()));
        maps.apply(serde_json::from_value(
            json!({"metadata": {"name": "c", "namespace": widget.spec.mode}}),
        )?)
        .await?;
        Ok(())
    }

    #[tokio::test]
    async fn a_parent_waits_for_the_namespaces_that_it_has_children_in() {
        let (harness, other) = (harness!(), harness!());
        harness.create("far", json!({"spec": {"mode": other.namespace()}})).await;
        harness.create("near", json!({"spec": {"mode": harness.namespace()}})).await;
        let operator = || harness.operator().namespace(other.namespace());
        let running = harness.run(operator()).await;
        for harness in [&harness, &other] {
            harness.at("/api/v1/namespaces/NS/configmaps").until("c", |_| true).await.unwrap();
        }
        running.stop().await.unwrap();
        let path = format!("{}/configmaps", other.namespace());
        let (refusal, before) = (
            harness.inject_checked(Fault::refuse().on(move |it| it.uri.contains(&path))),
            harness.journal().lines().len(),
        );
        let _running = harness.spawn(operator()).unwrap();
        until("near", async || harness.journal().lines().get(before).map(drop)).await.unwrap();
        refusal.until_fired().await;
        drop(refusal);
        until("far", async || harness.journal().lines().get(before + 1).map(drop)).await.unwrap();
        assert_eq!(harness.journal().lines()[before..], ["near has 1", "far has 1"]);
    }
}

mod guarding {
    use super::*;

    #[on::validate]
    async fn check(_widget: &Widget) -> Result<()> {
        bail!(Permanent::new("not here"))
    }

    #[tokio::test]
    async fn webhooks_follow_the_selector_and_the_patterns() {
        let (harness, other) = (harness!(), harness!());
        let operator = for_team(&harness).namespace(format!("?{}", &harness.namespace()[1..]));
        let running =
            harness.run(operator.webhook_url(format!("https://{}", free_address()))).await;
        let until_denied = async |is_denied: bool| {
            let answer = async || {
                (try_widget(&harness, json!({})).await.is_err_and(|it| it.contains("not here"))
                    == is_denied)
                    .then_some(())
            };
            until("the webhook to follow", answer).await.unwrap();
        };
        join(&other, Some(harness.namespace())).await;
        join(&harness, Some(harness.namespace())).await;
        until_denied(true).await;
        try_widget(&other, json!({})).await.unwrap();
        join(&harness, None).await;
        until_denied(false).await;
        running.stop().await.unwrap();
    }
}

#[tokio::test]
async fn the_commands_know_the_scope_and_free_a_namespace_that_left_during_downtime() {
    let (harness, left) = (harness!(), harness!());
    let selector = format!("--namespace-selector=team={}", harness.namespace());
    let command = |arguments: &[&str]| {
        let mut command = fixture("stubborn");
        command.env("KUBECONFIG", harness.user().kubeconfig()).args(arguments).arg(&selector);
        command.args(["--leader-elect", "--own-namespace", harness.namespace()]);
        command
    };
    harness.user().allow(None, json!([])).await.unwrap();
    for role in documents(&command(&["rbac"]).output().unwrap().stdout)
        .iter()
        .filter(|it| it["rules"].is_array())
    {
        harness
            .user()
            .allow(role["metadata"]["namespace"].as_str(), role["rules"].clone())
            .await
            .unwrap();
    }
    for own in [&harness, &left] {
        join(own, Some(harness.namespace())).await;
        own.create("w", json!({})).await;
    }
    let mut program = Program::start(&mut command(&[])).await;
    until_held(&harness, "w", true).await;
    until_held(&left, "w", true).await;
    assert_eq!(outcome(&mut command(&["doctor"])).0, 0);
    assert_says!(outcome(&mut command(&["inspect"])).1, "Objects: 2.");
    program.stop().await;
    join(&left, None).await;
    let _program = Program::start(&mut command(&[])).await;
    assert_says!(outcome(&mut command(&["inspect"])).1, "Objects: 1.");
    for (namespace, said) in [
        ("*", "give one name in full"),
        (&*format!("{}x", left.namespace()), "there is no namespace"),
    ] {
        let mut as_admin = command(&["uninstall", "--from-namespace", namespace]);
        assert_says!(outcome(as_admin.env("KUBECONFIG", harness.plane().kubeconfig())).1, said);
    }
    assert_says!(
        outcome(fixture("stubborn").args(["rbac", "--namespace-selector="])).1,
        "is empty"
    );
    let still_watched = ["uninstall", "--from-namespace", harness.namespace()];
    assert_eq!(outcome(&mut command(&still_watched)).0, 3);
    assert_eq!(outcome(&mut command(&["uninstall", "--from-namespace", left.namespace()])).0, 0);
    until_held(&left, "w", false).await;
    assert_eq!(finalizers(&harness.widgets().get("w").await.unwrap().unwrap()), [FINALIZER]);
    assert_says!(
        outcome(&mut command(&["manifests", "--image=x", "--health-addr=:8080"])).1,
        selector
    );
}
