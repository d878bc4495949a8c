//! The previous state as a record keeps it, and what has changed since.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    json::{self, digest::Digester, float, patch},
    redact::{HIDDEN, Secrecy},
    syntax::path::FieldPath,
};

/// The most that one previous state may take in a record.
pub const SNAPSHOT_LIMIT: usize = 16 * 1024;

/// Part of an object. Values that are secret or too large are kept as digests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(default, skip_serializing_if = "Value::is_null")]
    shown: Value,
    /// The same tree as `shown`, with a digest wherever a value was left out.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    hidden: Value,
}

/// What a snapshot omits: values larger than `size` that are leaves or are at least `depth` deep.
#[derive(Clone, Copy)]
struct Coarseness {
    size: usize,
    depth: usize,
}

impl Snapshot {
    /// Keeps as much of `state` as secrecy and the size limit allow.
    pub fn take(state: &Value, secrecy: &Secrecy, digester: Digester<'_>) -> Self {
        let by_size = [usize::MAX, 1024, 64].map(|size| Coarseness { size, depth: usize::MAX });
        let by_depth = [4, 3, 2, 1].map(|depth| Coarseness { size: 64, depth });
        for coarseness in by_size.into_iter().chain(by_depth) {
            let (shown, hidden) = split(state, &mut Vec::new(), secrecy, coarseness, digester);
            let snapshot =
                Self { shown: shown.unwrap_or_default(), hidden: hidden.unwrap_or_default() };
            let fits =
                |text: String| text.len() <= SNAPSHOT_LIMIT && json::is_safe_in_a_record(&text);
            if serde_json::to_string(&snapshot).is_ok_and(fits) {
                return snapshot;
            }
        }
        Self { shown: Value::Null, hidden: digester.of(Some(state)).to_string().into() }
    }

    /// A snapshot that hides nothing, for comparing two states at hand.
    pub fn plain(state: Value) -> Self {
        Self { shown: state, hidden: Value::Null }
    }

    /// The state, if nothing was left out.
    pub fn whole(&self) -> Option<&Value> {
        self.hidden.is_null().then_some(&self.shown)
    }

    /// Whether it holds a plain value that was declared secret after the snapshot was taken.
    pub fn exposes(&self, secrecy: &Secrecy) -> bool {
        fn walk(value: &Value, at: &mut Vec<String>, secrecy: &Secrecy) -> bool {
            let Value::Object(members) = value else { return is_secret_leaf(value, at, secrecy) };
            members.iter().any(|(key, member)| below(at, key, |at| walk(member, at, secrecy)))
        }
        walk(&self.shown, &mut Vec::new(), secrecy)
    }

    /// What differs between this snapshot's value at `path` and `new`, leaf by leaf.
    pub fn changes(
        &self,
        path: &FieldPath,
        new: Option<&Value>,
        secrecy: &Secrecy,
        digester: Digester<'_>,
    ) -> Vec<Change> {
        let mut hidden = &self.hidden;
        for key in path.keys() {
            if hidden.is_string() {
                return vec![Change::unavailable(path, new, secrecy)];
            }
            hidden = &hidden[key];
        }
        let mut comparison = Comparison { secrecy, digester, found: Vec::new() };
        comparison.walk(path.get(&self.shown), hidden, new, &mut path.keys().to_vec());
        comparison.found
    }
}

fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(usize::MAX, |json| json.len())
}

fn below<T>(at: &mut Vec<String>, key: &str, visit: impl FnOnce(&mut Vec<String>) -> T) -> T {
    at.push(key.into());
    let result = visit(at);
    at.pop();
    result
}

/// A path cannot enter a list, so a list with a secret anywhere in it is secret as a whole.
fn is_secret_leaf(value: &Value, at: &[String], secrecy: &Secrecy) -> bool {
    if value.is_array() { secrecy.touches(at) } else { secrecy.covers(at) }
}

fn split(
    value: &Value,
    at: &mut Vec<String>,
    secrecy: &Secrecy,
    coarseness: Coarseness,
    digester: Digester<'_>,
) -> (Option<Value>, Option<Value>) {
    let too_large = || coarseness.size != usize::MAX && json_size(value) > coarseness.size;
    match value {
        Value::Object(members) if at.len() < coarseness.depth || !too_large() => {
            let (mut shown, mut hidden) = (Map::new(), Map::new());
            for (key, member) in members {
                let parts = below(at, key, |at| split(member, at, secrecy, coarseness, digester));
                shown.extend(parts.0.map(|part| (key.clone(), part)));
                hidden.extend(parts.1.map(|part| (key.clone(), part)));
            }
            (Some(shown.into()), (!hidden.is_empty()).then(|| hidden.into()))
        }
        _ if is_secret_leaf(value, at, secrecy) || too_large() => {
            (None, Some(digester.of(Some(value)).to_string().into()))
        }
        _ => (Some(value.clone()), None),
    }
}

fn is_same(recorded: &Value, new: &Value) -> bool {
    patch::same(recorded, new) || float::is_recorded_as(new, recorded)
}

struct Comparison<'a> {
    secrecy: &'a Secrecy,
    digester: Digester<'a>,
    found: Vec<Change>,
}

