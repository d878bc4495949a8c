//! The status fields that a reconciler or a timer has set, and yet must not remove.
//!
//! Say a reconciler finds the id of a cloud resource first, and the create handler then returns the
//! same id. That changes nothing, so `managedFields` still gives the id to the reconciler, whose next
//! omission would remove it. So the record notes the path of each field that another handler has
//! repeated. The field is *kept* until its value changes, or until no result owns it.
//!
//! What a reconciler or a timer repeats is noted under its name, and its next result takes the place
//! of that note. What is merged is never taken back, and is noted under [`MERGED`].

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use crate::{
    json::{
        leaves::{for_each_leaf, value_at},
        patch,
    },
    object::Object,
    planner::{Planner, memory::StatusDelivery, run::STEP_LIMIT},
    status::{CONDITIONS, KeptFields, StatusPatch, owns},
};

/// No function has this name.
const MERGED: &str = "*";

type Paths = BTreeSet<Vec<String>>;

fn to_path(keys: &[&str]) -> Vec<String> {
    keys.iter().copied().map(str::to_owned).collect()
}

/// What a path takes in the record, with its quotes and commas.
fn size_of_path(path: &[String]) -> usize {
    2 + path.iter().map(|key| key.len() + 3).sum::<usize>()
}

/// If the paths are too many for the record, whole members of the status take their place.
fn within_limit(paths: Paths) -> Paths {
    if paths.iter().map(|path| size_of_path(path)).sum::<usize>() <= STEP_LIMIT {
        return paths;
    }
    let members: Paths = paths.into_iter().map(|path| path.into_iter().take(1).collect()).collect();
    let mut fitting = Paths::new();
    let mut bytes = 0;
    for member in members {
        bytes += size_of_path(&member);
        if bytes <= STEP_LIMIT {
            fitting.insert(member);
        }
    }
    fitting
}

