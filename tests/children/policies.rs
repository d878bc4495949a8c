//! `ensure`, `adopting`, `keeping`, `recreating`, `sync_each` and optional kinds.

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{ConfigMap, PersistentVolumeClaim},
};
use operator_tests::*;
use serde_json::from_value;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";

fn map(name: &str) -> ConfigMap {
    from_value(json!({"metadata": {"name": name}, "data": {"key": "wanted"}})).unwrap()
}

fn is_marked(child: &Value) -> bool {
    child["metadata"]["labels"]["test.example.com/parent-uid"].is_string()
}

mod ensuring {
    use super::*;

    #[on::reconcile]
    async fn keep(_widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        let make = || {
            journal.note("made");
            Ok(ConfigMap { data: map("").data, ..Default::default() })
        };
        maps.ensure("c", make).await?;
        maps.sync([]).await?;
        journal.note(format!("got {}", maps.get("c").and_then(|child| child.data).unwrap()["key"]));
        Ok(())
    }

    #[tokio::test]
    async fn makes_a_child_once_and_neither_overwrites_nor_prunes_it() {
        let harness = harness!();
        let (running, maps) = (harness.start_operator().await, harness.at(MAPS));
        harness.create("w", json!({})).await;
        harness.journal().until("got wanted").await;
        running.stop().await.unwrap();
        maps.patch("c", json!({"metadata": {"labels": null}, "data": {"key": "rotated"}}))
            .await
            .unwrap();
        let _running = harness.start_operator().await;
        harness.journal().until("got rotated").await;
        harness.create("rival", json!({})).await;
        assert_says!(
            harness.until_event("HandlerFailed").await["message"],
            "cannot ensure",
            "Widget w"
        );
        assert_eq!(harness.journal().count("made"), 1);
    }

    #[tokio::test]
    async fn works_without_a_cluster() {
        let (widget, maps, journal) =
            (Widget::new("w", Default::default()), Children::default(), Journal::default());
        for _ in 0..2 {
            keep(&widget, maps.clone(), journal.clone()).await.unwrap();
        }
        assert_eq!(journal.lines(), ["made", "got wanted", "got wanted"]);
    }
}

mod adopting {
    use super::*;

    #[on::reconcile]
    async fn keep(_widget: &Widget, maps: Children<ConfigMap>, journal: Journal) {
        let wanted = ["free", "locked", "controlled", "Invalid", "../secrets/x", ""].map(map);
        let report =
            maps.adopting_if(|map| !map.labels().contains_key("locked")).sync_each(wanted).await;
        report
            .failed()
            .iter()
            .for_each(|(name, error)| journal.note(format!("{}: {error:#}", name.name())));
        journal.note(format!(
            "applied {:?}",
            report.applied().iter().map(ResourceExt::name_any).collect::<Vec<_>>()
        ));
    }

    #[tokio::test]
    async fn takes_only_what_is_accepted_and_has_no_owner_and_reports_each_child() {
        let harness = harness!();
        let maps = harness.at(MAPS);
        let owner = json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "name": "boss",
            "uid": "1",
            "controller": true,
        });
        let mut before = Vec::new();
        for metadata in [
            json!({"name": "free"}),
            json!({"name": "locked", "labels": {"locked": ""}}),
            json!({"name": "controlled", "ownerReferences": [owner]}),
        ] {
            before.push(
                maps.create(json!({"metadata": metadata, "data": {"key": "theirs"}}))
                    .await
                    .unwrap(),
            );
        }
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until(r#"applied ["free"]"#).await;
        let free = maps.get("free").await.unwrap().unwrap();
        assert_eq!(
            (&free["metadata"]["uid"], &free["data"]["key"]),
            (&before[0]["metadata"]["uid"], &json!("wanted"))
        );
        assert_eq!(
            [
                maps.get("locked").await.unwrap().unwrap(),
                maps.get("controlled").await.unwrap().unwrap()
            ],
            before[1..]
        );
        assert_says!(harness.journal().starting_with("controlled")[0], "Deployment boss");
        assert_says!(
            harness.journal().starting_with("locked")[0],
            "`adopting_if` does not accept it"
        );
        for name in ["Invalid:", "../secrets/x:", ":"] {
            assert_says!(harness.journal().starting_with(name)[0], "metadata.name");
        }
        assert!(!harness.requests().await.iter().any(|request| request.uri.contains("secrets")));
    }
}

mod keeping {
    use super::*;

