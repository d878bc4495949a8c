//! Compares a snapshot of an object's previous state with its present state.
//!
//! The result is the list of changes in a handler's `Diff`.
//!
//! A snapshot *shows* most values as they were, and *hides* secret or large values by storing only
//! their digests. So three trees are walked side by side: the shown values, the digests of the
//! hidden values, and the present state. Maps are compared key by key. A list is one value.

use std::collections::BTreeSet;

use serde_json::Value;

use super::change::{Change, OldValue};
use crate::{
    json::{digest::Digester, float, patch},
    redact::Secrecy,
    syntax::path::FieldPath,
};

/// A comparison in progress.
pub(super) struct Comparison<'a> {
    secrecy: &'a Secrecy,
    digester: Digester<'a>,
    /// The path of the values that are being compared, from the top of the object.
    path: Vec<&'a str>,
    changes: Vec<Change>,
}

impl<'a> Comparison<'a> {
    /// Starts a comparison of the values at `path`.
    pub(super) fn at(path: &'a FieldPath, secrecy: &'a Secrecy, digester: Digester<'a>) -> Self {
        let path = path.keys().iter().map(String::as_str).collect();
        Self { secrecy, digester, path, changes: Vec::new() }
    }

    /// The changes that were found, sorted by path.
    pub(super) fn into_changes(self) -> Vec<Change> {
        self.changes
    }

    /// Compares the three trees at the current path. `shown` and `new` are `None` where the field
    /// is absent. `hidden` is a digest, a map with digests in it, or null if nothing here was
    /// hidden.
    pub(super) fn compare(
        &mut self,
        shown: Option<&'a Value>,
        hidden: &'a Value,
        new: Option<&'a Value>,
    ) {
        if let Value::String(old_digest) = hidden {
            if *old_digest != self.digester.of(new).to_string() {
                self.add_change(OldValue::Unavailable, new);
            }
            return;
        }
        let hidden_below = if hidden.is_null() { None } else { Some(hidden) };
        if let Some(keys) = keys_to_compare([shown, hidden_below, new]) {
            for key in keys {
                self.path.push(key);
                self.compare(member(shown, key), &hidden[key], member(new, key));
                self.path.pop();
            }
        } else if has_changed(shown, new) {
            // If part of the old value was hidden, what is shown is not the whole old value.
            let old = match (hidden_below, shown) {
                (Some(_), _) => OldValue::Unavailable,
                (None, Some(value)) => OldValue::Value(value.clone()),
                (None, None) => OldValue::Absent,
            };
            self.add_change(old, new);
        }
    }

    fn add_change(&mut self, old: OldValue, new: Option<&Value>) {
        let path = FieldPath::of(self.path.iter().copied());
        self.changes.push(Change::new(path, old, new, self.secrecy));
    }
}

/// The keys of all `sides`. `None` if the sides must be compared whole, because one of them is not
/// a map, or because none of them has a key.
fn keys_to_compare(sides: [Option<&Value>; 3]) -> Option<BTreeSet<&str>> {
    let mut keys = BTreeSet::new();
    for side in sides.into_iter().flatten() {
        keys.extend(side.as_object()?.keys().map(String::as_str));
    }
    if keys.is_empty() { None } else { Some(keys) }
}

fn member<'a>(map: Option<&'a Value>, key: &str) -> Option<&'a Value> {
    map?.get(key)
}

fn has_changed(old: Option<&Value>, new: Option<&Value>) -> bool {
    match (old, new) {
        // The first release of the SDK rounded some numbers when it stored them. A number that
        // differs only by that rounding has not changed.
        (Some(old), Some(new)) => !patch::same(old, new) && !float::is_recorded_as(new, old),
        (Some(_), None) | (None, Some(_)) => true,
        (None, None) => false,
    }
}
