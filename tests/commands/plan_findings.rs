//! `plan` lists whatever it skipped or was refused, and reports nothing that would not happen.

use operator_tests::*;

use super::plan::{plan, withhold};
use crate::{fixture, fixture_in, outcome};

const LISTED: &str = "planned::listed";

fn workload(image: &str) -> Value {
    let labels = json!({"app": "NAME"});
    let containers = json!([{"name": "main", "image": image}]);
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": labels}, "template": template});
    json!({"metadata": {"name": "NAME"}, "spec": spec})
}

/// Runs a release until it has served each Widget.
async fn deploy(harness: &Harness, release: &Value) {
    let mut command = fixture_in(harness, LISTED);
    let mut program = Program::start(command.env("RELEASE", release.to_string())).await;
    let count_unserved = async || {
        let widgets = harness.widgets().list().await.unwrap();
        widgets.iter().filter(|widget| widget["status"]["served"] != true).count()
    };
    until_none_left("each Widget to be served", count_unserved).await.unwrap();
    program.stop().await;
}

#[tokio::test]
async fn a_child_that_fails_under_sync_each_is_a_problem() {
    let harness = harness!();
    harness.create("a", json!({})).await;
    deploy(&harness, &json!({})).await;
    let maps = harness.at("/api/v1/namespaces/NS/configmaps");
    maps.create(json!({"metadata": {"name": "taken"}})).await.unwrap();
    let release = |name: &str| json!({"maps": [{"metadata": {"name": name}}]});

    let (code, said) = plan(&harness, LISTED, &release("taken"), &[]).await;
    assert_says!(said, "Problems:", "does not belong to this parent");
    assert_eq!(code, 3);

    withhold(&harness, "configmaps", &["create", "patch"]).await;
    let (code, said) = plan(&harness, LISTED, &release("new"), &[]).await;
    assert_eq!((code, said.matches("is forbidden").count()), (3, 1), "{said}");
}

#[tokio::test]
async fn a_refusal_that_a_handler_ignores_is_listed_but_an_expected_answer_is_not() {
    const SHRUGGING: &str = "planned::shrugging";
    let harness = harness!();
    harness.create("write", json!({})).await;
    harness.create("read", json!({"spec": {"mode": "read"}})).await;
    let maps = harness.at("/api/v1/namespaces/NS/configmaps");
    maps.create(json!({"metadata": {"name": "write"}})).await.unwrap();
    let (code, said) = plan(&harness, SHRUGGING, &json!({}), &[]).await;
    assert_eq!(code, 0, "{said}");

    withhold(&harness, "configmaps", &["create"]).await;
    let (code, said) = plan(&harness, SHRUGGING, &json!({}), &[]).await;
    assert_says!(said, "Problems:", "cannot create resource");
    assert_eq!(code, 3);

    withhold(&harness, "secrets", &["get"]).await;
    let (code, said) = plan(&harness, SHRUGGING, &json!({}), &[]).await;
    assert_says!(said, "Not predicted:", "secrets/source");
    assert_eq!(code, 4);
}

#[tokio::test]
async fn a_resource_that_is_not_served_is_a_problem() {
    let harness = harness!();
    harness.create("a", json!({})).await;
    let (code, said) = plan(&harness, "planned::unserved", &json!({}), &[]).await;
    assert_says!(said, "widgets.test.example.com", "is served as v1", "absentees");
    assert_eq!(code, 3);
}

#[tokio::test]
async fn a_paused_object_and_an_empty_scope_are_not_predicted() {
    let harness = harness!();
    let annotations = json!({"test.example.com/paused": "true"});
    harness.create("a", json!({"metadata": {"annotations": annotations}})).await;
    for (flags, says) in [(&[][..], "is paused"), (&["-n", "nowhere-*"], "no namespace matches")] {
        let (code, said) = plan(&harness, LISTED, &json!({}), flags).await;
        assert_says!(said, "Not predicted:", says);
        assert_eq!(code, 4);
    }
}

#[tokio::test]
async fn a_new_image_under_on_delete_outdates_each_pod() {
    let release = |image| {
        let mut set = workload(image);
        set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
        json!({"sets": [set]})
    };
    let harness = harness!();
    harness.create_many(2).await;
    deploy(&harness, &release("app:1")).await;
    let (_, said) = plan(&harness, LISTED, &release("app:2"), &[]).await;
    assert_says!(said, "6 pod restarts", "6 pods would only become outdated", "OUTDATES PODS");
}

