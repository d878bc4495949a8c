//! The store entry for one name: the current object, and tombstones of deleted ones that still need
//! a pass.

use std::{collections::VecDeque, ops::Index, sync::Arc};

use operator_core::{
    children::Cascade,
    object::Object,
    planner::{EventKind, HandlerIndex, Outcome, Run, Trigger, Trouble},
    resource::Version,
    status::Patch,
    time::Time,
};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    Json, WorkerState,
    child::ChildState,
    state::{ChildChange, ChildrenRequest},
};
use crate::{clock::LocalSeq, ownership::HeldLease};

/// Bounds each list in an [`Inbox`].
pub(crate) const INBOX_LIMIT: usize = 1024;
/// Bounds the events in it, beside the newest.
pub(super) const EVENT_BYTES: usize = 4 << 20;

/// One state of an object: compact JSON, decoded only when it is needed.
#[derive(Clone)]
pub(crate) struct StoredObject {
    pub(crate) json: Json,
    pub(crate) version: Version,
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

pub(crate) struct StoreEntry {
    pub(crate) resource: ResourceIndex,
    /// `namespace/name`; the namespace may be empty.
    pub(crate) key: Arc<str>,
    state: Mutex<EntryState>,
}

#[derive(Default)]
pub(crate) struct EntryState {
    pub(crate) queue_state: QueueState,
    /// The priority at which a worker last took it.
    pub(crate) served_as: Priority,
    /// A cache has warned that the object does not decode.
    pub(crate) reported: bool,
    /// When it was queued, or when its worker took it.
    pub(crate) since: Time,
    pub(crate) requeue_at: Option<Time>,
    /// Deleted objects, oldest first. They have their last pass before `current` has its first.
    pub(crate) tombstones: Vec<TrackedObject>,
    pub(crate) current: Option<TrackedObject>,
}

/// How a state reached us.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Via {
    Watch,
    List {
        asked: LocalSeq,
        /// This is the first list since the object's Lease was acquired.
        first: bool,
    },
    /// The reply to a write of a child.
    Reply {
        asked: LocalSeq,
    },
}

impl Via {
    /// When the request was sent that this state answers; `None` for a watch event.
    pub(super) fn asked(self) -> Option<LocalSeq> {
        match self {
            Self::Watch => None,
            Self::List { asked, .. } | Self::Reply { asked } => Some(asked),
        }
    }
}

/// Whether an object is known to exist.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Presence {
    Present,
    /// A filtered watch has dropped it: it was deleted, or it stopped matching.
    FilteredOut,
    /// A request found it gone, and the watch has not said so yet. Until then, stale events are
    /// ignored.
    NotFound,
    /// Its resource is served only in other versions. It gets no pass, and running handlers can
    /// still read it.
    Suspended,
    /// Its namespace has left the scope. It is kept until a pass has let go of it.
    OutOfScope,
    Gone,
}

/// One object, by UID.
pub(crate) struct TrackedObject {
    pub(crate) uid: Arc<str>,
    /// The newest state known, from the watch or from a reply.
    pub(crate) newest: StoredObject,
    /// When `newest` became known.
    pub(crate) seq: LocalSeq,
    /// The last state that the watch delivered. Its JSON is kept only if the store
    /// `keeps_previous`.
    pub(crate) last_watched: Option<StoredObject>,
    pub(crate) presence: Presence,
    /// The Lease under which this replica handles it. Without one it gets no pass.
    pub(crate) lease: Option<Arc<HeldLease>>,
    /// It was in the first list after that Lease was acquired.
    pub(crate) existed_at_start: bool,
    /// As of the end of its last pass.
    pub(crate) trouble: Trouble,
    /// A worker has begun a pass on it.
    pub(crate) visited: bool,
    /// The watch has shown it as being deleted, or as gone.
    pub(crate) is_deleted: bool,
    /// How it is being deleted. The finalizer that says so may be gone again before a worker is
    /// free.
    pub(crate) cascade: Option<Cascade>,

    /// `None` before the first pass, and while a worker has taken it for a pass.
    pub(crate) worker_state: Option<Box<WorkerState>>,
    pub(crate) inbox: Option<Box<Inbox>>,
    pub(crate) signals: Option<Box<Signals>>,
    pub(crate) child: Option<Box<ChildState>>,
}

