//! Namespaces that come and go, and that fail one by one.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

use crate::{fixture, outcome, webhooks::try_widget};

/// Puts the namespace of `scene` into the team of this name, or into none.
async fn join(scene: &Scene<'_>, team: Option<&str>) {
    scene
        .at("/api/v1/namespaces")
        .patch(&scene.namespace, json!({"metadata": {"labels": {"team": team}}}))
        .await
        .unwrap();
}

/// An operator for the team that is named after the namespace of `scene`.
fn for_team(scene: &Scene) -> Operator {
    scene.cluster_operator().namespace_selector(format!("team={}", scene.namespace))
}

async fn until_held(scene: &Scene<'_>, name: &str, is_held: bool) -> Value {
    scene
        .widgets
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
        let scene = scene!();
        scene.create("w", json!({})).await;
        scene.create("x", json!({"spec": {"mode": "waits"}})).await;
        let _running = scene.run(for_team(&scene)).await;
        join(&scene, Some(&scene.namespace)).await;
        for line in ["daemon w", "serve w", "serve x", "create x"] {
            scene.journal.until(line).await;
        }
        scene
            .until_health(
                "/readyz",
                200,
                &format!("widgets.test.example.com in {}", scene.namespace),
            )
            .await;

        join(&scene, None).await;
        until_held(&scene, "w", false).await;
        until_held(&scene, "x", false).await;
        assert_eq!(
            ["stopped w", "finally x", "delete"].map(|line| scene.journal.count(line)),
            [1, 1, 0]
        );
        assert_eq!(scene.at("/api/v1/namespaces/NS/configmaps").list().await.unwrap().len(), 2);
        scene.until_health("/healthz", 200, "\"objects\": 0").await;
        assert!(!scene.until_health("/readyz", 200, "").await.contains(&scene.namespace));

        join(&scene, Some(&scene.namespace)).await;
        until_held(&scene, "w", true).await;
        scene.journal.until_count("serve w", 2).await;
        scene.journal.until_count("daemon w", 2).await;
        assert_eq!(scene.journal.count("create w"), 1);
        assert!(
            scene.complaints().iter().all(|line| line.contains("no namespace is in the scope")),
            "{}",
            scene.log()
        );
    }

    #[tokio::test]
    async fn a_second_installations_objects_are_not_touched_and_it_can_take_a_namespace_over() {
        let (ours, theirs) = (scene!(), scene!());
        for scene in [&ours, &theirs] {
            join(scene, Some(&scene.namespace)).await;
            scene.create("w", json!({})).await;
        }
        let _running = [theirs.run(for_team(&theirs)).await, ours.run(for_team(&ours)).await];
        ours.journal.until("daemon w").await;
        theirs.journal.until("daemon w").await;
        join(&ours, Some(&theirs.namespace)).await;
        ours.journal.until("stopped w").await;
        theirs.journal.until_count("daemon w", 2).await;
        ours.create("later", json!({})).await;
        theirs.journal.until("daemon later").await;
        ours.until_health("/healthz", 200, "\"objects\": 0").await;
        until_held(&ours, "w", true).await;
        ours.widgets.delete("w").await.unwrap();
        ours.widgets.until_gone("w").await.unwrap();
        assert_eq!([&ours, &theirs].map(|scene| scene.journal.count("delete w")), [0, 1]);
        let is_theirs = |uri: &str| {
            uri.contains(&format!("/namespaces/{}/", theirs.namespace)) || uri.contains("later")
        };
        assert!(!ours.requests().await.iter().any(|request| is_theirs(&request.uri)));
    }

    #[tokio::test]
    async fn a_pattern_takes_namespaces_that_are_made_later() {
        let scene = scene!();
        let _running = scene
            .run(scene.cluster_operator().namespace(format!("{}-team-*", scene.namespace)))
            .await;
        scene.create("outside", json!({})).await;
        let name = format!("{}-team-a", scene.namespace);
        scene.at("/api/v1/namespaces").create(json!({"metadata": {"name": name}})).await.unwrap();
        let widget = json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "metadata": {"name": "inside"}, "spec": {}});
        scene.at(&WIDGETS.replace("NS", &name)).create(widget).await.unwrap();
        scene.journal.until("create inside").await;
        assert_eq!(scene.journal.count("create"), 1);
        assert_says!(scene.refusal(scene.operator().namespace("Team-*")).await, "a pattern like");
        assert_says!(
            scene.refusal(scene.operator().namespace_selector("a b")).await,
            "--namespace-selector"
        );
    }

    #[tokio::test]
    async fn a_forbidden_namespace_holds_up_no_other() {
        let (scene, forbidden) = (scene!(), scene!());
        scene.user.allow(None, json!([])).await.unwrap();
        scene.user.allow(Some(&scene.namespace), everything()).await.unwrap();
        scene.create("w", json!({})).await;
        forbidden.create("x", json!({})).await;
        let _running = scene
            .spawn(scene.operator().namespace(&forbidden.namespace), scene.user.client().unwrap());
        scene.journal.until("serve w").await;
        scene
            .until_health(
                "/readyz",
                503,
                &format!("configmaps in {}\": \"configmaps is forbidden", forbidden.namespace),
            )
            .await;
        scene.user.allow(Some(&forbidden.namespace), everything()).await.unwrap();
        scene.journal.until("serve x").await;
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
        let (scene, down) = (scene!(), scene!());
        scene.create("w", json!({"metadata": {"finalizers": [FINALIZER]}})).await;
        join(&scene, Some(&scene.namespace)).await;
        join(&down, Some(&scene.namespace)).await;
        let (proxy, path) = (
            FaultProxy::start(scene.plane).await.unwrap(),
            format!("{}/configmaps", down.namespace),
        );
        let refusal = proxy.inject(Fault::refuse().on(move |request| request.uri.contains(&path)));
        let _running = scene.spawn(for_team(&scene), proxy.client(&scene.user).unwrap());
        refusal.until_fired().await;
        scene
            .until_health(
                "/readyz",
                503,
                &format!("widgets.test.example.com in {}\": \"live", scene.namespace),
            )
            .await;
        join(&scene, None).await;
        until_held(&scene, "w", false).await;
        assert_eq!(scene.journal.lines(), [""; 0]);
    }

    #[tokio::test]
    async fn a_handler_with_a_cache_waits_for_every_namespace() {
        let (scene, late) = (scene!(), scene!());
        scene.create("w", json!({})).await;
        late.at("/api/v1/namespaces/NS/configmaps")
            .create(json!({"metadata": {"name": "m"}}))
            .await
            .unwrap();
        let (proxy, path) = (
            FaultProxy::start(scene.plane).await.unwrap(),
            format!("{}/configmaps", late.namespace),
        );
        let refusal =
            proxy.inject(Fault::refuse().on(move |request| request.uri.contains(&path)).times(3));
        let _running = scene
            .run_with(
                scene.operator().namespace(&late.namespace),
                proxy.client(&scene.user).unwrap(),
            )
            .await;
        scene.journal.until("sees").await;
        assert_eq!((scene.journal.lines(), refusal.hits()), (vec!["sees 1".into()], 3));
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
        let (scene, other) = (scene!(), scene!());
        scene.create("far", json!({"spec": {"mode": other.namespace}})).await;
        scene.create("near", json!({"spec": {"mode": scene.namespace}})).await;
        let operator = || scene.operator().namespace(&other.namespace);
        let running = scene.run(operator()).await;
        for scene in [&scene, &other] {
            scene.at("/api/v1/namespaces/NS/configmaps").until("c", |_| true).await.unwrap();
        }
        running.stop().await;
        let (proxy, path) = (
            FaultProxy::start(scene.plane).await.unwrap(),
            format!("{}/configmaps", other.namespace),
        );
        let (refusal, before) = (
            proxy.inject(Fault::refuse().on(move |it| it.uri.contains(&path))),
            scene.journal.lines().len(),
        );
        let _running = scene.spawn(operator(), proxy.client(&scene.user).unwrap());
        until("near", async || scene.journal.lines().get(before).map(drop)).await.unwrap();
        refusal.until_fired().await;
        drop(refusal);
        until("far", async || scene.journal.lines().get(before + 1).map(drop)).await.unwrap();
        assert_eq!(scene.journal.lines()[before..], ["near has 1", "far has 1"]);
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
        let (scene, other) = (scene!(), scene!());
        let operator = for_team(&scene).namespace(format!("?{}", &scene.namespace[1..]));
        let running = scene.run(operator.webhook_url(format!("https://{}", free_address()))).await;
        let until_denied = async |is_denied: bool| {
            let answer = async || {
                (try_widget(&scene, json!({})).await.is_err_and(|it| it.contains("not here"))
                    == is_denied)
                    .then_some(())
            };
            until("the webhook to follow", answer).await.unwrap();
        };
        join(&other, Some(&scene.namespace)).await;
        join(&scene, Some(&scene.namespace)).await;
        until_denied(true).await;
        try_widget(&other, json!({})).await.unwrap();
        join(&scene, None).await;
        until_denied(false).await;
        running.stop().await;
    }
}

