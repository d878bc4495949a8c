//! What a record means across restarts and releases of an operator.

use operator_tests::*;

const HERE: &str = module_path!();

fn release(scene: &Scene, module: &str) -> Operator {
    let operator =
        Operator::new(OPERATOR).module(format!("{HERE}::{module}")).state(scene.journal.clone());
    operator.namespace(&scene.namespace).concurrency(1).health_addr(([127, 0, 0, 1], 0).into())
}

macro_rules! releases {
    ($($module:ident { $($(#[$attribute:meta])* $name:ident)* })*) => {$(
        mod $module {
            use super::*;
            $($(#[$attribute])*
            async fn $name(widget: &Widget, attempt: Attempt, journal: Journal) {
                journal.note(format!("{} {:?} {}", stringify!($name), attempt.cause(), widget.name_any()));
            })*
        }
    )*};
}

releases! {
    first { #[on::create] #[on::resume] provision #[on::update] resize }
    grown { #[on::create] provision #[on::create] register #[on::update] resize #[on::update] audit }
    narrowed { #[on::create(field = "spec")] provision #[on::update(field = "spec.size")] resize }
    renamed { #[on::create] set_up }
    renamed_with_id { #[on::create(id = "provision")] set_up }
}

async fn handled_by_the_first_release(scene: &Scene<'_>) -> Value {
    let running = scene.run(release(scene, "first")).await;
    scene.create("w", json!({})).await;
    let widget = scene.until_recorded("w", "provision/create").await;
    running.stop().await;
    widget
}

#[tokio::test]
async fn resume_runs_once_for_what_was_there_and_already_created() {
    let scene = scene!();
    handled_by_the_first_release(&scene).await;
    scene.create("x", json!({})).await;
    let _running = scene.run(release(&scene, "first")).await;
    scene.until_recorded("x", "provision/create").await;
    scene.set_spec("w", json!({"size": 1})).await;
    scene.journal.until("resize").await;
    assert_eq!(
        scene.journal.lines(),
        ["provision Create w", "provision Resume w", "provision Create x", "resize Update w"]
    );
}

#[tokio::test]
async fn a_new_create_handler_runs_and_a_new_update_handler_takes_a_baseline() {
    let scene = scene!();
    handled_by_the_first_release(&scene).await;
    scene.set_spec("w", json!({"size": 1})).await;
    let running = scene.run(release(&scene, "grown")).await;
    scene.journal.until("resize").await;
    scene.until_recorded("w", "audit/update").await;
    running.stop().await;
    assert_eq!(scene.journal.lines()[1..], ["register Create w", "resize Update w"]);
}

#[tokio::test]
async fn a_renamed_create_handler_is_held_until_somebody_says_what_it_is() {
    let scene = scene!();
    handled_by_the_first_release(&scene).await;
    let running = scene.run(release(&scene, "renamed")).await;
    assert_says!(
        scene.until_event("HandlerHeld").await["message"].as_str().unwrap(),
        "id = \"provision\"",
        ".retired(\"provision\")"
    );
    running.stop().await;

    scene.create("x", json!({})).await;
    let running = scene.run(release(&scene, "renamed_with_id")).await;
    scene.until_recorded("x", "provision/create").await;
    running.stop().await;
    assert_eq!(scene.journal.lines()[1..], ["set_up Create x"]);

    let _running = scene.run(release(&scene, "renamed").retired("provision")).await;
    assert_eq!(
        record(&scene.until_recorded("w", "set_up/create").await)["handlers"]
            .get("provision/create"),
        None
    );
}

#[tokio::test]
async fn a_new_digest_key_takes_a_new_baseline_and_runs_nothing() {
    let scene = scene!();
    let before = record(&handled_by_the_first_release(&scene).await);
    let _running = scene.run(release(&scene, "first").digest_key("sixteen bytes or more")).await;
    let after = record(
        &scene.widgets.until("w", |widget| record(widget)["key"].is_string()).await.unwrap(),
    );
    assert_ne!(after["handlers"]["resize/update"], before["handlers"]["resize/update"]);
    scene.set_spec("w", json!({"size": 1})).await;
    scene.journal.until("resize").await;
    assert_eq!(scene.journal.lines()[1..], ["provision Resume w", "resize Update w"]);
}

#[tokio::test]
async fn a_later_format_is_left_alone_and_rubbish_counts_as_a_lost_record() {
    let scene = scene!();
    let uid = scene.create("later", json!({})).await["metadata"]["uid"].take();
    scene
        .widgets
        .patch(
            "later",
            json!({"metadata": {"annotations": {RECORD: json!({"v": 2, "uid": uid}).to_string()}}}),
        )
        .await
        .unwrap();
    scene.create("rubbish", json!({"metadata": {"annotations": {RECORD: "{"}}})).await;
    let running = scene.run(release(&scene, "first")).await;
    let stored = record(&scene.until_recorded("rubbish", "provision/create").await);
    assert_eq!(
        stored["handlers"]["resize/update"].get("open"),
        None,
        "replacing the rubbish is no change"
    );
    // With one worker, its turn is over once the next object has had one.
    scene.create("next", json!({})).await;
    scene.until_recorded("next", "provision/create").await;
    running.stop().await;
    assert_eq!(scene.journal.lines(), ["provision Create rubbish", "provision Create next"]);
    assert_says!(scene.complaints().join("\n"), "format 2", "is not a record");
}

#[tokio::test]
async fn two_releases_side_by_side_do_not_fight_over_the_record() {
    let scene = scene!();
    handled_by_the_first_release(&scene).await;
    let (old, new) =
        (scene.run(release(&scene, "first")).await, scene.run(release(&scene, "grown")).await);
    scene.until_recorded("w", "register/create").await;
    scene.create("x", json!({})).await;
    scene.until_recorded("x", "register/create").await;
    old.stop().await;
    new.stop().await;
    assert_eq!(scene.writes().await.iter().filter(|write| write.ends_with(" w")).count(), 2);
}

#[tokio::test]
async fn two_operators_on_one_object_do_not_wake_each_other() {
    let scene = scene!();
    let other = Operator::new("other.example.com")
        .module(format!("{HERE}::first"))
        .state(scene.journal.clone())
        .namespace(&scene.namespace);
    let ours = scene.run(release(&scene, "first")).await;
    let theirs = scene.run(other.health_addr(([127, 0, 0, 1], 0).into())).await;
    scene.create("w", json!({})).await;
    scene
        .widgets
        .until("w", |widget| {
            widget["metadata"]["annotations"].as_object().is_some_and(|all| all.len() == 2)
        })
        .await
        .unwrap();
    scene.create("x", json!({})).await;
    scene.journal.until_count("provision Create x", 2).await;
    ours.stop().await;
    theirs.stop().await;
    assert_eq!(scene.journal.count("resize"), 0);
}

#[tokio::test]
async fn retiring_a_handler_or_changing_the_key_beside_the_old_release_runs_nothing_again() {
    let scene = scene!();
    let old = scene.run(release(&scene, "first")).await;
    scene.create("w", json!({})).await;
    scene.until_recorded("w", "provision/create").await;
    let new = scene
        .run(release(&scene, "renamed").retired("provision").digest_key("sixteen bytes or more"))
        .await;
    scene.until_recorded("w", "set_up/create").await;
    scene.create("x", json!({})).await;
    // The old release has seen x once it runs its handler, or holds it because the new one came
    // first.
    let is_held = || {
        scene.log().lines().any(|line| {
            line.contains("name=\"x\"") && line.contains("set_up/create") && line.contains(" WARN ")
        })
    };
    let has_seen_it =
        async || (scene.journal.count("provision Create x") > 0 || is_held()).then_some(());
    until("the old release to see x", has_seen_it).await.unwrap();
    old.stop().await;
    new.stop().await;
    assert_eq!(scene.journal.count("provision Create w"), 1);
    assert!(scene.writes().await.iter().filter(|write| write.ends_with(" w")).count() <= 4);
}

#[tokio::test]
async fn handlers_that_gain_a_field_repeat_nothing_and_miss_nothing() {
    let scene = scene!();
    let running = scene.run(release(&scene, "first")).await;
    for name in ["edited", "untouched"] {
        scene.create(name, json!({})).await;
        scene.until_recorded(name, "provision/create").await;
    }
    running.stop().await;
    scene.set_spec("edited", json!({"size": 1})).await;
    let _running = scene.run(release(&scene, "narrowed")).await;
    for name in ["edited", "untouched"] {
        scene.until_recorded(name, "resize/update/spec.size").await;
    }
    assert_eq!(scene.journal.lines()[2..], ["resize Update edited"]);
    assert_eq!(scene.complaints(), [""; 0]);
}
