//! Where a handler's `Edit` puts its patches.

use operator_core::status::Patch;
use parking_lot::Mutex;

pub(crate) enum PatchSink {
    /// They are written with the handler's next step or its outcome.
    Kept(Mutex<Vec<Patch>>),
    /// Each is passed on at once, as a daemon's are.
    Sent(Box<dyn Fn(Patch) + Send + Sync>),
}

impl Default for PatchSink {
    fn default() -> Self {
        Self::Kept(Mutex::default())
    }
}

impl PatchSink {
    pub(crate) fn push(&self, patch: Patch) {
        match self {
            Self::Kept(patches) => patches.lock().push(patch),
            Self::Sent(send) => send(patch),
        }
    }

    pub(crate) fn take(&self) -> Vec<Patch> {
        if let Self::Kept(patches) = self {
            std::mem::take(&mut patches.lock())
        } else {
            Vec::new()
        }
    }
}
