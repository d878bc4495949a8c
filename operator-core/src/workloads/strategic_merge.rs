//! A strategic merge patch for a pod template, with the result that `kubectl patch` gives.
//!
//! It is a merge patch in which some lists are merged too, item by item, and in which a key that
//! begins with `$` is a directive.

use serde_json::{Map, Value};

const PATCH: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const SET_ORDER: &str = "$setElementOrder/";
const DELETE_FROM_LIST: &str = "$deleteFromPrimitiveList/";

/// How the items of a merged list are told apart.
#[derive(Clone, Copy)]
enum Identity {
    Field(&'static str),
    /// The items are texts.
    Itself,
}

impl Identity {
    /// `None` for a list that a patch replaces whole. `path` leads to the list, with no indexes.
    fn of_list(path: &str) -> Option<Self> {
        let in_container =
            ["spec.containers.", "spec.initContainers.", "spec.ephemeralContainers."]
                .iter()
                .find_map(|list| path.strip_prefix(list));
        let field = match (in_container, path) {
            (Some("env"), _) => "name",
            (Some("ports"), _) => "containerPort",
            (Some("volumeMounts"), _) => "mountPath",
            (Some("volumeDevices"), _) => "devicePath",
            (_, "spec.containers" | "spec.initContainers" | "spec.ephemeralContainers")
            | (_, "spec.volumes" | "spec.imagePullSecrets")
            | (_, "spec.schedulingGates" | "spec.resourceClaims") => "name",
            (_, "spec.hostAliases") => "ip",
            (_, "spec.topologySpreadConstraints") => "topologyKey",
            _ if path.ends_with("metadata.ownerReferences") => "uid",
            _ if path.ends_with("metadata.finalizers") => return Some(Self::Itself),
            _ => return None,
        };
        Some(Self::Field(field))
    }

    fn key(self, item: &Value) -> &Value {
        match self {
            Self::Field(field) => &item[field],
            Self::Itself => item,
        }
    }