/// What has arrived for an object since a worker last read its inbox.
#[derive(Default)]
pub(crate) struct Inbox {
    /// Its first state, if that was replaced before any pass.
    pub(crate) first: Option<StoredObject>,
    pub(crate) events: VecDeque<(EventKind, StoredObject)>,
    pub(crate) events_dropped: usize,
    /// Handlers that a related object or a source has triggered.
    pub(crate) triggers: Vec<(HandlerIndex, Arc<Trigger>)>,
    pub(crate) children: Vec<(ChildChange, Arc<Trigger>)>,
    /// A child has lost its label, or has come from a backup.
    pub(crate) must_claim_children: bool,
    pub(crate) checkpoints: Vec<ChildrenRequest>,
    pub(crate) daemon_edits: VecDeque<(HandlerIndex, Patch)>,
    pub(crate) daemons_ended: Vec<(Run, Arc<Object>, Outcome)>,
}

/// Ways to reach code that is running for the object.
#[derive(Default)]
pub(crate) struct Signals {
    /// The running handler's `Stop`, which a deletion triggers.
    pub(crate) interrupt: Option<CancellationToken>,
    /// There is a newer state, or a daemon has left something in the inbox.
    pub(crate) changed: watch::Sender<()>,
}

impl StoreEntry {
    pub(crate) fn new(resource: ResourceIndex, key: Arc<str>) -> Self {
        Self { resource, key, state: Mutex::default() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, EntryState> {
        self.state.lock()
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        super::namespace_in(&self.key)
    }

    pub(crate) fn name(&self) -> &str {
        self.key.split_once('/').map_or(&self.key, |(_, name)| name)
    }

    /// Calls `change` on the object with this UID, if it is still here.
    pub(crate) fn with_tracked<T>(
        &self,
        uid: &str,
        change: impl FnOnce(&mut TrackedObject) -> T,
    ) -> Option<T> {
        self.lock().tracked(uid).map(change)
    }

    /// The object that has the name now.
    pub(crate) fn present(&self) -> Option<StoredObject> {
        let state = self.lock();
        let tracked = state.current.as_ref()?;
        matches!(tracked.presence, Presence::Present | Presence::Suspended)
            .then(|| tracked.newest.clone())
    }
}

impl EntryState {
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.queue_state, QueueState::Running(_))
    }

    pub(crate) fn is_in(&self, lease: &Arc<HeldLease>) -> bool {
        self.current.iter().chain(&self.tombstones).any(|tracked| tracked.is_in(lease))
    }

    /// Whether an unwritten outcome or an unhandled deletion remains, and will be tried by `limit`.
    pub(crate) fn writes_before(&self, limit: Time) -> bool {
        let due =
            self.queue_state != QueueState::Idle || self.requeue_at.is_some_and(|at| at <= limit);
        let is_live = self.queue_state == QueueState::Queued(Priority::Live);
        // The outcome of a daemon that has ended waits in the inbox.
        let has_inbox =
            |tracked: &TrackedObject| is_live && tracked.visited && tracked.inbox.is_some();
        let unwritten = self
            .current
            .as_ref()
            .is_some_and(|tracked| !tracked.is_settled() || has_inbox(tracked));
        due && (unwritten || !self.tombstones.is_empty())
    }

    pub(crate) fn tracked(&mut self, uid: &str) -> Option<&mut TrackedObject> {
        self.current.iter_mut().chain(&mut self.tombstones).find(|tracked| *tracked.uid == *uid)
    }

    /// The object that gets the next pass.
    pub(crate) fn oldest(&mut self) -> Option<&mut TrackedObject> {
        self.tombstones.first_mut().or(self.current.as_mut())
    }
}

impl TrackedObject {
    pub(super) fn new(uid: &str, newest: StoredObject) -> Self {
        Self {
            uid: uid.into(),
            newest,
            seq: LocalSeq::now(),
            last_watched: None,
            presence: Presence::Present,
            lease: None,
            existed_at_start: false,
            trouble: Trouble::default(),
            visited: false,
            is_deleted: false,
            cascade: None,

            worker_state: None,
            inbox: None,
            signals: None,
            child: None,
        }
    }

