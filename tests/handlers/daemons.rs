//! `on::daemon`.

use operator_tests::*;

struct Presence(Journal, String);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.note(format!("end {}", self.1));
    }
}

#[on::daemon(labels = "!paused", grace = "1s", backoff = "10ms")]
async fn serve(
    widget: &Widget,
    mut live: Live<Widget>,
    edit: Edit,
    stop: Stop,
    attempt: Attempt,
    journal: Journal,
) -> Result<()> {
    journal.note(format!("start {}", widget.name_any()));
    let _presence = Presence(journal, widget.name_any());
    match &*widget.spec.mode {
        "deaf" => std::future::pending().await,
        "flaky" if attempt.count() == 1 => bail!("fell over"),
        "flaky" if attempt.count() == 2 => panic!("fell over"),
        _ => edit.status(json!({"size": widget.spec.size})),
    };
    loop {
        tokio::select! {
            newest = live.changed() => edit.status(json!({"size": newest.spec.size})),
            () = stop.wait() => break,
        };
    }
    edit.status(json!({"stopped": true}));
    Ok(())
}

#[on::delete(optional)]
async fn delete(widget: &Widget, journal: Journal) {
    journal.note(format!("delete {}", widget.name_any()));
}

#[tokio::test]
async fn one_that_ignores_stop_is_cancelled_and_then_the_finalizer_comes_off() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"spec": {"mode": "deaf"}})).await;
    harness.journal().until("start").await;
    assert_eq!(finalizers(&harness.widgets().get("w").await.unwrap().unwrap()), [FINALIZER]);
    let asked = Instant::now();
    harness.widgets().delete("w").await.unwrap();
    harness.widgets().until_gone("w").await.unwrap();
    assert!(asked.elapsed() >= Duration::from_secs(1));
    assert_eq!(harness.journal().lines(), ["start w", "end w", "delete w"]);
    harness.until_event("DaemonCancelled").await;
}

#[tokio::test]
async fn it_stops_and_starts_with_the_match_and_never_runs_twice() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"spec": {"mode": "deaf"}})).await;
    harness.journal().until("start").await;
    harness.set_labels("w", json!({"paused": ""})).await;
    harness.widgets().until("w", |widget| finalizers(widget).is_empty()).await.unwrap();
    // Changes merge, so the operator may see none of one round's pauses.
    let churn = async || {
        for _ in 0..20 {
            harness.set_labels("w", json!({"paused": ""})).await;
            harness.set_labels("w", json!({"paused": null})).await;
        }
        (harness.journal().count("end") >= 2).then_some(())
    };
    until("the churn to stop a daemon", churn).await.unwrap();
    until("a daemon after the churn", async || {
        (harness.journal().count("start") >= 3 && harness.journal().lines().len() % 2 == 1)
            .then_some(())
    })
    .await
    .unwrap();
    assert!(
        harness
            .journal()
            .lines()
            .iter()
            .enumerate()
            .all(|(n, line)| line.starts_with(["start", "end"][n % 2])),
        "{:?}",
        harness.journal().lines()
    );
}

#[tokio::test]
async fn it_restarts_follows_the_object_and_writes_status_to_the_end() {
    let harness = harness!();
    let running = harness.run(harness.operator().concurrency(1)).await;
    harness.create("w", json!({"spec": {"mode": "flaky", "size": 1}})).await;
    harness.widgets().until("w", |widget| widget["status"]["size"] == 1).await.unwrap();
    harness.set_spec("w", json!({"size": 2})).await;
    harness.widgets().until("w", |widget| widget["status"]["size"] == 2).await.unwrap();
    running.stop().await.unwrap();
    assert_eq!(harness.widgets().get("w").await.unwrap().unwrap()["status"]["stopped"], true);
    assert_eq!(harness.journal().count("start"), 3);
}

#[tokio::test]
async fn a_relist_stops_only_the_daemons_of_objects_that_went() {
    let harness = harness!();
    let _running = harness.run(harness.operator()).await;
    harness.create_many(3).await;
    harness.journal().until_count("start", 3).await;
    let _gone = harness.inject_checked(Fault::reply(410, "gone").on(|request| request.is_watch()));
    let outage = harness.inject_checked(Fault::refuse());
    harness.until_health("/readyz", 503, "").await;
    harness.widgets().patch("w1", json!({"metadata": {"finalizers": null}})).await.unwrap();
    harness.widgets().delete("w1").await.unwrap();
    drop(outage);
    harness.journal().until("delete w1").await;
    harness.set_spec("w2", json!({"size": 9})).await;
    harness.widgets().until("w2", |widget| widget["status"]["size"] == 9).await.unwrap();
    assert_eq!(harness.journal().lines()[3..], ["end w1", "delete w1"]);
}
