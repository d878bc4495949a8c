//! `Children`.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use operator_tests::*;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const LABEL: &str = "test.example.com/parent-uid";

fn map(name: &str, namespace: Option<&str>) -> ConfigMap {
    serde_json::from_value(
        json!({"metadata": {"name": name, "namespace": namespace}, "data": {"key": "wanted"}}),
    )
    .unwrap()
}

async fn names(maps: &Objects) -> Vec<String> {
    maps.list()
        .await
        .unwrap()
        .iter()
        .map(|map| map["metadata"]["name"].as_str().unwrap().into())
        .collect()
}

mod syncing {
    use super::*;

    #[on::create(labels = "extra")]
    async fn extra(widget: &Widget, maps: Children<ConfigMap>) -> Result<()> {
        maps.apply(map(&format!("{}-extra", widget.name_any()), None)).await.map(drop)
    }

    #[on::reconcile(backoff = "1h")]
    async fn keep(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        let namespace = Some(&*widget.spec.mode).filter(|namespace| !namespace.is_empty());
        let synced = maps
            .sync(
                (0..widget.spec.size)
                    .map(|n| map(&format!("{}-{n}", widget.name_any()), namespace)),
            )
            .await;
        journal.note(format!("{} {}", widget.name_any(), widget.spec.size));
        synced.map(drop)
    }

    #[tokio::test]
    async fn a_child_that_is_deleted_edited_or_unlabelled_is_restored() {
        let harness = harness!();
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        let parent = harness.create("w", json!({"spec": {"size": 1}})).await;
        let is_right = |map: &Value| {
            map["data"]["key"] == "wanted"
                && map["metadata"]["labels"][LABEL] == parent["metadata"]["uid"]
        };
        let owner = &maps.until("w-0", is_right).await.unwrap()["metadata"]["ownerReferences"][0];
        assert_eq!(
            (&owner["uid"], &owner["controller"]),
            (&parent["metadata"]["uid"], &json!(true))
        );
        let damages = [
            json!({"data": {"key": "edited"}}),
            json!({"metadata": {"labels": null}}),
            json!({"metadata": {"labels": null, "annotations": null}}),
        ];
        // A label is back before the reconciler runs, and that run would serve the next damage too.
        harness.journal().until("w").await;
        for (damage, runs) in damages.into_iter().zip(2..) {
            maps.patch("w-0", damage).await.unwrap();
            maps.until("w-0", is_right).await.unwrap();
            harness.journal().until_count("w", runs).await;
        }
        maps.delete("w-0").await.unwrap();
        maps.until("w-0", is_right).await.unwrap();
        harness.journal().until_count("w", 5).await;
        assert_eq!((harness.journal().count("w"), harness.complaints()), (5, vec![]));
    }

    #[tokio::test]
    async fn pruning_takes_only_what_this_handler_made_for_this_parent() {
        let harness = harness!();
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        harness
            .create("w", json!({"metadata": {"labels": {"extra": ""}}, "spec": {"size": 3}}))
            .await;
        harness.create("x", json!({"spec": {"size": 1}})).await;
        harness.journal().until("w 3").await;
        harness.journal().until("x 1").await;
        let child = maps.get("w-2").await.unwrap().unwrap()["metadata"].take();
        let copy = json!({
            "name": "w-copy",
            "labels": child["labels"],
            "annotations": child["annotations"],
            "ownerReferences": child["ownerReferences"],
        });
        maps.create(json!({"metadata": copy})).await.unwrap();
        harness.set_spec("w", json!({"size": 1})).await;
        harness.journal().until("w 1").await;
        assert_eq!(names(&maps).await, ["w-0", "w-copy", "w-extra", "x-0"]);
    }

    #[tokio::test]
    async fn a_stranger_of_the_same_name_is_neither_adopted_nor_pruned() {
        let harness = harness!();
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        let stranger = maps
            .create(json!({"metadata": {"name": "w-0"}, "data": {"key": "theirs"}}))
            .await
            .unwrap();
        harness.create("w", json!({"spec": {"size": 2}})).await;
        assert_says!(
            harness.until_event("HandlerFailed").await["message"],
            "ConfigMap",
            "/w-0",
            "does not belong to this parent"
        );
        assert_eq!(names(&maps).await, ["w-0", "w-1"]);
        harness.set_spec("w", json!({"size": 0})).await;
        harness.journal().until("w 0").await;
        assert_eq!(
            (names(&maps).await, maps.get("w-0").await.unwrap()),
            (vec!["w-0".into()], Some(stranger))
        );
    }

