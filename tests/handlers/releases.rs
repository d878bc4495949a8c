//! No edit is lost between two releases of an operator, and a new release tries parked handlers.

use std::process::Command;

use operator_tests::*;

const KEY: &str = "sixteen bytes or more";
const OTHER_KEY: &str = "another key of that length";

macro_rules! releases {
    ($($module:ident { $(#[$attribute:meta] $name:ident)* })*) => {$(
        mod $module {
            use super::*;
            $(#[$attribute]
            async fn $name(widget: &Widget, journal: Journal) -> Result<()> {
                ensure!(!journal.is_set("broken"), "the provider is down");
                let size = widget.spec.size;
                journal.note(format!("{} {} {size}", stringify!($name), widget.name_any()));
                Ok(())
            })*
        }
    )*};
}

releases! {
    first { #[on::create] provision #[on::update] resize }
    renamed { #[on::create] provision #[on::update] scale }
    narrow { #[on::create] provision #[on::update(field = "spec.size")] resize }
    narrow_renamed { #[on::create] provision #[on::update(field = "spec.size")] scale }
    field { #[on::field(field = "spec.size")] resize }
    field_renamed { #[on::field(field = "spec.size")] scale }
}

fn release(harness: &Harness, module: &str) -> Operator {
    Operator::new(OPERATOR)
        .module(format!("{}::{module}", module_path!()))
        .state(harness.journal())
        .namespace(harness.namespace())
        .health_addr(([127, 0, 0, 1], 0).into())
}

/// Runs `operator` until it has nothing left to do, and returns its calls, sorted.
async fn calls_under(harness: &Harness, operator: Operator) -> Vec<String> {
    let earlier = harness.journal().lines().len();
    let running = harness.run(operator).await;
    harness.settle().await.unwrap();
    running.stop().await.unwrap();
    let mut calls = harness.journal().lines().split_off(earlier);
    calls.sort();
    calls
}

/// Has `operator` handle the Widgets `edited` and `untouched`, and then edits the first of them.
async fn edit_during_downtime_after(harness: &Harness, operator: Operator) {
    for name in ["edited", "untouched"] {
        harness.create(name, json!({"spec": {"size": 1}})).await;
    }
    calls_under(harness, operator).await;
    harness.set_spec("edited", json!({"size": 2})).await;
}

#[tokio::test]
async fn a_renamed_update_handler_gets_an_edit_from_the_downtime_and_so_does_the_rollback() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "first")).await;
    assert_eq!(calls_under(&harness, release(&harness, "renamed")).await, ["scale edited 2"]);
    assert_eq!(calls_under(&harness, release(&harness, "renamed")).await, [""; 0]);
    harness.set_spec("edited", json!({"size": 3})).await;
    assert_eq!(calls_under(&harness, release(&harness, "first")).await, ["resize edited 3"]);
}

#[tokio::test]
async fn a_rollback_gets_an_edit_back_to_what_the_old_name_handled_last() {
    let harness = harness!();
    harness.create("w", json!({"spec": {"size": 1}})).await;
    calls_under(&harness, release(&harness, "narrow")).await;
    let running = harness.run(release(&harness, "narrow_renamed")).await;
    harness.settle().await.unwrap();
    harness.set_spec("w", json!({"size": 2})).await;
    harness.journal().until("scale w 2").await;
    running.stop().await.unwrap();
    harness.set_spec("w", json!({"size": 1})).await;
    assert_eq!(calls_under(&harness, release(&harness, "narrow")).await, ["resize w 1"]);
}

#[tokio::test]
async fn a_renamed_update_handler_with_a_field_gets_an_edit_from_the_downtime() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "narrow")).await;
    let calls = calls_under(&harness, release(&harness, "narrow_renamed")).await;
    assert_eq!(calls, ["scale edited 2"]);
}

#[tokio::test]
async fn a_renamed_field_handler_gets_an_edit_from_the_downtime() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "field")).await;
    let calls = calls_under(&harness, release(&harness, "field_renamed")).await;
    assert!(calls.contains(&"scale edited 2".into()), "{calls:?}");
}

