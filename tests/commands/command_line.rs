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
        "fixture/plain.rs:"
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

/// Runs a program that has the flag or command `own`, such as "long image".
fn with_own(own: &str, arguments: &[&str]) -> (i32, String) {
    crate::outcome(fixture("plain").env("OWN", own).args(arguments))
}

#[test]
fn a_flag_or_command_with_a_name_of_the_sdks_stops_every_command() {
    for (own, yours, ours, fix) in [
        ("long namespace", "flag --namespace", "flag --namespace", "your flag"),
        ("long take-over", "flag --take-over", "flag --take-over", "your flag"),
        ("long version", "flag --version", "flag --version", "your flag"),
        ("alias webhooks", "flag --mine", "flag --webhooks", "your alias --webhooks"),
        ("short n", "flag --mine", "flag --namespace", "your short flag -n"),
        ("short h", "flag --mine", "flag --help", "your short flag -h"),
        ("short-alias A", "flag --mine", "flag --all-namespaces", "your short flag -A"),
        ("variable OPERATOR_SHARDS", "flag --mine", "flag --shards", "your variable OPERATOR_SH"),
        ("field context", "flag --mine", "flag --context", "your field `context`"),
        ("command migrate", "command `migrate`", "command `migrate`", "your command `migrate`"),
        ("command help", "command `help`", "command `help`", "your command `help`"),
        ("command-alias run", "command `mine`", "command `run`", "your alias `run`"),
        ("argument plan", "argument mine", "command `plan`", "its value `plan`"),
    ] {
        for arguments in [&[][..], &["handlers"]] {
            let (code, said) = with_own(own, arguments);
            assert_says!(
                said,
                format!("your {yours} clashes with the {ours} of the SDK; rename {fix}")
            );
            assert_eq!(code, 1);
        }
    }
}

#[test]
fn a_flag_that_clashes_with_one_commands_own_flag_stops_only_that_command() {
    for (own, typed, refused, ours) in [
        ("long image", "--image=x", &["manifests", "--image=op"][..], "flag --image"),
        ("long dry-run", "--dry-run=x", &["uninstall", "--help"], "flag --dry-run"),
        ("short o", "-ox", &["doctor"], "flag --output"),
        ("global dir", "--dir=x", &["crds", "--dir", "x"], "flag --dir"),
        ("argument x", "x", &["uninstall", "widget/a"], "argument KIND/NAME"),
    ] {
        for arguments in [&[typed][..], &["run", typed], &["rbac", typed]] {
            assert_eq!(with_own(own, arguments), (0, "got x\n".into()), "{arguments:?}");
        }
        assert_says!(with_own(own, &["--help"]).1, refused[0]);
        let (code, said) = with_own(own, refused);
        assert_says!(said, format!("clashes with the {ours} of the command `{}`; ", refused[0]));
        assert_eq!(code, 1);
    }
}

#[test]
fn a_programs_own_command_and_version_are_no_clash() {
    assert_eq!(with_own("command backup", &["backup"]), (0, "got backup\n".into()));
    assert_says!(with_own("version 7.1", &["--version"]).1, "7.1 (operator-runtime ");
}

#[test]
fn crds_and_manifests_agree_on_a_crd_that_is_added_with_the_programs_flags() {
    let program = |arguments: &[&str]| {
        let mut command = fixture("plain");
        command.env_remove("OPERATOR_HEALTH_ADDR").args(arguments);
        command.env("CRD", "HasPlain").env("LATE_CRD", "HasExternal");
        command
    };
    let printed_crds = |command: &mut std::process::Command| {
        let mut objects = documents(stdout(command).as_bytes());
        objects.retain(|object| object["kind"] == "CustomResourceDefinition");
        objects
    };
    let in_manifests = printed_crds(&mut program(&["manifests", "--image=op"]));
    assert_eq!(in_manifests.len(), 2);
    assert_eq!(printed_crds(&mut program(&["crds"])), in_manifests);
    assert_eq!(printed_crds(&mut program(&["crds", "--region=north"])), in_manifests);

    // `crds` does not ask for a required flag, and so cannot call the function that needs it.
    assert_eq!(printed_crds(program(&["crds"]).env("REQUIRED", "1")).len(), 1);
    let (code, said) =
        crate::outcome(program(&["manifests", "--image=op", "--token=x"]).env("REQUIRED", "1"));
    assert_says!(said, "call `.crd` before `cli_with`");
    assert_eq!(code, 1);
}

#[tokio::test]
async fn a_users_own_flags_reach_the_handlers() {
    let harness = harness!();
    let program =
        Program::start(fixture_in(&harness, "flags").args(["run", "--region", "north"])).await;
    program.until_logged("the region is north").await;
    assert_says!(program.until_logged("logged in").await, harness.user().name());
}

#[tokio::test]
async fn log_lines_carry_the_object_and_the_handler() {
    let harness = harness!();
    let mut program = Program::start(&mut fixture_in(&harness, "plain")).await;
    harness.create("text", json!({})).await;
    assert_says!(
        program.until_logged("handling").await,
        "kind=\"Widget\"",
        harness.namespace(),
        "name=\"text\"",
        "handler=\"copy/create\""
    );
    program.stop().await;

    let program = Program::spawn(fixture_in(&harness, "plain").args(["--log-format", "json"]));
    harness.create("json", json!({})).await;
    for message in ["handling", "succeeded"] {
        let line: Value = serde_json::from_str(&program.until_logged(message).await).unwrap();
        let fields = ["kind", "namespace", "name", "handler", "level"]
            .map(|field| line[field].as_str().unwrap());
        assert_eq!(fields, ["Widget", harness.namespace(), "json", "copy/create", "INFO"]);
    }
}

#[tokio::test]
async fn sigterm_lets_a_running_handler_finish_and_cancels_one_that_will_not() {
    let harness = harness!();
    let mut program =
        Program::start(fixture_in(&harness, "plain").args(["--grace-period", "8s"])).await;
    harness.create("hang", json!({"spec": {"mode": "hang", "size": 1}})).await;
    let first_key =
        program.until_logged("handling size 1").await.rsplit("key=").next().unwrap().to_owned();
    harness.create("slow", json!({"spec": {"mode": "slow", "size": 2}})).await;
    program.until_logged("handling size 2").await;
    program.stop().await;
    let slow = harness.widgets().get("slow").await.unwrap().unwrap();
    assert_eq!(record(&slow)["handlers"]["copy/create"]["done"], true);
    assert_says!(program.log(), "cancelling the handlers that still run");

    let mut program = Program::start(&mut fixture_in(&harness, "plain")).await;
    assert_says!(program.until_logged("handling size 1").await, first_key);
    program.interrupt();
    program.until_logged("stopping").await;
    program.interrupt();
    assert_eq!(program.exited().await.unwrap().code(), Some(130));
}

#[tokio::test]
async fn an_awkward_type_gives_a_crd_that_the_server_accepts_or_an_error_that_names_it() {
    let harness = harness!();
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
            harness.kubectl(&["create", "--dry-run=server", "-f", file.path().to_str().unwrap()]);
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