    #[tokio::test]
    async fn one_in_another_namespace_is_deleted_behind_the_finalizer() {
        let (away, harness) = (harness!(), harness!());
        let operator = || harness.operator().namespace(away.namespace());
        let (running, maps) = (harness.run(operator()).await, away.at(MAPS));
        harness.create("near", json!({"spec": {"size": 1}})).await;
        harness.create("far", json!({"spec": {"size": 1, "mode": away.namespace()}})).await;
        harness.create("unwatched", json!({"spec": {"size": 1, "mode": "default"}})).await;
        assert_eq!(
            maps.until("far-0", |_| true).await.unwrap()["metadata"].get("ownerReferences"),
            None
        );
        assert_eq!(finalizers(&harness.widgets().get("far").await.unwrap().unwrap()), [FINALIZER]);
        assert_says!(
            harness.until_event("HandlerGaveUp").await["message"],
            "cannot be owned",
            "--namespace"
        );
        harness.journal().until("near").await;
        assert_eq!(finalizers(&harness.widgets().get("near").await.unwrap().unwrap()), [""; 0]);
        maps.delete("far-0").await.unwrap();
        maps.until("far-0", |_| true).await.unwrap();
        running.stop().await.unwrap();

        harness.widgets().delete("far").await.unwrap();
        let _running = harness.run(operator()).await;
        harness.widgets().until_gone("far").await.unwrap();
        assert_eq!(names(&maps).await, [""; 0]);
    }

    #[tokio::test]
    async fn the_garbage_collector_takes_the_rest() {
        let plane = Arc::new(ControlPlane::builder().garbage_collection().start().await.unwrap());
        let harness = harness!(plane.clone());
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        harness.create("w", json!({"spec": {"size": 1}})).await;
        maps.until("w-0", |_| true).await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        // It looks for new CRDs twice a minute.
        until_within(Duration::from_secs(120), "the collector", async || {
            names(&maps).await.is_empty().then_some(())
        })
        .await
        .unwrap();
    }
}

mod defaults {
    use super::*;

    #[on::reconcile]
    async fn keep(
        widget: &Widget,
        deployments: Children<Deployment>,
        journal: Journal,
    ) -> Result<Requeue> {
        let container = json!({
            "name": "main",
            "image": "none",
            "ports": [{"containerPort": 80}],
            "resources": {"limits": {"cpu": "0.5"}},
        });
        let template = json!({
            "metadata": {"labels": {"a": "b"}},
            "spec": {"hostNetwork": false, "containers": [container]},
        });
        let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
        deployments
            .sync([serde_json::from_value(
                json!({"metadata": {"name": widget.name_any()}, "spec": spec}),
            )?])
            .await?;
        journal.note("synced");
        Ok(Requeue::after(Duration::from_millis(20)))
    }

    #[tokio::test]
    async fn from_the_server_are_no_drift_even_after_a_restart() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        for _ in 0..2 {
            let running = harness.start_operator().await;
            harness.journal().until_count("synced", harness.journal().count("synced") + 10).await;
            running.stop().await.unwrap();
        }
        assert_eq!(harness.writes().await, ["patch deployments w"]);
    }
}

mod generated_names {
    use super::*;

    #[on::reconcile]
    async fn scale(
        widget: &Widget,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<Requeue> {
        while maps.list().len() < widget.spec.size as usize {
            maps.apply(serde_json::from_value(json!({"metadata": {"generateName": "worker-"}}))?)
                .await?;
        }
        while maps.list().len() > widget.spec.size as usize {
            maps.delete(&maps.list()[0]).await?;
        }
        journal.note(widget.spec.size);
        Ok(Requeue::after(Duration::from_millis(20)))
    }

    #[tokio::test]
    async fn are_counted_right_while_the_watch_lags() {
        let harness = harness!();
        let _running = harness.run(harness.operator()).await;
        let lag = harness.inject_checked(
            Fault::stall().on(|request| request.is_watch() && request.uri.contains("configmaps")),
        );
        harness.create("w", json!({"spec": {"size": 5}})).await;
        harness.journal().until_count("5", 3).await;
        lag.until_fired().await;
        harness.set_spec("w", json!({"size": 2})).await;
        harness.journal().until_count("2", 3).await;
        drop(lag);
        harness.journal().until_count("2", 20).await;
        assert_eq!((names(&harness.at(MAPS)).await.len(), harness.writes().await.len()), (2, 8));
    }
}

mod rivals {
    use super::*;

    #[on::reconcile(id = "one")]
    #[on::reconcile(id = "other")]
    async fn claim(_widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        journal.note("claim");
        let data = Some([("key".into(), journal.count("claim").to_string())].into());
        maps.apply(ConfigMap { data, ..map("contested", None) }).await.map(drop)
    }

    #[tokio::test]
    async fn that_wake_each_other_through_a_child_are_slowed() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.until_logged("so it is slowed").await;
        let (claims, slowed_at) = (harness.journal().count("claim"), Instant::now());
        harness.journal().until_count("claim", claims + 3).await;
        assert!(slowed_at.elapsed() > Duration::from_secs(1));
    }
}

mod overdue {
    use super::*;

    #[on::reconcile(deadline = "200ms", watches(ConfigMap))]
    async fn wait_for_a_map(_widget: &Widget, maps: Cache<ConfigMap>) -> Result<Value> {
        ensure!(!maps.list().is_empty(), Waiting::new("there is no map"));
        Ok(json!({"found": true}))
    }

    #[tokio::test]
    async fn a_reconciler_that_gave_up_starts_afresh_on_a_related_change() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.until_event("HandlerGaveUp").await;
        harness.at(MAPS).create(json!({"metadata": {"name": "late"}})).await.unwrap();
        harness.widgets().until("w", |widget| widget["status"]["found"] == true).await.unwrap();
    }
}

