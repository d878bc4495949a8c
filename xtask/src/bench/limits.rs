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

/// Seconds and MiB.
#[derive(Clone, Copy)]
struct Cost {
    cpu: f64,
    peak: f64,
}

impl Cost {
    fn of(entrant: &Entrant) -> Result<Self> {
        Ok(Self { cpu: meter::cpu(&entrant.process)?, peak: meter::peak_memory(&entrant.process)? })
    }
}

pub async fn measure(objects: usize) -> Result<String> {
    let mut rows = vec![vec!["Case".into(), "Result".into()]];
    handovers(&mut rows).await?;
    let idle = secrets(&mut rows).await?;
    growth(objects, idle, &mut rows).await?;
    large_objects(&mut rows).await?;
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

/// Returns the cost with nothing to watch.
async fn secrets(rows: &mut Rows) -> Result<Cost> {
    let mut arena = Arena::new().await?;
    let cost = async |arena: &mut Arena, handlers| {
        let mut entrant = arena.enter(&mut arena::sdk(handlers)?).await?;
        arena.until_watching(&mut entrant).await?;
        Cost::of(&entrant)
    };
    let idle = cost(&mut arena, "secrets").await?;
    note(rows, "No objects".into(), format!("{} MiB", figure(idle.peak)));
    ensure!(arena.plain(&SECRETS)?, "cannot create the Secrets");
    for (handlers, side) in [("secrets", "server"), ("guarded_secrets", "client")] {
        let result = format!("{} MiB", figure(cost(&mut arena, handlers).await?.peak));
        note(rows, format!("10,000 Secrets of 20 KiB that match nothing, filtered on the {side}"), result);
    }
    Ok(idle)
}

/// Step by step, since an average would hide growth behind fixed costs.
async fn growth(most: usize, idle: Cost, rows: &mut Rows) -> Result<()> {
    let mut steps =
        [Contender::Reconcile, Contender::Create].map(|contender| (contender, 0, idle, Rows::new()));
    for objects in [most / 10, most / 2, most] {
        let mut arena = Arena::with_things(objects, PAYLOAD).await?;
        for (contender, fewer, before, rows) in &mut steps {
            let mut entrant = converge(&mut arena, *contender, objects).await?;
            let (cost, label) = (Cost::of(&entrant)?, contender.label());
            let [cpu, memory] = [(cost.cpu - before.cpu) * 1e6, (cost.peak - before.peak) * 1024.0]
                .map(|all| figure(all / (objects - *fewer) as f64));
            note(
                rows,
                format!("`{label}`: each object from {fewer} to {objects}"),
                format!("{cpu} µs of CPU, {memory} KiB"),
            );
            (*fewer, *before) = (objects, cost);
            if objects == most {
                rest_and_relist(
                    &arena,
                    &mut entrant,
                    &format!("`{label}`: {objects} objects"),
                    objects,
                    rows,
                )
                .await?;
            }
        }
    }
    rows.extend(steps.into_iter().flat_map(|(.., rows)| rows));
    Ok(())
}

async fn rest_and_relist(
    arena: &Arena,
    entrant: &mut Entrant,
    case: &str,
    objects: usize,
    rows: &mut Rows,
) -> Result<()> {
    let before = Cost::of(entrant)?;
    tokio::time::sleep(REST).await;
    let millis = figure((Cost::of(entrant)?.cpu - before.cpu) * 1e3);
    note(rows, format!("{case} at rest"), format!("{millis} ms of CPU in {} s", REST.as_secs()));

    // A server that has been away may have lost history, so the operator lists again.
    let lists =
        |entrant: &Entrant| arena.requests(entrant).iter().filter(|request| request.verb == "list").count();
    let pages = lists(entrant);
    arena.plane.start_api_server().await?;
    while lists(entrant) < pages + objects / LARGEST_PAGE {
        meter::until_quiet(&entrant.process).await?;
        entrant.poll().await?;
    }
    meter::until_quiet(&entrant.process).await?;
    let [before, after] = [before.peak, Cost::of(entrant)?.peak].map(figure);
    note(rows, format!("{case} listed again"), format!("peak memory goes from {before} to {after} MiB"));
    Ok(())
}

async fn large_objects(rows: &mut Rows) -> Result<()> {
    let mut arena = Arena::with_things(LARGE_OBJECTS, 1 << 20).await?;
    let entrant = converge(&mut arena, Contender::Create, LARGE_OBJECTS).await?;
    let requests = arena.requests(&entrant);
    let landed = requests.iter().filter(|request| request.is_write() && request.code == 200).count();
    ensure!(landed == 2 * LARGE_OBJECTS, "{landed} writes landed; each object needs a status and a record");
    let Cost { cpu, peak } = Cost::of(&entrant)?;
    let [seconds, cpu, peak] = [entrant.seconds_to_converge(&requests)?, cpu, peak].map(figure);
    let result = format!("converge in {seconds} s, with {cpu} s of CPU and {peak} MiB");
    note(rows, format!("`on::create`: {LARGE_OBJECTS} objects of 1 MiB"), result);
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