#[tokio::test]
async fn a_renamed_update_handler_gets_the_edit_that_its_old_name_failed_on() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "first")).await;
    harness.journal().set("broken");
    let running = harness.run(release(&harness, "first")).await;
    harness.until_logged("the provider is down").await;
    running.stop().await.unwrap();
    harness.journal().clear("broken");
    assert_eq!(calls_under(&harness, release(&harness, "renamed")).await, ["scale edited 2"]);
}

#[tokio::test]
async fn turning_a_digest_key_on_runs_just_the_update_handlers_whose_input_changed() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "first")).await;
    let calls = calls_under(&harness, release(&harness, "first").digest_key(KEY)).await;
    assert_eq!(calls, ["resize edited 2"]);
}

#[tokio::test]
async fn turning_a_digest_key_on_runs_just_the_field_handlers_whose_input_changed() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "field")).await;
    let calls = calls_under(&harness, release(&harness, "field").digest_key(KEY)).await;
    assert_eq!(calls, ["resize edited 2"]);
}

#[tokio::test]
async fn a_rename_together_with_a_digest_key_loses_no_edit() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "first")).await;
    let calls = calls_under(&harness, release(&harness, "renamed").digest_key(KEY)).await;
    assert_eq!(calls, ["scale edited 2"]);
}

#[tokio::test]
async fn another_digest_key_runs_each_update_handler_once_and_no_create_handler() {
    let harness = harness!();
    edit_during_downtime_after(&harness, release(&harness, "first").digest_key(KEY)).await;
    let calls = calls_under(&harness, release(&harness, "first").digest_key(OTHER_KEY)).await;
    assert_eq!(calls, ["resize edited 2", "resize untouched 1"]);
    let calls = calls_under(&harness, release(&harness, "first").digest_key(OTHER_KEY)).await;
    assert_eq!(calls, [""; 0]);
}

/// Saves a Widget of size 1 with its record, and has size 2 handled. Then, with no operator
/// running, it gives the saved Widget to kubectl's `command`.
async fn restore_a_saved_copy(harness: &Harness, module: &str, command: &[&str]) {
    harness.create("w", json!({"spec": {"size": 1}})).await;
    calls_under(harness, release(harness, module)).await;
    let saved = harness.kubectl(&["get", "widgets.test.example.com", "w", "--output=json"]);
    let mut saved: Value = serde_json::from_str(&saved).unwrap();
    saved["metadata"].as_object_mut().unwrap().remove("resourceVersion");
    harness.set_spec("w", json!({"size": 2})).await;
    assert_eq!(calls_under(harness, release(harness, module)).await, ["resize w 2"]);

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, saved.to_string()).unwrap();
    let source = ["--validate=false", "--filename", file.path().to_str().unwrap()];
    harness.kubectl(&[command, &source].concat());
    assert_eq!(record(&harness.widgets().get("w").await.unwrap().unwrap()), record(&saved));
}

#[tokio::test]
async fn applying_a_saved_copy_with_its_old_record_runs_the_update_handler_once() {
    let harness = harness!();
    restore_a_saved_copy(&harness, "first", &["apply"]).await;
    assert_eq!(calls_under(&harness, release(&harness, "first")).await, ["resize w 1"]);
    assert_eq!(calls_under(&harness, release(&harness, "first")).await, [""; 0]);
}

#[tokio::test]
async fn a_server_side_apply_of_a_saved_copy_runs_the_field_handler_once() {
    let harness = harness!();
    restore_a_saved_copy(&harness, "field", &["apply", "--server-side", "--force-conflicts"]).await;
    assert_eq!(calls_under(&harness, release(&harness, "field")).await, ["resize w 1"]);
    assert_eq!(calls_under(&harness, release(&harness, "field")).await, [""; 0]);
}

