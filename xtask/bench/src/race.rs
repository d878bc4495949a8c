//! The benchmark's part `race`: each [`Contender`], an operator on this SDK, kube-rs or kopf,
//! copies one field to the status of every [Thing](things).
//!
//! A contender first works through a backlog of Things. It then gets new Things one at a time, and
//! at last it is restarted.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use operator_testkit::Audited;

use super::{
    arena::{Arena, RunningContender, count_writes},
    comparison::{median, ratio},
    contender::Contender,
    report::{Table, figure},
    things::{self, PAYLOAD_BYTES, Sample},
};

/// How many new Things are timed one at a time, after the backlog.
const SAMPLES: usize = 200;
const SAMPLE_GAP: Duration = Duration::from_millis(20);

/// A row of the results. The rows are shown in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    Cpu,
    Memory,
    /// The time from the contender's start to its last write for the backlog.
    Converge,
    /// The wait of an object that is created halfway through the backlog.
    LiveWait,
    RestartCpu,
    RestartWrites,
    /// The median time from creating a Thing to its status, with no backlog.
    P50,
    /// The 99th percentile of that time.
    P99,
    Writes,
    /// How many requests the server answered with 429.
    Throttled,
}

use Measure::*;

const MEASURES: [Measure; 10] =
    [Cpu, Memory, Converge, LiveWait, RestartCpu, RestartWrites, P50, P99, Writes, Throttled];

impl Measure {
    fn name(self) -> &'static str {
        match self {
            Cpu => "CPU for the backlog",
            Memory => "Peak memory",
            Converge => "Time to converge",
            LiveWait => "Wait of a live object",
            RestartCpu => "CPU for a restart",
            RestartWrites => "Writes on a restart",
            P50 => "Create-to-status p50",
            P99 => "Create-to-status p99",
            Writes => "Writes per object",
            Throttled => "429s",
        }
    }

    /// A count has no unit.
    fn unit(self) -> Option<&'static str> {
        match self {
            Cpu | Converge | LiveWait | RestartCpu => Some("s"),
            Memory => Some("MiB"),
            P50 | P99 => Some("ms"),
            RestartWrites | Writes | Throttled => None,
        }
    }

    fn label(self) -> String {
        match self.unit() {
            Some(unit) => format!("{} ({unit})", self.name()),
            None => self.name().to_owned(),
        }
    }
}

/// What one contender scored in one round.
type Figures = Vec<(Measure, f64)>;
/// Each contender's value for each measure, in each round.
type Results = BTreeMap<(Contender, Measure), Vec<f64>>;

pub async fn measure(contenders: &[Contender], objects: usize, rounds: usize) -> Result<String> {
    let mut commands = Vec::new();
    for &contender in contenders {
        commands.push((contender, contender.command(objects)?));
    }
    eprintln!("creating {objects} objects");
    let mut arena = Arena::with_things(objects, PAYLOAD_BYTES).await?;
    let mut results = Results::new();
    for round in 1..=rounds {
        for (contender, command) in &mut commands {
            // No ratio is worked out for these two, so one round of them is enough.
            if round > 1 && matches!(contender, Contender::KubeRsStripped | Contender::Plain) {
                continue;
            }
            let figures = run_once(&mut arena, *contender, command, objects).await;
            let mut shown = Vec::new();
            for (measure, value) in figures.context(contender.label())? {
                shown.push(format!("{}: {}", measure.label(), figure(value)));
                results.entry((*contender, measure)).or_default().push(value);
            }
            eprintln!("round {round}, {}: {}", contender.label(), shown.join("; "));
        }
    }
    Ok(format!("{}\n{}", table_of_figures(&results), table_of_ratios(&results)))
}

