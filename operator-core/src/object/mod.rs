//! One state of a Kubernetes object, of any kind, as JSON.
//!
//! The operator decides what to do with an object before any handler decodes it into a Rust type.
//! That decision reads only a few fields, so an [`Object`] decodes each part of its text when the
//! part is first asked for. Making an `Object` never fails, whatever a user has put into the
//! object.

pub mod kopf;
pub mod managed_fields;
pub(crate) mod quantity;
pub mod readiness;
#[cfg(test)]
mod tests;
pub mod user_content;
pub mod writers;

use std::sync::{Arc, OnceLock};

use serde_json::Value;

use crate::{
    json::{self, digest::Digest, lazy::LazyJson, patch, raw::RawObject},
    name::OperatorName,
    resource::Version,
};

/// One state of one object. It never changes: a newer state is another `Object`.
///
/// It has one of two forms, which give the same answers:
///
/// - **Lazy:** it has the JSON text in `lazy`, and `whole` is filled only if [`Self::value`] is
///   called. This is the usual form of an object from the runtime's cache.
/// - **Decoded:** `lazy` is `None`, and `whole` is filled from the start.
///
/// In this file, the *body* is everything but `apiVersion`, `kind` and `metadata`. So it includes
/// the status as well as the spec.
#[derive(Clone, Debug)]
pub struct Object {
    lazy: Option<LazyJson>,
    whole: OnceLock<Value>,
    /// The body nested too deeply to decode, so this has only the metadata.
    body_missing: bool,
    // The next three are read from the metadata once, because they are needed for every decision
    // about the object.
    version: Version,
    is_deleting: bool,
    has_annotations: bool,
    /// A cache for the digest of the [user content](user_content), by which `planner/input.rs`
    /// tells whether the object has changed. Index 0 has the digest without the status, and index 1
    /// with the status. The `u64` is a hash of the operator name and the digest key that the digest
    /// was made with, so that a digest is not reused under another name or key.
    pub(crate) digests: [OnceLock<(u64, Digest)>; 2],
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        self.value() == other.value() && self.body_missing == other.body_missing
    }
}

impl From<Value> for Object {
    fn from(value: Value) -> Self {
        Self::new(None, OnceLock::from(value))
    }
}

impl Object {
    fn new(lazy: Option<LazyJson>, whole: OnceLock<Value>) -> Self {
        let mut object = Self {
            lazy,
            whole,
            body_missing: false,
            version: Version::default(),
            is_deleting: false,
            has_annotations: false,
            digests: Default::default(),
        };
        object.version = Version::parse(object.resource_version());
        object.is_deleting = object.meta_string("deletionTimestamp").is_some();
        object.has_annotations = match &object.lazy {
            Some(lazy) => lazy.has_map_in_metadata("annotations"),
            None => object.meta("annotations").is_object(),
        };
        object
    }

    /// Reads an object from valid JSON. An object that nests too deeply to decode still has its
    /// metadata, so that its finalizer can be removed. See [`Self::body_missing`].
    pub fn parse(json: &[u8]) -> Self {
        Self::shared(&json.into())
    }

    /// Like [`Self::parse`], but shares the text instead of copying it.
    pub fn shared(json: &Arc<[u8]>) -> Self {
        match LazyJson::of(json) {
            Some(lazy) => Self::new(Some(lazy), OnceLock::new()),
            None => Self::decode(json),
        }
    }

    /// Like [`Self::parse`], but decodes everything now. That is cheaper if the caller is sure to
    /// read the whole [`Self::value`].
    pub fn decode(json: &[u8]) -> Self {
        if let Some(value) = json::parse(json) {
            return Self::from(value);
        }
        let metadata = decode_metadata_only(json).unwrap_or(Value::Null);
        Self { body_missing: true, ..Self::from(metadata) }
    }

    /// Whether the object could not be decoded whole, so that at most its metadata can be read.
    pub fn body_missing(&self) -> bool {
        self.body_missing
    }

    /// The whole object, decoded. Prefer [`Self::part`] and [`Self::meta`], which decode less.
    pub fn value(&self) -> &Value {
        self.whole.get_or_init(|| match &self.lazy {
            Some(lazy) => lazy.decode(),
            // Not reached: without `lazy`, `whole` is filled from the start.
            None => Value::Null,
        })
    }

    /// The whole object as JSON text.
    pub fn json(&self) -> Arc<[u8]> {
        match &self.lazy {
            Some(lazy) => lazy.json().clone(),
            None => self.value().to_string().into_bytes().into(),
        }
    }

    /// A value at the top level, such as `spec`.
    pub fn part(&self, key: &str) -> Option<&Value> {
        match &self.lazy {
            // If the whole object has been decoded already, do not decode the part a second time.
            Some(lazy) if key != "metadata" && self.whole.get().is_none() => lazy.part(key),
            _ => self.value().get(key),
        }
    }

