//! The course of one *exploration*, which is one call of `Harness::explore`.
//!
//! The test's scenario is played twice with no fault. Those *clean runs* are the baseline. The
//! scenario is then played once for each *fault point*, such as a crash before one write, and each
//! such run must end like the clean runs.
//!
//! An exploration that has tested nothing must not pass. So it fails if the operator writes
//! nothing, or if no run reaches its fault point.

use std::{
    cell::Cell,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};

use super::{
    baseline::Baseline,
    outcome::Outcome,
    point::{self, FaultPoint},
    report::{self, REPLAY_VARIABLE, list, progress},
    run::{EarlierRuns, Setup},
    write::NAMESPACE,
};
use crate::{
    Error, Harness, HarnessBuilder,
    error::Doing,
    harness::{BuildOperator, cluster::ClusterChoice},
};

const DEFAULT_MAX_FAULT_POINTS: usize = 300;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// One call of `explore`. `S` is the scenario.
pub(super) struct Exploration<'a, S> {
    /// Makes the harness of each run.
    pub(super) builder: &'a HarnessBuilder,
    pub(super) operator: BuildOperator,
    pub(super) setup: Setup<'a, S>,
}

impl<S: AsyncFn(&Harness) -> anyhow::Result<()>> Exploration<'_, S> {
    /// Makes the clean runs, and then a run for each fault point, or only for the point to replay.
    pub(super) async fn explore(&self) -> Result<(), Error> {
        let replayed = point_to_replay()?;
        let baseline = self.baseline().await?;
        let points = match replayed {
            Some(point) => vec![point],
            None => baseline.points(),
        };
        self.try_each(&self.within_limit(points), &baseline).await
    }

    /// Makes the two clean runs, and checks that other runs can be compared with them.
    async fn baseline(&self) -> Result<Baseline, Error> {
        progress("running the scenario twice with no fault");
        let first = self.clean_run(&EarlierRuns::default()).await?;
        let earlier = EarlierRuns { writes: first.all_writes().collect(), ..Default::default() };
        let second = self.clean_run(&earlier).await?;
        let baseline = Baseline::new([first, second]);

        let [first, second] = &baseline.clean;
        let differences = baseline.differences(second, "the first run");
        if !differences.is_empty() {
            return Err(Error::Other(format!(
                "Two runs with no fault end differently:{}\n\
                 Have the scenario wait with `settle` after each edit, or `ignore` the field.",
                list(&differences)
            )));
        }
        let regenerated = baseline.regenerated_values(first);
        if !regenerated.is_empty() {
            return Err(Error::Other(format!(
                "With no fault:{}\nIf that is meant, `ignore` the field.",
                list(&regenerated)
            )));
        }
        if !baseline.varying.is_empty() {
            let fields: Vec<_> = baseline.varying.iter().map(ToString::to_string).collect();
            progress(format_args!("these vary by nature:{}", list(&fields)));
        }
        Ok(baseline)
    }

    /// Makes a run with no fault, and fails if that run is of no use as a baseline.
    async fn clean_run(&self, earlier: &EarlierRuns<'_>) -> Result<Outcome, Error> {
        let run = self.run(earlier, None).await?;
        // Runs that share a control plane must write only in their own namespaces. In a write's
        // key, the run's own namespace appears as the placeholder `NAMESPACE`.
        if !self.has_plane_for_each_run()
            && let Some(write) = run.writes.iter().find(|write| write.object.namespace != NAMESPACE)
        {
            return Err(Error::Other(format!(
                "{} is outside the test's namespace, so runs would disturb each other; use \
                 `Harness::builder().own_control_plane()`",
                write.object
            )));
        }
        if !run.failures.is_empty() {
            return Err(Error::Other(format!("With no fault:{}", list(&run.failures))));
        }
        if !run.writes.iter().any(|write| write.is_by_operator()) {
            let why = "the operator wrote nothing, so nothing was explored; have the scenario \
                       make an object that a handler matches";
            return Err(Error::Other(why.into()));
        }
        Ok(run)
    }

    /// Keeps at most `max_fault_points` of the points, evenly spread, and prints how many it skips.
    fn within_limit(&self, points: Vec<FaultPoint>) -> Vec<FaultPoint> {
        let limit = self.setup.checks.max_fault_points.unwrap_or(DEFAULT_MAX_FAULT_POINTS);
        let count = points.len();
        if count > limit {
            let skipped = count - limit;
            progress(format_args!(
                "skipping {skipped} of {count} fault points; `max_fault_points` is {limit}"
            ));
        }
        point::spread(points, limit)
    }

    /// Makes a run for each point, several at a time. Fails with the report of the earliest point
    /// whose run does not end like the clean runs.
    async fn try_each(&self, points: &[FaultPoint], baseline: &Baseline) -> Result<(), Error> {
        let earlier = EarlierRuns {
            stable: baseline.stable.clone(),
            writes: baseline.clean.iter().flat_map(Outcome::all_writes).collect(),
        };
        let total = points.len();
        let plural = if total == 1 { "" } else { "s" };
        progress(format_args!("trying {total} fault point{plural}"));

        // Once a run has failed, no further run begins.
        let has_failed = Cell::new(false);
        let points_to_begin = points.iter().take_while(|_| !has_failed.get());
        let runs = stream::iter(points_to_begin)
            .map(async |point| (point, self.run(&earlier, Some(point)).await));
        // `buffered` yields the runs in the order of their points, whichever run ends first.
        let mut runs = pin!(runs.buffered(self.runs_at_once()));

        let mut done = 0;
        let mut unreached = Vec::new();
        let mut last_progress = Instant::now();
        while let Some((point, run)) = runs.next().await {
            let run = match judge(point, run, baseline) {
                Ok(run) => run,
                Err(error) => {
                    has_failed.set(true);
                    // Let the runs that have begun end, so that they clean up after themselves.
                    while runs.next().await.is_some() {}
                    return Err(error);
                }
            };
            if !run.has_reached_fault() {
                unreached.push(point.to_string());
            }
            done += 1;
            if last_progress.elapsed() > PROGRESS_INTERVAL {
                last_progress = Instant::now();
                progress(format_args!("{done} of {total} done"));
            }
        }
        conclude(total, &unreached)
    }

    /// Makes one run in a new harness. `point` is `None` for a clean run.
    async fn run(
        &self,
        earlier: &EarlierRuns<'_>,
        point: Option<&FaultPoint>,
    ) -> Result<Outcome, Error> {
        let harness = self.builder.prepare_with(self.operator.clone()).await?;
        // The future of a run is large, so it goes on the heap and not on the test's stack.
        Box::pin(self.setup.run(harness, earlier, point)).await
    }

    fn has_plane_for_each_run(&self) -> bool {
        matches!(self.builder.choice, ClusterChoice::Own)
    }

    /// How many runs go side by side. A run mostly waits, so three runs can share a core. But a run
    /// that starts its own control plane needs a whole core. The upper limits keep a large machine
    /// from starting dozens of runs at once.
    fn runs_at_once(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        if self.has_plane_for_each_run() { cores.min(4) } else { (3 * cores).min(12) }
    }
}

