//! One run of a scenario: its operator is crashed and restarted beside it, and its end is read.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    future::pending,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use operator_core::{name::OperatorName, plan::Target, syntax::path::FieldPath};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{
    fields::Reader,
    intercept::{Interceptor, MOST_WRITES, Phase},
    outcome::{Outcome, without_garbage},
    point::{FaultPoint, Mishap},
    write::{NAMESPACE, ObjectKey, StableNames, Write},
};
use crate::{
    Error, Fault, Harness, Objects,
    harness::{checks::Checks, runner::Ending},
};

/// A watch is held until the operator has had nothing to do for this long.
const QUIET: Duration = Duration::from_millis(200);
/// A handler may wait for the very event that is held.
const LONGEST_HOLD: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(25);
/// How many times `patience` a scenario or an invariant may take.
const MOST_WAITS: u32 = 5;

/// What each run of an exploration is given.
pub(super) struct Setup<'a, S> {
    pub(super) scenario: S,
    pub(super) checks: &'a Checks,
    pub(super) operator: OperatorName,
    pub(super) ignored: Vec<FieldPath>,
}

/// What earlier runs have shown.
#[derive(Default)]
pub(super) struct Known<'a> {
    pub(super) stable: Arc<StableNames>,
    /// The end state covers their collections too.
    pub(super) writes: Vec<&'a Write>,
}

struct Run<'a> {
    harness: &'a Harness,
    interceptor: &'a Interceptor,
}

/// The error or the panic of a user's function, or that it hangs.
async fn failure_of(
    harness: &Harness,
    work: impl Future<Output = anyhow::Result<()>>,
) -> Option<String> {
    let limit = harness.patience.saturating_mul(MOST_WAITS);
    let Ok(ended) = timeout(limit, AssertUnwindSafe(work).catch_unwind()).await else {
        return Some(format!(
            "it has not ended after {limit:?}, which is {MOST_WAITS} times `patience`"
        ));
    };
    match ended {
        Ok(result) => result.err().map(|error| format!("{error:#}")),
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Some(text.unwrap_or("it panicked").into())
        }
    }
}

