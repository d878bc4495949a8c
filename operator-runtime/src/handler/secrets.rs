//! The secret values that one call of a handler may have seen: the data of Secrets, and the fields
//! that a handler marks as `sensitive`. A [`Secrecy`] names those fields for one kind.
//!
//! A handler that has read a password may quote it in an error, an Event or a condition. So each
//! extractor passes the objects that it hands out to [`Secrets::note`], and each text that leaves
//! the call passes through [`Secrets::scrub`]. Noting an object only copies its JSON. The values
//! are decoded when there is a text to scrub.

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
    status::{Patch, StatusPatch},
    syntax::condition::check_reason,
};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{cluster::Cluster, plan_mode, store::StoreEntry};

/// Once a [`Noted`] holds this much JSON, its oldest objects are forgotten.
const MOST_NOTED_BYTES: usize = 32 << 20;
/// How many bytes of a call's noted JSON have their secret values remembered for later calls.
///
/// A handler can put a password into a `Memo`, and quote it in a later call. To remember a value,
/// its object must be decoded as soon as it is read, which is too slow for a whole `Cache`. Objects
/// from `Refs` do not count against this limit.
const MOST_REMEMBERED_BYTES: usize = 256 << 10;
/// The least length of a value that is likely a password. A shorter value is likely a user name, a
/// port or a word like `true`, which Secrets also hold. See [`Secrets::are_in`].
const SHORTEST_LIKELY_SECRET: usize = 12;
/// Stands in for a condition's reason that holds a secret value.
const HIDDEN_REASON: &str = "Hidden";

/// What is known at start-up about the objects that a function can read.
#[derive(Default)]
pub(crate) struct Readable {
    /// The secret fields of each kind.
    pub(crate) secret_kinds: SecretKinds,
    /// The kinds of the function's `Refs`.
    pub(crate) references: Vec<ResourceId>,
    /// Each index that is made from a kind with secret fields, and that kind.
    pub(crate) secret_indexes: Vec<(TypeId, ResourceId)>,
}

/// The secret values of the call's own object, and of every object that the call was handed.
#[derive(Default)]
pub(crate) struct Secrets {
    /// The object that the call is about. `None` if the call is about no stored object.
    own: Option<OwnObject>,
    /// The objects that the handler has asked for by name, through `Refs`.
    referenced: Mutex<Noted>,
    /// The objects from any other extractor. These may be all the Secrets of the cluster.
    others: Mutex<Noted>,
    /// The values of the object's earlier calls, if the handler can carry a value from one call to
    /// the next, as in a `Memo`.
    earlier: Option<Arc<Mutex<Scrubber>>>,
}

/// The object that the call is about.
struct OwnObject {
    secrecy: Secrecy,
    entry: Arc<StoreEntry>,
    called_with: Arc<Object>,
}

impl OwnObject {
    /// Visits the state that the handler was called with, and the newest state if that differs.
    fn for_each_state(&self, mut visit: impl FnMut(&Secrecy, &Value)) {
        let Self { secrecy, entry, called_with } = self;
        if secrecy.is_empty() {
            return;
        }
        visit(secrecy, called_with.value());
        let newest = entry.with_tracked(called_with.uid(), |tracked| tracked.newest.clone());
        if let Some(newest) = newest
            && newest.version != called_with.version()
        {
            visit(secrecy, Object::decode(&newest.json.text()).value());
        }
    }

    /// Whether anybody who can read the object can see `text` in it.
    fn shows(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.called_with.json()).contains(text)
    }
}

/// Objects with secret fields that the call was handed.
#[derive(Default)]
struct Noted {
    /// The JSON of each object, list or watch event, with its kind's secret fields. Oldest first.
    bodies: VecDeque<(Secrecy, Box<[u8]>)>,
    /// A hash of each of `bodies`, so that reading an object again adds nothing.
    fingerprints: HashSet<u64>,
    /// The total length of `bodies`.
    bytes: usize,
}

