//! What a handler's result and its `Edit` do to an object, and to its status in particular.
//!
//! A handler does not write its object itself. What it returns, and what it asks of its `Edit`,
//! become a list of [`Patch`]es. Just before a write, the planner applies those to the object's
//! newest state, and sends the difference.
//!
//! A plain merge patch would not do for the status, which several handlers and the SDK share. It
//! would replace the whole list of conditions, and would leave the fields of an enum's old variant
//! beside those of the new variant. So a [`StatusPatch`] says what is meant, and not what to send.

pub mod conditions;
mod ownership;
mod renamed;
mod variants;

use std::borrow::Cow;

use serde_json::{Map, Value};

pub(crate) use self::ownership::owns;
pub use self::{
    conditions::Condition,
    ownership::{KeptFields, OwnedResult},
    variants::{Variant, variants_in},
};
pub use crate::syntax::condition::{CONDITIONS, OBSERVED_GENERATION};
use crate::{
    json::{digest::Digest, patch},
    time::Time,
};

/// One change that a handler asks for.
#[derive(Clone, Debug, PartialEq)]
pub enum Patch {
    /// A merge patch for the whole object.
    Object(Value),
    /// A change of `.status`.
    Status(StatusPatch),
}

/// One change of `.status`.
///
/// By default, the result of a reconciler or a timer is an [`OwnedResult`], and any other handler's
/// result is merged into the status: see [`Self::merging`]. The handler's option `replace`
/// overrides that. With `replace = false` the result is always merged, and with `replace` each of
/// its fields replaces the stored field whole: see [`Self::replacing_all`].
#[derive(Clone, Debug, PartialEq)]
pub enum StatusPatch {
    /// A merge patch, and the places in it that are Rust enums.
    Merge(Value, Vec<Variant>),
    /// Removes the old variant of an enum that is flattened into the status. The strings are the
    /// keys that a result sets. If they make up one variant, the keys of the other variants go.
    Displace(Vec<String>),
    /// Replaces the field with this key whole. A null removes the field.
    Replace(String, Value),
    /// A reconciler's or a timer's result. Fields that it set before and now omits are removed.
    Own(OwnedResult),
    /// The conditions of a result. Each replaces only the condition of its own type.
    MergeConditions(Vec<Value>),
    /// Sets one condition.
    SetCondition(Condition),
    /// Removes the condition of this type.
    RemoveCondition(String),
    /// Removes the condition of this type, if the digest of its status and reason is in this list.
    /// So a condition that somebody else has set since then stays.
    WithdrawCondition(String, Vec<Digest>),
    /// Sets `observedGeneration` for this generation of the object. `None` removes the field.
    Observe(Option<i64>),
}

/// What a [`StatusPatch`] needs to know about the object that it is applied to.
#[derive(Clone, Copy, Default)]
pub struct Target<'a> {
    /// The status as the API server has it, before any of the patches.
    pub stored: Option<&'a Value>,
    /// The status's schema, if the operator has the CRD.
    pub schema: Option<&'a Value>,
    /// The status fields that this handler's earlier results have set, as a *field set*: the
    /// `fieldsV1` tree of `managedFields`. See [`OwnedResult`].
    pub owned: Option<&'a Value>,
    /// The fields in `owned` that are not removed when a result omits them, because another handler
    /// has returned the same value.
    pub kept: Option<&'a KeptFields>,
    /// Whether the kind follows kstatus. The SDK then writes `observedGeneration` itself, and the
    /// field stays when a result omits it.
    pub has_kstatus: bool,
    /// The object's `metadata.generation`.
    pub generation: Option<i64>,
    /// The write of the status will itself raise the generation. That is so for a CRD without a
    /// status subresource.
    pub raises_generation: bool,
    /// The `lastTransitionTime` for a condition that changes.
    pub now: Time,
}

impl Target<'_> {
    /// The `observedGeneration` to store for a handler that saw the generation `seen`.
    fn observed_generation(&self, seen: Option<i64>) -> Option<i64> {
        let seen = seen?;
        // The handler saw the current generation, but this write will raise it by one. Store the
        // raised generation, or the status would look out of date as soon as it is written.
        if self.raises_generation && self.generation == Some(seen) {
            return Some(seen.saturating_add(1));
        }
        Some(seen)
    }
}

