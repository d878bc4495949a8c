//! What a handler's result and its `Edit` do to an object, and to its status in particular.

pub mod conditions;
mod variants;

use serde_json::{Map, Value};

use crate::{json::patch, time::Time};

pub use self::{
    conditions::Condition,
    variants::{Variant, variants_in},
};

/// The status's list of conditions.
pub const CONDITIONS: &str = "conditions";
/// The generation that a status speaks of.
pub const OBSERVED_GENERATION: &str = "observedGeneration";

/// One change that a handler asks for.
#[derive(Clone, Debug, PartialEq)]
pub enum Patch {
    /// A merge patch for the whole object.
    Object(Value),
    /// A change of `.status`.
    Status(StatusPatch),
}

/// One change of `.status`.
#[derive(Clone, Debug, PartialEq)]
pub enum StatusPatch {
    /// A merge patch, and the enums in it.
    Merge(Value, Vec<Variant>),
    /// Removes the top-level members of other variants than the one that has these members.
    Displace(Vec<String>),
    /// Replaces one member whole. A null removes it.
    Replace(String, Value),
    /// A result's conditions. They replace the list, except for those that the SDK keeps.
    ReplaceConditions(Vec<Value>),
    /// A result's conditions under `replace`. Each touches only its own type.
    MergeConditions(Vec<Value>),
    /// Sets one condition.
    SetCondition(Condition),
    /// Removes the condition of this type.
    RemoveCondition(String),
    /// Sets `observedGeneration`.
    Observe(Option<i64>),
}

/// What a [`StatusPatch`] is applied to.
#[derive(Clone, Copy, Default)]
pub struct Target<'a> {
    /// The status as the server has it.
    pub stored: Option<&'a Value>,
    /// The status's schema, if the operator has the CRD.
    pub schema: Option<&'a Value>,
    /// The types of the conditions that the SDK keeps.
    pub kept: &'a [&'a str],
    /// The object's generation.
    pub generation: Option<i64>,
    /// The write itself raises the generation, as it does without a status subresource.
    pub raises_generation: bool,
    /// The time of a transition.
    pub now: Time,
}

impl Target<'_> {
    /// What to store for a generation that was observed.
    fn observed(&self, generation: Option<i64>) -> Option<i64> {
        let is_raised = self.raises_generation && generation == self.generation;
        generation.map(|generation| generation.saturating_add(is_raised.into()))
    }
}

impl StatusPatch {
    /// The patches for a result that is merged.
    pub fn merging(mut result: Value, variants: Vec<Variant>) -> impl Iterator<Item = Self> {
        patch::drop_nulls(&mut result);
        let mut rest = Self::Merge(result, variants);
        let conditions = rest.split_off_conditions();
        let is_empty =
            matches!(&rest, Self::Merge(rest, _) if patch::members(rest).next().is_none());
        (!is_empty).then_some(rest).into_iter().chain(conditions)
    }

    /// Takes a list of conditions out of a merge patch, which would erase those that the SDK keeps.
    pub(crate) fn split_off_conditions(&mut self) -> Option<Self> {
        let Self::Merge(Value::Object(members), _) = self else { return None };
        let conditions = std::mem::take(members.get_mut(CONDITIONS)?.as_array_mut()?);
        members.remove(CONDITIONS);
        Some(Self::ReplaceConditions(conditions))
    }

    /// The patches for a result under `replace`.
    pub fn replacing_all(result: Map<String, Value>) -> impl Iterator<Item = Self> {
        let set = result.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.clone());
        let displace = Self::Displace(set.collect());
        [displace]
            .into_iter()
            .chain(result.into_iter().filter_map(|(key, value)| Self::replacing(key, value)))
    }

    /// The patch for one member of a result under `replace`, if it changes anything.
    pub fn replacing(key: String, mut value: Value) -> Option<Self> {
        patch::drop_nulls(&mut value);
        match (&*key, value) {
            (CONDITIONS | OBSERVED_GENERATION, Value::Null) => None,
            (CONDITIONS, Value::Array(conditions)) => Some(Self::MergeConditions(conditions)),
            (_, value) => Some(Self::Replace(key, value)),
        }
    }

    /// Applies the patch to `status`, which is null if there is none.
    pub fn apply(&self, status: &mut Value, target: &Target<'_>) {
        match self {
            Self::Merge(change, variants) => {
                variants::displace(status, change, variants, target.schema);
                patch::merge(status, change);
            }
            Self::Displace(keys) => variants::displace(
                status,
                &keys.iter().map(|key| (key, true)).collect(),
                &[],
                target.schema,
            ),
            Self::Replace(key, value) => set_member(status, key, value.clone()),
            Self::ReplaceConditions(list) => conditions::replace_all(status, list, target),
            Self::MergeConditions(list) => {
                for condition in list {
                    conditions::set(status, condition.clone(), target);
                }
            }
            Self::SetCondition(condition) => {
                conditions::set(status, condition.to_json(target), target)
            }
            Self::RemoveCondition(kind) => conditions::remove(status, kind),
            Self::Observe(generation) => {
                set_member(status, OBSERVED_GENERATION, target.observed(*generation).into())
            }
        }
    }

    /// Whether `earlier` no longer matters once this is applied.
    pub(crate) fn supersedes(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Replace(key, _), Self::Replace(earlier, _)) => key == earlier,
            (Self::ReplaceConditions(list), Self::ReplaceConditions(_)) => !list.is_empty(),
            (Self::Displace(keys), Self::Displace(earlier)) => keys == earlier,
            _ => self.condition_type().is_some_and(|kind| earlier.condition_type() == Some(kind)),
        }
    }

    pub(crate) fn condition_type(&self) -> Option<&str> {
        match self {
            Self::SetCondition(condition) => Some(&condition.kind),
            Self::RemoveCondition(kind) => Some(kind),
            _ => None,
        }
    }
}

