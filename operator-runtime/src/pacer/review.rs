//! Reviews the turns whose parents this replica handles: notes their progress, ends them, and halts
//! the rollout. Core's `Turn::review` decides, and this file finds the workloads and tells people.
//!
//! The store is enough to see that a turn goes on. Before a turn ends or halts, the server is asked,
//! since the store may lag behind a write that the previous replica has made.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use operator_core::{
    events::{Note, Subject},
    failure::Failure,
    object::Object,
    resource::ResourceId,
    status::conditions,
    time::{Time, rounded},
    workloads::pacing::{PodCounts, Review, Sighting, TemplateState, Turn, WorkloadRef},
};

use super::RETRY;
use crate::{clock, cluster::Cluster, store};

/// A turn does not time out before this replica has known it for this long, or for the timeout if
/// that is shorter. After downtime, the handler thus gets to go on with its roll.
const TIME_AFTER_TAKEOVER: Duration = Duration::from_secs(60);
/// A workload whose parent is still there is gone only once it has been missing for this long. A
/// StatefulSet is missing for a moment when it is replaced, while its pods go on restarting.
const TIME_TO_BE_REPLACED: Duration = Duration::from_secs(10);
/// A turn is looked at this often even if no watch reports a change, as for a workload that has lost
/// the label by which it is watched.
const REVIEW_EVERY: Duration = Duration::from_secs(60);

/// What this replica remembers about a turn. Times are on the wall clock.
struct Notes {
    known_since: Time,
    missing_since: Option<Time>,
}

pub(super) struct Reviewer<'a> {
    cluster: &'a Cluster,
    notes: BTreeMap<WorkloadRef, Notes>,
}

impl<'a> Reviewer<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, notes: BTreeMap::new() }
    }

    /// Returns when the next review is due, on the wall clock.
    pub(super) async fn review_own_turns(&mut self) -> Option<Time> {
        let cluster = self.cluster;
        let mut turns = cluster.pacing.known(|known| known.turns.turns.clone());
        turns.retain(|turn| cluster.ownership.lease_of(&turn.parent.uid).is_some());
        self.notes.retain(|workload, _| turns.iter().any(|turn| turn.workload == *workload));
        let mut next = None;
        for turn in &turns {
            let now = clock::wall();
            let new_notes = Notes { known_since: now, missing_since: None };
            let notes = self.notes.entry(turn.workload.clone()).or_insert(new_notes);
            let due = match (TurnInReview { cluster, turn, notes, now }).review().await {
                Ok(due) => due.min(now + REVIEW_EVERY),
                Err(failure) => {
                    tracing::warn!("cannot see how far {} has come: {failure}", turn.workload);
                    now + RETRY
                }
            };
            next = Time::sooner(next, Some(due));
        }
        next
    }
}

struct TurnInReview<'a> {
    cluster: &'a Cluster,
    turn: &'a Turn,
    notes: &'a mut Notes,
    now: Time,
}

