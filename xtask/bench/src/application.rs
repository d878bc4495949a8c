//! Each parent gets a Deployment, a Service and a Secret. Then comes a rollout, and then a restart.

use std::process::Command;

use anyhow::{Result, ensure};
use operator_testkit::Audited;
use serde_json::json;

use super::{
    Size,
    arena::{self, Arena, PAYLOAD},
    comparison::{Comparison, SIDES, Side},
    growth::Growth,
    meter::{self, Cost},
};

pub const PARENTS: usize = 2000;
const UNRELATED_SECRETS: usize = 3000;
const UNRELATED_BYTES: usize = 10_000;
const CHILD_KINDS: [&str; 3] = ["secrets", "services", "deployments"];

pub async fn measure(size: Size) -> Result<(Comparison, String)> {
    let mut commands = arena::pair("application")?;
    let (parents, mut comparison) = (size.of(PARENTS), Comparison::default());
    let mut arena = Arena::new().await?;
    arena.must("unrelated", size.of(UNRELATED_SECRETS), UNRELATED_BYTES)?;
    let mut growth = Growth::from_idle("parent", &mut arena, &mut commands[0], &["things"]).await?;
    arena.plane.back_up_etcd().await?;
    arena.must("create", parents / 10, PAYLOAD)?;
    growth.add(parents / 10, arena.cost_to_converge(&mut commands[0], parents / 10).await?);

    arena.reset().await?;
    arena.must("create", parents, PAYLOAD)?;
    arena.plane.back_up_etcd().await?;
    for round in 0..size.rounds {
        for (side, command) in SIDES.into_iter().zip(&mut commands) {
            let created = heat(&mut arena, side, command, parents, &mut comparison).await?;
            if (round, side) == (0, Side::Sdk) {
                growth.add(parents, created);
            }
        }
    }
    Ok((comparison, growth.sentence() + &children_of_one_parent(size).await?.sentence()))
}

fn for_children(requests: &[Audited]) -> usize {
    let is_for_one =
        |request: &&Audited| CHILD_KINDS.contains(&&*request.resource) && !request.name.is_empty();
    requests.iter().filter(is_for_one).count()
}

/// Returns what the creation cost.
async fn heat(
    arena: &mut Arena,
    side: Side,
    command: &mut Command,
    parents: usize,
    figures: &mut Comparison,
) -> Result<Cost> {
    arena.reset().await?;
    let mut entrant = arena.enter(command).await?;
    arena.until_converged(&mut entrant, parents).await?;
    let (created, requests) = (Cost::of(&entrant.process)?, arena.requests(&entrant));
    figures.add("CPU to create (s)", side, created.cpu);

    for ready in [1, 3] {
        arena.must("rollout", parents, ready)?;
    }
    arena.until_status_is_above(3, &mut entrant, parents).await?;
    let rolled = Cost::of(&entrant.process)?;
    figures.add("CPU for the rollout (s)", side, rolled.cpu - created.cpu);
    let mut needless = for_children(&arena.requests(&entrant)[requests.len()..]);
    // The peer goes on applying children after the last parent has its status.
    let statuses: Vec<_> =
        requests.into_iter().filter(|request| request.resource.starts_with("things")).collect();
    let seconds = entrant.seconds_to_converge(&statuses)?;

    drop(entrant);
    let mut entrant = arena.enter(command).await?;
    arena.until_watching(&mut entrant, &CHILD_KINDS).await?;
    arena.until_watching(&mut entrant, &["things"]).await?;
    needless += for_children(&arena.requests(&entrant));
    figures.add("CPU for a restart (s)", side, meter::cpu(&entrant.process)?);
    figures.add("Peak memory (MiB)", side, rolled.peak.max(meter::peak_memory(&entrant.process)?));
    figures.add("Time to create (s)", side, seconds);
    figures.add("Requests for children that were right", side, needless as f64);
    ensure!(
        side != Side::Sdk || needless == 0,
        "{needless} requests were for children that were right"
    );
    Ok(created)
}

async fn children_of_one_parent(size: Size) -> Result<Growth> {
    let (mut command, mut arena) = (arena::sdk("family")?, Arena::new().await?);
    let mut growth =
        Growth::from_idle("child of one parent", &mut arena, &mut command, &["things"]).await?;
    arena.plane.back_up_etcd().await?;
    for children in [10, size.of(1000)] {
        arena.reset().await?;
        let spec = json!({"size": children, "payload": "x".repeat(PAYLOAD)});
        let parent = json!({"apiVersion": "bench.example.com/v1", "kind": "Thing", "metadata": {"name": "t"}, "spec": spec});
        arena.things()?.create(parent).await?;
        growth.add(children, arena.cost_to_converge(&mut command, 1).await?);
    }
    Ok(growth)
}
