//! The benchmark's part `application`: a typical operator, on this SDK and on kube-rs.
//!
//! Each parent is a [Thing](things), and gets a Deployment, a Service and a Secret as children.
//! Then the Deployments roll out, and then the operator restarts. Each run has a fresh control
//! plane, to which the [`Arena`] restores the same parents.

use std::process::Command;

use anyhow::{Result, ensure};
use operator_testkit::Audited;

use super::{
    Size,
    arena::Arena,
    comparison::Comparison,
    contender::{self, Pair, Side},
    growth::Growth,
    meter::Cost,
    plain_client::Task,
    things::{self, PAYLOAD_BYTES},
};

pub const PARENTS: usize = 2000;
/// Secrets that belong to no parent, as any real cluster has. An operator that caches every Secret
/// pays for them.
const UNRELATED_SECRETS: usize = 3000;
const UNRELATED_BYTES: usize = 10_000;
const CHILD_RESOURCES: [&str; 3] = ["secrets", "services", "deployments"];
/// The replicas of each Deployment.
const REPLICAS: usize = 3;

/// Returns the comparison, and sentences on what each further parent and child costs this SDK.
pub async fn measure(size: Size) -> Result<(Comparison, String)> {
    let mut pair = Pair::new("application")?;
    let parents = size.scale(PARENTS);
    let mut arena = Arena::new().await?;
    let unrelated = Task::CreateUnrelatedSecrets { bytes: UNRELATED_BYTES };
    arena.run(unrelated, size.scale(UNRELATED_SECRETS))?;

    // This SDK alone, with no parent and with a tenth of them.
    let idle = arena.start_and_watch(&mut pair.sdk, &["things"]).await?.cost()?;
    let mut growth = Growth::new("parent", idle);
    arena.plane.back_up_etcd().await?;
    let tenth = parents / 10;
    arena.run(Task::CreateThings { payload_bytes: PAYLOAD_BYTES }, tenth)?;
    growth.add(tenth, arena.start_and_converge(&mut pair.sdk, tenth).await?.cost()?);

    // Both sides, with all parents.
    arena.reset().await?;
    arena.run(Task::CreateThings { payload_bytes: PAYLOAD_BYTES }, parents)?;
    arena.plane.back_up_etcd().await?;
    let mut comparison = Comparison::default();
    for round in 0..size.rounds {
        for (side, command) in pair.sides() {
            let creation = run_once(&mut arena, side, command, parents, &mut comparison).await?;
            if round == 0 && side == Side::Sdk {
                growth.add(parents, creation);
            }
        }
    }
    let children = growth_with_children(size).await?;
    Ok((comparison, growth.sentence() + &children.sentence()))
}

/// Takes one side, this SDK or kube-rs, through the creation, the rollout and the restart, and adds
/// its figures to `comparison`. Returns what the creation cost.
async fn run_once(
    arena: &mut Arena,
    side: Side,
    command: &mut Command,
    parents: usize,
    comparison: &mut Comparison,
) -> Result<Cost> {
    arena.reset().await?;
    let mut operator = arena.start_and_converge(command, parents).await?;
    let after_creation = operator.cost()?;
    let mut creation_requests = arena.requests(&operator);
    comparison.add("CPU to create (s)", side, after_creation.cpu_seconds);

    // The operator sets a parent's `status.size` to its `spec.size` plus the ready replicas of its
    // Deployment. So the status shows when the operator has seen the rollout.
    arena.run(Task::RollOut { ready_replicas: 1 }, parents)?;
    arena.run(Task::RollOut { ready_replicas: REPLICAS }, parents)?;
    arena.until_status_is_size_plus(&mut operator, parents, REPLICAS).await?;
    let after_rollout = operator.cost()?;
    let rollout_cpu = after_rollout.cpu_seconds - after_creation.cpu_seconds;
    comparison.add("CPU for the rollout (s)", side, rollout_cpu);
    // No child needs a change after its creation, so each later request for a child is needless.
    let mut needless = count_for_children(&arena.requests(&operator)[creation_requests.len()..]);
    // kube-rs goes on applying children after the last parent has its status. That time is not held
    // against it: only the writes to parents count.
    creation_requests.retain(|request| request.resource.starts_with("things"));
    let seconds_to_create = operator.seconds_to_last_write(&creation_requests)?;
    drop(operator);

    let mut restarted = arena.start_and_watch(command, &CHILD_RESOURCES).await?;
    arena.until_watching(&mut restarted, &["things"]).await?;
    needless += count_for_children(&arena.requests(&restarted));
    let restart = restarted.cost()?;
    comparison.add("CPU for a restart (s)", side, restart.cpu_seconds);
    comparison.add("Peak memory (MiB)", side, after_rollout.peak_mib.max(restart.peak_mib));
    comparison.add("Time to create (s)", side, seconds_to_create);
    comparison.add("Requests for children that were right", side, needless as f64);
    if side == Side::Sdk {
        ensure!(needless == 0, "{needless} requests were for children that were right");
    }
    Ok(after_creation)
}

/// Counts the requests that name one child, which leaves out lists and watches.
fn count_for_children(requests: &[Audited]) -> usize {
    requests
        .iter()
        .filter(|request| CHILD_RESOURCES.contains(&request.resource.as_str()))
        .filter(|request| !request.name.is_empty())
        .count()
}

/// What each further child of a single parent costs this SDK.
async fn growth_with_children(size: Size) -> Result<Growth> {
    let mut command = contender::sdk("family")?;
    let mut arena = Arena::new().await?;
    let idle = arena.start_and_watch(&mut command, &["things"]).await?.cost()?;
    let mut growth = Growth::new("child of one parent", idle);
    arena.plane.back_up_etcd().await?;
    for children in [10, size.scale(1000)] {
        arena.reset().await?;
        // This operator gives a Thing as many children as its size says.
        arena.things()?.create(things::manifest("t", children, PAYLOAD_BYTES)).await?;
        growth.add(children, arena.start_and_converge(&mut command, 1).await?.cost()?);
    }
    Ok(growth)
}
