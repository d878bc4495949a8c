//! A child is right when the desired object is unchanged and its fields are still ours.

use operator_tests::*;

use super::told::{self, *};

fn uid(object: &Value) -> &Value {
    &object["metadata"]["uid"]
}

// The webhook needs a thread of its own to answer while kubectl blocks this one.
#[tokio::test(flavor = "multi_thread")]
async fn a_scheduled_pod_that_admission_has_changed_is_right_and_its_drift_is_still_repaired() {
    for policy in ["recreating", "plain"] {
        let harness = told::harness().await;
        let _webhook = meddling_webhook(&harness).await;
        let running = harness.start_operator().await;
        let spec = with(pod_spec("app"), json!({"nodeSelector": {"disk": "ssd"}}));
        let pod = named("Pod", json!({"spec": spec}));
        want(&harness, policy, std::slice::from_ref(&pod)).await;
        let binding = json!({"metadata": {"name": "c"}, "target": {"name": "node"}});
        harness.at("/api/v1/namespaces/NS/pods/c/binding").create(binding).await.unwrap();
        harness.journal().until_count("1: ", 2).await;
        let scheduled = child(&harness, "Pod").await;
        assert_eq!(scheduled["spec"]["nodeSelector"], json!({"disk": "ssd", "zone": "z"}));
        assert_eq!(scheduled["spec"]["nodeName"], "node");
        running.stop().await.unwrap();
        let _running = assert_starts_quietly(&harness, harness.operator()).await;

        let pods = objects(&harness, "Pod");
        let image =
            json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "edited"}]);
        harness.kubectl(&["patch", "pod", "c", "--type=json", "-p", &image.to_string()]);
        pods.until("c", |pod| pod["spec"]["containers"][0]["image"] == "app").await.unwrap();
        let newer = with(pod, json!({"spec": pod_spec("newer")}));
        want(&harness, policy, &[newer]).await;
        assert_eq!(uid(&child(&harness, "Pod").await), uid(&scheduled));
        assert_eq!(harness.complaints(), [""; 0]);
    }
}

#[tokio::test]
async fn a_mirrored_job_outlasts_a_new_label_cleared_managed_fields_and_a_digest_key() {
    let harness = told::harness().await;
    let _webhook = meddling_webhook(&harness).await;
    let running = harness.start_operator().await;
    want(&harness, "recreating", &[job("migrate:1")]).await;
    let first = child(&harness, "Job").await;
    let labelled = with(job("migrate:1"), json!({"metadata": {"labels": {"team": "a"}}}));
    want(&harness, "recreating", &[labelled]).await;
    assert_eq!(child(&harness, "Job").await["metadata"]["labels"]["team"], "a");
    running.stop().await.unwrap();

    let cleared = json!({"metadata": {"managedFields": [{}]}});
    objects(&harness, "Job").patch("c", cleared).await.unwrap();
    let keyed = || harness.operator().digest_key("sixteen bytes or more");
    for operator in [harness.operator(), keyed()] {
        let runs = harness.journal().count("2: ok");
        let running = harness.run(operator).await;
        harness.journal().until_count("2: ok", runs + 1).await;
        running.stop().await.unwrap();
    }
    let _running = assert_starts_quietly(&harness, keyed()).await;
    let last = child(&harness, "Job").await;
    assert_eq!((uid(&last), &last["spec"]), (uid(&first), &first["spec"]));

    want(&harness, "recreating", &[job("migrate:2")]).await;
    assert_ne!(uid(&child(&harness, "Job").await), uid(&first));
}