impl Comparison<'_> {
    fn walk(
        &mut self,
        old: Option<&Value>,
        hidden: &Value,
        new: Option<&Value>,
        at: &mut Vec<String>,
    ) {
        if let Value::String(digest) = hidden {
            if *digest != self.digester.of(new).to_string() {
                self.found.push(Change::unavailable(&FieldPath::of(at.clone()), new, self.secrecy));
            }
            return;
        }
        let sides = [old, Some(hidden).filter(|hidden| !hidden.is_null()), new];
        let keys: BTreeSet<_> = sides
            .iter()
            .flatten()
            .filter_map(|side| side.as_object())
            .flat_map(Map::keys)
            .collect();
        if !keys.is_empty() && sides.iter().flatten().all(|side| side.is_object()) {
            for key in keys {
                let [old, new] = [old, new].map(|side| side.and_then(|side| side.get(key)));
                below(at, key, |at| self.walk(old, &hidden[key], new, at));
            }
        } else if old.zip(new).map_or(old.or(new).is_some(), |(old, new)| !is_same(old, new)) {
            let old = match old {
                _ if !hidden.is_null() => OldValue::Unavailable,
                Some(value) => OldValue::Value(value.clone()),
                None => OldValue::Absent,
            };
            let secret = self.secrecy.touches(at);
            self.found.push(Change {
                path: FieldPath::of(at.clone()),
                old,
                new: new.cloned(),
                secret,
            });
        }
    }
}

/// What a field held before a change.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum OldValue {
    /// The field did not exist.
    Absent,
    /// The field held this.
    Value(Value),
    /// The record does not keep the value: it is secret, or too large.
    Unavailable,
}

/// One field that was added, changed or removed. `Debug` hides secret values.
#[derive(Clone, PartialEq)]
pub struct Change {
    path: FieldPath,
    old: OldValue,
    new: Option<Value>,
    secret: bool,
}

impl Change {
    pub(crate) fn unavailable(path: &FieldPath, new: Option<&Value>, secrecy: &Secrecy) -> Self {
        let secret = secrecy.touches(path.keys());
        Self { path: path.clone(), old: OldValue::Unavailable, new: new.cloned(), secret }
    }

    /// The field's path from the top of the object, such as `spec.size`.
    pub fn path(&self) -> String {
        self.path.to_string()
    }

    /// The keys of the path, outermost first.
    pub fn keys(&self) -> &[String] {
        self.path.keys()
    }

    /// What the field held.
    pub fn old_value(&self) -> &OldValue {
        &self.old
    }

    /// What the field holds now; `None` if it was removed.
    pub fn new_value(&self) -> Option<&Value> {
        self.new.as_ref()
    }
}

impl fmt::Debug for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |value: Option<&Value>| match value {
            None => "absent".into(),
            Some(_) if self.secret => HIDDEN.into(),
            Some(value) => value.to_string(),
        };
        let old = match &self.old {
            OldValue::Absent => show(None),
            OldValue::Value(value) => show(Some(value)),
            OldValue::Unavailable => "unavailable".into(),
        };
        write!(out, "{}: {old} -> {}", self.path, show(self.new.as_ref()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{json::digest::DigestKey, resource::ResourceId};

    fn compare(old: &Value, new: &Value, secrecy: &Secrecy) -> (String, String) {
        let key = DigestKey::default();
        let snapshot = Snapshot::take(old, secrecy, key.salted("u"));
        assert!(!snapshot.exposes(secrecy));
        let changes = snapshot.changes(&FieldPath::default(), Some(new), secrecy, key.salted("u"));
        (serde_json::to_string(&snapshot).unwrap(), format!("{changes:?}"))
    }

    #[test]
    fn changes_are_reported_leaf_by_leaf() {
        let old = json!({"spec": {"a": 1, "b": false, "same": [1], "shape": {"x": 1}}});
        let new = json!({"spec": {"a": 2, "c": {"d": ""}, "same": [1], "shape": 1}});
        assert_eq!(
            compare(&old, &new, &Secrecy::default()).1,
            r#"[spec.a: 1 -> 2, spec.b: false -> absent, spec.c.d: absent -> "", spec.shape: {"x":1} -> 1]"#
        );
    }

    #[test]
    fn a_secret_reports_changed_keys_and_keeps_no_value() {
        let secrecy = Secrecy::new(&ResourceId::new("", "v1", "secrets"), []);
        let old = json!({"data": {"kept": "MARKER", "changed": "MARKER", "removed": "MARKER"}});
        let new = json!({"data": {"kept": "MARKER", "changed": "MARKER2", "added": "MARKER"}});
        let (stored, changes) = compare(&old, &new, &secrecy);
        assert!(!stored.contains("MARKER"));
        assert_eq!(
            changes,
            "[data.added: absent -> [hidden], data.changed: unavailable -> [hidden], \
             data.removed: unavailable -> absent]"
        );
        assert!(Snapshot::plain(old).exposes(&secrecy));
    }

    #[test]
    fn a_large_state_fits_and_keeps_its_small_values() {
        let old = json!({"data": {"big": "x".repeat(100_000), "small": 1}});
        let (stored, changes) =
            compare(&old, &json!({"data": {"big": "y", "small": 2}}), &Secrecy::default());
        assert!(stored.len() < 200);
        assert_eq!(changes, r#"[data.big: unavailable -> "y", data.small: 1 -> 2]"#);

        let many = json!({"data": (0..5000).map(|n| (format!("key{n}"), n)).collect::<Value>()});
        let (stored, changes) = compare(&many, &many, &Secrecy::default());
        assert!(stored.len() <= SNAPSHOT_LIMIT);
        assert_eq!(changes, "[]");
    }
}
