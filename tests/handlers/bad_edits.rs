//! An edit that cannot be written fails the attempt that made it.

use std::collections::BTreeMap;

use operator_tests::*;

#[on::create(labels = "by=create", condition = "Ready", backoff = "1h")]
#[on::reconcile(labels = "by=reconcile", condition = "Ready", backoff = "1h")]
async fn label(widget: &Widget, edit: Edit) {
    match &*widget.spec.mode {
        "list" => edit.merge(json!([{"op": "add", "path": "/spec/size", "value": 1}])),
        "text" => edit.merge(r#"{"spec": {"size": 1}}"#),
        // The keys of a JSON map must be strings.
        "not JSON" => edit.merge(BTreeMap::from([((1, 2), 3)])),
        _ => edit.merge(json!({"metadata": {"labels": {"edited": "yes"}}})),
    };
}

/// Returns the message of the failure, after it has seen that a good edit then succeeds.
async fn failure_of(by: &str, mode: &str) -> Value {
    let harness = harness!();
    let widgets = harness.widgets();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"by": by}}, "spec": {"mode": mode}})).await;
    harness.advance(Duration::ZERO).await.unwrap();
    let failed = widgets.get("w").await.unwrap().unwrap();
    assert_eq!(condition(&failed, "Ready")["status"], "False");
    assert!(harness.calls_of("label")[0].error.is_some());

    harness.set_spec("w", json!({"mode": "map"})).await;
    widgets.until("w", |widget| widget["metadata"]["labels"]["edited"] == "yes").await.unwrap();
    condition(&failed, "Ready")["message"].clone()
}

#[tokio::test]
async fn merging_a_list_fails_a_create_handler() {
    assert_says!(failure_of("create", "list").await, "Edit::merge", "map");
}

#[tokio::test]
async fn merging_a_string_fails_a_reconciler() {
    assert_says!(failure_of("reconcile", "text").await, "Edit::merge", "map");
}

#[tokio::test]
async fn merging_what_is_not_json_fails_the_attempt() {
    assert_says!(failure_of("create", "not JSON").await, "JSON");
}
