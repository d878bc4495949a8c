//! `on::startup`, `on::cleanup` and `on::probe`.

use operator_tests::*;

struct Pool(u32);

#[on::startup(backoff = "10ms", retries = 3)]
async fn connect(attempt: Attempt, journal: Journal) -> Result<Pool> {
    journal.note(format!("startup {}", attempt.count()));
    ensure!(attempt.count() > 2 && !journal.is_set("down"), "the pool is down");
    Ok(Pool(attempt.count()))
}

#[on::create]
async fn create(_widget: &Widget, pool: State<Pool>, stop: Stop, journal: Journal) {
    journal.note(format!("create {}", pool.0));
    stop.wait().await;
    journal.note("create ends");
}

#[on::cleanup]
async fn disconnect(pool: State<Pool>, journal: Journal) {
    journal.note(format!("cleanup {}", pool.0));
}

#[on::probe]
async fn connections(pool: State<Pool>) -> u32 {
    pool.0
}

#[on::probe]
async fn broken() -> Result<()> {
    bail!("no reading")
}

#[tokio::test]
async fn they_run_in_order_around_the_handlers_and_share_state() {
    let harness = harness!();
    harness.create("w", json!({})).await;
    let running = harness.start_operator().await;
    harness.journal().until("create").await;
    let health: Value =
        serde_json::from_str(&harness.until_health("/healthz", 200, "connections").await).unwrap();
    assert_eq!(health["probes"], json!({"connections": 3, "broken": {"error": "no reading"}}));
    running.stop().await.unwrap();
    assert_eq!(
        harness.journal().lines(),
        ["startup 1", "startup 2", "startup 3", "create 3", "create ends", "cleanup 3"]
    );
}

#[tokio::test]
async fn a_startup_handler_that_fails_for_good_ends_the_operator() {
    let harness = harness!();
    harness.journal().set("down");
    assert_says!(
        harness.refusal(harness.operator()).await,
        "connect/startup failed for good: the pool is down"
    );
    assert_eq!(harness.journal().lines().len(), 4);
}
