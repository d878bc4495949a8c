//! Stands in for the kubelet and the workload controllers, which a test's control plane lacks.
//!
//! An operator often waits for its Deployment to become ready, or for its Job to complete. With no
//! controllers and no nodes, that would never happen.
//!
//! The work is done in *rounds*. A round lists the namespace into a `Snapshot`, and asks the
//! functions in `controllers/` and `kubelet.rs` for the next writes for each object. Those functions
//! do no I/O. A *step* is as many rounds as it takes until nothing is left to write.
//!
//! To keep the simulation faithful, the SDK's own tests run the same scenarios against it and
//! against a cluster with a real node.

mod behavior;
mod clock;
mod conditions;
mod controllers;
mod failures;
mod kind;
mod kubelet;
mod object;
mod pod_state;
mod real_cluster;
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
    kind::Kind,
    kubelet::Kubelet,
    object::{Ending, Object, text},
    round::{Focus, Memory, Outcome},
    snapshot::{Settings, Snapshot},
};
use crate::{ControlPlane, Error, until};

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
    settings: Settings,
    /// The cluster is the user's own, with real controllers and nodes. Nothing is written to it.
    is_real_cluster: bool,
    /// How far the clock is ahead of the real time.
    clock_offset: Mutex<Duration>,
    /// What the kubelet and the controllers remember between rounds. It is locked for a whole
    /// round, or else two rounds could each make the same missing pod.
    memory: tokio::sync::Mutex<Memory>,
    /// How many rounds have changed something.
    changes: AtomicUsize,
}

impl Shared {
    fn new(client: Client, namespace: String, script: Option<Script>) -> Self {
        let settings = Settings { is_scripted: script.is_some(), ..Settings::default() };
        let memory = Memory {
            kubelet: Kubelet::new(script),
            jobs: Default::default(),
            failures: Default::default(),
        };
        Self {
            client,
            namespace,
            settings,
            is_real_cluster: false,
            clock_offset: Mutex::default(),
            memory: memory.into(),
            changes: AtomicUsize::new(0),
        }
    }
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
        Self(Arc::new(Shared::new(client, namespace.into(), None)))
    }

    /// The workloads of a harness's namespace. `plane` is `None` for the user's own cluster.
    pub(crate) fn of_harness(
        client: Client,
        namespace: String,
        script: Option<Script>,
        plane: Option<&ControlPlane>,
    ) -> Self {
        let mut shared = Shared::new(client, namespace, script);
        shared.is_real_cluster = plane.is_none();
        shared.settings.has_real_collector = plane.is_some_and(ControlPlane::collects_garbage);
        Self(Arc::new(shared))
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
        if self.0.is_real_cluster {
            return Ok(false);
        }
        let mut has_changed = false;
        for _ in 0..MAX_ROUNDS {
            let mut memory = self.0.memory.lock().await;
            let snapshot = self.snapshot().await?;
            let outcome = self.round(&snapshot, Focus::All, &mut memory).await;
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
    /// a Pod that has failed already. Also if a pod of it cannot run, as when its claim is missing.
    pub async fn succeed<K: Resource<DynamicType = ()>>(&self, name: &str) -> Result<(), Error> {
        let kind = Kind::of_workload::<K>()?;
        if self.0.is_real_cluster {
            return real_cluster::until_ready(&self.0.client, &self.0.namespace, kind, name).await;
        }
        let mut memory = self.0.memory.lock().await;
        memory.failures.remove(kind, name);
        memory.jobs.endings.remove(name);
        drop(memory);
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
        if self.0.is_real_cluster {
            return Err(real_cluster::cannot_fail(kind, name));
        }
        let mut memory = self.0.memory.lock().await;
        memory.failures.add(kind, name, message);
        memory.jobs.endings.remove(name);
        drop(memory);
        self.finish(kind, name, Ending::Failed).await
    }

    /// Waits for one workload to exist, and advances it as far as it can go.
    async fn finish(&self, kind: Kind, name: &str, wanted: Ending) -> Result<(), Error> {
        let check = async || self.try_finish(kind, name, wanted).await.transpose();
        until(&format!("the {kind} {name}"), check).await?
    }

    /// Runs rounds for one workload until nothing changes, and then returns `Some`. Returns `None`
    /// if the caller should try again: the workload does not exist yet, or is still changing.
    async fn try_finish(
        &self,
        kind: Kind,
        name: &str,
        wanted: Ending,
    ) -> Result<Option<()>, Error> {
        for _ in 0..MAX_ROUNDS {
            let mut memory = self.0.memory.lock().await;
            let snapshot = self.snapshot().await?;
            let workload = snapshot.get(kind, name);
            let ending = match workload {
                Some(workload) => workload.ending(),
                None if kind == Kind::Job => memory.jobs.endings.get(name).copied(),
                None => None,
            };
            if ending.is_some_and(|ending| ending != wanted) {
                return Err(Error::Other(format!(
                    "the {kind} {name} has ended the other way already; only a new one can differ"
                )));
            }
            // A Job may have ended as wanted, and been deleted after its TTL. That counts as done.
            let Some(workload) = workload else { return Ok(ending.map(|_| ())) };
            let outcome = self.round(&snapshot, Focus::One(workload), &mut memory).await;
            if !outcome.has_changed {
                if let Some(refusal) = outcome.refusal {
                    return Err(refusal);
                }
                // Skip scripted pods, since the script may keep a pod unready on purpose.
                if wanted == Ending::Succeeded && !self.0.settings.is_scripted {
                    check_pods_run(&snapshot, workload)?;
                }
                return Ok(Some(()));
            }
        }
        Ok(None)
    }

    async fn snapshot(&self) -> Result<Snapshot, Error> {
        let now = Now::ahead_by(*self.0.clock_offset.lock());
        let mut snapshot = Snapshot::new(now, self.0.settings);
        snapshot.list(&self.0.client, &self.0.namespace).await?;
        Ok(snapshot)
    }

    /// Works out the writes of one round from `snapshot`, and sends them.
    async fn round(&self, snapshot: &Snapshot, focus: Focus<'_>, memory: &mut Memory) -> Outcome {
        let sequences = round::plan(snapshot, focus, memory);
        let Shared { client, namespace, .. } = &*self.0;
        let outcome = round::send(client, namespace, sequences, &mut memory.kubelet).await;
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

/// Fails, with the reason, if an active pod of the workload is not ready. The caller has advanced
/// the workload as far as it can go, so such a pod is stuck.
fn check_pods_run(snapshot: &Snapshot, workload: &Object) -> Result<(), Error> {
    for pod in snapshot.all(Kind::Pod) {
        let is_own =
            pod.uid() == workload.uid() || snapshot.workload_of(pod).uid() == workload.uid();
        if is_own && pod.is_active() && !pod.is_ready() {
            let why = match text(&pod.condition("PodScheduled")["message"]) {
                _ if pod.is_crashing() => "it has been made to fail; call `succeed` for that pod",
                "" => "it has a scheduling gate, or waits for a claim",
                message => message,
            };
            return Err(Error::Other(format!(
                "the pod {} does not become ready: {why}",
                pod.name()
            )));
        }
    }
    Ok(())
}
