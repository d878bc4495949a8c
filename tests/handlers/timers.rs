//! `on::timer` and `Memo`.

use operator_tests::*;

mod ticking {
    use super::*;

    #[derive(Default)]
    struct Ticks(u32);

    #[on::create(backoff = "10ms")]
    async fn create(_widget: &Widget, journal: Journal) -> Result<()> {
        journal.note("create");
        ensure!(journal.count("create") > 3, "not yet");
        Ok(())
    }

    #[on::timer(interval = "20ms", labels = "!paused")]
    async fn tick(widget: &Widget, ticks: Memo<Ticks>, journal: Journal) -> Value {
        let mut ticks = ticks.lock();
        ticks.0 += 1;
        journal.note(format!("tick {}", ticks.0));
        json!({"size": widget.spec.size})
    }

    #[tokio::test]
    async fn starts_after_creation_and_writes_only_a_changed_result() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("tick 20").await;
        assert_eq!(
            harness.journal().lines()[..5],
            ["create", "create", "create", "create", "tick 1"]
        );
        harness.set_spec("w", json!({"size": 1})).await;
        let widget =
            harness.widgets().until("w", |widget| widget["status"]["size"] == 1).await.unwrap();
        harness.journal().until_count("tick", harness.journal().count("tick") + 10).await;
        assert_eq!(
            harness.writes().await.iter().filter(|write| write.contains("status")).count(),
            2
        );
        assert_eq!(finalizers(&widget), [""; 0]);

        harness.widgets().delete("w").await.unwrap();
        harness.create("w", json!({})).await;
        until("a new memo", async || {
            (harness.journal().lines().iter().filter(|line| *line == "tick 1").count() == 2)
                .then_some(())
        })
        .await
        .unwrap();
    }
}

mod schedules {
    use super::*;

    #[on::timer(interval = "5m", initial_delay = "2h", labels = "delayed")]
    async fn delayed(_widget: &Widget, journal: Journal) {
        journal.note("delayed");
    }

    #[on::timer(interval = "5m", idle = "3h", labels = "idle")]
    async fn idle(widget: &Widget, journal: Journal) {
        journal.note(format!("idle {}", widget.spec.size));
    }

    #[on::timer(cron = "0 0 * * * *", labels = "cron")]
    async fn cron(_widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!(
            "cron {}",
            attempt.start().duration_since(std::time::UNIX_EPOCH).unwrap().as_secs() / 3600
        ));
    }

    #[on::timer(interval = "10ms", sharp, retries = 1, labels = "failing")]
    async fn failing(widget: &Widget, attempt: Attempt, journal: Journal) -> Result<()> {
        journal.note(format!("failing {} {}", widget.spec.size, attempt.count()));
        bail!("no")
    }

    #[tokio::test]
    async fn initial_delay_and_idle_hold_ticks_back() {
        let harness = harness!();
        let _running = harness.start_operator().await;

        harness.create("w", json!({"metadata": {"labels": {"delayed": "", "idle": ""}}})).await;
        harness.advance(Duration::from_mins(118)).await.unwrap();
        assert_eq!(harness.journal().count("delayed"), 0);
        harness.advance(Duration::from_mins(4)).await.unwrap();
        harness.journal().until("delayed").await;

        harness.set_spec("w", json!({"size": 1})).await;
        harness.advance(Duration::from_mins(178)).await.unwrap();
        assert_eq!(harness.journal().count("idle"), 0);
        harness.advance(Duration::from_mins(10)).await.unwrap();
        harness.journal().until("idle 1").await;
    }

    #[tokio::test]
    async fn cron_ticks_once_in_each_of_its_slots() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"metadata": {"labels": {"cron": ""}}})).await;
        // Three hours, in steps that are shorter than a slot.
        for _ in 0..9 {
            harness.advance(Duration::from_mins(20)).await.unwrap();
        }
        harness.journal().until_count("cron", 3).await;
        assert!(harness.journal().lines().is_sorted_by(|earlier, later| earlier < later));
    }

    #[tokio::test]
    async fn spent_retries_end_a_tick_and_the_next_tick_starts_afresh() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"metadata": {"labels": {"failing": ""}}})).await;
        harness.until_event("HandlerGaveUp").await;
        harness.journal().until_count("failing", 4).await;
        assert_eq!(
            harness.journal().lines()[..4],
            ["failing 0 1", "failing 0 2", "failing 0 1", "failing 0 2"]
        );
    }
}
