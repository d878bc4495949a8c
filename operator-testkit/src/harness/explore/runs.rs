//! Makes many runs side by side, and says how far they have come. `explore` has a run for each fault
//! point, and `vary` for each edit.

use std::{
    cell::Cell,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};

use super::{
    outcome::Outcome,
    point,
    report::{REPLAY_VARIABLE, list, progress},
    run::Setup,
    write::NAMESPACE,
};
use crate::{Error, harness::cluster::ClusterChoice};

const DEFAULT_MAX_FAULT_POINTS: usize = 300;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

impl Setup<'_> {
    /// Keeps at most `max_fault_points` of the items, evenly spread, and prints how many it skips.
    /// `what` names them, in the plural.
    pub(super) fn within_limit<T>(&self, items: Vec<T>, what: &str) -> Vec<T> {
        let limit = self.builder.checks.max_fault_points.unwrap_or(DEFAULT_MAX_FAULT_POINTS);
        let count = items.len();
        if count > limit {
            let skipped = count - limit;
            progress(format_args!(
                "skipping {skipped} of {count} {what}; `max_fault_points` is {limit}"
            ));
        }
        point::spread(items, limit)
    }

    /// Calls `run` for each item, several at a time. Fails with the error of the earliest item.
    pub(super) async fn side_by_side<I, T>(
        &self,
        items: &[I],
        run: impl AsyncFn(&I) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        // Once a run has failed, no further run begins.
        let has_failed = Cell::new(false);
        let items_to_begin = items.iter().take_while(|_| !has_failed.get());
        // `buffered` yields the runs in the order of their items, whichever run ends first.
        let mut runs =
            pin!(stream::iter(items_to_begin).map(|item| run(item)).buffered(self.runs_at_once()));

        let mut results = Vec::new();
        let mut last_progress = Instant::now();
        while let Some(result) = runs.next().await {
            match result {
                Ok(result) => results.push(result),
                Err(error) => {
                    has_failed.set(true);
                    // Let the runs that have begun end, so that they clean up after themselves.
                    while runs.next().await.is_some() {}
                    return Err(error);
                }
            }
            if last_progress.elapsed() > PROGRESS_INTERVAL {
                last_progress = Instant::now();
                progress(format_args!("{} of {} done", results.len(), items.len()));
            }
        }
        Ok(results)
    }

    /// Runs that share a control plane must write only in their own namespaces.
    pub(super) fn require_own_namespace(&self, run: &Outcome) -> Result<(), Error> {
        if !self.has_plane_for_each_run()
            && let Some(write) = run.writes.iter().find(|write| write.object.namespace != NAMESPACE)
        {
            return Err(Error::Other(format!(
                "{} is outside the test's namespace, so runs would disturb each other; use \
                 `Harness::builder().own_control_plane()`",
                write.object
            )));
        }
        Ok(())
    }

    /// Names each path given to `ignore` that no run has had: in the error, or else as progress.
    pub(super) fn with_unused_ignores(&self, result: Result<(), Error>) -> Result<(), Error> {
        let unused = self.ignored.iter().filter(|ignored| !ignored.was_found.get());
        let unused: Vec<_> = unused.map(|ignored| ignored.text.clone()).collect();
        if unused.is_empty() || !self.has_read_an_end.get() {
            return result;
        }
        let note =
            format!("`ignore` names a field that no object had; is it mistyped?{}", list(&unused));
        match result {
            Ok(()) => progress(note),
            Err(error) => return Err(Error::Other(format!("{error}\n{note}"))),
        }
        Ok(())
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

/// The name of the one run to make, if the user has copied it from a report into the environment.
pub(super) fn run_to_replay() -> Option<String> {
    std::env::var(REPLAY_VARIABLE).ok().filter(|text| !text.is_empty())
}
