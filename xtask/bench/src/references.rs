//! A few parents each follow one Secret, among many.

use anyhow::Result;

use super::{
    Size,
    arena::{self, Arena, PAYLOAD},
    comparison::{Comparison, SIDES},
    meter::Cost,
};

const PARENTS: usize = 100;
const SECRETS: usize = 10_000;
const SECRET_BYTES: usize = 20 << 10;

pub async fn measure(size: Size) -> Result<String> {
    let mut commands = arena::pair("references")?;
    let (mut arena, mut comparison) = (Arena::new().await?, Comparison::default());
    arena.must("secrets", size.of(SECRETS), SECRET_BYTES)?;
    for _ in 0..size.rounds {
        for (side, command) in SIDES.into_iter().zip(&mut commands) {
            arena.things()?.delete_all().await?;
            arena.must("create", PARENTS, PAYLOAD)?;
            let mut entrant = arena.enter(command).await?;
            arena.until_watching(&mut entrant, &["secrets"]).await?;
            arena.until_converged(&mut entrant, PARENTS).await?;
            let Cost { cpu, peak } = Cost::of(&entrant.process)?;
            comparison.add("Peak memory (MiB)", side, peak);
            comparison.add("CPU (s)", side, cpu);
        }
    }
    Ok(comparison.table(true))
}
