//! The result of a reconciler or a timer is all that this handler has to say. What the handler
//! returned before and now omits goes, and what anybody else wrote stays.

use operator_tests::*;

/// Sets the Widget's size, and returns its status once a handler has copied the size there.
async fn status_after(harness: &Harness, size: u32) -> Value {
    harness.set_spec("w", json!({"size": size})).await;
    let widgets = harness.widgets();
    let copied = until("the size in the status", async || {
        // A timer needs a tick.
        harness.advance(Duration::from_secs(3600)).await.unwrap();
        let mut widget = widgets.get("w").await.unwrap().unwrap();
        (widget["status"]["size"] == size).then(|| widget["status"].take())
    });
    copied.await.unwrap()
}

/// A result with `size` members, which has a problem if there are several.
fn report(widget: &Widget) -> Value {
    let size = widget.spec.size;
    let members: Value = (0..size).map(|number| (format!("m{number}"), number)).collect();
    let mut result = json!({"size": size, "members": members, "problem": null});
    if size > 1 {
        result["problem"] = json!("crowded");
        result["since"] = json!("noon");
    }
    result
}

async fn write_status_as(harness: &Harness, manager: &str, status: Value) {
    let target = format!("w/status?fieldManager={manager}");
    harness.widgets().patch(&target, json!({"status": status})).await.unwrap();
}

async fn what_is_omitted_goes(harness: &Harness) {
    harness.create("w", json!({"spec": {"size": 3}})).await;
    let _running = harness.start_operator().await;
    assert_eq!(status_after(harness, 3).await["problem"], "crowded");
    assert_eq!(status_after(harness, 1).await, json!({"size": 1, "members": {"m0": 0}}));
}

async fn what_is_omitted_goes_after_a_restart(harness: &Harness) {
    harness.create("w", json!({"spec": {"size": 3}})).await;
    let running = harness.start_operator().await;
    status_after(harness, 3).await;
    running.stop().await.unwrap();
    harness.set_spec("w", json!({"size": 1})).await;
    let _running = harness.start_operator().await;
    assert_eq!(status_after(harness, 1).await, json!({"size": 1, "members": {"m0": 0}}));
}

mod reconciler {
    use super::*;

    #[on::reconcile]
    async fn serve(widget: &Widget) -> Value {
        report(widget)
    }

    #[tokio::test]
    async fn a_map_shrinks_and_a_none_or_an_omitted_member_goes() {
        what_is_omitted_goes(&harness!()).await;
    }

    #[tokio::test]
    async fn what_it_returned_before_a_restart_goes_too() {
        what_is_omitted_goes_after_a_restart(&harness!()).await;
    }

    #[tokio::test]
    async fn its_field_manager_is_named_after_the_function() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        let _running = harness.start_operator().await;
        status_after(&harness, 1).await;
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        assert_says!(widget["metadata"]["managedFields"], format!("\"{OPERATOR}/serve\""));
    }

    #[tokio::test]
    async fn what_another_controller_or_an_earlier_release_wrote_stays() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"size": 3}})).await;
        write_status_as(&harness, "other", json!({"foreign": 1, "members": {"guest": 9}})).await;
        write_status_as(&harness, OPERATOR, json!({"earlier": 1, "members": {"old": 8}})).await;
        let _running = harness.start_operator().await;
        status_after(&harness, 3).await;
        write_status_as(&harness, "other", json!({"note": "later"})).await;
        let wanted = json!({
            "size": 1,
            "members": {"m0": 0, "guest": 9, "old": 8},
            "foreign": 1,
            "earlier": 1,
            "note": "later",
        });
        assert_eq!(status_after(&harness, 1).await, wanted);
    }
}

mod timer {
    use super::*;

    #[on::timer(interval = "1h")]
    async fn probe(widget: &Widget) -> Value {
        report(widget)
    }

    #[tokio::test]
    async fn a_map_shrinks_and_a_none_or_an_omitted_member_goes() {
        what_is_omitted_goes(&harness!()).await;
    }

    #[tokio::test]
    async fn what_it_returned_before_a_restart_goes_too() {
        what_is_omitted_goes_after_a_restart(&harness!()).await;
    }
}

mod no_subresource {
    use super::*;

    #[on::reconcile("test.example.com", "v1", "flatpools")]
    async fn serve(pool: &DynamicObject) -> Value {
        let spec = serde_json::from_value(pool.data["spec"].clone()).unwrap();
        report(&Widget::new("w", spec))
    }

    #[tokio::test]
    async fn what_a_reconciler_returned_before_a_restart_goes() {
        let harness = harness!();
        harness.install(crd("FlatPool", json!({}), json!({"subresources": null}))).await;
        let pools = harness.at("/apis/test.example.com/v1/namespaces/NS/flatpools");
        let mut status = Value::Null;
        for size in [3, 1] {
            let pool = json!({
                "apiVersion": "test.example.com/v1",
                "kind": "FlatPool",
                "metadata": {"name": "p"},
                "spec": {"size": size},
            });
            pools.apply(pool).await.unwrap();
            let running = harness.start_operator().await;
            harness.settle().await.unwrap();
            running.stop().await.unwrap();
            status = pools.get("p").await.unwrap().unwrap()["status"].take();
        }
        assert_eq!(status, json!({"size": 1, "members": {"m0": 0}}));
    }
}

