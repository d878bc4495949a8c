//! What goes with a parent, and what stays.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use operator_tests::*;
use serde_json::from_value;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const SECRETS: &str = "/api/v1/namespaces/NS/secrets";

mod lagging {
    use super::*;

    #[on::reconcile]
    async fn keep(
        _widget: &Widget,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<Requeue> {
        let content = journal.is_set("changed").to_string();
        maps.apply(from_value(json!({"metadata": {"name": "c"}, "data": {"key": content}}))?)
            .await?;
        journal.note(content);
        Ok(Requeue::after(Duration::from_millis(20)))
    }

    #[tokio::test]
    async fn watches_do_not_give_an_orphan_its_owner_reference_back() {
        let harness = harness!();
        let maps = harness.at(MAPS);
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until_count("false", 3).await;
        let lag = harness.inject_checked(Fault::stall().on(|request| request.is_watch()));
        harness.kubectl(&[
            "delete",
            "widgets.test.example.com/w",
            "--cascade=orphan",
            "--wait=false",
        ]);
        // What the garbage collector does.
        maps.patch("c", json!({"metadata": {"ownerReferences": null}})).await.unwrap();
        lag.until_fired().await;
        harness.journal().set("changed");
        harness.journal().until("true").await;
        assert_eq!(maps.get("c").await.unwrap().unwrap()["metadata"].get("ownerReferences"), None);
    }
}

mod collected {
    use super::*;

    /// The garbage collector takes half a minute to find a CRD, so the parent is a ConfigMap.
    #[on::reconcile(labels = "far")]
    async fn keep(parent: &ConfigMap, secrets: Children<Secret>, journal: Journal) -> Result<()> {
        let namespace = &parent.labels()["far"];
        let metadata = json!({"name": parent.name_any(), "namespace": namespace});
        secrets.apply(from_value(json!({"metadata": metadata}))?).await?;
        journal.note("kept");
        Ok(())
    }

    #[on::delete(labels = "farewell")]
    async fn take_leave(
        _parent: &ConfigMap,
        secrets: Children<Secret>,
        journal: Journal,
    ) -> Result<()> {
        let made = secrets.apply(from_value(json!({"metadata": {"name": "farewell"}}))?).await?;
        journal.note(format!("made {}", made.uid().unwrap()));
        ensure!(journal.is_set("done"), Waiting::new("it runs").after(Duration::from_millis(50)));
        Ok(())
    }

    async fn harness_with_a_collector() -> (Harness, Harness) {
        let plane = Arc::new(ControlPlane::builder().garbage_collection().start().await.unwrap());
        (harness!(plane.clone()), harness!(plane))
    }

    #[tokio::test]
    async fn orphaning_during_downtime_leaves_an_only_child_in_another_namespace() {
        let (harness, away) = harness_with_a_collector().await;
        let parents = harness.at(MAPS);
        let running = harness.run(harness.cluster_operator()).await;
        let cascades = ["orphan", "background", "foreground"];
        for name in cascades {
            let metadata = json!({"name": name, "labels": {"far": away.namespace()}});
            parents.create(json!({"metadata": metadata})).await.unwrap();
        }
        harness.journal().until_count("kept", 3).await;
        running.stop().await.unwrap();
        for name in cascades {
            let cascade = format!("--cascade={name}");
            harness.kubectl(&["delete", "configmap", name, &cascade, "--wait=false"]);
            parents.until(name, |parent| finalizers(parent) == [FINALIZER]).await.unwrap();
        }
        let _running = harness.run(harness.cluster_operator()).await;
        for name in cascades {
            parents.until_gone(name).await.unwrap();
            let child = away.at(SECRETS).get(name).await.unwrap();
            assert_eq!(child.is_some(), name == "orphan", "{name}");
        }
    }

