//! Where a handler's `Edit` puts its merge patches.

use parking_lot::Mutex;
use serde_json::Value;

pub(crate) enum PatchSink {
    /// They are written with the handler's outcome.
    Kept(Mutex<Vec<Value>>),
    /// Each is passed on at once, as a daemon's are.
    Sent(Box<dyn Fn(Value) + Send + Sync>),
}

impl Default for PatchSink {
    fn default() -> Self {
        Self::Kept(Mutex::default())
    }
}

impl PatchSink {
    pub(crate) fn push(&self, patch: Value) {
        match self {
            Self::Kept(patches) => patches.lock().push(patch),
            Self::Sent(send) => send(patch),
        }
    }

    pub(crate) fn take(&self) -> Vec<Value> {
        if let Self::Kept(patches) = self { std::mem::take(&mut patches.lock()) } else { Vec::new() }
    }
}
