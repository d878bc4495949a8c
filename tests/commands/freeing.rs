//! `retry KIND`, and `uninstall` beside a running operator.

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

#[tokio::test]
async fn uninstall_leaves_the_namespaces_of_another_installation_that_is_running() {
    let plane = Arc::new(ControlPlane::start().await.unwrap());
    let ours = harness!(plane.clone());
    let theirs = harness!(plane);
    let election = ["--leader-elect", "--own-namespace", theirs.namespace()];
    let _program = Program::start(fixture_in(&theirs, "stubborn").args(election)).await;
    theirs.create("w", json!({})).await;
    theirs.until_recorded("w", "provision/create").await;
    ours.create("w", json!({"metadata": {"finalizers": [FINALIZER]}})).await;

    let uninstall = ["uninstall", "--own-namespace", ours.namespace()];
    for flag in ["--from-namespace", "--namespace"] {
        let (code, said) = ask(&ours, &[&uninstall[..], &[flag, theirs.namespace()]].concat());
        assert_eq!(code, 3, "{said}");
        assert_says!(said, format!("--namespace={}", theirs.namespace()));
    }
    let mut everywhere = fixture_in(&ours, "stubborn");
    everywhere.env_remove("OPERATOR_NAMESPACE").args(uninstall);
    assert_eq!(outcome(&mut everywhere).0, 3);

    let (code, said) = ask(&ours, &uninstall);
    assert_eq!(code, 0, "{said}");
    assert_eq!(finalizers(&ours.widgets().get("w").await.unwrap().unwrap()), [""; 0]);
}
