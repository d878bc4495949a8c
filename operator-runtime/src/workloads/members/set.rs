//! `MemberSet` and `Member`: what a handler does with a set once it has applied it.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use kube::ResourceExt;
use operator_core::workloads::members::{Choice, Observed, Purpose, Roster};
use parking_lot::Mutex;

use super::{Applied, Backend, Restarts, decode};
use crate::{Permanent, Waiting, clock, plan_mode};

/// How soon a claim that the server has refused to grow is tried again. Nothing that the handler
/// watches changes when a quota is raised.
const GROWTH_RETRY: Duration = Duration::from_secs(60);
/// How soon a handler runs again whose choice no longer holds.
const CHOOSE_AGAIN: Duration = Duration::from_secs(1);

/// A StatefulSet and its pods, as [`Members::apply`](super::Members::apply) has seen them.
pub struct MemberSet(Arc<Shared>);

struct Shared {
    backend: Backend,
    applied: Applied,
    /// The replicas that the handler has asked for.
    wanted: Option<u64>,
    roster: Roster,
    stateful_set: StatefulSet,
    pods: Vec<Pod>,
    progress: Mutex<Progress>,
    /// Held through `stop`, so that of two calls at once the second sees what the first has done.
    stopping: tokio::sync::Mutex<()>,
}

/// What this run of the handler has done about the members.
enum Progress {
    Nothing,
    /// `next_to_stop` has found that this member is next in line.
    Next(Choice),
    Stopped(Choice),
}

/// The member that is to restart or to leave now. A handler declines by not calling
/// [`stop`](Self::stop).
#[must_use = "the member goes on running until `stop` is called"]
pub struct Member {
    set: Arc<Shared>,
    choice: Choice,
    pod: Pod,
}

impl MemberSet {
    pub(super) fn new(backend: Backend, mut applied: Applied, wanted: Option<u64>) -> Result<Self> {
        let progress = applied.replaced.take().map_or(Progress::Nothing, Progress::Stopped);
        let mut roster = Roster::new(&applied.observed, wanted, clock::wall());
        if applied.restarts == Restarts::Wait {
            roster = roster.without_restarts();
        }
        Ok(Self(Arc::new(Shared {
            backend,
            wanted,
            roster,
            stateful_set: decode(&applied.observed.set)?,
            pods: applied.observed.pods.iter().map(decode).collect::<Result<_>>()?,
            applied,
            progress: Mutex::new(progress),
            stopping: tokio::sync::Mutex::default(),
        })))
    }

    /// The members' pods, by ordinal. That includes a pod which is terminating.
    pub fn pods(&self) -> &[Pod] {
        &self.0.pods
    }

    /// The set as the server has it.
    pub fn stateful_set(&self) -> &StatefulSet {
        &self.0.stateful_set
    }

    /// The member to restart or to remove now, if there is one.
    ///
    /// Leaving members go first, from the highest ordinal. Then the outdated ones go, and last those
    /// for which `goes_last` is true, such as a primary. A ready member is offered only if all others
    /// are there and ready. An unready member is offered at once if a container of it cannot start, or
    /// if it is leaving and its claims stay. Otherwise it is offered after ten minutes.
    ///
    /// Under the command `plan` it offers none, so the handler drains nothing.
    ///
    /// # Errors
    /// If the members cannot be read.
    pub async fn next_to_stop(&self, goes_last: impl Fn(&Pod) -> bool) -> Result<Option<Member>> {
        let Some(choice) = self.choose(goes_last) else { return Ok(None) };
        // The handler is about to drain this member, so the cache's word is not enough.
        let Some(fresh) = self.0.confirm(&choice).await? else { return Ok(None) };
        let pod = match fresh.pods.iter().find(|pod| pod.name() == choice.name) {
            Some(pod) => decode(pod)?,
            None => self.stand_in(&choice),
        };
        let member = Member { set: self.0.clone(), choice, pod };
        if plan_mode::is_on() {
            // The write is a dry run, by which the plan shows that this member would stop.
            member.stop().await?;
            return Ok(None);
        }
        self.0.backend.set_wait_note(Some(member.choice.describe()));
        Ok(Some(member))
    }

    fn choose(&self, goes_last: impl Fn(&Pod) -> bool) -> Option<Choice> {
        let mut progress = self.0.progress.lock();
        if matches!(*progress, Progress::Stopped(_)) {
            return None;
        }
        let goes_last = |name: &str| {
            self.pods()
                .iter()
                .any(|pod| pod.metadata.name.as_deref() == Some(name) && goes_last(pod))
        };
        let choice = self.0.roster.next_to_stop(&goes_last);
        if let Some(next) = choice.clone().or_else(|| self.0.roster.next_in_line(&goes_last)) {
            *progress = Progress::Next(next);
        }
        choice
    }

