//! Sorts what a handler has returned into deliveries, and puts those into the outbox.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    json::{digest::Digest, patch},
    object::Object,
    planner::{
        Changes, HandlerIndex, Planner,
        memory::{EditDelivery, StatusDelivery},
    },
    status::{OBSERVED_GENERATION, Patch, StatusPatch, conditions, set_generation},
    stored::record::OwnConditions,
};

/// The most types of condition that the record lists for one handler.
const MOST_CONDITION_TYPES: usize = 64;

fn type_of(condition: &Value) -> &str {
    condition["type"].as_str().unwrap_or("")
}

/// Whether `condition` says what `seen` says. A round trip through the user's type may add an empty
/// message or drop an unknown field, so only the standard fields are compared.
fn is_echo(condition: &Value, seen: &Object) -> bool {
    let Some(stored) = conditions::find(seen.part("status"), type_of(condition)) else {
        return false;
    };
    ["status", "reason", "message", OBSERVED_GENERATION].iter().all(|field| {
        condition[field] == stored[field]
            || (patch::is_zero(&condition[field]) && patch::is_zero(&stored[field]))
    })
}

impl Planner<'_> {
    /// `generation` is the one that `author` saw. The changes are queued even if the object is
    /// gone, since its delete handler must still see them.
    pub(crate) fn enqueue(
        &mut self,
        author: HandlerIndex,
        mut changes: Changes,
        generation: Option<i64>,
    ) {
        set_generation(&mut changes.patches, generation);
        let mut result = StatusDelivery::new(author, true);
        let mut status = StatusDelivery::new(author, false);
        let mut edit = EditDelivery::new(author);
        let mut status_patches = Vec::new();
        for patch in changes.patches {
            match patch {
                Patch::Status(change) => status_patches.push(change),
                Patch::Object(Value::Object(mut members)) => {
                    if let Some(change) = members.remove("status") {
                        status_patches.push(StatusPatch::Merge(change, Vec::new()));
                    }
                    if !members.is_empty() {
                        edit.add(members.into());
                    }
                }
                // `Edit::merge` fails the attempt for anything but a map.
                Patch::Object(_) => {}
            }
        }
        for change in status_patches {
            if let StatusPatch::SetCondition(condition) = &change {
                if let Err(why) = condition.check() {
                    self.refuse_condition(author, &why);
                    continue;
                }
                if !edit.patches.is_empty() {
                    edit.conditions.push(change.clone());
                }
            }
            // What an `Edit` sets must not count as part of the result, or it would go when the next
            // result omits it. Conditions are exempt from that, and can share the result's write.
            let is_result = matches!(change, StatusPatch::Own(_));
            if is_result || (change.is_for_conditions() && !result.patches.is_empty()) {
                result.add(change);
            } else {
                status.add(change);
            }
        }
        // The `Edit` comes after the result, and wins where the two differ.
        let target = self.target_of_merges();
        result.yield_to(&status.patches, &target);
        for mut delivery in [result, status] {
            if !delivery.patches.is_empty() {
                delivery.secret_members.clone_from(&changes.secret_members);
                self.take_over_conditions(&delivery);
                self.keep_repeated_fields(&delivery);
                self.memory.outbox.push_status(delivery, &target);
            }
        }
        if !edit.patches.is_empty() {
            self.memory.outbox.push_edit(edit);
        }
    }

    /// Turns the conditions in a reconciler's or a timer's result into patches of their own: one
    /// that sets those that it lists, and one that removes each type that it no longer lists.
    ///
    /// The list is shared with other writers, so the record notes which conditions are this handler's.
    pub(crate) fn split_off_result_conditions(
        &mut self,
        author: HandlerIndex,
        seen: &Object,
        changes: &mut Changes,
    ) {
        let Some(Patch::Status(StatusPatch::Own(result))) = changes.patches.first_mut() else {
            return;
        };
        if !result.covers_conditions() {
            return;
        }
        let listed = result.take_conditions();
        let name = &self.rules.handlers[author].name;
        let known = self.memory.handlers.record().conditions.as_ref();
        let before = known.and_then(|types| types.get(&**name)).cloned().unwrap_or_default();
        let mut own = before.clone();
        let mut omitted = before.clone();
        let mut patches = Vec::new();
        if let Some(mut listed) = listed {
            // A handler that returns the stored status with a few changes repeats other writers'
            // conditions. Those do not become its own, and may have changed since it saw them.
            listed.retain(|condition| {
                before.contains_key(type_of(condition)) || !is_echo(condition, seen)
            });
            for condition in &listed {
                omitted.remove(type_of(condition));
                self.add_own_condition(&mut own, condition);
            }
            patches.push(StatusPatch::MergeConditions(listed));
        }
        // An omitted type stays in the record until the condition is seen to have gone.
        patches.extend(
            omitted
                .into_iter()
                .map(|(kind, digests)| StatusPatch::WithdrawCondition(kind, digests)),
        );
        changes.patches.splice(1..1, patches.into_iter().map(Patch::Status));
        if own != before {
            self.note_condition_types(name, own);
        }
    }

    fn add_own_condition(&self, own: &mut OwnConditions, condition: &Value) {
        let kind = type_of(condition);
        let has_room = own.len() < MOST_CONDITION_TYPES || own.contains_key(kind);
        if !has_room || self.keeps_condition(kind) {
            return;
        }
        // If the new value is never written, the stored one must still go when the type is omitted.
        let stored = self.digest_of_stored_condition(kind);
        let digests = own.entry(kind.to_owned()).or_default();
        digests.retain(|digest| Some(*digest) == stored);
        let new = conditions::digest_of(condition);
        if !digests.contains(&new) {
            digests.push(new);
        }
    }

    fn digest_of_stored_condition(&self, kind: &str) -> Option<Digest> {
        conditions::find(self.object.part("status"), kind).map(conditions::digest_of)
    }

    /// Say a reconciler reports `Provisioned: False` until the create handler sets it to `True`. The
    /// condition is then no longer the reconciler's to remove.
    fn take_over_conditions(&mut self, delivery: &StatusDelivery) {
        let Some(known) = self.memory.handlers.record().conditions.clone() else { return };
        let author = &self.rules.handlers[delivery.author].name;
        for (name, before) in known.iter() {
            let mut own = before.clone();
            for change in &delivery.patches {
                let is_own_result = delivery.is_owned
                    && **author == **name
                    && matches!(change, StatusPatch::MergeConditions(_));
                if !is_own_result {
                    for kind in change.types_set() {
                        own.remove(kind);
                    }
                }
            }
            if own != *before {
                self.note_condition_types(name, own);
            }
        }
    }

    /// Once nothing is left to write, a condition that has gone, or that somebody else has changed,
    /// is no handler's any more.
    pub(super) fn forget_types_of_removed_conditions(&mut self) {
        let Some(known) = self.memory.handlers.record().conditions.clone() else { return };
        if !self.memory.outbox.shelf().is_empty() {
            return;
        }
        for (name, types) in known.iter() {
            let mut stored = types.clone();
            for (kind, digests) in &mut stored {
                let present = self.digest_of_stored_condition(kind);
                digests.retain(|digest| Some(*digest) == present);
            }
            stored.retain(|_, digests| !digests.is_empty());
            if stored != *types {
                self.note_condition_types(name, stored);
            }
        }
    }

    fn note_condition_types(&mut self, name: &str, own: OwnConditions) {
        let handlers = &mut self.memory.handlers;
        let mut types = handlers.record().conditions.as_deref().cloned().unwrap_or_default();
        if own.is_empty() {
            types.remove(name);
        } else {
            types.insert(name.into(), own);
        }
        handlers.record_mut().conditions =
            if types.is_empty() { None } else { Some(Arc::new(types)) };
        // To write the record takes `patch` on the object itself. On a Pod, say, that would be far
        // more than a handler that only reports a status should have.
        if self.rules.is_custom {
            handlers.need_record();
        }
    }
}
