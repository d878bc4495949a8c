//! What is kept for one name: the object that has it now, and those that had it and still need a turn.

use std::{collections::VecDeque, ops::Index, sync::Arc};

use operator_core::{
    digest::Digest,
    object::Object,
    plan::{EventKind, HandlerIndex, Outcome, Run, Trouble},
    resource::Version,
    time::Time,
};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Mind;
use crate::{clock::Stamp, ownership::Term};

/// Bounds each list in an [`Inbox`].
pub(crate) const INBOX_LIMIT: usize = 1024;

/// One state of an object: compact JSON, decoded only when it is needed.
#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) json: Arc<[u8]>,
    pub(crate) version: Version,
}

/// A resource's place in `Cluster::resources`, and in `Registry::by_resource`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ResourceIndex(pub(crate) usize);

impl<T> Index<ResourceIndex> for Vec<T> {
    type Output = T;

    fn index(&self, index: ResourceIndex) -> &T {
        &self[index.0]
    }
}

pub(crate) struct Slot {
    pub(crate) resource: ResourceIndex,
    /// `namespace/name`; the namespace may be empty.
    pub(crate) key: Arc<str>,
    state: Mutex<SlotState>,
}

#[derive(Default)]
pub(crate) struct SlotState {
    pub(crate) standing: Standing,
    /// A cache has warned that the object does not decode.
    pub(crate) reported: bool,
    pub(crate) queued_at: Time,
    pub(crate) alarm: Option<Time>,
    /// Oldest first. They have their last turn before `current` has its first.
    pub(crate) departed: Vec<Life>,
    pub(crate) current: Option<Life>,
}

/// Whether an object is known to exist.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Presence {
    Present,
    /// A filtered watch has dropped it: it was deleted, or it stopped matching.
    OutOfSight,
    /// A request found it gone, and the watch has yet to say so. Until then it absorbs stale events.
    Vanished,
    Gone,
}

/// One object, by UID.
pub(crate) struct Life {
    pub(crate) uid: Arc<str>,
    /// The newest state known, from the watch or from a reply.
    pub(crate) newest: Stored,
    /// When that became known.
    pub(crate) stamp: Stamp,
    /// The last state that the watch delivered. Mostly it shares `newest`'s bytes.
    pub(crate) heard: Option<Stored>,
    pub(crate) presence: Presence,
    /// The term in which it is ours to handle. Without one it gets no turn.
    pub(crate) term: Option<Arc<Term>>,
    /// It was in the first list of that term.
    pub(crate) existed_at_start: bool,
    /// As its last turn left it.
    pub(crate) trouble: Trouble,
    /// A worker has had it.
    pub(crate) visited: bool,
    /// Some state had the `orphan` finalizer, which may be gone again before a worker is free.
    pub(crate) orphaning: bool,

    /// `None` before the first turn and during each.
    pub(crate) mind: Option<Box<Mind>>,
    pub(crate) inbox: Option<Box<Inbox>>,
    pub(crate) signals: Option<Box<Signals>>,
    pub(crate) child: Option<Box<ChildState>>,
}

/// What has come for an object since a worker last looked.
#[derive(Default)]
pub(crate) struct Inbox {
    /// Its first state, if that was replaced before any turn.
    pub(crate) first: Option<Stored>,
    pub(crate) events: VecDeque<(EventKind, Stored)>,
    pub(crate) events_dropped: usize,
    /// Reconcilers that a related object has woken.
    pub(crate) pokes: Vec<HandlerIndex>,
    /// Versions of children that changed; `None` stands for too many to list.
    pub(crate) children: Vec<Option<Version>>,
    pub(crate) daemon_edits: VecDeque<(HandlerIndex, Value)>,
    pub(crate) daemons_ended: Vec<(Run, Arc<Object>, Outcome)>,
}

/// Ways to reach code that is running for the object.
#[derive(Default)]
pub(crate) struct Signals {
    /// The running handler's `Stop`, which a deletion triggers.
    pub(crate) interrupt: Option<CancellationToken>,
    pub(crate) changed: watch::Sender<()>,
}

/// What is kept about an object that is some parent's child.
pub(crate) struct ChildState {
    pub(crate) parent_uid: Arc<str>,
    /// The digest of what was last applied, and the fingerprint of the body that it led to.
    pub(crate) applied: Option<(Digest, u64)>,
    /// We have deleted it, and the watch may not have said so yet.
    pub(crate) deleted: bool,
}

