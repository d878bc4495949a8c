//! The operator's copy of the objects that it watches, and the queue that hands them to workers.
//!
//! Each watched resource has a [`Store`], which has a [`StoreEntry`] for each `namespace/name`.
//! An entry has a [`TrackedObject`] for each UID: the object that has the name now, and the
//! *tombstones* of deleted objects whose handlers have yet to see the deletion. A *state* of an
//! object is its JSON at one `resourceVersion`. States arrive from the watch, from lists and from
//! replies, in any order, and the store never replaces a newer state with an older one.
//!
//! A worker takes an entry from the [`Queue`] and makes a *pass* over its object: the worker runs
//! handlers and writes their results until there is nothing to do but wait.
//!
//! Locks are taken in one order: the store's, then an entry's, then the queue's.
//!
//! [`StoreEntry`] is defined in this file, and not in a submodule, to avoid an import circle: an
//! entry owns its [`Ticket`]s, and a ticket points back at its entry.

mod child;
mod early_wakes;
mod fair;
mod inbox;
mod index;
mod json;
mod limiter;
mod memos;
mod objects;
mod observe;
mod presence;
mod queue;
mod references;
mod removal;
mod state;
mod tracked;

use std::{ops::Index, sync::Arc};

use operator_core::children::Managers;
use operator_core::time::Time;
use parking_lot::{Mutex, MutexGuard};

use crate::ownership::HeldLease;

pub(crate) use self::{
    child::{ChildKindState, ChildMeta, ChildState, ParentState, Writer},
    early_wakes::{EarlyWake, EarlyWakes},
    fair::Priority,
    inbox::{EndedDaemon, INBOX_LIMIT, Inbox},
    index::{AnyIndex, Rows, Table},
    json::{Json, StoredObject},
    limiter::{Limiter, Ticket},
    memos::Memos,
    objects::{Delta, Store, StoreOptions},
    observe::Observation,
    presence::Presence,
    queue::{Queue, QueueState},
    references::{Dependencies, Dependency, Found, Lookup, References, Reply, Seen},
    state::{ChildChange, DaemonCheckpoint, DaemonRequest, OwnWrites, WorkerState},
    tracked::{TrackedObject, Via},
};

/// An object's key in its store: `namespace/name`, or `/name` if it is cluster-scoped.
pub(crate) fn key(namespace: Option<&str>, name: &str) -> String {
    [namespace.unwrap_or(""), "/", name].concat()
}

/// The namespace in a [`key`]; `None` for a cluster-scoped object.
pub(crate) fn namespace_in(key: &str) -> Option<&str> {
    let (namespace, _) = key.split_once('/')?;
    if namespace.is_empty() { None } else { Some(namespace) }
}

/// The name in a [`key`].
pub(crate) fn name_in(key: &str) -> &str {
    key.split_once('/').map_or(key, |(_, name)| name)
}

/// A resource's index in `Cluster::resources`, and in `Registry::by_resource`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ResourceIndex(pub(crate) usize);

impl<T> Index<ResourceIndex> for Vec<T> {
    type Output = T;

    fn index(&self, index: ResourceIndex) -> &T {
        &self[index.0]
    }
}

/// Everything that is known under one `namespace/name`. The queue hands out entries and not
/// objects, so a deleted object and its successor of the same name are never handled at the same
/// time.
pub(crate) struct StoreEntry {
    pub(crate) resource: ResourceIndex,
    /// See [`key`].
    pub(crate) key: Arc<str>,
    state: Mutex<EntryState>,
}

/// The part of a [`StoreEntry`] that changes.
#[derive(Default)]
pub(crate) struct EntryState {
    pub(crate) queue_state: QueueState,
    /// The priority at which a worker last took the entry.
    pub(crate) served_as: Priority,
    /// A `Cache` has already warned that the object does not decode.
    pub(crate) has_decode_warning: bool,
    /// When the entry was queued or, during a pass, when the worker took it.
    pub(crate) since: Time,
    /// When the entry is queued again even if nothing changes, as for a retry or a timer.
    pub(crate) requeue_at: Option<Time>,
    /// Deleted objects, oldest first. They have their last pass before `current` has its first.
    pub(crate) tombstones: Vec<TrackedObject>,
    /// The object that has the name now.
    pub(crate) current: Option<TrackedObject>,
}

