//! Stands in for the kubelet and the workload controllers, which a test's control plane lacks.
//!
//! An operator often waits for its Deployment to become ready, or for its Job to complete. With no
//! controllers and no nodes, that would never happen.
//!
//! The work is done in *rounds*. A round lists the namespace into a `Snapshot`, and asks the
//! functions in `controllers/` and `kubelet.rs` for the next writes for each object. Those functions
//! do no I/O. A *step* is as many rounds as it takes until nothing is left to write.
//!
//! The SDK's own tests run one table of scenarios both here and on a real node.

mod behavior;
mod clock;
mod conditions;
mod controllers;
mod failures;
mod kind;
mod kubelet;
mod object;
mod pod_state;
mod revision;
mod round;
mod snapshot;
mod write;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use kube::{Client, Resource};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

pub use self::behavior::PodBehavior;
pub(crate) use self::behavior::Script;
use self::{
    clock::Now,
    failures::Failures,
    kind::Kind,
    kubelet::Kubelet,
    object::Ending,
    round::{Focus, Outcome},
    snapshot::Snapshot,
};
use crate::{Error, until};

/// The bounds of the pause between two steps of [`Workloads::run`].
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A step ends after this many rounds, even if something keeps changing the workloads.
const MAX_ROUNDS: usize = 500;

/// Plays the kubelet and the workload controllers in one namespace. Deployments, StatefulSets,
/// DaemonSets and Jobs get their pods, revision by revision. The pods become ready or succeed, and
/// volume claims are bound. No container runs.
///
/// ```no_run
/// # use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job};
/// # async fn test(harness: operator_testkit::Harness) -> Result<(), operator_testkit::Error> {
/// harness.workloads().succeed::<StatefulSet>("orders").await?;
/// harness.workloads().fail::<Job>("orders-migration", "the schema is locked").await?;
/// harness.settle().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Workloads(Arc<Shared>);

/// What the clones of a [`Workloads`] share.
struct Shared {
    client: Client,
    namespace: String,
    is_scripted: bool,
    failures: Mutex<Failures>,
    /// How far the clock is ahead of the real time.
    clock_offset: Mutex<Duration>,
    /// Locked for a whole round. Otherwise two rounds could each make the same missing pod.
    kubelet: tokio::sync::Mutex<Kubelet>,
    /// How many rounds have changed something.
    changes: AtomicUsize,
}

/// Workloads advance by themselves until this value is dropped.
#[must_use = "workloads stop advancing when this is dropped"]
pub struct RunningWorkloads(JoinHandle<()>);

impl Drop for RunningWorkloads {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Workloads {
    /// For the workloads in `namespace`. Nothing happens to them until a method says so.
    pub fn new(client: Client, namespace: impl Into<String>) -> Self {
        Self::with_script(client, namespace.into(), None)
    }

    pub(crate) fn with_script(client: Client, namespace: String, script: Option<Script>) -> Self {
        Self(Arc::new(Shared {
            client,
            namespace,
            is_scripted: script.is_some(),
            failures: Mutex::default(),
            clock_offset: Mutex::default(),
            kubelet: Kubelet::new(script).into(),
            changes: AtomicUsize::new(0),
        }))
    }

    /// Takes a [`step`](Self::step) two to ten times a second, in a task. A step that fails is
    /// logged and tried again.
    pub fn run(&self) -> RunningWorkloads {
        RunningWorkloads(tokio::spawn(self.clone().keep_stepping()))
    }

    async fn keep_stepping(self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let is_busy = match self.step().await {
                Ok(has_changed) => has_changed,
                Err(error) => {
                    tracing::warn!("cannot advance the workloads: {error}");
                    true
                }
            };
            // Each round lists eight kinds, which adds up when tests run side by side. So slow down
            // while there is nothing to do.
            pause = if is_busy { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            tokio::time::sleep(pause).await;
        }
    }

    /// Advances every workload that exists now, as far as it can go. Returns whether anything
    /// changed.
    ///
    /// # Errors
    /// A refusal from the server, such as of a pod. The other workloads advance all the same.
    pub async fn step(&self) -> Result<bool, Error> {
        let mut has_changed = false;
        for _ in 0..MAX_ROUNDS {
            let mut kubelet = self.0.kubelet.lock().await;
            let snapshot = self.snapshot().await?;
            let outcome = self.round(&snapshot, Focus::All, &mut kubelet).await;
            if !outcome.has_changed {
                return outcome.refusal.map_or(Ok(has_changed), Err);
            }
            has_changed = true;
        }
        Ok(true)
    }

