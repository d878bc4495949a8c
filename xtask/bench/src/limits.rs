//! The benchmark's part `limits`, which measures this SDK alone:
//!
//! - how long a standby replica takes to replace the leader (a *handover*);
//! - the memory for Secrets that no handler matches;
//! - the cost of each further object;
//! - the cost of an idle operator (*at rest*), and of listing all objects again (a *relist*).

use std::time::{Duration, SystemTime};

use anyhow::Result;
use operator_testkit::Process;

use super::{
    arena::{Arena, RunningContender},
    contender::{self, Contender},
    growth::Growth,
    meter::{self, Cost},
    plain_client::Task,
    report::{Table, figure},
    things::{PAYLOAD_BYTES, Sample},
};

/// How long the idle operator's CPU use is measured.
const REST_PERIOD: Duration = Duration::from_secs(30);
/// How many handovers are timed for each signal.
const HANDOVERS: usize = 3;
/// The most objects that the operator asks for in one page of a list.
const LARGEST_PAGE: usize = 500;

pub async fn measure(objects: usize) -> Result<String> {
    let mut table = Table::new(&["Case", "Result"]);
    handovers(&mut table).await?;
    let idle = unmatched_secrets(&mut table).await?;
    let growth = growth(objects, idle, &mut table).await?;
    Ok(format!("{}\n{growth}", table.markdown()))
}

/// Adds a row, and prints it to show progress.
fn add_result(table: &mut Table, case: String, result: String) {
    eprintln!("{case}: {result}");
    table.add_row(&[case, result]);
}

/// Times a handover: from the signal to the leader, until the standby has written the status of an
/// object that was created when the leader had gone.
async fn handovers(table: &mut Table) -> Result<()> {
    let mut arena = Arena::new().await?;
    let mut command = contender::sdk("reconcile")?;
    command.arg("--leader-elect");
    let things = arena.things()?;
    let mut leader = arena.start_and_watch(&mut command, &["things"]).await?;
    let signals = [("SIGTERM", Process::terminate as fn(&mut Process)), ("kill -9", Process::kill)];
    for (signal, send_signal) in signals {
        let mut waits = Vec::new();
        for _ in 0..HANDOVERS {
            let standby = arena.start_and_watch(&mut command, &["things"]).await?;
            // The leader renews the Lease at intervals, and the standby reads it at intervals. A
            // random pause lets the signal come at any point of those intervals.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..2000))).await;
            let signalled = SystemTime::now();
            send_signal(&mut leader.process);
            leader.process.exited().await?;

            // The count of started processes gives each sample a new name.
            let mut sample = Sample::create(&things, format!("after-{}", arena.started)).await?;
            sample.began = signalled;
            sample.until_it_has_a_status(&things).await?;
            meter::until_idle(&standby.process).await?;
            waits.push(sample.seconds_to_status(&arena.requests(&standby))?);
            leader = standby;
        }
        waits.sort_by(f64::total_cmp);
        let shortest = figure(waits[0]);
        let longest = figure(waits[HANDOVERS - 1]);
        add_result(
            table,
            format!("Handover after {signal}, with a few objects and the default Lease of 15 s"),
            format!("{shortest} to {longest} s, in {HANDOVERS} tries"),
        );
    }
    Ok(())
}

/// Measures the memory for Secrets that no handler matches. Returns the cost with no Secrets.
async fn unmatched_secrets(table: &mut Table) -> Result<Cost> {
    let mut arena = Arena::new().await?;
    let idle = cost_to_list_secrets(&mut arena, "secrets").await?;
    add_result(table, "No objects".into(), format!("{} MiB", figure(idle.peak_mib)));
    arena.run(Task::CreateSecrets { bytes: 20 * 1024 }, 10_000)?;
    // Each module of bench/sdk/main.rs has a handler whose filter no Secret passes.
    for (module, filtered_on) in [("secrets", "server"), ("guarded_secrets", "client")] {
        let cost = cost_to_list_secrets(&mut arena, module).await?;
        add_result(
            table,
            format!("10,000 Secrets of 20 KiB that match nothing, filtered on the {filtered_on}"),
            format!("{} MiB", figure(cost.peak_mib)),
        );
    }
    Ok(idle)
}

async fn cost_to_list_secrets(arena: &mut Arena, module: &str) -> Result<Cost> {
    arena.start_and_watch(&mut contender::sdk(module)?, &["secrets"]).await?.cost()
}

/// Returns sentences on what each further object costs, up to `most` objects. With that many, it
/// also measures a rest and a relist.
async fn growth(most: usize, idle: Cost, table: &mut Table) -> Result<String> {
    let mut growths = [
        (Contender::Reconcile, Growth::new("object of `on::reconcile`", idle)),
        (Contender::Create, Growth::new("object of `on::create`", idle)),
    ];
    for objects in [most / 10, most / 2, most] {
        let mut arena = Arena::with_things(objects, PAYLOAD_BYTES).await?;
        for (contender, growth) in &mut growths {
            let mut command = contender.command(objects)?;
            arena.reset().await?;
            let mut operator = arena.start_and_converge(&mut command, objects).await?;
            growth.add(objects, operator.cost()?);
            if objects == most {
                let case = format!("`{}`: {objects} objects", contender.label());
                rest_and_relist(&arena, &mut operator, &case, objects, table).await?;
            }
        }
    }
    Ok(growths.map(|(_, growth)| growth.sentence()).concat())
}

async fn rest_and_relist(
    arena: &Arena,
    operator: &mut RunningContender,
    case: &str,
    objects: usize,
    table: &mut Table,
) -> Result<()> {
    let before = operator.cost()?;
    tokio::time::sleep(REST_PERIOD).await;
    let millis = figure((operator.cost()?.cpu_seconds - before.cpu_seconds) * 1e3);
    let result = format!("{millis} ms of CPU in {} s", REST_PERIOD.as_secs());
    add_result(table, format!("{case} at rest"), result);

    // Restart the API server. The server may then have lost the history that a watch resumes from,
    // so the operator lists again. That list takes at least this many further pages.
    let pages_after_relist = pages_listed(arena, operator) + objects / LARGEST_PAGE;
    arena.plane.start_api_server().await?;
    while pages_listed(arena, operator) < pages_after_relist {
        meter::until_idle(&operator.process).await?;
        operator.poll().await?;
    }
    meter::until_idle(&operator.process).await?;
    let after = operator.cost()?;
    add_result(
        table,
        format!("{case} listed again"),
        format!(
            "peak memory goes from {} to {} MiB",
            figure(before.peak_mib),
            figure(after.peak_mib)
        ),
    );
    Ok(())
}

fn pages_listed(arena: &Arena, operator: &RunningContender) -> usize {
    arena.requests(operator).iter().filter(|request| request.verb == "list").count()
}
