//! A watched object as raw JSON.

pub mod kopf;
pub mod managed_fields;
pub mod readiness;
pub mod user_content;

use std::sync::{Arc, OnceLock};

use serde_json::Value;

use crate::{
    backoff::fingerprint,
    json::{self, digest::Digest, lazy::LazyJson, patch, raw::RawObject},
    name::OperatorName,
    resource::Version,
};

/// One state of one object.
#[derive(Clone, Debug)]
pub struct Object {
    /// If this is `None`, `whole` is set from the start.
    lazy: Option<LazyJson>,
    whole: OnceLock<Value>,
    body_missing: bool,
    // Cached, because every step reads them.
    version: Version,
    deleting: bool,
    pub(crate) annotated: bool,
    /// The user content's digests without and with the status, cached because a pass needs them
    /// several times. Each is stored with a fingerprint of the operator name and digest key that it
    /// was made with.
    pub(crate) digests: [OnceLock<(u64, Digest)>; 2],
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        (self.value(), self.body_missing) == (other.value(), other.body_missing)
    }
}

impl From<Value> for Object {
    fn from(value: Value) -> Self {
        Self::new(None, value.into())
    }
}

impl Object {
    fn new(lazy: Option<LazyJson>, whole: OnceLock<Value>) -> Self {
        let (body_missing, version, deleting, annotated, digests) = Default::default();
        let mut object = Self { lazy, whole, body_missing, version, deleting, annotated, digests };
        object.version = Version::parse(object.resource_version());
        object.deleting = object.meta_text("deletionTimestamp").is_some();
        object.annotated = match &object.lazy {
            Some(lazy) => lazy.has_map_in_metadata("annotations"),
            None => object.meta("annotations").is_object(),
        };
        object
    }

    /// Reads valid JSON. An object that nests too deeply keeps its metadata, so its finalizer can
    /// be removed.
    pub fn parse(json: &[u8]) -> Self {
        Self::shared(&json.into())
    }

    /// The same, with no copy of the text.
    pub fn shared(json: &Arc<[u8]>) -> Self {
        LazyJson::of(json)
            .map_or_else(|| Self::decode(json), |lazy| Self::new(Some(lazy), OnceLock::new()))
    }

    /// The same as [`parse`](Self::parse), and cheaper if the whole [`value`](Self::value) is sure
    /// to be read.
    pub fn decode(json: &[u8]) -> Self {
        json::parse(json).map(Self::from).unwrap_or_else(|| {
            let shell = RawObject::parse(json).unwrap_or_default().without_body().compact("", "");
            Self { body_missing: true, ..json::parse(shell).unwrap_or_default().into() }
        })
    }

    /// The whole JSON. The narrower methods decode less.
    pub fn value(&self) -> &Value {
        self.whole.get_or_init(|| self.lazy.as_ref().map(LazyJson::decode).unwrap_or_default())
    }

    /// The whole JSON as text.
    pub fn json(&self) -> Arc<[u8]> {
        self.lazy.as_ref().map_or_else(
            || self.value().to_string().into_bytes().into(),
            |lazy| lazy.json().clone(),
        )
    }

    /// A hash of the text without the status, and with only the keys of `metadata` that `includes`
    /// accepts. It is for use within one process, and decodes nothing.
    pub(crate) fn fingerprint(&self, includes: fn(&[u8]) -> bool) -> u64 {
        let reparsed = self.lazy.is_none().then(|| LazyJson::of(&self.json())).flatten();
        let Some([body, metadata]) = self.lazy.as_ref().or(reparsed.as_ref()).map(LazyJson::texts)
        else {
            return fingerprint(self.value());
        };
        let members = body
            .filter(|(key, _)| *key != b"status")
            .chain(metadata.filter(|(key, _)| includes(key)));
        fingerprint(members.collect::<Vec<_>>())
    }

    /// Whether the two have the same at the top level, their type and `metadata` aside. Only what
    /// differs as text is decoded.
    pub fn has_same_body(&self, other: &Self) -> bool {
        let is_same_text = |key| {
            let [ours, theirs] = [self, other].map(|object| object.lazy.as_ref()?.part_text(key));
            ours.is_some() && ours == theirs
        };
        let mut all = self
            .keys()
            .into_iter()
            .chain(other.keys())
            .filter(|key| !["apiVersion", "kind", "metadata"].contains(key));
        all.all(|key| is_same_text(key) || self.part(key) == other.part(key))
    }

