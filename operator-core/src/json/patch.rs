//! JSON merge patches (RFC 7386), which are how the operator writes objects.
//!
//! In a merge patch, a map is merged key by key, a null removes its key, and any other value
//! replaces the old value whole. That includes a list.
//!
//! These functions predict what the API server makes of a patch. With them, the operator combines
//! several changes into one write, skips a write that would change nothing, and notices fields that
//! the server has pruned.

use serde_json::{Map, Value};

use crate::{
    json::leaves::{for_each_leaf, value_at},
    syntax::path::FieldPath,
};

/// Applies `patch` to `target`.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else {
        target.clone_from(patch);
        return;
    };
    if !target.is_object() {
        *target = Value::Object(Map::new());
    }
    let Value::Object(members) = target else { return };
    for (key, change) in changes {
        if change.is_null() {
            members.remove(key);
        } else {
            merge(members.entry(key).or_insert(Value::Null), change);
        }
    }
}

/// The value that `patch` creates where there was none: the patch without its removals.
pub(super) fn merged_into_nothing(patch: &Value) -> Value {
    let mut value = Value::Null;
    merge(&mut value, patch);
    value
}

/// The keys and values of `value`; none if it is not a map.
pub(crate) fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// The items of `value`; none if it is not a list.
pub(crate) fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        _ => &[],
    }
}

/// `members` as a JSON map; `None` if there are no members.
pub(crate) fn non_empty(members: Map<String, Value>) -> Option<Value> {
    if members.is_empty() { None } else { Some(Value::Object(members)) }
}

/// The map `{key: value}`. Unlike `json!`, this does not copy `value`.
pub fn under(key: &str, value: Value) -> Value {
    Value::Object(Map::from_iter([(key.into(), value)]))
}

/// One patch that has the effect of `earlier` followed by `later`; `None` if no single patch has.
pub fn compose(earlier: &Value, later: &Value) -> Option<Value> {
    match (earlier, later) {
        (Value::Object(earlier), Value::Object(later)) => {
            let mut both = earlier.clone();
            for (key, later_change) in later {
                let change = match earlier.get(key) {
                    Some(earlier_change) => compose(earlier_change, later_change)?,
                    None => later_change.clone(),
                };
                both.insert(key.clone(), change);
            }
            Some(Value::Object(both))
        }
        // `earlier` removes or overwrites the stored map, and `later` fills a new map. No single
        // merge patch can do both: it would merge into the stored map, whose keys would stay.
        (_, Value::Object(_)) => None,
        _ => Some(later.clone()),
    }
}

/// Takes out of the patch `earlier` each change that `later` contradicts, so that the two have the
/// same effect in either order. A change that both make stays.
pub(crate) fn drop_contradicted(earlier: &mut Value, later: &Value) {
    let Value::Object(changes) = earlier else { return };
    changes.retain(|key, change| match later.get(key) {
        None => true,
        Some(later_change) if change.is_object() && later_change.is_object() => {
            drop_contradicted(change, later_change);
            members(change).next().is_some()
        }
        Some(later_change) => same(change, later_change),
    });
}

/// The smallest patch that turns `from` into `to`; `None` if they are the same. Null stands for an
/// absent value.
pub fn between(from: &Value, to: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (from, to) else {
        return if same(from, to) { None } else { Some(to.clone()) };
    };
    let mut patch = Map::new();
    for key in old.keys() {
        if !new.contains_key(key) {
            patch.insert(key.clone(), Value::Null);
        }
    }
    for (key, new_value) in new {
        if let Some(change) = between(&from[key], new_value) {
            patch.insert(key.clone(), change);
        }
    }
    non_empty(patch)
}

/// The part of `patch` that would change `target`; `None` if the patch would change nothing.
/// `target` is not copied.
///
/// For the target `{"a": 1}` and the patch `{"a": 1, "b": 2}`, that is `{"b": 2}`.
pub fn effective(target: &Value, patch: &Value) -> Option<Value> {
    if let (Value::Object(_), Value::Object(changes)) = (target, patch) {
        return effective_in(|key| target.get(key), changes);
    }
    let result = merged_into_nothing(patch);
    if same(target, &result) { None } else { Some(result) }
}

/// [`effective`] for a target that is not decoded whole. `look_up` returns the target's value under
/// a key, and is called only for the keys of `changes`.
pub(crate) fn effective_in<'a>(
    look_up: impl Fn(&str) -> Option<&'a Value>,
    changes: &Map<String, Value>,
) -> Option<Value> {
    let mut patch = Map::new();
    for (key, change) in changes {
        let effect = match look_up(key) {
            Some(_) if change.is_null() => Some(Value::Null),
            Some(present) => effective(present, change),
            None => effective(&Value::Null, change),
        };
        if let Some(effect) = effect {
            patch.insert(key.clone(), effect);
        }
    }
    non_empty(patch)
}

/// Equality as the API server sees it. The server stores `1.0` as `1`, so those are the same.
pub fn same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) if left.is_f64() || right.is_f64() => {
            left.as_f64() == right.as_f64()
        }
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len()
                && left.iter().zip(right).all(|(left, right)| same(left, right))
        }
        (Value::Object(left), Value::Object(right)) => {
            left.len() == right.len()
                && left
                    .iter()
                    .all(|(key, left)| right.get(key).is_some_and(|right| same(left, right)))
        }
        _ => left == right,
    }
}

