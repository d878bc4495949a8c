//! No change is lost, none is handled twice, and identity is the UID.

use operator_tests::*;

mod edit_during_retry {
    use super::*;

    #[on::update]
    async fn first(widget: &Widget, journal: Journal) {
        journal.note(format!("first {}", widget.spec.size));
    }

    #[on::update(backoff = "1h")]
    async fn second(widget: &Widget, attempt: Attempt, diff: Diff, journal: Journal) -> Result<()> {
        journal.note(format!(
            "second {} attempt {} {:?}",
            widget.spec.size,
            attempt.count(),
            diff.iter().collect::<Vec<_>>()
        ));
        ensure!(widget.spec.size != 2, "not two");
        Ok(())
    }

    async fn second_is_retrying(scene: &Scene<'_>) -> Running {
        let running = scene.start().await;
        scene.create("w", json!({"spec": {"size": 1}})).await;
        scene.until_recorded("w", "second/update").await;
        scene.set_spec("w", json!({"size": 2})).await;
        scene
            .widgets
            .until("w", |widget| {
                record(widget)["handlers"]["second/update"]["open"]["failures"] == 1
            })
            .await
            .unwrap();
        running
    }

    #[tokio::test]
    async fn both_handlers_end_on_the_newest_state() {
        let scene = scene!();
        let _running = second_is_retrying(&scene).await;
        scene.set_spec("w", json!({"size": 3})).await;
        scene.until_recorded("w", "second/update").await;
        assert_eq!(
            scene.journal.lines(),
            [
                "first 2",
                "second 2 attempt 1 [spec.size: 1 -> 2]",
                "first 3",
                "second 3 attempt 1 [spec.size: 1 -> 3]"
            ]
        );
    }

    #[tokio::test]
    async fn an_open_intent_survives_a_revert_during_downtime() {
        let scene = scene!();
        second_is_retrying(&scene).await.stop().await;
        scene.set_spec("w", json!({"size": 1})).await;
        let _running = scene.start().await;
        scene.until_recorded("w", "second/update").await;
        assert_eq!(scene.journal.lines()[2..], ["first 1", "second 1 attempt 1 []"]);
    }
}

mod one_of_each {
    use super::*;

    #[on::create]
    async fn create(widget: &Widget, attempt: Attempt, journal: Journal) -> Value {
        journal.note(format!(
            "create {}{}",
            widget.name_any(),
            attempt.copied_from().map(|uid| format!(" from {uid}")).unwrap_or_default()
        ));
        if widget.spec.mode == "gated" {
            journal.until_set("go").await;
        }
        json!({"for": widget.uid()})
    }

    #[on::update(field = "spec.size")]
    async fn update(widget: &Widget, journal: Journal) {
        journal.note(format!("update {}", widget.spec.size));
    }

    #[on::delete]
    async fn delete(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {}", widget.name_any()));
    }