    /// Whether only the metadata could be decoded.
    pub fn body_missing(&self) -> bool {
        self.body_missing
    }

    /// A member of the top level.
    pub fn part(&self, key: &str) -> Option<&Value> {
        match self.lazy.as_ref().filter(|_| key != "metadata" && self.whole.get().is_none()) {
            Some(lazy) => lazy.part(key),
            None => self.value().get(key),
        }
    }

    /// The keys of the top level; `metadata` may be left out.
    pub(crate) fn keys(&self) -> Vec<&str> {
        match &self.lazy {
            Some(lazy) => lazy.keys().collect(),
            None => patch::members(self.value()).map(|(key, _)| &**key).collect(),
        }
    }

    /// A member of `metadata`; null if there is none.
    pub fn meta(&self, key: &str) -> &Value {
        match &self.lazy {
            Some(lazy) => lazy.meta(key).unwrap_or(&Value::Null),
            None => &self.value()["metadata"][key],
        }
    }

    fn meta_text(&self, key: &str) -> Option<&str> {
        match &self.lazy {
            Some(lazy) => lazy.meta_text(key),
            None => self.meta(key).as_str(),
        }
    }

    /// Whether `metadata` is a map, as it is in all that a server sends.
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

    /// `metadata.uid`.
    pub fn uid(&self) -> &str {
        self.meta_text("uid").unwrap_or_default()
    }

    /// `metadata.name`.
    pub fn name(&self) -> &str {
        self.meta_text("name").unwrap_or_default()
    }

    /// `metadata.namespace`, if the object has one.
    pub fn namespace(&self) -> Option<&str> {
        self.meta_text("namespace").filter(|namespace| !namespace.is_empty())
    }

    /// `metadata.resourceVersion`.
    pub fn resource_version(&self) -> &str {
        self.meta_text("resourceVersion").unwrap_or_default()
    }

    /// The part of a merge patch that would change the object; `None` if there is none.
    pub(crate) fn effect_of(&self, change: &Value) -> Option<Value> {
        match change.as_object().filter(|_| self.lazy.is_some()) {
            Some(changes) => patch::effective_in(|key| self.part(key), changes),
            None => patch::effective(self.value(), change),
        }
    }

    /// A copy of the object with a merge patch applied.
    pub(crate) fn patched(&self, change: &Value) -> Self {
        let mut value = self.value().clone();
        patch::merge(&mut value, change);
        value.into()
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
    pub fn has_finalizer_of(&self, operator: &OperatorName) -> bool {
        self.finalizers().any(|finalizer| finalizer == operator.finalizer())
    }

    /// Whether a person has told the operator to leave it alone.
    pub fn is_paused_for(&self, operator: &OperatorName) -> bool {
        self.annotation(operator.paused()).is_some_and(|value| value != "false")
    }
}

#[cfg(test)]
mod tests {
    use std::borrow::Cow;

    use serde_json::json;

    use super::*;
    use crate::object::user_content::to_value;

    /// JSON text with the cases that lazy parsing could get wrong, in rough order of rarity.
    fn text(rng: &mut fastrand::Rng, depth: u8) -> String {
        const SCALARS: [&str; 22] = [
            "1",
            "-7",
            "true",
            "null",
            r#""a""#,
            r#""""#,
            "false",
            "0",
            r#""é\n\"\\""#,
            r#""}],:""#,
            "2.5",
            "1.0",
            "-0",
            r#""\u003c\u0026""#,
            r#""\/""#,
            r#""\u0001\b""#,
            r#""\ud83d\ude00""#,
            "1e3",
            "999999999999999999",
            "18446744073709551616",
            " 1",
            "1 ",
        ];
        let count = rng.usize(..4);
        if rng.u8(..40) == 0 {
            let levels = rng.usize(122..129);
            return format!("{}{}", "[".repeat(levels), "]".repeat(levels));
        }
        match rng.u8(..4) {
            0 | 1 if depth > 0 => format!("{{{}}}", members(rng, count, depth - 1)),
            2 if depth > 0 => {
                format!(
                    "[{}]",
                    (0..count).map(|_| text(rng, depth - 1)).collect::<Vec<_>>().join(",")
                )
            }
            _ => SCALARS[rng.usize(..SCALARS.len()).min(rng.usize(..SCALARS.len() * 2))].into(),
        }
    }

