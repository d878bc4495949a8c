//! The benchmark's part `flood`: how long a new object in a quiet namespace waits for its status,
//! while another namespace has a flood of new objects. Each timed object is a [`Sample`].

use anyhow::{Result, ensure};
use operator_testkit::Objects;
use serde_json::json;

use super::{
    arena::{Arena, count_writes},
    comparison::median,
    contender,
    plain_client::Task,
    report::figure,
    things::{self, PAYLOAD_BYTES, Sample},
};

/// How many objects the flood has.
const FLOOD: usize = 14_000;
/// After this many requests, the operator is surely at work on the flood.
const WARM_UP_REQUESTS: usize = 1000;
/// The figures count only if this much of the flood is still waiting after the last sample.
const LEAST_WAITING: usize = 10_000;
const SAMPLES: usize = 5;

pub async fn measure() -> Result<String> {
    let mut command = contender::sdk("reconcile")?;
    let mut arena = Arena::new().await?;
    let namespaces = Objects::new(arena.plane.client()?, "/api/v1/namespaces");
    namespaces.create(json!({"metadata": {"name": "quiet"}})).await?;
    let quiet = things::in_namespace(&arena.plane, "quiet")?;

    // The operator always handles new objects before those that it found at its start. A flood from
    // before the start would hold nothing up, so the flood must come after the start. The operator
    // is frozen with SIGSTOP meanwhile, and then gets the flood all at once.
    let mut operator = arena.start_and_watch(&mut command, &["things"]).await?;
    operator.process.freeze();
    arena.run(Task::CreateThings { payload_bytes: PAYLOAD_BYTES }, FLOOD)?;
    operator.process.thaw();
    operator.until_requests(WARM_UP_REQUESTS).await?;

    let mut samples = Vec::new();
    for number in 0..SAMPLES {
        let sample = Sample::create(&quiet, format!("quiet-{number}")).await?;
        sample.until_it_has_a_status(&quiet).await?;
        samples.push(sample);
    }
    operator.poll().await?;
    operator.process.kill();

    let requests = arena.requests(&operator);
    let waits = things::sorted_waits(&samples, &requests)?;
    let middle = figure(median(&waits));
    let longest = figure(waits[SAMPLES - 1]);
    // Each object takes one write, so an object with no write yet is still waiting.
    let waiting = (FLOOD + SAMPLES).saturating_sub(count_writes(&requests));
    ensure!(
        waiting >= LEAST_WAITING,
        "only {waiting} objects were left to wait, after waits of up to {longest} s"
    );
    Ok(format!(
        "With at least {waiting} new objects waiting in one namespace, one in another has its \
         status after {middle} s, and after {longest} s at most in {SAMPLES} tries.\n"
    ))
}
