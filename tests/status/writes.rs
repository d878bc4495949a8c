//! What is written, how often, and what happens when a write fails.

use operator_tests::*;

const MAIN: &str = "patch widgets w";
const STATUS: &str = "patch widgets/status w";

mod budget {
    use super::*;

    pub mod recorded {
        use super::*;

        #[on::create]
        #[on::update]
        async fn copy(widget: &Widget, edit: Edit, journal: Journal) -> Value {
            journal.note(widget.name_any());
            edit.annotation("size", widget.spec.size.to_string());
            json!({"size": widget.spec.size, "unset": null})
        }

        #[tokio::test]
        async fn create_takes_two_writes_update_three_and_a_restart_none() {
            let harness = harness!();
            let running = harness.start_operator().await;
            harness.create("w", json!({"spec": {"size": 1}})).await;
            assert_eq!(
                harness.until_recorded("w", "copy/create").await["status"],
                json!({"size": 1})
            );
            assert_eq!(harness.until_writes(2).await, [STATUS, MAIN]);

            harness.set_spec("w", json!({"size": 2})).await;
            harness
                .widgets()
                .until("w", |widget| widget["metadata"]["annotations"]["size"] == "2")
                .await
                .unwrap();
            running.stop().await.unwrap();
            assert_eq!(harness.writes().await[2..], [MAIN, STATUS, MAIN]);

            harness.create("x", json!({})).await;
            let _running = harness.run(harness.operator().concurrency(1)).await;
            harness.until_recorded("x", "copy/create").await;
            assert_eq!(
                harness.until_writes(7).await[5..],
                ["patch widgets/status x", "patch widgets x"]
            );
            assert_eq!(harness.journal().lines(), ["w", "w", "x"]);
        }

        #[tokio::test]
        async fn a_shutdown_waits_for_a_write_that_is_being_retried() {
            let harness = harness!();
            let running = harness.run(harness.operator()).await;
            let _busy = harness.inject_checked(
                Fault::reply(429, "busy").on(|request| request.method == "PATCH").times(2),
            );
            harness.create("w", json!({})).await;
            harness.until_logged("cannot write the status").await;
            running.stop().await.unwrap();
            let widget = harness.widgets().get("w").await.unwrap().unwrap();
            assert_eq!(record(&widget)["handlers"]["copy/create"]["done"], true);
        }

        #[tokio::test]
        async fn a_failed_or_unanswered_write_is_retried_alone() {
            let harness = harness!();
            let running = harness.run(harness.operator()).await;
            let refused = harness.inject_checked(
                Fault::reply(503, "busy").on(|request| request.uri.contains("/status")).times(2),
            );
            let unanswered = harness
                .inject_checked(Fault::cut(0).on(|request| request.uri.contains("/w?")).times(1));
            harness.create("w", json!({"spec": {"size": 1}})).await;
            harness.widgets().until("w", |widget| widget["status"]["size"] == 1).await.unwrap();
            harness.until_recorded("w", "copy/create").await;
            harness.set_spec("w", json!({"size": 2})).await;
            harness
                .widgets()
                .until("w", |widget| widget["metadata"]["annotations"]["size"] == "2")
                .await
                .unwrap();
            running.stop().await.unwrap();
            assert_eq!(
                (refused.hits(), unanswered.hits(), harness.journal().lines().len()),
                (2, 1, 2)
            );
        }
    }

    mod guarded {
        use super::*;

        #[on::delete]
        async fn delete(_widget: &Widget) {}

        #[tokio::test]
        async fn a_finalizer_adds_one_write() {
            let harness = harness!();
            let running = harness
                .run(harness.operator().module("behaviour::status::writes::budget::recorded"))
                .await;
            harness.create("w", json!({})).await;
            harness.until_recorded("w", "copy/create").await;
            harness.widgets().delete("w").await.unwrap();
            harness.widgets().until_gone("w").await.unwrap();
            running.stop().await.unwrap();
            assert_eq!(harness.writes().await, [MAIN, STATUS, MAIN, MAIN]);
            assert_eq!(harness.complaints(), [""; 0]);
        }
    }

    mod level {
        use super::*;

        #[on::reconcile(status = "copy")]
        async fn copy(widget: &Widget, journal: Journal) -> (u32, Requeue) {
            journal.note(widget.spec.size);
            (
                widget.spec.size,
                if widget.spec.mode == "poll" {
                    Requeue::after(Duration::ZERO)
                } else {
                    Requeue::never()
                },
            )
        }

