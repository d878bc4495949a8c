//! Applies the result of a reconciler or a timer to the status, and removes the fields that the
//! same handler set earlier and now omits.
//!
//! Say a reconciler returns `problem: Some(..)` in one run, and `problem: None` in the next. The
//! stored `problem` must then go. But the same struct may have `id: None` because a create handler
//! fills in the id, and the stored `id` must stay. The two look alike in the result.
//!
//! `managedFields` tells the two cases apart. Each such handler writes under a field manager of its
//! own, whose *field set* (its `fieldsV1` tree) lists exactly the fields whose present values came
//! from that handler's results. The handler *owns* those fields, and only an owned field is
//! removed. That works after a restart too, and costs no request.
//!
//! A struct can have several owners. Say the create handler has returned `vm: {id, ip}`, and the
//! reconciler has changed `ip` and now omits `vm`. If only `ip` were removed, the struct would no
//! longer decode. So an omitted struct is removed only if the handler owns all of it. Single keys
//! are removed from an omitted value only if the schema shows that the value is a map.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::{CONDITIONS, OBSERVED_GENERATION, Target, Variant, take_conditions, variants};
use crate::json::patch;

/// The paths of the fields that stay when their owner omits them, because another handler has
/// returned the same value. They are grouped by that other handler: see `planner/writes/kept.rs`.
pub type KeptFields = BTreeMap<String, BTreeSet<Vec<String>>>;

/// The result of a reconciler or a timer. Applying it also removes the fields that the handler's
/// earlier results have set and that this result omits.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnedResult {
    /// The fields that the result sets, without its conditions.
    pub(super) fields: Value,
    /// The places in `fields` that are Rust enums.
    pub(super) variants: Vec<Variant>,
    /// The member of the status that the handler's option `status` puts the result under. If it is
    /// set, nothing outside that member is removed.
    pub(super) key: Option<String>,
    /// The result's conditions, until the planner takes them out. They share one list with other
    /// writers' conditions, so `managedFields` cannot tell whose each condition is.
    conditions: Option<Vec<Value>>,
}

impl OwnedResult {
    /// Wraps what a handler has returned. `result` is a map of status members: if there is a `key`,
    /// the caller has already put the returned value under it.
    pub fn new(mut result: Value, variants: Vec<Variant>, key: Option<&str>) -> Self {
        patch::drop_nulls(&mut result);
        let conditions = take_conditions(&mut result);
        Self { fields: result, variants, key: key.map(str::to_owned), conditions }
    }

    /// Whether the result speaks for the handler's conditions, so that a condition that it omits is
    /// withdrawn. It does not if it goes under another member of the status.
    pub(crate) fn covers_conditions(&self) -> bool {
        self.key.as_deref().is_none_or(|key| key == CONDITIONS)
    }

    pub(crate) fn take_conditions(&mut self) -> Option<Vec<Value>> {
        self.conditions.take()
    }

    /// Whether applying the result is no more than merging its fields.
    pub(super) fn only_merges(&self, status: &Value, target: &Target<'_>) -> bool {
        let has_enums = !self.variants.is_empty() || target.schema.is_some();
        // Merging no fields into an absent status would make an empty one.
        !has_enums && self.has_fields() && self.removals(status, target).is_none()
    }

    pub(super) fn apply(&self, status: &mut Value, target: &Target<'_>) {
        if let Some(removals) = self.removals(status, target) {
            patch::merge(status, &removals);
        }
        if self.has_fields() {
            variants::displace(status, &self.fields, &self.variants, target.schema);
            patch::merge(status, &self.fields);
        }
    }

    fn has_fields(&self) -> bool {
        patch::members(&self.fields).next().is_some()
    }

    /// The merge patch that removes what earlier results have set and this result omits.
    fn removals(&self, status: &Value, target: &Target<'_>) -> Option<Value> {
        let schema = target.schema.unwrap_or(&Value::Null);
        let mut search = Omissions { kept: target.kept, path: Vec::new() };
        let mut removals = search.in_map(status, target.owned?, &self.fields, schema);
        removals.retain(|member, _| {
            let is_shared =
                member == CONDITIONS || (target.has_kstatus && member == OBSERVED_GENERATION);
            !is_shared && self.key.as_ref().is_none_or(|key| key == member)
        });
        patch::non_empty(removals)
    }
}

/// The state of one search for the fields that a result omits.
struct Omissions<'a> {
    kept: Option<&'a KeptFields>,
    /// The keys that lead to the value that is being searched.
    path: Vec<&'a str>,
}

impl<'a> Omissions<'a> {
    /// The removals of those members of the map `stored` that the field set `owned` lists and that
    /// `returned` lacks.
    fn in_map(
        &mut self,
        stored: &'a Value,
        owned: &Value,
        returned: &Value,
        schema: &Value,
    ) -> Map<String, Value> {
        let mut removals = Map::new();
        for (key, value) in patch::members(stored) {
            // Skip a member that the result replaces whole, which is any returned value other than
            // a map that is merged into a stored map.
            let is_merged = value.is_object() && returned[key].is_object();
            if !is_merged && !returned[key].is_null() {
                continue;
            }
            let Some(owned) = set_of_member(owned, key) else { continue };
            let schema = schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
            self.path.push(key);
            if let Some(removal) = self.in_member(value, owned, &returned[key], schema) {
                removals.insert(key.clone(), removal);
            }
            self.path.pop();
        }
        removals
    }

