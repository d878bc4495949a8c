//! Field failure: events about cluster-scoped objects are rejected, and events flood the server.

use k8s_openapi::api::core::v1::{Namespace, Node};
use operator_runtime::EventPolicy;
use operator_tests::*;

mod routing {
    use super::*;

    #[on::create(labels = "events-test")]
    async fn node(_node: &Node, events: Events) {
        events.normal("Noticed", "a node");
    }

    #[on::create("test.example.com", "v1", "moons")]
    async fn moon(_moon: &DynamicObject, events: Events) {
        events.warning("Noticed", "a moon");
    }

    #[on::create]
    async fn widget(widget: &Widget, client: Client, events: Events) -> Result<()> {
        let home = Api::<Namespace>::all(client).get(&widget.namespace().unwrap()).await?;
        events.about(&home).normal("Noticed", "a widget in this namespace");
        Ok(())
    }

    #[tokio::test]
    async fn kubectl_finds_them() {
        let harness = harness!();
        harness.install(crd("Moon", json!({"scope": "Cluster"}), json!({}))).await;
        let (_running, name) = (harness.start_operator().await, harness.namespace());
        harness
            .at("/api/v1/nodes")
            .create(json!({"metadata": {"name": name, "labels": {"events-test": ""}}}))
            .await
            .unwrap();
        harness
            .at("/apis/test.example.com/v1/moons")
            .create(json!({
                "apiVersion": "test.example.com/v1",
                "kind": "Moon",
                "metadata": {"name": name},
            }))
            .await
            .unwrap();
        harness.create("w", json!({})).await;
        let events = harness.at("/api/v1/namespaces/default/events");
        let about_ours = |event: &Value| event["involvedObject"]["name"] == name;
        until("three events", async || {
            (events.list().await.unwrap().into_iter().filter(about_ours).count() == 3).then_some(())
        })
        .await
        .unwrap();
        assert_says!(harness.kubectl(&["describe", "node", name]), "Noticed", "a node");
        assert_says!(
            harness.kubectl(&["describe", "moons.test.example.com", name]),
            "Warning",
            "a moon"
        );
        assert_says!(
            harness.kubectl(&["events", "-n", "default", "--for", &format!("namespace/{name}")]),
            "a widget in this namespace"
        );
    }
}

mod posting {
    use super::*;

    #[on::create]
    async fn create(widget: &Widget, events: Events) {
        match &*widget.spec.mode {
            "repeats" => (0..1000).for_each(|_| events.normal("Again", "the same")),
            "varies" => (0..1000).for_each(|n| events.normal("Other", n)),
            "long" => events.normal("Long", "é".repeat(2560)),
            _ => events.normal("Asked", "for"),
        }
    }

    #[tokio::test]
    async fn repeats_are_counted_floods_are_cut_and_long_notes_are_shortened() {
        let harness = harness!();
        let running = harness.start_operator().await;
        for mode in ["repeats", "varies", "long"] {
            harness.create(mode, json!({"spec": {"mode": mode}})).await;
        }
        assert_eq!(harness.until_event("Again").await["count"], 1000);
        let message = harness.until_event("Long").await["message"].take();
        assert_eq!(message, format!("{}...", "é".repeat(510)));
        until("the rest", async || (harness.json_events().await.len() == 27).then_some(()))
            .await
            .unwrap();
        running.stop().await.unwrap();
        assert_eq!(
            harness.requests().await.iter().filter(|request| request.resource == "events").count(),
            27
        );
    }

    #[tokio::test]
    async fn the_policy_decides_what_is_posted() {
        for (policy, expected) in [
            (EventPolicy::All, &["Asked", "Succeeded"][..]),
            (EventPolicy::Warnings, &["Asked"]),
            (EventPolicy::None, &[]),
        ] {
            let harness = harness!();
            let running = harness.run(harness.operator().events(policy)).await;
            harness.create("w", json!({})).await;
            harness.until_recorded("w", "create/create").await;
            until("the events", async || {
                (harness.json_events().await.len() == expected.len()).then_some(())
            })
            .await
            .unwrap();
            running.stop().await.unwrap();
            let mut reasons: Vec<_> = harness
                .json_events()
                .await
                .iter()
                .map(|event| event["reason"].as_str().unwrap().to_owned())
                .collect();
            reasons.sort();
            assert_eq!(reasons, expected);
        }
    }

    async fn handlers_are_unaffected(harness: &Harness, says: &str) {
        let running = harness.start_operator().await;
        for n in 0..5 {
            harness.until_recorded(&format!("w{n}"), "create/create").await;
        }
        until("five refusals", async || {
            (harness.requests().await.iter().filter(|request| request.code == 403).count() == 5)
                .then_some(())
        })
        .await
        .unwrap();
        running.stop().await.unwrap();
        let [complaint] = harness.complaints().try_into().unwrap();
        assert_says!(complaint, "cannot post events", says);
    }

    #[tokio::test]
    async fn without_leave_to_post_there_is_one_warning() {
        let harness = harness!();
        harness.create_many(5).await;
        harness
            .user()
            .allow(
                None,
                json!([{"apiGroups": ["test.example.com"], "resources": ["*"], "verbs": ["*"]}]),
            )
            .await
            .unwrap();
        handlers_are_unaffected(&harness, "cannot create resource \"events\"").await;
    }

    #[tokio::test]
    async fn in_a_terminating_namespace_there_is_one_warning() {
        let harness = harness!();
        harness.create_many(5).await;
        harness.at("/api/v1/namespaces").delete(harness.namespace()).await.unwrap();
        let maps = harness.at("/api/v1/namespaces/NS/configmaps");
        until("admission to know", async || {
            maps.create(json!({"metadata": {"generateName": "x"}})).await.err()
        })
        .await
        .unwrap();
        handlers_are_unaffected(&harness, "being terminated").await;
    }

    #[tokio::test]
    async fn a_server_that_sits_on_events_delays_no_handler() {
        let harness = harness!();
        let stalled =
            harness.inject_checked(Fault::stall().on(|request| request.uri.contains("/events")));
        let _running = harness.run(harness.operator().concurrency(1)).await;
        harness.create_many(20).await;
        for n in 0..20 {
            harness.until_recorded(&format!("w{n}"), "create/create").await;
        }
        until("the one post", async || (stalled.hits() == 1).then_some(())).await.unwrap();
    }
}
