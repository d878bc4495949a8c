//! `retry KIND`, and `uninstall KIND/NAME` beside a running operator.

use operator_tests::*;

use crate::{fixture_in, outcome};

fn ask(harness: &Harness, arguments: &[&str]) -> (i32, String) {
    outcome(fixture_in(harness, "stubborn").args(arguments))
}

#[tokio::test]
async fn retry_of_a_kind_takes_each_object_that_needs_it_and_writes_no_other() {
    let harness = harness!();
    let widgets = harness.widgets();
    let folder = tempfile::tempdir().unwrap();
    let mended = folder.path().join("mended");
    for name in ["fine", "parks", "fails"] {
        harness.create(name, json!({"spec": {"mode": name}})).await;
    }
    harness.create("routed", json!({"metadata": {"labels": {"reconciled": ""}}})).await;
    let program = Program::start(fixture_in(&harness, "stubborn").env("MENDED", &mended)).await;
    for name in ["parks", "fails"] {
        let has_failed =
            |widget: &Value| record(widget)["handlers"]["provision/create"]["open"].is_object();
        widgets.until(name, has_failed).await.unwrap();
    }
    program.until_logged("no route").await;
    let fine = harness.until_recorded("fine", "provision/create").await;

    std::fs::write(&mended, "").unwrap();
    let (code, said) = ask(&harness, &["retry", "widgets"]);
    assert_eq!(code, 0, "{said}");
    assert_says!(said, "widget/parks", "widget/fails", "widget/routed");
    assert!(!said.contains("widget/fine"), "{said}");
    for (name, result) in [("parks", "provisioned"), ("fails", "provisioned"), ("routed", "served")]
    {
        widgets.until(name, |widget| widget["status"][result] == true).await.unwrap();
    }
    assert_eq!(record(&widgets.get("fine").await.unwrap().unwrap()), record(&fine));
}

#[tokio::test]
async fn uninstall_frees_one_terminating_object_while_the_operator_runs() {
    let harness = harness!();
    let widgets = harness.widgets();
    let election = ["--leader-elect", "--own-namespace", harness.namespace()];
    let _program = Program::start(fixture_in(&harness, "stubborn").args(election)).await;
    for name in ["stuck", "alive"] {
        harness.create(name, json!({})).await;
        harness.until_recorded(name, "provision/create").await;
    }
    // A paused object keeps its finalizer.
    let paused = json!({"metadata": {"annotations": {"test.example.com/paused": "true"}}});
    widgets.patch("stuck", paused).await.unwrap();
    widgets.delete("stuck").await.unwrap();

    let own_namespace = format!("--own-namespace={}", harness.namespace());
    let (code, said) = ask(&harness, &["uninstall", "widget/stuck", &own_namespace]);
    assert_eq!(code, 0, "{said}");
    assert_says!(said, "without its delete handlers");
    widgets.until_gone("stuck").await.unwrap();

    let (code, said) = ask(&harness, &["uninstall", "widget/alive", &own_namespace]);
    assert_eq!(code, 3, "{said}");
    assert_eq!(finalizers(&widgets.get("alive").await.unwrap().unwrap()), [FINALIZER]);
}
