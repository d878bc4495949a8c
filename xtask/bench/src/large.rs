//! The benchmark's part `large`: the CPU and memory that a create handler costs for objects of 1
//! MiB.

use anyhow::{Result, ensure};

use super::{
    Size,
    arena::Arena,
    comparison::{median, ratio},
    contender::Contender,
    report::figure,
};

const OBJECTS: usize = 200;
const MIB: usize = 1024 * 1024;

pub async fn measure(size: Size) -> Result<String> {
    let objects = size.scale(OBJECTS);
    let mut command = Contender::Create.command(objects)?;
    let mut arena = Arena::with_things(objects, MIB).await?;
    let mut cpu_seconds = Vec::new();
    let mut peak_mib = Vec::new();
    for _ in 0..size.rounds {
        arena.reset().await?;
        let operator = arena.start_and_converge(&mut command, objects).await?;
        let requests = arena.requests(&operator);
        // The SDK writes each object twice: its status, and then its record, which is the
        // annotation that says that the handler is done.
        let accepted =
            requests.iter().filter(|request| request.is_write() && request.code == 200).count();
        ensure!(
            accepted == 2 * objects,
            "{accepted} writes landed; each object needs a status and a record"
        );
        let cost = operator.cost()?;
        cpu_seconds.push(cost.cpu_seconds);
        peak_mib.push(cost.peak_mib);
    }
    // Each object is 1 MiB of JSON. `ratio` takes one value for each round.
    let json_mib = vec![objects as f64; size.rounds];
    Ok(format!(
        "{objects} objects take {} s of CPU and at most {} MiB, which is {} times their JSON.\n",
        figure(median(&cpu_seconds)),
        figure(median(&peak_mib)),
        ratio(&peak_mib, &json_mib)
    ))
}