impl<S: AsyncFn(&Harness) -> anyhow::Result<()>> Setup<'_, S> {
    /// An error means that the run could not be made. What the run found is in its outcome.
    pub(super) async fn run(
        &self,
        mut harness: Harness,
        known: &Known<'_>,
        point: Option<&FaultPoint>,
    ) -> Result<Outcome, Error> {
        let interceptor =
            Arc::new(Interceptor::new(&harness.namespace, known.stable.clone(), point.cloned()));
        harness.client = interceptor.clone().for_scenario(harness.admin.clone());
        harness.interceptor = Some(interceptor.clone());
        let run = Run { harness: &harness, interceptor: &interceptor };
        let play = async {
            interceptor.until(Phase::is_up).await;
            match failure_of(&harness, (self.scenario)(&harness)).await {
                Some(failure) => Some(format!("the scenario fails: {failure}")),
                None => {
                    run.rest().await.err().map(|error| format!("it does not come to rest: {error}"))
                }
            }
        };
        let failure = tokio::select! {
            failure = play => failure,
            Err(error) = run.supervise(point) => Some(error.to_string()),
            never = run.hold_watch(point) => match never {},
        };
        let outcome = match failure {
            Some(failure) => Outcome { failures: vec![failure], ..run.so_far() },
            None => self.check_end(&run, known).await?,
        };
        (harness.client, harness.interceptor) = (harness.admin.clone(), None);
        let cleaned = clean_up(harness, &outcome.writes).await;
        // What the run found may be the very reason why it cannot be cleaned up.
        if outcome.failures.is_empty() { cleaned.map(|()| outcome) } else { Ok(outcome) }
    }

    /// Reads the end state, and restarts the operator once more.
    async fn check_end(&self, run: &Run<'_>, known: &Known<'_>) -> Result<Outcome, Error> {
        let harness = run.harness;
        let broken = self.broken_invariants(harness, "").await;
        // The operator stays up for the lists, since it may serve a conversion.
        let held = run.interceptor.hold_writes().await;
        let mut outcome = Outcome { failures: broken, ..run.so_far() };
        if outcome.writes.len() >= MOST_WRITES {
            outcome.failures.push(format!(
                "it makes {MOST_WRITES} writes or more, which is too many to explore"
            ));
            return Ok(outcome);
        }
        let mut objects = Vec::new();
        run.list(known, &outcome.writes, &mut objects).await?;
        harness.end(Ending::Crash).await?;
        drop(held);
        if known.writes.is_empty() {
            // So that a time in whole seconds differs after the restart, and in the next run.
            sleep(Duration::from_secs(1)).await;
        }
        let restarted = async {
            harness.launch().await?;
            harness.settle().await
        };
        outcome
            .failures
            .extend(restarted.await.err().map(|error| format!("one more restart fails: {error}")));
        if outcome.failures.is_empty() {
            outcome
                .failures
                .extend(self.broken_invariants(harness, " after one more restart").await);
        }
        let writes = run.interceptor.seen.lock().writes.clone();
        outcome.after_restart = writes[outcome.writes.len()..]
            .iter()
            .filter(|write| !write.is_scenarios)
            .cloned()
            .collect();
        if known.writes.is_empty() {
            // Later runs list what a restart writes to, so the first must have it too.
            run.list(known, &outcome.after_restart, &mut objects).await?;
        }
        let listed: Vec<_> =
            objects.iter().map(|(_, object)| object["metadata"]["uid"].clone()).collect();
        let objects = without_garbage(objects, &outcome.writes);
        let uids = writes
            .iter()
            .filter_map(Write::uid)
            .chain(listed.iter().filter_map(Value::as_str))
            .collect();
        let reader = Reader {
            operator: &self.operator,
            ignored: &self.ignored,
            namespace: &harness.namespace,
            uids,
        };
        outcome.read(&reader, &objects);
        Ok(outcome)
    }

    async fn broken_invariants(&self, harness: &Harness, when: &str) -> Vec<String> {
        let mut broken = Vec::new();
        for invariant in &self.checks.invariants {
            let failure = failure_of(harness, invariant(harness)).await;
            broken
                .extend(failure.map(|failure| format!("an invariant is broken{when}: {failure}")));
        }
        broken
    }
}

/// Each collection that was written to, by its path in this run.
fn collections<'a>(
    writes: impl Iterator<Item = &'a Write>,
    own_namespace: &str,
) -> BTreeMap<String, Target> {
    let of = |write: &Write| {
        let namespace = write
            .target
            .namespace
            .as_ref()
            .map(|_| write.object.namespace.replace(NAMESPACE, own_namespace));
        let target =
            Target { id: write.target.id.clone(), namespace, name: None, subresource: None };
        (target.path(), target)
    };
    writes.map(of).collect()
}

/// A shared control plane would otherwise run out of Service addresses.
async fn clean_up(mut harness: Harness, writes: &[Write]) -> Result<(), Error> {
    if harness.control_plane().is_none() {
        return harness.finish().await;
    }
    // An error that it ended with is among the run's failures already.
    let _ = harness.crash().await;
    let is_ours = |target: &Target| {
        target.id.to_string() == "services"
            && target.namespace.as_deref() == Some(harness.namespace())
    };
    for (path, _) in
        collections(writes.iter(), harness.namespace()).iter().filter(|(_, target)| is_ours(target))
    {
        Objects::new(harness.client(), path).delete_all().await?;
    }
    Ok(())
}

