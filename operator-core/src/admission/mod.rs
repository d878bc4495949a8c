//! The decisions behind admission and conversion webhooks. The runtime's `webhook/` serves the
//! requests, and calls these functions, which do no I/O.
//!
//! This file is about admission: which updates are allowed without calling a handler, whether a
//! request passes a handler's `field`, and what a request changes. Conversion is in
//! `conversion.rs`, `round_trip.rs` and `ca_bundle.rs`.

mod ca_bundle;
mod conversion;
mod round_trip;
mod spec_loss;

use serde::Deserialize;
use serde_json::{Map, Value, json};

pub use self::{
    ca_bundle::disown_ca_bundle,
    conversion::{chain, finish_conversion, shared_status},
    round_trip::{RoundTrip, TooLarge},
};
use crate::{
    json::{digest::DigestKey, patch},
    name::OperatorName,
    object::{
        Object,
        kopf::{self, KopfKeys},
        user_content::to_value,
    },
    planner::{Expect, Filter},
    redact::Secrecy,
    stored::diff::{Change, Snapshot},
    syntax::path::FieldPath,
};

/// What an admission request does to its object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Operation {
    /// The request creates the object.
    #[default]
    Create,
    /// The request changes the object, by any kind of patch or by replacing it.
    Update,
    /// The request deletes the object.
    Delete,
    /// The request connects to the object, as `kubectl exec` does.
    Connect,
}

/// A CEL expression for a webhook's `matchConditions`. It is false for an update of the kind that
/// [`only_removes_finalizers`] describes. The API server then does not call the webhook, so a
/// deletion can finish even while the operator is down.
///
/// The expression is false if the object is being deleted, nothing outside `metadata` changes, and
/// the labels, annotations and owner references stay the same. It need not look at the finalizers,
/// because the API server lets nobody add a finalizer to an object that is being deleted.
pub const NOT_A_FINALIZER_REMOVAL: &str = concat!(
    "!(request.operation == 'UPDATE' && has(oldObject.metadata.deletionTimestamp)",
    " && size(object) == size(oldObject)",
    " && object.all(k, k == 'metadata' || (k in oldObject && object[k] == oldObject[k]))",
    " && ['labels', 'annotations', 'ownerReferences'].all(k, k in object.metadata",
    " ? (k in oldObject.metadata && object.metadata[k] == oldObject.metadata[k])",
    " : !(k in oldObject.metadata)))",
);

/// Whether an update does nothing but remove finalizers from an object that is being deleted.
pub fn only_removes_finalizers(old: &Object, new: &Object) -> bool {
    old.is_deleting() && !adds_a_finalizer(old, new) && comparable(old) == comparable(new)
}

fn adds_a_finalizer(old: &Object, new: &Object) -> bool {
    new.finalizers().any(|finalizer| !old.finalizers().any(|present| present == finalizer))
}

/// Whether an update changes nothing but `managedFields`.
pub fn only_managed_fields(old: &Object, new: &Object) -> bool {
    old.finalizers().eq(new.finalizers()) && comparable(old) == comparable(new)
}

/// Whether an update changes only what the operator stores for itself:
///
/// - its annotations, such as the record of which handlers have run, and its finalizer;
/// - the annotations and the finalizer of the `kopf` operator that it replaces, if any;
/// - the status, which is sent with the record if the resource has no status subresource.
///
/// Anybody could send such an update, so the caller must also check who made the request.
pub fn only_bookkeeping(
    old: &Object,
    new: &Object,
    operator: &OperatorName,
    kopf: Option<&KopfKeys>,
) -> bool {
    if foreign_finalizers(old, operator, kopf) != foreign_finalizers(new, operator, kopf) {
        return false;
    }
    let mut annotations = match kopf {
        Some(keys) => keys.removals(old),
        None => Map::new(),
    };
    annotations.insert(operator.record().into(), Value::Null);
    annotations.insert(operator.key(kopf::MARKER), Value::Null);
    // A merge patch removes the fields that it sets to null.
    let remove_bookkeeping = json!({"metadata": {"annotations": annotations}, "status": null});

    let mut old = comparable(old);
    let mut new = comparable(new);
    patch::merge(&mut old, &remove_bookkeeping);
    patch::merge(&mut new, &remove_bookkeeping);
    old == new
}

/// The finalizers that belong neither to this operator nor to the kopf operator that it replaces.
fn foreign_finalizers<'a>(
    object: &'a Object,
    operator: &OperatorName,
    kopf: Option<&KopfKeys>,
) -> Vec<&'a str> {
    let mut foreign = Vec::new();
    for finalizer in object.finalizers() {
        let is_kopfs = kopf.is_some_and(|keys| keys.is_finalizer(finalizer));
        if finalizer != operator.finalizer() && !is_kopfs {
            foreign.push(finalizer);
        }
    }
    foreign
}