#[tokio::test]
async fn a_child_in_a_new_namespace_is_no_problem() {
    let harness = harness!();
    let tenant = format!("{}-tenant", harness.namespace());
    harness.create("a", json!({"metadata": {"labels": {"tenant": tenant}}})).await;
    let mut deployment = workload("app:1");
    deployment["metadata"]["namespace"] = json!(tenant);
    let release =
        json!({"namespaces": [{"metadata": {"name": tenant}}], "deployments": [deployment]});
    let mut command = fixture(LISTED);
    command.env("KUBECONFIG", harness.user().kubeconfig()).env("RELEASE", release.to_string());
    let (_, said) = outcome(command.args(["plan", "-l", &format!("tenant={tenant}")]));
    assert!(!said.contains("Problems:"), "{said}");
    assert_says!(
        said,
        format!("Create deployments.apps ({tenant}/a)"),
        format!("Not predicted:\n  whether the server accepts deployments.apps {tenant}/a"),
        "+ status.served: true"
    );
}

#[tokio::test]
async fn the_servers_warning_is_a_problem() {
    let harness = harness!();
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let namespaces = harness.at("/api/v1/namespaces");
    namespaces.patch(harness.namespace(), json!({"metadata": {"labels": labels}})).await.unwrap();
    harness.create("a", json!({})).await;
    let release = json!({"deployments": [workload("app:1")]});
    // Admission reads the Namespace from a cache.
    let warned = async || {
        let (_, said) = plan(&harness, LISTED, &release, &[]).await;
        said.contains("would violate PodSecurity \"restricted").then_some(said)
    };
    let said = until_within(Duration::from_secs(30), "the warning", warned).await.unwrap();
    assert_says!(said, "Problems:", "allowPrivilegeEscalation");
}

#[tokio::test]
async fn diffs_that_differ_only_in_a_checksum_are_one_group() {
    let release = |image| {
        let mut deployment = workload(image);
        deployment["spec"]["template"]["metadata"]["annotations"] = json!({"config": "CHECKSUM"});
        json!({"deployments": [deployment]})
    };
    let harness = harness!();
    harness.create_many(30).await;
    deploy(&harness, &release("app:1")).await;
    let (_, said) = plan(&harness, LISTED, &release("app:2"), &[]).await;
    assert_says!(said, "Change deployments.apps (30 objects", "90 pod restarts");
}

#[tokio::test]
async fn a_replacement_shows_the_fields_that_it_drops_and_no_default() {
    let harness = harness!();
    harness.create("a", json!({})).await;
    let mut old = workload("app:1");
    old["spec"]["template"]["spec"]["nodeSelector"] = json!({"disk": "fast"});
    deploy(&harness, &json!({"sets": [old]})).await;

    let mut new = workload("app:1");
    new["spec"]["podManagementPolicy"] = json!("Parallel");
    let (_, said) = plan(&harness, LISTED, &json!({"sets": [new]}), &[]).await;
    let expected = r#"/a) RESTARTS PODS
  - spec.podManagementPolicy: "OrderedReady"
  + spec.podManagementPolicy: "Parallel"
  - spec.template.spec.nodeSelector.disk: "fast"
"#;
    assert!(said.contains("REPLACE statefulsets.apps") && said.ends_with(expected), "{said}");
}

#[tokio::test]
async fn an_object_whose_handlers_run_twice_counts_once() {
    let harness = harness!();
    harness.create("a", json!({})).await;
    let (_, said) = plan(&harness, "planned::twice", &json!({}), &[]).await;
    assert_says!(said, "first/reconcile is not `plannable` (widget/a in");
    assert!(!said.contains("2 objects"), "{said}");
}