#[tokio::test]
async fn replacing_with_a_saved_copy_runs_the_update_handler() {
    let harness = harness!();
    restore_a_saved_copy(&harness, "narrow", &["replace"]).await;
    assert_eq!(calls_under(&harness, release(&harness, "narrow")).await, ["resize w 1"]);
}

#[tokio::test]
async fn a_record_with_no_field_manager_is_trusted() {
    let harness = harness!();
    harness.create("w", json!({})).await;
    calls_under(&harness, release(&harness, "first")).await;
    let reset = json!({"metadata": {"managedFields": [{}]}});
    let widget = harness.widgets().patch("w", reset).await.unwrap();
    assert_eq!(widget["metadata"].get("managedFields"), None);
    assert_eq!(calls_under(&harness, release(&harness, "first")).await, [""; 0]);
}

/// The fixture `stubborn` parks its create handler until the file in `MENDED` exists.
mod parked {
    use std::path::{Path, PathBuf};

    use super::*;

    const FIXTURE: &str = env!("CARGO_BIN_EXE_fixture");

    /// Copies the fixture into `folder` with one byte more. A shell writes the copy: a file that
    /// this process had open while another test forked could not be executed.
    fn next_binary(folder: &Path) -> PathBuf {
        let copy = folder.join("fixture");
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"cp "$0" "$1" && printf x >> "$1""#, FIXTURE]).arg(&copy);
        assert!(shell.status().unwrap().success());
        copy
    }

    fn stubborn(harness: &Harness, binary: impl AsRef<Path>) -> Command {
        let mut command = Program::command(binary);
        command
            .arg("--concurrency=1")
            .env("FIXTURE", "stubborn")
            .env("KUBECONFIG", harness.user().kubeconfig())
            .env("OPERATOR_NAMESPACE", harness.namespace());
        command
    }

    /// Runs `command` until it has had a turn for the Widget `w`, and returns the Widget.
    async fn visit(harness: &Harness, command: &mut Command, size: u32) -> Value {
        // The one worker takes the Widgets of the first list in order, so `x` comes after `w`.
        harness.set_spec("x", json!({"size": size})).await;
        let mut program = Program::start(command).await;
        harness.widgets().until("x", |widget| widget["status"]["size"] == size).await.unwrap();
        program.stop().await;
        harness.widgets().get("w").await.unwrap().unwrap()
    }

    fn is_parked(widget: &Value) -> bool {
        !record(widget)["handlers"]["provision/create"]["open"]["parked"].is_null()
    }

    async fn park(harness: &Harness) {
        let mut program = Program::start(&mut stubborn(harness, FIXTURE)).await;
        harness.create("w", json!({"spec": {"mode": "parks"}})).await;
        harness.create("x", json!({})).await;
        harness.widgets().until("w", is_parked).await.unwrap();
        harness.until_recorded("x", "provision/create").await;
        program.stop().await;
    }

    #[tokio::test]
    async fn a_new_binary_tries_once_more_and_the_same_binary_does_not() {
        let harness = harness!();
        let folder = tempfile::tempdir().unwrap();
        park(&harness).await;
        let widget = visit(&harness, stubborn(&harness, FIXTURE).env("MENDED", "/"), 1).await;
        assert!(is_parked(&widget));

        let mut next = stubborn(&harness, next_binary(folder.path()));
        let _program = Program::start(next.env("MENDED", "/")).await;
        let widget = harness.until_recorded("w", "provision/create").await;
        assert_eq!(widget["status"]["provisioned"], true);
    }

    #[tokio::test]
    async fn a_new_binary_that_fails_too_does_not_try_again_after_its_restart() {
        let harness = harness!();
        let folder = tempfile::tempdir().unwrap();
        let binary = next_binary(folder.path());
        park(&harness).await;
        let mut program = Program::start(&mut stubborn(&harness, &binary)).await;
        program.until_logged("failed for good").await;
        program.stop().await;

        let widget = visit(&harness, stubborn(&harness, &binary).env("MENDED", "/"), 1).await;
        assert!(is_parked(&widget));
    }
}