    pub(crate) fn is_in(&self, lease: &Arc<HeldLease>) -> bool {
        self.lease.as_ref().is_some_and(|own| Arc::ptr_eq(own, lease))
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.is_held())
    }

    /// Sets the Lease and drops all worker state, since another replica may have handled the
    /// object.
    pub(super) fn enter(&mut self, lease: Option<Arc<HeldLease>>) {
        self.lease = lease;
        self.visited = false;
        self.trouble = Trouble::default();
        self.worker_state = None;
        self.inbox = None;
        self.signals = None;
    }

    pub(super) fn set_presence(&mut self, presence: Presence) {
        self.presence = presence;
        self.seq = LocalSeq::now();
    }

    /// Puts the object under `lease`, unless it is already. Returns whether it did.
    pub(super) fn join(&mut self, lease: Option<&Arc<HeldLease>>, via: Via) -> bool {
        let Some(lease) = lease.filter(|lease| !self.is_in(lease) && lease.is_held()) else {
            return false;
        };
        self.enter(Some(lease.clone()));
        self.existed_at_start = matches!(via, Via::List { first: true, .. });
        true
    }

    /// Keeps a state that is about to be replaced before any worker saw it, since the next may lack
    /// the record.
    pub(super) fn keep_first_state(&mut self, next: Version, asked: Option<LocalSeq>) {
        if self.lease.is_some() && !self.visited && self.yields_to(next, asked) {
            let first = self.newest.clone();
            self.inbox().first.get_or_insert(first);
        }
    }

    /// Marks a missing object as present again, unless the evidence is stale. Returns whether it
    /// did.
    pub(super) fn reappear(&mut self, via: Via) -> bool {
        let is_back = match self.presence {
            Presence::FilteredOut => true,
            Presence::NotFound | Presence::Suspended => via.asked() > Some(self.seq),
            // Its namespace's earlier watch was ended before it was evicted.
            Presence::OutOfScope => !matches!(via, Via::Reply { .. }),
            Presence::Present | Presence::Gone => false,
        };
        if is_back {
            self.presence = Presence::Present;
        }
        is_back
    }

    /// Whether a list or the watch is reporting this version for the first time.
    pub(super) fn is_unwatched(&self, version: Version, via: Via) -> bool {
        let last_watched = self.last_watched.as_ref().map(|last_watched| last_watched.version);
        match via {
            Via::Watch => last_watched.is_none_or(|last_watched| version.supersedes(last_watched)),
            Via::List { .. } => last_watched != Some(version),
            Via::Reply { .. } => false,
        }
    }

    pub(crate) fn inbox(&mut self) -> &mut Inbox {
        self.inbox.get_or_insert_default()
    }

    /// Whether a state with this version may replace ours. The reply to a request that was sent
    /// (`asked`) after ours became known always may, since versions go backwards after an etcd
    /// restore.
    pub(super) fn yields_to(&self, version: Version, asked: Option<LocalSeq>) -> bool {
        version.supersedes(self.newest.version)
            || (version != self.newest.version && asked > Some(self.seq))
    }

    /// Takes a state, unless ours is newer. Returns whether it did.
    pub(crate) fn offer(&mut self, state: &StoredObject, asked: Option<LocalSeq>) -> bool {
        let newer = self.yields_to(state.version, asked);
        if newer {
            self.newest = state.clone();
            self.seq = LocalSeq::now();
            self.signal();
        }
        newer
    }

    pub(crate) fn signal(&self) {
        if let Some(signals) = &self.signals {
            signals.changed.send_replace(());
        }
    }

    pub(super) fn note_deletion(&mut self) {
        self.is_deleted = true;
        self.interrupt();
    }

    /// Sets the running handler's `Stop`.
    pub(super) fn interrupt(&self) {
        self.signal();
        if let Some(stop) = self.signals.as_ref().and_then(|signals| signals.interrupt.as_ref()) {
            stop.cancel();
        }
    }

    /// Whether forgetting it would lose nothing.
    pub(super) fn is_settled(&self) -> bool {
        !self.visited
            || self.worker_state.as_ref().is_some_and(|worker_state| worker_state.memory.is_saved())
    }
}

/// Why an object is queued; the earlier variants are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// It has just changed.
    #[default]
    Live,
    /// A retry or a tick is due.
    Timed,
    /// It was there at the start.
    Backlog,
}

/// An entry's state in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum QueueState {
    #[default]
    Idle,
    Queued(Priority),
    /// With the priority of a wake-up that came during the pass.
    Running(Option<Priority>),
}
