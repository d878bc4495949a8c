//! The benchmark's part `plan`: how long the command `plan` takes to predict an operator's writes,
//! beside the time that really making those writes takes.
//!
//! The operator is that of the part `application`, which gives each parent three children.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    Size,
    application::PARENTS,
    arena::Arena,
    contender, meter,
    report::{Table, figure},
    things::PAYLOAD_BYTES,
};

pub async fn measure(size: Size) -> Result<String> {
    let mut table = Table::new(&[
        "Parents",
        "Creating (s)",
        "A plan of that (s, MiB)",
        "Of no change (s, MiB)",
        "Of a new image (s, MiB)",
    ]);
    for parents in [PARENTS / 10, PARENTS / 2, PARENTS] {
        table.add_row(&row(size.scale(parents)).await?);
    }
    Ok(table.markdown())
}

/// Times three plans for this many parents: before the children exist, once they exist, and for a
/// release that changes the Deployments' image.
async fn row(parents: usize) -> Result<[String; 5]> {
    let mut arena = Arena::with_things(parents, PAYLOAD_BYTES).await?;
    let creations = format!("{} creations", 3 * parents);
    let of_creation = plan(&mut arena, application()?, &creations).await?;

    let operator = arena.start_and_converge(&mut application()?, parents).await?;
    let seconds_to_create = operator.seconds_to_last_write(&arena.requests(&operator))?;
    drop(operator);

    let of_no_change = plan(&mut arena, application()?, "0 creations, 0 changes").await?;

    let mut next_release = application()?;
    next_release.env("IMAGE", "example.com/app:2");
    // Each Deployment has three replicas.
    let restarts = format!("{} pod restarts", 3 * parents);
    let of_new_image = plan(&mut arena, next_release, &restarts).await?;
    Ok([parents.to_string(), figure(seconds_to_create), of_creation, of_no_change, of_new_image])
}

fn application() -> Result<Command> {
    contender::sdk("application")
}

/// Runs the operator's `plan`, which must print `expected`. Returns the seconds and the peak memory
/// as one cell of the table.
async fn plan(arena: &mut Arena, mut operator: Command, expected: &str) -> Result<String> {
    let mut process = arena.start(operator.arg("plan")).await?.process;
    let began = Instant::now();
    // The peak cannot be read after the process has ended. A plan waits a moment before it ends,
    // so the last reading that succeeds has the true peak.
    let mut peak_mib = None;
    while process.status().is_none() {
        if let Ok(reading) = meter::peak_mib(&process) {
            peak_mib = Some(reading);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let seconds = began.elapsed().as_secs_f64();
    let output = process.log();
    ensure!(output.contains(expected), "the plan does not say `{expected}`:\n{output}");
    let peak_mib = peak_mib.context("the plan ended at once")?;
    Ok(format!("{}, {}", figure(seconds), figure(peak_mib)))
}
