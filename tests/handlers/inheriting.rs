//! `Operator::inherit_finalizer`, which takes over an earlier operator's finalizer.

use operator_tests::*;

const OLD: &str = "old.example.com/cleanup";
const OTHER: &str = "other.example.com/x";

#[on::delete(labels = "ours")]
async fn clean_up(widget: &Widget, journal: Journal) {
    journal.note(widget.name_any());
}

#[on::reconcile(labels = "unguarded")]
async fn serve(_widget: &Widget) {}

async fn create(harness: &Harness, name: &str, label: &str) {
    let metadata = json!({"labels": {label: ""}, "finalizers": [OLD, OTHER]});
    harness.create(name, json!({"metadata": metadata})).await;
}

async fn finalizers_of(harness: &Harness, name: &str) -> Vec<String> {
    let widget = harness.widgets().get(name).await.unwrap().unwrap();
    finalizers(&widget).into_iter().map(str::to_owned).collect()
}

#[tokio::test]
async fn one_write_swaps_it_on_the_objects_that_a_handler_selects() {
    let harness = harness!();
    for label in ["ours", "unguarded", "theirs"] {
        create(&harness, label, label).await;
    }
    let _running = harness.run(harness.operator().inherit_finalizer(OLD)).await;
    harness.settle().await.unwrap();
    assert_eq!(finalizers_of(&harness, "ours").await, [OTHER, FINALIZER]);
    assert_eq!(finalizers_of(&harness, "unguarded").await, [OTHER]);
    assert_eq!(finalizers_of(&harness, "theirs").await, [OLD, OTHER]);
    let mut writes = harness.writes().await;
    writes.sort();
    assert_eq!(writes, ["patch widgets ours", "patch widgets unguarded"]);
    assert_eq!(harness.journal().count(""), 0);
}

#[tokio::test]
async fn an_object_that_was_deleted_between_the_operators_gets_its_delete_handler() {
    let harness = harness!();
    create(&harness, "w", "ours").await;
    harness.widgets().delete("w").await.unwrap();
    let _running = harness.run(harness.operator().inherit_finalizer(OLD)).await;
    harness.widgets().until("w", |widget| finalizers(widget) == [OTHER]).await.unwrap();
    assert_eq!(harness.journal().lines(), ["w"]);
}

#[tokio::test]
async fn a_finalizer_that_cannot_be_an_earlier_operators_stops_the_start() {
    let harness = harness!();
    for name in ["", FINALIZER, "foregroundDeletion", "kubernetes.io/pvc-protection"] {
        let refusal = harness.refusal(harness.operator().inherit_finalizer(name)).await;
        assert_says!(refusal, format!("`inherit_finalizer({name:?})`"));
    }
}
