//! `.cli()`: commands, flags, logs and signals.

use operator_tests::*;

use crate::{fixture, fixture_in};

fn stdout(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn handlers_are_listed_with_no_cluster() {
    assert_says!(
        stdout(fixture("plain,flags").arg("handlers")),
        "widgets.test.example.com/v1",
        "copy/update/spec.size",
        "labels: app=db",
        "fixture.rs:"
    );
}

#[tokio::test]
async fn a_wrong_flag_or_variable_names_the_cause() {
    for (arguments, says) in [
        (&["--namespce", "a"][..], "--namespace"),
        (&["--give-up-after", "5"], "write a number and a unit"),
        (&["run", "--health-addr", "8080"], "a host and a port"),
        (&["--events", "some"], "all, warnings or none"),
        (&["-A", "-n", "a"], "contradict"),
        (&["-n", ""], "not a namespace"),
        (&["--concurrency", "0"], "must be from 1"),
        (&["crds"], "has no CRD"),
        (&["-n", "a", "inspect"], "Flags go after the command"),
    ] {
        assert_says!(Program::failure(fixture("plain").args(arguments)).await, says);
    }
    assert_says!(
        Program::failure(fixture("plain").env("OPERATOR_LOG_FORMAT", "xml")).await,
        "--log-format",
        "json"
    );
}

#[tokio::test]
async fn a_users_own_flags_reach_the_handlers() {
    let scene = scene!();
    let program =
        Program::start(fixture_in(&scene, "flags").args(["run", "--region", "north"])).await;
    program.until_logged("the region is north").await;
    assert_says!(program.until_logged("logged in").await, scene.user.name());
}

#[tokio::test]
async fn log_lines_carry_the_object_and_the_handler() {
    let scene = scene!();
    let mut program = Program::start(&mut fixture_in(&scene, "plain")).await;
    scene.create("text", json!({})).await;
    assert_says!(
        program.until_logged("handling").await,
        "kind=\"Widget\"",
        scene.namespace,
        "name=\"text\"",
        "handler=\"copy/create\""
    );
    program.stop().await;

    let program = Program::spawn(fixture_in(&scene, "plain").args(["--log-format", "json"]));
    scene.create("json", json!({})).await;
    for message in ["handling", "succeeded"] {
        let line: Value = serde_json::from_str(&program.until_logged(message).await).unwrap();
        let fields = ["kind", "namespace", "name", "handler", "level"]
            .map(|field| line[field].as_str().unwrap());
        assert_eq!(fields, ["Widget", &scene.namespace, "json", "copy/create", "INFO"]);
    }
}

#[tokio::test]
async fn sigterm_lets_a_running_handler_finish_and_cancels_one_that_will_not() {
    let scene = scene!();
    let mut program =
        Program::start(fixture_in(&scene, "plain").args(["--grace-period", "8s"])).await;
    scene.create("hang", json!({"spec": {"mode": "hang", "size": 1}})).await;
    let first_key =
        program.until_logged("handling size 1").await.rsplit("key=").next().unwrap().to_owned();
    scene.create("slow", json!({"spec": {"mode": "slow", "size": 2}})).await;
    program.until_logged("handling size 2").await;
    program.stop().await;
    assert_eq!(
        record(&scene.widgets.get("slow").await.unwrap().unwrap())["handlers"]["copy/create"]["done"],
        true
    );
    assert_says!(program.log(), "cancelling the handlers that still run");

    let mut program = Program::start(&mut fixture_in(&scene, "plain")).await;
    assert_says!(program.until_logged("handling size 1").await, first_key);
    program.interrupt();
    program.until_logged("stopping").await;
    program.interrupt();
    assert_eq!(program.exited().await.unwrap().code(), Some(130));
}

#[tokio::test]
async fn an_awkward_type_gives_a_crd_that_the_server_accepts_or_an_error_that_names_it() {
    let scene = scene!();
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut refused = Vec::new();
    let kinds = "Plain External Mixed Internal Adjacent Structs Scalars Tree Flattened Strict Map \
                 NumberedMap Set Tuple Quantity Port Json";
    for kind in kinds.split(' ') {
        let output =
            fixture("plain").env("CRD", format!("Has{kind}")).arg("crds").output().unwrap();
        let complaint = String::from_utf8(output.stderr).unwrap();
        if output.status.success() {
            std::fs::write(&file, output.stdout).unwrap();
            scene.kubectl(&["create", "--dry-run=server", "-f", file.path().to_str().unwrap()]);
        } else {
            assert!(
                complaint.starts_with(&format!("error: `Has{kind}` has no CRD"))
                    && !complaint.contains("panic"),
                "{complaint}"
            );
            refused.push(kind);
        }
    }
    assert_eq!(
        refused,
        ["Mixed", "Internal", "Adjacent", "Scalars", "Tree", "Flattened", "NumberedMap", "Tuple"]
    );
}
