//! This SDK alone: how it grows, rests, relists, and copes with what it does not need.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::{
    arena::{self, Arena, Contender, Entrant, PAYLOAD},
    figure,
    growth::Growth,
    meter::{self, Cost},
    race, table,
};

const REST: Duration = Duration::from_secs(30);
const HANDOVERS: usize = 3;
const LARGEST_PAGE: usize = 500;

type Rows = Vec<Vec<String>>;

pub async fn measure(objects: usize) -> Result<String> {
    let mut rows = vec![vec!["Case".into(), "Result".into()]];
    handovers(&mut rows).await?;
    let idle = secrets(&mut rows).await?;
    let steps = growth(objects, idle, &mut rows).await?;
    Ok(format!("{}\n{steps}", table(&rows)))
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
        arena.until_watching(&mut entrant, &["secrets"]).await?;
        Cost::of(&entrant.process)
    };
    let idle = cost(&mut arena, "secrets").await?;
    note(rows, "No objects".into(), format!("{} MiB", figure(idle.peak)));
    arena.must("secrets", 10_000, 20 << 10)?;
    for (handlers, side) in [("secrets", "server"), ("guarded_secrets", "client")] {
        let result = format!("{} MiB", figure(cost(&mut arena, handlers).await?.peak));
        note(
            rows,
            format!("10,000 Secrets of 20 KiB that match nothing, filtered on the {side}"),
            result,
        );
    }
    Ok(idle)
}

async fn growth(most: usize, idle: Cost, rows: &mut Rows) -> Result<String> {
    let mut all = [
        (Contender::Reconcile, "object of `on::reconcile`"),
        (Contender::Create, "object of `on::create`"),
    ]
    .map(|(contender, each)| (contender, Growth::new(each, idle)));
    for objects in [most / 10, most / 2, most] {
        let mut arena = Arena::with_things(objects, PAYLOAD).await?;
        for (contender, growth) in &mut all {
            let mut entrant = converge(&mut arena, *contender, objects).await?;
            growth.add(objects, Cost::of(&entrant.process)?);
            if objects == most {
                let case = format!("`{}`: {objects} objects", contender.label());
                rest_and_relist(&arena, &mut entrant, &case, objects, rows).await?;
            }
        }
    }
    Ok(all.map(|(_, growth)| growth.sentence()).concat())
}

async fn rest_and_relist(
    arena: &Arena,
    entrant: &mut Entrant,
    case: &str,
    objects: usize,
    rows: &mut Rows,
) -> Result<()> {
    let before = Cost::of(&entrant.process)?;
    tokio::time::sleep(REST).await;
    let millis = figure((Cost::of(&entrant.process)?.cpu - before.cpu) * 1e3);
    note(rows, format!("{case} at rest"), format!("{millis} ms of CPU in {} s", REST.as_secs()));

    // A server that has been away may have lost history, so the operator lists again.
    let lists = |entrant: &Entrant| {
        arena.requests(entrant).iter().filter(|request| request.verb == "list").count()
    };
    let pages = lists(entrant);
    arena.plane.start_api_server().await?;
    while lists(entrant) < pages + objects / LARGEST_PAGE {
        meter::until_quiet(&entrant.process).await?;
        entrant.poll().await?;
    }
    meter::until_quiet(&entrant.process).await?;
    let [before, after] = [before.peak, Cost::of(&entrant.process)?.peak].map(figure);
    note(
        rows,
        format!("{case} listed again"),
        format!("peak memory goes from {before} to {after} MiB"),
    );
    Ok(())
}

/// From the leader's end until the standby has written the status of an object that was created
/// then.
async fn handovers(rows: &mut Rows) -> Result<()> {
    let (mut arena, mut command) = (Arena::new().await?, Contender::Reconcile.command(0)?);
    let (things, mut leader) = (arena.things()?, arena.enter(command.arg("--leader-elect")).await?);
    arena.until_watching(&mut leader, &["things"]).await?;
    for signal in ["SIGTERM", "kill -9"] {
        let mut waits = Vec::new();
        for _ in 0..HANDOVERS {
            let mut standby = arena.enter(&mut command).await?;
            arena.until_watching(&mut standby, &["things"]).await?;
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
        let result = format!(
            "{} to {} s, in {HANDOVERS} tries",
            figure(waits[0]),
            figure(waits[HANDOVERS - 1])
        );
        note(
            rows,
            format!("Handover after {signal}, with a few objects and the default Lease of 15 s"),
            result,
        );
    }
    Ok(())
}
