//! One run of a crash test: the test's function, the *scenario*, is played with at most one fault.
//! `exploration.rs` makes two *clean runs* with no fault, and then one run for each fault.
//!
//! 1. The scenario plays, and the operator settles. Beside that, the fault is injected.
//! 2. The test's own checks, its *invariants*, are run. The objects are listed, and are the run's
//!    *end state*.
//! 3. The operator is crashed and restarted once more. It has nothing left to do, so whatever it
//!    changes now is a mistake.
//! 4. The run cleans up after itself.

use std::{any::Any, cell::Cell, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use operator_core::name::OperatorName;
use operator_runtime::{__private::Observer, Operator};
use tokio::time::{sleep, timeout};

use super::{
    fields::Reader,
    ignored::Ignored,
    intercept::{Interceptor, MAX_WRITES},
    late_watch,
    listing::{self, ListedObject},
    outcome::Outcome,
    phase::Phase,
    point::FaultPoint,
    supervisor,
    write::{StableNames, Write},
};
use crate::{
    Error, Harness, HarnessBuilder, Objects,
    error::Doing,
    harness::{BuildOperator, always::Monitors, runner::Ending},
};

/// A scenario or an invariant times out after this many times the harness's `patience`. The
/// `patience` is the timeout of a single wait, and a scenario may have several waits.
const PATIENCE_FACTOR: u32 = 5;
/// The Events with which the SDK says that it slows down a loop of writes.
pub(super) const BRAKE_REASONS: [&str; 2] = ["HandlersLooping", "FieldContested"];

/// What is the same for each run of one call of `explore` or `vary`.
pub(super) struct Setup<'a> {
    /// Makes the harness of each run.
    pub(super) builder: &'a HarnessBuilder,
    operator: BuildOperator,
    pub(super) name: OperatorName,
    /// The fields that the test allows to differ between runs.
    pub(super) ignored: Vec<Ignored>,
    /// Some run has come as far as its end state, in which it has looked for the ignored fields.
    pub(super) has_read_an_end: Cell<bool>,
    last_restart: LastRestart,
}

/// How a run ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LastRestart {
    /// The operator must settle, and one more restart must change nothing.
    Check,
    /// The run ends with its scenario, in which a handler may be failing.
    Skip,
}

/// What a run needs to know of the clean runs before it. The first run gets the default.
#[derive(Default)]
pub(super) struct EarlierRuns<'a> {
    /// The objects that have the same name in both clean runs. Empty until both have ended.
    pub(super) stable: Arc<StableNames>,
    /// The writes of the clean runs so far. At its end, the run also lists the resources that these
    /// writes went to, so that it notices an object which it failed to create.
    pub(super) writes: Vec<&'a Write>,
}

impl<'a> Setup<'a> {
    pub(super) fn new(
        builder: &'a HarnessBuilder,
        operator: impl Fn() -> Operator + Send + Sync + 'static,
        last_restart: LastRestart,
    ) -> Result<Self, Error> {
        let name =
            OperatorName::new(Observer::name(&operator())).doing("use the operator's name")?;
        let ignored = builder.checks.ignored.iter().map(|text| Ignored::parse(text));
        Ok(Self {
            builder,
            operator: Arc::new(operator),
            name,
            ignored: ignored.collect::<Result<_, _>>()?,
            has_read_an_end: Cell::new(false),
            last_restart,
        })
    }

    /// Makes one run in a new harness. `point` is `None` for a run with no fault.
    ///
    /// An error means that the run could not be made. What is wrong with the operator is in the
    /// outcome.
    pub(super) async fn run(
        &self,
        scenario: &impl AsyncFn(&Harness) -> anyhow::Result<()>,
        earlier: &EarlierRuns<'_>,
        point: Option<&FaultPoint>,
    ) -> Result<Outcome, Error> {
        let harness = self.builder.prepare_with(self.operator.clone()).await?;
        // The future of a run is large, so it goes on the heap and not on the test's stack.
        Box::pin(self.run_in(harness, scenario, earlier, point)).await
    }