#[tokio::test]
async fn a_zero_value_or_an_empty_map_that_went_during_downtime_is_restored() {
    let harness = told::harness().await;
    let running = harness.start_operator().await;
    let security = json!({"allowPrivilegeEscalation": false});
    let container = json!({"name": "main", "image": "app", "securityContext": security});
    let pod = json!({"containers": [container], "volumes": [{"name": "v", "emptyDir": {}}]});
    let budget = json!({"spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"a": "b"}}}});
    let children = [
        workload("Deployment", pod.clone()),
        workload("StatefulSet", pod),
        named("PodDisruptionBudget", budget),
    ];
    want(&harness, "plain", &children).await;
    running.stop().await.unwrap();

    let pod = "/spec/template/spec";
    let escalation = format!("{pod}/containers/0/securityContext/allowPrivilegeEscalation");
    let host_path = json!({"name": "v", "hostPath": {"path": "/"}});
    let edits = [
        ("Deployment", json!({"op": "remove", "path": escalation})),
        (
            "StatefulSet",
            json!({"op": "replace", "path": format!("{pod}/volumes/0"), "value": host_path}),
        ),
        ("PodDisruptionBudget", json!({"op": "remove", "path": "/spec/maxUnavailable"})),
    ];
    let mut before = Vec::new();
    for (kind, edit) in &edits {
        before.push(child(&harness, kind).await);
        harness.kubectl(&["patch", kind, "c", "--type=json", "-p", &json!([edit]).to_string()]);
    }
    let _running = harness.start_operator().await;
    harness.journal().until_count("1: ok", 2).await;
    for ((kind, _), before) in edits.iter().zip(before) {
        assert_eq!(child(&harness, kind).await["spec"], before["spec"], "{kind}");
    }
}

#[tokio::test]
async fn replicas_keep_their_value_when_the_handler_leaves_them_to_an_autoscaler() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    let unscaled = workload("Deployment", pod_spec("app"));
    want(&harness, "plain", &[with(unscaled.clone(), json!({"spec": {"replicas": 8}}))]).await;
    want(&harness, "plain", std::slice::from_ref(&unscaled)).await;
    assert_eq!(child(&harness, "Deployment").await["spec"]["replicas"], 8);
    harness.kubectl(&["scale", "deployment", "c", "--replicas=5"]);
    want(&harness, "plain", &[workload("Deployment", pod_spec("newer"))]).await;
    assert_eq!(child(&harness, "Deployment").await["spec"]["replicas"], 5);
}

/// Stores what the workload's controller would for its present template, so that `kubectl rollout
/// undo` finds it.
async fn store_revision(harness: &Harness, kind: &str, revision: u32) {
    let live = child(harness, kind).await;
    let owner = json!({
        "apiVersion": "apps/v1", "kind": kind, "name": "c", "uid": uid(&live), "controller": true,
    });
    let mut metadata =
        json!({"name": format!("c-{revision}"), "labels": {"a": "b"}, "ownerReferences": [owner]});
    let template = live["spec"]["template"].clone();
    let (plural, object) = if kind == "Deployment" {
        metadata["annotations"] = live["metadata"]["annotations"].clone();
        metadata["annotations"]["deployment.kubernetes.io/revision"] = revision.to_string().into();
        let spec = json!({"selector": live["spec"]["selector"], "template": template});
        ("replicasets", json!({"metadata": metadata, "spec": spec}))
    } else {
        let data = json!({"spec": {"template": with(template, json!({"$patch": "replace"}))}});
        ("controllerrevisions", json!({"metadata": metadata, "revision": revision, "data": data}))
    };
    harness.at(&format!("/apis/apps/v1/namespaces/NS/{plural}")).create(object).await.unwrap();
}

#[tokio::test]
async fn after_kubectl_rollout_undo_the_template_is_the_desired_one() {
    for kind in ["Deployment", "StatefulSet"] {
        let harness = told::harness().await;
        let _running = harness.start_operator().await;
        let env = json!([{"name": "OLD", "value": "1"}]);
        let old = json!({"containers": [{"name": "main", "image": "old", "env": env}]});
        for (revision, pod) in [(1, old), (2, pod_spec("new"))] {
            want(&harness, "plain", &[workload(kind, pod)]).await;
            store_revision(&harness, kind, revision).await;
        }
        let desired = child(&harness, kind).await["spec"]["template"].take();
        assert_says!(harness.kubectl(&["rollout", "undo", &format!("{kind}/c")]), "rolled back");
        harness.journal().until_count("2: ok", 2).await;
        assert_eq!(child(&harness, kind).await["spec"]["template"], desired, "{kind}");
    }
}

#[tokio::test]
async fn a_child_that_a_rival_keeps_deleting_is_made_less_and_less_often() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    want(&harness, "plain", &[named("ConfigMap", json!({}))]).await;
    let maps = objects(&harness, "ConfigMap");
    let mut deletions = 0;
    while !harness.journal().lines().iter().any(|line| line.contains("keeps deleting it")) {
        maps.until("c", |_| true).await.unwrap();
        let runs = harness.journal().lines().len();
        maps.delete("c").await.unwrap();
        harness.journal().until_count("", runs + 1).await;
        deletions += 1;
        assert!(deletions < 20, "it is made again at once, for ever");
    }
    assert_says!(harness.until_event("FieldContested").await["message"], "keeps deleting it");
    maps.until("c", |_| true).await.unwrap();
    assert_eq!(harness.complaints().len(), 1, "{:?}", harness.complaints());
}

