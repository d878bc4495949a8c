//! Whether the handler wants another body than the one that was last applied. Only such a change
//! may replace a child.

use serde_json::{Map, json};

use super::Situation;
use crate::{
    children::{LiveChild, bookkeeping},
    json::{digest::DigestKey, patch},
    stored::mark::Mark,
};

/// Whether the desired object differs, outside its metadata, from the one that was last applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BodyChange {
    Unchanged,
    Changed,
    /// The mark is lost, or its digests were made under another UID or key.
    Unknown,
}

pub(super) fn body_change(situation: &Situation<'_>, live: &LiveChild) -> BodyChange {
    let Some(known) = &live.mark else {
        // If we never applied it, an earlier operator made it and gave it its owner reference.
        let was_applied = live.managers.our_fields.is_some();
        return if was_applied { BodyChange::Unknown } else { BodyChange::Changed };
    };
    if known.applied == situation.mark.applied {
        return BodyChange::Unchanged;
    }
    let digester = situation.key.salted(situation.parent.object.uid());
    match known.body {
        Some(body) if body.salt != digester.of(None) => BodyChange::Unknown,
        Some(body) if body.digest == situation.desired.body_digest(digester) => {
            BodyChange::Unchanged
        }
        Some(_) => BodyChange::Changed,
        None if known.restored => BodyChange::Unknown,
        None if has_same_body_in_format_1(situation, live, known) => BodyChange::Unchanged,
        None => BodyChange::Changed,
    }
}

/// A mark of format 1 has one digest, of the body and the metadata together, and does not say under
/// which key. So this tries the desired body with the metadata that was last applied, which the
/// child still has, and with no key as well.
fn has_same_body_in_format_1(situation: &Situation<'_>, live: &LiveChild, known: &Mark) -> bool {
    let operator = situation.parent.operator;
    let desired = situation.desired.to_value();
    let ours = live.our_fields().unwrap_or_default();
    let mut earlier = desired.clone();
    for part in ["labels", "annotations"] {
        let set = &ours["f:metadata"][format!("f:{part}")];
        let applied: Map<_, _> = patch::members(live.object.meta(part))
            .filter(|(key, _)| *key != operator.parent_label() && *key != operator.mark())
            .filter(|(key, _)| set.get(format!("f:{key}")).is_some())
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        earlier["metadata"][part] = applied.into();
    }
    // An empty map and a missing one look the same in the child, and have different digests.
    let mut candidates = vec![desired, earlier];
    for part in ["labels", "annotations"] {
        for mut candidate in candidates.clone() {
            if candidate["metadata"][part] == json!({}) {
                patch::merge(&mut candidate, &json!({"metadata": {part: null}}));
                candidates.push(candidate);
            }
        }
    }
    // Format 1 also passed tools' marks on to templates.
    for mut candidate in candidates.clone() {
        bookkeeping::carry(&mut candidate, live.object.value(), &|_| true);
        candidates.push(candidate);
    }
    [situation.key, &DigestKey::default()].iter().any(|key| {
        let digester = key.salted(situation.parent.object.uid());
        candidates.iter().any(|candidate| digester.of(Some(candidate)) == known.applied)
    })
}
