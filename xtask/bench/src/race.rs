//! The same job for each contender, and the tables that compare them.

use std::{
    collections::BTreeMap,
    process::Command,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use operator_testkit::{Audited, Objects};
use serde_json::json;

use super::{
    arena::{Arena, Contender, PAYLOAD},
    comparison::{median, ratio},
    figure, meter, table,
};

const SAMPLES: usize = 200;
const SAMPLE_GAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    Cpu,
    Memory,
    Converge,
    LiveWait,
    RestartCpu,
    RestartWrites,
    P50,
    P99,
    Writes,
    Throttled,
}

use Measure::*;

const MEASURES: [Measure; 10] =
    [Cpu, Memory, Converge, LiveWait, RestartCpu, RestartWrites, P50, P99, Writes, Throttled];

impl Measure {
    pub fn label(self) -> &'static str {
        match self {
            Cpu => "CPU for the backlog (s)",
            Memory => "Peak memory (MiB)",
            Converge => "Time to converge (s)",
            LiveWait => "Wait of a live object (s)",
            RestartCpu => "CPU for a restart (s)",
            RestartWrites => "Writes on a restart",
            P50 => "Create-to-status p50 (ms)",
            P99 => "Create-to-status p99 (ms)",
            Writes => "Writes per object",
            Throttled => "429s",
        }
    }
}

/// One value for each round.
pub type Results = BTreeMap<(Contender, Measure), Vec<f64>>;

pub async fn run(contenders: &[Contender], objects: usize, rounds: usize) -> Result<Results> {
    let mut commands = contenders
        .iter()
        .map(|contender| Ok((*contender, contender.command(objects)?)))
        .collect::<Result<Vec<_>>>()?;
    eprintln!("creating {objects} objects");
    let (mut arena, mut results) = (Arena::with_things(objects, PAYLOAD).await?, Results::new());
    for round in 1..=rounds {
        // No ratio rests on these two.
        let is_needed = |contender| {
            round == 1 || !matches!(contender, Contender::KubeRsStripped | Contender::Plain)
        };
        for (contender, command) in
            commands.iter_mut().filter(|(contender, _)| is_needed(*contender))
        {
            let figures = heat(&mut arena, *contender, command, objects)
                .await
                .with_context(|| contender.label())?;
            let shown: Vec<_> = figures
                .iter()
                .map(|(measure, value)| format!("{}: {}", measure.label(), figure(*value)))
                .collect();
            eprintln!("round {round}, {}: {}", contender.label(), shown.join("; "));
            figures.into_iter().for_each(|(measure, value)| {
                results.entry((*contender, measure)).or_default().push(value)
            });
        }
    }
    Ok(results)
}

/// Returns when it was asked for.
pub async fn create(things: &Objects, name: &str) -> Result<SystemTime> {
    let spec = json!({"size": 1, "payload": "x".repeat(PAYLOAD)});
    let (thing, asked) = (
        json!({"apiVersion": "bench.example.com/v1", "kind": "Thing", "metadata": {"name": name}, "spec": spec}),
        SystemTime::now(),
    );
    things.create(thing).await?;
    Ok(asked)
}

pub fn seconds_to_status(requests: &[Audited], name: &str, asked: SystemTime) -> Result<f64> {
    let status = requests.iter().find(|request| {
        request.name == name && request.resource == "things/status" && request.code == 200
    });
    Ok(status
        .with_context(|| format!("{name} got no status"))?
        .time
        .duration_since(asked)?
        .as_secs_f64())
}

