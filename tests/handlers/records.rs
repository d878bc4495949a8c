//! What a record means across restarts and releases of an operator.

use operator_tests::*;

const HERE: &str = module_path!();

fn release(harness: &Harness, module: &str) -> Operator {
    let operator =
        Operator::new(OPERATOR).module(format!("{HERE}::{module}")).state(harness.journal());
    operator.namespace(harness.namespace()).concurrency(1).health_addr(([127, 0, 0, 1], 0).into())
}

macro_rules! releases {
    ($($module:ident { $($(#[$attribute:meta])* $name:ident)* })*) => {$(
        mod $module {
            use super::*;
            $($(#[$attribute])*
            async fn $name(widget: &Widget, attempt: Attempt, journal: Journal) {
                let cause = attempt.cause();
                journal.note(format!("{} {cause:?} {}", stringify!($name), widget.name_any()));
            })*
        }
    )*};
}

releases! {
    first { #[on::create] #[on::resume] provision #[on::update] resize }
    grown {
        #[on::create] provision #[on::create] register #[on::update] resize #[on::update] audit
    }
    narrowed { #[on::create(field = "spec")] provision #[on::update(field = "spec.size")] resize }
    renamed { #[on::create] set_up }
    renamed_with_id { #[on::create(id = "provision")] set_up }
}

async fn handled_by_the_first_release(harness: &Harness) -> Value {
    let running = harness.run(release(harness, "first")).await;
    harness.create("w", json!({})).await;
    let widget = harness.until_recorded("w", "provision/create").await;
    running.stop().await.unwrap();
    widget
}

#[tokio::test]
async fn resume_runs_once_for_what_was_there_and_already_created() {
    let harness = harness!();
    handled_by_the_first_release(&harness).await;
    harness.create("x", json!({})).await;
    let _running = harness.run(release(&harness, "first")).await;
    harness.until_recorded("x", "provision/create").await;
    harness.set_spec("w", json!({"size": 1})).await;
    harness.journal().until("resize").await;
    assert_eq!(
        harness.journal().lines(),
        ["provision Create w", "provision Resume w", "provision Create x", "resize Update w"]
    );
}

#[tokio::test]
async fn a_new_create_handler_runs_and_a_new_update_handler_takes_a_baseline() {
    let harness = harness!();
    handled_by_the_first_release(&harness).await;
    harness.set_spec("w", json!({"size": 1})).await;
    let running = harness.run(release(&harness, "grown")).await;
    harness.journal().until("resize").await;
    harness.until_recorded("w", "audit/update").await;
    running.stop().await.unwrap();
    assert_eq!(harness.journal().lines()[1..], ["register Create w", "resize Update w"]);
}

#[tokio::test]
async fn a_renamed_create_handler_is_held_until_somebody_says_what_it_is() {
    let harness = harness!();
    handled_by_the_first_release(&harness).await;
    let running = harness.run(release(&harness, "renamed")).await;
    assert_says!(
        harness.until_event("HandlerHeld").await["message"].as_str().unwrap(),
        "id = \"provision\"",
        ".retired(\"provision\")"
    );
    running.stop().await.unwrap();

    harness.create("x", json!({})).await;
    let running = harness.run(release(&harness, "renamed_with_id")).await;
    harness.until_recorded("x", "provision/create").await;
    running.stop().await.unwrap();
    assert_eq!(harness.journal().lines()[1..], ["set_up Create x"]);

    let _running = harness.run(release(&harness, "renamed").retired("provision")).await;
    assert_eq!(
        record(&harness.until_recorded("w", "set_up/create").await)["handlers"]
            .get("provision/create"),
        None
    );
}

#[tokio::test]
async fn a_new_digest_key_takes_a_new_baseline_and_runs_nothing() {
    let harness = harness!();
    let before = record(&handled_by_the_first_release(&harness).await);
    let _running =
        harness.run(release(&harness, "first").digest_key("sixteen bytes or more")).await;
    let after = record(
        &harness.widgets().until("w", |widget| record(widget)["key"].is_string()).await.unwrap(),
    );
    assert_ne!(after["handlers"]["resize/update"], before["handlers"]["resize/update"]);
    harness.set_spec("w", json!({"size": 1})).await;
    harness.journal().until("resize").await;
    assert_eq!(harness.journal().lines()[1..], ["provision Resume w", "resize Update w"]);
}

#[tokio::test]
async fn a_later_format_is_left_alone_and_rubbish_counts_as_a_lost_record() {
    let harness = harness!();
    let uid = harness.create("later", json!({})).await["metadata"]["uid"].take();
    harness
        .widgets()
        .patch(
            "later",
            json!({"metadata": {"annotations": {RECORD: json!({"v": 2, "uid": uid}).to_string()}}}),
        )
        .await
        .unwrap();
    harness.create("rubbish", json!({"metadata": {"annotations": {RECORD: "{"}}})).await;
    let running = harness.run(release(&harness, "first")).await;
    let stored = record(&harness.until_recorded("rubbish", "provision/create").await);
    assert_eq!(
        stored["handlers"]["resize/update"].get("open"),
        None,
        "replacing the rubbish is no change"
    );
    // With one worker, its turn is over once the next object has had one.
    harness.create("next", json!({})).await;
    harness.until_recorded("next", "provision/create").await;
    running.stop().await.unwrap();
    assert_eq!(harness.journal().lines(), ["provision Create rubbish", "provision Create next"]);
    assert_says!(harness.complaints().join("\n"), "format 2", "is not a record");
}

#[tokio::test]
async fn two_releases_side_by_side_do_not_fight_over_the_record() {
    let harness = harness!();
    handled_by_the_first_release(&harness).await;
    let (old, new) = (
        harness.run(release(&harness, "first")).await,
        harness.run(release(&harness, "grown")).await,
    );
    harness.until_recorded("w", "register/create").await;
    harness.create("x", json!({})).await;
    harness.until_recorded("x", "register/create").await;
    old.stop().await.unwrap();
    new.stop().await.unwrap();
    assert_eq!(harness.writes().await.iter().filter(|write| write.ends_with(" w")).count(), 2);
}

#[tokio::test]
async fn two_operators_on_one_object_do_not_wake_each_other() {
    let harness = harness!();
    let other = Operator::new("other.example.com")
        .module(format!("{HERE}::first"))
        .state(harness.journal())
        .namespace(harness.namespace());
    let ours = harness.run(release(&harness, "first")).await;
    let theirs = harness.run(other.health_addr(([127, 0, 0, 1], 0).into())).await;
    harness.create("w", json!({})).await;
    harness
        .widgets()
        .until("w", |widget| {
            widget["metadata"]["annotations"].as_object().is_some_and(|all| all.len() == 2)
        })
        .await
        .unwrap();
    harness.create("x", json!({})).await;
    harness.journal().until_count("provision Create x", 2).await;
    ours.stop().await.unwrap();
    theirs.stop().await.unwrap();
    assert_eq!(harness.journal().count("resize"), 0);
}

#[tokio::test]
async fn retiring_a_handler_or_changing_the_key_beside_the_old_release_runs_nothing_again() {
    let harness = harness!();
    let old = harness.run(release(&harness, "first")).await;
    harness.create("w", json!({})).await;
    harness.until_recorded("w", "provision/create").await;
    let new = harness
        .run(release(&harness, "renamed").retired("provision").digest_key("sixteen bytes or more"))
        .await;
    harness.until_recorded("w", "set_up/create").await;
    harness.create("x", json!({})).await;
    // The old release has seen x once it runs its handler, or holds it because the new one came
    // first.
    let is_held = || {
        harness.log().lines().any(|line| {
            line.contains("name=\"x\"") && line.contains("set_up/create") && line.contains(" WARN ")
        })
    };
    let has_seen_it =
        async || (harness.journal().count("provision Create x") > 0 || is_held()).then_some(());
    until("the old release to see x", has_seen_it).await.unwrap();
    old.stop().await.unwrap();
    new.stop().await.unwrap();
    assert_eq!(harness.journal().count("provision Create w"), 1);
    assert!(harness.writes().await.iter().filter(|write| write.ends_with(" w")).count() <= 4);
}

#[tokio::test]
async fn handlers_that_gain_a_field_repeat_nothing_and_miss_nothing() {
    let harness = harness!();
    let running = harness.run(release(&harness, "first")).await;
    for name in ["edited", "untouched"] {
        harness.create(name, json!({})).await;
        harness.until_recorded(name, "provision/create").await;
    }
    running.stop().await.unwrap();
    harness.set_spec("edited", json!({"size": 1})).await;
    let _running = harness.run(release(&harness, "narrowed")).await;
    for name in ["edited", "untouched"] {
        harness.until_recorded(name, "resize/update/spec.size").await;
    }
    assert_eq!(harness.journal().lines()[2..], ["resize Update edited"]);
    assert_eq!(harness.complaints(), [""; 0]);
}