async fn run_once(
    arena: &mut Arena,
    contender: Contender,
    command: &mut Command,
    objects: usize,
) -> Result<Figures> {
    arena.reset().await?;
    let things = arena.things()?;
    let mut running = arena.start(command).await?;
    // Wait until half of the backlog is done. A create handler makes two writes for each Thing: the
    // status, and the annotation that says that the handler has run.
    let writes_each = if matches!(contender, Contender::Create | Contender::Kopf) { 2 } else { 1 };
    let half_of_the_writes = objects * writes_each / 2;
    running.until_requests(half_of_the_writes).await?;
    if contender == Contender::Plain {
        // The plain client watches nothing and exits after the backlog, so that is all it scores.
        arena.until_converged(&mut running, objects).await?;
        return backlog_figures(&running, &arena.requests(&running), objects);
    }

    // The rest of the backlog, with one live object.
    let live = Sample::create(&things, "live".to_owned()).await?;
    let total = objects + 1;
    arena.until_converged(&mut running, total).await?;
    let cost = running.cost()?;
    let requests = arena.requests(&running);
    let mut figures = backlog_figures(&running, &requests, total)?;
    figures.push((Cpu, cost.cpu_seconds));
    figures.push((Memory, cost.peak_mib));
    figures.push((LiveWait, live.seconds_to_status(&requests)?));

    // New objects, with no backlog.
    let mut samples = Vec::new();
    for number in 0..SAMPLES {
        samples.push(Sample::create(&things, format!("sample-{number}")).await?);
        tokio::time::sleep(SAMPLE_GAP).await;
    }
    arena.until_converged(&mut running, total + SAMPLES).await?;
    let waits = things::sorted_waits(&samples, &arena.requests(&running))?;
    figures.push((P50, waits[SAMPLES / 2] * 1e3));
    figures.push((P99, waits[SAMPLES * 99 / 100] * 1e3));
    drop(running);

    // A restart, with nothing left to do.
    let restarted = arena.start_and_watch(command, &["things"]).await?;
    let writes = count_writes(&arena.requests(&restarted));
    figures.push((RestartCpu, restarted.cost()?.cpu_seconds));
    figures.push((RestartWrites, writes as f64));
    Ok(figures)
}

fn backlog_figures(
    running: &RunningContender,
    requests: &[Audited],
    objects: usize,
) -> Result<Figures> {
    let throttled = requests.iter().filter(|request| request.code == 429).count();
    Ok(vec![
        (Converge, running.seconds_to_last_write(requests)?),
        (Writes, count_writes(requests) as f64 / objects as f64),
        (Throttled, throttled as f64),
    ])
}

/// A count is shown for the worst round, and any other measure as the median of the rounds.
fn table_of_figures(results: &Results) -> String {
    let contenders: BTreeSet<_> = results.keys().map(|(contender, _)| *contender).collect();
    let mut header = vec![""];
    header.extend(contenders.iter().map(|contender| contender.label()));
    let mut table = Table::new(&header);
    for measure in MEASURES {
        let is_count = measure.unit().is_none();
        let mut label = measure.label();
        if is_count {
            label += ", worst round";
        }
        let mut row = vec![label];
        for &contender in &contenders {
            row.push(match results.get(&(contender, measure)) {
                Some(values) if is_count => figure(values.iter().copied().fold(0.0, f64::max)),
                Some(values) => figure(median(values)),
                None => String::new(),
            });
        }
        table.add_row(&row);
    }
    table.markdown()
}

fn table_of_ratios(results: &Results) -> String {
    let header =
        ["Ratio (lowest to highest round)", "on::reconcile to kube-rs", "on::create to kopf"];
    let mut table = Table::new(&header);
    for measure in [Cpu, Memory, Converge, LiveWait, RestartCpu, P50] {
        table.add_row(&[
            measure.name().to_owned(),
            ratio_cell(results, measure, Contender::Reconcile, Contender::KubeRs),
            ratio_cell(results, measure, Contender::Create, Contender::Kopf),
        ]);
    }
    table.markdown()
}

/// The cell is empty if `--only` has left out one of the two contenders.
fn ratio_cell(results: &Results, measure: Measure, ours: Contender, theirs: Contender) -> String {
    match (results.get(&(ours, measure)), results.get(&(theirs, measure))) {
        (Some(ours), Some(theirs)) => ratio(ours, theirs),
        _ => String::new(),
    }
}
