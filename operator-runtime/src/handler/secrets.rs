//! The secret values that a call may have come by.

use std::sync::Arc;

use operator_core::{
    object::Object,
    redact::{Scrubber, Secrecy},
    status::Patch,
};
use parking_lot::Mutex;

use crate::store::StoreEntry;

/// Those of the state that it was called with, of the newest state, and of those that were handed out between.
pub(crate) struct Secrets {
    secrecy: Secrecy,
    entry: Arc<StoreEntry>,
    object: Arc<Object>,
    /// Shared by the object's handlers that have `Live` or a `Memo`.
    earlier: Option<Arc<Mutex<Scrubber>>>,
}

impl Secrets {
    pub(crate) fn new(
        secrecy: Secrecy,
        entry: Arc<StoreEntry>,
        object: Arc<Object>,
        earlier: Option<Arc<Mutex<Scrubber>>>,
    ) -> Self {
        let secrets = Self { secrecy, entry, object, earlier };
        secrets.hand_out(&secrets.object);
        secrets
    }

    pub(crate) fn hand_out(&self, state: &Object) {
        if let Some(earlier) = &self.earlier {
            earlier.lock().remember(self.secrecy.values_of(state));
        }
    }

    pub(crate) fn scrubber(&self) -> Scrubber {
        let mut scrubber = self.secrecy.values_of(&self.object);
        let newest = self.entry.with_tracked(self.object.uid(), |tracked| tracked.newest.clone());
        if let Some(newest) = newest.filter(|newest| newest.version != self.object.version()) {
            scrubber.extend(self.secrecy.values_of(&Object::decode(&newest.json)));
        }
        if let Some(earlier) = &self.earlier {
            scrubber.extend(earlier.lock().clone());
        }
        scrubber
    }

    /// Whether `text` holds the value of a secret field.
    pub(crate) fn are_in(&self, text: &str) -> bool {
        let newest = self.entry.with_tracked(self.object.uid(), |tracked| tracked.newest.json.clone());
        let newest = newest.map(|json| Object::decode(&json));
        newest
            .iter()
            .chain([&*self.object])
            .any(|state| self.secrecy.fields_in(state.value()).finds_secret_in(text))
    }

    pub(crate) fn scrub_condition(&self, patch: &mut Patch) {
        if let Some(message) = patch.condition_message() {
            *message = self.scrubber().scrub(message);
        }
    }
}