    #[on::reconcile]
    async fn keep(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        journal.note(format!("listed {}", maps.list().len()));
        if widget.spec.mode == "ensure" {
            maps.keeping().ensure("c", || Ok(map("c"))).await?;
            journal.note(format!(
                "owners {}",
                maps.ensure("c", || bail!("it exists")).await?.owner_references().len()
            ));
        }
        if widget.spec.mode == "release" {
            maps.release(&maps.apply(map("released")).await?).await?;
        }
        maps.keeping().sync((0..widget.spec.size).map(|n| map(&format!("c{n}")))).await?;
        journal.note(format!("synced {}", widget.spec.size));
        Ok(())
    }

    #[tokio::test]
    async fn is_not_undone_by_a_plain_ensure() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"mode": "ensure"}})).await;
        harness.journal().until("owners").await;
        assert_eq!(harness.journal().count("owners 0"), 1);
    }

    #[tokio::test]
    async fn lets_children_outlive_the_parent_and_releases_those_that_are_not_wanted() {
        let harness = harness!();
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        harness.create("w", json!({"spec": {"size": 2}})).await;
        harness.journal().until("synced 2").await;
        maps.patch("c0", json!({"data": null})).await.unwrap();
        let kept = maps.until("c0", |live| live["data"]["key"] == "wanted").await.unwrap();
        assert_eq!(kept["metadata"].get("ownerReferences"), None);
        harness.set_spec("w", json!({"size": 1, "mode": "release"})).await;
        harness.journal().until("synced 1").await;
        for name in ["c1", "released"] {
            let released = maps.get(name).await.unwrap().unwrap();
            assert_eq!(
                (released["metadata"].get("ownerReferences"), is_marked(&released)),
                (None, false)
            );
        }

        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        harness.create("w", json!({})).await;
        harness.journal().until("synced 0").await;
        assert_eq!(harness.journal().starting_with("listed").pop().unwrap(), "listed 1");
        assert!(
            is_marked(&maps.get("c0").await.unwrap().unwrap()),
            "it was let go before this parent applied it"
        );
    }
}

mod recreating {
    use super::*;

    #[on::reconcile(labels = "job")]
    async fn job(widget: &Widget, jobs: Children<Job>) -> Result<()> {
        let pod = json!({
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": widget.spec.mode}],
        });
        jobs.recreating()
            .apply(from_value(
                json!({"metadata": {"name": "c"}, "spec": {"template": {"spec": pod}}}),
            )?)
            .await
            .map(drop)
    }

    #[on::reconcile(labels = "claim")]
    async fn claim(widget: &Widget, claims: Children<PersistentVolumeClaim>) -> Result<()> {
        let spec = json!({
            "accessModes": [widget.spec.mode],
            "resources": {"requests": {"storage": "1Gi"}},
        });
        claims
            .recreating()
            .apply(from_value(json!({"metadata": {"name": "c"}, "spec": spec}))?)
            .await
            .map(drop)
    }

    #[tokio::test]
    async fn replaces_a_job_unless_the_dry_run_is_refused() {
        let harness = harness!();
        let jobs = harness.at("/apis/batch/v1/namespaces/NS/jobs");
        let _running = harness.run(harness.operator()).await;
        harness
            .create("w", json!({"metadata": {"labels": {"job": ""}}, "spec": {"mode": "one"}}))
            .await;
        let first = jobs.until("c", |_| true).await.unwrap();
        harness.set_spec("w", json!({"mode": "two"})).await;
        let second = jobs
            .until("c", |job| job["spec"]["template"]["spec"]["containers"][0]["image"] == "two")
            .await
            .unwrap();
        assert_ne!(second["metadata"]["uid"], first["metadata"]["uid"]);

        let refusal = json!({
            "apiVersion": "v1",
            "kind": "Status",
            "status": "Failure",
            "code": 422,
            "reason": "Invalid",
            "message": "a policy forbids new Jobs",
        });
        let _policy = harness.inject_checked(
            Fault::reply(422, refusal)
                .on(|request| request.method == "POST" && request.uri.contains("dryRun")),
        );
        harness.set_spec("w", json!({"mode": "three"})).await;
        assert_says!(
            harness.until_event("HandlerGaveUp").await["message"],
            "stays as it is",
            "forbids new Jobs"
        );
        assert_eq!(jobs.get("c").await.unwrap(), Some(second));
    }

