//! Field failure: core resources give 404.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Namespace, Node, Pod, Secret},
};
use operator_tests::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "test.example.com", version = "v1", kind = "Planet", schema = "disabled")]
pub struct PlanetSpec {}

macro_rules! handlers {
    ($($typed:ident $untyped:ident $kind:ident $group:literal $plural:literal;)*) => {$(
        #[on::create(labels = "core-test")]
        #[on::update(labels = "core-test")]
        async fn $typed(object: &$kind, attempt: Attempt, journal: Journal) {
            let kind = stringify!($kind);
            journal.note(format!("typed {:?} {kind} {}", attempt.cause(), object.name_any()));
        }

        #[on::create($group, "v1", $plural, labels = "core-test")]
        async fn $untyped(object: &DynamicObject, attempt: Attempt, journal: Journal) {
            let kind = &object.types.as_ref().unwrap().kind;
            journal.note(format!("untyped {:?} {kind} {}", attempt.cause(), object.name_any()));
        }
    )*};
}

handlers! {
    namespace any_namespace Namespace "core" "namespaces";
    node any_node Node "" "nodes";
    pod any_pod Pod "core" "pods";
    secret any_secret Secret "" "secrets";
    deployment any_deployment Deployment "apps" "deployments";
    planet any_planet Planet "test.example.com" "planets";
}

async fn every_kind_is_handled(harness: &Harness, operator: Operator) {
    harness.install(crd("Planet", json!({"scope": "Cluster"}), json!({}))).await;
    let operator = ["namespace", "node", "pod", "secret", "deployment", "planet"]
        .into_iter()
        .flat_map(|name| [name.into(), format!("any_{name}")])
        .fold(operator, |operator, name: String| {
            operator.configure(name, |handler| {
                handler.labels(format!("core-test={}", harness.namespace()))
            })
        });
    let pod = json!({"containers": [{"name": "main", "image": "none"}]});
    let deployment = json!({
        "selector": {"matchLabels": {"a": "b"}},
        "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod},
    });
    let kinds = [
        ("v1", "Namespace", "/api/v1/namespaces", json!({})),
        ("v1", "Node", "/api/v1/nodes", json!({})),
        ("v1", "Pod", "/api/v1/namespaces/NS/pods", pod),
        ("v1", "Secret", "/api/v1/namespaces/NS/secrets", json!({})),
        ("apps/v1", "Deployment", "/apis/apps/v1/namespaces/NS/deployments", deployment),
        ("test.example.com/v1", "Planet", "/apis/test.example.com/v1/planets", json!({})),
    ];
    let create = async |name: &str| {
        for (version, kind, path, spec) in &kinds {
            let metadata = json!({"name": name, "labels": {"core-test": harness.namespace()}});
            harness
                .at(path)
                .create(json!({
                    "apiVersion": version,
                    "kind": kind,
                    "metadata": metadata,
                    "spec": spec,
                }))
                .await
                .unwrap();
        }
    };
    let [listed, watched] =
        ["listed", "watched"].map(|how| format!("{}-{how}", harness.namespace()));
    create(&listed).await;
    let running = harness.run(operator).await;
    create(&watched).await;
    let mut expected = Vec::new();
    for (_, kind, path, _) in &kinds {
        for name in [&listed, &watched] {
            let key = format!("any_{}/create", kind.to_lowercase());
            let object = harness
                .at(path)
                .until(name, |object| record(object)["handlers"][&key]["done"] == true)
                .await
                .unwrap();
            assert_eq!(finalizers(&object), [""; 0]);
            expected.extend(["typed", "untyped"].map(|how| format!("{how} Create {kind} {name}")));
        }
        harness
            .at(path)
            .patch(&watched, json!({"metadata": {"labels": {"edited": ""}}}))
            .await
            .unwrap();
        expected.push(format!("typed Update {kind} {watched}"));
    }
    harness.journal().until_count("typed Update", kinds.len()).await;
    running.stop().await.unwrap();
    let mut calls = harness.journal().lines();
    calls.sort();
    expected.sort();
    assert_eq!((calls, harness.complaints()), (expected, vec![]));
}

#[tokio::test]
async fn are_handled_across_all_namespaces() {
    let harness = harness!();
    every_kind_is_handled(&harness, harness.cluster_operator()).await;
}

#[tokio::test]
async fn are_handled_in_given_namespaces_where_cluster_scoped_ones_are_still_watched_once() {
    let harness = harness!();
    let elsewhere = json!({
        "metadata": {"name": harness.namespace(), "labels": {"core-test": harness.namespace()}},
    });
    harness.at("/api/v1/namespaces/kube-public/secrets").create(elsewhere).await.unwrap();
    every_kind_is_handled(&harness, harness.operator().namespace("default")).await;
}