impl StatusPatch {
    /// The patches that merge a handler's result into the status. A null in the result, which is a
    /// `None` in Rust, leaves the stored field alone.
    pub fn merging(mut result: Value, variants: Vec<Variant>) -> impl Iterator<Item = Self> {
        patch::drop_nulls(&mut result);
        let conditions = take_conditions(&mut result).map(Self::MergeConditions);
        let has_other_fields = patch::members(&result).next().is_some();
        let merge = if has_other_fields { Some(Self::Merge(result, variants)) } else { None };
        merge.into_iter().chain(conditions)
    }

    /// Moves the conditions of a [`Self::Merge`] into a patch of their own. Inside the merge patch,
    /// their list would erase other writers' conditions.
    pub(crate) fn split_off_conditions(&mut self) -> Option<Self> {
        let Self::Merge(change, _) = self else { return None };
        take_conditions(change).map(Self::MergeConditions)
    }

    /// The patches for the result of a handler with the option `replace`.
    pub fn replacing_all(result: Map<String, Value>) -> impl Iterator<Item = Self> {
        let set_fields = result.iter().filter(|(_, value)| !value.is_null());
        let displace = Self::Displace(set_fields.map(|(key, _)| key.clone()).collect());
        let fields = result.into_iter().filter_map(|(key, value)| Self::replacing(key, value));
        std::iter::once(displace).chain(fields)
    }

    /// The patch that replaces one field of the status. A null removes the field, except that
    /// `conditions` and `observedGeneration` are shared with other writers: a null leaves those
    /// alone, and gives no patch.
    pub fn replacing(key: String, mut value: Value) -> Option<Self> {
        patch::drop_nulls(&mut value);
        match (key.as_str(), value) {
            (CONDITIONS | OBSERVED_GENERATION, Value::Null) => None,
            (CONDITIONS, Value::Array(conditions)) => Some(Self::MergeConditions(conditions)),
            (_, value) => Some(Self::Replace(key, value)),
        }
    }

    /// Applies the patch to `status`, which is null if the object has none.
    pub fn apply(&self, status: &mut Value, target: &Target<'_>) {
        match &*self.with_names_of(status, target.schema) {
            Self::Merge(change, variants) => {
                variants::displace(status, change, variants, target.schema);
                patch::merge(status, change);
            }
            Self::Displace(keys) => {
                // Only the keys matter here, so any value other than null will do.
                let change: Value = keys.iter().map(|key| (key, true)).collect();
                variants::displace(status, &change, &[], target.schema);
            }
            Self::Replace(key, value) => set_member(status, key, value.clone()),
            Self::Own(result) => result.apply(status, target),
            Self::MergeConditions(list) => conditions::set_all(status, list, target),
            Self::SetCondition(condition) => {
                conditions::set(status, condition.to_json(target), target);
            }
            Self::RemoveCondition(kind) => conditions::remove(status, kind),
            Self::WithdrawCondition(kind, digests) => conditions::withdraw(status, kind, digests),
            Self::Observe(generation) => {
                let observed = target.observed_generation(*generation);
                set_member(status, OBSERVED_GENERATION, observed.into());
            }
        }
    }

