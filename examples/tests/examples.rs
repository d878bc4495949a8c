//! Each example, as a binary, against a real API server.

#[path = "examples/database.rs"]
mod database;
#[path = "examples/explore.rs"]
mod explore;
#[path = "examples/fake_provider.rs"]
mod fake_provider;
#[path = "examples/fake_valkey.rs"]
mod fake_valkey;
#[path = "examples/plan.rs"]
mod plan;
#[path = "examples/uptime.rs"]
mod uptime;

use std::{collections::BTreeSet, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use operator_testkit::Audited;
use operator_tests::*;

const EXAMPLES: [&str; 8] = [
    env!("CARGO_BIN_EXE_admission"),
    env!("CARGO_BIN_EXE_backup-watcher"),
    env!("CARGO_BIN_EXE_database"),
    env!("CARGO_BIN_EXE_minimal"),
    env!("CARGO_BIN_EXE_namespace-manager"),
    env!("CARGO_BIN_EXE_secret-replicator"),
    env!("CARGO_BIN_EXE_uptime"),
    env!("CARGO_BIN_EXE_valkey"),
];

fn required_flags(executable: &str) -> &'static [&'static str] {
    if executable.ends_with("uptime") { &["--provider-url=http://127.0.0.1:1"] } else { &[] }
}

/// With an admission plugin that OpenShift has on, and that asks more of the generated rules.
async fn strict_plane() -> ControlPlane {
    let flag = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement";
    ControlPlane::builder().flag(flag).start().await.unwrap()
}

async fn shared_plane() -> &'static ControlPlane {
    static SHARED: tokio::sync::OnceCell<ControlPlane> = tokio::sync::OnceCell::const_new();
    SHARED.get_or_init(strict_plane).await
}

