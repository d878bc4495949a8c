//! Timers whose ticks are stored, and schedules that come from the object.

use std::{collections::BTreeMap, time::SystemTime};

use k8s_openapi::jiff::{
    SignedDuration, Timestamp, ToSpan,
    civil::{Date, Weekday, date},
    tz::TimeZone,
};
use operator_tests::*;

const DAY: Duration = Duration::from_hours(24);

#[on::timer(
    cron_field = "spec.mode",
    zone_field = "metadata.annotations.zone",
    labels = "!skip,!weekly",
    condition = "Ticked",
    retries = 0
)]
async fn tick(widget: &Widget, attempt: Attempt, journal: Journal) -> Result<()> {
    let name = widget.name_any();
    let scheduled = Timestamp::try_from(attempt.scheduled())?;
    journal.note(format!("began {scheduled} {}", attempt.idempotency_key()));
    ensure!(!journal.is_set("waits"), Waiting::new("not yet").after(Duration::from_mins(1)));
    ensure!(!journal.is_set("fails"), Permanent::new("no"));
    journal.note(format!("{name} {scheduled}"));
    Ok(())
}

#[on::timer(cron = "0 3 * * *", zone = "Asia/Kolkata", missed = "skip", labels = "skip")]
async fn skipping(_widget: &Widget, attempt: Attempt, journal: Journal) -> Result<()> {
    journal.note(format!("skipping {}", Timestamp::try_from(attempt.scheduled())?));
    Ok(())
}

#[on::timer(interval = "168h", labels = "weekly")]
async fn weekly(_widget: &Widget, journal: Journal) {
    journal.note("weekly");
}

#[on::timer(interval = "1h", idle = "1m", labels = "idle")]
async fn when_idle(_widget: &Widget, attempt: Attempt, journal: Journal) -> Result<()> {
    journal.note(format!("idle {}", attempt.idempotency_key()));
    bail!(Waiting::new("not yet").after(Duration::from_mins(1)))
}

/// Moves the clock to noon in UTC, so that no test depends on when it runs. Returns that day.
async fn go_to_noon(harness: &Harness) -> Date {
    let now = Timestamp::try_from(SystemTime::now()).unwrap();
    let day = now.to_zoned(TimeZone::UTC).date() + 1.day();
    harness.advance(at(day, 12, 0).duration_since(now).unsigned_abs()).await.unwrap();
    day
}

fn at(day: Date, hour: i8, minute: i8) -> Timestamp {
    day.at(hour, minute, 0, 0).to_zoned(TimeZone::UTC).unwrap().timestamp()
}

fn scheduled(schedule: &str, zone: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {"zone": zone}}, "spec": {"mode": schedule}})
}

/// When it is 02:30 in Berlin, by the EU's rule and with no database of zones. In spring the clocks
/// skip that time, and in autumn they repeat it.
fn half_past_two_in_berlin(day: Date) -> Timestamp {
    let last_sunday =
        |month| date(day.year(), month, 1).nth_weekday_of_month(-1, Weekday::Sunday).unwrap();
    if day == last_sunday(3) {
        at(day, 1, 0)
    } else if last_sunday(3) < day && day <= last_sunday(10) {
        at(day, 0, 30)
    } else {
        at(day, 1, 30)
    }
}

