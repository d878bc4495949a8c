//! What happens when the server refuses a child: it is replaced, retried, or left as it is.

use operator_tests::*;

use super::told::{self, *};

fn uid(object: &Value) -> &Value {
    &object["metadata"]["uid"]
}

#[tokio::test]
async fn an_object_whose_adoption_is_refused_is_unchanged() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    let theirs = named("ConfigMap", json!({"immutable": true, "data": {"key": "theirs"}}));
    let theirs = objects(&harness, "ConfigMap").create(theirs).await.unwrap();
    let ours = named("ConfigMap", json!({"data": {"key": "ours"}}));
    assert_says!(outcome(&harness, "adopting", &[ours]).await, "immutable");
    assert_eq!(child(&harness, "ConfigMap").await, theirs);
}

#[tokio::test]
async fn a_built_in_kind_is_replaced_whatever_the_words_of_the_refusal() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    let ports = json!([{"port": 80}]);
    let service = |spec| named("Service", json!({"spec": with(spec, json!({"ports": ports}))}));
    let one = named("Pod", json!({"spec": pod_spec("app")}));
    want(&harness, "recreating", &[one, service(json!({"clusterIP": "None"}))]).await;

    let containers = json!([{"name": "main", "image": "app"}, {"name": "second", "image": "app"}]);
    let two = named("Pod", json!({"spec": {"containers": containers}}));
    want(&harness, "recreating", &[two, service(json!({"type": "LoadBalancer"}))]).await;
    assert_eq!(child(&harness, "Pod").await["spec"]["containers"][1]["name"], "second");
    assert_eq!(child(&harness, "Service").await["spec"]["type"], "LoadBalancer");
}

#[tokio::test]
async fn a_denial_by_admission_replaces_nothing() {
    let harness = told::harness().await;
    let _webhook = Webhook::start(&harness).await;
    let _running = harness.start_operator().await;
    want(&harness, "recreating", &[named("ConfigMap", json!({}))]).await;
    let before = child(&harness, "ConfigMap").await;
    let denied = json!({"metadata": {"labels": {"deny": "422"}}, "data": {"key": "is immutable"}});
    assert_says!(outcome(&harness, "recreating", &[named("ConfigMap", denied)]).await, "denied");
    assert_eq!(child(&harness, "ConfigMap").await, before);
}

#[tokio::test]
async fn a_job_is_replaced_under_a_quota_of_one_job() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    want(&harness, "recreating", &[job("migrate:1")]).await;
    let quotas = harness.at("/api/v1/namespaces/NS/resourcequotas");
    let hard = json!({"count/jobs.batch": "1"});
    quotas.create(json!({"metadata": {"name": "q"}, "spec": {"hard": hard}})).await.unwrap();
    // This control plane has no quota controller, so the test keeps the count.
    let set_used = async |used: &str| {
        let status = json!({"status": {"hard": hard, "used": {"count/jobs.batch": used}}});
        quotas.patch("q/status", status).await.unwrap();
    };
    set_used("1").await;
    let probe = with(job("probe"), json!({"metadata": {"name": "probe"}}));
    let dry_run = harness.at("/apis/batch/v1/namespaces/NS/jobs?dryRun=All");
    until("the quota to count", async || {
        dry_run.create(probe.clone()).await.err().filter(|e| e.to_string().contains("exceeded"))
    })
    .await
    .unwrap();

    let first = outcome(&harness, "recreating", &[job("migrate:2")]).await;
    assert_eq!(objects(&harness, "Job").get("c").await.unwrap(), None, "{first}");
    set_used("0").await;
    harness.journal().until("2: ok").await;
    let pod = child(&harness, "Job").await["spec"]["template"]["spec"].take();
    assert_eq!(pod["containers"][0]["image"], "migrate:2");
}

fn stateful_set(claims: &[(&str, &str)]) -> Value {
    let templates: Vec<_> = claims
        .iter()
        .map(|(name, size)| {
            let resources = json!({"requests": {"storage": size}});
            let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": resources});
            json!({"metadata": {"name": name}, "spec": spec})
        })
        .collect();
    let spec = json!({"replicas": 1, "volumeClaimTemplates": templates});
    with(workload("StatefulSet", pod_spec("app")), json!({"spec": spec}))
}

#[tokio::test]
async fn a_stateful_set_that_would_gain_or_rename_a_claim_template_is_not_deleted() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    want(&harness, "recreating", &[stateful_set(&[("data", "1Gi")])]).await;
    let before = child(&harness, "StatefulSet").await;
    for claims in [&[("data", "1Gi"), ("logs", "1Gi")][..], &[("renamed", "1Gi")]] {
        let refusal = outcome(&harness, "recreating", &[stateful_set(claims)]).await;
        assert_says!(refusal, "not replaced", "volumeClaimTemplates");
        assert_eq!(child(&harness, "StatefulSet").await, before);
    }
}

