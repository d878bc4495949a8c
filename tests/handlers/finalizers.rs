//! When the finalizer comes off, with several releases and installations.

use operator_tests::*;

const HERE: &str = module_path!();
/// A release waits 30 s for a sign that another release has begun to clean up.
const LONGER_THAN_A_PEER_WAITS: Duration = Duration::from_secs(31);

fn release(harness: &Harness, module: &str) -> Operator {
    let operator =
        Operator::new(OPERATOR).module(format!("{HERE}::{module}")).state(harness.journal());
    operator.namespace(harness.namespace()).health_addr(([127, 0, 0, 1], 0).into())
}

mod cleaning {
    use super::*;

    #[on::create]
    async fn provision(_widget: &Widget) {}

    #[on::delete(unmatched)]
    async fn deprovision(widget: &Widget, journal: Journal) {
        journal.note(format!("deprovision {}", widget.name_any()));
        if widget.spec.mode == "slow" {
            journal.until_set("finish").await;
        }
    }
}

mod following {
    use super::*;

    #[on::daemon]
    async fn follow(_widget: &Widget, stop: Stop, journal: Journal) {
        stop.wait().await;
        journal.note("stopping");
        journal.until_set("finish").await;
    }
}

mod plain {
    use super::*;

    #[on::create]
    async fn provision(_widget: &Widget) {}

    /// Runs after the pass has decided on the finalizer.
    #[on::reconcile]
    async fn look(widget: &Widget, journal: Journal) {
        journal.note(format!("look {} {}", widget.name_any(), widget.spec.size));
    }

    #[on::event]
    async fn see(widget: &Widget, journal: Journal) {
        journal.note(format!(
            "see {} {}",
            widget.name_any(),
            widget.metadata.deletion_timestamp.is_some()
        ));
    }
}

mod locking {
    use super::*;

    #[on::update(field = "spec.size", finally = unlock)]
    async fn resize(widget: &Widget, journal: Journal) {
        journal.note(format!("resize {}", widget.name_any()));
        journal.until_set(&widget.name_any()).await;
    }

    async fn unlock(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("unlock {} {:?}", widget.name_any(), attempt.ending().unwrap()));
    }
}

mod narrow {
    use super::*;

    #[on::create(labels = "rare")]
    async fn provision(_widget: &Widget) {}
}

async fn held(harness: &Harness, name: &str, rest: Value) -> Value {
    harness.create(name, rest).await;
    harness.widgets().until(name, |widget| finalizers(widget) == [FINALIZER]).await.unwrap()
}

/// Asserts that the finalizer never came off between its first state with one and now.
async fn assert_held_throughout(harness: &Harness, history: &History, name: &str) {
    let states = history.up_to(&harness.widgets().get(name).await.unwrap().unwrap()).await;
    let held: Vec<_> = states.iter().map(|state| finalizers(state) == [FINALIZER]).collect();
    assert!(held.is_sorted() && held.len() < 10, "{held:?}");
}

#[tokio::test]
async fn a_release_without_the_delete_handler_leaves_it_to_the_one_that_has_it() {
    let harness = harness!();
    let history = History::of(&harness, WIDGETS).await;
    let _with = harness.run(release(&harness, "cleaning")).await;
    held(&harness, "w", json!({"spec": {"mode": "slow"}})).await;
    // `advance` waits for running handlers, so this release has a harness and a clock of its own.
    let peer = harness!();
    let _without = peer.run(release(&harness, "plain")).await;
    harness.journal().until("look w 0").await;
    harness.widgets().delete("w").await.unwrap();
    let has_begun =
        |widget: &Value| record(widget)["handlers"]["deprovision/delete"]["open"].is_object();
    harness.widgets().until("w", has_begun).await.unwrap();
    peer.advance(LONGER_THAN_A_PEER_WAITS).await.unwrap();
    peer.until_logged("which has begun").await;
    assert_held_throughout(&harness, &history, "w").await;
    harness.journal().set("finish");
    harness.widgets().until_gone("w").await.unwrap();
    assert_eq!(harness.journal().count("deprovision"), 1);
}