#[tokio::test]
async fn through_a_year_of_restarts_and_handovers_each_tick_runs_once_with_one_key() {
    let harness = harness!();
    let journal = harness.journal();
    let replica = async || {
        let operator = harness.operator().own_namespace(harness.namespace()).shards(2);
        let operator = operator.lease_duration(Duration::from_secs(2));
        harness.spawn(operator).unwrap().ready().await.unwrap()
    };
    let mut day = go_to_noon(&harness).await;
    let end = day + 367.days();
    let mut running = vec![harness.start_operator().await];
    harness.create("w", scheduled("30 2 * * *", Some("Europe/Berlin"))).await;
    let has_stored = async |day: Date| {
        let next = half_past_two_in_berlin(day + 1.day()).as_millisecond();
        let is_stored = |widget: &Value| record(widget)["ticks"]["tick/timer"]["next"] == next;
        harness.widgets().until("w", is_stored).await.unwrap()
    };
    has_stored(day).await;

    let mut random = fastrand::Rng::with_seed(34);
    let mut expected = Vec::new();
    let mut upsets = BTreeMap::new();
    let mut longest_record = 0;
    while day < end {
        let is_near_a_change = [3, 10].contains(&day.month()) && day.day() > 20;
        let upset = match random.u8(..40) {
            0..3 => "restart",
            3..6 => "crash in a tick",
            6..8 if !is_near_a_change => "downtime",
            8 => "handover",
            _ => "none",
        };
        *upsets.entry(upset).or_insert(0) += 1;
        let days: u32 = if upset == "downtime" { random.u32(1..5) } else { 1 };
        day += i64::from(days).days();
        let tick = half_past_two_in_berlin(day);
        match upset {
            "downtime" | "handover" => running.remove(0).stop().await.unwrap(),
            "restart" => running = vec![restarted(&harness, running.remove(0)).await],
            _ => {}
        }
        if upset == "crash in a tick" || upset == "handover" {
            journal.set("waits");
        }
        harness.advance(DAY * days).await.unwrap();
        if upset == "handover" {
            running = vec![replica().await, replica().await];
        }
        if journal.is_set("waits") {
            journal.until(&format!("began {tick}")).await;
            if upset == "handover" {
                // Each of the two stops in turn, so the object's shard moves whichever has it.
                running.push(replica().await);
                running.remove(0).stop().await.unwrap();
                running.remove(0).stop().await.unwrap();
            } else {
                running.clear();
            }
            journal.clear("waits");
        }
        if running.is_empty() {
            running.push(harness.start_operator().await);
        }
        expected.push(format!("w {tick}"));
        longest_record = longest_record.max(record(&has_stored(day).await).to_string().len());
        if upset == "handover" {
            running = vec![restarted(&harness, running.remove(0)).await];
        }
    }
    assert_eq!(journal.starting_with("w "), expected);
    assert_eq!(upsets.len(), 5, "{upsets:?}");
    let mut attempts = journal.starting_with("began ");
    assert!(attempts.len() > expected.len(), "no tick was attempted twice");
    attempts.dedup();
    assert_eq!(attempts.len(), expected.len(), "a tick has had two keys");
    let keys: std::collections::BTreeSet<_> =
        attempts.iter().map(|line| line.rsplit(' ').next()).collect();
    assert_eq!(keys.len(), expected.len(), "two ticks have had one key");
    assert!(longest_record < 400, "{longest_record}");
}

async fn restarted(harness: &Harness, running: RunningOperator) -> RunningOperator {
    running.stop().await.unwrap();
    harness.start_operator().await
}

#[tokio::test]
async fn a_year_of_downtime_gives_one_tick_or_with_skip_none() {
    let harness = harness!();
    let day = go_to_noon(&harness).await;
    let running = harness.start_operator().await;
    harness.create("w", scheduled("* * * * *", None)).await;
    harness.create("s", json!({"metadata": {"labels": {"skip": ""}}})).await;
    harness.settle().await.unwrap();
    running.stop().await.unwrap();
    harness.advance(DAY * 365).await.unwrap();

    let _running = harness.start_operator().await;
    harness.journal().until("w ").await;
    harness.settle().await.unwrap();
    let first: Timestamp = harness.journal().starting_with("w ")[0][2..].parse().unwrap();
    let day = day + 365.days();
    assert!(first >= at(day, 12, 0) && first < at(day, 12, 0) + SignedDuration::from_mins(5));
    assert_eq!(harness.journal().count("skipping"), 0);
    harness.advance(DAY).await.unwrap();
    let tick = at(day, 21, 30);
    assert_eq!(harness.journal().starting_with("skipping"), [format!("skipping {tick}")]);
}

#[tokio::test]
async fn a_restart_is_no_reason_for_a_long_interval_to_tick() {
    let harness = harness!();
    let mut running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"weekly": ""}}})).await;
    harness.settle().await.unwrap();
    for (days, ticks) in [(3, 1), (3, 1), (2, 2), (6, 2)] {
        running = restarted(&harness, running).await;
        harness.advance(DAY * days).await.unwrap();
        assert_eq!(harness.journal().count("weekly"), ticks);
    }
}