fn printed(executable: &str, arguments: &[&str]) -> Vec<u8> {
    let output = Command::new(executable).env_clear().args(arguments).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

/// The rules that `rbac` prints for these flags, by namespace.
fn generated_rules(executable: &str, flags: &[&str]) -> Vec<(Option<String>, Value)> {
    let objects = documents(&printed(executable, &[&["rbac"], flags].concat()));
    let roles = objects.into_iter().filter(|object| object["rules"].is_array());
    let rules: Vec<_> = roles
        .map(|role| {
            (role["metadata"]["namespace"].as_str().map(str::to_owned), role["rules"].clone())
        })
        .collect();
    assert!(!json!(rules).to_string().contains('*'));
    rules
}

/// The example with these flags, as a ServiceAccount that has its generated rules and no others.
async fn example(executable: &str, harness: &Harness, flags: &[&str]) -> Command {
    harness.user().allow(None, json!([])).await.unwrap();
    for (namespace, rules) in generated_rules(executable, flags) {
        harness.user().allow(namespace.as_deref(), rules).await.unwrap();
    }
    let mut command = Program::command(executable);
    command.env("KUBECONFIG", harness.user().kubeconfig()).args(flags);
    command
}

#[tokio::test]
async fn doctor_fails_and_names_any_single_verb_that_is_taken_away() {
    let harness = harness!(shared_plane().await);
    let executable = env!("CARGO_BIN_EXE_database");
    let flags = ["--install-crds", "--leader-elect", "--own-namespace", harness.namespace()];
    example(executable, &harness, &flags).await;
    let doctor = || {
        let mut command = Program::command(executable);
        let output = command
            .env("KUBECONFIG", harness.user().kubeconfig())
            .arg("doctor")
            .args(flags)
            .output()
            .unwrap();
        let said = String::from_utf8(output.stdout).unwrap();
        (
            output.status.code().unwrap(),
            said.lines()
                .filter(|line| line.starts_with("FAILED"))
                .map(str::to_owned)
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(doctor(), (0, Vec::new()));
    let mut tried = 0;
    for (namespace, rules) in generated_rules(executable, &flags) {
        for (index, rule) in rules.as_array().unwrap().iter().enumerate() {
            for verb in rule["verbs"].as_array().unwrap() {
                let mut fewer = rules.clone();
                fewer[index]["verbs"].as_array_mut().unwrap().retain(|other| other != verb);
                fewer.as_array_mut().unwrap().retain(|rule| rule["verbs"] != json!([]));
                harness.user().allow(namespace.as_deref(), fewer).await.unwrap();
                let (code, failed) = doctor();
                let resource = rule["resources"][0].as_str().unwrap();
                // The operator works without these.
                if resource.ends_with("/finalizers")
                    || ["servicemonitors", "podtemplates"].contains(&resource)
                {
                    assert_eq!((code, failed), (0, Vec::new()), "{verb} {resource}");
                    continue;
                }
                assert_eq!((code, failed.len()), (3, 1), "{verb} {resource}: {failed:?}");
                let (plural, subresource) =
                    resource.split_at(resource.find('/').unwrap_or(resource.len()));
                assert_says!(
                    failed[0],
                    format!(" {} {plural}", verb.as_str().unwrap()),
                    subresource
                );
                tried += 1;
            }
        }
        harness.user().allow(namespace.as_deref(), rules).await.unwrap();
    }
    assert!(tried > 25);
}

#[tokio::test]
async fn each_examples_manifests_pass_the_restricted_level_and_run_as_they_say() {
    let plane = Arc::new(strict_plane().await);
    let harness = harness!(plane.clone());
    let level = |mode: &str| format!("pod-security.kubernetes.io/{mode}=restricted");
    harness.kubectl(&[
        "label",
        "namespace",
        harness.namespace(),
        &level("enforce"),
        &level("warn"),
    ]);
    let file = harness.user().kubeconfig().with_extension("yaml");
    for executable in EXAMPLES {
        let mut arguments = vec![
            "manifests",
            "--image",
            "example.com/operator:1",
            "--own-namespace",
            harness.namespace(),
        ];
        arguments.extend(required_flags(executable));
        let yaml = printed(executable, &arguments);
        std::fs::write(&file, &yaml).unwrap();
        let applied = plane
            .kubectl()
            .unwrap()
            .args(["apply", "--warnings-as-errors", "--validate=strict", "-f"])
            .arg(&file)
            .output()
            .unwrap();
        assert!(
            applied.status.success() && applied.stderr.is_empty(),
            "{}",
            String::from_utf8_lossy(&applied.stderr)
        );
        let deployment = documents(&yaml).pop().unwrap();
        let pod = &deployment["spec"]["template"]["spec"];
        let name = deployment["metadata"]["name"].as_str().unwrap();
        // The level is enforced on pods alone, and nothing here makes them.
        harness
            .at("/api/v1/namespaces/NS/pods")
            .create(json!({"metadata": {"name": name}, "spec": pod}))
            .await
            .unwrap();
        assert_eq!(deployment["spec"]["replicas"], 2);

        // In a pod's place: its account, its namespace and its arguments.
        let token =
            harness.kubectl(&["create", "token", pod["serviceAccountName"].as_str().unwrap()]);
        let mut kubeconfig = plane.kubeconfig_with(json!({"token": token.trim()}));
        kubeconfig["contexts"][0]["context"]["namespace"] = json!(harness.namespace());
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        let container = &pod["containers"][0];
        let mut command = Program::command(executable);
        command.env("KUBECONFIG", &file).env("OPERATOR_WEBHOOK_ADDR", free_address().to_string());
        let mut program =
            Program::spawn(command.args(
                container["args"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap()),
            ));
        program.until_logged("took the Lease").await;
        let has_webhooks = executable.ends_with("admission");
        assert_eq!(
            container["readinessProbe"]["httpGet"]["path"],
            if has_webhooks { "/readyz/webhooks" } else { "/readyz" }
        );
        if !executable.ends_with("backup-watcher") {
            program.until_health("/readyz", 200, "").await;
        }
        program.stop().await;
        let account = format!("system:serviceaccount:{}:{name}", harness.namespace());
        // The server may refuse the first requests, before it has read the new roles.
        let requests = plane.requests_by(&account);
        let elected = requests.iter().position(|request| {
            request.resource == "leases" && request.is_write() && request.code < 300
        });
        let refused: Vec<_> =
            requests[elected.unwrap()..].iter().filter(|request| request.code == 403).collect();
        assert!(refused.is_empty(), "{refused:?}\n{}", program.log());
    }
}

#[test]
fn the_short_examples_stay_short() {
    assert!(include_str!("../minimal.rs").lines().count() <= 15);
    assert!(include_str!("../secret-replicator.rs").lines().count() <= 80);
    // Much of this example is JSON that is wrapped by hand, so its lines say little about its size.
    let database = include_str!("../database.rs");
    assert!(database.chars().filter(|c| !c.is_whitespace()).count() <= 9479);
}

#[tokio::test]
async fn the_committed_crds_are_what_the_binaries_print_and_kubectl_accepts_them() {
    // On the shared one, another test may create a CRD between kubectl's read and its write.
    let plane = Arc::new(strict_plane().await);
    let harness = harness!(plane.clone());
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("crds");
    for (executable, file) in [
        (env!("CARGO_BIN_EXE_admission"), "queues"),
        (env!("CARGO_BIN_EXE_database"), "databases"),
        (env!("CARGO_BIN_EXE_secret-replicator"), "secretreplicas"),
        (env!("CARGO_BIN_EXE_uptime"), "uptimechecks"),
    ] {
        let printed = Program::command(executable).arg("crds").output().unwrap().stdout;
        let committed = std::fs::read(folder.join(format!("{file}.example.com.yaml"))).unwrap();
        assert!(documents(&printed) == documents(&committed), "run `cargo xtask crds`");
        let mut check = Program::command(executable);
        let check = check.args(["crds", "--check", "--dir"]).arg(&folder).status().unwrap();
        assert!(check.success(), "run `cargo xtask crds`");
    }
    let mut elsewhere = Program::command(env!("CARGO_BIN_EXE_admission"));
    let printed =
        elsewhere.args(["crds", "--webhook-service", "ops/queues"]).output().unwrap().stdout;
    assert_says!(String::from_utf8(printed).unwrap(), "namespace: ops");
    harness.kubectl(&["apply", "--dry-run=server", "-f", folder.to_str().unwrap()]);
}

#[tokio::test]
async fn minimal_greets() {
    let harness = harness!(shared_plane().await);
    let _program = Program::start(
        &mut example(env!("CARGO_BIN_EXE_minimal"), &harness, &["-n", harness.namespace()]).await,
    )
    .await;
    let maps = harness.at("/api/v1/namespaces/NS/configmaps");
    maps.create(json!({"metadata": {"name": "world", "labels": {"greet": ""}}})).await.unwrap();
    maps.until("world", |map| map["metadata"]["annotations"]["greeting"] == "Hello, world")
        .await
        .unwrap();
    harness.until_event("Greeted").await;
}

#[tokio::test]
async fn backup_watcher_logs_in_by_plugin_waits_for_velero_and_reports_a_failed_backup() {
    let harness = harness!(shared_plane().await);
    let credential = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"token": harness.user().token()},
    });
    let kubeconfig = harness.user().kubeconfig().with_extension("exec");
    std::fs::write(
        &kubeconfig,
        harness
            .plane()
            .kubeconfig_with(json!({"exec": {"command": "echo", "args": [credential.to_string()]}}))
            .to_string(),
    )
    .unwrap();
    let program = Program::spawn(
        example(env!("CARGO_BIN_EXE_backup-watcher"), &harness, &[])
            .await
            .env("KUBECONFIG", kubeconfig),
    );
    program.until_logged("waiting for its CRD").await;
    harness
        .install(crd("Backup", json!({"group": "velero.io"}), json!({"subresources": null})))
        .await;
    let backups = harness.at("/apis/velero.io/v1/namespaces/NS/backups");
    backups
        .create(json!({
            "apiVersion": "velero.io/v1",
            "kind": "Backup",
            "metadata": {"name": "nightly"},
        }))
        .await
        .unwrap();
    program.until_logged("following the backup nightly").await;
    backups.patch("nightly", json!({"status": {"phase": "PartiallyFailed"}})).await.unwrap();
    harness.until_event("BackupFailed").await;
}

