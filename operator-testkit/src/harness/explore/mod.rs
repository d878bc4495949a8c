//! Runs a scenario once for each fault that could befall the operator, and compares the ends.

mod baseline;
mod fields;
mod intercept;
mod outcome;
mod point;
mod report;
mod run;
mod write;

use std::{
    cell::Cell,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use operator_core::name::OperatorName;
use operator_runtime::{__private::Observer, Operator};

pub(super) use self::intercept::{Interceptor, Phase};
use self::{
    baseline::Baseline,
    outcome::Outcome,
    point::FaultPoint,
    report::{REPLAY, list, progress},
    run::{Known, Setup},
    write::NAMESPACE,
};
use super::{BuildOperator, cluster::ClusterChoice};
use crate::{Error, Harness, HarnessBuilder, error::Doing};

const MOST_POINTS: usize = 300;
const PROGRESS_EVERY: Duration = Duration::from_secs(10);

impl Harness {
    /// Crash-tests an operator.
    ///
    /// It runs `scenario` twice with no fault. Then it runs it with a crash before each write of
    /// the operator, a crash after it, and its reply lost; with each watch late; and with the
    /// operator down during each edit. Each run must end like the clean ones, and one more restart
    /// must change nothing.
    ///
    /// ```no_run
    /// # use operator_runtime::prelude::*;
    /// # use operator_testkit::Harness;
    /// async fn scenario(harness: &Harness) -> Result<()> {
    ///     harness.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: world}}").await?;
    ///     Ok(harness.settle().await?)
    /// }
    ///
    /// # async fn test() -> Result<()> {
    /// Harness::explore(|| Operator::new("greeter.example.com"), scenario).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// For the first run that ends otherwise: its fault point, the difference, and how to replay
    /// it. Also if the clean runs fail or disagree, or the operator writes nothing.
    pub async fn explore(
        operator: impl Fn() -> Operator + Send + Sync + 'static,
        scenario: impl AsyncFn(&Harness) -> anyhow::Result<()>,
    ) -> Result<(), Error> {
        Self::builder().explore(operator, scenario).await
    }
}

impl HarnessBuilder {
    /// For [`explore`](Self::explore): a check at the end of each run, as of your fake of an
    /// outside system. Runs go side by side, so have the fake keep them apart by
    /// [namespace](Harness::namespace).
    pub fn invariant(
        mut self,
        check: impl AsyncFn(&Harness) -> anyhow::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let check = Arc::new(check);
        self.checks.invariants.push(Arc::new(move |harness| {
            let check = check.clone();
            Box::pin(async move { check(harness).await })
        }));
        self
    }

    /// For [`explore`](Self::explore): this field of any object may differ between runs. The path
    /// leaves out the indexes of lists, as in `status.conditions.message`.
    pub fn ignore(mut self, path: impl Into<String>) -> Self {
        self.checks.ignored.push(path.into());
        self
    }

    /// For [`explore`](Self::explore): tries no more fault points than this, evenly spread. The
    /// default is 300.
    pub fn max_fault_points(mut self, limit: usize) -> Self {
        self.checks.max_fault_points = Some(limit);
        self
    }

    /// [`Harness::explore`], with these settings for each run.
    ///
    /// # Errors
    /// As [`Harness::explore`].
    pub async fn explore(
        self,
        operator: impl Fn() -> Operator + Send + Sync + 'static,
        scenario: impl AsyncFn(&Harness) -> anyhow::Result<()>,
    ) -> Result<(), Error> {
        let name =
            OperatorName::new(Observer::name(&operator())).doing("use the operator's name")?;
        let ignored = self.checks.ignored.iter().map(|path| path.parse().doing("ignore a field"));
        let setup = Setup {
            scenario,
            checks: &self.checks,
            operator: name,
            ignored: ignored.collect::<Result<_, _>>()?,
        };
        let replayed = replayed()?;
        let exploration = Exploration { builder: &self, operator: Arc::new(operator), setup };
        let baseline = exploration.baseline().await?;
        let all = replayed.map_or_else(|| baseline.points(), |point| vec![point]);
        let (count, limit) = (all.len(), self.checks.max_fault_points.unwrap_or(MOST_POINTS));
        let points = point::spread(all, limit);
        if count > limit {
            progress(format_args!(
                "skipping {} of {count} fault points; `max_fault_points` is {limit}",
                count - limit
            ));
        }
        exploration.try_each(&points, &baseline).await
    }
}

fn replayed() -> Result<Option<FaultPoint>, Error> {
    let Some(text) = std::env::var(REPLAY).ok().filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let unknown = |()| {
        Error::Other(format!(
            "{REPLAY} is {text:?}, which is no fault point; copy one from a report"
        ))
    };
    text.parse().map(Some).map_err(unknown)
}

fn judge(
    point: &FaultPoint,
    run: Result<Outcome, Error>,
    baseline: &Baseline,
) -> Result<Outcome, Error> {
    let run = run.doing(format_args!("make the run with {point}"))?;
    match &*baseline.findings(&run) {
        [] => Ok(run),
        findings => Err(Error::Other(report::failure(point, findings, &run, &baseline.stable))),
    }
}

struct Exploration<'a, S> {
    builder: &'a HarnessBuilder,
    operator: BuildOperator,
    setup: Setup<'a, S>,
}