#[tokio::test]
async fn an_edit_during_downtime_shows_as_a_run_of_the_renamed_update_handler() {
    let harness = harness!();
    harness.create("a", json!({})).await;
    let mut program = Program::start(&mut fixture_in(&harness, "planned::before_rename")).await;
    harness.until_recorded("a", "resize/update").await;
    program.stop().await;
    let (code, said) = plan(&harness, "planned::before_rename", &json!({}), &[]).await;
    assert_eq!(code, 0, "{said}");

    harness.set_spec("a", json!({"size": 2})).await;
    let (code, said) = plan(&harness, "planned::after_rename", &json!({}), &[]).await;
    assert_says!(said, "scale/update: 1 object on update");
    assert_eq!(code, 3, "{said}");
}

#[tokio::test]
async fn a_new_crd_is_checked_against_the_objects_outside_the_scope() {
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let next = fixture("shipped").env("NEXT", "1").arg("crds").output().unwrap();
    harness.install(documents(&next.stdout).remove(0)).await;
    let parcel = json!({
        "apiVersion": "ship.example.com/v1",
        "kind": "Box",
        "metadata": {"name": "far"},
        "spec": {"size": 1, "colour": "red"},
    });
    harness.at("/apis/ship.example.com/v1/namespaces/default/boxes").create(parcel).await.unwrap();
    let (_, said) = plan(&harness, "shipped", &json!({}), &[]).await;
    assert_says!(said, "spec.colour (box/far in default)");

    let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    harness.user().allow(Some(harness.namespace()), everything).await.unwrap();
    withhold(&harness, "boxes", &["list"]).await;
    let (_, said) = plan(&harness, "shipped", &json!({}), &[]).await;
    assert_says!(said, "objects outside the operator's scope");
}

#[tokio::test]
async fn a_conflict_over_a_fields_owner_is_a_problem() {
    let harness = harness!();
    harness.create("a", json!({"spec": {"mode": "apply"}})).await;
    let map = json!({"metadata": {"name": "theirs"}, "data": {"a": "theirs"}});
    harness.at("/api/v1/namespaces/NS/configmaps").create(map).await.unwrap();
    let (code, said) = plan(&harness, "planned::shrugging", &json!({}), &[]).await;
    assert_says!(said, "Problems:", "conflict");
    assert_eq!(code, 3);
}

#[tokio::test]
async fn writes_that_are_refused_in_the_same_words_are_each_listed() {
    let harness = harness!();
    harness.create("a", json!({"spec": {"mode": "five"}})).await;
    withhold(&harness, "configmaps", &["create"]).await;
    let (_, said) = plan(&harness, "planned::shrugging", &json!({}), &[]).await;
    assert_eq!(said.matches("the server refuses").count(), 5, "{said}");
}

#[tokio::test]
async fn an_empty_namespace_that_cannot_be_read_is_not_predicted() {
    let harness = harness!();
    harness.create("a", json!({})).await;
    deploy(&harness, &json!({})).await;
    withhold(&harness, "namespaces", &["get"]).await;
    let (code, said) = plan(&harness, LISTED, &json!({}), &[]).await;
    assert_eq!(code, 0, "{said}");
    let (code, said) = plan(&harness, LISTED, &json!({}), &["-n", "mistyped"]).await;
    assert_says!(said, "Not predicted:", "whether the namespace mistyped exists");
    assert_eq!(code, 4);
}

#[tokio::test]
async fn whatever_would_change_in_a_crd_is_shown() {
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let plan_of_beams = |flags: &[&str]| {
        let mut command = fixture_in(&harness, "plain");
        outcome(command.env("RELEASE", "first").arg("plan").args(flags))
    };
    let printed = fixture("plain").env("RELEASE", "first").arg("crds").output().unwrap();
    let mut crd = documents(&printed.stdout).remove(0);
    operator_core::schema::remove_descriptions(&mut crd);
    crd["metadata"]["labels"] = json!({"added-by": "helm"});
    harness.install(crd).await;
    let (code, said) = plan_of_beams(&[]);
    assert_eq!(code, 0, "{said}");
    assert_says!(plan_of_beams(&["--install-crds"]).1, "description");

    let earlier = json!({
        "metadata": {"annotations": {"kustomize.toolkit.fluxcd.io/prune": null}},
        "spec": {"names": {"singular": "girder", "listKind": "Beams"}},
    });
    let crds = harness.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
    crds.patch("beams.beams.example.com", earlier).await.unwrap();
    assert_says!(plan_of_beams(&[]).1, "fluxcd.io/prune", "names.singular", "names.listKind");
}