#[tokio::test]
async fn namespace_manager_restores_a_deleted_account_and_says_so_on_the_namespace() {
    let plane = Arc::new(strict_plane().await);
    let harness = harness!(plane.clone());
    let program =
        Program::start(&mut example(env!("CARGO_BIN_EXE_namespace-manager"), &harness, &[]).await)
            .await;
    harness
        .at("/api/v1/namespaces")
        .until(harness.namespace(), |namespace| {
            namespace["metadata"]["annotations"]["namespaces.example.com/provided"] == "true"
        })
        .await
        .unwrap();
    let accounts = harness.at("/api/v1/namespaces/NS/serviceaccounts");
    accounts.delete("deployer").await.unwrap();
    accounts.until("deployer", |_| true).await.unwrap();
    let shown = async || {
        Some(harness.kubectl(&[
            "events",
            "-n",
            "default",
            "--for",
            &format!("namespace/{}", harness.namespace()),
        ]))
        .filter(|shown| shown.contains("AccountRestored"))
    };
    until("the event", shown).await.unwrap();
    assert_eq!(program.complaints(), [""; 0]);
}

/// Waits until the operator has opened each of its watches anew. By then the old watches have
/// delivered everything that happened before this call.
async fn until_each_watch_is_renewed(harness: &Harness) {
    let earlier = harness.requests().await;
    until("each watch to be renewed", async || {
        let requests = harness.requests().await;
        let renewed = watches_in(&requests[earlier.len()..]);
        (renewed == watches_in(&earlier)).then_some(())
    })
    .await
    .unwrap();
}