#[tokio::test]
async fn an_object_with_no_stored_tick_starts_from_now() {
    let harness = harness!();
    let day = go_to_noon(&harness).await;
    for (name, labels) in [("w", json!({})), ("x", json!({"weekly": ""}))] {
        let uid =
            harness.create(name, scheduled("0 3 * * *", None)).await["metadata"]["uid"].take();
        // A record as 586da0e wrote it, which has no ticks.
        let record = json!({"v": 1, "uid": uid, "seq": 3, "handlers": {}}).to_string();
        let metadata =
            json!({"labels": labels, "annotations": {format!("{OPERATOR}/record"): record}});
        harness.widgets().patch(name, json!({"metadata": metadata})).await.unwrap();
    }
    harness.advance(DAY * 30).await.unwrap();

    let _running = harness.start_operator().await;
    harness.advance(Duration::from_hours(1)).await.unwrap();
    assert_eq!(harness.journal().lines(), [""; 0]);
    harness.advance(DAY).await.unwrap();
    assert_eq!(harness.journal().starting_with("w "), [format!("w {}", at(day + 31.days(), 3, 0))]);
}

#[tokio::test]
async fn a_bad_schedule_is_the_condition_of_its_own_object() {
    let harness = harness!();
    go_to_noon(&harness).await;
    let _running = harness.start_operator().await;
    harness.create("good", scheduled("0 3 * * *", None)).await;
    harness.create("none", json!({})).await;
    for (name, schedule, zone, field) in [
        ("words", "every day", None, "spec.mode"),
        ("empty", "", None, "spec.mode"),
        ("never", "0 0 30 2 *", None, "spec.mode"),
        ("often", "*/0 * * * * *", None, "spec.mode"),
        ("year", "0 0 0 1 1 * 2020", None, "spec.mode"),
        ("millis", "@every 10ms", None, "spec.mode"),
        ("zone", "0 3 * * *", Some("Europe/Atlantis"), "metadata.annotations.zone"),
    ] {
        harness.create(name, scheduled(schedule, zone)).await;
        let is_invalid = |it: &Value| condition(it, "Ticked")["reason"] == "InvalidSchedule";
        let widget = harness.widgets().until(name, is_invalid).await.unwrap();
        assert_says!(condition(&widget, "Ticked")["message"], field);
    }
    harness.set_spec("words", json!({"mode": "0 4 * * *"})).await;
    let is_valid = |it: &Value| condition(it, "Ticked")["reason"] != "InvalidSchedule";
    harness.widgets().until("words", is_valid).await.unwrap();
    assert_eq!(harness.journal().lines(), [""; 0]);
    harness.advance(DAY).await.unwrap();
    assert_eq!(["good ", "words ", "began "].map(|it| harness.journal().count(it)), [1, 1, 2]);
}

#[tokio::test]
async fn a_failed_tick_stays_failed_through_a_restart_and_stops_no_later_tick() {
    let harness = harness!();
    let day = go_to_noon(&harness).await;
    let running = harness.start_operator().await;
    harness.create("w", scheduled("0 3 * * *", None)).await;
    harness.journal().set("fails");
    harness.advance(DAY).await.unwrap();
    harness.journal().clear("fails");
    let _running = restarted(&harness, running).await;
    harness.advance(Duration::from_hours(1)).await.unwrap();
    let widget = harness.widgets().get("w").await.unwrap().unwrap();
    assert_eq!(condition(&widget, "Ticked")["status"], "False");
    assert_eq!(harness.journal().count("began"), 1);

    harness.advance(DAY).await.unwrap();
    assert_eq!(harness.journal().starting_with("w "), [format!("w {}", at(day + 2.days(), 3, 0))]);
    harness.widgets().until("w", |it| condition(it, "Ticked")["status"] == "True").await.unwrap();
}