    #[tokio::test]
    async fn a_result_lands_once_while_another_controller_keeps_writing() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({"spec": {"mode": "gated"}})).await;
        let rival = async {
            let mut beat = tokio::time::interval(Duration::from_millis(50));
            for n in 0.. {
                beat.tick().await;
                scene.widgets.patch("w/status", json!({"status": {"rival": n}})).await.unwrap();
                scene.set_labels("w", json!({"rival": n.to_string()})).await;
                if n == 20 {
                    scene.journal.set("go");
                }
            }
        };
        let widget = tokio::select! { () = rival => unreachable!(), widget = scene.until_recorded("w", "create/create") => widget };
        assert_eq!(widget["status"]["for"], widget["metadata"]["uid"]);
        assert!(widget["status"]["rival"].as_u64() >= Some(20));
        assert_eq!(scene.journal.lines(), ["create w"]);
    }

    #[tokio::test]
    async fn a_lagging_watch_runs_nothing_again() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let _running = scene
            .run_with(scene.operator().concurrency(1), proxy.client(&scene.user).unwrap())
            .await;
        scene.create("w", json!({"spec": {"mode": "gated"}})).await;
        scene.journal.until("create w").await;
        let lag = proxy.inject(Fault::stall().on(|request| request.is_watch()));
        scene.set_labels("w", json!({"older": "than-the-record"})).await;
        lag.until_fired().await;
        scene.journal.set("go");
        scene.until_recorded("w", "create/create").await;
        let is_recorded =
            |writes: &Vec<String>| writes.last().is_some_and(|last| last == "patch widgets w");
        let writes =
            until("the record's write", async || Some(scene.writes().await).filter(is_recorded));
        let writes = writes.await.unwrap();
        let _slowly =
            proxy.inject(Fault::delay(Duration::from_millis(100)).on(|request| request.is_watch()));
        drop(lag);
        scene.create("after", json!({})).await;
        scene.journal.until("create after").await;
        assert_eq!(scene.journal.lines(), ["create w", "create after"]);
        assert_eq!(
            scene
                .writes()
                .await
                .into_iter()
                .filter(|write| write.ends_with(" w"))
                .collect::<Vec<_>>(),
            writes
        );
    }

    #[tokio::test]
    async fn a_result_never_lands_on_a_successor_of_the_same_name() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        scene.create("w", json!({"spec": {"mode": "gated"}})).await;
        scene.journal.until("create w").await;
        let lag = proxy.inject(Fault::stall().on(|request| request.is_watch()));
        scene.widgets.patch("w", json!({"metadata": {"finalizers": null}})).await.unwrap();
        scene.widgets.delete("w").await.unwrap();
        let successor = scene.create("w", json!({})).await;
        lag.until_fired().await;
        scene.journal.set("go");
        until("the re-read", async || {
            scene
                .requests()
                .await
                .into_iter()
                .find(|request| request.verb == "get" && request.name == "w")
        })
        .await
        .unwrap();
        assert_eq!(scene.widgets.get("w").await.unwrap(), Some(successor.clone()));
        drop(lag);
        assert_eq!(
            scene.until_recorded("w", "create/create").await["status"]["for"],
            successor["metadata"]["uid"]
        );
    }

    #[tokio::test]
    async fn a_copy_with_a_copied_record_is_a_new_object() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({})).await;
        let original = scene.until_recorded("w", "create/create").await["metadata"].take();
        scene.create("copy", json!({"metadata": {"annotations": original["annotations"], "finalizers": original["finalizers"]}})).await;
        scene.journal.until("create copy").await;
        assert_eq!(
            scene.journal.lines()[1],
            format!("create copy from {}", original["uid"].as_str().unwrap())
        );
    }

    #[tokio::test]
    async fn another_controllers_finalizers_stay_as_it_left_them() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        scene
            .create(
                "w",
                json!({"metadata": {"finalizers": ["a.example.com/x", "b.example.com/x"]}}),
            )
            .await;
        let set = async |list: Value| {
            drop(scene.widgets.patch("w", json!({"metadata": {"finalizers": list}})).await.unwrap())
        };
        // The operator plans on a state that the other controller has changed since.
        let _deaf = proxy.inject(Fault::stall().on(|request| request.is_watch()));
        let slow = proxy.inject(Fault::stall().on(|request| request.uri.contains("limit=")));
        let running = scene.spawn(scene.operator(), proxy.client(&scene.user).unwrap());
        until("the list", async || (slow.hits() > 0).then_some(())).await.unwrap();
        set(json!(["b.example.com/x", "c.example.com/x"])).await;
        drop(slow);
        assert_eq!(
            finalizers(&scene.until_recorded("w", "create/create").await),
            ["b.example.com/x", "c.example.com/x", FINALIZER]
        );
        running.stop().await;

        scene.widgets.delete("w").await.unwrap();
        let slow = proxy.inject(Fault::stall().on(|request| request.uri.contains("limit=")));
        let _running = scene.spawn(scene.operator(), proxy.client(&scene.user).unwrap());
        until("the list", async || (slow.hits() > 0).then_some(())).await.unwrap();
        set(json!(["c.example.com/x", FINALIZER])).await;
        drop(slow);
        assert_eq!(
            finalizers(&scene.until_recorded("w", "delete/delete").await).first(),
            Some(&"c.example.com/x")
        );
        scene.widgets.until("w", |widget| finalizers(widget) == ["c.example.com/x"]).await.unwrap();
        assert_eq!(scene.requests().await.iter().filter(|request| request.code == 409).count(), 2);
        assert_eq!(scene.journal.lines(), ["create w", "delete w"]);
    }

    #[tokio::test]
    async fn an_object_first_seen_during_deletion_is_left_alone() {
        let scene = scene!();
        scene
            .create("a-leaving", json!({"metadata": {"finalizers": ["other.example.com/x"]}}))
            .await;
        scene.widgets.delete("a-leaving").await.unwrap();
        scene.create("b", json!({})).await;
        let _running = scene.run(scene.operator().concurrency(1)).await;
        scene.until_recorded("b", "create/create").await;
        assert_eq!(scene.journal.lines(), ["create b"]);
        assert!(scene.writes().await.iter().all(|write| write.ends_with(" b")));
        assert_eq!(scene.complaints(), [""; 0]);
    }

    #[tokio::test]
    async fn a_wiped_or_rolled_back_record_is_restored_from_memory() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({"spec": {"size": 1}})).await;
        let first = scene.until_recorded("w", "create/create").await;

        let file = tempfile::NamedTempFile::new().unwrap();
        let replacement = json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "metadata": {"name": "w"}, "spec": {"size": 2}});
        std::fs::write(&file, replacement.to_string()).unwrap();
        scene.kubectl(&["replace", "--validate=false", "-f", file.path().to_str().unwrap()]);
        scene.journal.until("update 2").await;
        assert_eq!(
            finalizers(&scene.until_recorded("w", "update/update/spec.size").await),
            [FINALIZER]
        );

        let rollback = json!({"metadata": {"annotations": first["metadata"]["annotations"]}, "spec": {"size": 1}});
        scene.widgets.patch("w", rollback).await.unwrap();
        scene.journal.until("update 1").await;
        assert_eq!(scene.journal.lines(), ["create w", "update 2", "update 1"]);
    }
}

