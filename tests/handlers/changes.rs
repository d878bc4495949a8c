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

    async fn second_is_retrying(harness: &Harness) -> RunningOperator {
        let running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"size": 1}})).await;
        harness.until_recorded("w", "second/update").await;
        harness.set_spec("w", json!({"size": 2})).await;
        harness
            .widgets()
            .until("w", |widget| {
                record(widget)["handlers"]["second/update"]["open"]["failures"] == 1
            })
            .await
            .unwrap();
        running
    }

    #[tokio::test]
    async fn both_handlers_end_on_the_newest_state() {
        let harness = harness!();
        let _running = second_is_retrying(&harness).await;
        harness.set_spec("w", json!({"size": 3})).await;
        harness.until_recorded("w", "second/update").await;
        assert_eq!(
            harness.journal().lines(),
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
        let harness = harness!();
        second_is_retrying(&harness).await.stop().await.unwrap();
        harness.set_spec("w", json!({"size": 1})).await;
        let _running = harness.start_operator().await;
        harness.until_recorded("w", "second/update").await;
        assert_eq!(harness.journal().lines()[2..], ["first 1", "second 1 attempt 1 []"]);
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
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"mode": "gated"}})).await;
        let rival = async {
            let mut beat = tokio::time::interval(Duration::from_millis(50));
            for n in 0.. {
                beat.tick().await;
                harness.widgets().patch("w/status", json!({"status": {"rival": n}})).await.unwrap();
                harness.set_labels("w", json!({"rival": n.to_string()})).await;
                if n == 20 {
                    harness.journal().set("go");
                }
            }
        };
        let widget = tokio::select! {
            () = rival => unreachable!(),
            widget = harness.until_recorded("w", "create/create") => widget,
        };
        assert_eq!(widget["status"]["for"], widget["metadata"]["uid"]);
        assert!(widget["status"]["rival"].as_u64() >= Some(20));
        assert_eq!(harness.journal().lines(), ["create w"]);
    }

    #[tokio::test]
    async fn a_lagging_watch_runs_nothing_again() {
        let harness = harness!();
        let _running = harness.run(harness.operator().concurrency(1)).await;
        harness.create("w", json!({"spec": {"mode": "gated"}})).await;
        harness.journal().until("create w").await;
        let lag = harness.inject_checked(Fault::stall().on(|request| request.is_watch()));
        harness.set_labels("w", json!({"older": "than-the-record"})).await;
        lag.until_fired().await;
        harness.journal().set("go");
        harness.until_recorded("w", "create/create").await;
        let is_recorded =
            |writes: &Vec<String>| writes.last().is_some_and(|last| last == "patch widgets w");
        let writes =
            until("the record's write", async || Some(harness.writes().await).filter(is_recorded));
        let writes = writes.await.unwrap();
        let _slowly = harness.inject_checked(
            Fault::delay(Duration::from_millis(100)).on(|request| request.is_watch()),
        );
        drop(lag);
        harness.create("after", json!({})).await;
        harness.journal().until("create after").await;
        assert_eq!(harness.journal().lines(), ["create w", "create after"]);
        assert_eq!(
            harness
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
        let harness = harness!();
        let _running = harness.run(harness.operator()).await;
        harness.create("w", json!({"spec": {"mode": "gated"}})).await;
        harness.journal().until("create w").await;
        let lag = harness.inject_checked(Fault::stall().on(|request| request.is_watch()));
        harness.widgets().patch("w", json!({"metadata": {"finalizers": null}})).await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        let successor = harness.create("w", json!({})).await;
        lag.until_fired().await;
        harness.journal().set("go");
        until("the re-read", async || {
            harness
                .requests()
                .await
                .into_iter()
                .find(|request| request.verb == "get" && request.name == "w")
        })
        .await
        .unwrap();
        assert_eq!(harness.widgets().get("w").await.unwrap(), Some(successor.clone()));
        drop(lag);
        assert_eq!(
            harness.until_recorded("w", "create/create").await["status"]["for"],
            successor["metadata"]["uid"]
        );
    }

    #[tokio::test]
    async fn a_copy_with_a_copied_record_is_a_new_object() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        let original = harness.until_recorded("w", "create/create").await["metadata"].take();
        harness
            .create(
                "copy",
                json!({
                    "metadata": {
                        "annotations": original["annotations"],
                        "finalizers": original["finalizers"],
                    },
                }),
            )
            .await;
        harness.journal().until("create copy").await;
        assert_eq!(
            harness.journal().lines()[1],
            format!("create copy from {}", original["uid"].as_str().unwrap())
        );
    }

    #[tokio::test]
    async fn another_controllers_finalizers_stay_as_it_left_them() {
        let harness = harness!();
        harness
            .create(
                "w",
                json!({"metadata": {"finalizers": ["a.example.com/x", "b.example.com/x"]}}),
            )
            .await;
        let set = async |list: Value| {
            drop(
                harness
                    .widgets()
                    .patch("w", json!({"metadata": {"finalizers": list}}))
                    .await
                    .unwrap(),
            )
        };
        // The operator plans on a state that the other controller has changed since.
        let _deaf = harness.inject_checked(Fault::stall().on(|request| request.is_watch()));
        let slow =
            harness.inject_checked(Fault::stall().on(|request| request.uri.contains("limit=")));
        let running = harness.spawn(harness.operator()).unwrap();
        until("the list", async || (slow.hits() > 0).then_some(())).await.unwrap();
        set(json!(["b.example.com/x", "c.example.com/x"])).await;
        drop(slow);
        assert_eq!(
            finalizers(&harness.until_recorded("w", "create/create").await),
            ["b.example.com/x", "c.example.com/x", FINALIZER]
        );
        running.stop().await.unwrap();

        harness.widgets().delete("w").await.unwrap();
        let slow =
            harness.inject_checked(Fault::stall().on(|request| request.uri.contains("limit=")));
        let _running = harness.spawn(harness.operator()).unwrap();
        until("the list", async || (slow.hits() > 0).then_some(())).await.unwrap();
        set(json!(["c.example.com/x", FINALIZER])).await;
        drop(slow);
        assert_eq!(
            finalizers(&harness.until_recorded("w", "delete/delete").await).first(),
            Some(&"c.example.com/x")
        );
        harness
            .widgets()
            .until("w", |widget| finalizers(widget) == ["c.example.com/x"])
            .await
            .unwrap();
        assert_eq!(
            harness.requests().await.iter().filter(|request| request.code == 409).count(),
            2
        );
        assert_eq!(harness.journal().lines(), ["create w", "delete w"]);
    }

    #[tokio::test]
    async fn an_object_first_seen_during_deletion_is_left_alone() {
        let harness = harness!();
        harness
            .create("a-leaving", json!({"metadata": {"finalizers": ["other.example.com/x"]}}))
            .await;
        harness.widgets().delete("a-leaving").await.unwrap();
        harness.create("b", json!({})).await;
        let _running = harness.run(harness.operator().concurrency(1)).await;
        harness.until_recorded("b", "create/create").await;
        assert_eq!(harness.journal().lines(), ["create b"]);
        assert!(harness.writes().await.iter().all(|write| write.ends_with(" b")));
        assert_eq!(harness.complaints(), [""; 0]);
    }

    #[tokio::test]
    async fn a_wiped_or_rolled_back_record_is_restored_from_memory() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"size": 1}})).await;
        let first = harness.until_recorded("w", "create/create").await;

        let file = tempfile::NamedTempFile::new().unwrap();
        let replacement = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Widget",
            "metadata": {"name": "w"},
            "spec": {"size": 2},
        });
        std::fs::write(&file, replacement.to_string()).unwrap();
        harness.kubectl(&["replace", "--validate=false", "-f", file.path().to_str().unwrap()]);
        harness.journal().until("update 2").await;
        assert_eq!(
            finalizers(&harness.until_recorded("w", "update/update/spec.size").await),
            [FINALIZER]
        );

        let rollback = json!({
            "metadata": {"annotations": first["metadata"]["annotations"]},
            "spec": {"size": 1},
        });
        harness.widgets().patch("w", rollback).await.unwrap();
        harness.journal().until("update 1").await;
        assert_eq!(harness.journal().lines(), ["create w", "update 2", "update 1"]);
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
        let harness = harness!();
        let _running = harness.run(harness.operator()).await;
        harness.create("w", json!({"spec": {"size": 1}})).await;
        assert_eq!(finalizers(&harness.until_recorded("w", "either/create").await), [""; 0]);
        let outage = harness.inject_checked(Fault::refuse());
        until("a failed reconnection", async || (outage.hits() > 2).then_some(())).await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        harness.create("w", json!({"spec": {"size": 2}})).await;
        drop(outage);
        harness.until_recorded("w", "either/create").await;
        assert_eq!(harness.journal().lines(), ["Create 1", "Delete 1", "Create 2"]);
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
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"value": false}})).await;
        harness.journal().until("Field").await;
        for (done, value) in
            [json!(null), json!(0), json!(null), json!(""), json!(null)].into_iter().enumerate()
        {
            harness.set_spec("w", json!({"value": value, "unrelated": done})).await;
            harness.journal().until_count("Field", done + 2).await;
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
            harness.journal().starting_with("Field"),
            changes.map(|change| format!("Field spec.value: {change}"))
        );
        assert_eq!(
            harness.journal().starting_with("Update"),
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
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"size": 1}})).await;
        harness
            .widgets()
            .until("w", |widget| {
                widget["status"]["phase"] == "Ready" && widget["metadata"]["labels"]["runs"] == "1"
            })
            .await
            .unwrap();
        harness.set_spec("w", json!({"size": 2})).await;
        harness.journal().until_count("1", 2).await;
        assert_eq!(
            harness.journal().lines(),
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
        let harness = harness!();
        let _operator = harness.run(harness.operator()).await;
        let refusals = harness
            .inject_checked(Fault::reply(503, "busy").on(|request| request.method == "PATCH"));
        harness.create("w", json!({"spec": {"size": 1}})).await;
        until("a try at the finalizer", async || (refusals.hits() > 0).then_some(()))
            .await
            .unwrap();
        harness.widgets().delete("w").await.unwrap();
        drop(refusals);
        // Its successor's turn comes after its own last one.
        harness.create("w", json!({"spec": {"size": 2}})).await;
        harness.journal().until("Create 2").await;
        assert_eq!(harness.journal().lines(), ["Create 2"]);
    }
}
