//! Three replicas under random edits and random faults. A journal outside them is the judge.

mod chaos;
mod children;
mod journal;
mod judge;
mod next_release;
mod rivals;
mod staging;
mod subject;
mod users;
mod volume;
mod witness;

use std::{
    process::ExitCode,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use clap::Parser;
use kube::{Api, CustomResourceExt};
use operator_testkit::{ControlPlane, Objects, until};
use serde_json::json;

use self::{chaos::Chaos, judge::Offence, users::Users, witness::Witness};

const CALM_LIMIT: Duration = Duration::from_secs(150);
/// A broken operator never comes right, so there is no point in waiting long.
const CALM_LIMIT_IF_BROKEN: Duration = Duration::from_secs(12);

/// How long there must be no write at the end.
const REST: Duration = Duration::from_secs(5);

/// Run three replicas under random edits and faults, and judge what they did
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    /// Decides the edits and the faults. An even one runs with --shards 8, an odd one with
    /// --leader-elect
    #[arg(long)]
    seed: u64,
    /// How long the faults go on
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Run an operator that is broken on purpose, and succeed only if the judge finds each of its
    /// faults
    #[arg(long)]
    broken: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    match std::env::var_os(subject::JOURNAL) {
        Some(journal) => subject::main(&journal).await,
        None => xtask::exit_code(run(Options::parse()).await),
    }
}

async fn run(Options { seed, duration, broken }: Options) -> Result<()> {
    let plane = ControlPlane::start().await?;
    Objects::new(plane.client()?, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
        .create(json!(volume::Volume::crd()))
        .await?;
    let volumes =
        Objects::new(plane.client()?, "/apis/soak.example.com/v1/namespaces/default/volumes");
    until("the CRD to be served", async || volumes.list().await.ok()).await?;
    let maps = Objects::new(
        plane.client()?,
        format!("/api/v1/namespaces/{}/configmaps", subject::CHILD_NAMESPACE),
    );
    let secrets = Objects::new(plane.client()?, "/api/v1/namespaces/default/secrets");
    let journal = plane.kubeconfig().with_file_name("journal");
    let election = if seed % 2 == 0 { "--shards=8" } else { "--leader-elect" };
    // Replicas that hold no election all handle everything.
    let mut chaos =
        Chaos::start(&plane, seed, &journal, Some(election).filter(|_| !broken), broken).await?;
    let mut users = Users::new(volumes.clone(), seed);
    println!(
        "seed {seed}: {} for {}",
        if broken { "a broken operator" } else { election },
        humantime::format_duration(duration)
    );

    let (mut witness, watched) = (Witness::default(), Api::default_namespaced(plane.client()?));
    if broken {
        staging::stage_offences(&volumes, &watched, &mut witness).await?;
    }
    let end = Instant::now() + duration;
    let turmoil = async {
        let (writing, tampering) =
            (rivals::write_statuses(&volumes, end), rivals::tamper(&maps, &secrets, seed, end));
        tokio::join!(chaos.rage_until(end), users.work_until(end), writing, tampering)
    };
    let (raged, (), foreign_writes, tamperings) = tokio::select! {
        done = turmoil => done,
        never = witness.watch(&watched) => never,
    };
    raged?;
    ensure!(foreign_writes > 0 && tamperings > 0, "the rivals got nothing done");
    let give_up = Instant::now() + if broken { CALM_LIMIT_IF_BROKEN } else { CALM_LIMIT };
    let verdict = loop {
        let _ = tokio::time::timeout(Duration::from_secs(2), witness.watch(&watched)).await;
        chaos.revive()?;
        // Parents first: a child that is listed after its parent's end has been left behind.
        let (lines, present) = (journal::read(&journal)?, volumes.list().await?);
        let of_children =
            children::judge(&present, &maps.list().await?, &secrets.list().await?, &users.forced);
        witness
            .must_see(&watched, "the last states", |seen| {
                present.iter().all(|volume| seen.has_passed(volume))
            })
            .await?;
        let mut verdict = judge::judge(
            &lines,
            &present,
            &users.forced,
            &witness,
            &chaos.breaks(),
            &chaos.outages,
        );
        verdict.findings.extend(of_children);
        let writes = chaos.writes_since(SystemTime::now() - REST);
        verdict.findings.extend(writes.into_iter().map(|write| (Offence::EndlessWrites, write)));
        if verdict.findings.iter().all(|(offence, _)| !offence.may_heal())
            || Instant::now() > give_up
        {
            break verdict;
        }
    };
    println!(
        "{}\n{}\n{}\n{}",
        users.summary(),
        chaos.summary(),
        witness.summary(),
        verdict.summary
    );
    println!("{foreign_writes} foreign status writes, {tamperings} tamperings with children");
    for offence in Offence::ALL {
        let found: Vec<_> =
            verdict.findings.iter().filter(|(found, _)| *found == offence).collect();
        println!("{}: {}", offence.name(), found.len());
        found
            .iter()
            .take(if broken { 1 } else { 5 })
            .for_each(|(_, evidence)| println!("    {evidence}"));
        ensure!(!broken || !found.is_empty(), "the judge found no {}", offence.name());
    }
    println!("replicas that ended by themselves: {}", chaos.unasked_ends);
    if !broken && (!verdict.findings.is_empty() || chaos.unasked_ends > 0 || chaos.has_panicked()) {
        anyhow::bail!(
            "seed {seed} failed; the journal and the logs are in {}",
            chaos.keep_evidence(&journal)?.display()
        );
    }
    ensure!(
        broken || verdict.untried.is_empty(),
        "the witness saw no success of {:?} recorded",
        verdict.untried
    );
    // A list that comes right after a restart may expire too.
    ensure!(
        witness.gaps <= 2 * chaos.server_restarts(),
        "the witness's watch expired more often than restarts explain"
    );
    Ok(())
}