    fn members(rng: &mut fastrand::Rng, count: usize, depth: u8) -> String {
        const KEYS: [&str; 10] = [
            "a",
            "a!",
            "a b",
            "",
            "é",
            "spec",
            "status",
            "Z",
            r"a\n",
            "$serde_json::private::RawValue",
        ];
        let mut keys: Vec<_> =
            (0..count).map(|_| KEYS[rng.usize(..KEYS.len()).min(rng.usize(..16))]).collect();
        if rng.u8(..4) > 0 {
            keys.sort_unstable();
        }
        keys.iter()
            .map(|key| format!("\"{key}\":{}", text(rng, depth)))
            .collect::<Vec<_>>()
            .join(",")
    }

    #[test]
    fn a_lazy_object_answers_as_a_decoded_one_does() {
        let (mut rng, key) =
            (fastrand::Rng::with_seed(8), crate::json::digest::DigestKey::default());
        let (operator, digester) = (OperatorName::new("db.example.com").unwrap(), key.salted("u"));
        let (mut lazy_count, mut undecodable) = (0, 0);
        for _ in 0..20_000 {
            let field = ["name", "labels", "annotations", "deletionTimestamp", "finalizers"]
                [rng.usize(..5)];
            let (value, count) = (text(&mut rng, 1), rng.usize(1..3));
            let body = members(&mut rng, count, 3);
            let json =
                format!(r#"{{"kind":"K","metadata":{{"uid":"u","{field}":{value}}},{body}}}"#);
            let (lazy, eager) = (Object::parse(json.as_bytes()), Object::decode(json.as_bytes()));
            lazy_count += usize::from(lazy.lazy.is_some());
            undecodable += usize::from(eager.body_missing());

            let mut view = eager.user_content_for(&operator);
            let without_status = digester.of(Some(&to_value(view.clone())));
            view.extend(
                eager.value().get("status").map(|status| ("status", Cow::Borrowed(status))),
            );
            for object in [&lazy, &eager] {
                assert_eq!(object.digest(digester, &operator, false), without_status, "{json}");
                assert_eq!(
                    object.digest(digester, &operator, true),
                    digester.of(Some(&to_value(view.clone()))),
                    "{json}"
                );
            }
            let change = serde_json::from_str(&format!("{{{}}}", members(&mut rng, 2, 1)))
                .unwrap_or_default();
            assert_eq!(
                lazy.effect_of(&change),
                patch::effective(eager.value(), &change),
                "{json} {change}"
            );
            assert_eq!(
                (
                    lazy.kind(),
                    lazy.name(),
                    lazy.is_deleting(),
                    lazy.meta(field),
                    lazy.part("status")
                ),
                (
                    eager.kind(),
                    eager.name(),
                    eager.is_deleting(),
                    eager.meta(field),
                    eager.part("status")
                ),
                "{json}"
            );
            assert_eq!(lazy, eager, "{json}");
        }
        assert!(lazy_count > 5000 && undecodable > 500, "{lazy_count} and {undecodable}");
    }

    #[test]
    fn planning_needs_no_tree_of_a_custom_resource() {
        let json = r#"{"kind":"K","metadata":{"labels":{"a":"b"},"uid":"u"},"spec":{"a":[1],"b":"\n"},"status":{"n":1}}"#;
        let (object, key) =
            (Object::parse(json.as_bytes()), crate::json::digest::DigestKey::default());
        object.digest(
            key.salted(object.uid()),
            &OperatorName::new("db.example.com").unwrap(),
            true,
        );
        assert_eq!(object.effect_of(&json!({"status": {"n": 1}})), None);
        assert!(object.whole.get().is_none());
    }

    #[test]
    fn an_object_that_nests_too_deeply_keeps_its_metadata() {
        let deep = format!(
            r#"{{"metadata":{{"uid":"u"}},"spec":{}{}}}"#,
            "[".repeat(500),
            "]".repeat(500)
        );
        let object = Object::parse(deep.as_bytes());
        assert!(object.body_missing());
        assert_eq!(object.uid(), "u");
    }
}
