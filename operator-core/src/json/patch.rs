//! JSON merge patches (RFC 7386): applying one, computing a minimal one, and finding pruned fields.

use serde_json::{Map, Value};

use crate::syntax::path::FieldPath;

/// Applies `patch` to `target`.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else {
        return target.clone_from(patch);
    };
    if !target.is_object() {
        *target = Map::new().into();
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

/// The members of `value`; none if it is not a JSON object.
pub(crate) fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// `{key: value}`. Unlike `json!`, it does not copy `value`.
pub fn under(key: &str, value: Value) -> Value {
    Map::from_iter([(key.into(), value)]).into()
}

/// Combines two patches into one, if one patch can have the effect of both in order.
pub fn compose(earlier: &Value, later: &Value) -> Option<Value> {
    match (earlier, later) {
        (Value::Object(first), Value::Object(second)) => {
            let mut both = first.clone();
            for (key, change) in second {
                let folded = first
                    .get(key)
                    .map_or_else(|| Some(change.clone()), |before| compose(before, change))?;
                both.insert(key.clone(), folded);
            }
            Some(both.into())
        }
        // A single merge patch cannot clear a map and then fill it.
        (_, Value::Object(_)) => None,
        _ => Some(later.clone()),
    }
}

/// The minimal patch that turns `from` into `to`; `None` if they are the same. Null stands for
/// absence.
pub fn between(from: &Value, to: &Value) -> Option<Value> {
    match (from, to) {
        (Value::Object(old), Value::Object(new)) => {
            let removed = old.keys().filter(|key| !new.contains_key(*key));
            let mut patch: Map<_, _> = removed.map(|key| (key.clone(), Value::Null)).collect();
            patch.extend(
                new.iter().filter_map(|(key, to)| Some((key.clone(), between(&from[key], to)?))),
            );
            (!patch.is_empty()).then(|| patch.into())
        }
        _ => (!same(from, to)).then(|| to.clone()),
    }
}

/// The part of `patch` that would change `target`; `None` if there is none. Nothing else is copied.
pub fn effective(target: &Value, patch: &Value) -> Option<Value> {
    if let (Value::Object(_), Value::Object(changes)) = (target, patch) {
        return effective_in(|key| target.get(key), changes);
    }
    let mut result = Value::Null;
    merge(&mut result, patch);
    (!same(target, &result)).then_some(result)
}

/// [`effective`] for a map whose members are looked up one by one.
pub(crate) fn effective_in<'a>(
    member: impl Fn(&str) -> Option<&'a Value>,
    changes: &Map<String, Value>,
) -> Option<Value> {
    let effect = |key: &str, change: &Value| match (member(key), change) {
        (Some(_), Value::Null) => Some(Value::Null),
        (present, _) => effective(present.unwrap_or(&Value::Null), change),
    };
    let mut patch = Map::new();
    patch.extend(
        changes.iter().filter_map(|(key, change)| effect(key, change).map(|it| (key.clone(), it))),
    );
    (!patch.is_empty()).then(|| patch.into())
}

/// Equality as the server sees it: it stores `1.0` as `1`.
pub fn same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => {
            a.as_f64() == b.as_f64()
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
        }
        _ => one == other,
    }
}

/// Removes null members at every depth, so that a `None` in a result erases nothing.
pub fn drop_nulls(value: &mut Value) {
    drop_nulls_except(value, &|_| false);
}

pub(crate) fn drop_nulls_except(value: &mut Value, keep: &impl Fn(&str) -> bool) {
    match value {
        Value::Object(members) => {
            members.retain(|key, member| !member.is_null() || keep(key));
            members.values_mut().for_each(|member| drop_nulls_except(member, keep));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| drop_nulls_except(item, keep)),
        _ => {}
    }
}

/// Whether built-in kinds leave this value out when they store it.
pub fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(set) => !set,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_zero),
    }
}

/// The fields that `sent` sets and `stored` lacks: those that the server pruned. Built-in kinds
/// store no zeros, so those count only `with_zeros`.
pub fn pruned(sent: &Value, stored: &Value, with_zeros: bool) -> Vec<FieldPath> {
    fn walk<'a>(
        sent: &'a Value,
        stored: &Value,
        at: &mut Vec<&'a str>,
        lost: &mut impl FnMut(&[&str], &Value),
    ) {
        match (sent, stored) {
            (Value::Object(members), _) => {
                for (key, member) in members {
                    at.push(key);
                    walk(member, &stored[key], at, lost);
                    at.pop();
                }
            }
            (Value::Array(sent), Value::Array(stored)) if sent.len() == stored.len() => {
                sent.iter().zip(stored).for_each(|(sent, stored)| walk(sent, stored, at, lost));
            }
            (_, Value::Null) if !sent.is_null() => lost(at, sent),
            _ => {}
        }
    }
    let mut found = Vec::new();
    walk(sent, stored, &mut Vec::new(), &mut |keys, value| {
        let path = FieldPath::of(keys.iter().copied());
        if (with_zeros || !is_zero(value)) && !found.contains(&path) {
            found.push(path);
        }
    });
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn random(rng: &mut fastrand::Rng, depth: u8, nulls: bool) -> Value {
        let members = (0..rng.u8(..4)).map(|_| {
            let value = match rng.u8(..5) {
                0 if nulls => Value::Null,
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
            let (mut from, to) = (random(&mut rng, 3, false), random(&mut rng, 3, false));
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
            let (target, patch) = (random(&mut rng, 3, true), random(&mut rng, 3, true));
            let mut result = target.clone();
            merge(&mut result, &patch);
            assert_eq!(effective(&target, &patch), between(&target, &result), "{target} {patch}");
        }
    }

    #[test]
    fn a_composed_patch_does_what_its_parts_do_in_turn() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let (first, second) = (random(&mut rng, 2, true), random(&mut rng, 2, true));
            let Some(both) = compose(&first, &second) else { continue };
            let mut in_turn = random(&mut rng, 2, false);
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
