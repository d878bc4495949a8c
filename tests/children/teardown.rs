//! `ensure_async`, `delete_all`, and the metric of children.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use operator_tests::*;
use serde_json::from_value;

use super::told::{self, job, named, want};

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const SECRETS: &str = "/api/v1/namespaces/NS/secrets";

mod ordered {
    use super::*;

    #[on::create]
    async fn build(
        _widget: &Widget,
        maps: Children<ConfigMap>,
        secrets: Children<Secret>,
        journal: Journal,
    ) -> Result<()> {
        let metadata = json!({"name": "slow", "finalizers": ["example.com/hold"]});
        maps.apply(from_value(json!({"metadata": metadata}))?).await?;
        let fetch = async || {
            tokio::task::yield_now().await;
            journal.note("fetched");
            Ok(Secret::default())
        };
        secrets.ensure_async("plain", fetch).await?;
        secrets.ensure_async("plain", fetch).await?;
        secrets.keeping().ensure("kept", || Ok(Secret::default())).await?;
        journal.note("built");
        Ok(())
    }

    #[on::delete]
    async fn tear_down(
        _widget: &Widget,
        maps: Children<ConfigMap>,
        secrets: Children<Secret>,
        journal: Journal,
    ) -> Result<()> {
        maps.delete_all().await.inspect_err(|error| journal.note(error))?;
        secrets.delete_all().await
    }

    async fn built() -> (Harness, RunningOperator) {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("built").await;
        assert_eq!(harness.journal().count("fetched"), 1);
        (harness, running)
    }

    #[tokio::test]
    async fn teardown_waits_for_each_kind_and_spares_what_is_kept() {
        let (harness, _running) = built().await;
        let secrets = harness.at(SECRETS);
        harness.widgets().delete("w").await.unwrap();
        harness.journal().until("ConfigMap").await;
        assert_says!(
            harness.journal().starting_with("ConfigMap")[0],
            "slow is still being deleted"
        );
        assert_eq!(secrets.list().await.unwrap().len(), 2);
        harness.at(MAPS).patch("slow", json!({"metadata": {"finalizers": null}})).await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        let left = secrets.list().await.unwrap();
        assert_eq!((left.len(), &left[0]["metadata"]["name"]), (1, &json!("kept")));
    }

    #[tokio::test]
    async fn teardown_deletes_nothing_of_a_parent_that_orphans_its_children() {
        let (harness, _running) = built().await;
        harness.kubectl(&[
            "delete",
            "widgets.test.example.com/w",
            "--cascade=orphan",
            "--wait=false",
        ]);
        harness.widgets().until("w", |widget| finalizers(widget) == ["orphan"]).await.unwrap();
        assert!(!harness.requests().await.iter().any(|request| request.verb == "delete"));
    }

    #[tokio::test]
    async fn teardown_works_without_a_cluster() {
        let widget = Widget::new("w", Default::default());
        let maps = Children::default();
        let secrets = Children::default();
        build(&widget, maps.clone(), secrets.clone(), Journal::default()).await.unwrap();
        tear_down(&widget, maps.clone(), secrets.clone(), Journal::default()).await.unwrap();
        assert_eq!((maps.list().len(), secrets.list().len()), (0, 1));
    }
}

#[tokio::test]
async fn the_metric_counts_what_was_done_to_children() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    let map = |value: &str| named("ConfigMap", json!({"data": {"key": value}}));
    want(&harness, "recreating", &[job("one"), map("one")]).await;
    want(&harness, "recreating", &[job("two"), map("two")]).await;
    want(&harness, "recreating", &[job("two")]).await;
    let metrics = harness.until_health("/metrics", 200, "operator_children_total").await;
    for (resource, action, count) in [
        ("configmaps", "created", 1),
        ("configmaps", "applied", 1),
        ("configmaps", "pruned", 1),
        ("configmaps", "contested", 0),
        ("jobs.batch", "created", 2),
        ("jobs.batch", "replaced", 1),
    ] {
        let labels = format!("resource=\"{resource}\",action=\"{action}\"");
        assert_says!(metrics, format!("operator_children_total{{{labels}}} {count}\n"));
    }
}
