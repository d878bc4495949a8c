//! A kind that has several watches: the last wake for a change comes after all of them show it.
//!
//! Each test holds back the watch that the reconciler reads, lets another watch wake the
//! reconciler, and then lets the first watch go on.

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use operator_testkit::Proxied;
use operator_tests::*;

fn is_watch_of(request: &Proxied, plural: &str) -> bool {
    request.is_watch() && request.uri.contains(&format!("/{plural}?"))
}

fn has_selector(request: &Proxied) -> bool {
    request.uri.contains("labelSelector")
}

fn pod(name: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"app": "db", "role": "replica"}},
        "spec": {"containers": [{"name": "db", "image": "db"}]},
    })
}

fn role_of(object: &impl ResourceExt) -> String {
    object.labels().get("role").cloned().unwrap_or_default()
}

fn with_role(role: &str) -> Value {
    json!({"metadata": {"labels": {"role": role}}})
}

mod watched_kind {
    use super::*;

    #[on::index]
    async fn by_role(pod: &Pod) -> Option<(String, String)> {
        Some((role_of(pod), pod.name_any()))
    }

    #[on::reconcile(watches(Pod))]
    async fn route(_widget: &Widget, pods: Cache<Pod>, roles: Index<by_role>, journal: Journal) {
        let cached = pods.list().iter().filter(|pod| role_of(*pod) == "primary").count();
        let indexed = roles.get(&"primary".to_owned()).len();
        journal.note(format!("cached {cached} indexed {indexed}"));
    }

    #[tokio::test]
    async fn a_reconciler_runs_again_when_a_lagging_index_shows_a_change_or_a_deletion() {
        let harness = harness!();
        let journal = harness.journal();
        let pods = harness.at("/api/v1/namespaces/NS/pods");
        pods.create(pod("p")).await.unwrap();
        harness.create("w", json!({})).await;
        let narrowed = harness.operator().cache::<Pod>(|cache| cache.labels("app=db"));
        let _running = harness.run(narrowed).await;
        journal.until("cached 0 indexed 0").await;
        let is_index_watch =
            |request: &Proxied| is_watch_of(request, "pods") && !has_selector(request);

        let lag = harness.inject_checked(Fault::stall().on(is_index_watch));
        pods.patch("p", with_role("primary")).await.unwrap();
        journal.until("cached 1 indexed 0").await;
        lag.until_fired().await;
        drop(lag);
        journal.until("cached 1 indexed 1").await;

        let lag = harness.inject_checked(Fault::stall().on(is_index_watch));
        pods.delete("p").await.unwrap();
        journal.until("cached 0 indexed 1").await;
        lag.until_fired().await;
        let runs_before = journal.count("cached 0 indexed 0");
        drop(lag);
        journal.until_count("cached 0 indexed 0", runs_before + 1).await;
    }
}

mod map_that_reads_an_index {
    use super::*;

    #[on::index]
    async fn roles(pod: &Pod) -> Option<(String, String)> {
        Some((pod.name_any(), role_of(pod)))
    }

    fn named_by_role(pod: &Pod, index: Index<roles>, journal: State<Journal>) -> Vec<ObjectName> {
        let found = index.get(&pod.name_any());
        journal.note(format!("mapped {}", role_of(pod)));
        found.into_iter().map(ObjectName::new).collect()
    }

    #[on::reconcile(watches(Pod, map = named_by_role))]
    async fn route(widget: &Widget, journal: Journal) {
        journal.note(format!("ran {}", widget.name_any()));
    }

    #[tokio::test]
    async fn a_map_is_asked_again_when_its_index_shows_the_change() {
        let harness = harness!();
        let journal = harness.journal();
        let pods = harness.at("/api/v1/namespaces/NS/pods");
        pods.create(pod("p")).await.unwrap();
        harness.create("primary", json!({})).await;
        let narrowed = harness.operator().cache::<Pod>(|cache| cache.labels("app=db"));
        let _running = harness.run(narrowed).await;
        journal.until("ran primary").await;

        let lag = harness.inject_checked(
            Fault::stall().on(|request| is_watch_of(request, "pods") && !has_selector(request)),
        );
        pods.patch("p", with_role("primary")).await.unwrap();
        journal.until("mapped primary").await;
        lag.until_fired().await;
        drop(lag);
        journal.until_count("ran primary", 2).await;
    }
}

mod child {
    use kube::api::PartialObjectMeta;

    use super::*;

    #[on::reconcile]
    async fn serve(
        _widget: &Widget,
        children: Children<ConfigMap>,
        all: Cache<PartialObjectMeta<ConfigMap>>,
        journal: Journal,
    ) -> Result<()> {
        let desired = serde_json::from_value(json!({"metadata": {"name": "c"}}))?;
        let child: ConfigMap = children.apply(desired).await?;
        let cached = all.get("c").map(|map| role_of(&map)).unwrap_or_default();
        journal.note(format!("child {:?} cached {cached:?}", role_of(&child)));
        Ok(())
    }

    #[tokio::test]
    async fn a_parent_runs_again_when_a_lagging_cache_shows_its_childs_change() {
        let harness = harness!();
        let journal = harness.journal();
        harness.create("w", json!({})).await;
        let _running = harness.start_operator().await;
        journal.until("child").await;

        let lag = harness.inject_checked(
            Fault::stall()
                .on(|request| is_watch_of(request, "configmaps") && !has_selector(request)),
        );
        let maps = harness.at("/api/v1/namespaces/NS/configmaps");
        maps.patch("c", with_role("new")).await.unwrap();
        journal.until(r#"child "new" cached """#).await;
        lag.until_fired().await;
        drop(lag);
        journal.until(r#"child "new" cached "new""#).await;
    }
}

mod reference {
    use super::*;

    #[on::reconcile]
    async fn read(
        _widget: &Widget,
        secrets: Refs<Secret>,
        all: Cache<Secret>,
        journal: Journal,
    ) -> Result<()> {
        let referenced = role_of(&secrets.require("s").await?);
        let cached = all.get("s").map(|secret| role_of(&secret)).unwrap_or_default();
        journal.note(format!("referenced {referenced} cached {cached}"));
        Ok(())
    }

    #[tokio::test]
    async fn a_reader_runs_again_when_a_lagging_cache_shows_the_referenced_change() {
        let harness = harness!();
        let journal = harness.journal();
        let secrets = harness.at("/api/v1/namespaces/NS/secrets");
        secrets
            .create(json!({"metadata": {"name": "s", "labels": {"role": "old"}}}))
            .await
            .unwrap();
        harness.create("w", json!({})).await;
        let narrowed = harness.operator().cache::<Secret>(|cache| cache.labels("role"));
        let _running = harness.run(narrowed).await;
        journal.until("referenced old cached old").await;

        let lag = harness.inject_checked(
            Fault::stall().on(|request| is_watch_of(request, "secrets") && has_selector(request)),
        );
        secrets.patch("s", with_role("new")).await.unwrap();
        journal.until("referenced new cached old").await;
        lag.until_fired().await;
        drop(lag);
        journal.until("referenced new cached new").await;
    }
}
