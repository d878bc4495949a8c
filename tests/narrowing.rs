//! `fields`, narrowed caches and caches of metadata.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::PartialObjectMeta;
use operator_tests::*;

const SECRETS: &str = "/api/v1/namespaces/NS/secrets";
const MAPS: &str = "/api/v1/namespaces/NS/configmaps";

async fn watches(scene: &Scene<'_>, resource: &str) -> Vec<String> {
    let all = scene
        .requests()
        .await
        .into_iter()
        .filter(|it| it.verb == "watch" && it.resource == resource);
    all.map(|it| it.uri).collect()
}

async fn create_secrets(scene: &Scene<'_>) {
    for (name, kind) in [("other", "Opaque"), ("wanted", "example.com/a")] {
        scene.at(SECRETS).create(json!({"metadata": {"name": name}, "type": kind})).await.unwrap();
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
        let scene = scene!();
        let _running = scene.start().await;
        create_secrets(&scene).await;
        scene.journal.until("wanted").await;
        assert_eq!(scene.journal.lines(), ["wanted"]);
        assert_says!(watches(&scene, "secrets").await[0], "fieldSelector=type%3Dexample.com%2Fa");
        let misspelt = scene.operator().configure("greet", |it| it.fields("tipe=a"));
        assert_says!(scene.refusal(misspelt).await, "secrets cannot be selected by \"tipe=a\"");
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
        let scene = scene!();
        create_secrets(&scene).await;
        let start = |fields| scene.run(scene.operator().configure("part", |it| it.fields(fields)));
        let _first = start("type=example.com/a").await;
        let held = scene
            .at(SECRETS)
            .until("wanted", |secret| !finalizers(secret).is_empty())
            .await
            .unwrap();
        assert!(finalizers(&scene.at(SECRETS).get("other").await.unwrap().unwrap()).is_empty());
        let _second = start("type=Opaque").await;
        scene.at(SECRETS).until("other", |secret| !finalizers(secret).is_empty()).await.unwrap();
        scene.at(SECRETS).delete("other").await.unwrap();
        scene.at(SECRETS).until_gone("other").await.unwrap();
        assert_eq!(scene.at(SECRETS).get("wanted").await.unwrap().unwrap(), held);
        assert!(watches(&scene, "secrets").await.iter().all(|uri| !uri.contains("fieldSelector")));
        let misspelt = scene.operator().configure("part", |it| it.fields("tipe=a"));
        assert_says!(scene.refusal(misspelt).await, "tipe");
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
        let scene = scene!();
        scene.create("w", json!({})).await;
        let operator = scene
            .operator()
            .cache::<ConfigMap>(|it| it.labels("app=db").fields("metadata.name!=skipped"));
        let _running = scene.run(operator).await;
        scene.journal.until("sees []").await;
        for (name, app) in [("other", "web"), ("skipped", "db"), ("wanted", "db")] {
            scene
                .at(MAPS)
                .create(json!({"metadata": {"name": name, "labels": {"app": app}}}))
                .await
                .unwrap();
        }
        scene.journal.until_count("greets", 3).await;
        scene.journal.until("sees [\"wanted\"]").await;
        scene.at(MAPS).patch("wanted", json!({"metadata": {"labels": null}})).await.unwrap();
        scene.journal.until_count("sees []", 2).await;
        assert_eq!(scene.journal.count("sees"), 3);
        scene.until_health("/readyz", 200, "configmaps (cache) in").await;
    }

    #[tokio::test]
    async fn a_narrowing_that_cannot_work_is_refused_at_start() {
        let scene = scene!();
        let refusal =
            |narrow: fn(_) -> _| scene.refusal(scene.operator().cache::<ConfigMap>(narrow));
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
            scene.refusal(scene.operator().cache::<Secret>(|it| it.labels("a"))).await,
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
        let scene = scene!();
        scene.create("w", json!({})).await;
        scene
            .at(MAPS)
            .create(json!({"metadata": {"name": "m"}, "data": {"a": "body-marker"}}))
            .await
            .unwrap();
        let (proxy, journal) =
            (FaultProxy::start(scene.plane).await.unwrap(), scene.journal.clone());
        let _overheard = proxy.inject(Fault::rewrite(move |reply| {
            if String::from_utf8_lossy(reply).contains("body-marker") {
                journal.set("overheard");
            }
            reply.into()
        }));
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        scene.journal.until("1 [\"m\"]").await;
        scene.at(MAPS).patch("m", json!({"data": {"b": "body-marker"}})).await.unwrap();
        scene.journal.until_count("1 [\"m\"]", 2).await;
        assert_eq!(
            (scene.journal.is_set("overheard"), watches(&scene, "configmaps").await.len()),
            (false, 1)
        );
    }
}
