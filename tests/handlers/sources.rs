//! `on::source` and `Wake`.

use operator_runtime::extract::Trigger;
use operator_tests::*;
use tokio::sync::broadcast;

use crate::replicas::shards::{self, Replica};

type Bus = broadcast::Sender<String>;

mod bus {
    use super::*;

    #[on::source(backoff = "10ms")]
    async fn listen(
        bus: State<Bus>,
        widgets: Wake<Widget>,
        stop: Stop,
        replica: State<Replica>,
        journal: Journal,
    ) -> Result<()> {
        let mut messages = bus.subscribe();
        journal.note(format!("listening {}", replica.0));
        loop {
            let message = tokio::select! {
                message = messages.recv() => message?,
                () = stop.wait() => {
                    journal.note(format!("stopped {}", replica.0));
                    return Ok(());
                }
            };
            match &*message {
                "panic" => panic!("boom"),
                "fail" => bail!(Permanent::new("the bus is gone")),
                "all" => widgets.all(),
                "burst" => (0..10_000).for_each(|_| widgets.object("w0")),
                name => widgets.object(name),
            }
        }
    }

    #[on::reconcile]
    async fn serve(widget: &Widget, attempt: Attempt, replica: State<Replica>, journal: Journal) {
        let why =
            if *attempt.trigger() == Trigger::Source("listen".into()) { "woken" } else { "ran" };
        journal.note(format!("{why} {} {}", widget.name_any(), replica.0));
    }

    #[tokio::test]
    async fn wakes_merge_and_a_source_that_fails_or_panics_is_restarted() {
        let (harness, bus) = (harness!(), Bus::new(64));
        harness.create_many(3).await;
        let running = harness.run(harness.operator().state(bus.clone()).state(Replica("a"))).await;
        harness.journal().until_count("ran", 3).await;
        for (starts, message) in [
            (1, "panic"),
            (2, "fail"),
            (3, "burst"),
            (3, "missing"),
            (3, &format!("{}/w1", harness.namespace())),
        ] {
            harness.journal().until_count("listening", starts).await;
            bus.send(message.into()).unwrap();
        }
        harness.journal().until("woken w1").await;
        assert_eq!(harness.journal().starting_with("woken"), ["woken w0 a", "woken w1 a"]);
        bus.send("all".into()).unwrap();
        harness.journal().until_count("woken", 5).await;
        assert_says!(harness.complaints().join("\n"), "boom", "the bus is gone", "restarting in");
        harness.until_health("/metrics", 200, "outcome=\"dropped\"} 1").await;
        running.stop().await.unwrap();
        assert_eq!(harness.journal().count("stopped"), 1);
    }

    #[tokio::test]
    async fn with_shards_each_object_is_woken_once_on_the_replica_that_holds_it() {
        let (harness, bus) = (harness!(), Bus::new(64));
        let start = |name| harness.run(shards::operator(&harness, name).state(bus.clone()));
        let _replicas = [start("a").await, start("b").await];
        shards::until_shares(&harness, &[4, 4]).await;
        harness.create_many(30).await;
        harness.journal().until_count("ran", 30).await;
        harness.journal().until_count("listening", 2).await;
        (0..30).for_each(|n| drop(bus.send(format!("w{n}"))));
        harness.journal().until_count("woken", 30).await;
        let places = |why: &str| {
            let mut lines: Vec<_> = harness
                .journal()
                .starting_with(why)
                .iter()
                .map(|line| line.replace(why, ""))
                .collect();
            lines.sort();
            lines
        };
        assert_eq!(places("woken"), places("ran"));
        assert!(
            ["a", "b"]
                .iter()
                .all(|replica| places("woken").iter().any(|line| line.ends_with(replica)))
        );
    }

    #[tokio::test]
    async fn a_standby_runs_no_source_until_it_leads() {
        let (harness, bus) = (harness!(), Bus::new(64));
        let operator = |name| {
            harness
                .operator()
                .leader_elect()
                .own_namespace(harness.namespace())
                .state(bus.clone())
                .state(Replica(name))
        };
        let leader = harness.run(operator("a")).await;
        harness.journal().until("listening a").await;
        let _standby = harness.run(operator("b")).await;
        leader.stop().await.unwrap();
        harness.journal().until("listening b").await;
        assert_eq!(harness.journal().lines(), ["listening a", "stopped a", "listening b"]);
    }
}

mod nothing_to_wake {
    use super::*;

    #[on::source]
    async fn listen(widgets: Wake<Widget>) {
        widgets.object("a/w");
    }

    #[on::create]
    async fn once(_widget: &Widget) {}

    #[tokio::test]
    async fn a_wake_needs_a_reconciler_and_can_be_built_in_a_unit_test() {
        let (harness, widgets) = (harness!(), Wake::default());
        assert_says!(harness.refusal(harness.operator()).await, "`listen`", "no `on::reconcile`");
        listen(widgets.clone()).await;
        assert_eq!(
            (widgets.woken(), widgets.woke_all()),
            (vec![ObjectName::new("w").within("a")], false)
        );
    }
}