mod recreation {
    use super::*;

    #[on::create]
    #[on::delete(optional = true)]
    async fn either(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("{:?} {}", attempt.cause(), widget.spec.size));
    }

    #[tokio::test]
    async fn while_the_watch_is_down_deletes_the_old_and_then_creates_the_new() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        scene.create("w", json!({"spec": {"size": 1}})).await;
        assert_eq!(finalizers(&scene.until_recorded("w", "either/create").await), [""; 0]);
        let outage = proxy.inject(Fault::refuse());
        until("a failed reconnection", async || (outage.hits() > 2).then_some(())).await.unwrap();
        scene.widgets.delete("w").await.unwrap();
        scene.create("w", json!({"spec": {"size": 2}})).await;
        drop(outage);
        scene.until_recorded("w", "either/create").await;
        assert_eq!(scene.journal.lines(), ["Create 1", "Delete 1", "Create 2"]);
    }
}

mod falsy_fields {
    use super::*;

    #[on::update("test.example.com", "v1", "widgets", field = "spec.value")]
    #[on::field(
        group = "test.example.com",
        version = "v1",
        plural = "widgets",
        field = "spec.value"
    )]
    async fn follow(_widget: &DynamicObject, attempt: Attempt, diff: Diff, journal: Journal) {
        journal.note(format!("{:?} {:?}", attempt.cause(), diff.get("spec.value").unwrap()));
    }

    #[tokio::test]
    async fn each_real_change_runs_update_and_creation_runs_only_field() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({"spec": {"value": false}})).await;
        scene.journal.until("Field").await;
        for (done, value) in
            [json!(null), json!(0), json!(null), json!(""), json!(null)].into_iter().enumerate()
        {
            scene.set_spec("w", json!({"value": value, "unrelated": done})).await;
            scene.journal.until_count("Field", done + 2).await;
        }
        let changes = [
            "absent -> false",
            "false -> absent",
            "absent -> 0",
            "0 -> absent",
            "absent -> \"\"",
            "\"\" -> absent",
        ];
        assert_eq!(
            scene.journal.starting_with("Field"),
            changes.map(|change| format!("Field spec.value: {change}"))
        );
        assert_eq!(
            scene.journal.starting_with("Update"),
            changes.map(|change| format!("Update spec.value: {change}"))[1..]
        );
    }
}

mod phases {
    use super::*;

    #[on::create]
    async fn start(_widget: &Widget) -> Value {
        json!({"phase": "Pending"})
    }

    #[on::field(field = "status.phase", new = "Pending")]
    async fn prepare(_widget: &Widget, edit: Edit) -> Value {
        edit.label("prepared", "yes");
        json!({"phase": "Ready"})
    }

    #[on::update]
    async fn count(widget: &Widget, old: Old<Widget>, edit: Edit, journal: Journal) {
        journal.note(format!(
            "{} {:?} -> {:?}",
            old.get().unwrap().spec.size,
            old.get().unwrap().labels(),
            widget.labels().keys()
        ));
        edit.label("runs", journal.lines().len().to_string());
    }

    #[tokio::test]
    async fn a_result_or_an_edit_wakes_the_others_and_never_its_author() {
        let scene = scene!();
        let _running = scene.start().await;
        scene.create("w", json!({"spec": {"size": 1}})).await;
        scene
            .widgets
            .until("w", |widget| {
                widget["status"]["phase"] == "Ready" && widget["metadata"]["labels"]["runs"] == "1"
            })
            .await
            .unwrap();
        scene.set_spec("w", json!({"size": 2})).await;
        scene.journal.until_count("1", 2).await;
        assert_eq!(
            scene.journal.lines(),
            [
                r#"1 {} -> ["prepared"]"#,
                r#"1 {"prepared": "yes", "runs": "1"} -> ["prepared", "runs"]"#
            ]
        );
    }
}

mod gone_before_the_finalizer {
    use super::*;

    #[on::create]
    #[on::delete]
    async fn note(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("{:?} {}", attempt.cause(), widget.spec.size));
    }

    #[tokio::test]
    async fn an_object_for_which_nothing_was_done_gets_no_delete_handler() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let _operator = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        let refusals =
            proxy.inject(Fault::reply(503, "busy").on(|request| request.method == "PATCH"));
        scene.create("w", json!({"spec": {"size": 1}})).await;
        until("a try at the finalizer", async || (refusals.hits() > 0).then_some(()))
            .await
            .unwrap();
        scene.widgets.delete("w").await.unwrap();
        drop(refusals);
        // Its successor's turn comes after its own last one.
        scene.create("w", json!({"spec": {"size": 2}})).await;
        scene.journal.until("Create 2").await;
        assert_eq!(scene.journal.lines(), ["Create 2"]);
    }
}
