//! User content: the parts of an object that trigger handlers. It omits what operators and tools
//! write.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::{Map, Value};

use crate::{
    json::{
        self,
        digest::{Digest, Digester},
    },
    name::OperatorName,
    object::{Object, kopf},
    syntax::path::{BOOKKEEPING, FieldPath},
};

const NOT_USER_CONTENT: [&str; 4] = ["apiVersion", "kind", "metadata", "status"];

/// The top-level members of an object that a handler follows, in canonical order.
pub type View<'a> = BTreeMap<&'a str, Cow<'a, Value>>;

impl Object {
    /// What an update is about: labels, annotations, and every part other than metadata and status.
    pub fn user_content(&self) -> View<'_> {
        self.user_content_without(None)
    }

    /// The user content without this operator's pause annotation, and without its record even if
    /// malformed.
    pub fn user_content_for(&self, operator: &OperatorName) -> View<'_> {
        self.user_content_without(Some(operator))
    }

    fn user_content_without(&self, operator: Option<&OperatorName>) -> View<'_> {
        let keys = self.keys().into_iter().filter(|key| !NOT_USER_CONTENT.contains(key));
        let mut view: View =
            keys.filter_map(|key| Some((key, Cow::Borrowed(self.part(key)?)))).collect();
        view.extend(
            self.user_metadata(operator).map(|metadata| ("metadata", Cow::Owned(metadata))),
        );
        view
    }

    /// Whether [`user_content_and_status`](Self::user_content_and_status) is the same for both.
    pub fn has_same_content(&self, other: &Self) -> bool {
        self.has_same_body(other) && self.user_metadata(None) == other.user_metadata(None)
    }

    fn user_metadata(&self, operator: Option<&OperatorName>) -> Option<Value> {
        if !self.annotated && self.meta("labels").is_null() {
            return None;
        }
        let labels = self.meta("labels").as_object().cloned().unwrap_or_default();
        let maps = [("labels", labels), ("annotations", self.user_annotations(operator))];
        let maps = maps.into_iter().filter(|(_, map)| !map.is_empty());
        let metadata: Map<_, _> =
            maps.map(|(key, map)| (key.to_owned(), Value::Object(map))).collect();
        (!metadata.is_empty()).then(|| metadata.into())
    }

    /// A reconciler's input: the user content and the status.
    pub fn user_content_and_status(&self) -> View<'_> {
        let mut view = self.user_content();
        view.extend(self.part("status").map(|status| ("status", Cow::Borrowed(status))));
        view
    }

    /// The digest of [`Self::user_content_for`] as one JSON object, optionally with the status.
    pub(crate) fn digest(
        &self,
        digester: Digester<'_>,
        name: &OperatorName,
        with_status: bool,
    ) -> Digest {
        let mut view = self.user_content_for(name);
        if with_status && let Some(status) = self.part("status") {
            view.insert("status", Cow::Borrowed(status));
        }
        digester.of_members(view.iter().map(|(key, value)| (*key, &**value)))
    }

    /// One field, without anything that operators write for themselves.
    pub fn field(&self, path: &FieldPath, operator: &OperatorName) -> Option<Cow<'_, Value>> {
        let Some((root, below)) = path.keys().split_first() else {
            return Some(Cow::Borrowed(self.value()));
        };
        if root != "metadata" {
            return below
                .iter()
                .try_fold(self.part(root)?, |value, key| value.get(key))
                .map(Cow::Borrowed);
        }
        let mut metadata = self.value()["metadata"].as_object().cloned().unwrap_or_default();
        let finalizers = self.finalizers().filter(|finalizer| *finalizer != operator.finalizer());
        metadata.insert("finalizers".into(), finalizers.collect());
        metadata.insert("annotations".into(), self.user_annotations(Some(operator)).into());
        metadata.retain(|key, value| {
            let empty = value.as_array().is_some_and(Vec::is_empty)
                || value.as_object().is_some_and(Map::is_empty);
            !empty && !BOOKKEEPING.contains(&key.as_str())
        });
        path.get(&FieldPath::of(["metadata"]).nest(metadata.into())).cloned().map(Cow::Owned)
    }

    fn user_annotations(&self, operator: Option<&OperatorName>) -> Map<String, Value> {
        crate::json::patch::members(self.meta("annotations"))
            .filter(|(key, _)| {
                operator.is_none_or(|own| *key != own.record() && *key != own.paused())
            })
            .filter(|(key, value)| {
                !self.is_tool_annotation(key, value.as_str().unwrap_or_default())
            })
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// Part of the record's format: a change here changes digests, and so runs handlers.
    pub(crate) fn is_tool_annotation(&self, key: &str, value: &str) -> bool {
        match key.split_once('/') {
            None => false,
            Some(("kubectl.kubernetes.io", name)) => name == "last-applied-configuration",
            Some((_, "record")) if value.starts_with(json::RECORD_SIGNATURE) => true,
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
