//! This SDK alone: how it grows, rests, relists, and copes with what it does not need or what is large.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

use super::{
    arena::{self, Arena, Contender, Entrant, PAYLOAD},
    figure, meter, race, table,
};

const REST: Duration = Duration::from_secs(30);
const SECRETS: [&str; 3] = ["secrets", "10000", "20480"];
const HANDOVERS: usize = 3;
const LARGEST_PAGE: usize = 500;
const LARGE_OBJECTS: usize = 200;

type Rows = Vec<Vec<String>>;

pub async fn measure(objects: usize) -> Result<String> {
    let mut rows = vec![vec!["Case".into(), "Result".into()]];
    handovers(&mut rows).await?;
    let idle = secrets(&mut rows).await?;
    for objects in [objects / 10, objects] {
        growth(objects, idle, &mut rows).await?;
    }
    let mut arena = Arena::with_things(LARGE_OBJECTS, 1 << 20).await?;
    let entrant = converge(&mut arena, Contender::Create, LARGE_OBJECTS).await?;
    let [seconds, cpu, memory] = [
        arena.seconds_to_converge(&entrant)?,
        meter::cpu(&entrant.process)?,
        meter::peak_memory(&entrant.process)?,
    ]
    .map(figure);
    note(
        &mut rows,
        format!("{LARGE_OBJECTS} objects of 1 MiB, `on::create`"),
        format!("converge in {seconds} s, with {cpu} s of CPU and {memory} MiB"),
    );
    Ok(table(&rows))
}

fn note(rows: &mut Rows, case: String, result: String) {
    eprintln!("{case}: {result}");
    rows.push(vec![case, result]);
}

async fn converge(arena: &mut Arena, contender: Contender, objects: usize) -> Result<Entrant> {
    let mut command = contender.command(objects)?;
    arena.reset().await?;
    let mut entrant = arena.enter(&mut command).await?;
    arena.until_converged(&mut entrant, objects).await?;
    Ok(entrant)
}

/// Returns the CPU and the peak memory with nothing to watch.
async fn secrets(rows: &mut Rows) -> Result<(f64, f64)> {
    let mut arena = Arena::new().await?;
    let peak = async |arena: &mut Arena, handlers| {
        let mut entrant = arena.enter(&mut arena::sdk(handlers)?).await?;
        arena.until_watching(&mut entrant).await?;
        Ok::<_, anyhow::Error>((meter::cpu(&entrant.process)?, meter::peak_memory(&entrant.process)?))
    };
    let idle = peak(&mut arena, "secrets").await?;
    note(rows, "No objects".into(), format!("{} MiB", figure(idle.1)));
    ensure!(arena.plain(&SECRETS)?, "cannot create the Secrets");
    for (handlers, side) in [("secrets", "server"), ("guarded_secrets", "client")] {
        let result = format!("{} MiB", figure(peak(&mut arena, handlers).await?.1));
        note(rows, format!("10,000 Secrets of 20 KiB that match nothing, filtered on the {side}"), result);
    }
    Ok(idle)
}

async fn growth(objects: usize, (idle_cpu, idle): (f64, f64), rows: &mut Rows) -> Result<()> {
    let mut arena = Arena::with_things(objects, PAYLOAD).await?;
    for contender in [Contender::Reconcile, Contender::Create] {
        let mut entrant = converge(&mut arena, contender, objects).await?;
        let (cpu, peak) = (meter::cpu(&entrant.process)?, meter::peak_memory(&entrant.process)?);
        let [cpu_each, memory_each] =
            [(cpu - idle_cpu) * 1e6, (peak - idle) * 1024.0].map(|all| figure(all / objects as f64));
        let case = format!("{objects} objects, `{}`", contender.label());
        note(
            rows,
            format!("{case}: each"),
            format!("{cpu_each} µs of CPU and {memory_each} KiB, above the cost with no objects"),
        );
        if objects < 10_000 {
            continue;
        }
        tokio::time::sleep(REST).await;
        note(
            rows,
            format!("{case}: at rest"),
            format!(
                "{} ms of CPU in {} s",
                figure((meter::cpu(&entrant.process)? - cpu) * 1e3),
                REST.as_secs()
            ),
        );
        // A server that has been away may have lost history, so the operator lists again.
        let lists = |arena: &Arena, entrant: &Entrant| {
            arena.requests(entrant).iter().filter(|request| request.verb == "list").count()
        };
        let pages = lists(&arena, &entrant);
        arena.plane.start_api_server().await?;
        while lists(&arena, &entrant) < pages + objects / LARGEST_PAGE {
            meter::until_quiet(&entrant.process).await?;
            entrant.poll().await?;
        }
        meter::until_quiet(&entrant.process).await?;
        let after = meter::peak_memory(&entrant.process)?;
        note(
            rows,
            format!("{case}: a relist"),
            format!("peak memory goes from {} to {} MiB", figure(peak), figure(after)),
        );
    }
    Ok(())
}

/// From the leader's end until the standby has written the status of an object that was created then.
async fn handovers(rows: &mut Rows) -> Result<()> {
    let (mut arena, mut command) = (Arena::new().await?, Contender::Reconcile.command(0)?);
    let (things, mut leader) = (arena.things()?, arena.enter(command.arg("--leader-elect")).await?);
    arena.until_watching(&mut leader).await?;
    for signal in ["SIGTERM", "kill -9"] {
        let mut waits = Vec::new();
        for _ in 0..HANDOVERS {
            let mut standby = arena.enter(&mut command).await?;
            arena.until_watching(&mut standby).await?;
            // At any phase of the renewals and the looks.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..2000))).await;
            let (ended, name) = (SystemTime::now(), format!("after-{}", arena.entrants));
            if signal == "SIGTERM" {
                leader.process.terminate()
            } else {
                leader.process.kill()
            }
            leader.process.exited().await?;
            race::create(&things, &name).await?;
            things.until(&name, |thing| thing["status"].is_object()).await?;
            meter::until_quiet(&standby.process).await?;
            waits.push(race::seconds_to_status(&arena.requests(&standby), &name, ended)?);
            leader = standby;
        }
        waits.sort_by(f64::total_cmp);
        let result =
            format!("{} to {} s, in {HANDOVERS} tries", figure(waits[0]), figure(waits[HANDOVERS - 1]));
        note(
            rows,
            format!("Handover after {signal}, with a few objects and the default Lease of 15 s"),
            result,
        );
    }
    Ok(())
}
