//! Takes a snapshot of an object's state that is small enough to store, and has no secret values.
//!
//! An update handler that takes `Diff` or `Old` needs the state that it last handled, so a snapshot
//! of that state is stored in the *record*, the operator's annotation on the object. A value that
//! is secret or too large is replaced by its *digest*, a short hash.
//!
//! A snapshot is part of the record's format (see docs/record.md), so its JSON must not change:
//!
//! ```json
//! {"shown": {"spec": {"size": 1}}, "hidden": {"spec": {"password": "AAECAwQFBgcICQoL"}}}
//! ```

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{change::Change, comparison::Comparison};
use crate::{
    json::{self, digest::Digester, leaves::for_each_leaf, patch},
    redact::Secrecy,
    syntax::path::FieldPath,
};

/// The most bytes that one snapshot may take in a record.
pub const SNAPSHOT_LIMIT: usize = 16 * 1024;

/// What to leave out of a snapshot, from the least to the most. The first that fits is used.
const OMISSIONS: [Omission; 7] = [
    Omission::OnlySecrets,
    Omission::LargeLeaves { above_bytes: 1024 },
    Omission::LargeLeaves { above_bytes: 64 },
    Omission::LargeMapsToo { above_bytes: 64, from_depth: 4 },
    Omission::LargeMapsToo { above_bytes: 64, from_depth: 3 },
    Omission::LargeMapsToo { above_bytes: 64, from_depth: 2 },
    Omission::LargeMapsToo { above_bytes: 64, from_depth: 1 },
];

/// Which values get a digest in their place. Secret values always do.
#[derive(Clone, Copy)]
enum Omission {
    OnlySecrets,
    /// Each scalar or list whose JSON is longer than `above_bytes`.
    LargeLeaves {
        above_bytes: usize,
    },
    /// The large leaves, and also each map that is longer than `above_bytes` and whose path has at
    /// least `from_depth` keys. This is for a map with very many small values, where a digest for
    /// each would be no shorter.
    LargeMapsToo {
        above_bytes: usize,
        from_depth: usize,
    },
}

impl Omission {
    /// Whether `value`, whose path has `depth` keys, is left out because of its size.
    fn finds_too_large(self, value: &Value, depth: usize) -> bool {
        match self {
            Self::OnlySecrets => false,
            Self::LargeLeaves { above_bytes } => {
                !value.is_object() && json_size(value) > above_bytes
            }
            Self::LargeMapsToo { above_bytes, from_depth } => {
                (!value.is_object() || depth >= from_depth) && json_size(value) > above_bytes
            }
        }
    }
}

/// A state of an object, or of the part of it that a handler follows. Values that are secret or too
/// large are stored only as digests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The state without the values that were left out.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    shown: Value,
    /// The digest of each value that was left out, at that value's path; null if there are none.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    hidden: Value,
}

impl Snapshot {
    /// A snapshot with as much of `state` as `secrecy` and the size limit allow.
    pub fn take(state: &Value, secrecy: &Secrecy, digester: Digester<'_>) -> Self {
        for omission in OMISSIONS {
            let splitter = Splitter { secrecy, digester, omission };
            let parts = splitter.split(state, &mut Vec::new());
            let snapshot = Self {
                shown: parts.shown.unwrap_or(Value::Null),
                hidden: parts.hidden.unwrap_or(Value::Null),
            };
            if snapshot.fits_in_a_record() {
                return snapshot;
            }
        }
        // Nothing fits, so one digest stands for the whole state.
        Self { shown: Value::Null, hidden: digest_of(state, digester) }
    }

    /// A snapshot that leaves nothing out. It is for comparing two states in memory, and must not
    /// be stored.
    pub fn plain(state: Value) -> Self {
        Self { shown: state, hidden: Value::Null }
    }

    /// The state, if nothing was left out.
    pub fn whole(&self) -> Option<&Value> {
        if self.hidden.is_null() { Some(&self.shown) } else { None }
    }

    /// Whether the snapshot shows a secret value. That happens when a new release of the operator
    /// declares a field `sensitive`, and an earlier release took the snapshot.
    pub fn exposes(&self, secrecy: &Secrecy) -> bool {
        if secrecy.is_empty() {
            return false;
        }
        let mut shows_secret = false;
        for_each_leaf(&self.shown, |path, leaf| {
            // An empty map is what remains of a map whose values were all left out.
            if !leaf.is_object() && is_secret_leaf(leaf, path, secrecy) {
                shows_secret = true;
            }
        });
        shows_secret
    }

    /// What differs between this snapshot's value at `path` and `new`, field by field. `new` is the
    /// present value at `path`, or `None` if that is absent.
    pub fn changes(
        &self,
        path: &FieldPath,
        new: Option<&Value>,
        secrecy: &Secrecy,
        digester: Digester<'_>,
    ) -> Vec<Change> {
        let mut hidden = &self.hidden;
        for key in path.keys() {
            // A map above `path` was left out whole, so the old value at `path` is unknown.
            if hidden.is_string() {
                return vec![Change::unavailable(path, new, secrecy)];
            }
            hidden = &hidden[key];
        }
        let mut comparison = Comparison::at(path, secrecy, digester);
        comparison.compare(path.get(&self.shown), hidden, new);
        comparison.into_changes()
    }

    fn fits_in_a_record(&self) -> bool {
        let Ok(text) = serde_json::to_string(self) else { return false };
        text.len() <= SNAPSHOT_LIMIT && json::is_safe_in_a_record(&text)
    }
}

/// One attempt to divide a state into what a snapshot shows and what it hides.
struct Splitter<'a> {
    secrecy: &'a Secrecy,
    digester: Digester<'a>,
    omission: Omission,
}

/// What one value adds to each of a snapshot's two trees.
struct Parts {
    shown: Option<Value>,
    hidden: Option<Value>,
}

impl Splitter<'_> {
    /// Divides `value`, which is at `path` in the state.
    fn split<'v>(&self, value: &'v Value, path: &mut Vec<&'v str>) -> Parts {
        // A secret map is divided like any other, so that a diff can name the key that changed.
        let is_secret = !value.is_object() && is_secret_leaf(value, path, self.secrecy);
        if is_secret || self.omission.finds_too_large(value, path.len()) {
            return Parts { shown: None, hidden: Some(digest_of(value, self.digester)) };
        }
        let Value::Object(members) = value else {
            return Parts { shown: Some(value.clone()), hidden: None };
        };
        let mut shown = Map::new();
        let mut hidden = Map::new();
        for (key, member) in members {
            path.push(key);
            let parts = self.split(member, path);
            path.pop();
            if let Some(part) = parts.shown {
                shown.insert(key.clone(), part);
            }
            if let Some(part) = parts.hidden {
                hidden.insert(key.clone(), part);
            }
        }
        Parts { shown: Some(Value::Object(shown)), hidden: patch::non_empty(hidden) }
    }
}

/// Whether the scalar or list at `path` is secret. A snapshot treats a list as one value, so a list
/// with a secret anywhere in it is secret as a whole.
fn is_secret_leaf(leaf: &Value, path: &[&str], secrecy: &Secrecy) -> bool {
    if leaf.is_array() { secrecy.touches(path) } else { secrecy.covers(path) }
}

fn digest_of(value: &Value, digester: Digester<'_>) -> Value {
    Value::String(digester.of(Some(value)).to_string())
}

fn json_size(value: &Value) -> usize {
    serde_json::to_vec(value).map_or(usize::MAX, |json| json.len())
}
