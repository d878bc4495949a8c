//! An object that stops matching a delete handler is let go, with one warning.

use operator_tests::*;

#[on::delete(labels = "managed")]
async fn release(_widget: &Widget) {}

#[on::delete(labels = "managed", optional = true)]
async fn say_goodbye(_widget: &Widget) {}

async fn create_managed(harness: &Harness) {
    harness.create("w", json!({"metadata": {"labels": {"managed": "yes"}}})).await;
    harness.widgets().until("w", |widget| finalizers(widget) == [FINALIZER]).await.unwrap();
}

async fn assert_has_warned_once(harness: &Harness) {
    harness.settle().await.unwrap();
    let [warning] = harness.complaints().try_into().unwrap();
    assert_says!(warning, "release", "`unmatched");
    assert_says!(harness.until_event("CleanupSkipped").await["message"], "release", "`unmatched");
}

#[tokio::test]
async fn removing_the_label_takes_the_finalizer_off_with_one_warning() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create_managed(&harness).await;
    harness.set_labels("w", json!({"managed": null})).await;
    harness.widgets().until("w", |widget| finalizers(widget).is_empty()).await.unwrap();
    assert_has_warned_once(&harness).await;
}

#[tokio::test]
async fn removing_the_label_and_deleting_during_downtime_gives_the_same_warning() {
    let harness = harness!();
    let running = harness.start_operator().await;
    create_managed(&harness).await;
    running.stop().await.unwrap();
    harness.set_labels("w", json!({"managed": null})).await;
    harness.widgets().delete("w").await.unwrap();
    let _running = harness.start_operator().await;
    harness.widgets().until_gone("w").await.unwrap();
    assert_has_warned_once(&harness).await;
}
