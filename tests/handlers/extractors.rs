//! What `Diff` does with bad input, and the clock of `Attempt`.

use operator_tests::*;

mod bad_path {
    use super::*;

    #[on::create(condition = "Done")]
    async fn look(widget: &Widget, diff: Diff) {
        if widget.name_any() == "touches" {
            diff.touches("spec..size");
        } else {
            diff.get("spec..size");
        }
    }

    #[tokio::test]
    async fn a_bad_path_for_a_diff_fails_the_attempt() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        let widgets = harness.widgets();
        for method in ["touches", "get"] {
            harness.create(method, json!({})).await;
            let ended = widgets.until(method, |widget| condition(widget, "Done").is_object());
            let widget = ended.await.unwrap();
            let done = condition(&widget, "Done");
            assert_eq!(done["status"], "False");
            assert_says!(done["message"], format!("Diff::{method}"), "spec..size");
        }
    }

    #[test]
    #[should_panic(expected = "`Diff::touches` got a bad path")]
    fn a_bad_path_panics_in_a_unit_test() {
        Diff::between(&json!({}), &json!({})).touches("spec..size");
    }
}

mod clock {
    use std::time::SystemTime;

    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    #[on::reconcile]
    async fn tell_time(widget: &Widget, attempt: Attempt, journal: Journal) {
        let ahead = attempt.now().duration_since(SystemTime::now()).unwrap_or_default();
        let days = ahead.div_duration_f64(DAY).round();
        journal.note(format!("{} is {days} days ahead", widget.name_any()));
    }

    #[tokio::test]
    async fn the_time_of_an_attempt_follows_the_harness() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("before", json!({})).await;
        harness.journal().until("before is 0 days ahead").await;
        harness.advance(3 * DAY).await.unwrap();
        harness.create("after", json!({})).await;
        harness.journal().until("after is 3 days ahead").await;
    }

    #[test]
    fn a_unit_test_sets_the_time() {
        let time = SystemTime::UNIX_EPOCH + DAY;
        let attempt = Attempt::new(operator_runtime::extract::Cause::Create).with_now(time);
        assert_eq!(attempt.after_failure("down").now(), time);
    }
}