    /// For a leaving member whose pod has never been made.
    fn stand_in(&self, choice: &Choice) -> Pod {
        let mut pod = Pod::default();
        pod.metadata.name = Some(choice.name.clone());
        pod.metadata.namespace = self.stateful_set().namespace();
        pod
    }

    /// Stops the next member, and then [waits](Self::require_ready). It is for a set whose members
    /// need no care.
    ///
    /// # Errors
    /// As [`Member::stop`] and [`require_ready`](Self::require_ready).
    pub async fn roll(&self) -> Result<()> {
        if let Some(member) = self.next_to_stop(|_| false).await? {
            member.stop().await?;
        }
        self.require_ready()
    }

    /// Returns `Ok` if every member is ready and current, and every volume has its size.
    ///
    /// # Errors
    /// [`Waiting`], with the member and the cause. [`Permanent`] once nothing is left but a volume that
    /// would have to shrink.
    pub fn require_ready(&self) -> Result<()> {
        let volumes = &self.0.applied.volumes;
        let members = self.why_members_wait();
        let causes = [&members, &volumes.cannot_shrink, &volumes.cannot_grow];
        let mut causes: Vec<_> = causes.into_iter().flatten().map(String::as_str).collect();
        if volumes.cannot_grow.is_none() {
            causes.extend(volumes.wait.as_deref());
        }
        if causes.is_empty() {
            return Ok(());
        }
        let name = self.stateful_set().name_any();
        let message = format!("StatefulSet {name} is not ready: {}", causes.join("; "));
        if members.is_some() {
            bail!(Waiting::new(message));
        }
        if volumes.cannot_grow.is_some() {
            bail!(Waiting::new(message).reason("VolumeCannotGrow").after(GROWTH_RETRY));
        }
        if volumes.wait.is_some() {
            bail!(Waiting::new(message));
        }
        bail!(Permanent::new(message).reason("VolumeCannotShrink"))
    }

    fn why_members_wait(&self) -> Option<String> {
        let roster = &self.0.roster;
        match &*self.0.progress.lock() {
            Progress::Nothing => roster.why_not_ready(roster.next_in_line(&|_| false).as_ref()),
            Progress::Next(next) => roster.why_not_ready(Some(next)),
            Progress::Stopped(choice) => Some(match choice.purpose {
                Purpose::Restart => format!("{} is restarting", choice.name),
                Purpose::Leave => format!("{} is being removed", choice.name),
            }),
        }
    }
}

impl Member {
    /// Its pod. If a leaving member has none, this has only the name and the namespace.
    pub fn pod(&self) -> &Pod {
        &self.pod
    }

    /// Whether it goes for good, and so may need draining.
    pub fn is_leaving(&self) -> bool {
        self.choice.purpose == Purpose::Leave
    }

    /// Whether its pod is ready. If not, there may be nothing to talk to.
    pub fn is_ready(&self) -> bool {
        self.choice.is_ready
    }

    /// Deletes its pod or, if it is leaving, lowers the set's `replicas` by one. It does not wait for
    /// the pod to go.
    ///
    /// # Errors
    /// [`Waiting`], with nothing changed, if the server's list of the members no longer allows it.
    pub async fn stop(self) -> Result<()> {
        let Self { set, choice, .. } = self;
        let _stopping = set.stopping.lock().await;
        let is_first = !matches!(*set.progress.lock(), Progress::Stopped(_));
        let fresh = if is_first { set.confirm(&choice).await? } else { None };
        let has_stopped = match (fresh, &set.backend) {
            (None, _) => false,
            (Some(fresh), Backend::Cluster(cluster)) => {
                Box::pin(cluster.stop(&choice, &fresh, &set.applied)).await?
            }
            (Some(_), Backend::Memory(memory)) => {
                memory.stop(&set.stateful_set.name_any(), &choice);
                true
            }
        };
        if !has_stopped {
            let message = format!("{}, but the members have changed meanwhile", choice.describe());
            bail!(Waiting::new(message).after(CHOOSE_AGAIN));
        }
        set.backend.set_wait_note(None);
        *set.progress.lock() = Progress::Stopped(choice);
        Ok(())
    }
}

impl Shared {
    /// The members as the server has them now, if they still allow `choice`.
    async fn confirm(&self, choice: &Choice) -> Result<Option<Observed>> {
        let set = &self.applied.observed.set;
        let fresh = match &self.backend {
            Backend::Cluster(cluster) => Box::pin(cluster.observe_on_server(set)).await?,
            Backend::Memory(memory) => memory.observe(set.name()),
        };
        let Some(fresh) = fresh else { return Ok(None) };
        let is_allowed = Roster::new(&fresh, self.wanted, clock::wall()).still_allows(choice);
        Ok(is_allowed.then_some(fresh))
    }
}

impl Backend {
    /// If the handler ends in `Waiting`, this is added to its message.
    fn set_wait_note(&self, note: Option<String>) {
        if let Self::Cluster(cluster) = self {
            cluster.set_wait_note(note);
        }
    }
}
