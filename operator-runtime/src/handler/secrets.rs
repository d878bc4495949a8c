//! The secret values that one call of a handler may have come by.
//!
//! Each extractor passes the objects that it hands out to [`Secrets::note`], and each text that
//! leaves the call passes through [`Secrets::scrub`]. Noting an object only copies its JSON. The
//! values are decoded and spelt out when there is a text to scrub.

use std::{
    any::TypeId,
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use operator_core::{
    backoff::fingerprint,
    object::Object,
    redact::{Scrubber, Secrecy, SecretKinds, objects_in},
    resource::ResourceId,
    status::Patch,
};
use parking_lot::Mutex;
use serde_json::Value;

use super::Call;
use crate::{plan_mode, store::StoreEntry};

/// Once a call has been handed this much JSON with secret fields, the oldest objects are forgotten.
const MOST_NOTED_BYTES: usize = 32 << 20;
/// Values for later calls are spelt out at once, so only a call's first objects are remembered.
const MOST_REMEMBERED_BYTES: usize = 256 << 10;

/// What is known at start-up about the objects that a function can read.
#[derive(Default)]
pub(crate) struct Readable {
    pub(crate) secret_kinds: SecretKinds,
    /// The kinds of the function's `Refs`.
    pub(crate) references: Vec<ResourceId>,
    /// Each index that is made from a kind with secret fields, and that kind.
    pub(crate) secret_indexes: Vec<(TypeId, ResourceId)>,
}

/// The secret values of the call's own object, and of every object that the call was handed.
#[derive(Default)]
pub(crate) struct Secrets {
    /// `None` if the call is about no stored object, or about one with no secret fields.
    own: Option<OwnObject>,
    noted: Mutex<Noted>,
    /// Shared by the object's handlers that can carry a value from one call to the next.
    earlier: Option<Arc<Mutex<Scrubber>>>,
}

struct OwnObject {
    secrecy: Secrecy,
    entry: Arc<StoreEntry>,
    called_with: Arc<Object>,
}

/// The objects with secret fields that the call was handed, oldest first.
#[derive(Default)]
struct Noted {
    objects: VecDeque<(Secrecy, Box<[u8]>)>,
    fingerprints: HashSet<u64>,
    bytes: usize,
}

impl Secrets {
    pub(super) fn of(call: &Call) -> Self {
        let (Some(scope), Some(cluster)) = (&call.scope, &call.cluster) else {
            return Self::default();
        };
        let mut secrets = Self { earlier: scope.earlier_secrets.clone(), ..Self::default() };
        let secrecy = &cluster.resources[scope.entry.resource].rules.secrecy;
        if !secrecy.is_empty() {
            secrets.own = Some(OwnObject {
                secrecy: secrecy.clone(),
                entry: scope.entry.clone(),
                called_with: scope.object.clone(),
            });
        }
        secrets
    }

    /// Notes what the handler is handed, or hands over: an object, a list or a watch event.
    pub(crate) fn note(&self, secrecy: &Secrecy, json: &[u8]) {
        if secrecy.is_empty() {
            return;
        }
        let mut noted = self.noted.lock();
        if !noted.fingerprints.insert(fingerprint(json)) {
            return;
        }
        plan_mode::note_secrets(secrecy, json);
        if let Some(earlier) = &self.earlier
            && noted.bytes <= MOST_REMEMBERED_BYTES
        {
            for object in objects_in(json) {
                earlier.lock().remember(secrecy.values_in(&object));
            }
        }
        while noted.bytes > MOST_NOTED_BYTES
            && let Some((_, oldest)) = noted.objects.pop_front()
        {
            noted.bytes -= oldest.len();
            noted.fingerprints.remove(&fingerprint(&*oldest));
        }
        noted.bytes += json.len();
        noted.objects.push_back((secrecy.clone(), json.into()));
    }

    /// Notes a later state of the call's own object. Only its values are kept, since a daemon sees
    /// any number of states that have the same values.
    pub(crate) fn note_own_state(&self, json: &[u8]) {
        if let Some(OwnObject { secrecy, .. }) = &self.own
            && let Some(earlier) = &self.earlier
        {
            earlier.lock().remember(secrecy.values_of(&Object::decode(json)));
        }
    }

    /// `text` without any secret value that the call may have come by.
    pub(crate) fn scrub(&self, text: &str) -> String {
        let mut found = Scrubber::default();
        self.for_each_object(|secrecy, object| found.extend(secrecy.values_quoted(object, text)));
        if let Some(earlier) = &self.earlier {
            found.extend(earlier.lock().clone());
        }
        found.scrub(text)
    }

    pub(crate) fn scrub_condition(&self, patch: &mut Patch) {
        if let Some(message) = patch.condition_message() {
            *message = self.scrub(message);
        }
    }

    /// Whether `text` holds the value of a secret field.
    pub(crate) fn are_in(&self, text: &str) -> bool {
        let mut is_found = false;
        self.for_each_object(|secrecy, object| is_found |= secrecy.is_field_quoted(object, text));
        is_found
    }

    /// Decodes one object at a time, so that a long list of Secrets is never spelt out as a whole.
    fn for_each_object(&self, mut visit: impl FnMut(&Secrecy, &Value)) {
        if let Some(OwnObject { secrecy, entry, called_with }) = &self.own {
            visit(secrecy, called_with.value());
            let newest = entry.with_tracked(called_with.uid(), |tracked| tracked.newest.clone());
            if let Some(newest) = newest
                && newest.version != called_with.version()
            {
                visit(secrecy, Object::decode(&newest.json.text()).value());
            }
        }
        for (secrecy, json) in &self.noted.lock().objects {
            for object in objects_in(json) {
                visit(secrecy, &object);
            }
        }
    }
}
