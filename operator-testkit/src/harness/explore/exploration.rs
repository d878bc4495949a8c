//! The course of one *exploration*, which is one call of `Harness::explore`.
//!
//! The test's scenario is played twice with no fault. Those *clean runs* are the baseline. The
//! scenario is then played once for each *fault point*, such as a crash before one write, and each
//! such run must end like the clean runs.
//!
//! An exploration that has tested nothing must not pass. So it fails if the operator writes
//! nothing, or if no run reaches its fault point.

use super::{
    baseline::Baseline,
    outcome::Outcome,
    point::FaultPoint,
    report::{self, REPLAY_VARIABLE, list, progress},
    run::{EarlierRuns, Setup},
    runs::run_to_replay,
};
use crate::{Error, Harness, error::Doing};

/// One call of `explore`.
pub(super) struct Exploration<'a, S> {
    pub(super) setup: &'a Setup<'a>,
    pub(super) scenario: S,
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
        self.try_each(&self.setup.within_limit(points, "fault points"), &baseline).await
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
                list(&second.with_hints(differences))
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
        let run = self.setup.run(&self.scenario, earlier, None).await?;
        self.setup.require_own_namespace(&run)?;
        if !run.failures.is_empty() {
            let failures = run.with_hints(run.failures.clone());
            return Err(Error::Other(format!("With no fault:{}", list(&failures))));
        }
        if !run.writes.iter().any(|write| write.is_by_operator()) {
            let why = "the operator wrote nothing, so nothing was explored; have the scenario \
                       make an object that a handler matches";
            return Err(Error::Other(why.into()));
        }
        Ok(run)
    }

    /// Makes a run for each point, several at a time. Fails with the report of the earliest point
    /// whose run does not end like the clean runs.
    async fn try_each(&self, points: &[FaultPoint], baseline: &Baseline) -> Result<(), Error> {
        let earlier = baseline.earlier_runs();
        let total = points.len();
        let plural = if total == 1 { "" } else { "s" };
        progress(format_args!("trying {total} fault point{plural}"));

        // Gives the name of a point whose run never came to it.
        let try_point = async |point: &FaultPoint| {
            let run = self.setup.run(&self.scenario, &earlier, Some(point)).await;
            Ok((!judge(point, run, baseline)?.has_reached_fault()).then(|| point.to_string()))
        };
        let unreached = self.setup.side_by_side(points, try_point).await?;
        conclude(total, &unreached.into_iter().flatten().collect::<Vec<_>>())
    }
}

/// The one fault point to try, if the user has copied it from a report into the environment.
fn point_to_replay() -> Result<Option<FaultPoint>, Error> {
    let Some(text) = run_to_replay() else { return Ok(None) };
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
    Err(Error::Other(report::failure(point, &run.with_hints(findings), &run, &baseline.stable)))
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