impl Patch {
    /// The message, if it sets a condition.
    pub fn condition_message(&mut self) -> Option<&mut String> {
        if let Self::Status(StatusPatch::SetCondition(condition)) = self {
            Some(&mut condition.message)
        } else {
            None
        }
    }

    /// Applies the patch to a whole object.
    pub fn apply(&self, object: &mut Value, target: &Target<'_>) {
        match self {
            Self::Object(change) => patch::merge(object, change),
            Self::Status(change) => {
                let mut status = object.get("status").cloned().unwrap_or_default();
                change.apply(&mut status, target);
                set_member(object, "status", status);
            }
        }
    }

    /// The same changes as merge patches for `object`, in order. An invalid condition is left out.
    pub fn to_merge_patches(patches: &[Self], object: &Value, now: Time) -> Vec<Value> {
        let generation = object["metadata"]["generation"].as_i64();
        let target = Target { stored: object.get("status"), generation, now, ..Target::default() };
        let mut state = object.clone();
        let as_merge = |change: &Self| {
            let before = state["status"].clone();
            change.apply(&mut state, &target);
            match change {
                Self::Object(change) => Some(change.clone()),
                Self::Status(change) => {
                    let effect = patch::between(&before, &state["status"]);
                    // The nulls are kept even where `object` has nothing to remove.
                    let asked = match change {
                        StatusPatch::Merge(change, _) => Some(change.clone()),
                        StatusPatch::Replace(key, value) => Some(patch::under(key, value.clone())),
                        _ => None,
                    };
                    let both = asked
                        .into_iter()
                        .chain(effect)
                        .reduce(|asked, effect| patch::compose(&asked, &effect).unwrap_or(effect));
                    both.map(|change| patch::under("status", change))
                }
            }
        };
        let is_valid = |change: &&Self| !matches!(change, Self::Status(StatusPatch::SetCondition(it)) if it.check().is_err());
        patches.iter().filter(is_valid).filter_map(as_merge).collect()
    }
}

/// Makes the conditions among `patches` speak of the generation that their handler saw.
pub(crate) fn set_generation(patches: &mut [Patch], generation: Option<i64>) {
    for patch in patches {
        if let Patch::Status(StatusPatch::SetCondition(condition)) = patch {
            condition.generation = generation;
        }
    }
}

/// Sets a member, or removes it for a null. A value that is not a map becomes one.
pub fn set_member(parent: &mut Value, key: &str, value: Value) {
    match (parent.as_object_mut(), value) {
        (Some(members), Value::Null) => _ = members.remove(key),
        (Some(members), value) => _ = members.insert(key.into(), value),
        (None, Value::Null) => {}
        (None, value) => *parent = Map::from_iter([(key.into(), value)]).into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(
        stored: Value,
        patches: impl IntoIterator<Item = StatusPatch>,
        kept: &[&str],
    ) -> Value {
        let mut status = stored.clone();
        for patch in patches {
            patch.apply(&mut status, &Target { stored: Some(&stored), kept, ..Target::default() });
        }
        status
    }

    #[test]
    fn replacing_spares_conditions_and_the_observed_generation() {
        let stored = json!({"a": {"x": 1, "y": 2}, "b": 1, "other": 1, "observedGeneration": 3, "conditions": [{"type": "A"}]});
        let result = json!({"a": {"y": 3, "z": null}, "b": null, "observedGeneration": null, "conditions": [{"type": "B"}]});
        let patches = patch::members(&result)
            .filter_map(|(key, value)| StatusPatch::replacing(key.clone(), value.clone()));
        assert_eq!(
            applied(stored, patches, &[]),
            json!({"a": {"y": 3}, "other": 1, "observedGeneration": 3, "conditions": [{"type": "A"}, {"type": "B"}]})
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

    #[test]
    fn a_merged_list_of_conditions_erases_only_what_the_sdk_does_not_keep() {
        let types = |listed: Value, kept| {
            let stored = json!({"conditions": [{"type": "Ready"}, {"type": "Other"}]});
            applied(stored, StatusPatch::merging(json!({"conditions": listed}), Vec::new()), kept)
                ["conditions"]
                .take()
        };
        assert_eq!(types(json!([]), &[]), json!([]));
        assert_eq!(types(json!([]), &["Ready"]), json!([{"type": "Ready"}, {"type": "Other"}]));
        assert_eq!(
            types(json!([{"type": "New"}]), &["Ready"]),
            json!([{"type": "New"}, {"type": "Ready"}])
        );
    }
}
