//! The election that an operator in a pod takes part in without a flag.

use std::process::Command;

use operator_tests::*;

use crate::{fixture_in, outcome};

/// The kubelet sets this variable in every container. The login still uses the kubeconfig.
fn in_a_pod(harness: &Harness, modules: &str) -> Command {
    let mut command = fixture_in(harness, modules);
    command
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("OPERATOR_OWN_NAMESPACE", harness.namespace());
    command
}

#[tokio::test]
async fn of_two_pods_in_a_rolling_update_only_one_runs_create() {
    let harness = harness!();
    let mut old = Program::start(&mut in_a_pod(&harness, "replicated")).await;
    harness.create("a", json!({"spec": {"mode": "gated"}})).await;
    old.until_logged("working").await;
    let new = Program::start(&mut in_a_pod(&harness, "replicated")).await;
    new.until_logged("standing by").await;

    harness.set_labels("a", json!({"go": "on"})).await;
    harness.until_recorded("a", "work/create").await;
    old.stop().await;
    new.until_logged("ticking").await;
    assert!(!new.log().contains("work/create"), "{}", new.log());
}

#[tokio::test]
async fn a_pod_that_may_not_use_leases_does_not_start_and_names_both_fixes() {
    let harness = harness!();
    let rules = json!([{"apiGroups": ["test.example.com"], "resources": ["*"], "verbs": ["*"]}]);
    harness.user().allow(None, rules).await.unwrap();
    let said = Program::failure(&mut in_a_pod(&harness, "plain")).await;
    assert_says!(said, "leases", "`rbac`", "--leader-elect=false");

    let _alone = Program::start(in_a_pod(&harness, "plain").arg("--leader-elect=false")).await;
    harness.create("a", json!({})).await;
    harness.until_recorded("a", "copy/create").await;
}

#[tokio::test]
async fn the_commands_that_describe_a_pod_count_on_the_election_unless_it_is_turned_off() {
    let harness = harness!();
    let says = |arguments: &[&str]| {
        let mut command = fixture_in(&harness, "plain");
        command.env_remove("OPERATOR_HEALTH_ADDR").env("KUBECONFIG", harness.plane().kubeconfig());
        outcome(command.args(arguments)).1
    };
    for command in [&["rbac"][..], &["manifests", "--image=op"], &["doctor", "--as=nobody"]] {
        assert_says!(says(command), "leases");
        let without = says(&[command, &["--leader-elect=false"]].concat());
        assert!(without.contains("widgets") && !without.contains("leases"), "{without}");
    }
    assert_says!(
        says(&["manifests", "--image=op", "--leader-elect=false"]),
        "--leader-elect=false"
    );
}

#[tokio::test]
async fn a_pod_that_may_not_use_leases_installs_no_crd() {
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    for verbs in [["create", "patch"], ["list", "patch"], ["list", "create"]] {
        let rules = json!([
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs},
            {"apiGroups": ["apiextensions.k8s.io"], "resources": ["*"], "verbs": ["*"]},
        ]);
        harness.user().allow(None, rules).await.unwrap();
        let mut command = in_a_pod(&harness, "plain");
        command.env("RELEASE", "first").arg("--install-crds");
        assert_says!(Program::failure(&mut command).await, "leases", "--leader-elect=false");
        let crds = harness.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        assert!(crds.get("beams.beams.example.com").await.unwrap().is_none(), "{verbs:?}");
    }
}

#[tokio::test]
async fn a_standby_warns_if_its_leader_has_other_selectors() {
    let harness = harness!();
    let start = async |selector: &str| {
        Program::start(in_a_pod(&harness, "plain").env("COPY_LABELS", selector)).await
    };
    let leader = start("node=a").await;
    leader.until_logged("took the Lease").await;
    assert_says!(start("node=a").await.until_logged("standing by").await, "INFO");
    let said = start("node=b").await.until_logged("standing by").await;
    assert_says!(said, "WARN", "other selectors", "--leader-elect=false");
}