impl<S: AsyncFn(&Harness) -> anyhow::Result<()>> Exploration<'_, S> {
    async fn run(&self, known: &Known<'_>, point: Option<&FaultPoint>) -> Result<Outcome, Error> {
        Box::pin(self.setup.run(
            self.builder.prepare_with(self.operator.clone()).await?,
            known,
            point,
        ))
        .await
    }

    fn has_own_planes(&self) -> bool {
        matches!(self.builder.choice, ClusterChoice::Own)
    }

    async fn clean_run(&self, known: &Known<'_>) -> Result<Outcome, Error> {
        let run = self.run(known, None).await?;
        let outside = run.writes.iter().find(|write| write.object.namespace != NAMESPACE);
        if let Some(write) = outside.filter(|_| !self.has_own_planes()) {
            return Err(Error::Other(format!(
                "{} is outside the test's namespace, so runs would disturb each other; use \
                 `Harness::builder().own_control_plane()`",
                write.object
            )));
        }
        if !run.failures.is_empty() {
            return Err(Error::Other(format!("With no fault:{}", list(&run.failures))));
        }
        if run.writes.iter().all(|write| write.is_scenarios) {
            let why = "the operator wrote nothing, so nothing was explored; have the scenario \
                       make an object that a handler matches";
            return Err(Error::Other(why.into()));
        }
        Ok(run)
    }

    async fn baseline(&self) -> Result<Baseline, Error> {
        progress("running the scenario twice with no fault");
        let first = self.clean_run(&Known::default()).await?;
        let second = self
            .clean_run(&Known { writes: first.all_writes().collect(), ..Known::default() })
            .await?;
        let baseline = Baseline::new([first, second]);
        let differences = baseline.differences(&baseline.clean[1], "the first run");
        if !differences.is_empty() {
            let advice =
                "Have the scenario wait with `settle` after each edit, or `ignore` the field.";
            return Err(Error::Other(format!(
                "Two runs with no fault end differently:{}\n{advice}",
                list(&differences)
            )));
        }
        let remade = baseline.made_twice(&baseline.clean[0]);
        if !remade.is_empty() {
            return Err(Error::Other(format!(
                "With no fault:{}\nIf that is meant, `ignore` the field.",
                list(&remade)
            )));
        }
        if !baseline.varying.is_empty() {
            let fields: Vec<_> =
                baseline.varying.iter().map(|((key, _), path)| format!("{key}: {path}")).collect();
            progress(format_args!("these vary by nature:{}", list(&fields)));
        }
        Ok(baseline)
    }

    async fn try_each(&self, points: &[FaultPoint], baseline: &Baseline) -> Result<(), Error> {
        let writes = baseline.clean.iter().flat_map(Outcome::all_writes).collect();
        let known = Known { stable: baseline.stable.clone(), writes };
        // A run mostly waits, unless it starts a control plane.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let at_once = if self.has_own_planes() { cores.min(4) } else { (3 * cores).min(12) };
        let has_failed = Cell::new(false);
        let runs = stream::iter(points.iter().take_while(|_| !has_failed.get()))
            .map(async |point| (point, self.run(&known, Some(point)).await));
        // In order, so that the report is of the earliest point.
        let mut runs = std::pin::pin!(runs.buffered(at_once).enumerate());
        let (mut said, mut unreached) = (Instant::now(), Vec::new());
        progress(format_args!(
            "trying {} fault point{}",
            points.len(),
            if points.len() == 1 { "" } else { "s" }
        ));
        while let Some((index, (point, run))) = runs.next().await {
            let run = match judge(point, run, baseline) {
                Ok(run) => run,
                Err(error) => {
                    // Those that have begun must clean up after themselves.
                    has_failed.set(true);
                    while runs.next().await.is_some() {}
                    return Err(error);
                }
            };
            unreached.extend(run.struck_at.is_none().then(|| point.to_string()));
            if said.elapsed() > PROGRESS_EVERY {
                said = Instant::now();
                progress(format_args!("{} of {} done", index + 1, points.len()));
            }
        }
        if unreached.len() == points.len() {
            return Err(Error::Other(format!(
                "no run came to its fault point, so nothing was explored:{}\nIf a repair has \
                 removed that write, run without {REPLAY}.",
                list(&unreached)
            )));
        }
        progress(format_args!(
            "{} runs with a fault ended like the clean ones",
            points.len() - unreached.len()
        ));
        if !unreached.is_empty() {
            progress(format_args!(
                "these were not tried, since their runs had no such write or event:{}",
                list(&unreached)
            ));
        }
        Ok(())
    }
}
