//! `plan`, for each example and for a fleet of databases.

use futures::{StreamExt, stream};
use operator_testkit::Workloads;

use super::*;

const DATABASES: &str = "/apis/example.com/v1/namespaces/NS/databases";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Every object of the cluster with its `resourceVersion`, but the Lease that the API server itself
/// renews.
fn versions(harness: &Harness) -> Vec<String> {
    let resources = harness
        .kubectl(&["api-resources", "--verbs=watch", "-o", "name"])
        .trim()
        .replace('\n', ",");
    let columns =
        "custom-columns=K:kind,S:metadata.namespace,N:metadata.name,V:metadata.resourceVersion";
    let table = harness.kubectl(&["get", &resources, "-A", "-o", columns]);
    table.lines().filter(|line| !line.contains(" apiserver-")).map(str::to_owned).collect()
}

/// The exit code and the output, of a plan that changed nothing. It has the generated rules, and
/// what the manual adds.
async fn plan(harness: &Harness, executable: &str) -> (i32, String) {
    let mut rules = generated_rules(executable, required_flags(executable))
        .into_iter()
        .find(|(namespace, _)| namespace.is_none())
        .unwrap()
        .1;
    let crds = json!({
        "apiGroups": ["apiextensions.k8s.io"],
        "resources": ["customresourcedefinitions"],
        "verbs": ["get"],
    });
    rules.as_array_mut().unwrap().push(crds);
    harness.user().allow(None, rules).await.unwrap();
    let before = versions(harness);
    let output = Program::command(executable)
        .env("KUBECONFIG", harness.user().kubeconfig())
        .arg("plan")
        .args(required_flags(executable))
        .output()
        .unwrap();
    assert_eq!(versions(harness), before);
    let code = output.status.code().unwrap();
    assert!([0, 3, 4].contains(&code), "{}", String::from_utf8_lossy(&output.stderr));
    (code, String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
async fn a_plan_of_each_example_shows_its_work_and_changes_nothing() {
    let plane = Arc::new(strict_plane().await);
    let harness = harness!(plane.clone());
    for executable in [env!("CARGO_BIN_EXE_database"), env!("CARGO_BIN_EXE_secret-replicator")] {
        harness.install(documents(&printed(executable, &["crds"])).remove(0)).await;
    }
    harness
        .install(crd("Backup", json!({"group": "velero.io"}), json!({"subresources": null})))
        .await;
    let replica =
        json!({"sourceNamespace": harness.namespace(), "sourceName": "b", "matchLabels": {}});
    for (path, mut object) in [
        ("/api/v1/namespaces/NS/configmaps", json!({"metadata": {"labels": {"greet": ""}}})),
        (
            "/api/v1/namespaces/NS/secrets",
            json!({"metadata": {"name": "b"}, "stringData": {"key": "first-marker"}}),
        ),
        (
            "/apis/velero.io/v1/namespaces/NS/backups",
            json!({"apiVersion": "velero.io/v1", "kind": "Backup"}),
        ),
        (
            DATABASES,
            json!({"apiVersion": "example.com/v1", "kind": "Database", "spec": {"size": 1}}),
        ),
        (
            "/apis/example.com/v1/secretreplicas",
            json!({"apiVersion": "example.com/v1", "kind": "SecretReplica", "spec": replica}),
        ),
    ] {
        object["metadata"]["name"] = json!(object["metadata"]["name"].as_str().unwrap_or("a"));
        harness.at(path).create(object).await.unwrap();
    }
    let expected = [
        (3, "Create customresourcedefinitions (queues.example.com)"),
        (3, "seen/create: 1 object"),
        (3, "Create statefulsets.apps"),
        (3, "+ metadata.annotations.greeting: \"Hello, a\""),
        (3, "Create serviceaccounts (5 objects"),
        (3, "+ data.key: [hidden]"),
        (3, "Create customresourcedefinitions (uptimechecks.example.com)"),
    ];
    for (executable, (code, text)) in EXAMPLES.into_iter().zip(expected) {
        let (found, said) = plan(&harness, executable).await;
        assert_says!(said, text);
        assert_eq!(found, code, "{said}");
        assert!(
            !said.contains(PLAN_SAYS_FAILS)
                && !said.contains(&BASE64_STANDARD.encode("first-marker")),
            "{said}"
        );
    }
}

#[tokio::test]
async fn a_new_image_for_200_databases_is_one_diff() {
    let plane = Arc::new(strict_plane().await);
    let executable = env!("CARGO_BIN_EXE_database");
    let harness = harness!(plane.clone());
    let mut crd = documents(&printed(executable, &["crds"])).remove(0);
    harness.install(crd.clone()).await;
    let databases = harness.at(DATABASES);
    let create = async |n| {
        let metadata = json!({"name": format!("db{n}")});
        let db = json!({
            "apiVersion": "example.com/v1",
            "kind": "Database",
            "metadata": metadata,
            "spec": {"size": 1},
        });
        databases.create(db).await.unwrap();
    };
    stream::iter(0..200).for_each_concurrent(8, create).await;
    let mut program = Program::start(&mut example(executable, &harness, &[]).await).await;
    let workloads = Workloads::new(plane.client().unwrap(), harness.namespace());
    let are_ready = async || {
        workloads.step().await.ok();
        databases
            .list()
            .await
            .unwrap()
            .iter()
            .all(|db| condition(db, "Ready")["status"] == "True")
            .then_some(())
    };
    until_within(Duration::from_secs(240), "the databases", are_ready).await.unwrap();
    program.stop().await;
    let (code, said) = plan(&harness, executable).await;
    assert_eq!(code, 0, "{said}");

    // The next release is this binary with another constant, which saves a build.
    let next = harness.user().kubeconfig().with_extension("next");
    let script =
        r#"LC_ALL=C sed s/exporter:v0.17.1/exporter:v0.18.0/ "$0" > "$1" && chmod +x "$1""#;
    assert!(
        Command::new("sh").args(["-c", script, executable]).arg(&next).status().unwrap().success()
    );
    let (code, said) = plan(&harness, next.to_str().unwrap()).await;
    let manual = include_str!("../../../docs/plan.md").split("$ database plan\n").nth(1).unwrap();
    assert_eq!(
        (code, &*said.replace(harness.namespace(), "shop")),
        (3, manual.split("```").next().unwrap())
    );

    let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    schema["properties"]["spec"]["properties"]["zone"] = json!({"type": "string"});
    harness.at(CRDS).apply(crd).await.unwrap();
    let store = async || {
        databases
            .patch("db7", json!({"spec": {"zone": "a"}}))
            .await
            .ok()
            .filter(|db| db["spec"]["zone"] == "a")
    };
    until("the field to be kept", store).await.unwrap();
    let (code, said) = plan(&harness, executable).await;
    assert_says!(
        said,
        "Change customresourcedefinitions",
        "loses the stored field spec.zone (database/db7 in"
    );
    assert_eq!(code, 3);
}