async fn heat(
    arena: &mut Arena,
    contender: Contender,
    command: &mut Command,
    objects: usize,
) -> Result<Vec<(Measure, f64)>> {
    arena.reset().await?;
    let (things, is_operator) = (arena.things()?, contender != Contender::Plain);
    let mut entrant = arena.enter(command).await?;
    let writes_each = if matches!(contender, Contender::Create | Contender::Kopf) { 2 } else { 1 };
    while entrant.poll().await? < objects * writes_each / 2 {}
    let live = if is_operator { Some(create(&things, "live").await?) } else { None };
    let total = objects + usize::from(is_operator);
    arena.until_converged(&mut entrant, total).await?;
    let cost = if is_operator {
        vec![(Cpu, meter::cpu(&entrant.process)?), (Memory, meter::peak_memory(&entrant.process)?)]
    } else {
        Vec::new()
    };
    let requests = arena.requests(&entrant);
    let mut figures = vec![
        (Converge, entrant.seconds_to_converge(&requests)?),
        (
            Writes,
            requests.iter().filter(|request| request.is_write()).count() as f64 / total as f64,
        ),
        (Throttled, requests.iter().filter(|request| request.code == 429).count() as f64),
    ];
    let Some(live) = live else { return Ok(figures) };
    figures
        .extend(cost.into_iter().chain([(LiveWait, seconds_to_status(&requests, "live", live)?)]));

    let mut samples = Vec::new();
    for name in (0..SAMPLES).map(|n| format!("sample-{n}")) {
        samples.push((create(&things, &name).await?, name));
        tokio::time::sleep(SAMPLE_GAP).await;
    }
    arena.until_converged(&mut entrant, total + SAMPLES).await?;
    let requests = arena.requests(&entrant);
    let mut waits = samples
        .iter()
        .map(|(asked, name)| seconds_to_status(&requests, name, *asked))
        .collect::<Result<Vec<_>>>()?;
    waits.sort_by(f64::total_cmp);
    figures.extend([(P50, waits[SAMPLES / 2] * 1e3), (P99, waits[SAMPLES * 99 / 100] * 1e3)]);

    drop(entrant);
    let mut entrant = arena.enter(command).await?;
    arena.until_watching(&mut entrant, &["things"]).await?;
    let writes = arena.requests(&entrant).iter().filter(|request| request.is_write()).count();
    figures.extend([(RestartCpu, meter::cpu(&entrant.process)?), (RestartWrites, writes as f64)]);
    Ok(figures)
}

pub fn figures(results: &Results) -> String {
    let mut contenders: Vec<_> = results.keys().map(|(contender, _)| *contender).collect();
    contenders.dedup();
    let labels = contenders.iter().map(|contender| contender.label().into());
    let mut rows = vec![[String::new()].into_iter().chain(labels).collect()];
    for measure in MEASURES {
        let is_a_count = matches!(measure, RestartWrites | Writes | Throttled);
        let summary = |values: &Vec<f64>| {
            if is_a_count { values.iter().copied().fold(0.0, f64::max) } else { median(values) }
        };
        let label = [measure.label(), if is_a_count { ", worst round" } else { "" }].concat();
        let cell = |contender: &Contender| {
            results.get(&(*contender, measure)).map(summary).map(figure).unwrap_or_default()
        };
        rows.push([label].into_iter().chain(contenders.iter().map(cell)).collect());
    }
    table(&rows)
}

pub fn ratios(results: &Results) -> String {
    let header =
        ["Ratio (lowest to highest round)", "on::reconcile to kube-rs", "on::create to kopf"];
    let mut rows = vec![header.map(String::from).to_vec()];
    for measure in [Cpu, Memory, Converge, LiveWait, RestartCpu, P50] {
        let values = |contender: Contender| results.get(&(contender, measure));
        let compare = |(ours, theirs)| {
            values(ours).zip(values(theirs)).map(|(ours, theirs)| ratio(ours, theirs))
        };
        let pairs =
            [(Contender::Reconcile, Contender::KubeRs), (Contender::Create, Contender::Kopf)];
        let name = measure.label().split(" (").next().unwrap_or_default();
        rows.push(
            [name.into()]
                .into_iter()
                .chain(pairs.map(|pair| compare(pair).unwrap_or_default()))
                .collect(),
        );
    }
    table(&rows)
}