impl StoreEntry {
    pub(crate) fn new(resource: ResourceIndex, key: Arc<str>) -> Self {
        Self { resource, key, state: Mutex::default() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, EntryState> {
        self.state.lock()
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        namespace_in(&self.key)
    }

    pub(crate) fn name(&self) -> &str {
        name_in(&self.key)
    }

    /// Calls `change` on the object with this UID, under the entry's lock. Returns `None` if the
    /// entry no longer has that object.
    pub(crate) fn with_tracked<T>(
        &self,
        uid: &str,
        change: impl FnOnce(&mut TrackedObject) -> T,
    ) -> Option<T> {
        let mut state = self.lock();
        let tracked = state.tracked(uid)?;
        Some(change(tracked))
    }

    /// The newest state of the object that has the name now, if handlers may read that object.
    pub(crate) fn present(&self) -> Option<StoredObject> {
        let state = self.lock();
        let tracked = state.current.as_ref()?;
        match tracked.presence {
            Presence::Present | Presence::Suspended => Some(tracked.newest.clone()),
            Presence::FilteredOut | Presence::NotFound | Presence::OutOfScope | Presence::Gone => {
                None
            }
        }
    }

    /// Like [`present`](Self::present), for a child that the operator has not deleted. Also returns
    /// the child's field managers, which are read under the same lock and so are of the same state.
    pub(crate) fn undeleted_child(&self) -> Option<(StoredObject, Managers)> {
        let state = self.lock();
        let tracked = state.current.as_ref()?;
        let child = tracked.child.as_ref()?;
        if child.deleted || !matches!(tracked.presence, Presence::Present | Presence::Suspended) {
            return None;
        }
        Some((tracked.newest.clone(), child.meta.managers.clone()))
    }
}

impl EntryState {
    /// Whether a worker is making a pass.
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.queue_state, QueueState::Running(_))
    }

    /// Whether any of the entry's objects is handled under `lease`.
    pub(crate) fn is_in(&self, lease: &Arc<HeldLease>) -> bool {
        self.current.iter().chain(&self.tombstones).any(|tracked| tracked.is_in(lease))
    }

    /// Whether the entry has work left, and gets a pass no later than `limit`. That work is a
    /// handler's outcome that is still to be written, or a deletion that is still to be handled. A
    /// replica that is giving up its Lease waits for such entries.
    pub(crate) fn has_work_due_by(&self, limit: Time) -> bool {
        let gets_pass =
            self.queue_state != QueueState::Idle || self.requeue_at.is_some_and(|at| at <= limit);
        gets_pass && (self.has_unwritten_outcome() || !self.tombstones.is_empty())
    }

    fn has_unwritten_outcome(&self) -> bool {
        let Some(tracked) = &self.current else { return false };
        // A daemon that ends leaves its outcome in the inbox, and queues the entry as `Live`. So
        // any `Live` entry with an inbox is assumed to have such an outcome.
        let may_be_in_inbox = self.queue_state == QueueState::Queued(Priority::Live)
            && tracked.visited
            && tracked.inbox.is_some();
        !tracked.is_settled() || may_be_in_inbox
    }

    /// The current object or the tombstone with this UID.
    pub(crate) fn tracked(&mut self, uid: &str) -> Option<&mut TrackedObject> {
        self.current.iter_mut().chain(&mut self.tombstones).find(|tracked| *tracked.uid == *uid)
    }

    /// The object that gets the next pass: the oldest tombstone, or else the current object.
    pub(crate) fn oldest(&mut self) -> Option<&mut TrackedObject> {
        self.tombstones.first_mut().or(self.current.as_mut())
    }

    fn is_empty(&self) -> bool {
        self.current.is_none() && self.tombstones.is_empty()
    }
}

#[cfg(test)]
mod tests;
