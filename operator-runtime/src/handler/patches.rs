//! Where a handler's `Edit` puts its patches.
//!
//! An ordinary handler's patches are collected, and the worker writes them together with the
//! handler's progress. A daemon may never end, so each of its patches is passed on at once.

use operator_core::status::Patch;
use parking_lot::Mutex;

/// Receives the patches of one call's `Edit`.
pub(crate) enum PatchSink {
    /// The patches wait here, and are written with the handler's next step or its outcome.
    Collected(Mutex<Vec<Patch>>),
    /// Each patch is given to this function at once.
    Sent(Box<dyn Fn(Patch) + Send + Sync>),
}

impl Default for PatchSink {
    fn default() -> Self {
        Self::Collected(Mutex::default())
    }
}

impl PatchSink {
    pub(crate) fn push(&self, patch: Patch) {
        match self {
            Self::Collected(patches) => patches.lock().push(patch),
            Self::Sent(send) => send(patch),
        }
    }

    /// Removes and returns the patches that have been collected.
    pub(crate) fn take(&self) -> Vec<Patch> {
        match self {
            Self::Collected(patches) => std::mem::take(&mut patches.lock()),
            Self::Sent(_) => Vec::new(),
        }
    }
}
