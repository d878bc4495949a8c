//! What `chart` and `manifests --dir` write, with no cluster.

use std::{fs, path::Path, process::Command};

use operator_tests::*;

use crate::{fixture, outcome};

pub fn generate(modules: &str, command: &str, folder: &Path, flags: &[&str]) -> Command {
    let mut program = fixture(modules);
    program
        .env_remove("OPERATOR_HEALTH_ADDR")
        .args([command, "--image=example.com:5000/op:1", "--dir"])
        .arg(folder)
        .args(flags);
    program
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}:\n{out}{err}");
    out
}

pub fn helm(package: &str, home: &Path) -> Command {
    let mut helm = Command::new(tool(package, "helm"));
    helm.env_clear().env("HOME", home);
    helm
}

/// In one order, and without what a chart must have otherwise.
fn comparable(yaml: &str) -> Vec<Value> {
    let yaml = yaml.replace(":watched", "").replace(":events", "");
    let mut objects = documents(yaml.as_bytes());
    objects.retain(Value::is_object);
    for object in &mut objects {
        operator_core::json::patch::merge(
            object,
            &json!({"metadata": {"annotations": {"helm.sh/resource-policy": null}}}),
        );
        if let Some(Value::Array(arguments)) =
            object.pointer_mut("/spec/template/spec/containers/0/args")
        {
            arguments.sort_by_key(Value::to_string);
        }
    }
    objects.sort_by_key(|it| {
        json!([it["kind"], it["metadata"]["name"], it["metadata"]["namespace"]]).to_string()
    });
    objects
}

#[test]
fn the_chart_renders_what_manifests_prints() {
    let text = "--region={{ .Values.image }} {{{ $(A) \"b\"\n---\nc: d";
    let monitored = ["--service-monitor", "--prometheus-rule", "--no-run-as-user"];
    // The flags of both commands, the chart's values, and the flags that mean the same.
    let cases: [(&str, &[&str], &str, &[&str]); 7] = [
        ("shipped", &[text], "replicaCount=2", &[]),
        ("shipped", &["--webhooks=static"], "watchNamespaces={a,no}", &["-n", "a,no"]),
        ("shipped", &["--webhooks=static", "-n", "team-*"], "replicaCount=0", &["--replicas=0"]),
        (
            "shipped",
            &[],
            "serviceMonitor.enabled=true,prometheusRule.enabled=true,runAsUser=null",
            &monitored,
        ),
        (
            "shipped",
            &["--webhooks=off", "--namespace-selector=team"],
            "watchNamespaces={a}",
            &["-n", "a"],
        ),
        ("declaring", &["-n", "a,b", "--shards=4"], "crds.enabled=true", &[]),
        ("rods::v2,rods::both", &["--webhooks=static"], "crds.enabled=true", &[]),
    ];
    for (modules, flags, values, same) in cases {
        let folder = tempfile::tempdir().unwrap();
        let chart = folder.path().join("chart");
        succeed(&mut generate(modules, "chart", &chart, flags));
        let mut manifests = fixture(modules);
        manifests.env_remove("OPERATOR_HEALTH_ADDR").args([
            "manifests",
            "--image=example.com:5000/op:1",
            "--own-namespace=123",
        ]);
        let printed = comparable(&succeed(manifests.args(flags).args(same)));
        for package in HELMS {
            let helm = |command| {
                succeed(
                    helm(package, folder.path())
                        .args(command)
                        .arg(&chart)
                        .args(["-n", "123", "--set", values]),
                )
            };
            helm(["lint", "--strict"]);
            assert_eq!(comparable(&helm(["template", "op"])), printed, "{modules} {flags:?}");
        }
    }
}

