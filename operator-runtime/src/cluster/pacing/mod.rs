//! What a replica knows about paced restarts: the turns in the Lease, and which of its own workloads
//! wait for one. `operator_core::workloads::pacing` explains the words.
//!
//! Two parts of the runtime share this state. A handler's `apply` asks for a turn, in
//! `workloads/pacing/`. The task in `pacer/` ends turns, and wakes the handlers that are next.

mod lease;
mod line;

use std::sync::atomic::{AtomicBool, Ordering};

use operator_core::{
    object::Object,
    status::{Condition, Patch, StatusPatch, conditions},
    workloads::pacing::{CONDITION, Turns, Wait},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::line::Line;
pub(crate) use self::line::Waiter;
use super::{Cluster, Resource};
use crate::{
    config::Config,
    store::{self, ResourceIndex, StoreEntry},
};

pub(crate) struct Pacing {
    /// The Lease, as it was last read or written.
    known: Mutex<KnownLease>,
    /// Whoever talks to the server about the Lease holds this. See [`lease::TurnsAccess`].
    access: tokio::sync::Mutex<()>,
    /// Whether `known` has any turn. Each change of any object reads this, so it takes no lock.
    has_turns: AtomicBool,
    pub(crate) line: Mutex<Line>,
    /// A handler has applied a paced workload. Until then the Lease is of no interest.
    pub(crate) is_in_use: watch::Sender<bool>,
    /// Raised whenever the pacer has something new to look at.
    pub(crate) requested_round: watch::Sender<u64>,
    /// The value that `requested_round` had when the pacer's last finished round began.
    pub(crate) finished_round: watch::Sender<u64>,
    /// The resources whose objects get the condition `RestartPending`.
    parents_with_conditions: Vec<ResourceIndex>,
}

/// The Lease of the turns, as far as this replica knows it.
#[derive(Clone, Default)]
pub(crate) struct KnownLease {
    /// Whether anybody has tried to read the Lease yet.
    pub(crate) was_read: bool,
    /// Its `resourceVersion`; `None` if there is no Lease.
    pub(crate) version: Option<String>,
    pub(crate) turns: Turns,
    /// Counts the changes of the pause and the halt. A handler may have seen a pause that has ended
    /// again before the pacer looks.
    pub(crate) obstacle_changes: u64,
    /// Why the last request for the Lease has failed. `turns` may then be out of date, and no
    /// workload counts as holding a turn.
    pub(crate) failure: Option<String>,
}

impl Pacing {
    pub(super) fn new(config: &Config, resources: &[Resource]) -> Self {
        let mut parents_with_conditions = Vec::new();
        for parent in resources {
            if parent.rules.is_custom
                && parent.child_kinds.iter().any(|kind| resources[kind.0].id.is_workload())
                && config.may_have_conditions(&parent.id)
            {
                parents_with_conditions.push(parent.index);
            }
        }
        Self {
            known: Mutex::default(),
            access: tokio::sync::Mutex::default(),
            has_turns: AtomicBool::new(false),
            line: Mutex::default(),
            is_in_use: watch::Sender::new(false),
            requested_round: watch::Sender::new(0),
            finished_round: watch::Sender::new(0),
            parents_with_conditions,
        }
    }

    /// Lets `read` look at the Lease as it is known.
    pub(crate) fn known<T>(&self, read: impl FnOnce(&KnownLease) -> T) -> T {
        read(&self.known.lock())
    }

    /// Has the pacer make a round. Returns the round's number.
    pub(crate) fn request_round(&self) -> u64 {
        let mut round = 0;
        self.requested_round.send_modify(|requested| {
            *requested += 1;
            round = *requested;
        });
        round
    }

    /// Tells the pacer of a changed object, if that has the name of a workload that holds a turn, or
    /// of its parent.
    pub(crate) fn note_change(&self, entry: &StoreEntry) {
        if !self.has_turns.load(Ordering::Relaxed) {
            return;
        }
        let is_concerned = self.known.lock().turns.turns.iter().any(|turn| {
            turn.workload.name == entry.name() || store::name_in(&turn.parent.key) == entry.name()
        });
        if is_concerned {
            self.request_round();
        }
    }
}

impl Cluster {
    /// The change that makes a parent's condition `RestartPending` show its waiting workloads. `None`
    /// if the parent's kind has no conditions.
    pub(crate) fn restart_condition(&self, parents: &Resource, parent: &Object) -> Option<Patch> {
        if !self.pacing.parents_with_conditions.contains(&parents.index) {
            return None;
        }
        let waiters = self.pacing.line.lock().of_parent(parent.uid());
        let mut waiters: Vec<_> = waiters.iter().filter(|it| it.is_wanted(self)).collect();
        waiters.sort_by_key(|waiter| !waiter.is_pending);
        let Some(first) = waiters.first() else {
            return Some(Patch::Status(StatusPatch::RemoveCondition(CONDITION.into())));
        };
        let messages: Vec<_> = waiters.iter().map(|waiter| waiter.describe()).collect();
        Some(Patch::Status(StatusPatch::SetCondition(Condition {
            kind: CONDITION.into(),
            status: Some(first.is_pending),
            reason: first.wait.reason().into(),
            message: messages.join("; "),
            generation: None,
        })))
    }

    /// Each `apply` of a paced workload updates the parent's condition. This removes the condition
    /// from a parent that has no such workload any more, as when its handler has pruned it.
    pub(crate) fn remove_leftover_restart_condition(
        &self,
        parents: &Resource,
        parent: &Object,
    ) -> Option<Patch> {
        if !self.pacing.parents_with_conditions.contains(&parents.index) {
            return None;
        }
        let condition = conditions::find(parent.part("status"), CONDITION)?;
        let is_ours = Wait::REASONS.iter().any(|reason| condition["reason"] == *reason);
        if !is_ours || self.has_paced_workload(parent) {
            return None;
        }
        Some(Patch::Status(StatusPatch::RemoveCondition(CONDITION.into())))
    }

    fn has_paced_workload(&self, parent: &Object) -> bool {
        let key = self.name.pod_template();
        let kinds = self.resources.iter().filter(|kind| kind.has_paceable_children());
        kinds.flat_map(|kind| kind.store.children_of(parent.uid())).any(|entry| {
            let child = entry.undeleted_child().map(|(it, _)| Object::shared(&it.json.text()));
            child.is_some_and(|child| child.annotation(&key).is_some())
        })
    }
}
