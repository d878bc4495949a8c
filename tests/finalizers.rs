//! When the finalizer comes off, with several releases and installations.

use operator_tests::*;

const HERE: &str = module_path!();

fn release(scene: &Scene, module: &str) -> Operator {
    let operator =
        Operator::new(OPERATOR).module(format!("{HERE}::{module}")).state(scene.journal.clone());
    operator.namespace(&scene.namespace).health_addr(([127, 0, 0, 1], 0).into())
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

async fn held(scene: &Scene<'_>, name: &str, rest: Value) -> Value {
    scene.create(name, rest).await;
    scene.widgets.until(name, |widget| finalizers(widget) == [FINALIZER]).await.unwrap()
}

/// Asserts that the finalizer never came off between its first state with one and now.
async fn assert_held_throughout(scene: &Scene<'_>, history: &History, name: &str) {
    let states = history.up_to(&scene.widgets.get(name).await.unwrap().unwrap()).await;
    let held: Vec<_> = states.iter().map(|state| finalizers(state) == [FINALIZER]).collect();
    assert!(held.is_sorted() && held.len() < 10, "{held:?}");
}

#[tokio::test]
async fn a_release_without_the_delete_handler_leaves_it_to_the_one_that_has_it() {
    let scene = scene!();
    let history = History::of(&scene, WIDGETS).await;
    let _with = scene.run(release(&scene, "cleaning")).await;
    held(&scene, "w", json!({"spec": {"mode": "slow"}})).await;
    let _without = scene.run(release(&scene, "plain")).await;
    scene.journal.until("look w 0").await;
    scene.widgets.delete("w").await.unwrap();
    // The handler runs for longer than a peer waits for a sign of it.
    scene.until_logged("which has begun").await;
    assert_held_throughout(&scene, &history, "w").await;
    scene.journal.set("finish");
    scene.widgets.until_gone("w").await.unwrap();
    assert_eq!(scene.journal.count("deprovision"), 1);
}

#[tokio::test]
async fn a_release_without_the_daemon_leaves_it_too() {
    let scene = scene!();
    let history = History::of(&scene, WIDGETS).await;
    let _running =
        [scene.run(release(&scene, "following")).await, scene.run(release(&scene, "plain")).await];
    held(&scene, "w", json!({})).await;
    scene.set_spec("w", json!({"size": 1})).await;
    scene.journal.until("look w 1").await;
    scene.widgets.delete("w").await.unwrap();
    scene.journal.until("see w true").await;
    scene.journal.until("stopping").await;
    assert_held_throughout(&scene, &history, "w").await;
    scene.journal.set("finish");
    scene.widgets.until_gone("w").await.unwrap();
}

#[tokio::test]
async fn installations_that_split_objects_by_label_keep_to_their_own() {
    let scene = scene!();
    let history = History::of(&scene, WIDGETS).await;
    let installation = |labels: &'static str| {
        let operator =
            release(&scene, "cleaning").configure("provision", |handler| handler.labels(labels));
        operator.configure("deprovision", |handler| handler.labels(labels)).concurrency(1)
    };
    let labelled = |shard: &str| json!({"metadata": {"labels": {"shard": shard}}});
    let a = scene.run(installation("shard=a")).await;
    held(&scene, "of-a", labelled("a")).await;
    a.stop().await;
    let _b = scene.run(installation("shard=b")).await;
    held(&scene, "of-b", labelled("b")).await;
    scene.widgets.delete("of-a").await.unwrap();
    held(&scene, "later", labelled("b")).await;
    assert_held_throughout(&scene, &history, "of-a").await;
    assert_eq!(scene.journal.lines(), [""; 0]);

    let _a = scene.run(installation("shard=a")).await;
    scene.widgets.until_gone("of-a").await.unwrap();
    assert_held_throughout(&scene, &history, "of-b").await;
    assert_eq!(scene.journal.lines(), ["deprovision of-a"]);
}

#[tokio::test]
async fn a_delete_handler_that_no_release_has_delays_a_deletion_and_says_so() {
    let scene = scene!();
    let with = scene.run(release(&scene, "cleaning")).await;
    held(&scene, "w", json!({})).await;
    with.stop().await;
    let _without = scene.run(release(&scene, "plain")).await;
    scene.widgets.delete("w").await.unwrap();
    scene.widgets.until_gone("w").await.unwrap();
    assert_says!(scene.until_logged("in vain").await, r#".retired("deprovision/delete")"#);
}

#[tokio::test]
async fn a_retired_handlers_finalizer_comes_off_objects_that_no_handler_selects() {
    let scene = scene!();
    let with = scene.run(release(&scene, "cleaning")).await;
    held(&scene, "w", json!({})).await;
    with.stop().await;
    let _retiring = scene.run(release(&scene, "narrow").retired("deprovision")).await;
    scene.widgets.until("w", |widget| finalizers(widget).is_empty()).await.unwrap();
}

#[tokio::test]
async fn an_installation_does_not_close_anothers_change() {
    let scene = scene!();
    let mut running = Vec::new();
    scene.journal.set("b");
    for shard in ["a", "b"] {
        let operator = release(&scene, "locking")
            .configure("resize", |handler| handler.labels(format!("shard={shard}")));
        running.push(scene.run(operator.concurrency(1)).await);
        scene.create(shard, json!({"metadata": {"labels": {"shard": shard}}})).await;
        scene.until_recorded(shard, "resize/update/spec.size").await;
        scene.set_spec(shard, json!({"size": 1})).await;
        scene.journal.until(&format!("resize {shard}")).await;
    }
    scene.journal.until("unlock b").await;
    scene.journal.set("a");
    scene.journal.until("unlock a").await;
    assert_eq!(
        scene.journal.lines(),
        ["resize a", "resize b", "unlock b Succeeded", "unlock a Succeeded"]
    );
}
