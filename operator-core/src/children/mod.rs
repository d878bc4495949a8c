//! The decisions about children: whose an object is, whether it is up to date, and how to make it
//! so.

pub mod bookkeeping;
mod compare;
pub mod fields;
mod owner;
pub mod refusal;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

pub use self::{
    compare::{Drift, body_fingerprint, drift, has_body_of, has_metadata_of, state_fingerprint},
    owner::{Claim, Parent, can_own, is_adoptable, is_orphaned, unblock_owner_deletion},
};
use crate::json::patch;

/// How a parent is being deleted, if not in the background. The greater one wins, since it deletes
/// less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cascade {
    /// The parent waits for its children.
    Foreground,
    /// The children stay.
    Orphan,
}

impl Cascade {
    /// Reads it from the finalizers of an object that is being deleted.
    pub fn of(has_finalizer: impl Fn(&str) -> bool) -> Option<Self> {
        let foreground = || has_finalizer("foregroundDeletion").then_some(Self::Foreground);
        has_finalizer("orphan").then_some(Self::Orphan).or_else(foreground)
    }
}

/// Removes the status and server-set metadata from `wanted`.
pub fn strip_server_fields(wanted: &mut Value, is_secret: bool) {
    patch::drop_nulls(wanted);
    let Some(members) = wanted.as_object_mut() else { return };
    members.remove("status");
    if let Some(Value::Object(metadata)) = members.get_mut("metadata") {
        let ours = [
            "name",
            "generateName",
            "namespace",
            "labels",
            "annotations",
            "finalizers",
            "ownerReferences",
        ];
        metadata.retain(|key, _| ours.contains(&key.as_str()));
    }
    // The server folds stringData into data, where apply can neither compare nor remove it.
    if is_secret && let Some(Value::Object(texts)) = members.remove("stringData") {
        let encoded = texts
            .iter()
            .map(|(key, text)| (key, BASE64_STANDARD.encode(text.as_str().unwrap_or_default())));
        patch::merge(wanted, &json!({"data": encoded.collect::<Value>()}));
    }
}