#[tokio::test]
async fn the_commands_know_the_scope_and_free_a_namespace_that_left_during_downtime() {
    let (scene, left) = (scene!(), scene!());
    let selector = format!("--namespace-selector=team={}", scene.namespace);
    let command = |arguments: &[&str]| {
        let mut command = fixture("stubborn");
        command.env("KUBECONFIG", scene.user.kubeconfig()).args(arguments).arg(&selector);
        command.args(["--leader-elect", "--own-namespace", &scene.namespace]);
        command
    };
    scene.user.allow(None, json!([])).await.unwrap();
    for role in documents(&command(&["rbac"]).output().unwrap().stdout)
        .iter()
        .filter(|it| it["rules"].is_array())
    {
        scene
            .user
            .allow(role["metadata"]["namespace"].as_str(), role["rules"].clone())
            .await
            .unwrap();
    }
    for own in [&scene, &left] {
        join(own, Some(&scene.namespace)).await;
        own.create("w", json!({})).await;
    }
    let mut program = Program::start(&mut command(&[])).await;
    until_held(&scene, "w", true).await;
    until_held(&left, "w", true).await;
    assert_eq!(outcome(&mut command(&["doctor"])).0, 0);
    assert_says!(outcome(&mut command(&["inspect"])).1, "Objects: 2.");
    program.stop().await;
    join(&left, None).await;
    let _program = Program::start(&mut command(&[])).await;
    assert_says!(outcome(&mut command(&["inspect"])).1, "Objects: 1.");
    for (namespace, said) in [
        ("*", "give one name in full"),
        (&*format!("{}x", left.namespace), "there is no namespace"),
    ] {
        let mut as_admin = command(&["uninstall", "--from-namespace", namespace]);
        assert_says!(outcome(as_admin.env("KUBECONFIG", scene.plane.kubeconfig())).1, said);
    }
    assert_says!(
        outcome(fixture("stubborn").args(["rbac", "--namespace-selector="])).1,
        "is empty"
    );
    assert_eq!(outcome(&mut command(&["uninstall", "--from-namespace", &left.namespace])).0, 0);
    until_held(&left, "w", false).await;
    assert_eq!(finalizers(&scene.widgets.get("w").await.unwrap().unwrap()), [FINALIZER]);
    assert_says!(
        outcome(&mut command(&["manifests", "--image=x", "--health-addr=:8080"])).1,
        selector
    );
}
