//! A change of a child wakes the unfinished handler that made the child, whatever its attribute.

use k8s_openapi::api::apps::v1::Deployment;
use operator_tests::*;

#[on::create(labels = "by=create", condition = "Ready")]
#[on::update(labels = "by=update", field = "spec.size", condition = "Ready")]
async fn deploy(widget: &Widget, deployments: Children<Deployment>) -> Result<()> {
    let labels = json!({"app": "web"});
    let container = json!({"name": "web", "image": format!("web:{}", widget.spec.size)});
    let desired = serde_json::from_value(json!({
        "metadata": {"name": "web"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [container]}},
        },
    }))?;
    require_ready(&deployments.apply(desired).await?)?;
    Ok(())
}

async fn miss_the_deadline(harness: &Harness) {
    harness.workloads().fail::<Deployment>("web", "it has timed out progressing").await.unwrap();
    let has_failed = until("the handler to be parked", async || {
        harness.advance(Duration::from_secs(60)).await.unwrap();
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        record(&widget).to_string().contains("parked").then_some(())
    });
    has_failed.await.unwrap();
}

/// Lets the Deployment recover, and asserts that the handler finishes with no time passing.
async fn assert_finishes_with_the_deployment(harness: &Harness) {
    harness.workloads().succeed::<Deployment>("web").await.unwrap();
    harness.settle().await.unwrap();
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    let ready = condition(&widget, "Ready");
    assert_eq!(ready["status"], "True", "{ready}");

    // A finished handler is not woken.
    let calls = harness.calls_of("deploy").len();
    harness.workloads().fail::<Deployment>("web", "it has timed out again").await.unwrap();
    harness.settle().await.unwrap();
    assert_eq!(harness.calls_of("deploy").len(), calls);
}

#[tokio::test]
async fn a_parked_create_handler_finishes_when_its_deployment_recovers() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"by": "create"}}})).await;
    miss_the_deadline(&harness).await;
    assert_finishes_with_the_deployment(&harness).await;
}

#[tokio::test]
async fn a_create_handler_that_was_parked_before_a_restart_is_woken_too() {
    let harness = harness!();
    let running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"by": "create"}}})).await;
    miss_the_deadline(&harness).await;
    running.stop().await.unwrap();
    let _running = harness.start_operator().await;
    harness.settle().await.unwrap();
    assert_finishes_with_the_deployment(&harness).await;
}

#[tokio::test]
async fn a_parked_create_handler_finishes_if_its_deployment_recovered_while_no_operator_ran() {
    let harness = harness!();
    let running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"by": "create"}}})).await;
    miss_the_deadline(&harness).await;
    running.stop().await.unwrap();
    harness.workloads().succeed::<Deployment>("web").await.unwrap();
    let _running = harness.start_operator().await;
    harness.settle().await.unwrap();
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(condition(&widget, "Ready")["status"], "True");
}

#[tokio::test]
async fn a_parked_update_handler_finishes_when_its_deployment_recovers() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"by": "update"}}})).await;
    harness.settle().await.unwrap();
    harness.set_spec("w", json!({"size": 1})).await;
    miss_the_deadline(&harness).await;
    assert_finishes_with_the_deployment(&harness).await;
}
