//! A watched object as raw JSON, and the parts of it that handlers follow.

use std::{borrow::Cow, collections::BTreeMap, sync::OnceLock};

use serde_json::{Map, Value};

use crate::{
    digest::Digest,
    kopf,
    name::OperatorName,
    path::{BOOKKEEPING, FieldPath},
    record,
    resource::Version,
    wire::{self, Wire},
};

/// One state of one object.
#[derive(Clone, Debug)]
pub struct Object {
    value: Value,
    body_missing: bool,
    // Asked for at every step.
    version: Version,
    deleting: bool,
    annotated: bool,
    /// The planner asks for these several times in a turn: without the status and with it, each
    /// with the identity of the rules that it was made for.
    pub(crate) digests: [OnceLock<(u64, Digest)>; 2],
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        (&self.value, self.body_missing) == (&other.value, other.body_missing)
    }
}

/// The top-level members of an object that a handler follows, in canonical order.
pub type View<'a> = BTreeMap<&'a str, Cow<'a, Value>>;

impl From<Value> for Object {
    fn from(value: Value) -> Self {
        let metadata = &value["metadata"];
        let version = Version::parse(metadata["resourceVersion"].as_str().unwrap_or_default());
        let (deleting, annotated) =
            (metadata["deletionTimestamp"].is_string(), metadata["annotations"].is_object());
        Self { value, body_missing: false, version, deleting, annotated, digests: Default::default() }
    }
}

impl Object {
    /// Decodes an object. One that nests too deeply keeps its metadata, so that it can be released.
    pub fn parse(json: &[u8]) -> Self {
        wire::decode::<Value>(json).map(Self::from).unwrap_or_else(|_| {
            let shell = Wire::parse(json).unwrap_or_default().without_body().compact("", "");
            Self { body_missing: true, ..serde_json::from_slice::<Value>(&shell).unwrap_or_default().into() }
        })
    }

    /// The whole JSON.
    pub fn value(&self) -> &Value {
        &self.value
    }

    /// Whether only the metadata could be decoded.
    pub fn body_missing(&self) -> bool {
        self.body_missing
    }

    fn meta(&self, key: &str) -> &Value {
        &self.value["metadata"][key]
    }

    /// `metadata.uid`.
    pub fn uid(&self) -> &str {
        self.meta("uid").as_str().unwrap_or_default()
    }

    /// `metadata.name`.
    pub fn name(&self) -> &str {
        self.meta("name").as_str().unwrap_or_default()
    }

    /// `metadata.namespace`, if the object has one.
    pub fn namespace(&self) -> Option<&str> {
        self.meta("namespace").as_str().filter(|namespace| !namespace.is_empty())
    }

    /// `metadata.resourceVersion`.
    pub fn resource_version(&self) -> &str {
        self.meta("resourceVersion").as_str().unwrap_or_default()
    }

    /// The `resourceVersion` in a form that compares.
    pub fn version(&self) -> Version {
        self.version
    }

    /// `metadata.generation`, for kinds that count it.
    pub fn generation(&self) -> Option<i64> {
        self.meta("generation").as_i64()
    }

    /// Whether deletion has been asked for.
    pub fn is_deleting(&self) -> bool {
        self.deleting
    }