    fn position(self, list: &[Value], item: &Value) -> Option<usize> {
        list.iter().position(|other| self.key(other) == self.key(item))
    }
}

/// The error says what is wrong with the patch, and where.
pub(super) fn merge(
    template: &mut Map<String, Value>,
    patch: &Map<String, Value>,
) -> Result<(), String> {
    merge_map(template, patch, "")
}

fn merge_map(
    target: &mut Map<String, Value>,
    patch: &Map<String, Value>,
    path: &str,
) -> Result<(), String> {
    if let Some(directive) = patch.get(PATCH) {
        match directive.as_str() {
            Some("replace") => *target = patch.clone(),
            Some("delete") => target.clear(),
            _ => return Err(unknown_directive(path)),
        }
        target.remove(PATCH);
        return Ok(());
    }
    if let Some(retained) = patch.get(RETAIN_KEYS) {
        retain_keys(target, patch, retained, path)?;
    }
    // An order is relative to the list as it was before the patch.
    let mut orders = Vec::new();
    for (key, order) in patch {
        if let Some(field) = key.strip_prefix(SET_ORDER) {
            orders.push((field, order, target.get(field).cloned()));
        }
    }
    for (key, value) in patch {
        if let Some(field) = key.strip_prefix(DELETE_FROM_LIST) {
            if let (Some(Value::Array(list)), Value::Array(gone)) = (target.get_mut(field), value) {
                list.retain(|item| !gone.contains(item));
            }
        } else if key != RETAIN_KEYS && !key.starts_with(SET_ORDER) {
            merge_member(target, key, value, &below(path, key))?;
        }
    }
    for (field, order, before) in orders {
        if let Some(identity) = Identity::of_list(&below(path, field))
            && let (Some(Value::Array(list)), Value::Array(order)) = (target.get_mut(field), order)
        {
            let before = before.as_ref().and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
            *list = arrange(std::mem::take(list), order, before, identity);
        }
    }
    Ok(())
}

fn merge_member(
    target: &mut Map<String, Value>,
    key: &str,
    patch: &Value,
    path: &str,
) -> Result<(), String> {
    match (target.get_mut(key), patch) {
        (_, Value::Null) => _ = target.remove(key),
        (Some(Value::Object(map)), Value::Object(patch)) => merge_map(map, patch, path)?,
        (Some(Value::Array(list)), Value::Array(patch)) => match Identity::of_list(path) {
            Some(identity) => merge_list(list, patch, identity, path)?,
            None => list.clone_from(patch),
        },
        // There is nothing to merge with.
        _ => match as_plain_value(patch) {
            Some(value) => _ = target.insert(key.into(), value),
            None => _ = target.remove(key),
        },
    }
    Ok(())
}

fn merge_list(
    list: &mut Vec<Value>,
    patch: &[Value],
    identity: Identity,
    path: &str,
) -> Result<(), String> {
    let mut items = Vec::new();
    let mut replaces = false;
    for item in patch {
        let directive = item.get(PATCH);
        if directive.is_some_and(|directive| directive == "replace") {
            replaces = true;
            continue;
        }
        if let Identity::Field(field) = identity
            && item[field].is_null()
        {
            return Err(format!("an item of {path} has no `{field}`, by which it is merged"));
        }
        match directive {
            None => items.push(item.clone()),
            Some(directive) if directive == "delete" => {
                list.retain(|other| identity.key(other) != identity.key(item));
            }
            Some(_) => return Err(unknown_directive(path)),
        }
    }
    if replaces {
        *list = items;
        return Ok(());
    }
    let before = list.clone();
    for item in &items {
        match (identity.position(list, item).map(|index| &mut list[index]), item) {
            (Some(Value::Object(map)), Value::Object(patch)) => merge_map(map, patch, path)?,
            (Some(_), _) => {}
            (None, _) => list.push(item.clone()),
        }
    }
    *list = arrange(std::mem::take(list), &items, &before, identity);
    Ok(())
}

/// The items that `order` names come in that order. Each other item stays ahead of the named items
/// that followed it in `before`, and a new item goes ahead of the others. That matters for `env`,
/// where a value can refer only to earlier variables.
fn arrange(list: Vec<Value>, order: &[Value], before: &[Value], identity: Identity) -> Vec<Value> {
    let (mut named, mut others): (Vec<_>, Vec<_>) =
        list.into_iter().partition(|item| identity.position(order, item).is_some());
    named.sort_by_cached_key(|item| identity.position(order, item));
    others.sort_by_cached_key(|item| identity.position(before, item).unwrap_or(usize::MAX));

    let mut arranged = Vec::new();
    let mut others = others.into_iter().peekable();
    for item in named {
        if let Some(place) = identity.position(before, &item) {
            let was_ahead =
                |other: &Value| identity.position(before, other).is_some_and(|it| it < place);
            arranged.extend(std::iter::from_fn(|| others.next_if(was_ahead)));
        }
        arranged.push(item);
    }
    arranged.extend(others);
    arranged
}

fn retain_keys(
    target: &mut Map<String, Value>,
    patch: &Map<String, Value>,
    retained: &Value,
    path: &str,
) -> Result<(), String> {
    let is_retained =
        |key: &str| retained.as_array().is_some_and(|keys| keys.iter().any(|it| it == key));
    for (key, value) in patch {
        if !key.starts_with('$') && !value.is_null() && !is_retained(key) {
            return Err(format!(
                "{} is set, but is not in the list {RETAIN_KEYS}",
                below(path, key)
            ));
        }
    }
    target.retain(|key, _| is_retained(key));
    Ok(())
}

/// The value without its nulls, and without the maps that have a `$patch`. `None` if it is one.
fn as_plain_value(patch: &Value) -> Option<Value> {
    match patch {
        Value::Null => None,
        Value::Object(map) if map.contains_key(PATCH) => None,
        Value::Object(map) => Some(
            map.iter().filter_map(|(key, value)| Some((key, as_plain_value(value)?))).collect(),
        ),
        Value::Array(items) => Some(items.iter().filter_map(as_plain_value).collect()),
        scalar => Some(scalar.clone()),
    }
}

pub(super) fn below(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

fn unknown_directive(path: &str) -> String {
    format!("{} must be `replace` or `delete`", below(path, PATCH))
}
