//! `fields`, narrowed caches and caches of metadata.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::PartialObjectMeta;
use operator_tests::*;

const SECRETS: &str = "/api/v1/namespaces/NS/secrets";
const MAPS: &str = "/api/v1/namespaces/NS/configmaps";

async fn watches(harness: &Harness, resource: &str) -> Vec<String> {
    let all = harness
        .requests()
        .await
        .into_iter()
        .filter(|it| it.verb == "watch" && it.resource == resource);
    all.map(|it| it.uri).collect()
}

async fn create_secrets(harness: &Harness) {
    for (name, kind) in [("other", "Opaque"), ("wanted", "example.com/a")] {
        harness
            .at(SECRETS)
            .create(json!({"metadata": {"name": name}, "type": kind}))
            .await
            .unwrap();
    }
}

mod by_fields {
    use super::*;

    #[on::create(fields = "type=example.com/a")]
    async fn greet(secret: &Secret, journal: Journal) {
        journal.note(secret.name_any());
    }

    #[tokio::test]
    async fn the_server_filters_and_a_field_that_it_lacks_is_named() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        create_secrets(&harness).await;
        harness.journal().until("wanted").await;
        assert_eq!(harness.journal().lines(), ["wanted"]);
        assert_says!(watches(&harness, "secrets").await[0], "fieldSelector=type%3Dexample.com%2Fa");
        let misspelt = harness.operator().configure("greet", |it| it.fields("tipe=a"));
        assert_says!(harness.refusal(misspelt).await, "secrets cannot be selected by \"tipe=a\"");
    }
}

mod by_fields_with_a_finalizer {
    use super::*;

    #[on::delete(fields = "metadata.name=none")]
    async fn part(secret: &Secret, journal: Journal) {
        journal.note(secret.name_any());
    }

    #[tokio::test]
    async fn the_operator_filters_and_installations_leave_each_others_finalizers_alone() {
        let harness = harness!();
        create_secrets(&harness).await;
        let start =
            |fields| harness.run(harness.operator().configure("part", |it| it.fields(fields)));
        let _first = start("type=example.com/a").await;
        let held = harness
            .at(SECRETS)
            .until("wanted", |secret| !finalizers(secret).is_empty())
            .await
            .unwrap();
        assert!(finalizers(&harness.at(SECRETS).get("other").await.unwrap().unwrap()).is_empty());
        let _second = start("type=Opaque").await;
        harness.at(SECRETS).until("other", |secret| !finalizers(secret).is_empty()).await.unwrap();
        harness.at(SECRETS).delete("other").await.unwrap();
        harness.at(SECRETS).until_gone("other").await.unwrap();
        assert_eq!(harness.at(SECRETS).get("wanted").await.unwrap().unwrap(), held);
        assert!(
            watches(&harness, "secrets").await.iter().all(|uri| !uri.contains("fieldSelector"))
        );
        let misspelt = harness.operator().configure("part", |it| it.fields("tipe=a"));
        assert_says!(harness.refusal(misspelt).await, "tipe");
    }
}

mod narrowed {
    use super::*;

    #[on::reconcile(watches(ConfigMap))]
    async fn count(_widget: &Widget, maps: Cache<ConfigMap>, journal: Journal) {
        journal.note(format!(
            "sees {:?}",
            maps.list().iter().map(ResourceExt::name_any).collect::<Vec<_>>()
        ));
    }

    #[on::create]
    async fn greet(map: &ConfigMap, journal: Journal) {
        journal.note(format!("greets {}", map.name_any()));
    }

    #[tokio::test]
    async fn the_cache_has_only_what_matches_and_handlers_of_that_kind_still_get_all() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        let operator = harness
            .operator()
            .cache::<ConfigMap>(|it| it.labels("app=db").fields("metadata.name!=skipped"));
        let _running = harness.run(operator).await;
        harness.journal().until("sees []").await;
        for (name, app) in [("other", "web"), ("skipped", "db"), ("wanted", "db")] {
            harness
                .at(MAPS)
                .create(json!({"metadata": {"name": name, "labels": {"app": app}}}))
                .await
                .unwrap();
        }
        harness.journal().until_count("greets", 3).await;
        harness.journal().until("sees [\"wanted\"]").await;
        harness.at(MAPS).patch("wanted", json!({"metadata": {"labels": null}})).await.unwrap();
        harness.journal().until_count("sees []", 2).await;
        assert_eq!(harness.journal().count("sees"), 3);
        harness.until_health("/readyz", 200, "configmaps (cache) in").await;
    }

    #[tokio::test]
    async fn a_narrowing_that_cannot_work_is_refused_at_start() {
        let harness = harness!();
        let refusal =
            |narrow: fn(_) -> _| harness.refusal(harness.operator().cache::<ConfigMap>(narrow));
        assert_says!(
            refusal(|it| it.labels("a b")).await,
            "`.cache()` of configmaps",
            "has no operator"
        );
        assert_says!(
            refusal(|it| it.fields("data.a=b")).await,
            "cannot be selected by \"data.a=b\""
        );
        assert_says!(
            harness.refusal(harness.operator().cache::<Secret>(|it| it.labels("a"))).await,
            "no handler has a `Cache`"
        );
    }
}

mod metadata {
    use super::*;

    #[on::index]
    async fn names(map: &PartialObjectMeta<ConfigMap>) -> ((), String) {
        ((), map.name_any())
    }

    #[on::reconcile(watches(PartialObjectMeta<ConfigMap>))]
    async fn count(
        _widget: &Widget,
        maps: Cache<PartialObjectMeta<ConfigMap>>,
        index: Index<names>,
        journal: Journal,
    ) {
        journal.note(format!("{} {:?}", maps.list().len(), index.get(&())));
    }

    #[tokio::test]
    async fn the_server_sends_no_body_and_a_change_of_the_body_still_wakes() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        harness
            .at(MAPS)
            .create(json!({"metadata": {"name": "m"}, "data": {"a": "body-marker"}}))
            .await
            .unwrap();
        let journal = harness.journal();
        let _overheard = harness.inject_checked(Fault::rewrite(move |reply| {
            if String::from_utf8_lossy(reply).contains("body-marker") {
                journal.set("overheard");
            }
            reply.into()
        }));
        let _running = harness.run(harness.operator()).await;
        harness.journal().until("1 [\"m\"]").await;
        harness.at(MAPS).patch("m", json!({"data": {"b": "body-marker"}})).await.unwrap();
        harness.journal().until_count("1 [\"m\"]", 2).await;
        assert_eq!(
            (harness.journal().is_set("overheard"), watches(&harness, "configmaps").await.len()),
            (false, 1)
        );
    }
}
