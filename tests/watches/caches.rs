//! `Cache`, `on::index` and `watches(..)`.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

#[on::index(labels = "!unlisted")]
async fn by_owner(map: &ConfigMap) -> Option<(String, String)> {
    assert_ne!(map.name_any(), "poison");
    Some((map.labels().get("owner")?.clone(), map.name_any()))
}

#[on::reconcile(watches(ConfigMap, map = owner_of))]
async fn count(widget: &Widget, maps: Cache<ConfigMap>, owned: Index<by_owner>, journal: Journal) {
    let first = maps.get_in(&widget.namespace().unwrap(), "m0").is_some();
    journal.note(format!(
        "{} sees {} owns {} {first}",
        widget.name_any(),
        maps.list().len(),
        owned.get(&widget.name_any()).len()
    ));
}

fn owner_of(map: &ConfigMap) -> Option<ObjectName> {
    map.labels().get("owner").map(ObjectName::new)
}

#[on::create(labels = "other")]
async fn other(_map: &ConfigMap) {}

#[tokio::test]
async fn they_are_complete_before_a_handler_runs_and_share_one_watch() {
    let harness = harness!();
    let maps = harness.at("/api/v1/namespaces/NS/configmaps");
    for name in (0..49).map(|n| format!("m{n}")).chain(["poison".into()]) {
        maps.create(json!({"metadata": {"name": name, "labels": {"owner": "w"}}})).await.unwrap();
    }
    harness.create("w", json!({})).await;
    let _slow = harness.inject_checked(
        Fault::delay(Duration::from_millis(700))
            .on(|request| request.uri.contains("configmaps?limit")),
    );
    let _running = harness.run(harness.operator()).await;
    harness.journal().until("w").await;
    assert_eq!(harness.journal().lines(), ["w sees 50 owns 49 true"]);
    assert_eq!(
        harness
            .requests()
            .await
            .iter()
            .filter(|request| request.verb == "watch" && request.resource == "configmaps")
            .count(),
        1
    );
    assert_says!(harness.complaints()[0], "poison", "left out of the index");
}

#[tokio::test]
async fn a_related_change_wakes_the_objects_that_it_concerned_and_concerns() {
    let harness = harness!();
    let maps = harness.at("/api/v1/namespaces/NS/configmaps");
    let _running = harness.run(harness.operator().concurrency(1)).await;
    for name in ["a", "b", "c"] {
        harness.create(name, json!({})).await;
        harness.journal().until(name).await;
    }
    maps.create(json!({"metadata": {"name": "m0", "labels": {"owner": "a", "other": ""}}}))
        .await
        .unwrap();
    maps.until("m0", |map| !record(map).is_null()).await.unwrap();
    harness.journal().until("a sees 1 owns 1").await;
    maps.patch("m0", json!({"metadata": {"labels": {"owner": "b"}}})).await.unwrap();
    harness.journal().until("b sees 1 owns 1").await;
    maps.delete("m0").await.unwrap();
    harness.journal().until_count("b", 3).await;
    assert_eq!(
        harness.journal().lines()[3..],
        [
            "a sees 1 owns 1 true",
            "a sees 1 owns 0 true",
            "b sees 1 owns 1 true",
            "b sees 0 owns 0 false"
        ]
    );
}
