//! `inspect`, `retry`, `uninstall` (P4) and the pause annotation.

use operator_tests::*;

use crate::{fixture_in, outcome};

fn ask(scene: &Scene, arguments: &[&str]) -> (i32, String) {
    outcome(fixture_in(scene, "stubborn").args(arguments))
}

#[tokio::test]
async fn inspect_says_why_each_object_waits_and_retry_sets_it_going() {
    let (scene, folder) = (scene!(), tempfile::tempdir().unwrap());
    let mended = folder.path().join("mended");
    for name in ["fine", "parks", "fails"] {
        scene.create(name, json!({"spec": {"mode": name}})).await;
    }
    scene.create("garbled", json!({"spec": {"size": "large"}})).await;
    scene.create("routed", json!({"metadata": {"labels": {"reconciled": ""}}})).await;
    let (code, before) = ask(&scene, &["inspect", "widget/fine"]);
    assert!(
        code == 0
            && before
                .lines()
                .any(|line| line.contains("provision/create") && line.contains(" due ")),
        "{before}"
    );

    let mut program = Program::start(fixture_in(&scene, "stubborn").env("MENDED", &mended)).await;
    let says_all = async || {
        Some(ask(&scene, &["inspect"])).filter(|(_, table)| {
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
        serde_json::from_str(&ask(&scene, &["inspect", "Widget/fails", "-o", "json"]).1).unwrap();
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
        assert_eq!(ask(&scene, &["retry", &format!("widgets.test.example.com/{name}")]).0, 0);
        scene
            .widgets
            .until(name, |widget| {
                widget["status"][result] == true && record(widget).get("retry").is_none()
            })
            .await
            .unwrap();
    }
    until("the reconciler to show as well", async || {
        (ask(&scene, &["inspect", "widget/routed"]).0 == 0).then_some(())
    })
    .await
    .unwrap();
    // The request waits on the object for an operator that is down.
    program.stop().await;
    assert_says!(ask(&scene, &["retry", "widget/fails"]).1, "provision/create");
    let program = Program::start(fixture_in(&scene, "stubborn").env("MENDED", &mended)).await;
    scene.until_recorded("fails", "provision/create").await;
    assert_eq!(program.log().matches("provision/create").count(), 1);

    for (arguments, says) in [
        (["inspect", "widget/absent"], "there is no widget/absent"),
        (["inspect", "gadget/a"], "it handles: widgets.test.example.com"),
        (["retry", "widget"], "widget/NAME"),
        (["retry", "widget/"], "KIND/NAME"),
    ] {
        let (code, said) = ask(&scene, &arguments);
        assert!(code == 1 && said.contains(says), "{said}");
    }
}

#[tokio::test]
async fn uninstall_frees_what_a_removed_operator_holds_and_nothing_else() {
    let plane = ControlPlane::start().await.unwrap();
    let scene = scene!(&plane);
    for name in ["one", "kept", "deleted"] {
        scene
            .create(name, json!({"metadata": {"finalizers": ["other.example.com/finalizer"]}}))
            .await;
    }
    let mut command = fixture_in(&scene, "stubborn,gate");
    command.args([
        "--leader-elect",
        "--own-namespace",
        &scene.namespace,
        "--webhook-url",
        &format!("https://{}", free_address()),
    ]);
    let mut program = Program::start(&mut command).await;
    for name in ["one", "kept", "deleted"] {
        scene.until_recorded(name, "provision/create").await;
    }
    let (code, said) = ask(&scene, &["uninstall"]);
    assert!(code == 3 && said.contains("holds the Lease test.example.com"), "{said}");

    // Its Lease and its webhook, which now refuses every write, stay behind.
    program.kill();
    scene.widgets.delete("deleted").await.unwrap();
    let before = scene.widgets.list().await.unwrap();
    let leases = scene.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases");
    leases.patch(OPERATOR, json!({"spec": {"leaseDurationSeconds": 1}})).await.unwrap();
    let (code, plan) = ask(&scene, &["uninstall", "--dry-run"]);
    assert_eq!((code, plan.matches("would be removed").count()), (0, 4), "{plan}");
    assert_says!(
        plan,
        "validatingwebhookconfiguration/test.example.com.local-",
        "without its delete handlers"
    );
    assert_eq!(scene.widgets.list().await.unwrap(), before);

    let (code, said) = ask(&scene, &["uninstall", "widget/deleted"]);
    assert_eq!((code, said.matches("widget/").count()), (0, 1), "{said}");
    assert_eq!(finalizers(&scene.widgets.get("one").await.unwrap().unwrap()).len(), 2);
    let (code, said) = ask(&scene, &["uninstall"]);
    assert_eq!(code, 0, "{said}");
    for widget in scene.widgets.list().await.unwrap() {
        assert_eq!(
            (finalizers(&widget), record(&widget).is_object()),
            (vec!["other.example.com/finalizer"], true)
        );
    }
    assert_says!(
        ask(&scene, &["uninstall", "--records", "widget/one", "-o", "json"]).1,
        "\"record\""
    );
    let records = scene
        .widgets
        .list()
        .await
        .unwrap()
        .iter()
        .filter(|widget| record(widget).is_object())
        .count();
    assert_eq!((records, ask(&scene, &["uninstall"]).1.contains("nothing to remove")), (2, true));
}

#[tokio::test]
async fn uninstall_retries_while_a_webhook_call_fails() {
    let scene = scene!();
    scene.create("w", json!({"metadata": {"finalizers": [FINALIZER]}})).await;
    let proxy = FaultProxy::start(scene.plane).await.unwrap();
    let failed = json!({"kind": "Status", "status": "Failure", "code": 500, "reason": "InternalError", "message": "failed calling webhook"});
    let _lag =
        proxy.inject(Fault::reply(500, &failed).on(|request| request.method == "PATCH").times(10));
    let mut command = fixture_in(&scene, "stubborn");
    command.env("KUBECONFIG", proxy.kubeconfig(&scene.user).unwrap());
    let mut program = Program::spawn(command.args([
        "uninstall",
        "widget/w",
        "--own-namespace",
        &scene.namespace,
    ]));
    assert!(program.exited().await.unwrap().success(), "{}", program.log());
    assert_eq!(finalizers(&scene.widgets.get("w").await.unwrap().unwrap()), [""; 0]);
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
        let scene = scene!();
        let _operator = scene.start().await;
        let pause = async |value: Value| {
            drop(
                scene
                    .widgets
                    .patch("a", json!({"metadata": {"annotations": {PAUSED: value}}}))
                    .await
                    .unwrap(),
            )
        };
        scene.create("a", json!({})).await;
        scene.journal.until("started a").await;
        pause(json!("true")).await;
        scene.journal.until("stopped a").await;
        pause(Value::Null).await;
        scene.journal.until_count("started a", 2).await;

        pause(json!("true")).await;
        scene.journal.until_count("stopped a", 2).await;
        scene.set_spec("a", json!({"size": 2})).await;
        scene.create("b", json!({})).await;
        scene.journal.until("started b").await;
        assert_eq!(scene.journal.count("Update"), 0);
        pause(json!("false")).await;
        scene.journal.until("Update a 2").await;

        pause(json!("true")).await;
        scene.widgets.delete("a").await.unwrap();
        scene
            .until_health(
                "/metrics",
                200,
                "operator_stuck_deletions{resource=\"widgets.test.example.com\"} 1",
            )
            .await;
        assert_eq!(scene.journal.count("Delete"), 0);
        pause(Value::Null).await;
        scene.widgets.until_gone("a").await.unwrap();
        assert_eq!(
            ["Create a", "Update a", "Delete a"].map(|cause| scene.journal.count(cause)),
            [1; 3]
        );
    }
}