/// A copy of the object without the fields that the API server changes by itself in a write. The
/// finalizers are left out too, because each caller has its own rule for them.
fn comparable(object: &Object) -> Value {
    let removals = json!({"metadata": {
        "resourceVersion": null,
        "generation": null,
        "managedFields": null,
        "finalizers": null,
    }});
    let mut value = object.value().clone();
    patch::merge(&mut value, &removals);
    value
}

/// Whether a request passes the `field` option of a handler's attribute, which `filter` holds, and
/// the values that the handler expects in that field. If there are several fields, one of them must
/// pass.
///
/// For an update, `old` is given and the field must have changed. For any other operation, the
/// field must be present.
pub fn fields_match(filter: &Filter, old: Option<&Object>, object: &Object) -> bool {
    if filter.fields.is_empty() {
        return true;
    }
    filter.fields.iter().any(|field| {
        let before = old.and_then(|old| field.get(old.value()));
        let after = field.get(object.value());
        before != after
            && is_as_expected(filter.old.as_ref(), before)
            && is_as_expected(filter.new.as_ref(), after)
    })
}

/// Whether a field's `value`, which is `None` if the field is absent, is what the filter expects. A
/// filter that expects nothing accepts any value.
fn is_as_expected(expected: Option<&Expect>, value: Option<&Value>) -> bool {
    expected.is_none_or(|expected| expected.holds(value))
}

/// What a request changes, for a handler's `Diff` parameter. If the handler has `fields`, only the
/// changes within those are listed. If there is no `old` object, every field counts as added.
pub fn changes(
    old: Option<&Object>,
    new: &Object,
    fields: &[FieldPath],
    secrecy: &Secrecy,
) -> Vec<Change> {
    let whole_object = [FieldPath::default()];
    let paths = if fields.is_empty() { &whole_object } else { fields };
    let before = Snapshot::plain(match old {
        Some(old) => part_to_diff(old, fields),
        None => json!({}),
    });
    let after = part_to_diff(new, fields);
    // The comparison needs a key only for values that a snapshot has replaced by their digests. A
    // plain snapshot has replaced none, so any key and salt will do.
    let key = DigestKey::default();
    let mut changes = Vec::new();
    for path in paths {
        changes.extend(before.changes(path, path.get(&after), secrecy, key.salted("")));
    }
    changes
}

/// The part of `object` in which to look for changes. For a handler with `fields` that is the whole
/// object, since a field can be anywhere. For any other handler it is what users write and the
/// status, without metadata such as `resourceVersion`.
fn part_to_diff(object: &Object, fields: &[FieldPath]) -> Value {
    if fields.is_empty() {
        to_value(object.user_content_and_status())
    } else {
        object.value().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reasons for which an update is allowed without a handler.
    #[derive(Debug, PartialEq)]
    struct Exempt {
        as_bookkeeping: bool,
        as_finalizer_removal: bool,
    }

    /// Judges the update that applies `change` to an object that is being deleted.
    fn judge(change: Value) -> Exempt {
        let operator = OperatorName::new("op.example.com").unwrap();
        let mut value = json!({
            "metadata": {
                "deletionTimestamp": "now",
                "finalizers": ["a/x", "op.example.com/finalizer"],
            },
            "spec": 1,
        });
        let old = Object::from(value.clone());
        patch::merge(&mut value, &change);
        let new = Object::from(value);
        Exempt {
            as_bookkeeping: only_bookkeeping(&old, &new, &operator, None),
            as_finalizer_removal: only_removes_finalizers(&old, &new),
        }
    }

    #[test]
    fn nothing_real_passes_as_bookkeeping_or_as_a_finalizer_removal() {
        assert_eq!(
            judge(json!({"metadata": {"finalizers": ["a/x"], "resourceVersion": "2"}})),
            Exempt { as_bookkeeping: true, as_finalizer_removal: true }
        );
        assert_eq!(
            judge(json!({"metadata": {"finalizers": null}})),
            Exempt { as_bookkeeping: false, as_finalizer_removal: true }
        );
        assert_eq!(
            judge(json!({"metadata": {"annotations": {"op.example.com/record": "{}"}}})),
            Exempt { as_bookkeeping: true, as_finalizer_removal: false }
        );
        for real in [
            json!({"spec": 2}),
            json!({"metadata": {"labels": {"a": "b"}}}),
            json!({"metadata": {"annotations": {"x/record": "{}"}}}),
        ] {
            assert_eq!(judge(real), Exempt { as_bookkeeping: false, as_finalizer_removal: false });
        }
    }
}