/// The one fault point to try, if the user has copied it from a report into the environment.
fn point_to_replay() -> Result<Option<FaultPoint>, Error> {
    let text = match std::env::var(REPLAY_VARIABLE) {
        Ok(text) if !text.is_empty() => text,
        _ => return Ok(None),
    };
    match text.parse() {
        Ok(point) => Ok(Some(point)),
        Err(()) => Err(Error::Other(format!(
            "{REPLAY_VARIABLE} is {text:?}, which is no fault point; copy one from a report"
        ))),
    }
}

/// Returns the run if it ended like the clean runs. Otherwise the error is the run's report.
fn judge(
    point: &FaultPoint,
    run: Result<Outcome, Error>,
    baseline: &Baseline,
) -> Result<Outcome, Error> {
    let run = run.doing(format_args!("make the run with {point}"))?;
    let findings = baseline.findings(&run);
    if findings.is_empty() {
        return Ok(run);
    }
    Err(Error::Other(report::failure(point, &findings, &run, &baseline.stable)))
}

/// Sums up `total` runs that all ended well. `unreached` names the points whose runs never made the
/// write or got the event that the fault was for, which can be a matter of timing.
fn conclude(total: usize, unreached: &[String]) -> Result<(), Error> {
    let reached = total - unreached.len();
    if reached == 0 {
        let advice = if total == 0 {
            "Give `max_fault_points` at least 1.".into()
        } else if std::env::var_os(REPLAY_VARIABLE).is_some() {
            format!("If a repair has removed that write, run without {REPLAY_VARIABLE}.")
        } else {
            "Have the scenario wait for the operator's work before it ends.".into()
        };
        return Err(Error::Other(format!(
            "no run came to its fault point, so nothing was explored:{}\n{advice}",
            list(unreached)
        )));
    }
    progress(format_args!("{reached} runs with a fault ended like the clean ones"));
    if !unreached.is_empty() {
        progress(format_args!(
            "these were not tried, since their runs had no such write or event:{}",
            list(unreached)
        ));
    }
    Ok(())
}
