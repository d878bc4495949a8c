//! Admission requests, and which of them are allowed without calling a handler.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    json::{digest::DigestKey, patch},
    name::OperatorName,
    object::{
        Object,
        kopf::{self, Marks},
        user_content::to_value,
    },
    planner::{Expect, Filter},
    redact::Secrecy,
    stored::diff::{Change, Snapshot},
    syntax::path::FieldPath,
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
pub const NOT_A_RELEASE: &str = "!(request.operation == 'UPDATE' && has(oldObject.metadata.deletionTimestamp) && size(object) \
     == size(oldObject) && object.all(k, k == 'metadata' || (k in oldObject && object[k] == \
     oldObject[k])) && ['labels', 'annotations', 'ownerReferences'].all(k, k in object.metadata ? \
     (k in oldObject.metadata && object.metadata[k] == oldObject.metadata[k]) : !(k in \
     oldObject.metadata)))";

/// The object without the fields that every write changes, and without those that `ignored` clears.
fn without(object: &Object, ignored: &Value) -> Value {
    let volatile = json!({"resourceVersion": null, "generation": null, "managedFields": null, "finalizers": null});
    let mut value = object.value().clone();
    patch::merge(&mut value, ignored);
    patch::merge(&mut value, &patch::under("metadata", volatile));
    value
}

/// Whether an update does no more than take finalizers off an object that is being deleted.
pub fn only_releases(old: &Object, new: &Object) -> bool {
    old.is_deleting()
        && new.finalizers().all(|finalizer| old.finalizers().any(|present| present == finalizer))
        && without(old, &json!({})) == without(new, &json!({}))
}

/// Whether an update changes nothing but `managedFields`.
pub fn only_managed_fields(old: &Object, new: &Object) -> bool {
    old.finalizers().eq(new.finalizers()) && without(old, &json!({})) == without(new, &json!({}))
}

/// Whether an update changes only the operator's annotations and finalizer, those of the kopf
/// operator that it replaces, and the status (sent with the record when there is no subresource).
/// The caller must also check who made the request.
pub fn only_bookkeeping(
    old: &Object,
    new: &Object,
    operator: &OperatorName,
    kopf: Option<&Marks>,
) -> bool {
    let mut annotations = kopf.map(|marks| marks.removals(old)).unwrap_or_default();
    annotations.extend(
        [operator.record().into(), operator.key(kopf::MARKER)].map(|key| (key, Value::Null)),
    );
    let ours = json!({"metadata": {"annotations": annotations}, "status": null});
    let theirs = |finalizer: &&str| {
        *finalizer != operator.finalizer()
            && !kopf.is_some_and(|marks| marks.is_finalizer(finalizer))
    };
    old.finalizers().filter(theirs).eq(new.finalizers().filter(theirs))
        && without(old, &ours) == without(new, &ours)
}

/// Whether a request passes a filter's `field`. For an update, `old` is given and the field must
/// have changed. Otherwise it must be present.
pub fn fields_match(filter: &Filter, old: Option<&Object>, object: &Object) -> bool {
    let holds =
        |expect: &Option<Expect>, value| expect.as_ref().is_none_or(|expect| expect.holds(value));
    filter.fields.is_empty()
        || filter.fields.iter().any(|field| {
            let (was, is) = (old.and_then(|old| field.get(old.value())), field.get(object.value()));
            was != is && holds(&filter.old, was) && holds(&filter.new, is)
        })
}

/// What a request changes, within `fields` if there are any. With no `old`, everything is new.
pub fn changes(
    old: Option<&Object>,
    new: &Object,
    fields: &[FieldPath],
    secrecy: &Secrecy,
) -> Vec<Change> {
    let state = |object: &Object| {
        if !fields.is_empty() {
            object.value().clone()
        } else {
            to_value(object.user_content_and_status())
        }
    };
    let (root, new, key) = ([FieldPath::default()], state(new), DigestKey::default());
    let paths = if fields.is_empty() { &root } else { fields };
    let old = Snapshot::plain(old.map_or_else(|| json!({}), state));
    paths
        .iter()
        .flat_map(|path| old.changes(path, path.get(&new), secrecy, key.salted("")))
        .collect()
}

