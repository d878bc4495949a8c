//! What workers remember about an object from one *pass*, which is one worker's turn with the
//! object, to the next.
//!
//! Any worker may make the next pass, so this state lives in the object's entry. A worker takes it
//! out for a pass and puts it back afterwards. It is dropped when the object's Lease changes hands.

use std::{collections::HashMap, sync::Arc};

use operator_core::{
    backoff::fingerprint,
    planner::{HandlerIndex, Memory},
    redact::Scrubber,
    resource::Version,
    stored::child_record::ChildRecordChange,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Dependencies, Memos, Ticket};

/// What this process remembers about an object that it handles.
pub(crate) struct WorkerState {
    /// The memory of the planner, which decides each step of a pass: which handlers have run, and
    /// what is still to be written.
    pub(crate) memory: Memory,
    /// The last state that decoded as the handlers' types. If the object no longer decodes when it
    /// is deleted, its delete handler gets this state with the present metadata and status.
    pub(crate) decodable: Option<Arc<[u8]>>,
    /// The store's copy may be out of date, so the object must be read before the next step.
    pub(crate) stale: bool,
    /// A get has found the object deleted after its namespace left the operator's scope. No watch
    /// covers that namespace any more, so no DELETED event will come.
    pub(crate) is_gone_out_of_scope: bool,
    /// How many gets in a row have failed to read the object in the API version for which its
    /// record (the operator's annotation) was written.
    pub(crate) version_reads: u8,
    /// Some child may lack the label or the annotation that ties it to this object. The worker adds
    /// them before the next handler runs.
    pub(crate) must_claim_children: bool,
    /// Boxed and made on first use, since most objects need none of it.
    pub(crate) handler_resources: Option<Box<HandlerResources>>,
}

/// State that is allocated only for handlers with a `Memo`, `Live`, `Children`, `Refs` or a limit,
/// and for daemons.
#[derive(Default)]
pub(crate) struct HandlerResources {
    pub(crate) memos: Arc<Memos>,
    /// The secret values in the states that those handlers have seen, to scrub from messages.
    pub(crate) secrets: Arc<Mutex<Scrubber>>,
    pub(crate) own_writes: OwnWrites,
    /// What the object's handlers share about its children.
    pub(crate) parent_state: Arc<Mutex<super::ParentState>>,
    /// The writes that daemons wait for. The worker has taken them from the inbox, and has yet to
    /// answer.
    pub(crate) checkpoints: Vec<DaemonRequest>,
    /// The `Stop` of each running daemon.
    pub(crate) daemons: Vec<(HandlerIndex, CancellationToken)>,
    subscriptions: Option<Box<Subscriptions>>,
}

/// What wakes an object's handlers from outside. Dropping an item cancels its wake-up.
#[derive(Default)]
pub(crate) struct Subscriptions {
    /// What each handler read through `Refs` in its last run.
    pub(crate) dependencies: Vec<(HandlerIndex, Dependencies)>,
    /// The ticket of each handler that waits for its `concurrency` or `rate` to allow a call.
    pub(crate) tickets: Vec<(HandlerIndex, Arc<Ticket>)>,
}

impl WorkerState {
    /// The handlers' resources, which are allocated if the object has none yet.
    pub(crate) fn resources(&mut self) -> &mut HandlerResources {
        self.handler_resources.get_or_insert_default()
    }

    /// The subscriptions, which are allocated if the object has none yet.
    pub(crate) fn subscriptions(&mut self) -> &mut Subscriptions {
        self.resources().subscriptions.get_or_insert_default()
    }

    /// The subscriptions, if the object has ever had any. This allocates nothing.
    pub(crate) fn existing_subscriptions(&mut self) -> Option<&mut Subscriptions> {
        self.handler_resources.as_mut()?.subscriptions.as_deref_mut()
    }
}

/// Past this many changes, [`OwnWrites`] forgets them all. At worst, a reconciler is then woken by
/// its own write and runs once more.
const OWN_WRITES_LIMIT: usize = 4096;

/// What a daemon needs to have stored before it goes on.
#[derive(Clone)]
pub(crate) enum DaemonCheckpoint {
    /// A change of what the record says about children.
    Children(ChildRecordChange),
    /// The edits that this daemon has made so far.
    Commit(HandlerIndex),
}

/// What a daemon wants stored, and the channel on which the worker says whether it was stored.
pub(crate) type DaemonRequest = (DaemonCheckpoint, oneshot::Sender<anyhow::Result<()>>);

/// What the watch saw happen to a child.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ChildChange {
    /// The child was created or updated, and now has this `resourceVersion`.
    Written(Version),
    /// The child has a `deletionTimestamp`. The number is a hash of its UID.
    Terminating(u64),
    /// The child no longer exists. The number is a hash of its UID.
    Gone(u64),
    /// There were too many changes to list, the wake for a change is being repeated, or the child
    /// is a StatefulSet and one of its pods or PersistentVolumeClaims has changed.
    Unknown,
}

impl ChildChange {
    pub(crate) fn gone(uid: &str) -> Self {
        Self::Gone(fingerprint(uid))
    }
}

/// The changes that handlers have made to children, each with the key of its handler. The watch
/// event for such a change does not wake the handler that made the change.
#[derive(Clone, Default)]
pub(crate) struct OwnWrites(Arc<Mutex<HashMap<ChildChange, Arc<str>>>>);

impl OwnWrites {
    pub(crate) fn note(&self, change: ChildChange, author: &Arc<str>) {
        let mut writes = self.0.lock();
        if writes.len() >= OWN_WRITES_LIMIT {
            writes.clear();
        }
        writes.insert(change, author.clone());
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// Returns the key of the handler that made the change, and forgets the change.
    pub(crate) fn take(&self, change: ChildChange) -> Option<Arc<str>> {
        match change {
            // A handler's delete is noted as `Gone`. A child with finalizers shows as `Terminating`
            // first, so the note must stay for the events that follow.
            ChildChange::Terminating(uid) => self.0.lock().get(&ChildChange::Gone(uid)).cloned(),
            _ => self.0.lock().remove(&change),
        }
    }
}
