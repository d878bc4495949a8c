//! The keys by which the brake recognises a write that it has seen before. See `memory/redos.rs`.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use crate::{
    backoff::fingerprint,
    json::patch,
    object::Object,
    planner::{Planner, write::Derived},
    status::{OBSERVED_GENERATION, StatusPatch, conditions},
};

/// Feeds `value` to `hasher`, without the members that have one of the `ignored` keys.
fn hash_without(value: &Value, ignored: &[&str], hasher: &mut DefaultHasher) {
    match value {
        Value::Object(members) => {
            for (key, member) in members {
                if !ignored.contains(&key.as_str()) {
                    key.hash(hasher);
                    hash_without(member, ignored, hasher);
                }
            }
            hasher.write_u8(b'}');
        }
        Value::Array(items) => {
            for item in items {
                hash_without(item, ignored, hasher);
            }
            hasher.write_u8(b']');
        }
        _ => value.hash(hasher),
    }
}

impl Planner<'_> {
    /// The key of a merge patch. Two tries of one write differ in their conditions' times. Without a
    /// status subresource they differ in their generations too, since each write raises that.
    pub(super) fn key_of(&self, change: &Value) -> u64 {
        let mut hasher = DefaultHasher::new();
        if self.status_subresource {
            hash_without(change, &[conditions::TRANSITION_TIME], &mut hasher);
        } else {
            hash_without(change, &[conditions::TRANSITION_TIME, OBSERVED_GENERATION], &mut hasher);
        }
        hasher.finish()
    }

    /// The key of a merge patch that the server would store in another form. It includes what the
    /// patch replaces in `stored`: once somebody has changed that, the patch is of use again.
    pub(super) fn altered_key_of(&self, change: &Value, stored: &Value) -> u64 {
        let mut changed = stored.clone();
        patch::merge(&mut changed, change);
        let undo = patch::between(&changed, stored).unwrap_or(Value::Null);
        fingerprint((self.key_of(change), self.key_of(&undo)))
    }

    /// The key of a write of the SDK's own conditions that turns `before` into `after`. What
    /// `before` says already is not part of the write, and does not count.
    pub(super) fn key_of_conditions(
        &self,
        wanted: &Derived,
        before: &Object,
        after: &Object,
    ) -> u64 {
        let mut hasher = DefaultHasher::new();
        if !self.status_subresource {
            self.content_fingerprint(after).hash(&mut hasher);
        }
        for patch in &wanted.patches {
            if !self.differs(std::slice::from_ref(patch), before) {
                continue;
            }
            let generation = match patch {
                StatusPatch::SetCondition(condition) => {
                    (condition.status, &condition.reason, &condition.message).hash(&mut hasher);
                    condition.generation
                }
                StatusPatch::Observe(generation) => *generation,
                _ => None,
            };
            patch.condition_type().hash(&mut hasher);
            if self.status_subresource {
                generation.hash(&mut hasher);
            }
        }
        hasher.finish()
    }

    /// The same, together with what `object` has stored for those conditions.
    pub(super) fn altered_key_of_conditions(&self, wanted: &Derived, object: &Object) -> u64 {
        let types = wanted.patches.iter().filter_map(StatusPatch::condition_type);
        let stored = types.filter_map(|kind| conditions::find(object.part("status"), kind));
        let stored: Vec<_> = stored.map(|condition| self.key_of(condition)).collect();
        fingerprint((self.key_of_conditions(wanted, object, object), stored))
    }

    pub(super) fn are_conditions_braked(&self, wanted: &Derived) -> bool {
        let redos = &self.memory.redos;
        if redos.is_empty() {
            return false;
        }
        let keys = [
            self.key_of_conditions(wanted, self.object, self.object),
            self.altered_key_of_conditions(wanted, self.object),
        ];
        keys.into_iter().any(|key| redos.engaged(key, self.now).is_some())
    }
}