#[tokio::test]
async fn a_tick_that_holds_up_the_next_shows_in_the_metrics() {
    let harness = harness!();
    let running = harness.start_operator().await;
    harness.journal().set("waits");
    harness.create("w", scheduled("0 0 1 1 *", None)).await;
    let widget = harness.widgets().until("w", |it| record(it)["ticks"].is_object()).await.unwrap();
    let overdue = async || {
        harness.settle().await.unwrap();
        let (_, metrics) = ask_health(&harness.log(), "/metrics").await.unwrap();
        let line = metrics.lines().find(|line| line.starts_with("operator_tick_overdue_seconds"));
        Duration::from_secs_f64(line.unwrap().rsplit(' ').next().unwrap().parse().unwrap())
    };
    assert_eq!(overdue().await, Duration::ZERO);

    // The metrics go by the real clock, so the tick has to lie in the real past.
    running.stop().await.unwrap();
    let mut record = record(&widget);
    record["ticks"]["tick/timer"]["next"] = at(date(2020, 1, 1), 0, 0).as_millisecond().into();
    record["ticks"]["tick/timer"]["trouble"] = "waiting".into();
    let annotations = json!({format!("{OPERATOR}/record"): record.to_string()});
    harness.widgets().patch("w", json!({"metadata": {"annotations": annotations}})).await.unwrap();
    let _running = harness.start_operator().await;
    let since_next = Timestamp::now().duration_since(at(date(2021, 1, 1), 0, 0)).unsigned_abs();
    assert!(overdue().await.abs_diff(since_next) < Duration::from_mins(1));
    harness.journal().clear("waits");
    harness.advance(Duration::from_mins(2)).await.unwrap();
    assert_eq!(harness.journal().count("w "), 2);
    assert_eq!(overdue().await, Duration::ZERO);
}

#[tokio::test]
async fn a_waiting_tick_keeps_its_key_through_an_edit_and_a_restart() {
    let harness = harness!();
    let running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"idle": ""}}})).await;
    harness.advance(Duration::from_mins(2)).await.unwrap();
    harness.set_spec("w", json!({"size": 1})).await;
    harness.advance(Duration::from_hours(2)).await.unwrap();
    let _running = restarted(&harness, running).await;
    harness.advance(Duration::from_mins(2)).await.unwrap();
    let keys = harness.journal().starting_with("idle");
    assert!(keys.len() >= 3 && keys.iter().all(|key| *key == keys[0]), "{keys:?}");
}

#[tokio::test]
async fn a_schedule_that_is_edited_during_a_tick_starts_from_the_end_of_that_tick() {
    let harness = harness!();
    let day = go_to_noon(&harness).await + 1.day();
    let _running = harness.start_operator().await;
    harness.create("w", scheduled("0 3 * * *", None)).await;
    harness.journal().set("waits");
    harness.advance(DAY).await.unwrap();
    harness.set_spec("w", json!({"mode": "15 3 * * *"})).await;
    harness.settle().await.unwrap();
    harness.journal().clear("waits");
    harness.advance(Duration::from_mins(2)).await.unwrap();
    harness.advance(DAY).await.unwrap();
    let ticks = [at(day, 3, 0), at(day + 1.day(), 3, 15)];
    assert_eq!(harness.journal().starting_with("w "), ticks.map(|tick| format!("w {tick}")));
}

#[tokio::test]
async fn a_tick_that_falls_in_a_pause_is_made_up_for_or_skipped() {
    let harness = harness!();
    go_to_noon(&harness).await;
    let _running = harness.start_operator().await;
    harness.create("w", scheduled("0 3 * * *", None)).await;
    harness.create("s", json!({"metadata": {"labels": {"skip": ""}}})).await;
    for (paused, time) in [(json!("true"), DAY * 3), (Value::Null, Duration::from_mins(1))] {
        harness.settle().await.unwrap();
        let patch = json!({"metadata": {"annotations": {format!("{OPERATOR}/paused"): paused}}});
        for name in ["w", "s"] {
            harness.widgets().patch(name, patch.clone()).await.unwrap();
        }
        harness.advance(time).await.unwrap();
    }
    assert_eq!(["w ", "skipping"].map(|it| harness.journal().count(it)), [1, 0]);
}

#[on::timer(cron_field = "spec.password", labels = "removable", condition = "Removable")]
async fn removable(_widget: &Widget) -> Result<()> {
    bail!(Waiting::new("not yet"))
}

#[tokio::test]
async fn a_schedule_that_is_removed_during_a_tick_takes_its_condition_along() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    let widget =
        json!({"metadata": {"labels": {"removable": ""}}, "spec": {"password": "0 3 * * *"}});
    harness.create("w", widget).await;
    harness.advance(DAY).await.unwrap();
    let widgets = harness.widgets();
    widgets.until("w", |it| condition(it, "Removable")["status"] == "False").await.unwrap();
    harness.set_spec("w", json!({"password": null})).await;
    widgets.until("w", |it| condition(it, "Removable").is_null()).await.unwrap();
}
