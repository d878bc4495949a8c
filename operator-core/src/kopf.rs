//! What a kopf operator leaves on an object, and how to read it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{name::OperatorName, object::Object, patch, selector::is_subdomain};

pub(crate) const DEFAULT_PREFIX: &str = "kopf.zalando.org";
/// kopf ignores every annotation under a prefix that has this one.
pub const MARKER: &str = "kopf-managed";
const DIFF_BASE: &str = "last-handled-configuration";
/// kopf adds this to its keys on a ReplicaSet, to tell them from those that the Deployment copies there.
const REPLICA_SET: &str = "-ofDRS";

/// The names under which a kopf operator keeps its state. The default is kopf's own.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Kopf {
    prefix: Option<String>,
    diff_base_key: Option<String>,
    finalizer: Option<String>,
}

impl Kopf {
    /// The `prefix` of its progress and diff-base storages.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// The `key` of its diff-base storage.
    pub fn diff_base_key(self, key: impl Into<String>) -> Self {
        Self { diff_base_key: Some(key.into()), ..self }
    }

    /// Its `settings.persistence.finalizer`.
    pub fn finalizer(self, finalizer: impl Into<String>) -> Self {
        Self { finalizer: Some(finalizer.into()), ..self }
    }
}

/// Finds one kopf operator's marks.
#[derive(Clone, Debug)]
pub struct Marks {
    prefix: String,
    prefix_is_given: bool,
    diff_base: String,
    /// `None` if it is the same as ours, which needs no swap.
    finalizer: Option<String>,
    operator: OperatorName,
}

/// One handler's progress in an unfinished change.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    pub(crate) purpose: Option<String>,
    success: Option<bool>,
    failure: Option<bool>,
    pub(crate) subrefs: Option<Vec<String>>,
}

impl Progress {
    pub(crate) fn succeeded(&self) -> bool {
        self.success == Some(true)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.succeeded() || self.failure == Some(true)
    }
}

/// How far kopf had come with an object.
pub(crate) struct Legacy {
    /// The object as it was last handled; `None` if its creation was not finished.
    pub(crate) handled: Option<Object>,
    /// By handler id, with dots for slashes.
    pub(crate) progress: BTreeMap<String, Progress>,
}

fn annotations(object: &Object) -> impl Iterator<Item = (&str, &str, &str)> {
    let all = object.value()["metadata"]["annotations"].as_object().into_iter().flatten();
    all.filter_map(|(key, value)| key.split_once('/').zip(value.as_str()))
        .map(|((prefix, name), value)| (prefix, name, value))
}

/// The prefix of some kopf operator that has annotated the object.
pub fn prefix_on(object: &Object) -> Option<&str> {
    // An operator like this one sets the marker too, beside its record.
    let is_kopfs = |prefix: &str, name: &str, value: &str| {
        prefix == DEFAULT_PREFIX
            || (name != MARKER
                && holds_state(name, value)
                && object.annotation(&format!("{prefix}/{MARKER}")).is_some())
    };
    annotations(object).find(|(prefix, name, value)| is_kopfs(prefix, name, value)).map(|(prefix, ..)| prefix)
}

/// Whether an annotation under a marked prefix is kopf's rather than a user's.
pub(crate) fn holds_state(name: &str, value: &str) -> bool {
    [MARKER, DIFF_BASE, "touch-dummy"].contains(&name)
        || value.starts_with("{\"started\":")
        || (value.starts_with('{') && value.ends_with("}\n"))
}

impl Marks {
    /// Checks the names.
    pub fn new(names: &Kopf, operator: &OperatorName) -> Result<Self, String> {
        let prefix = names.prefix.as_deref().unwrap_or(DEFAULT_PREFIX);
        let diff_base = names.diff_base_key.as_deref().unwrap_or(DIFF_BASE);
        if !is_subdomain(prefix) || diff_base.is_empty() || diff_base.contains('/') {
            return Err(format!(
                "kopf cannot have used the annotation {:?}; give the prefix and the diff-base key apart, without the slash",
                format!("{prefix}/{diff_base}")
            ));
        }
        let finalizer = names.finalizer.as_deref().unwrap_or("kopf.zalando.org/KopfFinalizerMarker");
        Ok(Self {
            prefix: prefix.into(),
            prefix_is_given: names.prefix.is_some(),
            diff_base: diff_base.into(),
            finalizer: (finalizer != operator.finalizer()).then(|| finalizer.into()),
            operator: operator.clone(),
        })
    }

    /// Whether a finalizer is kopf's and not also ours.
    pub fn is_finalizer(&self, finalizer: &str) -> bool {
        self.finalizer.as_deref() == Some(finalizer)
    }

