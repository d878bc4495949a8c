//! The benchmark's part `waiting`: what parents cost while their restarts wait for a turn, beside
//! the same parents at rest.
//!
//! No controller runs, so the restarts that get a turn never finish, and the others go on waiting.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    Size,
    application::PARENTS,
    arena::{Arena, RunningContender, count_writes},
    contender, meter,
    report::{Table, figure},
    things::PAYLOAD_BYTES,
};

/// Long enough for each watch to be opened anew at least once.
const PERIOD: Duration = Duration::from_secs(80);
/// The default of `--restarts-at-once`.
const TURNS: usize = 3;
const WATCHED: [&str; 3] = ["things", "deployments", "leases"];

pub async fn measure(size: Size) -> Result<String> {
    let parents = size.scale(PARENTS);
    let mut table = Table::new(&["Parents", "CPU (ms)", "Requests", "Writes"]);
    let mut arena = Arena::with_things(parents, PAYLOAD_BYTES).await?;
    let mut release = contender::sdk("paced")?;
    drop(arena.start_and_converge(&mut release, parents).await?);

    let at_rest = arena.start_and_watch(&mut release, &WATCHED).await?;
    table.add_row(&row(&arena, &at_rest, format!("{parents} at rest")).await?);
    drop(at_rest);

    release.env("IMAGE", "example.com/app:2");
    let waiting = arena.start_and_converge(&mut release, parents).await?;
    let things = arena.things()?.list().await?;
    let pending =
        things.iter().filter(|thing| thing["status"]["conditions"][0].is_object()).count();
    ensure!(pending == parents - TURNS, "{pending} of {parents} parents wait");
    table.add_row(&row(&arena, &waiting, format!("{pending} waiting")).await?);
    Ok(table.markdown())
}

async fn row(arena: &Arena, operator: &RunningContender, case: String) -> Result<[String; 4]> {
    meter::until_idle(&operator.process).await?;
    let earlier_requests = arena.requests(operator).len();
    let before = operator.cost()?;
    tokio::time::sleep(PERIOD).await;
    let millis = (operator.cost()?.cpu_seconds - before.cpu_seconds) * 1e3;
    let requests = arena.requests(operator).split_off(earlier_requests);
    Ok([case, figure(millis), requests.len().to_string(), count_writes(&requests).to_string()])
}
