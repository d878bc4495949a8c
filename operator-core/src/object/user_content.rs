//! An object's *user content*: the parts whose change makes an update handler run.
//!
//! That is the labels, the annotations, and all of the top level except `apiVersion`, `kind`,
//! `metadata` and `status`. Annotations that operators and tools write for themselves are left out.
//! Otherwise each write of an operator's record (the annotation with its progress) would look like
//! an update, and two operators on one object would wake each other forever.
//!
//! Digests of the user content are stored in clusters. So what counts as user content must never
//! change, or an upgrade would run the update handlers of objects that nobody has edited.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::{Map, Value};

use crate::{
    json::{
        self,
        digest::{Digest, Digester},
        leaves::value_at,
        patch,
    },
    name::OperatorName,
    object::{Object, kopf},
    syntax::path::{BOOKKEEPING, FieldPath},
};

const NOT_USER_CONTENT: [&str; 4] = ["apiVersion", "kind", "metadata", "status"];

/// Some of an object's top-level values, sorted by key. They are borrowed from the object, except
/// for `metadata`, which is rebuilt with only the labels and the user's annotations.
pub type Content<'a> = BTreeMap<&'a str, Cow<'a, Value>>;

/// The content as one JSON map.
pub fn to_value(content: Content<'_>) -> Value {
    content.into_iter().map(|(key, value)| (key, value.into_owned())).collect()
}

impl Object {
    /// The user content.
    pub fn user_content(&self) -> Content<'_> {
        self.collect_content(None)
    }

    /// The user content as `operator` sees it: without the annotation that pauses this operator,
    /// and without this operator's record even if the record is too damaged to be recognised.
    pub fn user_content_for(&self, operator: &OperatorName) -> Content<'_> {
        self.collect_content(Some(operator))
    }

    /// The user content and the status, which together are what a reconcile handler follows.
    pub fn user_content_and_status(&self) -> Content<'_> {
        let mut content = self.user_content();
        self.add_status_to(&mut content);
        content
    }

    /// Whether the two objects have the same [user content and
    /// status](Self::user_content_and_status).
    pub fn has_same_content(&self, other: &Self) -> bool {
        self.has_same_body(other) && self.user_metadata(None) == other.user_metadata(None)
    }

    /// The digest of [`Self::user_content_for`] as one JSON map, which includes the status if
    /// `with_status` is set.
    pub(crate) fn digest(
        &self,
        digester: Digester<'_>,
        operator: &OperatorName,
        with_status: bool,
    ) -> Digest {
        let mut content = self.user_content_for(operator);
        if with_status {
            self.add_status_to(&mut content);
        }
        digester.of_members(content.iter().map(|(key, value)| (*key, value.as_ref())))
    }

    /// The value at `path`, for a handler that follows one field. Under `metadata`, whatever the
    /// operator's own writes change is left out, so that the handler does not trigger itself.
    pub fn field(&self, path: &FieldPath, operator: &OperatorName) -> Option<Cow<'_, Value>> {
        let Some((first_key, other_keys)) = path.keys().split_first() else {
            return Some(Cow::Borrowed(self.value()));
        };
        if first_key == "metadata" {
            let metadata = self.metadata_without_bookkeeping(operator);
            value_at(&metadata, other_keys).cloned().map(Cow::Owned)
        } else {
            value_at(self.part(first_key)?, other_keys).map(Cow::Borrowed)
        }
    }

    /// Whether an annotation is one that a tool writes for itself: kubectl's copy of the last
    /// apply, any operator's record, or kopf's state.
    pub(crate) fn is_tool_annotation(&self, key: &str, value: &str) -> bool {
        match key.split_once('/') {
            None => false,
            Some(("kubectl.kubernetes.io", name)) => name == "last-applied-configuration",
            Some((_, "record")) if value.starts_with(json::RECORD_SIGNATURE) => true,
            Some((prefix, name)) => kopf::Annotation { prefix, name, value }.is_kopfs(self),
        }
    }

    /// The user content. If `operator` is given, its own annotations are left out too.
    fn collect_content(&self, operator: Option<&OperatorName>) -> Content<'_> {
        let mut content = Content::new();
        for key in self.keys() {
            if !NOT_USER_CONTENT.contains(&key)
                && let Some(part) = self.part(key)
            {
                content.insert(key, Cow::Borrowed(part));
            }
        }
        if let Some(metadata) = self.user_metadata(operator) {
            content.insert("metadata", Cow::Owned(metadata));
        }
        content
    }

    fn add_status_to<'a>(&'a self, content: &mut Content<'a>) {
        if let Some(status) = self.part("status") {
            content.insert("status", Cow::Borrowed(status));
        }
    }

    /// A `metadata` with only the labels and the user's annotations; `None` if there are neither.
    fn user_metadata(&self, operator: Option<&OperatorName>) -> Option<Value> {
        let mut metadata = Map::new();
        if let Value::Object(labels) = self.meta("labels")
            && !labels.is_empty()
        {
            metadata.insert("labels".into(), Value::Object(labels.clone()));
        }
        if self.has_annotations
            && let Some(annotations) = patch::non_empty(self.user_annotations(operator))
        {
            metadata.insert("annotations".into(), annotations);
        }
        patch::non_empty(metadata)
    }

    fn user_annotations(&self, operator: Option<&OperatorName>) -> Map<String, Value> {
        let mut annotations = Map::new();
        for (key, value) in patch::members(self.meta("annotations")) {
            let is_operators_own = operator
                .is_some_and(|operator| key == operator.record() || key == operator.paused());
            // The API server stores only strings here.
            let text = value.as_str().unwrap_or_default();
            if !is_operators_own && !self.is_tool_annotation(key, text) {
                annotations.insert(key.clone(), value.clone());
            }
        }
        annotations
    }

    /// All of `metadata`, without the operator's finalizer, the tools' annotations, and the fields
    /// that change with every write.
    fn metadata_without_bookkeeping(&self, operator: &OperatorName) -> Value {
        let mut metadata = self.value()["metadata"].as_object().cloned().unwrap_or_default();
        let finalizers = self.finalizers().filter(|finalizer| *finalizer != operator.finalizer());
        metadata.insert("finalizers".into(), finalizers.collect());
        metadata.insert("annotations".into(), self.user_annotations(Some(operator)).into());
        // Drop empty lists and maps too. If the only finalizer is the operator's, the handler must
        // see no `finalizers` at all, as in the object that the user wrote.
        metadata.retain(|key, value| {
            !is_empty_collection(value) && !BOOKKEEPING.contains(&key.as_str())
        });
        Value::Object(metadata)
    }
}

fn is_empty_collection(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn bookkeeping_is_no_part_of_any_input() {
        let operator = OperatorName::new("db.example.com").unwrap();
        let plain = Object::from(
            json!({"metadata": {"uid": "u", "annotations": {"dns.io/record": "A"}}, "spec": 1}),
        );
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
            to_value(marked.user_content()),
            json!({"spec": 1, "metadata": {"annotations": {"dns.io/record": "A"}}})
        );
        let metadata = FieldPath::of(["metadata"]);
        assert_eq!(marked.field(&metadata, &operator), plain.field(&metadata, &operator));
    }

    #[test]
    fn rubbish_in_our_own_record_is_no_part_of_any_input() {
        let operator = OperatorName::new("db.example.com").unwrap();
        let object =
            Object::from(json!({"metadata": {"annotations": {"db.example.com/record": "{"}}}));
        assert!(object.user_content_for(&operator).is_empty());
        assert_eq!(object.field(&FieldPath::of(["metadata", "annotations"]), &operator), None);
    }
}
