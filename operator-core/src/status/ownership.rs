//! The result of a reconciler or a timer, which is all that this handler has to say.
//!
//! Say a reconciler returns `problem: Some(..)` in one run, and `problem: None` in the next. The
//! stored `problem` must then go. But the same struct may have `id: None` because a create handler
//! fills in the id, and the stored `id` must stay. The two look alike in the result.
//!
//! The API server tells them apart. Each such handler writes under a field manager of its own, so
//! `managedFields` lists exactly the fields whose present values came from that handler's results.
//! A field goes only if it is listed there. That holds through a restart, and costs no request.
//!
//! Say the create handler has returned `vm: {id, ip}`, and the reconciler has changed `ip` and now
//! omits `vm`. Without `ip`, that struct would no longer decode. So an omitted value goes whole or
//! stays whole, unless the schema shows that it is a map, whose keys do not depend on each other.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::{CONDITIONS, OBSERVED_GENERATION, Target, Variant, take_conditions, variants};
use crate::json::patch;

/// The paths of the fields that no omission removes, by who has said their values. See
/// `planner/writes/kept.rs`.
pub type KeptFields = BTreeMap<String, BTreeSet<Vec<String>>>;

/// A result whose omissions count: see the top of this file.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnedResult {
    /// The fields that the result sets, without its conditions.
    pub(super) fields: Value,
    /// The places in `fields` that are Rust enums.
    pub(super) variants: Vec<Variant>,
    /// The option `status`. The result says nothing about the status outside this member.
    pub(super) key: Option<String>,
    /// The result's conditions, until the planner takes them out. They share one list with other
    /// writers' conditions, so `managedFields` cannot tell whose each condition is.
    conditions: Option<Vec<Value>>,
}

impl OwnedResult {
    /// `result` is a map with the members of the status, and so already under `key` if there is one.
    pub fn new(mut result: Value, variants: Vec<Variant>, key: Option<&str>) -> Self {
        patch::drop_nulls(&mut result);
        let conditions = take_conditions(&mut result);
        Self { fields: result, variants, key: key.map(str::to_owned), conditions }
    }

    /// Whether a condition that the result omits is one that the handler no longer reports.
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
            // Only a map is merged. Any other value that is returned replaces the stored one.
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

    /// The merge patch for one member that is owned, at least in part.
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
        let inside = self.in_map(stored, owned, returned, schema);
        let becomes_empty = members.keys().all(|key| inside.get(key) == Some(&Value::Null));
        if returned.is_null() && becomes_empty {
            Some(Value::Null)
        } else if returned.is_object() || schema["additionalProperties"].is_object() {
            patch::non_empty(inside)
        } else {
            None
        }
    }

    fn is_kept(&self) -> bool {
        let mut paths = self.kept.into_iter().flat_map(BTreeMap::values).flatten();
        paths.any(|path| *path == self.path)
    }
}

/// The part of the field set `owned` that is about one member. There, `f:size` stands for `size`.
fn set_of_member<'a>(owned: &'a Value, key: &str) -> Option<&'a Value> {
    if is_owned_whole(owned) { Some(owned) } else { owned.get(format!("f:{key}")) }
}

/// An atomic map or list has one owner, and its field set is empty. One in which only the items are
/// others' has the key `.`: see `object/writers.rs`.
fn is_owned_whole(owned: &Value) -> bool {
    owned.as_object().is_some_and(Map::is_empty)
}

/// Whether the field set `owned` has the field at `path`, or a part of it.
pub(crate) fn owns(owned: &Value, path: &[impl AsRef<str>]) -> bool {
    path.iter().try_fold(owned, |set, key| set_of_member(set, key.as_ref())).is_some()
}

/// The field set of a keyed list has a key for each item that is owned, and the key `.` for the list
/// itself.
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