#[tokio::test]
async fn a_replaced_stateful_set_keeps_the_template_of_its_pods_even_across_a_restart() {
    let harness = told::harness().await;
    let sets = objects(&harness, "StatefulSet");
    let running = harness.start_operator().await;
    want(&harness, "recreating", &[stateful_set(&[("data", "1Gi")])]).await;
    harness.kubectl(&["rollout", "restart", "statefulset/c"]);
    let before = child(&harness, "StatefulSet").await;
    assert!(before["spec"]["template"]["metadata"]["annotations"].is_object());

    let larger = stateful_set(&[("data", "2Gi")]);
    let waiting = outcome(&harness, "recreating", std::slice::from_ref(&larger)).await;
    assert_says!(waiting, "still being deleted");
    running.stop().await.unwrap();
    // What the garbage collector does once it has orphaned the pods.
    sets.patch("c", json!({"metadata": {"finalizers": null}})).await.unwrap();
    let running = harness.start_operator().await;
    harness.journal().until("2: ok").await;
    let after = child(&harness, "StatefulSet").await;
    assert_ne!(uid(&after), uid(&before));
    assert_eq!(after["spec"]["template"], before["spec"]["template"]);

    want(&harness, "recreating", &[with(larger, json!({"spec": {"replicas": 2}}))]).await;
    assert_eq!(
        child(&harness, "StatefulSet").await["spec"]["template"],
        before["spec"]["template"]
    );
    running.stop().await.unwrap();
    let _running = assert_starts_quietly(&harness, harness.operator()).await;
}

mod missing_namespace {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    #[on::reconcile]
    async fn keep(widget: &Widget, maps: Children<ConfigMap>) -> Result<()> {
        let map = json!({"metadata": {"name": "c", "namespace": widget.spec.mode}});
        maps.apply(serde_json::from_value(map)?).await.map(drop)
    }

    #[tokio::test]
    async fn is_reported_in_the_servers_words() {
        let harness = harness!();
        let absent = format!("{}-absent", harness.namespace());
        let _running = harness.run(harness.operator().namespace(&absent)).await;
        harness.create("w", json!({"spec": {"mode": absent}})).await;
        let event = harness.until_event("HandlerFailed").await;
        assert_says!(event["message"], "namespaces", "not found");
    }
}

mod old_crd {
    use super::*;

    resource!(Bulb, "test.example.com/v1", "bulbs", namespaced);

    #[on::reconcile(backoff = "100ms")]
    async fn keep(_widget: &Widget, bulbs: Children<Bulb>, journal: Journal) -> Result<()> {
        let applied = bulbs.apply(Bulb::new("c", json!({"spec": {"watts": 60}}))).await;
        journal.note(if applied.is_ok() { "applied" } else { "refused" });
        applied.map(drop)
    }

    #[tokio::test]
    async fn that_lacks_a_field_has_the_child_retried_until_it_is_upgraded() {
        let with_field = |name: &str| {
            let spec = json!({
                "type": "object",
                "x-kubernetes-preserve-unknown-fields": null,
                "properties": {name: {"type": "integer"}},
            });
            crd(
                "Bulb",
                json!({}),
                json!({"schema": {"openAPIV3Schema": {"properties": {"spec": spec}}}}),
            )
        };
        let harness = harness!();
        harness.install(with_field("volts")).await;
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("refused").await;
        harness.install(with_field("watts")).await;
        harness.journal().until("applied").await;
    }
}

mod untyped {
    use super::*;

    resource!(Map, "v1", "configmaps", namespaced);

    #[on::reconcile]
    async fn keep(widget: &Widget, maps: Children<Map>, journal: Journal) -> Result<()> {
        let map = match &*widget.spec.mode {
            "secret" => serde_json::from_value(with(
                named("Secret", json!({"data": {"password": "aHVudGVyMg=="}})),
                json!({"apiVersion": "v1"}),
            ))?,
            _ => Map::new("c", json!({"metadata": {"labels": {"n": 1}}})),
        };
        let applied = maps.apply(map).await;
        journal.note("ran");
        applied.map(drop)
    }

    #[tokio::test]
    async fn document_of_another_kind_or_with_bad_metadata_is_an_error_and_is_not_stored() {
        for (mode, named) in [("secret", "kind Secret"), ("number", "labels.n")] {
            let harness = harness!();
            let _running = harness.start_operator().await;
            harness.create("w", json!({"spec": {"mode": mode}})).await;
            harness.journal().until("ran").await;
            assert_eq!(harness.objects::<Map>().get("c").await.unwrap(), None);
            assert_says!(harness.until_event("HandlerGaveUp").await["message"], named);
        }
    }
}
