//! The benchmark's part `references`: the CPU and memory that an operator needs when a few parents
//! each read one Secret, in a cluster with many Secrets. It compares this SDK with kube-rs.
//!
//! Each parent is a Thing, the benchmark's custom resource, and reads the Secret of its own name.

use anyhow::Result;

use super::{
    Size, arena::Arena, comparison::Comparison, contender::Pair, plain_client::Task,
    things::PAYLOAD_BYTES,
};

const PARENTS: usize = 100;
const SECRETS: usize = 10_000;
const SECRET_BYTES: usize = 20 * 1024;

pub async fn measure(size: Size) -> Result<String> {
    let mut pair = Pair::new("references")?;
    let mut arena = Arena::new().await?;
    arena.run(Task::CreateSecrets { bytes: SECRET_BYTES }, size.scale(SECRETS))?;
    let mut comparison = Comparison::default();
    for _ in 0..size.rounds {
        for (side, command) in pair.sides() {
            // Each run starts with parents that have no status.
            arena.things()?.delete_all().await?;
            arena.run(Task::CreateThings { payload_bytes: PAYLOAD_BYTES }, PARENTS)?;
            let mut operator = arena.start_and_watch(command, &["secrets"]).await?;
            arena.until_converged(&mut operator, PARENTS).await?;
            let cost = operator.cost()?;
            comparison.add("Peak memory (MiB)", side, cost.peak_mib);
            comparison.add("CPU (s)", side, cost.cpu_seconds);
        }
    }
    Ok(comparison.table_with_ratios())
}