    async fn run_in(
        &self,
        mut harness: Harness,
        scenario: &impl AsyncFn(&Harness) -> anyhow::Result<()>,
        earlier: &EarlierRuns<'_>,
        point: Option<&FaultPoint>,
    ) -> Result<Outcome, Error> {
        let interceptor =
            Arc::new(Interceptor::new(&harness.namespace, earlier.stable.clone(), point.cloned()));
        interceptor.attach_to(&mut harness);

        // The supervisor starts, crashes and restarts the operator when the interceptor says so. It
        // returns only on an error, and `delay_events` never returns. So the `select!` normally
        // ends when the scenario has been played.
        let played = tokio::select! {
            played = self.play(&harness, scenario, &interceptor) => played,
            Err(error) = supervisor::supervise(&harness, &interceptor, point) => {
                Err(error.to_string())
            }
            never = late_watch::delay_events(&harness, &interceptor, point) => match never {},
        };
        interceptor.cancel_fault();
        // A broken invariant also fails the scenario's waits, and is the better report.
        let always = harness.check_always().await.map_err(|error| error.to_string());
        let has_broken_an_always = always.is_err();
        let outcome = match always.and(played) {
            Ok(()) => self.check_end(&harness, &interceptor, earlier).await?,
            Err(failure) => Outcome {
                failures: vec![failure],
                has_broken_an_always,
                ..interceptor.outcome_so_far()
            },
        };

        // The clean-up's requests are no part of the run, so they bypass the interceptor.
        harness.client = harness.admin.clone();
        harness.interceptor = None;
        harness.monitors = Monitors::default();
        let cleaned_up = clean_up(harness, &outcome.writes).await;
        // A failure of the run may be the very reason why the clean-up fails, as with a finalizer
        // that is never removed. Report the run's failure then.
        if outcome.failures.is_empty() {
            cleaned_up?;
        }
        Ok(outcome)
    }

    /// Plays the scenario, and waits for the operator to settle. An error is a line for the report.
    async fn play(
        &self,
        harness: &Harness,
        scenario: &impl AsyncFn(&Harness) -> anyhow::Result<()>,
        interceptor: &Interceptor,
    ) -> Result<(), String> {
        interceptor.until(Phase::is_up).await;
        if let Some(failure) = failure_of(harness, scenario(harness)).await {
            return Err(match self.last_restart {
                LastRestart::Check => format!("the scenario fails: {failure}"),
                // The scenario is not the user's.
                LastRestart::Skip => failure,
            });
        }
        if self.last_restart == LastRestart::Skip {
            return Ok(());
        }
        let settled = settle_and_cancel_fault(harness, interceptor).await;
        settled.map_err(|error| format!("it does not come to rest: {error}"))
    }

    /// Reads the end state, and checks that one more restart changes nothing.
    async fn check_end(
        &self,
        harness: &Harness,
        interceptor: &Interceptor,
        earlier: &EarlierRuns<'_>,
    ) -> Result<Outcome, Error> {
        let is_first_run = earlier.writes.is_empty();
        let mut failures = Vec::new();
        for failure in self.broken_invariants(harness).await {
            failures.push(format!("an invariant is broken: {failure}"));
        }

        // The operator stays up while the objects are listed, since a list may need its conversion
        // webhook. Its writes are blocked, so that the listed objects show exactly the writes that
        // have been noted.
        let blocked_writes = interceptor.block_writes().await;
        let unfinished = unfinished(harness).await?;
        let mut outcome = Outcome { failures, unfinished, ..interceptor.outcome_so_far() };
        if outcome.writes.len() >= MAX_WRITES {
            let failure =
                format!("it makes {MAX_WRITES} writes or more, which is too many to explore");
            outcome.failures.push(failure);
            return Ok(outcome);
        }
        let mut listed = Vec::new();
        listing::add_objects(harness, &earlier.writes, &outcome.writes, &mut listed).await?;
        harness.end(Ending::Crash).await?;
        drop(blocked_writes);

        if is_first_run {
            // An operator may write the time in whole seconds. Let a second pass, so that such a
            // value differs after the restart and in the next run, and never agrees by chance.
            sleep(Duration::from_secs(1)).await;
        }
        if self.last_restart == LastRestart::Check {
            self.restart_once_more(harness, &mut outcome.failures).await;
        }
        let all_writes = interceptor.writes();
        let later_writes = all_writes[outcome.writes.len()..].iter();
        outcome.after_restart =
            later_writes.filter(|write| write.is_by_operator()).cloned().collect();
        if is_first_run {
            // Later runs list the collections that this restart has written to. To be compared with
            // those runs, the first run must list them too.
            listing::add_objects(harness, &earlier.writes, &outcome.after_restart, &mut listed)
                .await?;
        }
        self.complete(&mut outcome, listed, &all_writes, harness);
        Ok(outcome)
    }

    /// Starts the operator again and lets it settle. Adds to `failures` whatever goes wrong.
    async fn restart_once_more(&self, harness: &Harness, failures: &mut Vec<String>) {
        if let Err(error) = launch_and_settle(harness).await {
            failures.push(format!("one more restart fails: {error}"));
        }
        // Check the invariants again only if nothing has failed yet. Otherwise an invariant that
        // was already broken before the restart would be reported twice.
        if failures.is_empty() {
            for failure in self.broken_invariants(harness).await {
                failures.push(format!("an invariant is broken after one more restart: {failure}"));
            }
        }
    }