impl Planner<'_> {
    /// Notes the stored values that `delivery` repeats, and that are another result's.
    pub(super) fn keep_repeated_fields(&mut self, delivery: &StatusDelivery) {
        if !delivery.is_owned {
            return self.keep_merged_fields(&delivery.patches);
        }
        let name = &self.rules.handlers[delivery.author].name;
        let own = self.object.fields_of_results(&self.rules.operator, name);
        let mut others: Vec<_> = self.object.fields_of_all_results().collect();
        others.retain(|fields| Some(*fields) != own);
        let repeated = self.repeated_by(&delivery.patches, &others);
        if !repeated.is_empty() || self.has_kept_fields() {
            self.change_kept(|kept| drop(kept.insert(name.to_string(), repeated)));
        }
    }

    /// The shelf is about to drop what is stored by now. A reconciler may have seen that laid over
    /// the object, and have stored it as part of its own result.
    pub(super) fn keep_shelved_fields(&mut self) {
        let merged = self.memory.outbox.shelf().iter().filter(|shelved| !shelved.is_owned);
        let patches: Vec<_> = merged.flat_map(|shelved| shelved.patches()).collect();
        self.keep_merged_fields(&patches);
    }

    fn keep_merged_fields(&mut self, patches: &[StatusPatch]) {
        let owners: Vec<_> = self.object.fields_of_all_results().collect();
        self.keep(self.repeated_by(patches, &owners));
    }

    fn keep(&mut self, paths: Paths) {
        if !paths.is_empty() {
            self.change_kept(|kept| kept.entry(MERGED.into()).or_default().extend(paths));
        }
    }

    /// The fields of the field sets `owners` to which `patches` give the values that are stored.
    fn repeated_by(&self, patches: &[StatusPatch], owners: &[&Value]) -> Paths {
        let mut paths = Paths::new();
        if owners.is_empty() {
            return paths;
        }
        let schema = self.rules.status_schema.as_ref();
        let patches: Vec<_> =
            patches.iter().map(|patch| patch.with_names_of(self.stored_status(), schema)).collect();
        for (member, value) in patches.iter().flat_map(|patch| patch.members()) {
            // The record has a member of its own for conditions.
            if member == CONDITIONS {
                continue;
            }
            for_each_leaf(&value, |inside, said| {
                let path = [&[member], inside].concat();
                let stored = value_at(self.stored_status(), &path);
                let is_repeated =
                    !said.is_object() && stored.is_some_and(|stored| patch::same(stored, said));
                if is_repeated && owners.iter().any(|fields| owns(fields, &path)) {
                    paths.insert(to_path(&path));
                }
            });
        }
        paths
    }

    /// A result has made this `change` of the status. Nobody has repeated the new values yet.
    pub(super) fn release_changed_fields(&mut self, change: &Value) {
        self.retain_kept(|_, path| value_at(change, path).is_none_or(Value::is_object));
    }

    /// Say the create handler has returned an atomic `vm: {id, ip}`, and the result of `name` has now
    /// changed `ip`. The server gives that result all of `vm`, although it has not set the id.
    pub(super) fn keep_rest_of_atomic_maps(&mut self, name: &str, change: &Value, before: &Object) {
        let Some(owned) = self.object.fields_of_results(&self.rules.operator, name) else { return };
        let owned_before = before.fields_of_results(&self.rules.operator, name);
        let status_before = before.part("status").unwrap_or(&Value::Null);
        let mut paths = Paths::new();
        for (member, _) in patch::members(change).filter(|(_, change)| change.is_object()) {
            for_each_leaf(&status_before[member], |inside, value| {
                let path = [&[member.as_str()], inside].concat();
                let is_unchanged = value_at(change, &path).is_none()
                    && value_at(self.stored_status(), &path) == Some(value);
                let was_owned = owned_before.is_some_and(|fields| owns(fields, &path));
                if is_unchanged && !was_owned && owns(owned, &path) {
                    paths.insert(to_path(&path));
                }
            });
        }
        self.keep(paths);
    }

    /// Drops the notes of fields that no result could remove, and those of functions that are gone.
    pub(super) fn release_unowned_fields(&mut self) {
        let object = self.object;
        let rules = self.rules;
        self.retain_kept(|name, path| {
            let is_said =
                name == MERGED || rules.indexed().any(|(_, handler)| *handler.name == *name);
            is_said && object.fields_of_all_results().any(|fields| owns(fields, path))
        });
    }

    fn has_kept_fields(&self) -> bool {
        self.memory.handlers.record().kept.is_some()
    }

    /// For `Edit::commit`: whether a committed value may depend on the record to outlast a crash.
    pub fn does_commit_need_the_record(&self) -> bool {
        self.memory.handlers.record().kept.as_ref().is_some_and(|kept| kept.contains_key(MERGED))
    }

    fn retain_kept(&mut self, stays: impl Fn(&str, &[String]) -> bool) {
        if !self.has_kept_fields() {
            return;
        }
        self.change_kept(|kept| {
            for (name, paths) in kept {
                paths.retain(|path| stays(name, path));
            }
        });
    }

    fn change_kept(&mut self, change: impl FnOnce(&mut KeptFields)) {
        let handlers = &mut self.memory.handlers;
        let mut kept = handlers.record().kept.as_deref().cloned().unwrap_or_default();
        change(&mut kept);
        kept.retain(|_, paths| !paths.is_empty());
        for paths in kept.values_mut() {
            *paths = within_limit(std::mem::take(paths));
        }
        handlers.record_mut().kept = if kept.is_empty() { None } else { Some(Arc::new(kept)) };
        // As with conditions, this is no reason to patch an object of a built-in kind.
        if self.rules.is_custom {
            handlers.need_record();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_of_keys_are_noted_as_their_member() {
        let paths = (0..5000).map(|number| to_path(&["ports", &number.to_string()])).collect();
        assert_eq!(within_limit(paths), Paths::from([to_path(&["ports"])]));
    }
}
