//! Carries a record over to a release that has another `digest_key`.
//!
//! Under another key every digest differs, whether or not the object has changed. If the record was
//! made with no key, its digests can be made again and compared, so that only a real change runs a
//! handler. If it was made with another key, that key is not known. Then only a stored previous
//! state can show that nothing has changed, and without one the handler runs.

use serde_json::{Value, json};

use super::renames::handler_in;
use crate::{
    json::{
        digest::{Digest, DigestKey},
        patch,
    },
    object::Object,
    planner::{Expect, Handler, Planner},
    stored::record::{Entry, Record},
};

/// The values that `expect` names.
fn values_in(expect: &Expect) -> Vec<&Value> {
    match expect {
        Expect::Equal(value) => vec![value],
        Expect::AnyOf(all) => all.iter().flat_map(values_in).collect(),
        Expect::Present | Expect::Absent => Vec::new(),
    }
}

impl Planner<'_> {
    pub(super) fn follow_digest_key(&self, record: &mut Record) {
        if record.key.as_deref() == self.rules.key.name() {
            return;
        }
        let no_key = DigestKey::default();
        let old_key = if record.key.is_none() { Some(&no_key) } else { None };
        record.key = self.rules.key.name().map(str::to_owned);
        record.entries.retain(|key, entry| {
            match (self.rules.by_key(key), handler_in(key)) {
                (Some(handler), _) => self.rekey(handler, entry, old_key),
                (None, Some(vanished)) => self.rekey(&vanished, entry, old_key),
                (None, None) => {}
            }
            true
        });
    }

    fn rekey(&self, handler: &Handler, entry: &mut Entry, old_key: Option<&DigestKey>) {
        let input = self.rules.input(handler, self.object);
        if let Some(open) = &mut entry.open
            && let Some(attempted) = open.input
        {
            let has_changed = old_key
                .is_some_and(|key| attempted != self.rules.input_under(key, handler, self.object));
            if !has_changed {
                open.input = Some(input);
            }
        }
        // The digests of a previous state's hidden values cannot be compared any more.
        entry.old.take_if(|old| old.whole().is_none());
        let Some(baseline) = entry.digest else { return };
        // A peer with another key has written this record, so its digests all look changed. If we ran
        // the handler, the peer would then run it too, without end. So our own baseline stays.
        if let Some(own) = self.memory.handlers.get(handler) {
            entry.digest = own.digest;
            entry.old.clone_from(&own.old);
        } else if let Some(digest) = self.translate(handler, entry, baseline, old_key) {
            entry.digest = Some(digest);
        }
    }

    /// The digest under our key of the input that had the digest `baseline`, if that can be told.
    fn translate(
        &self,
        handler: &Handler,
        entry: &Entry,
        baseline: Digest,
        old_key: Option<&DigestKey>,
    ) -> Option<Digest> {
        let rules = self.rules;
        if let Some(key) = old_key {
            if baseline == rules.input_under(key, handler, self.object) {
                return Some(rules.input(handler, self.object));
            }
            // The input has changed. An `old` filter must still see what it has changed from.
            let named = handler.filter.old.iter().flat_map(values_in).map(Some);
            for value in named.chain([None]) {
                if baseline == key.salted(self.object.uid()).of(value) {
                    return Some(rules.digester(self.object).of(value));
                }
            }
        }
        let mut previous = entry.old.as_ref()?.whole()?.clone();
        // A previous state has no UID, and the UID salts the digest.
        patch::merge(&mut previous, &json!({"metadata": {"uid": self.object.uid()}}));
        Some(rules.input(handler, &Object::from(previous)))
    }
}