    #[tokio::test]
    async fn never_replaces_a_volume_claim() {
        let harness = harness!();
        let (_running, claims) = (
            harness.start_operator().await,
            harness.at("/api/v1/namespaces/NS/persistentvolumeclaims"),
        );
        harness
            .create(
                "w",
                json!({"metadata": {"labels": {"claim": ""}}, "spec": {"mode": "ReadWriteOnce"}}),
            )
            .await;
        let before = claims.until("c", |_| true).await.unwrap();
        harness.set_spec("w", json!({"mode": "ReadWriteMany"})).await;
        assert_says!(
            harness.until_event("HandlerGaveUp").await["message"],
            "never replaced",
            "immutable"
        );
        assert_eq!(claims.get("c").await.unwrap(), Some(before));
    }
}

mod optional {
    use super::*;

    resource!(Monitor, "optional.example.com/v1", "podmonitors", namespaced);

    #[on::reconcile]
    async fn monitor(
        _widget: &Widget,
        monitors: Children<Monitor>,
        journal: Journal,
    ) -> Result<()> {
        journal.note(monitors.is_served());
        if monitors.is_served() {
            monitors.apply(Monitor::new("c", json!({"spec": {"port": 1}}))).await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn kind_fails_no_probe_and_wakes_its_readers_when_it_appears() {
        let harness = harness!();
        let _running = harness.run(harness.operator().optional::<Monitor>()).await;
        harness.create("w", json!({})).await;
        harness.journal().until("false").await;
        harness.until_health("/readyz", 200, "optional, and not installed").await;
        harness
            .install(crd("PodMonitor", json!({"group": "optional.example.com"}), json!({})))
            .await;
        harness
            .at("/apis/optional.example.com/v1/namespaces/NS/podmonitors")
            .until("c", |live| live["spec"]["port"] == 1)
            .await
            .unwrap();
        assert_eq!(harness.complaints(), [""; 0]);
    }
}

mod daemon {
    use super::*;

    #[on::daemon]
    async fn publish(widget: &Widget, maps: Children<ConfigMap>, stop: Stop) -> Result<()> {
        maps.ensure_in(&widget.spec.mode, "c", || Ok(ConfigMap::default())).await?;
        stop.wait().await;
        Ok(())
    }

    #[tokio::test]
    async fn makes_a_child_in_another_namespace_which_goes_with_the_parent() {
        let (away, harness) = (harness!(), harness!());
        let _running = harness.run(harness.operator().namespace(away.namespace())).await;
        let widget = harness.create("w", json!({"spec": {"mode": away.namespace()}})).await;
        away.at(MAPS).until("c", is_marked).await.unwrap();
        assert_eq!(
            finalizers(&harness.widgets().get("w").await.unwrap().unwrap_or(widget)),
            [FINALIZER]
        );
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(away.at(MAPS).get("c").await.unwrap(), None);
    }
}

mod without_the_finalizers_rule {
    use super::*;

    #[on::reconcile]
    async fn keep(widget: &Widget, maps: Children<ConfigMap>) -> Result<()> {
        maps.apply(map(&widget.name_any())).await.map(drop)
    }

    #[tokio::test]
    async fn makes_no_child_and_names_the_rule() {
        let plane = ControlPlane::builder()
            .flag("--enable-admission-plugins=OwnerReferencesPermissionEnforcement");
        let plane = Arc::new(plane.start().await.unwrap());
        let harness = harness!(plane.clone());
        let rule = json!({
            "apiGroups": ["*"],
            "resources": ["widgets", "configmaps", "events"],
            "verbs": ["*"],
        });
        harness.user().allow(None, json!([rule])).await.unwrap();
        // Until admission has found the CRD, it refuses such a reference from anybody.
        let owner = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Widget",
            "name": "w",
            "uid": "1",
            "blockOwnerDeletion": true,
        });
        let (maps, probe) = (
            Objects::new(harness.user().client().unwrap(), MAPS.replace("NS", harness.namespace())),
            json!({"metadata": {"name": "probe", "ownerReferences": [owner]}}),
        );
        let is_known = async || {
            maps.create(probe.clone())
                .await
                .is_err_and(|error| error.to_string().contains("can't set finalizers"))
                .then_some(())
        };
        until("admission to find the CRD", is_known).await.unwrap();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        assert_says!(
            harness.until_event("HandlerFailed").await["message"],
            "blockOwnerDeletion",
            "widgets.test.example.com/finalizers"
        );
        assert_eq!(harness.at(MAPS).get("w").await.unwrap(), None);
    }
}
