//! `inspect`, `retry`, `uninstall` (P4) and the pause annotation.

use operator_tests::*;

use crate::{fixture_in, outcome};

fn ask(harness: &Harness, arguments: &[&str]) -> (i32, String) {
    outcome(fixture_in(harness, "stubborn").args(arguments))
}

#[tokio::test]
async fn inspect_says_why_each_object_waits_and_retry_sets_it_going() {
    let (harness, folder) = (harness!(), tempfile::tempdir().unwrap());
    let mended = folder.path().join("mended");
    for name in ["fine", "parks", "fails"] {
        harness.create(name, json!({"spec": {"mode": name}})).await;
    }
    harness.create("garbled", json!({"spec": {"size": "large"}})).await;
    harness.create("routed", json!({"metadata": {"labels": {"reconciled": ""}}})).await;
    let (code, before) = ask(&harness, &["inspect", "widget/fine"]);
    assert!(
        code == 0
            && before
                .lines()
                .any(|line| line.contains("provision/create") && line.contains(" due ")),
        "{before}"
    );

    let mut program = Program::start(fixture_in(&harness, "stubborn").env("MENDED", &mended)).await;
    let says_all = async || {
        Some(ask(&harness, &["inspect"])).filter(|(_, table)| {
            ["over the quota", "is down", "no route"].iter().all(|error| table.contains(error))
                && !table.contains("widget/fine")
        })
    };
    let (code, table) = until("every failure to show", says_all).await.unwrap();
    assert_eq!(code, 3);
    assert_says!(
        table,
        "parked",
        "retrying",
        "spec.size: expected u32",
        "Objects: 5",
        "In trouble: 4"
    );
    let report: Value =
        serde_json::from_str(&ask(&harness, &["inspect", "Widget/fails", "-o", "json"]).1).unwrap();
    let failing = report["objects"][0]["handlers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|line| line["handler"] == "provision/create")
        .unwrap();
    assert_eq!(
        (&failing["state"], &failing["failures"], failing["nextTry"].is_string()),
        (&json!("retrying"), &json!(1), true)
    );

    std::fs::write(&mended, "").unwrap();
    for (name, result) in [("parks", "provisioned"), ("routed", "served")] {
        assert_eq!(ask(&harness, &["retry", &format!("widgets.test.example.com/{name}")]).0, 0);
        harness
            .widgets()
            .until(name, |widget| {
                widget["status"][result] == true && record(widget).get("retry").is_none()
            })
            .await
            .unwrap();
    }
    until("the reconciler to show as well", async || {
        (ask(&harness, &["inspect", "widget/routed"]).0 == 0).then_some(())
    })
    .await
    .unwrap();
    // The request waits on the object for an operator that is down.
    program.stop().await;
    assert_says!(ask(&harness, &["retry", "widget/fails"]).1, "provision/create");
    let program = Program::start(fixture_in(&harness, "stubborn").env("MENDED", &mended)).await;
    harness.until_recorded("fails", "provision/create").await;
    assert_eq!(program.log().matches("provision/create").count(), 1);

    for (arguments, says) in [
        (["inspect", "widget/absent"], "there is no widget/absent"),
        (["inspect", "gadget/a"], "it handles: widgets.test.example.com"),
        (["retry", "gadget"], "it handles: widgets.test.example.com"),
        (["retry", "widget/"], "KIND/NAME"),
    ] {
        let (code, said) = ask(&harness, &arguments);
        assert!(code == 1 && said.contains(says), "{said}");
    }
}

#[tokio::test]
async fn uninstall_frees_what_a_removed_operator_holds_and_nothing_else() {
    let plane = Arc::new(ControlPlane::start().await.unwrap());
    let harness = harness!(plane.clone());
    for name in ["one", "kept", "deleted"] {
        harness
            .create(name, json!({"metadata": {"finalizers": ["other.example.com/finalizer"]}}))
            .await;
    }
    let mut command = fixture_in(&harness, "stubborn,gate");
    command.args([
        "--leader-elect",
        "--own-namespace",
        harness.namespace(),
        "--webhook-url",
        &format!("https://{}", free_address()),
    ]);
    let mut program = Program::start(&mut command).await;
    for name in ["one", "kept", "deleted"] {
        harness.until_recorded(name, "provision/create").await;
    }
    let (code, said) = ask(&harness, &["uninstall"]);
    assert!(code == 3 && said.contains("holds the Lease test.example.com"), "{said}");

    // Its Lease and its webhook, which now refuses every write, stay behind.
    program.kill();
    harness.widgets().delete("deleted").await.unwrap();
    let before = harness.widgets().list().await.unwrap();
    let leases = harness.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases");
    leases.patch(OPERATOR, json!({"spec": {"leaseDurationSeconds": 1}})).await.unwrap();
    let (code, plan) = ask(&harness, &["uninstall", "--dry-run"]);
    assert_eq!((code, plan.matches("would be removed").count()), (0, 4), "{plan}");
    assert_says!(
        plan,
        "validatingwebhookconfiguration/test.example.com.local-",
        "without its delete handlers"
    );
    assert_eq!(harness.widgets().list().await.unwrap(), before);

    let (code, said) = ask(&harness, &["uninstall", "widget/deleted"]);
    assert_eq!((code, said.matches("widget/").count()), (0, 1), "{said}");
    assert_eq!(finalizers(&harness.widgets().get("one").await.unwrap().unwrap()).len(), 2);
    let (code, said) = ask(&harness, &["uninstall"]);
    assert_eq!(code, 0, "{said}");
    for widget in harness.widgets().list().await.unwrap() {
        assert_eq!(
            (finalizers(&widget), record(&widget).is_object()),
            (vec!["other.example.com/finalizer"], true)
        );
    }
    assert_says!(
        ask(&harness, &["uninstall", "--records", "widget/one", "-o", "json"]).1,
        "\"record\""
    );
    let records = harness
        .widgets()
        .list()
        .await
        .unwrap()
        .iter()
        .filter(|widget| record(widget).is_object())
        .count();
    assert_eq!((records, ask(&harness, &["uninstall"]).1.contains("nothing to remove")), (2, true));
}

#[tokio::test]
async fn uninstall_retries_while_a_webhook_call_fails() {
    let harness = harness!();
    harness.create("w", json!({"metadata": {"finalizers": [FINALIZER]}})).await;
    let proxy = FaultProxy::start(harness.plane()).await.unwrap();
    let failed = json!({
        "kind": "Status",
        "status": "Failure",
        "code": 500,
        "reason": "InternalError",
        "message": "failed calling webhook",
    });
    let _lag =
        proxy.inject(Fault::reply(500, &failed).on(|request| request.method == "PATCH").times(10));
    let mut command = fixture_in(&harness, "stubborn");
    command.env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap());
    let mut program = Program::spawn(command.args([
        "uninstall",
        "widget/w",
        "--own-namespace",
        harness.namespace(),
    ]));
    assert!(program.exited().await.unwrap().success(), "{}", program.log());
    assert_eq!(finalizers(&harness.widgets().get("w").await.unwrap().unwrap()), [""; 0]);
}

