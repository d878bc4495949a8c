//! What an admission request is, and which ones are let through without asking a handler.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    diff::{Change, Snapshot},
    digest::DigestKey,
    name::OperatorName,
    object::{Object, to_value},
    patch,
    path::FieldPath,
    plan::Filter,
    redact::Secrecy,
};

/// What a request does to its object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Operation {
    /// It creates it.
    #[default]
    Create,
    /// It changes it, by any kind of patch or by replacement.
    Update,
    /// It deletes it.
    Delete,
    /// It connects to it, as `kubectl exec` does.
    Connect,
}

/// A `matchConditions` expression that is false when [`only_releases`] is true. The server then
/// does not call us, so finalizers can be removed even while the operator is down.
pub const NOT_A_RELEASE: &str = "!(request.operation == 'UPDATE' && has(oldObject.metadata.deletionTimestamp) \
    && size(object) == size(oldObject) \
    && object.all(k, k == 'metadata' || (k in oldObject && object[k] == oldObject[k])) \
    && ['labels', 'annotations', 'ownerReferences'].all(k, k in object.metadata \
    ? (k in oldObject.metadata && object.metadata[k] == oldObject.metadata[k]) : !(k in oldObject.metadata)))";

/// The object less what every write changes, and less what `ignored` clears.
fn without(object: &Object, ignored: &Value) -> Value {
    let mut value = object.value().clone();
    patch::merge(&mut value, ignored);
    patch::merge(
        &mut value,
        &json!({"metadata": {"resourceVersion": null, "generation": null, "managedFields": null, "finalizers": null}}),
    );
    value
}

/// Whether an update does no more than take finalizers off an object that is being deleted.
pub fn only_releases(old: &Object, new: &Object) -> bool {
    old.is_deleting()
        && new.finalizers().all(|finalizer| old.finalizers().any(|held| held == finalizer))
        && without(old, &json!({})) == without(new, &json!({}))
}

/// Whether an update changes no more than the operator's record and finalizer, and the status,
/// which goes out with the record when there is no subresource. Who asks must be checked too.
pub fn only_bookkeeping(old: &Object, new: &Object, operator: &OperatorName) -> bool {
    let ours = json!({"metadata": {"annotations": {operator.record(): null}}, "status": null});
    let theirs = |finalizer: &&str| *finalizer != operator.finalizer();
    old.finalizers().filter(theirs).eq(new.finalizers().filter(theirs))
        && without(old, &ours) == without(new, &ours)
}

/// Whether a filter, `when` aside, lets a request through. `old` is given for an update only:
/// then a `field` must have changed, and otherwise it must be there.
pub fn matches(filter: &Filter, old: Option<&Object>, object: &Object) -> bool {
    let field_fits = filter.field.as_ref().is_none_or(|field| {
        let (was, is) = (old.and_then(|old| field.get(old.value())), field.get(object.value()));
        was != is
            && [(&filter.old, was), (&filter.new, is)]
                .iter()
                .all(|(expect, value)| expect.as_ref().is_none_or(|expect| expect.holds(*value)))
    });
    field_fits
        && filter.labels.matches(|key| object.label(key))
        && filter.annotations.matches(|key| object.annotation(key))
}

/// What a request changes, within `field` if there is one. With no `old`, everything is new.
pub fn changes(
    old: Option<&Object>,
    new: &Object,
    field: Option<&FieldPath>,
    secrecy: &Secrecy,
) -> Vec<Change> {
    let state = |object: &Object| {
        if field.is_some() { object.value().clone() } else { to_value(object.essence_and_status()) }
    };
    let (root, key, new) = (FieldPath::default(), DigestKey::default(), state(new));
    let path = field.unwrap_or(&root);
    Snapshot::plain(old.map_or_else(|| json!({}), state)).changes(
        path,
        path.get(&new),
        secrecy,
        key.salted(""),
    )
}

/// The shortest chain of `steps`, each from one version to another, that leads from `from` to `to`.
pub fn chain(steps: &[(&str, &str)], from: &str, to: &str) -> Option<Vec<usize>> {
    let mut reached = vec![(from, Vec::new())];
    let mut next = 0;
    while let Some((version, path)) = reached.get(next).cloned() {
        if version == to {
            return Some(path);
        }
        for (index, (_, end)) in steps.iter().enumerate().filter(|(_, (start, _))| *start == version) {
            if reached.iter().all(|(known, _)| known != end) {
                reached.push((end, [&path[..], &[index]].concat()));
            }
        }
        next += 1;
    }
    None
}

/// Gives a converted object the original's metadata. Labels and annotations may be added or changed.
pub fn keep_metadata(original: &Value, converted: &mut Value) {
    patch::drop_nulls(converted);
    let mut metadata = original["metadata"].clone();
    for key in ["labels", "annotations"] {
        if let Some(set) = converted["metadata"][key].as_object().filter(|set| !set.is_empty()) {
            patch::merge(&mut metadata, &json!({key: set}));
        }
    }
    if let Some(members) = converted.as_object_mut() {
        members.insert("metadata".into(), metadata);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(base: &Value, change: Value) -> Object {
        let mut value = base.clone();
        patch::merge(&mut value, &change);
        value.into()
    }

    #[test]
    fn nothing_real_passes_as_bookkeeping_or_as_a_release() {
        let operator = OperatorName::new("op.example.com").unwrap();
        let base = json!({"metadata": {"deletionTimestamp": "now", "finalizers": ["a/x", "op.example.com/finalizer"]}, "spec": 1});
        let verdicts = |change| {
            let (old, new) = (Object::from(base.clone()), changed(&base, change));
            (only_bookkeeping(&old, &new, &operator), only_releases(&old, &new))
        };
        assert_eq!(
            verdicts(json!({"metadata": {"finalizers": ["a/x"], "resourceVersion": "2"}})),
            (true, true)
        );
        assert_eq!(verdicts(json!({"metadata": {"finalizers": null}})), (false, true));
        assert_eq!(
            verdicts(json!({"metadata": {"annotations": {"op.example.com/record": "{}"}}})),
            (true, false)
        );
        for real in [
            json!({"spec": 2}),
            json!({"metadata": {"labels": {"a": "b"}}}),
            json!({"metadata": {"annotations": {"x/record": "{}"}}}),
        ] {
            assert_eq!(verdicts(real), (false, false));
        }
    }

    #[test]
    fn a_chain_is_the_shortest_one_and_survives_cycles() {
        let steps = [("a", "b"), ("b", "a"), ("b", "c"), ("c", "d"), ("b", "d")];
        assert_eq!(chain(&steps, "a", "d"), Some(vec![0, 4]));
        assert_eq!(chain(&steps, "a", "a"), Some(vec![]));
        assert_eq!(chain(&steps, "c", "a"), None);
    }
}