    /// The keys of the top level. `metadata` may or may not be among them.
    pub(crate) fn keys(&self) -> Vec<&str> {
        match &self.lazy {
            Some(lazy) => lazy.keys().collect(),
            None => patch::members(self.value()).map(|(key, _)| key.as_str()).collect(),
        }
    }

    /// A value in `metadata`, such as `labels`; null if there is none.
    pub fn meta(&self, key: &str) -> &Value {
        match &self.lazy {
            Some(lazy) => lazy.meta(key).unwrap_or(&Value::Null),
            None => &self.value()["metadata"][key],
        }
    }

    fn meta_string(&self, key: &str) -> Option<&str> {
        match &self.lazy {
            Some(lazy) => lazy.meta_string(key),
            None => self.meta(key).as_str(),
        }
    }

    /// Whether `metadata` is a map, as it is in every object that an API server sends.
    pub(crate) fn has_metadata(&self) -> bool {
        self.lazy.is_some() || self.value()["metadata"].is_object()
    }

    /// `kind`.
    pub fn kind(&self) -> Option<&str> {
        match &self.lazy {
            Some(lazy) => lazy.kind(),
            None => self.value()["kind"].as_str(),
        }
    }

    /// `metadata.uid`; empty if the object has not been created yet.
    pub fn uid(&self) -> &str {
        self.meta_string("uid").unwrap_or_default()
    }

    /// `metadata.name`; empty if the API server has yet to generate it.
    pub fn name(&self) -> &str {
        self.meta_string("name").unwrap_or_default()
    }

    /// `metadata.namespace`; `None` for a cluster-scoped object.
    pub fn namespace(&self) -> Option<&str> {
        self.meta_string("namespace").filter(|namespace| !namespace.is_empty())
    }

    /// `metadata.resourceVersion`; empty if the object has not been created yet.
    pub fn resource_version(&self) -> &str {
        self.meta_string("resourceVersion").unwrap_or_default()
    }

    /// The `resourceVersion` in a form that can be compared with another.
    pub fn version(&self) -> Version {
        self.version
    }

    /// `metadata.generation`, for the kinds that have it.
    pub fn generation(&self) -> Option<i64> {
        self.meta("generation").as_i64()
    }

    /// Whether the object has a `deletionTimestamp`.
    pub fn is_deleting(&self) -> bool {
        self.is_deleting
    }

    /// The value of one label.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.meta("labels")[key].as_str()
    }

    /// The value of one annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        if self.has_annotations { self.meta("annotations")[key].as_str() } else { None }
    }

    /// `metadata.finalizers`, in order.
    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        patch::items(self.meta("finalizers")).iter().filter_map(Value::as_str)
    }

    /// Whether the object has this operator's finalizer.
    pub fn has_finalizer_of(&self, operator: &OperatorName) -> bool {
        self.finalizers().any(|finalizer| finalizer == operator.finalizer())
    }

    /// Whether a person has told this operator to leave the object alone, by setting the annotation
    /// `<operator>/paused` to anything but `false`.
    pub fn is_paused_for(&self, operator: &OperatorName) -> bool {
        self.annotation(operator.paused()).is_some_and(|value| value != "false")
    }

    /// The part of the merge patch `change` that would change the object; `None` if the patch would
    /// change nothing. Only the parts that `change` names are decoded.
    pub(crate) fn effect_of(&self, change: &Value) -> Option<Value> {
        match change {
            Value::Object(changes) if self.lazy.is_some() => {
                patch::effective_in(|key| self.part(key), changes)
            }
            _ => patch::effective(self.value(), change),
        }
    }

    /// A copy of the object with the merge patch `change` applied.
    pub(crate) fn patched(&self, change: &Value) -> Self {
        let mut value = self.value().clone();
        patch::merge(&mut value, change);
        Self::from(value)
    }

    /// Whether the two objects are equal apart from `apiVersion`, `kind` and `metadata`.
    pub fn has_same_body(&self, other: &Self) -> bool {
        let keys = self.keys().into_iter().chain(other.keys());
        keys.filter(|key| !["apiVersion", "kind", "metadata"].contains(key))
            .all(|key| self.has_same_part(other, key))
    }

    /// Whether both objects have the same value under the top-level `key`. The values are decoded
    /// only if they differ as text.
    fn has_same_part(&self, other: &Self, key: &str) -> bool {
        if let Some(text) = self.part_text(key)
            && other.part_text(key) == Some(text)
        {
            return true;
        }
        self.part(key) == other.part(key)
    }

    fn part_text(&self, key: &str) -> Option<&[u8]> {
        self.lazy.as_ref()?.part_text(key)
    }
}

/// The object with its metadata, an empty `apiVersion` and `kind`, and nothing else. `None` if even
/// the metadata cannot be decoded.
fn decode_metadata_only(json: &[u8]) -> Option<Value> {
    // Text that is no JSON map gives an object with empty metadata.
    let raw = RawObject::parse(json).unwrap_or_default();
    json::parse(raw.without_body().compact("", ""))
}
