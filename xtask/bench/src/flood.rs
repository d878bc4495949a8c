//! One namespace with a flood of new objects, and a quiet one beside it.

use anyhow::{Result, ensure};
use operator_testkit::Objects;
use serde_json::json;

use super::{
    arena::{self, Arena, PAYLOAD},
    comparison::median,
    figure, race,
};

const FLOOD: usize = 14_000;
const LEAST_WAITING: usize = 10_000;
const SAMPLES: usize = 5;

pub async fn measure() -> Result<String> {
    let (mut command, mut arena) = (arena::sdk("reconcile")?, Arena::new().await?);
    Objects::new(arena.plane.client()?, "/api/v1/namespaces")
        .create(json!({"metadata": {"name": "quiet"}}))
        .await?;
    let quiet = Objects::new(arena.plane.client()?, arena::THINGS.replace("default", "quiet"));
    let mut entrant = arena.enter(&mut command).await?;
    arena.until_watching(&mut entrant, &["things"]).await?;
    // Objects that were there at the start would be a backlog, which new ones overtake anyway.
    entrant.process.freeze();
    arena.must("create", FLOOD, PAYLOAD)?;
    entrant.process.thaw();
    while entrant.poll().await? < 1000 {}
    let mut samples = Vec::new();
    for name in (0..SAMPLES).map(|n| format!("quiet-{n}")) {
        let asked = race::create(&quiet, &name).await?;
        quiet.until(&name, |thing| thing["status"].is_object()).await?;
        samples.push((name, asked));
    }
    entrant.poll().await?;
    entrant.process.kill();
    let requests = arena.requests(&entrant);
    let waits =
        samples.iter().map(|(name, asked)| race::seconds_to_status(&requests, name, *asked));
    let waits = waits.collect::<Result<Vec<_>>>()?;
    let waiting = (FLOOD + SAMPLES)
        .saturating_sub(requests.iter().filter(|request| request.is_write()).count());
    let [middle, longest] = [median(&waits), waits.iter().copied().fold(0.0, f64::max)].map(figure);
    ensure!(
        waiting >= LEAST_WAITING,
        "only {waiting} objects were left to wait, after waits of up to {longest} s"
    );
    Ok(format!(
        "With at least {waiting} new objects waiting in one namespace, one in another has its \
         status after {middle} s, and after {longest} s at most in {SAMPLES} tries.\n"
    ))
}