/// Removes null members at every depth. serde writes a `None` field as null, which in a merge patch
/// would erase the stored field.
pub fn drop_nulls(value: &mut Value) {
    drop_nulls_except(value, &|_| false);
}

/// Like [`drop_nulls`], but a null stays if `keep` accepts its key.
pub(crate) fn drop_nulls_except(value: &mut Value, keep: &impl Fn(&str) -> bool) {
    match value {
        Value::Object(members) => {
            members.retain(|key, member| !member.is_null() || keep(key));
            for member in members.values_mut() {
                drop_nulls_except(member, keep);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_nulls_except(item, keep);
            }
        }
        _ => {}
    }
}

/// Whether this is one of Go's zero values, which built-in kinds leave out when they are stored.
pub fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_true) => !is_true,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_zero),
    }
}

/// The fields that `sent` sets and `stored` lacks, which are those that the API server pruned. A
/// field inside a list is named once, without an index.
///
/// With `with_zeros`, a missing [zero value](is_zero) counts as pruned. Set it only for a custom
/// resource, since a built-in kind leaves out zero values anyway.
pub fn pruned(sent: &Value, stored: &Value, with_zeros: bool) -> Vec<FieldPath> {
    let mut search = PrunedFields { with_zeros, found: Vec::new() };
    search.compare(&[], sent, stored);
    search.found
}

/// The state of one call of [`pruned`].
struct PrunedFields {
    with_zeros: bool,
    found: Vec<FieldPath>,
}

impl PrunedFields {
    /// Compares two whole objects, or two items of the list that is at `list_path`.
    fn compare(&mut self, list_path: &[&str], sent: &Value, stored: &Value) {
        for_each_leaf(sent, |keys, sent_leaf| {
            let stored_leaf = value_at(stored, keys).unwrap_or(&Value::Null);
            match (sent_leaf, stored_leaf) {
                // A removal and an empty map set no field.
                (Value::Null | Value::Object(_), _) => {}
                // Items can be paired only if the server has stored as many as were sent.
                (Value::Array(sent), Value::Array(stored)) if sent.len() == stored.len() => {
                    let path = [list_path, keys].concat();
                    for (sent_item, stored_item) in sent.iter().zip(stored) {
                        self.compare(&path, sent_item, stored_item);
                    }
                }
                (_, Value::Null) if self.with_zeros || !is_zero(sent_leaf) => {
                    let path = FieldPath::of([list_path, keys].concat());
                    if !self.found.contains(&path) {
                        self.found.push(path);
                    }
                }
                _ => {}
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[derive(Clone, Copy, PartialEq)]
    enum Nulls {
        Never,
        Sometimes,
    }

    /// A map with few keys and values, so that two such maps often overlap.
    fn random(rng: &mut fastrand::Rng, depth: u8, nulls: Nulls) -> Value {
        let members = (0..rng.u8(..4)).map(|_| {
            let value = match rng.u8(..5) {
                0 if nulls == Nulls::Sometimes => Value::Null,
                1 | 2 if depth > 0 => random(rng, depth - 1, nulls),
                3 => json!([rng.u8(..2)]),
                _ => json!(rng.u8(..3)),
            };
            (rng.char('a'..='c').to_string(), value)
        });
        members.collect::<Map<_, _>>().into()
    }

    #[test]
    fn the_patch_between_two_values_turns_one_into_the_other() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut from = random(&mut rng, 3, Nulls::Never);
            let to = random(&mut rng, 3, Nulls::Never);
            if let Some(patch) = between(&from, &to) {
                assert_ne!(from, to);
                merge(&mut from, &patch);
            }
            assert_eq!(from, to);
        }
    }

    #[test]
    fn the_effective_part_of_a_patch_is_the_least_patch_to_its_result() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..5000 {
            let target = random(&mut rng, 3, Nulls::Sometimes);
            let patch = random(&mut rng, 3, Nulls::Sometimes);
            let mut result = target.clone();
            merge(&mut result, &patch);
            assert_eq!(effective(&target, &patch), between(&target, &result), "{target} {patch}");
        }
    }

    #[test]
    fn a_composed_patch_does_what_its_parts_do_in_turn() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let first = random(&mut rng, 2, Nulls::Sometimes);
            let second = random(&mut rng, 2, Nulls::Sometimes);
            let Some(both) = compose(&first, &second) else { continue };
            let mut in_turn = random(&mut rng, 2, Nulls::Never);
            let mut at_once = in_turn.clone();
            merge(&mut in_turn, &first);
            merge(&mut in_turn, &second);
            merge(&mut at_once, &both);
            assert_eq!(in_turn, at_once);
        }
    }

    #[test]
    fn pruning_names_dropped_fields_but_not_omitted_zeros() {
        let sent =
            json!({"status": {"kept": 1, "lost": "x", "zero": 0, "list": [{"a": 1, "b": 2}]}});
        let stored = json!({"status": {"kept": 1, "list": [{"a": 1}]}});
        let mut names: Vec<_> =
            pruned(&sent, &stored, false).iter().map(ToString::to_string).collect();
        names.sort();
        assert_eq!(names, ["status.list.b", "status.lost"]);
        assert_eq!(pruned(&sent, &stored, true).len(), 3);
    }
}
