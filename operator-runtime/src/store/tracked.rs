//! One object in the store, and the rule for which of two *states* is the newer. A state is the
//! object's JSON at one `resourceVersion`, and a *pass* is one worker's turn with the object.
//!
//! Usually the higher `resourceVersion` wins. But versions go backwards after an etcd restore. So
//! the store also notes two moments on this process's own counter, [`LocalSeq`]: when it learned
//! its state (`learned_at`), and when each request was sent (`asked`). If the request was sent
//! after the stored state was learned, the answer wins whatever its version.

use std::sync::Arc;

use operator_core::{children::Cascade, planner::Trouble, resource::Version};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{ChildState, Inbox, Presence, StoredObject, WorkerState};
use crate::{clock::LocalSeq, ownership::HeldLease};

/// How a state reached us.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Via {
    /// In a watch event.
    Watch,
    /// In a list that was requested at `asked`.
    List {
        asked: LocalSeq,
        /// This is the first list since the object's Lease was acquired.
        first: bool,
    },
    /// In the reply to a write of a child, which was sent at `asked`.
    Reply { asked: LocalSeq },
}

impl Via {
    /// When the list or the write was sent; `None` for a watch event.
    pub(super) fn asked(self) -> Option<LocalSeq> {
        match self {
            Self::Watch => None,
            Self::List { asked, .. } | Self::Reply { asked } => Some(asked),
        }
    }
}

/// One object, by UID. An object that is deleted and created again is a new `TrackedObject`.
pub(crate) struct TrackedObject {
    pub(crate) uid: Arc<str>,
    /// The newest state known, from the watch, a list or a reply.
    pub(crate) newest: StoredObject,
    /// When we learned `newest`, or that the object is missing, whichever came later.
    pub(crate) learned_at: LocalSeq,
    /// The last state that the watch or a list delivered. It lags behind `newest` after our own
    /// write. Its JSON is empty unless the store has the option `keeps_previous`.
    pub(crate) last_watched: Option<StoredObject>,
    pub(crate) presence: Presence,
    /// The Lease under which this replica handles the object. Without a Lease it gets no pass.
    pub(crate) lease: Option<Arc<HeldLease>>,
    /// The object was in the first list after that Lease was acquired.
    pub(crate) existed_at_start: bool,
    /// What was wrong with the object at the end of its last pass, for the metrics.
    pub(crate) trouble: Trouble,
    /// A worker has begun at least one pass on the object under the present Lease.
    pub(crate) visited: bool,
    /// The watch has shown the object as being deleted, or as gone.
    pub(crate) is_deleted: bool,
    /// Whether the deletion is in the foreground or orphans the children. It is noted here because
    /// the finalizer that says so may be gone again before a worker is free.
    pub(crate) cascade: Option<Cascade>,

    // The rest is boxed and made on first use, since most objects need only some of it.
    /// `None` before the first pass, and while a worker has taken it for a pass.
    pub(crate) worker_state: Option<Box<WorkerState>>,
    pub(crate) inbox: Option<Box<Inbox>>,
    pub(crate) signals: Option<Box<Signals>>,
    /// `Some` if the object is the child of an object that this operator handles.
    pub(crate) child: Option<Box<ChildState>>,
}

/// Ways to reach code that is running for the object.
#[derive(Default)]
pub(crate) struct Signals {
    /// The running handler's `Stop`. It is set when the object is deleted or leaves the scope.
    pub(crate) interrupt: Option<CancellationToken>,
    /// Fires when there is a newer state, or a daemon has left something in the inbox.
    pub(crate) changed: watch::Sender<()>,
}