mod two_releases {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    struct Content(&'static str);

    #[on::reconcile]
    async fn keep(
        _widget: &Widget,
        maps: Children<ConfigMap>,
        content: State<Content>,
        journal: Journal,
    ) -> Result<()> {
        let map = named("ConfigMap", json!({"data": {"key": content.0}}));
        let applied = maps.apply(serde_json::from_value(map)?).await;
        journal.note(if applied.is_ok() { "applied" } else { "braked" });
        applied.map(drop)
    }

    #[tokio::test]
    async fn that_apply_other_content_are_braked() {
        let harness = harness!();
        let _one = harness.run(harness.operator().state(Content("one"))).await;
        let _other = harness.run(harness.operator().state(Content("other"))).await;
        harness.create("w", json!({})).await;
        let journal = harness.journal();
        until("the brake, or too many writes", async || {
            (journal.count("braked") > 0 || journal.count("applied") > 100).then_some(())
        })
        .await
        .unwrap();
        assert!(journal.count("braked") > 0, "{} runs and no brake", journal.count("applied"));
        assert_says!(harness.until_event("FieldContested").await["message"], "another release");
    }
}

mod passed_on {
    use k8s_openapi::api::core::v1::PersistentVolumeClaim;

    use super::*;

    fn claim(name: &str) -> Value {
        let resources = json!({"requests": {"storage": "1Gi"}});
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": resources});
        json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name},
            "spec": spec,
        })
    }

    #[on::reconcile]
    async fn keep(widget: &Widget, claims: Children<PersistentVolumeClaim>) -> Result<()> {
        let metadata =
            json!({"labels": user_labels(widget), "annotations": user_annotations(widget)});
        let claim = with(claim("data"), json!({"metadata": metadata}));
        claims.keeping().apply(serde_json::from_value(claim)?).await.map(drop)
    }

    #[tokio::test]
    async fn labels_and_annotations_have_no_tools_marks_so_no_tool_prunes_a_kept_claim() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        let annotations = json!({
            "team": "a",
            "argocd.argoproj.io/tracking-id": "app",
            "kustomize.toolkit.fluxcd.io/prune": "enabled",
            "meta.helm.sh/release-name": "db",
            "test.example.com/paused": "false",
        });
        let metadata = json!({"name": "w", "labels": {"app": "db"}, "annotations": annotations});
        let widget = json!({
            "apiVersion": "test.example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {},
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{widget}\n{}", claim("other"))).unwrap();
        let apply = || {
            let mut kubectl = harness.plane().kubectl().unwrap();
            kubectl.env("KUBECTL_APPLYSET", "true").args(["apply", "-n", harness.namespace()]);
            kubectl.args(["--prune", "--applyset=set", "-f"]).arg(file.path());
            let output = kubectl.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        };
        apply();
        let claims = harness.objects::<PersistentVolumeClaim>();
        let made = claims.until("data", |_| true).await.unwrap();
        apply();
        assert_eq!(claims.get("data").await.unwrap().as_ref(), Some(&made));
        let others = with(
            made["metadata"].clone(),
            json!({"labels": {LABEL: null}, "annotations": {MARK: null}}),
        );
        assert_eq!(others["labels"], json!({"app": "db"}));
        assert_eq!(others["annotations"], json!({"team": "a"}));
    }
}

#[tokio::test]
async fn a_tools_marks_that_a_live_template_has_restart_no_pod() {
    let harness = told::harness().await;
    let _running = harness.start_operator().await;
    let selected = json!({"applyset.kubernetes.io/part-of": "set"});
    let labels = with(selected.clone(), json!({"helm.sh/chart": "db-1"}));
    let template = json!({"metadata": {"labels": labels, "annotations": {"a.io/paused": "false"}}});
    let marks = json!({"spec": {"selector": {"matchLabels": selected}, "template": template}});
    let clean = workload("Deployment", pod_spec("app"));
    want(&harness, "plain", &[with(clean.clone(), marks)]).await;
    let before = child(&harness, "Deployment").await["spec"].take();
    want(&harness, "plain", &[clean]).await;
    assert_eq!(child(&harness, "Deployment").await["spec"], before);

    want(&harness, "plain", &[workload("Deployment", pod_spec("newer"))]).await;
    let metadata = child(&harness, "Deployment").await["spec"]["template"]["metadata"].take();
    assert_eq!(metadata["labels"], with(selected, json!({"a": "b"})));
    assert_eq!(metadata["annotations"], Value::Null);
}