mod merging {
    use super::*;

    #[on::reconcile(replace = false)]
    async fn serve(widget: &Widget) -> Value {
        report(widget)
    }

    #[tokio::test]
    async fn with_replace_false_nothing_goes() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"size": 2}})).await;
        let _running = harness.start_operator().await;
        let mut wanted = status_after(&harness, 2).await;
        wanted["size"] = json!(1);
        assert_eq!(status_after(&harness, 1).await, wanted);
    }
}

mod shared_struct {
    use super::*;

    #[derive(Default, Serialize)]
    struct Status {
        id: Option<String>,
        size: Option<u32>,
        problem: Option<&'static str>,
        checked: Option<bool>,
    }

    #[on::create]
    async fn provision(_widget: &Widget) -> Status {
        Status { id: Some("i-1".into()), ..Status::default() }
    }

    #[on::timer(interval = "1h")]
    async fn check(_widget: &Widget) -> Status {
        Status { checked: Some(true), ..Status::default() }
    }

    /// At size 3 it also makes an edit, and in the mode `echo` it returns the id that it sees.
    #[on::reconcile]
    async fn serve(widget: &Widget, edit: Edit) -> Status {
        let mut status = Status { size: Some(widget.spec.size), ..Status::default() };
        if widget.spec.size == 3 {
            edit.status(json!({"edited": true}));
            status.problem = Some("crowded");
            if widget.spec.mode == "echo" {
                let stored = widget.status.clone().unwrap_or_default();
                status.id = stored["id"].as_str().map(str::to_owned);
            }
        }
        status
    }

    async fn the_id_stays(mode: &str) {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"size": 2, "mode": mode}})).await;
        harness.until_recorded("w", "provision/create").await;
        assert_eq!(status_after(&harness, 3).await["id"], "i-1");
        let mut wanted = json!({"id": "i-1", "size": 1, "checked": true, "edited": true});
        assert_eq!(status_after(&harness, 1).await, wanted);

        running.stop().await.unwrap();
        let _running = harness.start_operator().await;
        wanted["size"] = json!(2);
        assert_eq!(status_after(&harness, 2).await, wanted);
    }

    #[tokio::test]
    async fn a_reconcilers_none_leaves_the_id_that_create_returned() {
        the_id_stays("").await;
    }

    #[tokio::test]
    async fn a_reconciler_that_once_echoed_the_id_does_not_remove_it() {
        the_id_stays("echo").await;
    }
}

mod conditions {
    use super::*;

    /// One condition for each word of the Widget's mode.
    #[on::create(labels = "by=create")]
    #[on::reconcile(labels = "by=reconcile")]
    async fn serve(widget: &Widget) -> Value {
        let types = widget.spec.mode.split_whitespace();
        let conditions: Vec<_> =
            types.map(|kind| json!({"type": kind, "status": "True"})).collect();
        json!({"size": widget.spec.size, "conditions": conditions})
    }

    async fn create_beside_another_controller(harness: &Harness, by: &str, mode: &str) {
        let widget = json!({"metadata": {"labels": {"by": by}}, "spec": {"size": 1, "mode": mode}});
        harness.create("w", widget).await;
        let foreign = json!({"conditions": [{"type": "Other", "status": "True"}]});
        write_status_as(harness, "other", foreign).await;
    }

    fn types(status: &Value) -> Vec<&str> {
        let conditions = status["conditions"].as_array().into_iter().flatten();
        let mut types: Vec<_> = conditions.filter_map(|one| one["type"].as_str()).collect();
        types.sort_unstable();
        types
    }

    #[tokio::test]
    async fn a_reconcilers_empty_list_leaves_another_controllers_condition() {
        let harness = harness!();
        create_beside_another_controller(&harness, "reconcile", "").await;
        let _running = harness.start_operator().await;
        assert_eq!(types(&status_after(&harness, 1).await), ["Other"]);
    }

    #[tokio::test]
    async fn a_create_handlers_list_merges_by_type() {
        let harness = harness!();
        create_beside_another_controller(&harness, "create", "Made").await;
        let _running = harness.start_operator().await;
        assert_eq!(types(&status_after(&harness, 1).await), ["Made", "Other"]);
    }

    #[tokio::test]
    async fn a_type_that_the_reconciler_now_omits_goes_also_after_a_restart() {
        let harness = harness!();
        create_beside_another_controller(&harness, "reconcile", "A B").await;
        let running = harness.start_operator().await;
        assert_eq!(types(&status_after(&harness, 1).await), ["A", "B", "Other"]);
        harness.set_spec("w", json!({"mode": "A"})).await;
        assert_eq!(types(&status_after(&harness, 2).await), ["A", "Other"]);
        running.stop().await.unwrap();

        // The list is atomic, so this write makes the other controller its only field manager.
        let mut widget = harness.widgets().get("w").await.unwrap().unwrap();
        let mut conditions = widget["status"]["conditions"].take();
        conditions.as_array_mut().unwrap().push(json!({"type": "Second", "status": "True"}));
        write_status_as(&harness, "other", json!({"conditions": conditions})).await;
        harness.set_spec("w", json!({"mode": ""})).await;
        let _running = harness.start_operator().await;
        assert_eq!(types(&status_after(&harness, 3).await), ["Other", "Second"]);
    }
}