    /// Gives `outcome` its end state, from the objects that were listed in its `harness`.
    fn complete(
        &self,
        outcome: &mut Outcome,
        listed: Vec<ListedObject>,
        all_writes: &[Write],
        harness: &Harness,
    ) {
        // The reader replaces each UID by a placeholder. A field may still have the UID of a
        // deleted object, so collect the UIDs of the written objects as well as the listed objects.
        let listed_uids = listing::uids(&listed);
        let written_uids = all_writes.iter().filter_map(Write::uid);
        let uids = written_uids.chain(listed_uids.iter().map(String::as_str)).collect();
        let proxies = harness.outside_proxies.lock().addresses.values().cloned().collect();
        let namespace = harness.namespace();
        let reader =
            Reader { operator: &self.name, ignored: &self.ignored, proxies, namespace, uids };
        self.has_read_an_end.set(true);
        let objects = listing::without_garbage(listed, &outcome.writes);
        outcome.complete(&reader, &objects);
    }

    /// The failure of each invariant that does not hold now.
    async fn broken_invariants(&self, harness: &Harness) -> Vec<String> {
        let mut failures = Vec::new();
        for invariant in &self.builder.checks.invariants {
            if let Some(failure) = failure_of(harness, invariant(harness)).await {
                failures.push(failure);
            }
        }
        failures
    }
}

/// The handlers that wait or have failed, and the writes that the SDK holds back.
async fn unfinished(harness: &Harness) -> Result<Vec<String>, Error> {
    let mut unfinished = harness.unfinished_calls();
    for event in harness.events().await? {
        if event.reason.is_some_and(|reason| BRAKE_REASONS.contains(&&*reason)) {
            let message = event.message.unwrap_or_default();
            unfinished
                .insert(0, format!("the SDK's brake was slowing a loop of writes ({message})"));
        }
    }
    Ok(unfinished)
}

/// Awaits a scenario or an invariant. Says why if it returns an error, panics or hangs.
async fn failure_of(
    harness: &Harness,
    work: impl Future<Output = anyhow::Result<()>>,
) -> Option<String> {
    let limit = harness.patience.saturating_mul(PATIENCE_FACTOR);
    let Ok(ended) = timeout(limit, AssertUnwindSafe(work).catch_unwind()).await else {
        return Some(format!(
            "it has not ended after {limit:?}, which is {PATIENCE_FACTOR} times `patience`"
        ));
    };
    match ended {
        Ok(Ok(())) => None,
        Ok(Err(error)) => Some(format!("{error:#}")),
        Err(panic) => Some(panic_message(panic.as_ref()).to_owned()),
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    if let Some(message) = panic.downcast_ref::<String>() {
        message
    } else if let Some(message) = panic.downcast_ref::<&str>() {
        message
    } else {
        "it panicked"
    }
}

/// Waits for the operator to settle. A fault that has not come by then is cancelled.
async fn settle_and_cancel_fault(
    harness: &Harness,
    interceptor: &Interceptor,
) -> Result<(), Error> {
    let had_fault_before = interceptor.has_injected_fault();
    harness.settle().await?;
    interceptor.cancel_fault();
    // The fault may have come just as the wait ended, so the operator has yet to recover from it.
    if interceptor.has_injected_fault() && !had_fault_before {
        harness.settle().await?;
    }
    Ok(())
}

async fn launch_and_settle(harness: &Harness) -> Result<(), Error> {
    harness.launch().await?;
    harness.settle().await
}

/// Ends the operator, and removes what would disturb later runs.
///
/// On the user's own cluster, it deletes the whole namespace. On a control plane of the testkit, it
/// deletes only the Services, since hundreds of runs would otherwise use up the cluster IPs.
async fn clean_up(harness: Harness, writes: &[Write]) -> Result<(), Error> {
    if harness.control_plane().is_none() {
        return harness.finish().await;
    }
    // If the operator has ended with an error, that error is among the run's failures already.
    let _ = harness.crash().await;
    for (path, collection) in listing::collections(writes.iter(), harness.namespace()) {
        let is_in_own_namespace = collection.namespace.as_deref() == Some(harness.namespace());
        if is_in_own_namespace && collection.id.to_string() == "services" {
            Objects::new(harness.client(), path).delete_all().await?;
        }
    }
    Ok(())
}