#[tokio::test]
async fn a_release_without_the_daemon_leaves_it_too() {
    let harness = harness!();
    let history = History::of(&harness, WIDGETS).await;
    let _running = [
        harness.run(release(&harness, "following")).await,
        harness.run(release(&harness, "plain")).await,
    ];
    held(&harness, "w", json!({})).await;
    harness.set_spec("w", json!({"size": 1})).await;
    harness.journal().until("look w 1").await;
    harness.widgets().delete("w").await.unwrap();
    harness.journal().until("see w true").await;
    harness.journal().until("stopping").await;
    assert_held_throughout(&harness, &history, "w").await;
    harness.journal().set("finish");
    harness.widgets().until_gone("w").await.unwrap();
}

#[tokio::test]
async fn installations_that_split_objects_by_label_keep_to_their_own() {
    let harness = harness!();
    let history = History::of(&harness, WIDGETS).await;
    let installation = |labels: &'static str| {
        let operator =
            release(&harness, "cleaning").configure("provision", |handler| handler.labels(labels));
        operator.configure("deprovision", |handler| handler.labels(labels)).concurrency(1)
    };
    let labelled = |shard: &str| json!({"metadata": {"labels": {"shard": shard}}});
    let a = harness.run(installation("shard=a")).await;
    held(&harness, "of-a", labelled("a")).await;
    a.stop().await.unwrap();
    let _b = harness.run(installation("shard=b")).await;
    held(&harness, "of-b", labelled("b")).await;
    harness.widgets().delete("of-a").await.unwrap();
    held(&harness, "later", labelled("b")).await;
    assert_held_throughout(&harness, &history, "of-a").await;
    assert_eq!(harness.journal().lines(), [""; 0]);

    let _a = harness.run(installation("shard=a")).await;
    harness.widgets().until_gone("of-a").await.unwrap();
    assert_held_throughout(&harness, &history, "of-b").await;
    assert_eq!(harness.journal().lines(), ["deprovision of-a"]);
}

#[tokio::test]
async fn a_delete_handler_that_no_release_has_delays_a_deletion_and_says_so() {
    let harness = harness!();
    let with = harness.run(release(&harness, "cleaning")).await;
    held(&harness, "w", json!({})).await;
    with.stop().await.unwrap();
    let _without = harness.run(release(&harness, "plain")).await;
    harness.widgets().delete("w").await.unwrap();
    harness.settle().await.unwrap();
    assert!(harness.widgets().get("w").await.unwrap().is_some());
    harness.advance(LONGER_THAN_A_PEER_WAITS).await.unwrap();
    harness.widgets().until_gone("w").await.unwrap();
    assert_says!(harness.until_logged("in vain").await, r#".retired("deprovision/delete")"#);
}

#[tokio::test]
async fn a_retired_handlers_finalizer_comes_off_objects_that_no_handler_selects() {
    let harness = harness!();
    let with = harness.run(release(&harness, "cleaning")).await;
    held(&harness, "w", json!({})).await;
    with.stop().await.unwrap();
    let _retiring = harness.run(release(&harness, "narrow").retired("deprovision")).await;
    harness.widgets().until("w", |widget| finalizers(widget).is_empty()).await.unwrap();
}

#[tokio::test]
async fn an_installation_does_not_close_anothers_change() {
    let harness = harness!();
    let mut running = Vec::new();
    harness.journal().set("b");
    for shard in ["a", "b"] {
        let operator = release(&harness, "locking")
            .configure("resize", |handler| handler.labels(format!("shard={shard}")));
        running.push(harness.run(operator.concurrency(1)).await);
        harness.create(shard, json!({"metadata": {"labels": {"shard": shard}}})).await;
        harness.until_recorded(shard, "resize/update/spec.size").await;
        harness.set_spec(shard, json!({"size": 1})).await;
        harness.journal().until(&format!("resize {shard}")).await;
    }
    harness.journal().until("unlock b").await;
    harness.journal().set("a");
    harness.journal().until("unlock a").await;
    assert_eq!(
        harness.journal().lines(),
        ["resize a", "resize b", "unlock b Succeeded", "unlock a Succeeded"]
    );
}