/// The shortest chain of `steps`, each from one version to another, that leads from `from` to `to`.
pub fn chain(steps: &[(&str, &str)], from: &str, to: &str) -> Option<Vec<usize>> {
    let mut reached = vec![(from, Vec::new())];
    let mut next = 0;
    while let Some((version, path)) = reached.get(next).cloned() {
        if version == to {
            return Some(path);
        }
        for (index, (_, end)) in
            steps.iter().enumerate().filter(|(_, (start, _))| *start == version)
        {
            if reached.iter().all(|(known, _)| known != end) {
                reached.push((end, [&path[..], &[index]].concat()));
            }
        }
        next += 1;
    }
    None
}

/// Gives a converted object the original's metadata, and takes out the nulls that stand for `None`.
///
/// A conversion function can add or change labels and annotations. If it cloned the metadata, which
/// the UID shows, it can also remove any of them except records.
pub fn finish_conversion(original: &Value, converted: &mut Value) {
    let mut meant = HashSet::new();
    null_keys(original, &mut meant);
    patch::drop_nulls_except(converted, &|key| meant.contains(key));
    let mut metadata = original["metadata"].clone();
    let is_clone = metadata["uid"].is_string() && converted["metadata"]["uid"] == metadata["uid"];
    for key in ["labels", "annotations"] {
        if let Some(Value::Object(kept)) = metadata.get_mut(key).filter(|_| is_clone) {
            kept.retain(|name, _| name.ends_with("/record"));
        }
        if let Some(set) = converted["metadata"][key].as_object().filter(|set| !set.is_empty()) {
            patch::merge(&mut metadata, &json!({key: set}));
        }
    }
    if let Some(members) = converted.as_object_mut() {
        members.insert("metadata".into(), metadata);
    }
}

/// Collects keys with null values. A user's null can matter, as in Helm values, even if conversion
/// moves it.
fn null_keys<'a>(value: &'a Value, found: &mut HashSet<&'a str>) {
    for item in value.as_array().into_iter().flatten() {
        null_keys(item, found);
    }
    for (key, member) in patch::members(value) {
        found.extend(member.is_null().then_some(key.as_str()));
        null_keys(member, found);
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
            (only_bookkeeping(&old, &new, &operator, None), only_releases(&old, &new))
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
    fn a_conversion_keeps_metadata_and_the_nulls_that_a_user_wrote() {
        let metadata = json!({"name": "a", "uid": "u", "annotations": {"stash": "1", "op.example.com/record": "{}"}});
        let original = json!({"metadata": metadata, "spec": {"values": {"limits": null}}});
        let mut fresh =
            json!({"metadata": {"name": "b"}, "spec": {"helm": {"limits": null}, "unset": null}});
        finish_conversion(&original, &mut fresh);
        assert_eq!(fresh, json!({"metadata": metadata, "spec": {"helm": {"limits": null}}}));

        let mut cloned = json!({"metadata": {"name": "a", "uid": "u"}});
        finish_conversion(&original, &mut cloned);
        assert_eq!(cloned["metadata"]["annotations"], json!({"op.example.com/record": "{}"}));
    }

    #[test]
    fn a_chain_is_the_shortest_one_and_survives_cycles() {
        let steps = [("a", "b"), ("b", "a"), ("b", "c"), ("c", "d"), ("b", "d")];
        assert_eq!(chain(&steps, "a", "d"), Some(vec![0, 4]));
        assert_eq!(chain(&steps, "a", "a"), Some(vec![]));
        assert_eq!(chain(&steps, "c", "a"), None);
    }
}