#[test]
fn values_reach_the_pod_as_text_and_wrong_ones_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (chart, file) = (folder.path().join("chart"), folder.path().join("values.json"));
    succeed(&mut generate("shipped", "chart", &chart, &["--webhooks=static"]));
    for package in HELMS {
        let render = |values: &Value| {
            fs::write(&file, values.to_string()).unwrap();
            outcome(
                helm(package, folder.path())
                    .args(["template", "op"])
                    .arg(&chart)
                    .arg("-f")
                    .arg(&file),
            )
        };
        let values = json!({
            "image": {
                "digest": "sha256:ab",
                "pullPolicy": "Never",
            }, "imagePullSecrets": [{"name": "pull"}],
            "nodeSelector": {"a": "no"}, "tolerations": [
                {"operator": "Exists"},
            ], "affinity": {"nodeAffinity": {}},
            "podAnnotations": {
                "b": "{{ c }}\nd: e",
            }, "resources": {"limits": {"cpu": 1}}, "runAsUser": 1000660000,
            "podLabels": {"team": "1"}, "priorityClassName": "high",
            "extraArgs": ["--region=#1"], "extraEnv": [{"name": "A", "value": "1"}],
            "extraVolumes": [{"name": "tmp", "emptyDir": {}}], "extraVolumeMounts": [
                {"name": "tmp", "mountPath": "/tmp"},
            ],
        });
        let deployment = documents(render(&values).1.as_bytes())
            .into_iter()
            .find(|it| it["kind"] == "Deployment")
            .unwrap();
        let pod = &deployment["spec"]["template"];
        let container = &pod["spec"]["containers"][0];
        for key in
            ["imagePullSecrets", "nodeSelector", "tolerations", "affinity", "priorityClassName"]
        {
            assert_eq!(pod["spec"][key], values[key]);
        }
        let last = |list: &Value| json!([list.as_array().unwrap().last()]);
        assert_eq!(
            [
                &container["args"],
                &container["env"],
                &container["volumeMounts"],
                &pod["spec"]["volumes"]
            ]
            .map(last),
            ["extraArgs", "extraEnv", "extraVolumeMounts", "extraVolumes"]
                .map(|key| values[key].clone())
        );
        assert_eq!(
            pod["metadata"]["labels"],
            json!({"app.kubernetes.io/name": OPERATOR, "team": "1"})
        );
        assert_eq!(pod["spec"]["volumes"][0]["name"], "webhook-cert");
        assert_eq!(pod["metadata"]["annotations"]["b"], values["podAnnotations"]["b"]);
        assert_eq!(pod["spec"]["securityContext"]["runAsUser"], values["runAsUser"]);
        assert_eq!(
            json!([
                container["image"],
                container["imagePullPolicy"],
                container["resources"]["limits"]
            ]),
            json!(["example.com:5000/op:1@sha256:ab", "Never", {"cpu": 1}])
        );

        for (wrong, named) in [
            (json!({"replicas": 1}), "replicas"),
            (json!({"prometheusRule": {"enabled": true}}), "serviceMonitor"),
            (json!({"replicaCount": "2"}), "replicaCount"),
            (json!({"image": {"tag": 1.1}}), "tag"),
            (json!({"resources": {"limit": {}}}), "limit"),
            (json!({"watchNamespaces": ["a b"]}), "watchNamespaces"),
            (json!({"extraEnv": [{"name": "A", "value": 1}]}), "value"),
        ] {
            let (code, said) = render(&wrong);
            assert_says!(said, "schema", named);
            assert_eq!(code, 1);
        }
    }
}

#[test]
fn a_tag_of_digits_is_taken_unless_yaml_may_have_changed_it() {
    let folder = tempfile::tempdir().unwrap();
    let chart = folder.path().join("chart");
    let file = folder.path().join("values.yaml");
    succeed(&mut generate("plain", "chart", &chart, &[]));
    for package in HELMS {
        let render = |flags: &[&str]| {
            outcome(helm(package, folder.path()).args(["template", "op"]).arg(&chart).args(flags)).1
        };
        let render_file = |tag: &str| {
            fs::write(&file, format!("image: {{tag: {tag}}}")).unwrap();
            render(&["-f", file.to_str().unwrap()])
        };
        for tag in ["1234567", "7", "0123456"] {
            assert_says!(render(&["--set", &format!("image.tag={tag}")]), format!("/op:{tag}\""));
        }
        assert_says!(render_file("'0123456'"), "/op:0123456\"");
        for tag in ["0123456", "12345e2", "1234567", "1.0"] {
            assert_says!(render_file(tag), "image.tag in quotes", "--set-string", "--reuse-values");
        }
    }
}

fn print_manifests(flags: &[&str]) -> (i32, String) {
    let mut command = fixture("plain");
    outcome(
        command.env_remove("OPERATOR_HEALTH_ADDR").args(["manifests", "--image=op"]).args(flags),
    )
}

fn object_of_kind(yaml: &str, kind: &str) -> Value {
    documents(yaml.as_bytes()).into_iter().find(|object| object["kind"] == kind).unwrap()
}

