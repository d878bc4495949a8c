//! `plan` for the application's parents, beside the time that creating their children takes.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    Size,
    application::PARENTS,
    arena::{self, Arena, PAYLOAD},
    figure, meter, table,
};

pub async fn measure(size: Size) -> Result<String> {
    let header = [
        "Parents",
        "Creating (s)",
        "A plan of that (s, MiB)",
        "Of no change (s, MiB)",
        "Of a new image (s, MiB)",
    ];
    let mut rows = vec![header.map(String::from).to_vec()];
    for parents in [PARENTS / 10, PARENTS / 2, PARENTS].map(|parents| size.of(parents)) {
        let mut arena = Arena::with_things(parents, PAYLOAD).await?;
        let creations = format!("{} creations", 3 * parents);
        let before = plan(&mut arena, &mut arena::sdk("application")?, &creations).await?;
        let mut entrant = arena.enter(&mut arena::sdk("application")?).await?;
        arena.until_converged(&mut entrant, parents).await?;
        let created = entrant.seconds_to_converge(&arena.requests(&entrant))?;
        drop(entrant);
        let same =
            plan(&mut arena, &mut arena::sdk("application")?, "0 creations, 0 changes").await?;
        let restarts = format!("{parents} pod restarts");
        let next = plan(
            &mut arena,
            arena::sdk("application")?.env("IMAGE", "example.com/app:2"),
            &restarts,
        )
        .await?;
        rows.push(vec![parents.to_string(), figure(created), before, same, next]);
    }
    Ok(table(&rows))
}

/// The time and the peak memory of a plan that says `expected`.
async fn plan(arena: &mut Arena, command: &mut Command, expected: &str) -> Result<String> {
    let mut process = arena.enter(command.arg("plan")).await?.process;
    let (began, mut peak) = (Instant::now(), None);
    // A plan waits a moment before it ends, so the last reading has its peak.
    while process.status().is_none() {
        peak = meter::peak_memory(&process).ok().or(peak);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let (seconds, said) = (began.elapsed().as_secs_f64(), process.log());
    ensure!(said.contains(expected), "the plan does not say `{expected}`:\n{said}");
    Ok(format!("{}, {}", figure(seconds), figure(peak.context("the plan ended at once")?)))
}