    /// Whether this patch overwrites all that `earlier` does, so that `earlier` need not be
    /// applied. Both patches must come from the same handler.
    pub(crate) fn supersedes(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Replace(key, _), Self::Replace(earlier_key, _)) => key == earlier_key,
            (Self::Own(result), Self::Own(earlier)) => result.key == earlier.key,
            (Self::MergeConditions(list), Self::MergeConditions(earlier)) => {
                earlier.iter().all(|old| list.iter().any(|new| new["type"] == old["type"]))
            }
            (Self::Displace(keys), Self::Displace(earlier_keys)) => keys == earlier_keys,
            // A withdrawal removes the condition only if its digest matches. It may do nothing, so
            // the earlier patch must still be applied.
            (Self::WithdrawCondition(..), Self::SetCondition(_) | Self::RemoveCondition(_)) => {
                false
            }
            _ => self.condition_type().is_some_and(|kind| earlier.condition_type() == Some(kind)),
        }
    }

    /// Takes the changes that this patch contradicts out of `earlier`, a merge patch for the status.
    pub(crate) fn remove_contradicted_from(&self, earlier: &mut Value, target: &Target<'_>) {
        match self {
            Self::Merge(change, variants)
            | Self::Own(OwnedResult { fields: change, variants, .. }) => {
                drop_displaced(earlier, change, variants, target);
                patch::drop_contradicted(earlier, change);
            }
            Self::Replace(key, value) if !patch::same(&earlier[key], value) => {
                set_member(earlier, key, Value::Null);
            }
            _ => {}
        }
    }

    /// Like [`Self::supersedes`], for an `earlier` patch of another handler. The rules differ because
    /// a reconciler's result takes the place of its own last result, but not of another handler's.
    pub(crate) fn supersedes_another_handlers(&self, earlier: &Self) -> bool {
        let Self::Replace(key, value) = earlier else {
            return self.is_for_conditions() && self.supersedes(earlier);
        };
        // A map that is merged into the earlier map leaves that map's other keys, so the earlier
        // patch is still needed. Any other new value overwrites the earlier value.
        let is_replaced = |new: &Value| {
            matches!(self, Self::Replace(..)) || !new.is_object() || !value.is_object()
        };
        self.members().iter().any(|(member, new)| member == key && is_replaced(new))
    }

    /// The merge patch in this patch, if it has one.
    pub(crate) fn merge_patch_mut(&mut self) -> Option<&mut Value> {
        match self {
            Self::Merge(change, _) | Self::Own(OwnedResult { fields: change, .. }) => Some(change),
            _ => None,
        }
    }

    /// The top-level members of the status that this patch gives a value, each with that value.
    pub(crate) fn members(&self) -> Vec<(&str, Cow<'_, Value>)> {
        match self {
            Self::Merge(change, _) | Self::Own(OwnedResult { fields: change, .. }) => {
                members_of(change)
            }
            Self::Replace(key, value) => vec![(key, Cow::Borrowed(value))],
            Self::MergeConditions(list) => vec![(CONDITIONS, Cow::Owned(list.clone().into()))],
            _ => Vec::new(),
        }
    }

    /// Whether this patch changes nothing but `conditions`.
    pub(crate) fn is_for_conditions(&self) -> bool {
        matches!(self, Self::MergeConditions(_)) || self.condition_type().is_some()
    }

    /// The type of the one condition that this patch sets or removes, if it is such a patch.
    pub(crate) fn condition_type(&self) -> Option<&str> {
        match self {
            Self::SetCondition(condition) => Some(&condition.kind),
            Self::RemoveCondition(kind) | Self::WithdrawCondition(kind, _) => Some(kind),
            _ => None,
        }
    }

    /// The types of the conditions that this patch sets.
    pub(crate) fn types_set(&self) -> Vec<&str> {
        match self {
            Self::SetCondition(condition) => vec![&condition.kind],
            Self::MergeConditions(list) => {
                list.iter().filter_map(|condition| condition["type"].as_str()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// This patch as a merge patch for the status, given the status before and after it is applied.
    fn to_merge_patch(&self, before: &Value, after: &Value) -> Option<Value> {
        let effect = patch::between(before, after);
        // What the handler asked for is included even where it has no effect on this status. For
        // example, a null stays in the patch although there is nothing to remove.
        let requested = match self {
            Self::Merge(change, _) => change.clone(),
            Self::Replace(key, value) => patch::under(key, value.clone()),
            _ => return effect,
        };
        match effect {
            Some(effect) => Some(patch::compose(&requested, &effect).unwrap_or(effect)),
            None => Some(requested),
        }
    }
}

/// Takes out of the merge patch `earlier` the fields of each enum for which `change` has another
/// variant. Say `earlier` sets `phase.Failed` and `change` sets `phase.Running`: the patches have
/// no leaf in common, but only one of the variants can be stored.
fn drop_displaced(earlier: &mut Value, change: &Value, variants: &[Variant], target: &Target<'_>) {
    if variants.is_empty() && target.schema.is_none() {
        return;
    }
    let mut before = target.stored.cloned().unwrap_or_default();
    patch::merge(&mut before, earlier);
    let mut after = before.clone();
    variants::displace(&mut after, change, variants, target.schema);
    if let Some(removals) = patch::between(&before, &after) {
        patch::drop_contradicted(earlier, &removals);
    }
}

fn members_of(change: &Value) -> Vec<(&str, Cow<'_, Value>)> {
    patch::members(change).map(|(key, value)| (&**key, Cow::Borrowed(value))).collect()
}

/// The merge patch that `patches` amount to on the stored status; `None` if they change nothing.
pub(crate) fn effect_of(patches: &[StatusPatch], target: &Target<'_>) -> Option<Value> {
    let stored = target.stored.unwrap_or(&Value::Null);
    // A shortcut for the usual case, one result with no enum, which needs no copy of the status.
    match patches {
        [StatusPatch::Merge(change, variants)]
            if variants.is_empty() && target.schema.is_none() =>
        {
            return patch::effective(stored, change);
        }
        [StatusPatch::Own(result)] if result.only_merges(stored, target) => {
            return patch::effective(stored, &result.fields);
        }
        _ => {}
    }
    let mut wanted = stored.clone();
    for patch in patches {
        patch.apply(&mut wanted, target);
    }
    patch::between(stored, &wanted)
}

/// The conditions that `patches` set, as a JSON list to store in the record until the status can be
/// written. A condition from `SetCondition` gets no `lastTransitionTime` yet.
pub(crate) fn conditions_set_by(patches: &[StatusPatch], generation: Option<i64>) -> Value {
    let mut list = Vec::new();
    for patch in patches {
        match patch {
            StatusPatch::MergeConditions(conditions) => list.extend_from_slice(conditions),
            StatusPatch::SetCondition(condition) => {
                let mut condition = condition.to_json(&Target { generation, ..Target::default() });
                set_member(&mut condition, conditions::TRANSITION_TIME, Value::Null);
                list.push(condition);
            }
            _ => {}
        }
    }
    list.into()
}

/// Reads back a result that was stored in the record because the API server had not stored it in
/// the status yet. Returns the merge patch without its conditions, and the patches that set the
/// conditions. A condition that has no `lastTransitionTime` gets `now`.
pub(crate) fn from_record(mut change: Value, now: Time) -> (Value, Vec<StatusPatch>) {
    let Some(mut list) = take_conditions(&mut change) else { return (change, Vec::new()) };
    for condition in &mut list {
        if condition[conditions::TRANSITION_TIME].is_null() {
            set_member(condition, conditions::TRANSITION_TIME, now.to_string().into());
        }
    }
    (change, vec![StatusPatch::MergeConditions(list)])
}

/// Removes the conditions from a merge patch for the status, and returns them. A null is removed
/// too: it is a `None` in the user's status type, and must not erase other writers' conditions.
fn take_conditions(change: &mut Value) -> Option<Vec<Value>> {
    let fields = change.as_object_mut()?;
    let list = match fields.get_mut(CONDITIONS)? {
        Value::Null => None,
        Value::Array(list) if list.iter().all(|item| item["type"].is_string()) => {
            Some(std::mem::take(list))
        }
        // This status has a field of that name, which does not hold Kubernetes' conditions.
        _ => return None,
    };
    fields.remove(CONDITIONS);
    list
}

impl Patch {
    /// The top-level members of the status that this patch gives a value, each with that value.
    pub fn status_members(&self) -> Vec<(&str, Cow<'_, Value>)> {
        match self {
            Self::Status(change) => change.members(),
            Self::Object(change) => members_of(&change["status"]),
        }
    }

    /// Applies the patch to a whole object.
    pub fn apply(&self, object: &mut Value, target: &Target<'_>) {
        match self {
            Self::Object(change) => patch::merge(object, change),
            Self::Status(change) => {
                let mut status = object["status"].clone();
                change.apply(&mut status, target);
                set_member(object, "status", status);
            }
        }
    }

    /// The same changes as plain merge patches for `object`, in order. A condition that Kubernetes
    /// would refuse is left out.
    pub fn to_merge_patches(patches: &[Self], object: &Value, now: Time) -> Vec<Value> {
        let generation = object["metadata"]["generation"].as_i64();
        let target = Target { stored: object.get("status"), generation, now, ..Target::default() };
        let mut patched = object.clone();
        let mut merge_patches = Vec::new();
        for change in patches {
            if change.sets_invalid_condition() {
                continue;
            }
            let status_before = patched["status"].clone();
            change.apply(&mut patched, &target);
            match change {
                Self::Object(change) => merge_patches.push(change.clone()),
                Self::Status(change) => {
                    if let Some(merge) = change.to_merge_patch(&status_before, &patched["status"]) {
                        merge_patches.push(patch::under("status", merge));
                    }
                }
            }
        }
        merge_patches
    }

    fn sets_invalid_condition(&self) -> bool {
        match self {
            Self::Status(StatusPatch::SetCondition(condition)) => condition.check().is_err(),
            _ => false,
        }
    }
}

/// Ties the conditions among `patches` to the generation that their handler saw. The object may
/// have a newer generation by the time that they are written.
pub(crate) fn set_generation(patches: &mut [Patch], generation: Option<i64>) {
    for patch in patches {
        if let Patch::Status(StatusPatch::SetCondition(condition)) = patch {
            condition.generation = generation;
        }
    }
}

/// Sets `key` in the map `parent`, or removes the key if `value` is null. To set a key, a `parent`
/// that is not a map is replaced by one.
pub fn set_member(parent: &mut Value, key: &str, value: Value) {
    match (parent.as_object_mut(), value) {
        (Some(members), Value::Null) => {
            members.remove(key);
        }
        (Some(members), value) => {
            members.insert(key.into(), value);
        }
        (None, Value::Null) => {}
        (None, value) => *parent = patch::under(key, value),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(stored: Value, patches: impl IntoIterator<Item = StatusPatch>) -> Value {
        let mut status = stored.clone();
        for patch in patches {
            patch.apply(&mut status, &Target { stored: Some(&stored), ..Target::default() });
        }
        status
    }

    #[test]
    fn replacing_spares_conditions_and_the_observed_generation() {
        let stored = json!({
            "a": {"x": 1, "y": 2}, "b": 1, "other": 1,
            "observedGeneration": 3, "conditions": [{"type": "A"}],
        });
        let result = json!({
            "a": {"y": 3, "z": null}, "b": null,
            "observedGeneration": null, "conditions": [{"type": "B"}],
        });
        let patches = patch::members(&result)
            .filter_map(|(key, value)| StatusPatch::replacing(key.clone(), value.clone()));
        assert_eq!(
            applied(stored, patches),
            json!({
                "a": {"y": 3}, "other": 1,
                "observedGeneration": 3, "conditions": [{"type": "A"}, {"type": "B"}],
            })
        );
    }

    #[test]
    fn replacing_displaces_a_flattened_variant() {
        let branches = json!([{"required": ["Old"]}, {"required": ["New"]}]);
        let negated = json!([{"not": branches[0]}, {"not": branches[1]}]);
        for schema in [json!({"oneOf": branches}), json!({"not": {"allOf": negated}})] {
            let mut status = json!({"Old": 1, "other": 1});
            for patch in StatusPatch::replacing_all(Map::from_iter([("New".into(), 2.into())])) {
                patch.apply(&mut status, &Target { schema: Some(&schema), ..Target::default() });
            }
            assert_eq!(status, json!({"New": 2, "other": 1}));
        }
    }

    /// What becomes of the conditions `Ready` and `Other` when a handler returns `listed`.
    fn conditions_after(listed: Value) -> Value {
        let stored = json!({"conditions": [{"type": "Ready"}, {"type": "Other"}]});
        let patches = StatusPatch::merging(json!({"conditions": listed}), Vec::new());
        applied(stored, patches)["conditions"].take()
    }

    #[test]
    fn a_list_of_conditions_erases_no_other_type() {
        assert_eq!(conditions_after(json!([])), json!([{"type": "Ready"}, {"type": "Other"}]));
        assert_eq!(
            conditions_after(json!([{"type": "New"}])),
            json!([{"type": "Ready"}, {"type": "Other"}, {"type": "New"}])
        );
    }

    #[test]
    fn an_empty_list_is_stored_if_there_is_none_since_the_status_type_may_require_it() {
        let patches = StatusPatch::merging(json!({"conditions": []}), Vec::new());
        assert_eq!(applied(json!({}), patches), json!({"conditions": []}));
    }

    #[test]
    fn a_null_for_the_conditions_is_taken_out_of_an_edit() {
        let mut edit = StatusPatch::Merge(json!({"a": null, "conditions": null}), Vec::new());
        assert_eq!(edit.split_off_conditions(), None);
        assert_eq!(edit, StatusPatch::Merge(json!({"a": null}), Vec::new()));
    }
}
