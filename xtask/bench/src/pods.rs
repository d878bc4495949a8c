//! Caches and indexes every Pod, whole and as metadata, and takes a burst of status changes.

use std::process::Command;

use anyhow::Result;
use operator_testkit::Objects;
use serde_json::json;

use super::{
    Size,
    arena::{self, Arena, Entrant},
    comparison::{Comparison, SIDES},
    growth::Growth,
    meter::{self, Cost},
};

const PODS: usize = 50_000;
const JOBS: [(&str, &str); 2] = [("pods", "Whole"), ("pod_metadata", "Metadata")];

pub async fn measure(size: Size) -> Result<String> {
    let mut commands = [arena::pair(JOBS[0].0)?, arena::pair(JOBS[1].0)?];
    let (pods, mut arena, mut comparison) =
        (size.of(PODS), Arena::new().await?, Comparison::default());
    let mut growth =
        Growth::from_idle("whole Pod that is listed", &mut arena, &mut commands[0][0], &["pods"])
            .await?;
    eprintln!("creating {pods} Pods");
    arena.must("pods", pods / 10, 0)?;
    growth.add(pods / 10, Cost::of(&listed(&mut arena, &mut commands[0][0]).await?.process)?);
    arena.must("pods", pods - pods / 10, pods / 10)?;
    for round in 1..=size.rounds {
        let mut entrants = Vec::new();
        for command in commands.iter_mut().flatten() {
            entrants.push(listed(&mut arena, command).await?);
        }
        if round == 1 {
            growth.add(pods, Cost::of(&entrants[0].process)?);
        }
        // All take the same burst.
        arena.must("restart", pods / 10, round)?;
        let (first, mark) = (
            Objects::new(arena.plane.client()?, "/api/v1/namespaces/default/pods"),
            round.to_string(),
        );
        first.patch("t0", json!({"metadata": {"labels": {"mark": mark}}})).await?;
        let contenders = JOBS.into_iter().flat_map(|(_, job)| SIDES.map(|side| (job, side)));
        for (entrant, (job, side)) in entrants.iter_mut().zip(contenders) {
            while !entrant.process.log().contains(&format!("mark {mark}")) {
                entrant.poll().await?;
            }
            comparison.add(
                &format!("{job}: peak memory (MiB)"),
                side,
                meter::peak_memory(&entrant.process)?,
            );
            comparison.add(
                &format!("{job}: CPU for the list and the burst (s)"),
                side,
                meter::cpu(&entrant.process)?,
            );
        }
    }
    Ok(format!("{}\n{}", comparison.table(true), growth.sentence()))
}

async fn listed(arena: &mut Arena, command: &mut Command) -> Result<Entrant> {
    let mut entrant = arena.enter(command).await?;
    arena.until_watching(&mut entrant, &["pods"]).await?;
    Ok(entrant)
}
