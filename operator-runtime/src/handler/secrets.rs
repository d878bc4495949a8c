//! The secret values that a call may have come by.

use std::{collections::VecDeque, sync::Arc};

use operator_core::{
    object::Object,
    redact::{Scrubber, Secrecy},
    resource::ResourceId,
    status::Patch,
};
use parking_lot::Mutex;
use serde_json::Value;

use crate::store::StoreEntry;

/// How much of what one call has read is kept for scrubbing.
const REFERENCED_BYTES: usize = 32 << 20;

/// The kinds of a function's `Refs`, each with its secret fields.
pub(crate) type ReferencedKinds = Arc<[(ResourceId, Secrecy)]>;

/// The objects with secret fields that a call has read through `Refs`. Their values are spelt out
/// only when there is a text to scrub.
pub(crate) struct Referenced {
    kinds: ReferencedKinds,
    /// Each with the index of its kind.
    objects: Mutex<VecDeque<(usize, Arc<[u8]>)>>,
}

impl Referenced {
    pub(crate) fn new(kinds: &ReferencedKinds) -> Option<Arc<Self>> {
        (!kinds.is_empty()).then(|| Self { kinds: kinds.clone(), objects: Mutex::default() }.into())
    }

    pub(crate) fn covers(&self, id: &ResourceId) -> bool {
        self.kinds.iter().any(|(known, _)| known == id)
    }

    /// Returns the object's secret fields, if it has any and was not noted before.
    pub(crate) fn note(&self, id: &ResourceId, json: &Arc<[u8]>) -> Option<&Secrecy> {
        let kind =
            self.kinds.iter().position(|(known, secrecy)| known == id && !secrecy.is_empty())?;
        let mut objects = self.objects.lock();
        if objects.iter().any(|(_, known)| Arc::ptr_eq(known, json) || known == json) {
            return None;
        }
        let mut bytes: usize = objects.iter().map(|(_, known)| known.len()).sum();
        while bytes > REFERENCED_BYTES {
            bytes -= objects.pop_front().map_or(bytes, |(_, oldest)| oldest.len());
        }
        objects.push_back((kind, json.clone()));
        Some(&self.kinds[kind].1)
    }

    fn collect(&self, values: fn(&Secrecy, &Value) -> Scrubber) -> Scrubber {
        let mut scrubber = Scrubber::default();
        for (kind, json) in &*self.objects.lock() {
            scrubber.extend(values(&self.kinds[*kind].1, Object::decode(json).value()));
        }
        scrubber
    }

    pub(crate) fn scrubber(&self) -> Scrubber {
        self.collect(Secrecy::values_in)
    }
}

/// Those of the state that it was called with, of the newest state, and of those that were handed
/// out between.
pub(crate) struct Secrets {
    secrecy: Secrecy,
    entry: Arc<StoreEntry>,
    object: Arc<Object>,
    /// Shared by the object's handlers that have `Live` or a `Memo`.
    earlier: Option<Arc<Mutex<Scrubber>>>,
    referenced: Option<Arc<Referenced>>,
}

impl Secrets {
    pub(crate) fn new(
        secrecy: Secrecy,
        entry: Arc<StoreEntry>,
        object: Arc<Object>,
        earlier: Option<Arc<Mutex<Scrubber>>>,
        referenced: Option<Arc<Referenced>>,
    ) -> Self {
        let secrets = Self { secrecy, entry, object, earlier, referenced };
        secrets.hand_out(&secrets.object);
        secrets
    }

    pub(crate) fn hand_out(&self, state: &Object) {
        self.remember(|| self.secrecy.values_of(state));
    }

    /// Keeps values for the object's later calls, if a handler can carry them over.
    pub(crate) fn remember(&self, values: impl FnOnce() -> Scrubber) {
        if let Some(earlier) = &self.earlier {
            earlier.lock().remember(values());
        }
    }

    pub(crate) fn scrubber(&self) -> Scrubber {
        let mut scrubber = self.secrecy.values_of(&self.object);
        let newest = self.entry.with_tracked(self.object.uid(), |tracked| tracked.newest.clone());
        if let Some(newest) = newest.filter(|newest| newest.version != self.object.version()) {
            scrubber.extend(self.secrecy.values_of(&Object::decode(&newest.json.text())));
        }
        if let Some(earlier) = &self.earlier {
            scrubber.extend(earlier.lock().clone());
        }
        scrubber.extend(self.referenced.as_deref().map(Referenced::scrubber).unwrap_or_default());
        scrubber
    }

    /// Whether `text` holds the value of a secret field.
    pub(crate) fn are_in(&self, text: &str) -> bool {
        let newest =
            self.entry.with_tracked(self.object.uid(), |tracked| tracked.newest.json.text());
        let newest = newest.map(|json| Object::decode(&json));
        let referenced =
            self.referenced.as_ref().map(|referenced| referenced.collect(Secrecy::fields_in));
        referenced.is_some_and(|values| values.finds_secret_in(text))
            || newest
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
