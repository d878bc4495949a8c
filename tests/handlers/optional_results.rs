//! Handlers that return `None` in place of their whole result.

use operator_tests::*;

#[on::create]
async fn provision(_widget: &Widget) -> Value {
    json!({"id": "i-1"})
}

#[on::reconcile]
async fn serve(widget: &Widget) -> Option<Value> {
    let serving = json!({"type": "Serving", "status": "True", "reason": "Up", "message": ""});
    (widget.spec.size > 0).then(|| json!({"url": "http://w", "conditions": [serving]}))
}

#[on::reconcile(status = "size")]
async fn measure(widget: &Widget) -> Option<Value> {
    (widget.spec.size > 0).then(|| json!(widget.spec.size))
}

#[on::reconcile(replace = false)]
async fn remember(widget: &Widget) -> Option<Value> {
    (widget.spec.size > 0).then(|| json!({"hasServed": true}))
}

#[tokio::test]
async fn a_reconcilers_none_removes_what_it_had_set_unless_it_merges() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"spec": {"size": 1}})).await;
    harness.settle().await.unwrap();
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(widget["status"]["url"], "http://w");
    assert_eq!(condition(&widget, "Serving")["status"], "True");

    harness.set_spec("w", json!({"size": 0})).await;
    harness.settle().await.unwrap();
    let mut widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(*condition(&widget, "Serving"), Value::Null);
    widget["status"].as_object_mut().unwrap().remove("conditions");
    assert_eq!(widget["status"], json!({"id": "i-1", "hasServed": true}));
}
