//! What workers keep in memory about an object between passes.

use std::{any::TypeId, collections::HashMap, sync::Arc};

use operator_core::{
    plan::{HandlerIndex, Memory},
    resource::Version,
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::decode::Erased;

/// What a process keeps about an object between passes.
pub(crate) struct WorkerState {
    pub(crate) memory: Memory,
    /// The last state that decoded, for the delete handler of an object that no longer does.
    pub(crate) decodable: Option<Arc<[u8]>>,
    /// The object must be read from the server before it is planned for.
    pub(crate) stale: bool,
    pub(crate) handler_resources: Option<Box<HandlerResources>>,
}

/// State that is allocated only for handlers with a `Memo` or `Children`, and for daemons.
#[derive(Default)]
pub(crate) struct HandlerResources {
    pub(crate) memos: Memos,
    pub(crate) own_writes: OwnWrites,
    pub(crate) daemons: Vec<(HandlerIndex, CancellationToken)>,
}

/// One object's memos, by type.
pub(crate) type Memos = Arc<Mutex<HashMap<TypeId, Erased>>>;

const OWN_WRITES_LIMIT: usize = 4096;

/// Child versions that a reconciler wrote, so that the watch events for its own writes do not trigger it.
#[derive(Clone, Default)]
pub(crate) struct OwnWrites(Arc<Mutex<HashMap<Version, Arc<str>>>>);

impl OwnWrites {
    pub(crate) fn note(&self, version: Version, author: &Arc<str>) {
        let mut writes = self.0.lock();
        if writes.len() >= OWN_WRITES_LIMIT {
            writes.clear();
        }
        writes.insert(version, author.clone());
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub(crate) fn take(&self, version: Version) -> Option<Arc<str>> {
        self.0.lock().remove(&version)
    }
}
