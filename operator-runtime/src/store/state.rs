//! What workers keep in memory about an object between passes.

use std::{
    any::{Any, TypeId},
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use operator_core::{
    backoff::fingerprint,
    planner::{HandlerIndex, Memory},
    redact::Scrubber,
    resource::Version,
    stored::record::ChildRecord,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::decode::Erased;

/// What a process keeps about an object between passes.
pub(crate) struct WorkerState {
    pub(crate) memory: Memory,
    /// The last state that decoded, for the delete handler of an object that no longer does.
    pub(crate) decodable: Option<Arc<[u8]>>,
    /// The object must be read from the server before it is planned for.
    pub(crate) stale: bool,
    /// Failed tries to read the object in the API version of its record.
    pub(crate) version_reads: u8,
    /// Some child may need its marks before the next handler runs.
    pub(crate) must_claim_children: bool,
    pub(crate) handler_resources: Option<Box<HandlerResources>>,
}

/// State that is allocated only for handlers with a `Memo`, `Live`, `Children`, `Refs` or a limit,
/// and for daemons.
#[derive(Default)]
pub(crate) struct HandlerResources {
    pub(crate) memos: Memos,
    /// The secret values of the states that those handlers have seen.
    pub(crate) secrets: Arc<Mutex<Scrubber>>,
    pub(crate) own_writes: OwnWrites,
    pub(crate) child_record: Arc<Mutex<ChildRecord>>,
    /// What daemons wait for to be in the record.
    pub(crate) checkpoints: Vec<ChildrenRequest>,
    pub(crate) daemons: Vec<(HandlerIndex, CancellationToken)>,
    /// A `BetweenPasses`.
    pub(super) between_passes: Option<Box<dyn Any + Send + Sync>>,
}

/// One object's memos, by type.
pub(crate) type Memos = Arc<Mutex<HashMap<TypeId, Erased>>>;

const OWN_WRITES_LIMIT: usize = 4096;

/// Where a handler is about to make children, which must be in the parent's record first.
pub(crate) struct NewChildren {
    pub(crate) namespaces: BTreeSet<String>,
    /// Some have no owner reference and are not kept, so the parent needs the finalizer.
    pub(crate) sweep: bool,
}

pub(crate) type ChildrenRequest = (NewChildren, oneshot::Sender<anyhow::Result<()>>);

/// What the watch saw happen to a child.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ChildChange {
    Written(Version),
    /// The child with this fingerprint of its UID is being deleted.
    Terminating(u64),
    Gone(u64),
    /// There were too many changes to list.
    Many,
}

impl ChildChange {
    pub(crate) fn gone(uid: &str) -> Self {
        Self::Gone(fingerprint(uid))
    }
}

/// Changes that a reconciler made to children, so that their watch events do not trigger it.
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

    /// The key of the reconciler that made the change. It is forgotten, unless more events will
    /// follow.
    pub(crate) fn take(&self, change: ChildChange) -> Option<Arc<str>> {
        match change {
            ChildChange::Terminating(uid) => self.0.lock().get(&ChildChange::Gone(uid)).cloned(),
            _ => self.0.lock().remove(&change),
        }
    }
}