    /// kopf's annotations by name, less those that are also ours.
    fn own<'a>(&'a self, object: &'a Object) -> impl Iterator<Item = (&'a str, &'a str)> {
        let shared = self.prefix == self.operator.as_str();
        let under_prefix = annotations(object).filter(|(prefix, ..)| *prefix == self.prefix);
        under_prefix
            .filter(move |(_, name, _)| {
                !(shared && [MARKER, "record", "paused", crate::children::MARK_ANNOTATION].contains(name))
            })
            .filter(|(prefix, name, value)| {
                *prefix == DEFAULT_PREFIX
                    || name.trim_end_matches(REPLICA_SET) == self.diff_base
                    || holds_state(name, value)
            })
            .map(|(_, name, value)| (name, value))
    }

    /// A merge patch for `metadata.annotations` that removes kopf's.
    pub fn removals(&self, object: &Object) -> serde_json::Map<String, Value> {
        self.own(object).map(|(name, _)| (format!("{}/{name}", self.prefix), Value::Null)).collect()
    }

    /// Whether there is anything to take over.
    pub(crate) fn are_on(&self, object: &Object) -> bool {
        self.own(object).next().is_some() || object.finalizers().any(|finalizer| self.is_finalizer(finalizer))
    }

    /// The object without kopf's annotations, and with our finalizer in the place of kopf's.
    pub(crate) fn taken_over(&self, object: &Object) -> Object {
        let swap =
            |finalizer| if self.is_finalizer(finalizer) { self.operator.finalizer() } else { finalizer };
        let finalizers: Value = object.finalizers().map(swap).collect();
        let mut value = object.value().clone();
        patch::merge(
            &mut value,
            &json!({"metadata": {"annotations": self.removals(object), "finalizers": finalizers}}),
        );
        value.into()
    }

    /// `None` if kopf left no state. The error says what cannot be read, and never quotes it.
    pub(crate) fn read(&self, object: &Object) -> Result<Option<Legacy>, String> {
        let prefix = &self.prefix;
        let in_status = &object.value()["status"]["kopf"];
        let owners = object.value()["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        let is_copied_to = object.value()["kind"] == "ReplicaSet"
            && owners.into_iter().any(|owner| owner["kind"] == "Deployment");
        let suffix = if is_copied_to { REPLICA_SET } else { "" };

        let mut base = in_status[DIFF_BASE].as_str();
        let mut progress: BTreeMap<_, _> = in_status["progress"]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(id, state)| Some((id.replace('/', "."), Progress::deserialize(state).ok()?)))
            .collect();
        for (name, value) in
            self.own(object).filter_map(|(name, value)| Some((name.strip_suffix(suffix)?, value)))
        {
            if name == self.diff_base {
                base = Some(value);
            } else if ![MARKER, "touch-dummy"].contains(&name) {
                let state = serde_json::from_str(value).ok().filter(|_| value.contains("\"started\""));
                let unknown = || {
                    format!(
                        "{prefix}/{name} is not a handler's progress; if it is the diff-base, name it with `Kopf::diff_base_key`"
                    )
                };
                progress.insert(name.into(), state.ok_or_else(unknown)?);
            }
        }
        let key = format!("{prefix}/{}", self.diff_base);
        if let Some(base) = base {
            let base = serde_json::from_str(base).ok().filter(Value::is_object);
            let handled =
                self.as_handled(object, &base.ok_or_else(|| format!("{key} is not a JSON object"))?);
            return Ok(Some(Legacy { handled: Some(handled), progress }));
        }
        if progress.values().any(|state| state.purpose.as_deref().is_some_and(|purpose| purpose != "create"))
        {
            return Err(format!("kopf was past its creation, but there is no {key}"));
        }
        match prefix_on(object).filter(|other| other != prefix && !self.prefix_is_given) {
            _ if !progress.is_empty() => Ok(Some(Legacy { handled: None, progress })),
            Some(other) => Err(format!(
                "kopf's annotations are under {other}; name your operator's prefix with `Kopf::prefix`"
            )),
            None => Ok(None),
        }
    }

    fn as_handled(&self, object: &Object, base: &Value) -> Object {
        let now = self.taken_over(object);
        // kopf leaves these out of its diff-base, so they count as unchanged.
        let is_unseen = |prefix: &str| {
            prefix == self.prefix
                || prefix.ends_with(DEFAULT_PREFIX)
                || object.annotation(&format!("{prefix}/{MARKER}")).is_some()
        };
        let unseen = annotations(&now).filter(|(prefix, ..)| is_unseen(prefix));
        let unseen: Value = unseen.map(|(prefix, name, value)| (format!("{prefix}/{name}"), value)).collect();
        let mut handled = base.clone();
        handled["metadata"] = now.value()["metadata"].clone();
        patch::merge(&mut handled["metadata"], &json!({"labels": null, "annotations": null}));
        patch::merge(&mut handled["metadata"], &json!({"annotations": unseen}));
        if base["metadata"].is_object() {
            patch::merge(&mut handled["metadata"], &base["metadata"]);
        }
        patch::merge(&mut handled["metadata"], &json!({"uid": object.uid()}));
        handled.into()
    }
}