    /// One label.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.meta("labels")[key].as_str()
    }

    /// One annotation.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        if self.annotated { self.meta("annotations")[key].as_str() } else { None }
    }

    /// `metadata.finalizers`, in order.
    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        self.meta("finalizers").as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    /// Whether the operator's finalizer is on.
    pub fn is_held_by(&self, operator: &OperatorName) -> bool {
        self.finalizers().any(|finalizer| finalizer == operator.finalizer())
    }

    /// Whether a person has told the operator to leave it alone.
    pub fn is_paused_for(&self, operator: &OperatorName) -> bool {
        self.annotation(operator.paused()).is_some_and(|value| value != "false")
    }

    /// What an update is about: labels, annotations, and every part other than metadata and status.
    pub fn essence(&self) -> View<'_> {
        self.essence_without(None)
    }

    /// The essence as one operator sees it: without its pause annotation, or its record even if that holds rubbish.
    pub fn essence_for(&self, operator: &OperatorName) -> View<'_> {
        self.essence_without(Some(operator))
    }

    fn essence_without(&self, operator: Option<&OperatorName>) -> View<'_> {
        let (members, mut view) = (self.value.as_object().into_iter().flatten(), View::new());
        let body =
            members.filter(|(key, _)| !["apiVersion", "kind", "metadata", "status"].contains(&key.as_str()));
        view.extend(body.map(|(key, value)| (key.as_str(), Cow::Borrowed(value))));
        if !self.annotated && self.meta("labels").is_null() {
            return view;
        }
        let labels = self.meta("labels").as_object().cloned().unwrap_or_default();
        let maps = [("labels", labels), ("annotations", self.user_annotations(operator))];
        let maps = maps.into_iter().filter(|(_, map)| !map.is_empty());
        let metadata: Map<_, _> = maps.map(|(key, map)| (key.to_owned(), Value::Object(map))).collect();
        if !metadata.is_empty() {
            view.insert("metadata", Cow::Owned(metadata.into()));
        }
        view
    }

    /// What a reconciler follows: the essence and the status.
    pub fn essence_and_status(&self) -> View<'_> {
        self.with_status(self.essence())
    }

    /// Adds the status to a view of this object.
    pub fn with_status<'a>(&'a self, mut view: View<'a>) -> View<'a> {
        view.extend(self.value.get("status").map(|status| ("status", Cow::Borrowed(status))));
        view
    }

    /// One field, without anything that operators write for themselves.
    pub fn field(&self, path: &FieldPath, operator: &OperatorName) -> Option<Cow<'_, Value>> {
        if path.keys().first().is_none_or(|root| root != "metadata") {
            return path.get(&self.value).map(Cow::Borrowed);
        }
        let mut metadata = self.value["metadata"].as_object().cloned().unwrap_or_default();
        let finalizers = self.finalizers().filter(|finalizer| *finalizer != operator.finalizer());
        metadata.insert("finalizers".into(), finalizers.collect());
        metadata.insert("annotations".into(), self.user_annotations(Some(operator)).into());
        metadata.retain(|key, value| {
            let empty =
                value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty);
            !empty && !BOOKKEEPING.contains(&key.as_str())
        });
        path.get(&FieldPath::of(["metadata"]).nest(metadata.into())).cloned().map(Cow::Owned)
    }

    fn user_annotations(&self, operator: Option<&OperatorName>) -> Map<String, Value> {
        let annotations = self.meta("annotations").as_object().into_iter().flatten();
        annotations
            .filter(|(key, _)| operator.is_none_or(|own| *key != own.record() && *key != own.paused()))
            .filter(|(key, value)| !self.is_tool_annotation(key, value.as_str().unwrap_or_default()))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// Part of the record's format: a change here changes digests, and so runs handlers.
    fn is_tool_annotation(&self, key: &str, value: &str) -> bool {
        match key.split_once('/') {
            None => false,
            Some(("kubectl.kubernetes.io", name)) => name == "last-applied-configuration",
            Some((_, "record")) if value.starts_with(record::SIGNATURE) => true,
            Some((prefix, name)) => kopf::is_kopfs(self, prefix, name, value),
        }
    }
}

/// A view as one JSON object.
pub fn to_value(view: View<'_>) -> Value {
    view.into_iter().map(|(key, value)| (key, value.into_owned())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn bookkeeping_is_no_part_of_any_input() {
        let operator = OperatorName::new("db.example.com").unwrap();
        let plain =
            Object::from(json!({"metadata": {"uid": "u", "annotations": {"dns.io/record": "A"}}, "spec": 1}));
        let marked = Object::from(json!({"spec": 1, "metadata": {
            "uid": "u", "resourceVersion": "9", "generation": 2, "labels": {},
            "finalizers": ["db.example.com/finalizer"],
            "annotations": {
                "dns.io/record": "A",
                "other.example.com/record": "{\"v\":1}",
                "kopf.zalando.org/create_fn": "{}",
                "old.example.com/kopf-managed": "yes",
                "old.example.com/create_fn": "{\"started\":\"2026\"}",
                "kubectl.kubernetes.io/last-applied-configuration": "{}",
            },
        }}));
        assert_eq!(
            to_value(marked.essence()),
            json!({"spec": 1, "metadata": {"annotations": {"dns.io/record": "A"}}})
        );
        let metadata = FieldPath::of(["metadata"]);
        assert_eq!(marked.field(&metadata, &operator), plain.field(&metadata, &operator));
    }

    #[test]
    fn rubbish_in_our_own_record_is_no_part_of_any_input() {
        let operator = OperatorName::new("db.example.com").unwrap();
        let object = Object::from(json!({"metadata": {"annotations": {"db.example.com/record": "{"}}}));
        assert!(object.essence_for(&operator).is_empty());
        assert_eq!(object.field(&FieldPath::of(["metadata", "annotations"]), &operator), None);
    }

    #[test]
    fn an_object_that_nests_too_deeply_keeps_its_metadata() {
        let deep = format!(r#"{{"metadata":{{"uid":"u"}},"spec":{}{}}}"#, "[".repeat(500), "]".repeat(500));
        let object = Object::parse(deep.as_bytes());
        assert!(object.body_missing());
        assert_eq!(object.uid(), "u");
    }
}
