//! A create handler for objects of 1 MiB.

use anyhow::{Result, ensure};

use super::{
    Size,
    arena::{Arena, Contender},
    comparison::{median, ratio},
    figure,
    meter::Cost,
};

const OBJECTS: usize = 200;

pub async fn measure(size: Size) -> Result<String> {
    let objects = size.of(OBJECTS);
    let mut command = Contender::Create.command(objects)?;
    let mut arena = Arena::with_things(objects, 1 << 20).await?;
    let (mut cpus, mut peaks) = (Vec::new(), Vec::new());
    for _ in 0..size.rounds {
        arena.reset().await?;
        let mut entrant = arena.enter(&mut command).await?;
        arena.until_converged(&mut entrant, objects).await?;
        let landed = arena
            .requests(&entrant)
            .iter()
            .filter(|request| request.is_write() && request.code == 200)
            .count();
        ensure!(
            landed == 2 * objects,
            "{landed} writes landed; each object needs a status and a record"
        );
        let Cost { cpu, peak } = Cost::of(&entrant.process)?;
        cpus.push(cpu);
        peaks.push(peak);
    }
    let [cpu, peak] = [median(&cpus), median(&peaks)].map(figure);
    let times = ratio(&peaks, &vec![objects as f64; size.rounds]);
    Ok(format!(
        "{objects} objects take {cpu} s of CPU and at most {peak} MiB, which is {times} times \
         their JSON.\n"
    ))
}