/// Each watch as its resource, and whether it has a label selector.
fn watches_in(requests: &[Audited]) -> BTreeSet<(&str, bool)> {
    let watches = requests.iter().filter(|request| request.verb == "watch" && request.code == 200);
    watches.map(|watch| (&*watch.resource, watch.uri.contains("labelSelector"))).collect()
}

#[tokio::test]
async fn secret_replicator_keeps_200_namespaces_right_and_then_rests() {
    let plane = Arc::new(strict_plane().await);
    let harness = harness!(plane.clone());
    let namespaces = harness.at("/api/v1/namespaces");
    let sources = harness.at("/api/v1/namespaces/NS/secrets");
    let add = async |n: usize| {
        drop(
            namespaces
                .create(
                    json!({"metadata": {"name": format!("team-{n}"), "labels": {"team": "yes"}}}),
                )
                .await
                .unwrap(),
        )
    };
    for n in 0..200 {
        add(n).await;
    }
    sources
        .create(json!({
            "metadata": {"name": "registry"},
            "stringData": {"key": "first-marker", "old": "first-marker"},
        }))
        .await
        .unwrap();
    let program = Program::start(
        example(env!("CARGO_BIN_EXE_secret-replicator"), &harness, &["--install-crds"])
            .await
            .env("RUST_LOG", "debug"),
    )
    .await;
    let replicas = harness.at("/apis/example.com/v1/secretreplicas");
    let spec = json!({
        "sourceNamespace": harness.namespace(),
        "sourceName": "registry",
        "matchLabels": {"team": "yes"},
    });
    replicas
        .create(json!({
            "apiVersion": "example.com/v1",
            "kind": "SecretReplica",
            "metadata": {"name": "registry"},
            "spec": spec,
        }))
        .await
        .unwrap();
    let all = harness.at("/api/v1/secrets");
    let until_right = async |wanted: Vec<usize>| {
        let data = sources.get("registry").await.unwrap().unwrap()["data"].take();
        until_none_left("the copies", async || {
            let copies: Vec<_> = all
                .list()
                .await
                .unwrap()
                .into_iter()
                .filter(|secret| secret["metadata"]["namespace"] != harness.namespace())
                .collect();
            let is_there = |n: &usize| {
                copies.iter().any(|copy| {
                    copy["metadata"]["namespace"] == format!("team-{n}") && copy["data"] == data
                })
            };
            let right = wanted.iter().filter(|n| is_there(n)).count();
            let missing = wanted.len() - right;
            let surplus = copies.len().saturating_sub(wanted.len());
            missing + surplus
        })
        .await
        .unwrap();
        replicas
            .until("registry", |replica| replica["status"]["copies"] == wanted.len())
            .await
            .unwrap();
    };
    until_right((0..200).collect()).await;

    sources
        .patch("registry", json!({"data": {"old": null}, "stringData": {"key": "second-marker"}}))
        .await
        .unwrap();
    add(200).await;
    namespaces.delete("team-0").await.unwrap();
    namespaces.patch("team-1", json!({"metadata": {"labels": {"team": null}}})).await.unwrap();
    until_right((2..=200).collect()).await;

    let copies_in = |n: usize| harness.at(&format!("/api/v1/namespaces/team-{n}/secrets"));
    copies_in(2).patch("registry", json!({"stringData": {"key": "tampered"}})).await.unwrap();
    copies_in(3)
        .patch("registry", json!({"metadata": {"labels": null}, "data": null}))
        .await
        .unwrap();
    copies_in(4).delete("registry").await.unwrap();
    until_right((2..=200).collect()).await;

    let runs = || program.log().matches("replicate/reconcile").count();
    program.until_idle("secretreplicas.example.com").await;
    let before = runs();
    assert!(before > 0);
    let writes = harness.writes().await.len();
    namespaces.create(json!({"metadata": {"name": "unrelated"}})).await.unwrap();
    sources.create(json!({"metadata": {"name": "unrelated"}})).await.unwrap();
    until_each_watch_is_renewed(&harness).await;
    assert_eq!(runs(), before, "an unrelated object woke it");
    assert_eq!(harness.writes().await.len(), writes);

    let objects = [all.list().await.unwrap(), replicas.list().await.unwrap()].concat();
    let annotations: Vec<_> =
        objects.iter().map(|object| &object["metadata"]["annotations"]).collect();
    let written = format!(
        "{} {} {}",
        json!(annotations),
        json!(harness.at("/api/v1/events").list().await.unwrap()),
        program.log()
    );
    for value in ["first-marker", "second-marker"] {
        assert!(!written.contains(value) && !written.contains(&BASE64_STANDARD.encode(value)));
    }
}