impl Noted {
    /// Keeps a copy of `json`. Returns `false` if the kind has no secret fields, or if the same
    /// JSON was noted before.
    fn add(&mut self, secrecy: &Secrecy, json: &[u8]) -> bool {
        if secrecy.is_empty() || !self.fingerprints.insert(fingerprint(json)) {
            return false;
        }
        plan_mode::note_secrets(secrecy, json);
        while self.bytes > MOST_NOTED_BYTES
            && let Some((_, oldest)) = self.bodies.pop_front()
        {
            self.bytes -= oldest.len();
            self.fingerprints.remove(&fingerprint(&*oldest));
        }
        self.bytes += json.len();
        self.bodies.push_back((secrecy.clone(), json.into()));
        true
    }

    /// Decodes one body at a time, so that the values of many Secrets are never in memory together.
    fn for_each_object(&self, mut visit: impl FnMut(&Secrecy, &Value)) {
        for (secrecy, json) in &self.bodies {
            for object in objects_in(json) {
                visit(secrecy, &object);
            }
        }
    }
}

impl Secrets {
    /// The secrets of a call about a stored object, of which the handler gets the state
    /// `called_with`. `earlier` has the values of the object's earlier calls.
    pub(super) fn of_stored_object(
        cluster: &Cluster,
        entry: &Arc<StoreEntry>,
        called_with: &Arc<Object>,
        earlier: Option<Arc<Mutex<Scrubber>>>,
    ) -> Self {
        let own = OwnObject {
            secrecy: cluster.resources[entry.resource].rules.secrecy.clone(),
            entry: entry.clone(),
            called_with: called_with.clone(),
        };
        Self { own: Some(own), earlier, ..Self::default() }
    }

    /// Notes the JSON of an object, a list or a watch event that the handler reads or writes.
    pub(crate) fn note(&self, secrecy: &Secrecy, json: &[u8]) {
        let mut others = self.others.lock();
        let may_remember = others.bytes <= MOST_REMEMBERED_BYTES;
        let is_new = others.add(secrecy, json);
        if is_new && may_remember {
            self.remember_for_later_calls(secrecy, json);
        }
    }

    /// Notes an object that the handler has read through `Refs`.
    pub(crate) fn note_reference(&self, secrecy: &Secrecy, json: &[u8]) {
        let is_new = self.referenced.lock().add(secrecy, json);
        if is_new {
            self.remember_for_later_calls(secrecy, json);
        }
    }

    /// Notes a later state of the call's own object. Only the secret values are stored, and not the
    /// JSON, since a daemon may see any number of states that have the same values.
    pub(crate) fn note_own_state(&self, json: &[u8]) {
        if let Some(own) = &self.own
            && !own.secrecy.is_empty()
            && let Some(earlier) = &self.earlier
        {
            earlier.lock().remember(own.secrecy.values_of(&Object::decode(json)));
        }
    }

    fn remember_for_later_calls(&self, secrecy: &Secrecy, json: &[u8]) {
        let Some(earlier) = &self.earlier else { return };
        for object in objects_in(json) {
            earlier.lock().remember(secrecy.values_in(&object));
        }
    }

    /// `text` without any secret value that the call may have seen.
    pub(crate) fn scrub(&self, text: &str) -> String {
        if text.is_empty() {
            return String::new();
        }
        let mut found = Scrubber::default();
        self.for_own_and_referenced(|secrecy, object| {
            found.extend(secrecy.values_quoted(object, text));
        });
        self.others.lock().for_each_object(|secrecy, object| {
            found.extend(secrecy.values_quoted(object, text));
        });
        if let Some(earlier) = &self.earlier {
            found.extend(earlier.lock().clone());
        }
        found.scrub(text)
    }

    /// Scrubs the message and the reason of the condition that `patch` sets, if it sets one.
    pub(crate) fn scrub_condition(&self, patch: &mut Patch) {
        if let Patch::Status(StatusPatch::SetCondition(condition)) = patch {
            condition.message = self.scrub(&condition.message);
            self.scrub_reason(&mut condition.reason);
        }
    }

    /// Removes secret values from a condition's reason. A valid reason that holds a secret is
    /// replaced whole, since the brackets of `[hidden]` would make the reason invalid.
    pub(super) fn scrub_reason(&self, reason: &mut String) {
        if check_reason(reason).is_err() {
            // An invalid reason is not stored, but a warning quotes it.
            *reason = self.scrub(reason);
        } else if self.are_in(reason) {
            *reason = HIDDEN_REASON.into();
        }
    }

