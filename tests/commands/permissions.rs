//! `rbac`, `manifests` and `doctor`. The examples' tests run under what these print.

use std::collections::BTreeSet;

use operator_tests::*;

use super::platforms::allow_what_rbac_prints;
use crate::{fixture, fixture_in, outcome};

fn printed(modules: &str, arguments: &[&str]) -> (Vec<Value>, String) {
    let output =
        fixture(modules).env_remove("OPERATOR_HEALTH_ADDR").args(arguments).output().unwrap();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{warnings}");
    (documents(&output.stdout), warnings)
}

/// As `namespace resource verb,verb`.
fn rules(objects: &[Value]) -> BTreeSet<String> {
    let list = |value: &Value| {
        value
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item.as_str().unwrap())
            .collect::<Vec<_>>()
            .join(",")
    };
    let of_role = |role: &Value| {
        let namespace = role["metadata"]["namespace"].as_str().unwrap_or("cluster");
        let rules = role["rules"].as_array().into_iter().flatten();
        rules
            .map(|rule| {
                format!("{namespace} {} {}", list(&rule["resources"]), list(&rule["verbs"]))
            })
            .collect::<Vec<_>>()
    };
    objects.iter().flat_map(of_role).collect()
}

#[test]
fn rbac_is_the_least_that_handlers_extractors_and_declarations_need() {
    let (objects, warnings) = printed(
        "declaring",
        &["rbac", "-n", "shop", "--events", "none", "--leader-elect", "--own-namespace", "ops"],
    );
    let wanted = [
        "cluster nodes get",
        "ops leases create,list",
        "ops leases patch",
        "shop configmaps list,watch",
        "shop deployments/scale patch",
        "shop pods get,list",
        "shop pods/exec create",
        "shop widgets list,watch",
    ];
    assert_eq!(rules(&objects), wanted.map(String::from).into());
    assert_says!(warnings, "`keeps_quiet`", "takes `Client` and declares nothing");
    assert_eq!(warnings.lines().count(), 1);

    let wanted = [
        "cluster events create,patch",
        "cluster widgets get,list,patch,watch",
        "cluster widgets/status patch",
        "default leases create,list",
        "default leases patch",
    ];
    assert_eq!(rules(&printed("plain", &["rbac"]).0), wanted.map(String::from).into());
}

#[tokio::test]
async fn what_is_assumed_of_built_in_resources_is_what_the_server_says() {
    let harness = harness!();
    let groups = harness.at("").get("apis").await.unwrap().unwrap();
    let versions = groups["groups"].as_array().unwrap().iter().map(|group| {
        format!("apis/{}", group["preferredVersion"]["groupVersion"].as_str().unwrap())
    });
    let mut checked = 0;
    for path in versions.chain(["api/v1".into()]) {
        let group = path.strip_prefix("apis/").map_or("", |rest| rest.split('/').next().unwrap());
        let Some(listed) = harness
            .at("")
            .get(&path)
            .await
            .unwrap()
            .filter(|_| !group.contains("example") && group != "velero.io")
        else {
            continue;
        };
        for resource in listed["resources"].as_array().unwrap() {
            let name = resource["name"].as_str().unwrap();
            let known =
                operator_core::resource::rbac::BuiltIn::of(group, name.split('/').next().unwrap())
                    .unwrap();
            assert!(
                resource["namespaced"] == known.namespaced
                    && (known.may_have_status || !name.ends_with("/status")),
                "{name}"
            );
            checked += 1;
        }
    }
    assert!(checked > 50);
}

#[test]
fn manifests_repeat_the_flags_and_refuse_those_that_cannot_work_in_a_pod() {
    let flags = [
        "manifests",
        "--image",
        "op:1",
        "-n",
        "a,b",
        "--region",
        "$(HOME)",
        "--zone",
        "x",
        "--context",
        "mine",
        "--shards",
        "4",
    ];
    let (objects, _) = printed("plain", &flags);
    let container = &objects.last().unwrap()["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(
        container["args"],
        json!(["--namespace=a", "--namespace=b", "--shards=4", "--region=$$(HOME)", "--zone=x"])
    );
    assert_eq!(container["readinessProbe"]["httpGet"]["path"], "/readyz");

    for (flag, says) in [
        ("--health-addr=off", "kubelet"),
        ("--webhook-url=https://localhost:1", "local run"),
        ("--shards=0", "from 1 to 64"),
        ("--own-namespace=A", "not a namespace"),
    ] {
        let (code, said) = outcome(fixture("gate").env_remove("OPERATOR_HEALTH_ADDR").args([
            "manifests",
            "--image=op:1",
            flag,
        ]));
        assert!(code == 1 && said.contains(says), "{said}");
    }
}

#[tokio::test]
async fn doctor_names_a_missing_login_and_a_missing_crd_with_their_fixes() {
    let (code, said) = outcome(fixture("plain").arg("doctor"));
    assert_eq!(code, 3);
    assert_says!(said, "FAILED", "no usable credentials", "kubectl auth whoami");

    let harness = harness!();
    let (code, said) = outcome(fixture_in(&harness, "plain").env("CRD", "HasPlain").arg("doctor"));
    assert_eq!(code, 3);
    assert_says!(said, "hasplains", "crds | kubectl apply", harness.user().name());
    let (code, said) =
        outcome(fixture_in(&harness, "plain").args(["doctor", "--as", "nobody", "-o", "json"]));
    assert_eq!((code, &serde_json::from_str::<Value>(&said).unwrap()["ok"]), (3, &json!(false)));
    let guessed = "system:serviceaccount:default:guessed";
    let said = outcome(fixture_in(&harness, "plain").args(["doctor", "--as", guessed])).1;
    assert_says!(
        said,
        format!("those of {guessed}"),
        "the generated ServiceAccount is test-example-com"
    );
    assert_eq!(outcome(fixture_in(&harness, "plain").arg("doctor")).0, 0);
}

#[tokio::test]
async fn a_record_on_role_bindings_needs_bind() {
    let harness = harness!();
    assert_says!(printed("auditing", &["rbac"]).1, "rolebindings", "#[rbac(ClusterRole, bind");
    allow_what_rbac_prints(&harness, "auditing").await;
    let (code, said) = outcome(fixture_in(&harness, "auditing").arg("doctor"));
    assert_says!(said, "FAILED", "bind clusterroles", "#[rbac(ClusterRole, bind");
    assert_eq!(code, 3);

    const DECLARED: &str = "auditing,binding";
    const LIMIT: &str = "has `bind` only on reader";
    assert_says!(printed(DECLARED, &["rbac"]).1, LIMIT);
    allow_what_rbac_prints(&harness, DECLARED).await;
    let (code, said) = outcome(fixture_in(&harness, DECLARED).arg("doctor"));
    assert_says!(said, LIMIT);
    assert_eq!(code, 0);
}