#[tokio::test]
async fn secret_replicator_removes_the_copies_of_a_deleted_source_but_not_of_an_unreadable_one() {
    let plane = Arc::new(strict_plane().await);
    let harness = harness!(plane.clone());
    let executable = env!("CARGO_BIN_EXE_secret-replicator");
    let sources = harness.at("/api/v1/namespaces/NS/secrets");
    let copies = harness.at("/api/v1/namespaces/default/secrets");
    let replicas = harness.at("/apis/example.com/v1/secretreplicas");
    let source = json!({"metadata": {"name": "registry"}, "stringData": {"key": "value"}});
    sources.create(source.clone()).await.unwrap();
    let mut command = example(executable, &harness, &["--install-crds"]).await;
    let program = Program::start(&mut command).await;
    let replica = json!({
        "apiVersion": "example.com/v1",
        "kind": "SecretReplica",
        "metadata": {"name": "registry"},
        "spec": {
            "sourceNamespace": harness.namespace(),
            "sourceName": "registry",
            "matchLabels": {"kubernetes.io/metadata.name": "default"},
        },
    });
    replicas.create(replica).await.unwrap();
    let until_status = async |count: u32, text: &str| {
        let is_reached = |replica: &Value| {
            replica["status"]["copies"] == count
                && replica["status"]["conditions"].to_string().contains(text)
        };
        replicas.until("registry", is_reached).await.unwrap();
    };
    until_status(1, "True").await;

    sources.delete("registry").await.unwrap();
    copies.until_gone("registry").await.unwrap();
    until_status(0, "registry does not exist").await;
    sources.create(source.clone()).await.unwrap();
    until_status(1, "True").await;

    // The operator misses a deletion, and finds a source of another type, which is immutable.
    drop(program);
    sources.delete("registry").await.unwrap();
    let mut retyped = source;
    retyped["type"] = json!("example.com/token");
    sources.create(retyped).await.unwrap();
    let _program = Program::start(&mut command).await;
    let copy = copies.until("registry", |copy| copy["type"] == "example.com/token").await.unwrap();

    let verbs = ["list", "watch", "create", "patch", "update", "delete"];
    let all_but_get = json!([
        {"apiGroups": ["", "events.k8s.io"], "resources": ["*"], "verbs": verbs},
        {"apiGroups": ["example.com"], "resources": ["*"], "verbs": ["*"]},
    ]);
    harness.user().allow(None, all_but_get).await.unwrap();
    sources.patch("registry", json!({"stringData": {"key": "unreadable"}})).await.unwrap();
    until_status(1, "cannot read").await;
    let kept = copies.get("registry").await.unwrap().unwrap();
    assert_eq!(kept["metadata"]["uid"], copy["metadata"]["uid"]);
}