impl Run<'_> {
    /// Waits for the operator to settle, and disarms the fault.
    async fn rest(&self) -> Result<(), Error> {
        let before = self.interceptor.seen.lock().struck_at;
        self.harness.settle().await?;
        // It may have struck just as the wait ended.
        if self.so_far().struck_at == before { Ok(()) } else { self.harness.settle().await }
    }

    /// Adds the objects of each collection that was written to. Where no earlier run wrote, there
    /// is nothing to compare with, so only those that this run wrote are added.
    async fn list(
        &self,
        known: &Known<'_>,
        writes: &[Write],
        objects: &mut Vec<(ObjectKey, Value)>,
    ) -> Result<(), Error> {
        let namespace = self.harness.namespace();
        let earlier = collections(known.writes.iter().copied(), namespace);
        for (path, target) in collections(known.writes.iter().copied().chain(writes), namespace) {
            let is_whole = known.writes.is_empty() || earlier.contains_key(&path);
            for object in Objects::new(self.harness.client(), path).list().await? {
                let key = ObjectKey::new(
                    &target,
                    object["metadata"]["name"].as_str().unwrap_or_default(),
                    namespace,
                );
                let is_wanted = is_whole || writes.iter().any(|write| write.object == key);
                if is_wanted && objects.iter().all(|(listed, _)| *listed != key) {
                    objects.push((key, object));
                }
            }
        }
        Ok(())
    }

    /// Disarms the fault.
    fn so_far(&self) -> Outcome {
        let mut seen = self.interceptor.seen.lock();
        seen.armed = None;
        let watched = seen.watched.clone();
        Outcome {
            writes: seen.writes.clone(),
            struck_at: seen.struck_at,
            watched,
            ..Outcome::default()
        }
    }

    /// Starts the operator, and starts it again after its crash.
    async fn supervise(&self, point: Option<&FaultPoint>) -> Result<Infallible, Error> {
        let Self { harness, interceptor } = self;
        let start = async {
            harness.launch().await?;
            // A write for a given object may have crashed it already.
            interceptor.phase.send_if_modified(|phase| {
                let is_starting = *phase == Phase::Starting;
                *phase = if is_starting { Phase::Up } else { *phase };
                is_starting
            });
            pending::<Result<(), Error>>().await
        };
        tokio::select! {
            Err(error) = start => return Err(error),
            () = interceptor.until(|phase| phase == Phase::Crashing) => {}
        }
        let held = interceptor.hold_writes().await;
        harness.end(Ending::Crash).await?;
        drop(held);
        let is_for_an_edit = point.is_some_and(|point| point.mishap == Mishap::Downtime);
        interceptor.phase.send_replace(if is_for_an_edit {
            Phase::Down
        } else {
            Phase::Restarting
        });
        interceptor.until(|phase| phase == Phase::Restarting).await;
        harness.launch().await?;
        interceptor.phase.send_replace(Phase::UpAgain);
        pending().await
    }

    /// Holds back each event of the point's watch, until the operator has done all that it can
    /// without it.
    async fn hold_watch(&self, point: Option<&FaultPoint>) -> Infallible {
        let Some(FaultPoint { mishap: Mishap::HeldWatch, at }) = point else {
            return pending().await;
        };
        loop {
            let resource = at.clone();
            let held = self.harness.inject(Fault::stall().on(move |request| {
                let target = Target::parse(request.uri.split('?').next().unwrap_or_default());
                request.is_watch() && target.is_some_and(|target| target.id.to_string() == resource)
            }));
            while held.hits() == 0 {
                sleep(POLL).await;
            }
            self.interceptor.seen.lock().struck_at.get_or_insert(0);
            let (began, mut busy) = (Instant::now(), Instant::now());
            while busy.elapsed() < QUIET && began.elapsed() < LONGEST_HOLD {
                sleep(POLL).await;
                let last_write = self.interceptor.seen.lock().last_write;
                busy = if self.harness.observer.is_working() {
                    Instant::now()
                } else {
                    busy.max(last_write.unwrap_or(busy))
                };
            }
            drop(held);
            sleep(POLL).await;
        }
    }
}