    /// Whether storing `text` on the call's object would give away the value of a secret field.
    ///
    /// A wrong "yes" fails one of the handler's `Steps` for good, so this matches less than
    /// [`scrub`](Self::scrub) does:
    ///
    /// - Every secret value of the call's own object counts, and of each object read through
    ///   `Refs`.
    /// - A value of any other object counts only if it is long, and the call's own object does not
    ///   show it anyway. A handler that lists all Secrets may meet the user name `admin` in one of
    ///   them, and that must not fail its step `create-admin`.
    pub(crate) fn are_in(&self, text: &str) -> bool {
        let mut is_found = false;
        self.for_own_and_referenced(|secrecy, object| {
            is_found |= !secrecy.fields_quoted(object, text).is_empty();
        });
        if is_found || text.len() < SHORTEST_LIKELY_SECRET {
            return is_found;
        }
        self.others.lock().for_each_object(|secrecy, object| {
            let values = secrecy.fields_quoted(object, text);
            is_found |= values.iter().any(|value| self.is_likely_secret(value));
        });
        is_found
    }

    /// Whether `value` is long enough to be a password, and the call's own object does not show it.
    fn is_likely_secret(&self, value: &str) -> bool {
        let is_public = self.own.as_ref().is_some_and(|own| own.shows(value));
        value.len() >= SHORTEST_LIKELY_SECRET && !is_public
    }

    /// Visits the call's own object, and each object that the handler has read through `Refs`.
    fn for_own_and_referenced(&self, mut visit: impl FnMut(&Secrecy, &Value)) {
        if let Some(own) = &self.own {
            own.for_each_state(&mut visit);
        }
        self.referenced.lock().for_each_object(visit);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::store::ResourceIndex;

    const PASSWORD: &str = "hunter2hunter2";

    fn secrecy() -> Secrecy {
        Secrecy::new(&ResourceId::new("", "v1", "secrets"), [])
    }

    fn secret() -> Vec<u8> {
        let values = json!({
            "user": "admin",
            "port": "5432",
            "host": "db.shop.example.com",
            "password": PASSWORD,
        });
        json!({"kind": "Secret", "stringData": values}).to_string().into_bytes()
    }

    #[test]
    fn a_short_value_of_a_listed_secret_is_scrubbed_but_may_be_stored() {
        let secrets = Secrets::default();
        secrets.note(&secrecy(), &secret());
        assert!(!secrets.are_in(r#"create-admin "vol-0154329""#));
        assert!(secrets.are_in(&format!("postgres://admin:{PASSWORD}@db")));
        assert_eq!(secrets.scrub("admin is refused"), "[hidden] is refused");
    }

    #[test]
    fn no_value_of_a_referenced_secret_may_be_stored() {
        let secrets = Secrets::default();
        secrets.note(&secrecy(), &secret());
        secrets.note_reference(&secrecy(), &secret());
        assert!(secrets.are_in("admin"));
    }

    #[test]
    fn a_value_that_the_own_object_shows_may_be_stored() {
        let own = OwnObject {
            secrecy: Secrecy::default(),
            entry: Arc::new(StoreEntry::new(ResourceIndex(0), "shop/db".into())),
            called_with: Arc::new(json!({"spec": {"host": "db.shop.example.com"}}).into()),
        };
        let secrets = Secrets { own: Some(own), ..Secrets::default() };
        secrets.note(&secrecy(), &secret());
        assert!(!secrets.are_in("db.shop.example.com"));
        assert!(secrets.are_in(PASSWORD));
    }

    #[test]
    fn a_reason_never_holds_a_password() {
        let secrets = Secrets::default();
        secrets.note(&secrecy(), &secret());
        for (given, expected) in [
            (format!("Bad{PASSWORD}"), "Hidden"),
            (format!("not {PASSWORD}"), "not [hidden]"),
            ("Sysadmin".into(), "Sysadmin"),
        ] {
            let mut reason = given;
            secrets.scrub_reason(&mut reason);
            assert_eq!(reason, expected);
        }
    }
}