#[test]
fn without_an_election_no_two_pods_run_at_once() {
    const OFF: &str = "--leader-elect=false";
    let assert_runs_alone = |yaml: &str| {
        let spec = &object_of_kind(yaml, "Deployment")["spec"];
        assert_eq!(spec["replicas"], 1);
        assert_eq!(spec["strategy"], json!({"type": "Recreate"}));
    };
    assert_runs_alone(&print_manifests(&[OFF]).1);
    let (code, said) = print_manifests(&[OFF, "--replicas=2"]);
    assert_says!(said, "without an election", "--replicas");
    assert_ne!(code, 0);
    let sharded = print_manifests(&[OFF, "--shards=2"]).1;
    assert_eq!(object_of_kind(&sharded, "Deployment")["spec"]["replicas"], 2);

    let folder = tempfile::tempdir().unwrap();
    let chart = folder.path().join("chart");
    succeed(&mut generate("plain", "chart", &chart, &[OFF]));
    for package in HELMS {
        let render = |flags: &[&str]| {
            outcome(helm(package, folder.path()).args(["template", "op"]).arg(&chart).args(flags)).1
        };
        assert_runs_alone(&render(&[]));
        assert_says!(render(&["--set", "replicaCount=2"]), "schema", "replicaCount");
    }
}

/// After a rollback of the image alone, an earlier release gets these arguments.
#[test]
fn the_flag_for_the_election_is_written_without_a_value() {
    for flags in [&[][..], &["--leader-elect"], &["--leader-elect=yes"]] {
        let deployment = object_of_kind(&print_manifests(flags).1, "Deployment");
        let container = &deployment["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(container["args"], json!(["--leader-elect"]));
    }
}

#[test]
fn an_alert_fires_when_no_pod_of_this_installation_runs() {
    let (_, yaml) = print_manifests(&["--service-monitor", "--prometheus-rule"]);
    let rule = &object_of_kind(&yaml, "PrometheusRule")["spec"]["groups"][0]["rules"][0];
    let series = r#"operator_shards{job="test-example-com-metrics",namespace="default"}"#;
    assert_eq!(rule["expr"], format!("absent({series})"));
}

#[test]
fn a_folder_keeps_each_file_that_the_command_did_not_write() {
    for (command, index, service) in [
        ("manifests", "kustomization.yaml", "service-test-example-com.yaml"),
        ("chart", "values.schema.json", "templates/service-test-example-com.yaml"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let run = |flags: &[&str]| outcome(&mut generate("shipped", command, folder.path(), flags));
        let (index, service) = (folder.path().join(index), folder.path().join(service));
        fs::write(&index, "mine").unwrap();
        assert_says!(run(&[]).1, index.display(), "was not written by this command", "renamed");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert_eq!(fs::read_to_string(&index).unwrap(), "mine");

        fs::remove_file(&index).unwrap();
        assert_eq!([run(&["--check"]).0, run(&[]).0, run(&["--check"]).0], [3, 0, 0]);
        let copy = service.with_file_name("my-service.yaml");
        fs::copy(&service, &copy).unwrap();
        assert_says!(
            run(&["--webhooks=off", "--check"]).1,
            format!("{} is not up to date", service.display())
        );
        assert!(service.exists());
        assert_eq!(run(&["--webhooks=off"]).0, 0);
        assert!(copy.exists() && !service.exists());
    }
}

#[test]
fn crds_replaces_only_its_own_files_and_removes_none() {
    let folder = tempfile::tempdir().unwrap();
    let crds = |flags: &[&str]| {
        outcome(fixture("shipped").args(["crds", "--dir"]).arg(folder.path()).args(flags))
    };
    assert_eq!([crds(&["--check"]).0, crds(&[]).0, crds(&["--check"]).0], [3, 0, 0]);
    let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap();
    let generated = fs::read_to_string(file.path()).unwrap();

    // The command wrote this file for a CRD that the operator has since dropped.
    let dropped = folder.path().join("pails.example.com.yaml");
    let name = file.file_name().into_string().unwrap();
    fs::write(&dropped, generated.replace(&name, "pails.example.com.yaml")).unwrap();
    fs::write(file.path(), format!("{generated}edited: true\n")).unwrap();
    assert_eq!(crds(&[]).0, 0);
    assert_eq!(fs::read_to_string(file.path()).unwrap(), generated);
    assert!(dropped.exists());

    fs::write(file.path(), "mine").unwrap();
    assert_says!(crds(&[]).1, name, "was not written by this command");
    assert_eq!(fs::read_to_string(file.path()).unwrap(), "mine");
}

#[test]
fn flags_that_cannot_work_together_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    for (modules, command, flags, says) in [
        ("shipped", "chart", &["--install-crds"][..], "Helm installs"),
        ("shipped", "chart", &["--region=each-watched-namespace"], "reserves"),
        ("shipped", "chart", &["--take-over"], "local run"),
        ("shipped", "manifests", &["--prometheus-rule"], "--service-monitor"),
        ("rods::v2,rods::both", "manifests", &["--webhooks=off"], "no pod would convert"),
        (
            "rods::v2,rods::both",
            "manifests",
            &["--webhooks=static", "--install-crds"],
            "would break",
        ),
    ] {
        assert_says!(outcome(&mut generate(modules, command, folder.path(), flags)).1, says);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