impl TurnInReview<'_> {
    /// Returns when the turn is to be reviewed again, if nothing changes.
    async fn review(&mut self) -> Result<Time, Failure> {
        let later = self.now + REVIEW_EVERY;
        let Some(parent) = self.parent().await? else {
            self.end_because_gone().await;
            return Ok(later);
        };
        let Some(review) = self.judge_workload().await? else {
            let gone_at = *self.notes.missing_since.get_or_insert(self.now) + TIME_TO_BE_REPLACED;
            if self.now < gone_at {
                return Ok(gone_at);
            }
            self.end_because_gone().await;
            return Ok(later);
        };
        self.notes.missing_since = None;
        let successor = match &review {
            Review::Unchanged if self.turn.halted => return Ok(later),
            Review::Unchanged => return Ok(self.times_out_at()),
            Review::Finished | Review::GivenBack => None,
            Review::Changed(turn) => Some(&**turn),
        };
        if self.replace_turn(successor).await {
            self.report(&review, &parent);
        }
        // The write has asked for another round.
        Ok(later)
    }

    fn times_out_at(&self) -> Time {
        let timeout = self.cluster.config.restart_timeout;
        let earliest = self.notes.known_since + timeout.min(TIME_AFTER_TAKEOVER);
        earliest.max(self.turn.progressed_at + timeout)
    }

    /// `None` if the parent is gone, or if this operator does not handle it any more.
    async fn parent(&self) -> Result<Option<Object>, Failure> {
        let wanted = &self.turn.parent;
        let mut handled = self.cluster.resources.iter().filter(|kind| kind.is_handled());
        let Some(kind) = handled.find(|kind| kind.id.to_string() == wanted.resource) else {
            return Ok(None);
        };
        let namespace = store::namespace_in(&wanted.key);
        let name = store::name_in(&wanted.key);
        // Just after the start, the namespaces that a selector picks may not be known yet.
        if kind.has_synced() && !self.cluster.is_in_scope(namespace) {
            return Ok(None);
        }
        let mut parent = self.in_store(&kind.id, namespace, name);
        if parent.as_ref().is_none_or(|parent| parent.uid() != wanted.uid) {
            parent = self.on_server(&kind.id, namespace, name).await?;
        }
        Ok(parent.filter(|parent| parent.uid() == wanted.uid))
    }

    /// `None` if the workload is missing.
    async fn judge_workload(&self) -> Result<Option<Review>, Failure> {
        let WorkloadRef { namespace, name, .. } = &self.turn.workload;
        let id = self.turn.workload.id();
        if self.cluster.resource(&id).is_none() {
            // This release makes no children of that kind, and may not be allowed to read them.
            return Ok(None);
        }
        if let Some(workload) = self.in_store(&id, Some(namespace), name) {
            let review = self.judge(&workload);
            let goes_on = match &review {
                Review::Unchanged => true,
                Review::Changed(next) => next.halted == self.turn.halted,
                Review::Finished | Review::GivenBack => false,
            };
            if goes_on {
                return Ok(Some(review));
            }
        }
        let workload = self.on_server(&id, Some(namespace), name).await?;
        Ok(workload.map(|workload| self.judge(&workload)))
    }

    fn judge(&self, workload: &Object) -> Review {
        let state = TemplateState::read(workload.meta("annotations"), &self.cluster.name);
        let mut pods = PodCounts::of(workload);
        pods.available = pods.available.saturating_sub(self.terminating_members(workload));
        let seen = Sighting { applied: state.map(|state| state.applied), pods };
        self.turn.review(&seen, self.times_out_at(), self.now)
    }

    /// A StatefulSet's status counts a terminating pod as available for as long as its probe passes.
    /// A set whose member is slow to stop would look healthy, and would give its turn to the next.
    fn terminating_members(&self, workload: &Object) -> u64 {
        let pods = self.cluster.resources.iter().filter(|it| it.id.to_string() == "pods");
        let mut terminating = BTreeSet::new();
        for entry in pods.flat_map(|pods| pods.store.entries(workload.namespace())) {
            let set = entry.name().rsplit_once('-').map(|(set, _ordinal)| set);
            if self.turn.workload.resource == "statefulsets"
                && set == Some(workload.name())
                && let Some(stored) = entry.present()
                && let pod = Object::shared(&stored.json.text())
                && pod.is_deleting()
                && conditions::find(pod.part("status"), "Ready")
                    .is_some_and(|it| it["status"] == "True")
            {
                terminating.insert(entry.key.clone());
            }
        }
        terminating.len() as u64
    }

    fn in_store(&self, id: &ResourceId, namespace: Option<&str>, name: &str) -> Option<Object> {
        let entry = self.cluster.resource(id)?.store.get(&store::key(namespace, name))?;
        Some(Object::shared(&entry.present()?.json.text()))
    }

    async fn on_server(
        &self,
        id: &ResourceId,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<Object>, Failure> {
        Ok(self.cluster.api.get_optional(&id.object_path(namespace, name)).await?.map(Object::from))
    }

    /// Stores `successor` in place of the turn, or with `None` ends the turn. Returns `false` if the
    /// Lease cannot be written, or if the turn has changed meanwhile, as it does for a rollback.
    async fn replace_turn(&self, successor: Option<&Turn>) -> bool {
        let access = self.cluster.access_turns().await;
        let replacing = access.change(|turns| {
            let Some(position) = turns.turns.iter().position(|turn| turn == self.turn) else {
                return false;
            };
            turns.turns.splice(position..=position, successor.cloned());
            true
        });
        replacing.await.unwrap_or(false)
    }

    async fn end_because_gone(&self) {
        if self.replace_turn(None).await {
            tracing::info!("{} or its parent is gone, so its turn is free", self.turn.workload);
        }
    }

    fn report(&self, review: &Review, parent: &Object) {
        let workload = &self.turn.workload;
        let timeout = rounded(self.cluster.config.restart_timeout);
        let is_halted = matches!(review, Review::Changed(turn) if turn.halted);
        let (reason, message) = match review {
            _ if is_halted && !self.turn.halted => (
                "RolloutHalted",
                format!(
                    "the restart of {workload} has made no progress for {timeout}, so no further \
                     restart begins; repair it, or roll the release back"
                ),
            ),
            _ if self.turn.halted && !is_halted => {
                ("RolloutRecovered", format!("{workload} no longer halts the rollout"))
            }
            Review::Finished => ("RestartFinished", format!("{workload} has restarted")),
            Review::GivenBack => (
                "TurnGivenBack",
                format!("{workload} has made no progress for {timeout}, and lets others go first"),
            ),
            Review::Unchanged | Review::Changed(_) => return,
        };
        if is_halted {
            tracing::warn!(reason, "{message}");
        } else {
            tracing::info!(reason, "{message}");
        }
        let subject = Subject::of(parent);
        let note = Note { subject, warning: is_halted, reason: reason.into(), message };
        self.cluster.recorder.post(note);
    }
}