impl TrackedObject {
    pub(super) fn new(uid: &str, newest: StoredObject) -> Self {
        Self {
            uid: uid.into(),
            newest,
            learned_at: LocalSeq::now(),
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

    /// Whether the object is handled under `lease`. A Lease that was lost and acquired again is
    /// another `HeldLease`, and does not count.
    pub(crate) fn is_in(&self, lease: &Arc<HeldLease>) -> bool {
        self.lease.as_ref().is_some_and(|own| Arc::ptr_eq(own, lease))
    }

    /// Whether this replica still holds the Lease under which it handles the object.
    pub(crate) fn is_ours(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.is_held())
    }

    /// Sets the Lease, and drops all that workers remember about the object. That memory could be
    /// out of date, since another replica may handle the object while this replica lacks the Lease.
    pub(super) fn reset(&mut self, lease: Option<Arc<HeldLease>>) {
        self.lease = lease;
        self.visited = false;
        self.trouble = Trouble::default();
        self.worker_state = None;
        self.inbox = None;
        self.signals = None;
    }

    /// Starts to handle the object under `lease`. Returns `false`, and does nothing, if `lease` is
    /// `None`, has been lost, or is the object's Lease already.
    pub(super) fn join(&mut self, lease: Option<&Arc<HeldLease>>, via: Via) -> bool {
        let Some(lease) = lease else { return false };
        if self.is_in(lease) || !lease.is_held() {
            return false;
        }
        self.reset(Some(lease.clone()));
        self.existed_at_start = matches!(via, Via::List { first: true, .. });
        true
    }

    /// Sets the presence, and notes the moment. The answer to a request that was sent earlier
    /// cannot make the object present again.
    pub(super) fn set_presence(&mut self, presence: Presence) {
        self.presence = presence;
        self.learned_at = LocalSeq::now();
    }

    /// Makes a missing object present again because a state of it has arrived, unless that state
    /// may date from before the object went missing. Returns whether the object is back.
    pub(super) fn reappear(&mut self, via: Via) -> bool {
        let is_back = match self.presence {
            Presence::FilteredOut => true,
            Presence::NotFound | Presence::Suspended => self.is_older_than_request(via.asked()),
            // The namespace's old watch ended before the object left the scope, so an event or a
            // list comes from a new watch. A reply may still answer a write from before.
            Presence::OutOfScope => !matches!(via, Via::Reply { .. }),
            Presence::Present | Presence::Gone => false,
        };
        if is_back {
            self.presence = Presence::Present;
        }
        is_back
    }

    /// Whether all that we know of the object dates from before a request that was sent at `asked`.
    /// A watch event (`None`) answers no request, and may be of any age.
    fn is_older_than_request(&self, asked: Option<LocalSeq>) -> bool {
        asked.is_some_and(|asked| self.learned_at < asked)
    }

    /// Whether a state with this version may replace `newest`, by the rule at the top of this file.
    pub(super) fn yields_to(&self, version: Version, asked: Option<LocalSeq>) -> bool {
        version.supersedes(self.newest.version)
            || (version != self.newest.version && self.is_older_than_request(asked))
    }

    /// Stores `state` as `newest`, if it is newer than the stored state. Returns whether it was
    /// newer.
    pub(crate) fn offer(&mut self, state: &StoredObject, asked: Option<LocalSeq>) -> bool {
        if !self.yields_to(state.version, asked) {
            return false;
        }
        self.newest = state.clone();
        self.learned_at = LocalSeq::now();
        self.signal();
        true
    }

    /// Saves `newest` in the inbox if the version `next` is about to replace it before the first
    /// pass. A `kubectl replace` can remove the record (the annotation with the handlers'
    /// progress), and the worker then still finds the record in the saved state.
    pub(super) fn save_first_state(&mut self, next: Version, asked: Option<LocalSeq>) {
        if self.lease.is_some() && !self.visited && self.yields_to(next, asked) {
            let first = self.newest.clone();
            self.inbox().first.get_or_insert(first);
        }
    }

    /// Whether a list or the watch is reporting this version for the first time. A reply may have
    /// brought the same version before.
    pub(super) fn is_new_to_watch(&self, version: Version, via: Via) -> bool {
        let last_watched = self.last_watched.as_ref().map(|state| state.version);
        match via {
            Via::Watch => last_watched.is_none_or(|last_watched| version.supersedes(last_watched)),
            Via::List { .. } => last_watched != Some(version),
            Via::Reply { .. } => false,
        }
    }

    /// The inbox, which is made if there is none.
    pub(crate) fn inbox(&mut self) -> &mut Inbox {
        self.inbox.get_or_insert_default()
    }

    /// Fires [`Signals::changed`].
    pub(crate) fn signal(&self) {
        if let Some(signals) = &self.signals {
            signals.changed.send_replace(());
        }
    }

    /// Notes that the object is being deleted or is gone, and tells its running handler to stop.
    pub(super) fn note_deletion(&mut self) {
        self.is_deleted = true;
        self.interrupt();
    }

    /// Sets the running handler's `Stop`.
    pub(super) fn interrupt(&self) {
        self.signal();
        if let Some(signals) = &self.signals
            && let Some(stop) = &signals.interrupt
        {
            stop.cancel();
        }
    }

    /// Whether a worker has taken the worker state for a pass, and has not put it back.
    pub(super) fn is_in_pass(&self) -> bool {
        self.visited && self.worker_state.is_none()
    }

    /// Whether forgetting the object would lose nothing: no pass is under way, and all that the
    /// handlers have done is written to the cluster.
    pub(super) fn is_settled(&self) -> bool {
        !self.visited || self.worker_state.as_ref().is_some_and(|state| state.memory.is_saved())
    }
}