mod pausing {
    use super::*;

    const PAUSED: &str = "test.example.com/paused";

    #[on::create]
    #[on::update]
    #[on::delete]
    async fn note(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("{:?} {} {}", attempt.cause(), widget.name_any(), widget.spec.size));
    }

    #[on::daemon]
    async fn follow(widget: &Widget, stop: Stop, journal: Journal) {
        journal.note(format!("started {}", widget.name_any()));
        stop.wait().await;
        journal.note(format!("stopped {}", widget.name_any()));
    }

    #[tokio::test]
    async fn a_paused_object_is_left_alone_and_loses_nothing() {
        let harness = harness!();
        let _operator = harness.start_operator().await;
        let pause = async |value: Value| {
            drop(
                harness
                    .widgets()
                    .patch("a", json!({"metadata": {"annotations": {PAUSED: value}}}))
                    .await
                    .unwrap(),
            )
        };
        harness.create("a", json!({})).await;
        harness.journal().until("started a").await;
        pause(json!("true")).await;
        harness.journal().until("stopped a").await;
        pause(Value::Null).await;
        harness.journal().until_count("started a", 2).await;

        pause(json!("true")).await;
        harness.journal().until_count("stopped a", 2).await;
        harness.set_spec("a", json!({"size": 2})).await;
        harness.create("b", json!({})).await;
        harness.journal().until("started b").await;
        assert_eq!(harness.journal().count("Update"), 0);
        pause(json!("false")).await;
        harness.journal().until("Update a 2").await;

        pause(json!("true")).await;
        harness.widgets().delete("a").await.unwrap();
        harness
            .until_health(
                "/metrics",
                200,
                "operator_stuck_deletions{resource=\"widgets.test.example.com\"} 1",
            )
            .await;
        assert_eq!(harness.journal().count("Delete"), 0);
        pause(Value::Null).await;
        harness.widgets().until_gone("a").await.unwrap();
        assert_eq!(
            ["Create a", "Update a", "Delete a"].map(|cause| harness.journal().count(cause)),
            [1; 3]
        );
    }
}

#[tokio::test]
async fn a_subresource_that_leads_past_a_validator_of_pods_is_a_warning() {
    let harness = harness!();
    assert_eq!(outcome(fixture_in(&harness, "pod_policy").arg("handlers")).0, 0);
    let (_, said) = outcome(fixture_in(&harness, "pod_policy").arg("doctor"));
    assert_says!(said, r#"subresource = "resize""#, r#"subresource = "ephemeralcontainers""#);
}
