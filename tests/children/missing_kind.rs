//! A kind whose CRD is missing looks empty. `sync` does not prune on that, unless the kind is
//! optional.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";

/// Each test has a kind of its own, since a CRD is installed for the whole cluster.
macro_rules! late_kind {
    ($kind:literal) => {
        #[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
        #[kube(group = "test.example.com", version = "v1", kind = $kind, root = "Late")]
        #[kube(namespaced, schema = "disabled")]
        struct LateSpec {}
    };
}

/// Keeps a ConfigMap that is named after the Widget's size, whatever the handler has read.
async fn sync(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
    let name = format!("size-{}", widget.spec.size);
    let map: ConfigMap = serde_json::from_value(json!({"metadata": {"name": name}}))?;
    let synced = maps.sync([map]).await;
    journal.note(name);
    synced.map(drop)
}

async fn make_a_child_unwanted(harness: &Harness) {
    harness.create("w", json!({"spec": {"size": 1}})).await;
    harness.journal().until("size-1").await;
    harness.set_spec("w", json!({"size": 2})).await;
    harness.journal().until("size-2").await;
}

async fn assert_pruning_waits_for(harness: &Harness, kind: &str) {
    let maps = harness.at(MAPS);
    let _running = harness.spawn(harness.operator()).unwrap();
    make_a_child_unwanted(harness).await;
    assert!(maps.get("size-1").await.unwrap().is_some());
    assert!(maps.get("size-2").await.unwrap().is_some());
    let is_waiting = |widget: &Value| condition(widget, "Ready")["reason"] == "Waiting";
    let widget = harness.widgets().until("w", is_waiting).await.unwrap();
    let resource = format!("{}s.test.example.com", kind.to_lowercase());
    assert_says!(condition(&widget, "Ready")["message"], resource, "optional");

    harness.install(crd(kind, json!({}), json!({}))).await;
    maps.until_gone("size-1").await.unwrap();
}

mod cache {
    use super::*;

    late_kind!("Acorn");

    #[on::reconcile(condition = "Ready")]
    async fn mirror(
        widget: &Widget,
        late: Cache<Late>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        ensure!(late.list().is_empty());
        sync(widget, maps, journal).await
    }

    #[tokio::test]
    async fn prunes_nothing_until_the_crd_is_installed() {
        assert_pruning_waits_for(&harness!(), "Acorn").await;
    }
}

mod index {
    use super::*;

    late_kind!("Bulb");

    #[on::index]
    async fn by_name(late: &Late) -> (String, u32) {
        (late.name_any(), 1)
    }

    #[on::reconcile(condition = "Ready")]
    async fn mirror(
        widget: &Widget,
        late: Index<by_name>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        ensure!(late.is_empty());
        sync(widget, maps, journal).await
    }

    #[tokio::test]
    async fn prunes_nothing_until_the_crd_is_installed() {
        assert_pruning_waits_for(&harness!(), "Bulb").await;
    }
}

mod refs {
    use super::*;

    late_kind!("Corm");

    #[on::reconcile(condition = "Ready")]
    async fn mirror(
        widget: &Widget,
        late: Refs<Late>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        ensure!(late.get("a").await?.is_none());
        sync(widget, maps, journal).await
    }

    #[tokio::test]
    async fn prunes_nothing_until_the_crd_is_installed() {
        assert_pruning_waits_for(&harness!(), "Corm").await;
    }
}

mod list {
    use super::*;

    late_kind!("Pip");

    #[on::reconcile(condition = "Ready")]
    async fn mirror(
        widget: &Widget,
        late: Children<Late>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        ensure!(late.list().is_empty());
        sync(widget, maps, journal).await
    }

    #[tokio::test]
    async fn prunes_nothing_until_the_crd_is_installed() {
        assert_pruning_waits_for(&harness!(), "Pip").await;
    }
}

mod optional {
    use super::*;

    late_kind!("Tuber");

    #[on::reconcile(condition = "Ready")]
    async fn mirror(
        widget: &Widget,
        late: Cache<Late>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        ensure!(late.list().is_empty());
        sync(widget, maps, journal).await
    }

    #[tokio::test]
    async fn counts_as_empty_and_the_handler_is_ready() {
        let harness = harness!();
        let _running = harness.run(harness.operator().optional::<Late>()).await;
        make_a_child_unwanted(&harness).await;
        harness.at(MAPS).until_gone("size-1").await.unwrap();
        let is_ready = |widget: &Value| condition(widget, "Ready")["status"] == "True";
        harness.widgets().until("w", is_ready).await.unwrap();
    }
}