mod orphaning {
    use super::*;

    /// The Widget's `mode` is the other namespace, and its `size` the number of children beside it.
    #[on::reconcile]
    async fn keep(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        let near = (0..widget.spec.size).map(|_| map("near", None));
        let synced = maps.sync(near.chain([map("far", Some(&widget.spec.mode))])).await;
        journal.note("synced");
        synced.map(drop)
    }

    #[on::delete(labels = "slow")]
    async fn wait(_widget: &Widget, journal: Journal) {
        journal.note("deleting");
        journal.until_set("go").await;
    }

    /// Deletes the Widget with `--cascade=orphan`. This control plane has no garbage collector.
    fn orphan(harness: &Harness) {
        harness.kubectl(&[
            "delete",
            "widgets.test.example.com",
            "w",
            "--cascade=orphan",
            "--wait=false",
        ]);
    }

    /// What the garbage collector does first.
    async fn remove_the_owner_reference(harness: &Harness) {
        harness
            .at(MAPS)
            .patch("near", json!({"metadata": {"ownerReferences": null}}))
            .await
            .unwrap();
    }

    /// What it does last.
    async fn remove_the_orphan_finalizer(harness: &Harness) {
        until("the finalizer to go", async || {
            let widget = harness.widgets().get("w").await.unwrap().unwrap();
            let rest: Vec<_> =
                finalizers(&widget).into_iter().filter(|name| *name != "orphan").collect();
            let metadata = json!({
                "finalizers": rest,
                "resourceVersion": widget["metadata"]["resourceVersion"],
            });
            harness.widgets().patch("w", json!({"metadata": metadata})).await.ok()
        })
        .await
        .unwrap();
    }

    #[tokio::test]
    async fn leaves_a_child_in_another_namespace_even_across_a_restart() {
        let (away, harness) = (harness!(), harness!());
        let operator =
            || harness.operator().namespace(away.namespace()).grace_period(Duration::ZERO);
        let running = harness.run(operator()).await;
        harness
            .create(
                "w",
                json!({"metadata": {"labels": {"slow": ""}}, "spec": {"mode": away.namespace()}}),
            )
            .await;
        harness.journal().until("synced").await;
        orphan(&harness);
        harness.journal().until("deleting").await;
        remove_the_orphan_finalizer(&harness).await;
        running.stop().await.unwrap();

        harness.journal().set("go");
        let _running = harness.run(operator()).await;
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(names(&away.at(MAPS)).await, ["far"]);
    }

    #[tokio::test]
    async fn is_noticed_while_no_worker_is_free() {
        let (away, harness) = (harness!(), harness!());
        let _running =
            harness.run(harness.operator().namespace(away.namespace()).concurrency(1)).await;
        harness.create("w", json!({"spec": {"mode": away.namespace()}})).await;
        harness.journal().until("synced").await;
        harness
            .create(
                "busy",
                json!({"metadata": {"labels": {"slow": ""}}, "spec": {"mode": "default"}}),
            )
            .await;
        harness.journal().until_count("synced", 2).await;
        harness.widgets().delete("busy").await.unwrap();
        harness.journal().until("deleting").await;
        orphan(&harness);
        remove_the_orphan_finalizer(&harness).await;
        // Events come in order, so this one proves that the watch has delivered both.
        harness.create("marker", json!({"spec": {"mode": "default"}})).await;
        harness.until_health("/healthz", 200, "\"objects\": 4").await;
        harness.journal().set("go");
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(names(&away.at(MAPS)).await, ["far"]);
    }

    #[tokio::test]
    async fn during_downtime_shows_in_a_child_that_has_lost_its_owner_reference() {
        let (away, harness) = (harness!(), harness!());
        let operator = || harness.operator().namespace(away.namespace());
        let running = harness.run(operator()).await;
        harness.create("w", json!({"spec": {"size": 1, "mode": away.namespace()}})).await;
        harness.journal().until("synced").await;
        running.stop().await.unwrap();
        orphan(&harness);
        remove_the_owner_reference(&harness).await;
        remove_the_orphan_finalizer(&harness).await;

        let _running = harness.run(operator()).await;
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(names(&away.at(MAPS)).await, ["far"]);
    }

    #[tokio::test]
    async fn is_not_undone_by_a_reconciler_whose_watch_of_the_parent_lags() {
        let (away, harness) = (harness!(), harness!());
        let operator = harness.operator().namespace(away.namespace());
        let _running = harness.run(operator).await;
        harness.create("w", json!({"spec": {"size": 1, "mode": away.namespace()}})).await;
        harness.journal().until("synced").await;
        let lag = harness.inject_checked(
            Fault::stall().on(|request| request.is_watch() && request.uri.contains("widgets")),
        );
        orphan(&harness);
        lag.until_fired().await;
        remove_the_owner_reference(&harness).await;
        harness.journal().until_count("synced", 2).await;
        assert_eq!(
            harness.at(MAPS).get("near").await.unwrap().unwrap()["metadata"].get("ownerReferences"),
            None
        );
    }
}