        #[tokio::test]
        async fn reconcile_takes_one_write_and_keeps_no_record() {
            let harness = harness!();
            let running = harness.start_operator().await;
            harness.create("w", json!({"spec": {"size": 1}})).await;
            let widget =
                harness.widgets().until("w", |widget| widget["status"]["copy"] == 1).await.unwrap();
            assert_eq!(widget["metadata"].get("annotations"), None);
            running.stop().await.unwrap();
            assert_eq!(harness.journal().lines(), ["1"]);

            let _running = harness.start_operator().await;
            harness.journal().until_count("1", 2).await;
            harness.set_spec("w", json!({"mode": "poll"})).await;
            harness.journal().until_count("1", 10).await;
            assert_eq!(harness.writes().await, [STATUS]);
        }
    }
}

mod awkward_status {
    use super::*;

    #[on::create("test.example.com", "v1", "bares")]
    #[on::create("test.example.com", "v1", "stricts")]
    async fn report(object: &DynamicObject, edit: Edit, journal: Journal) -> Value {
        journal.note(object.name_any());
        edit.label("seen", "yes");
        object.data["spec"]["result"].clone()
    }

    #[tokio::test]
    async fn results_land_where_they_can_and_never_repeat_the_handler() {
        let harness = harness!();
        let status = json!({
            "x-kubernetes-preserve-unknown-fields": null,
            "required": ["phase"],
            "properties": {"phase": {"type": "string"}, "note": {"type": "string"}},
        });
        harness.install(crd("Bare", json!({}), json!({"subresources": null}))).await;
        harness
            .install(crd(
                "Strict",
                json!({}),
                json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}}),
            ))
            .await;
        let _running = harness.start_operator().await;
        let mut statuses = Vec::new();
        for (kind, name, result) in [
            ("Bare", "bare", json!({"phase": "Ready"})),
            ("Strict", "whole", json!({"phase": "Ready"})),
            ("Strict", "rejected", json!({"note": "no phase"})),
            ("Strict", "pruned", json!({"phase": "Ready", "extra": 1})),
            ("Strict", "scalar", json!(7)),
        ] {
            let objects = harness
                .at(&format!("/apis/test.example.com/v1/namespaces/NS/{}s", kind.to_lowercase()));
            objects
                .create(json!({
                    "apiVersion": "test.example.com/v1",
                    "kind": kind,
                    "metadata": {"name": name},
                    "spec": {"result": result},
                }))
                .await
                .unwrap();
            let object = objects
                .until(name, |object| record(object)["handlers"]["report/create"]["done"] == true)
                .await
                .unwrap();
            assert_eq!(object["metadata"]["labels"]["seen"], "yes");
            statuses.push(object["status"]["phase"].clone());
        }
        assert_eq!(json!(statuses), json!(["Ready", "Ready", null, "Ready", null]));
        assert_eq!(harness.journal().lines(), ["bare", "whole", "rejected", "pruned", "scalar"]);
        assert_eq!(
            harness.writes().await.iter().filter(|write| write.ends_with(" bare")).count(),
            1
        );
        let [rejected, pruned, scalar] = harness.complaints().try_into().unwrap();
        assert_says!(rejected, "status.phase: Required value");
        assert_says!(pruned, "dropped status.extra");
        assert_says!(scalar, "status = \"key\"");
    }
}

mod overreach {
    use super::*;

    #[on::create]
    async fn wipe(_widget: &Widget, edit: Edit) -> Result<()> {
        edit.merge(json!({
            "metadata": {"finalizers": [], "annotations": null, "uid": "x"},
            "spec": {"mode": "edited"},
        }));
        edit.status(json!({"stale": null, "phase": "Failed"}));
        bail!(Permanent::new("no"))
    }

    #[tokio::test]
    async fn an_edit_is_written_on_err_and_cannot_touch_finalizers_or_the_record() {
        let harness = harness!();
        harness
            .create(
                "w",
                json!({
                    "metadata": {
                        "finalizers": ["other.example.com/x"],
                        "annotations": {"note": "x"},
                    },
                }),
            )
            .await;
        harness.widgets().patch("w/status", json!({"status": {"stale": true}})).await.unwrap();
        let running = harness.start_operator().await;
        let widget = harness
            .widgets()
            .until("w", |widget| widget["spec"]["mode"] == "edited")
            .await
            .unwrap();
        running.stop().await.unwrap();
        assert_eq!(finalizers(&widget), ["other.example.com/x"]);
        assert_eq!(
            (&widget["status"], widget["metadata"]["annotations"].get("note")),
            (&json!({"phase": "Failed"}), None)
        );
        assert_eq!(record(&widget)["handlers"]["wipe/create"]["open"]["parked"], true);
        assert_eq!(harness.complaints().len(), 1);
    }
}