impl Slot {
    pub(super) fn new(resource: ResourceIndex, key: Arc<str>) -> Self {
        Self { resource, key, state: Mutex::default() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, SlotState> {
        self.state.lock()
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        self.key.split_once('/').map(|(namespace, _)| namespace).filter(|namespace| !namespace.is_empty())
    }

    pub(crate) fn name(&self) -> &str {
        self.key.split_once('/').map_or(&self.key, |(_, name)| name)
    }

    /// Calls `change` on the object with this UID, if it is still here.
    pub(crate) fn with_life<T>(&self, uid: &str, change: impl FnOnce(&mut Life) -> T) -> Option<T> {
        self.lock().life(uid).map(change)
    }

    /// The object that has the name now.
    pub(crate) fn present(&self) -> Option<Stored> {
        self.lock()
            .current
            .as_ref()
            .filter(|life| life.presence == Presence::Present)
            .map(|life| life.newest.clone())
    }
}

impl SlotState {
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.standing, Standing::Running(_))
    }

    pub(crate) fn is_in(&self, term: &Arc<Term>) -> bool {
        self.current.iter().chain(&self.departed).any(|life| life.is_in(term))
    }

    /// Whether an outcome has yet to land or a deletion to be handled, and will be tried by `limit`.
    pub(crate) fn writes_before(&self, limit: Time) -> bool {
        let due = self.standing != Standing::Idle || self.alarm.is_some_and(|alarm| alarm <= limit);
        // What a daemon left when it ended is in the inbox.
        let has_mail = |life: &Life| {
            life.visited && life.inbox.is_some() && self.standing == Standing::Queued(Lane::Live)
        };
        due && (!self.departed.is_empty()
            || self.current.as_ref().is_some_and(|life| !life.is_settled() || has_mail(life)))
    }

    pub(crate) fn life(&mut self, uid: &str) -> Option<&mut Life> {
        self.current.iter_mut().chain(&mut self.departed).find(|life| *life.uid == *uid)
    }

    /// The object whose turn it is.
    pub(crate) fn oldest(&mut self) -> Option<&mut Life> {
        self.departed.first_mut().or(self.current.as_mut())
    }
}

impl Life {
    pub(super) fn new(uid: &str, newest: Stored) -> Self {
        Self {
            uid: uid.into(),
            newest,
            stamp: Stamp::now(),
            heard: None,
            presence: Presence::Present,
            term: None,
            existed_at_start: false,
            trouble: Trouble::default(),
            visited: false,
            orphaning: false,

            mind: None,
            inbox: None,
            signals: None,
            child: None,
        }
    }

    pub(crate) fn is_in(&self, term: &Arc<Term>) -> bool {
        self.term.as_ref().is_some_and(|own| Arc::ptr_eq(own, term))
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.term.as_ref().is_some_and(|term| term.is_held())
    }

    /// Forgets all that was known from handling it: another replica may have handled it since.
    pub(super) fn enter(&mut self, term: Option<Arc<Term>>) {
        (self.term, self.visited, self.trouble) = (term, false, Trouble::default());
        (self.mind, self.inbox, self.signals) = Default::default();
    }

    pub(crate) fn inbox(&mut self) -> &mut Inbox {
        self.inbox.get_or_insert_default()
    }

    /// Whether a state with this version may replace ours. An answer to a question that was `asked`
    /// after ours became known always may: after an etcd restore, versions go backwards.
    pub(super) fn yields_to(&self, version: Version, asked: Option<Stamp>) -> bool {
        version.supersedes(self.newest.version)
            || (version != self.newest.version && asked > Some(self.stamp))
    }

    /// Takes a state, unless ours is newer. Returns whether it did.
    pub(crate) fn offer(&mut self, state: &Stored, asked: Option<Stamp>) -> bool {
        let newer = self.yields_to(state.version, asked);
        if newer {
            (self.newest, self.stamp) = (state.clone(), Stamp::now());
            self.signals.iter().for_each(|signals| signals.changed.send_replace(()));
        }
        newer
    }

    pub(super) fn interrupt(&self) {
        self.signals
            .iter()
            .filter_map(|signals| signals.interrupt.as_ref())
            .for_each(CancellationToken::cancel);
    }

    /// Whether forgetting it would lose nothing.
    pub(super) fn is_settled(&self) -> bool {
        !self.visited || self.mind.as_ref().is_some_and(|mind| mind.memory.is_saved())
    }
}

/// Why an object is queued; the earlier variants are served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// It has just changed.
    Live,
    /// A retry or a tick is due.
    Timed,
    /// It was there at the start.
    Backlog,
}

/// Where an object stands with the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Standing {
    #[default]
    Idle,
    Queued(Lane),
    /// With the lane of a wake-up that came meanwhile.
    Running(Option<Lane>),
}