    /// Advances one workload as soon as it exists, so that it becomes ready, or a Job completes. It
    /// ends the effect of [`fail`](Self::fail). Scripted pods still follow their script.
    ///
    /// # Errors
    /// If `K` is no workload, the object does not appear within a minute, or it is a Job or
    /// a Pod that has failed already.
    pub async fn succeed<K: Resource<DynamicType = ()>>(&self, name: &str) -> Result<(), Error> {
        let kind = Kind::of_workload::<K>()?;
        self.0.failures.lock().remove(kind, name);
        self.finish(kind, name, Ending::Succeeded).await
    }

    /// Makes one workload fail with `message` as soon as it exists. Its pods crash, a Deployment
    /// exceeds its progress deadline, and a Job its back-off limit.
    ///
    /// The failure covers the workload's present pod template and any new one, until
    /// [`succeed`](Self::succeed). Pods of its earlier templates go on running. The successor of a
    /// Job or a Pod starts afresh.
    ///
    /// # Errors
    /// If `K` is no workload, the object does not appear within a minute, or it is a Job or
    /// a Pod that has succeeded already.
    pub async fn fail<K: Resource<DynamicType = ()>>(
        &self,
        name: &str,
        message: &str,
    ) -> Result<(), Error> {
        let kind = Kind::of_workload::<K>()?;
        {
            // A round that is under way has listed the workload before this call, and so perhaps
            // with an earlier template than the one that the test means.
            let _between_rounds = self.0.kubelet.lock().await;
            self.0.failures.lock().add(kind, name, message);
        }
        self.finish(kind, name, Ending::Failed).await
    }

    /// Waits for one workload to exist, and advances it as far as it can go.
    async fn finish(&self, kind: Kind, name: &str, wanted: Ending) -> Result<(), Error> {
        let check = async || self.try_finish(kind, name, wanted).await.transpose();
        until(&format!("the {kind} {name}"), check).await?
    }

    /// `None` if the workload does not exist yet, or has not come to rest.
    async fn try_finish(
        &self,
        kind: Kind,
        name: &str,
        wanted: Ending,
    ) -> Result<Option<()>, Error> {
        let mut has_ended = false;
        for _ in 0..MAX_ROUNDS {
            let mut kubelet = self.0.kubelet.lock().await;
            let snapshot = self.snapshot().await?;
            let Some(workload) = snapshot.get(kind, name) else {
                return Ok(has_ended.then_some(()));
            };
            if workload.ending().is_some_and(|ending| ending != wanted) {
                return Err(Error::Other(format!(
                    "the {kind} {name} has ended the other way already; only a new one can differ"
                )));
            }
            // A Job with a TTL of zero is gone in the round after its end.
            has_ended = workload.ending().is_some();
            let outcome = self.round(&snapshot, Focus::One(workload), &mut kubelet).await;
            if !outcome.has_changed {
                return outcome.refusal.map_or(Ok(Some(())), Err);
            }
        }
        Ok(None)
    }

    async fn snapshot(&self) -> Result<Snapshot, Error> {
        let now = Now::ahead_by(*self.0.clock_offset.lock());
        let mut snapshot = Snapshot::new(now, self.0.is_scripted);
        snapshot.list(&self.0.client, &self.0.namespace).await?;
        Ok(snapshot)
    }

    async fn round(&self, snapshot: &Snapshot, focus: Focus<'_>, kubelet: &mut Kubelet) -> Outcome {
        let sequences = {
            let mut failures = self.0.failures.lock();
            failures.resolve(snapshot);
            round::plan(snapshot, focus, &failures, kubelet)
        };
        let outcome = round::send(&self.0.client, &self.0.namespace, sequences, kubelet).await;
        if outcome.has_changed {
            self.0.changes.fetch_add(1, Ordering::SeqCst);
        }
        outcome
    }

    /// A number that grows whenever a round changes something.
    pub(crate) fn changes(&self) -> usize {
        self.0.changes.load(Ordering::SeqCst)
    }

    /// Moves the clock of the pods and the controllers forward.
    pub(crate) fn advance_clock(&self, by: Duration) {
        let mut offset = self.0.clock_offset.lock();
        *offset = offset.saturating_add(by);
    }
}