    /// What to remove from one member that the handler owns at least in part: null for the whole
    /// member, a merge patch for some of its keys, or `None` for nothing.
    fn in_member(
        &mut self,
        stored: &'a Value,
        owned: &Value,
        returned: &Value,
        schema: &Value,
    ) -> Option<Value> {
        if self.is_kept() {
            return None;
        }
        let members = match stored {
            Value::Object(members) => members,
            // A merge patch cannot remove single items, so a list that others have added to stays.
            Value::Array(items) if !owns_all(items, owned) => return None,
            _ => return Some(Value::Null),
        };
        let removals = self.in_map(stored, owned, returned, schema);
        let becomes_empty = members.keys().all(|key| removals.get(key) == Some(&Value::Null));
        if returned.is_null() && becomes_empty {
            Some(Value::Null)
        } else if returned.is_object() || schema["additionalProperties"].is_object() {
            patch::non_empty(removals)
        } else {
            // An omitted struct that cannot go whole stays whole, or it might no longer decode.
            None
        }
    }

    /// Whether the value at the current path is one of the `KeptFields`.
    fn is_kept(&self) -> bool {
        let mut paths = self.kept.into_iter().flat_map(BTreeMap::values).flatten();
        paths.any(|path| *path == self.path)
    }
}

/// The part of the field set `owned` that is about one member. There, `f:size` stands for `size`.
fn set_of_member<'a>(owned: &'a Value, key: &str) -> Option<&'a Value> {
    if is_owned_whole(owned) { Some(owned) } else { owned.get(format!("f:{key}")) }
}

/// Whether the field set `owned` stands for all of a value, which an empty field set does: an
/// atomic map or list has one owner. If the handler only created a map whose keys belong to others,
/// `object/writers.rs` has added the key `.`, so that the field set is not empty.
fn is_owned_whole(owned: &Value) -> bool {
    owned.as_object().is_some_and(Map::is_empty)
}

/// Whether the field set `owned` has the field at `path`, or a part of it.
pub(crate) fn owns(owned: &Value, path: &[impl AsRef<str>]) -> bool {
    path.iter().try_fold(owned, |set, key| set_of_member(set, key.as_ref())).is_some()
}

/// Whether the field set `owned` has every item of a list. For a list of the type `map` or `set`,
/// the field set has one key for each owned item, and the key `.` for the list itself.
fn owns_all(items: &[Value], owned: &Value) -> bool {
    let owned_items = patch::members(owned).filter(|(key, _)| *key != ".").count();
    is_owned_whole(owned) || owned_items == items.len()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn after(mut status: Value, owned: Value, result: Value, key: Option<&str>) -> Value {
        let target = Target { owned: Some(&owned), ..Target::default() };
        OwnedResult::new(result, Vec::new(), key).apply(&mut status, &target);
        status
    }

    #[test]
    fn what_the_handler_set_and_now_omits_goes_and_what_others_set_stays() {
        let status = json!({"id": 7, "problem": "x", "members": {"a": 1, "b": 2, "theirs": 3}});
        let owned = json!({"f:problem": {}, "f:members": {".": {}, "f:a": {}, "f:b": {}}});
        let result = json!({"id": null, "problem": null, "members": {"a": 1}});
        assert_eq!(
            after(status, owned, result, None),
            json!({"id": 7, "members": {"a": 1, "theirs": 3}})
        );
    }

    #[test]
    fn an_omitted_struct_goes_whole_or_stays_whole() {
        let status =
            json!({"ours": {"a": {"b": 1}}, "shared": {"a": 1, "b": 2}, "taken": {"a": 1}});
        let owned =
            json!({"f:ours": {"f:a": {"f:b": {}}}, "f:shared": {"f:a": {}}, "f:taken": {".": {}}});
        assert_eq!(
            after(status, owned, json!({}), None),
            json!({"shared": {"a": 1, "b": 2}, "taken": {"a": 1}})
        );
    }

    #[test]
    fn conditions_and_lists_that_others_have_added_to_stay() {
        let status = json!({"atomic": [1], "keyed": [{"n": 1}, {"n": 2}], "conditions": []});
        let owned = json!({"f:atomic": {}, "f:keyed": {"k:{\"n\":1}": {}}, "f:conditions": {}});
        assert_eq!(
            after(status, owned, json!({}), None),
            json!({"keyed": [{"n": 1}, {"n": 2}], "conditions": []})
        );
    }

    #[test]
    fn a_result_under_a_key_says_nothing_about_other_members() {
        let owned = json!({"f:a": {}, "f:b": {}});
        let status = after(json!({"a": 1, "b": 2}), owned, json!({"a": null}), Some("a"));
        assert_eq!(status, json!({"b": 2}));
    }
}
