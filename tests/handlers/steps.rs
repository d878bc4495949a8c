//! `Steps` and `finally`.

use operator_tests::*;

#[on::create(labels = "stepped-create", backoff = "20ms")]
#[on::update(field = "spec.size", backoff = "20ms", finally = close)]
async fn work(widget: &Widget, steps: Steps, journal: Journal) -> Result<Value> {
    let mut results = Vec::new();
    for n in 0..3 {
        let step = async {
            match &*widget.spec.mode {
                "large" => return Ok("x".repeat(4000)),
                "hang" => std::future::pending().await,
                _ => ensure!(
                    !journal.is_set(&format!("block {n}")),
                    Waiting::new("blocked").after(Duration::from_millis(20))
                ),
            }
            journal.note(format!("step {n} of {}", widget.spec.size));
            Ok(format!("{n}:{}", widget.spec.size))
        };
        results
            .push(steps.timeout(Duration::from_millis(200)).run(format!("step-{n}"), step).await?);
    }
    Ok(json!({"results": results}))
}

async fn close(_widget: &Widget, attempt: Attempt, journal: Journal) -> Result<()> {
    journal.note(format!("close {:?}", attempt.ending().unwrap()));
    ensure!(!journal.is_set("close fails once") || attempt.count() > 1, "not yet");
    Ok(())
}

#[on::delete]
async fn delete(_widget: &Widget, journal: Journal) {
    journal.note("delete");
}

const KEY: &str = "work/update/spec.size";

async fn blocked_at_the_second_step(harness: &Harness) -> RunningOperator {
    let running = harness.start_operator().await;
    harness.create("w", json!({})).await;
    harness.until_recorded("w", KEY).await;
    harness.journal().set("block 1");
    harness.set_spec("w", json!({"size": 1})).await;
    harness
        .widgets()
        .until("w", |widget| record(widget)["handlers"][KEY]["open"]["waiting"] == true)
        .await
        .unwrap();
    running
}

#[tokio::test]
async fn a_restart_resumes_after_the_last_finished_step_and_the_closing_step_is_retried_alone() {
    let harness = harness!();
    blocked_at_the_second_step(&harness).await.stop().await.unwrap();
    harness.journal().clear("block 1");
    harness.journal().set("close fails once");
    let _running = harness.start_operator().await;
    harness.journal().until_count("close", 2).await;
    let widget = harness.until_recorded("w", KEY).await;
    assert_eq!(widget["status"]["results"], json!(["0:1", "1:1", "2:1"]));
    assert_eq!(
        harness.journal().lines(),
        ["step 0 of 1", "step 1 of 1", "step 2 of 1", "close Succeeded", "close Succeeded"]
    );
}

#[tokio::test]
async fn an_edit_closes_an_update_and_clears_its_steps() {
    let harness = harness!();
    let _running = blocked_at_the_second_step(&harness).await;
    harness.set_spec("w", json!({"size": 2})).await;
    harness.journal().until("step 0 of 2").await;
    harness.widgets().delete("w").await.unwrap();
    harness.widgets().until_gone("w").await.unwrap();
    assert_eq!(
        harness.journal().lines(),
        ["step 0 of 1", "close Overtaken", "step 0 of 2", "close Overtaken", "delete"]
    );
}

#[tokio::test]
async fn an_edit_keeps_a_creates_steps() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.journal().set("block 1");
    harness.create("w", json!({"metadata": {"labels": {"stepped-create": ""}}})).await;
    harness.journal().until("step 0").await;
    harness.set_spec("w", json!({"mode": "edited"})).await;
    let edited =
        |widget: &Value| record(widget)["handlers"]["work/create"]["open"]["waiting"] == true;
    harness.widgets().until("w", edited).await.unwrap();
    harness.journal().clear("block 1");
    harness.until_recorded("w", "work/create").await;
    assert_eq!(harness.journal().lines(), ["step 0 of 0", "step 1 of 0", "step 2 of 0"]);
}

#[tokio::test]
async fn a_step_that_is_too_slow_or_too_large_says_so() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({})).await;
    harness.until_recorded("w", KEY).await;
    harness.set_spec("w", json!({"size": 1, "mode": "hang"})).await;
    harness.until_logged("step \"step-0\": timed out after 200ms").await;
    harness.set_spec("w", json!({"mode": "large"})).await;
    assert_says!(
        harness.until_logged("failed for good").await,
        "step \"step-0\"",
        "the record has room for 2048"
    );
    harness.journal().until("close Failed").await;
}

#[tokio::test]
async fn a_finished_steps_edits_survive_kill_9_in_the_next_step() {
    let harness = harness!();
    let mut program = Program::start(&mut crate::fixture_in(&harness, "stepping")).await;
    harness.create("w", json!({})).await;
    program.until_logged("in the first step").await;
    program.until_logged("in the second step").await;
    program.kill();
    let program = Program::start(crate::fixture_in(&harness, "stepping").env("FINISH", "")).await;
    let widget = harness.until_recorded("w", "restore/create").await;
    assert_eq!(
        (&widget["status"]["snapshot"], &widget["metadata"]["labels"]["from"]),
        (&json!("s1"), &json!("s1"))
    );
    assert!(!program.log().contains("in the first step"));
}