    #[tokio::test]
    async fn a_delete_handlers_child_outlasts_a_foreground_deletion_until_the_handler_ends() {
        let (harness, _) = harness_with_a_collector().await;
        let parents = harness.at(MAPS);
        let _running = harness.start_operator().await;
        let parent = json!({"metadata": {"name": "p", "labels": {"farewell": ""}}});
        parents.create(parent).await.unwrap();
        let parent = parents.until("p", |parent| finalizers(parent) == [FINALIZER]).await.unwrap();
        // This dependent keeps the deletion in its foreground phase.
        let owner = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "name": "p", "uid": parent["metadata"]["uid"],
            "blockOwnerDeletion": true,
        });
        let slow = json!({"name": "slow", "ownerReferences": [owner], "finalizers": ["a.io/hold"]});
        parents.create(json!({"metadata": slow})).await.unwrap();
        harness.kubectl(&["delete", "configmap", "p", "--cascade=foreground", "--wait=false"]);
        harness.journal().until("made").await;
        // The collector goes over the dependents again whenever one is gone. Once it has deleted a
        // later one, it has had its chance with the child.
        for name in ["later", "gone"] {
            let dependent = json!({"name": name, "ownerReferences": [owner]});
            parents.create(json!({"metadata": dependent})).await.unwrap();
        }
        harness.kubectl(&["delete", "configmap", "gone", "--ignore-not-found"]);
        parents.until_gone("later").await.unwrap();
        harness.journal().until_count("made", harness.journal().count("made") + 2).await;
        let mut made = harness.journal().starting_with("made");
        made.dedup();
        assert_eq!(made.len(), 1, "{made:?}");

        harness.journal().set("done");
        harness.at(SECRETS).until_gone("farewell").await.unwrap();
        parents.patch("slow", json!({"metadata": {"finalizers": null}})).await.unwrap();
        parents.until_gone("p").await.unwrap();
    }
}

mod far {
    use super::*;

    #[on::reconcile(backoff = "1h")]
    async fn keep(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        let metadata = json!({"name": "c", "namespace": widget.spec.mode});
        let applied = maps.apply(from_value(json!({"metadata": metadata}))?).await;
        journal.note(applied.is_ok());
        applied.map(drop)
    }

    #[tokio::test]
    async fn child_that_the_operator_has_never_seen_goes_with_its_parent() {
        let away = harness!();
        let harness = harness!();
        let _running = harness.run(harness.operator().namespace(away.namespace())).await;
        let _lag = harness.inject_checked(
            Fault::stall().on(|request| request.is_watch() && request.uri.contains("configmaps")),
        );
        let _lost_reply = harness.inject_checked(
            Fault::cut(0)
                .on(|request| request.method == "PATCH" && request.uri.contains("configmaps")),
        );
        harness.create("w", json!({"spec": {"mode": away.namespace()}})).await;
        harness.journal().until("false").await;
        away.at(MAPS).until("c", |_| true).await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(away.at(MAPS).get("c").await.unwrap(), None);
    }

    #[tokio::test]
    async fn child_goes_when_the_record_has_too_many_namespaces_to_name_them() {
        let away = harness!();
        let harness = harness!();
        let operator = || harness.operator().namespace(away.namespace());
        let running = harness.run(operator()).await;
        harness.create("w", json!({"spec": {"mode": away.namespace()}})).await;
        harness.journal().until("true").await;
        running.stop().await.unwrap();
        // What 280 namespaces with long names come to, as a unit test of the record shows.
        let mut stored = record(&harness.widgets().get("w").await.unwrap().unwrap());
        stored["childNamespaces"] = json!(["*"]);
        let text = stored.to_string().replacen('{', "{\"v\":1,", 1).replace(",\"v\":1}", "}");
        let annotations = json!({"metadata": {"annotations": {RECORD: text}}});
        harness.widgets().patch("w", annotations).await.unwrap();
        harness.widgets().delete("w").await.unwrap();

        let there = format!("/namespaces/{}/configmaps", away.namespace());
        let slow = Fault::latency(Duration::from_secs(1)).on(move |r| r.uri.contains(&there));
        let _slow = harness.inject_checked(slow);
        let _running = harness.run(operator()).await;
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(away.at(MAPS).get("c").await.unwrap(), None);
    }

    #[tokio::test]
    async fn child_that_is_out_of_scope_is_warned_of() {
        let away = harness!();
        let harness = harness!();
        let running = harness.run(harness.operator().namespace(away.namespace())).await;
        harness.create("w", json!({"spec": {"mode": away.namespace()}})).await;
        harness.journal().until("true").await;
        running.stop().await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        let _running = harness.start_operator().await;
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(harness.complaints().len(), 1);
        assert_says!(harness.complaints()[0], "not deleted", away.namespace());
    }
}