#[tokio::test]
async fn admission_defaults_denies_warns_and_converts_through_kubectl() {
    let plane = Arc::new(strict_plane().await);
    let harness = harness!(plane.clone());
    harness.kubectl(&[
        "apply",
        "-f",
        concat!(env!("CARGO_MANIFEST_DIR"), "/crds/queues.example.com.yaml"),
    ]);
    let flags = ["--install-crds", "--webhook-url", &format!("https://{}", free_address())];
    let mut command = example(env!("CARGO_BIN_EXE_admission"), &harness, &flags).await;
    let mut program = Program::start(&mut command).await;
    let apply = |version: &str, name: &str, spec: Value, flag: &str| {
        let file = harness.user().kubeconfig().with_extension("json");
        let queue = json!({
            "apiVersion": format!("example.com/{version}"),
            "kind": "Queue",
            "metadata": {"name": name, "labels": {"a": "b"}},
            "spec": spec,
        });
        std::fs::write(&file, queue.to_string()).unwrap();
        let output =
            plane.kubectl().unwrap().args(["apply", flag, "-f"]).arg(file).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let read = |version: &str, name: &str| -> Value {
        serde_json::from_str(&harness.kubectl(&[
            "get",
            "-n",
            "default",
            &format!("queues.{version}.example.com"),
            name,
            "-o",
            "json",
        ]))
        .unwrap()
    };
    let is_denied = async || {
        apply("v1", "even", json!({"engine": "nats", "replicas": 2}), "--dry-run=server")
            .contains("spec.replicas must be odd")
            .then_some(())
    };
    until("a denial", is_denied).await.unwrap();

    assert_says!(
        apply("v1", "lone", json!({"engine": "nats", "replicas": 1}), "--dry-run=server"),
        "Warning: one replica would survive"
    );
    assert_says!(
        apply("v1", "lone", json!({"engine": "nats", "replicas": 1}), "--dry-run=none"),
        "Warning: one replica survives",
        "created"
    );
    assert_says!(
        apply("v1", "lone", json!({"engine": "kafka", "replicas": 1}), "--dry-run=none"),
        "keep-engine.queues",
        "spec.engine must stay nats"
    );
    assert_eq!(read("v1alpha1", "lone")["spec"], json!({"backend": "nats", "copies": 1}));

    assert_says!(
        apply("v1alpha1", "old", json!({"backend": "redis"}), "--dry-run=none"),
        "created"
    );
    let old = read("v1", "old");
    assert_eq!(
        (&old["spec"], &old["metadata"]["labels"]),
        (&json!({"engine": "redis", "replicas": 3}), &json!({"a": "b"}))
    );
    assert_eq!(program.complaints(), [""; 0]);
    program.stop().await;
    assert_eq!(
        harness.kubectl(&[
            "get",
            "validatingwebhookconfigurations,mutatingwebhookconfigurations",
            "-o",
            "name"
        ]),
        ""
    );

    let deployed = json!({"url": null, "service": {"namespace": "operators", "name": "queues"}});
    let crds = harness.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
    let before = crds
        .patch(
            "queues.example.com",
            json!({"spec": {"conversion": {"webhook": {"clientConfig": deployed}}}}),
        )
        .await
        .unwrap();
    assert_says!(
        Program::failure(&mut command).await,
        "the Service operators/queues",
        "a local run does not replace"
    );
    assert_eq!(crds.get("queues.example.com").await.unwrap().unwrap()["spec"], before["spec"]);
}
