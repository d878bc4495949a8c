//! An edit that the server rejects as invalid fails the attempt that made it.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

const INVALID: &str = "not a label's value";

#[on::create(labels = "by=create", condition = "Ready")]
async fn provision(
    widget: &Widget,
    maps: Children<ConfigMap>,
    edit: Edit,
    journal: Journal,
) -> Result<Value> {
    journal.note("provision");
    maps.apply(serde_json::from_value::<ConfigMap>(json!({"metadata": {"name": "m"}}))?).await?;
    edit.label("mode", &widget.spec.mode);
    Ok(json!({"id": 7}))
}

/// Another handler's edit is no reason to run the create handler again.
#[on::reconcile(labels = "by=create")]
async fn annotate(widget: &Widget, edit: Edit) {
    if let Some(poke) = widget.status.as_ref().and_then(|status| status["poke"].as_str()) {
        edit.annotation("poke", poke);
    }
}

#[on::update(labels = "by=update", field = "spec.mode", old = "first", condition = "Ready")]
#[on::reconcile(labels = "by=reconcile", condition = "Ready", backoff = "1h")]
async fn label(widget: &Widget, edit: Edit, journal: Journal) {
    journal.note("label");
    edit.label("mode", &widget.spec.mode);
}

#[on::create(labels = "by=step", condition = "Ready")]
async fn stepwise(widget: &Widget, edit: Edit, steps: Steps) -> Result<()> {
    edit.label("mode", &widget.spec.mode);
    steps.run("first", async { Ok(()) }).await?;
    Ok(())
}

#[on::create(labels = "by=slow", condition = "Ready")]
async fn slowly(widget: &Widget, edit: Edit, journal: Journal) {
    journal.note("slowly");
    journal.until_set("go on").await;
    edit.label("mode", &widget.spec.mode);
}

#[on::reconcile(labels = "by=slow-reconcile", condition = "Ready", backoff = "1h")]
async fn relabel(widget: &Widget, edit: Edit, journal: Journal) {
    journal.note(format!("relabel {}", widget.spec.mode));
    if widget.spec.mode != INVALID {
        journal.until_set("go on").await;
    }
    edit.label("mode", &widget.spec.mode);
}

async fn create(harness: &Harness, by: &str, mode: &str) {
    harness.create("w", json!({"metadata": {"labels": {"by": by}}, "spec": {"mode": mode}})).await;
}

async fn assert_has_failed(harness: &Harness) -> Value {
    harness.advance(Duration::ZERO).await.unwrap();
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(condition(&widget, "Ready")["status"], "False");
    assert_says!(condition(&widget, "Ready")["message"], "rejected", "metadata.labels");
    widget
}

async fn assert_an_edit_mends_it(harness: &Harness) {
    harness.set_spec("w", json!({"mode": "valid"})).await;
    let is_ready = |widget: &Value| condition(widget, "Ready")["status"] == "True";
    let widget = harness.widgets().until("w", is_ready).await.unwrap();
    assert_eq!(widget["metadata"]["labels"]["mode"], "valid");
}

#[tokio::test]
async fn a_create_handler_is_parked_with_its_result_stored_and_runs_again_only_for_an_edit() {
    let harness = harness!();
    let running = harness.start_operator().await;
    create(&harness, "create", INVALID).await;
    assert_eq!(assert_has_failed(&harness).await["status"]["id"], 7);

    harness.at("/api/v1/namespaces/NS/configmaps").delete("m").await.unwrap();
    harness.widgets().patch("w/status", json!({"status": {"poke": "yes"}})).await.unwrap();
    let is_poked = |widget: &Value| widget["metadata"]["annotations"]["poke"] == "yes";
    harness.widgets().until("w", is_poked).await.unwrap();
    harness.settle().await.unwrap();
    running.stop().await.unwrap();
    let _running = harness.start_operator().await;
    assert_has_failed(&harness).await;
    assert_eq!(harness.journal().lines(), ["provision"]);

    assert_an_edit_mends_it(&harness).await;
}

#[tokio::test]
async fn an_update_handler_is_parked_and_keeps_its_old_value() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, "update", "first").await;
    harness.settle().await.unwrap();
    harness.set_spec("w", json!({"mode": INVALID})).await;
    assert_has_failed(&harness).await;
    assert_eq!(harness.journal().lines(), ["label"]);
    assert_an_edit_mends_it(&harness).await;
}

#[tokio::test]
async fn a_reconciler_is_retried_and_its_condition_is_written_once() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, "reconcile", INVALID).await;
    let failed = assert_has_failed(&harness).await;
    harness.advance(Duration::from_secs(2 * 3600)).await.unwrap();
    harness.journal().until_count("label", 2).await;
    assert_eq!(assert_has_failed(&harness).await, failed);
    assert_an_edit_mends_it(&harness).await;
}

#[tokio::test]
async fn an_edit_that_is_rejected_at_a_step_fails_the_attempt_too() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, "step", INVALID).await;
    assert_has_failed(&harness).await;
    assert_an_edit_mends_it(&harness).await;
}

#[tokio::test]
async fn a_users_edit_during_the_call_runs_a_create_handler_again() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, "slow", INVALID).await;
    harness.journal().until("slowly").await;
    harness.set_spec("w", json!({"mode": "valid"})).await;
    harness.journal().set("go on");
    let is_ready = |widget: &Value| condition(widget, "Ready")["status"] == "True";
    let widget = harness.widgets().until("w", is_ready).await.unwrap();
    assert_eq!(widget["metadata"]["labels"]["mode"], "valid");
}

#[tokio::test]
async fn the_rejection_of_an_earlier_attempts_edit_does_not_fail_the_next_attempt() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    let outage = Fault::reply(503, "")
        .on(|request| request.method == "PATCH" && !request.uri.contains("/status"));
    let outage = harness.inject_checked(outage);
    create(&harness, "slow-reconcile", INVALID).await;
    until("the edit to fail", async || (outage.hits() > 0).then_some(())).await.unwrap();
    harness.set_spec("w", json!({"mode": "valid"})).await;
    harness.journal().until("relabel valid").await;
    drop(outage);
    let is_dropped = async || harness.log().contains("the server rejected an edit").then_some(());
    until("the rejection", is_dropped).await.unwrap();

    harness.journal().set("go on");
    let is_ready = |widget: &Value| condition(widget, "Ready")["status"] == "True";
    let is_labelled = |widget: &Value| widget["metadata"]["labels"]["mode"] == "valid";
    harness.widgets().until("w", |widget| is_ready(widget) && is_labelled(widget)).await.unwrap();
}
