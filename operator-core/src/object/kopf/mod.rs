//! What a kopf operator leaves on an object, and how to read it.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{json::patch, name::OperatorName, object::Object, syntax::selector::is_subdomain};

const DEFAULT_PREFIX: &str = "kopf.zalando.org";
/// kopf ignores every annotation under a prefix that has an annotation of this name.
pub const MARKER: &str = "kopf-managed";
const NAME_LIMIT: usize = 63;
const TOUCH: &str = "touch-dummy";
const DIFF_BASE: &str = "last-handled-configuration";
/// kopf adds this to its keys on a ReplicaSet, to tell them from those that the Deployment copies
/// there.
const REPLICA_SET: &str = "-ofDRS";

/// The names under which a kopf operator keeps its state. The default is kopf's own.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Kopf {
    prefix: Option<String>,
    diff_base_key: Option<String>,
    finalizer: Option<String>,
    others: Vec<String>,
}

impl Kopf {
    /// The `prefix` of its progress and diff-base storages.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// The `key` of its diff-base storage; `prefix/key` if that storage had another prefix.
    pub fn diff_base_key(self, key: impl Into<String>) -> Self {
        Self { diff_base_key: Some(key.into()), ..self }
    }

    /// Says that this prefix is another kopf operator's. An object that has only unknown prefixes
    /// is otherwise held, since one of them may be yours. It can be repeated.
    pub fn other_operator(mut self, prefix: impl Into<String>) -> Self {
        self.others.push(prefix.into());
        self
    }

    /// Its `settings.persistence.finalizer`.
    pub fn finalizer(self, finalizer: impl Into<String>) -> Self {
        Self { finalizer: Some(finalizer.into()), ..self }
    }
}

/// Finds one kopf operator's marks: its annotations and its finalizer.
#[derive(Clone, Debug)]
pub struct Marks {
    prefix: String,
    /// The annotation's whole key.
    diff_base: String,
    others: Vec<String>,
    /// `None` if it is the same as ours, which needs no swap.
    finalizer: Option<String>,
    operator: OperatorName,
}

/// One handler's progress in an unfinished change.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct KopfProgress {
    pub(crate) purpose: Option<String>,
    success: Option<bool>,
    failure: Option<bool>,
    pub(crate) subrefs: Option<Vec<String>>,
}

impl KopfProgress {
    pub(crate) fn succeeded(&self) -> bool {
        self.success == Some(true)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.succeeded() || self.failure == Some(true)
    }
}

/// kopf's stored state for an object.
pub(crate) struct KopfState {
    /// The object as it was last handled; `None` if its creation was not finished.
    pub(crate) handled: Option<Object>,
    /// By the name of its annotation.
    pub(crate) progress: BTreeMap<String, KopfProgress>,
    suffix: &'static str,
}

impl KopfState {
    /// The name of the annotation for the handler with this id.
    pub(crate) fn name_of(&self, id: &str) -> String {
        annotation_name(&format!("{id}{}", self.suffix))
    }

    pub(crate) fn progress_of(&self, id: &str) -> Option<&KopfProgress> {
        self.progress.get(&self.name_of(id))
    }

    /// The function's name in an annotation's.
    pub(crate) fn function_in<'a>(&self, name: &'a str) -> &'a str {
        name.trim_end_matches(self.suffix).split('.').next().unwrap_or(name)
    }
}

/// kopf replaces the characters that a name cannot have, and the tail of a long id by a hash of all
/// of it.
fn annotation_name(id: &str) -> String {
    let safe = id.replace('/', ".").replace(['<', '>'], "_");
    if id.chars().count() <= NAME_LIMIT {
        return safe;
    }
    let hash =
        BASE64_STANDARD.encode(blake2b_simd::Params::new().hash_length(4).hash(id.as_bytes()));
    let tail = format!("-{}", hash.replace('+', "-").replace('/', "."));
    let tail = tail.trim_end_matches(['=', '-', '.']);
    safe.chars().take(NAME_LIMIT - tail.len()).chain(tail.chars()).collect()
}

/// Whether this may be the end of a long id. kopf's older form of key counts the prefix too.
fn may_be_cut(prefix: &str, name: &str) -> bool {
    prefix.len() + 1 + name.len() == NAME_LIMIT
        || name.len() == NAME_LIMIT
        || prefix.len() + 8 > NAME_LIMIT
}

fn annotations(object: &Object) -> impl Iterator<Item = (&str, &str, &str)> {
    patch::members(object.meta("annotations")).filter_map(|(key, value)| {
        let (prefix, name) = key.split_once('/')?;
        Some((prefix, name, value.as_str()?))
    })
}

/// The prefix of some kopf operator that has annotated the object. The marker alone does not
/// count: an operator like this one sets it too.
pub fn prefix_on(object: &Object) -> Option<&str> {
    let mut all = annotations(object).filter(|(_, name, _)| *name != MARKER);
    all.find(|(prefix, name, value)| is_kopfs(object, prefix, name, value))
        .map(|(prefix, ..)| prefix)
}

/// Whether an annotation looks like kopf's. Digests omit those, so this is part of the record's
/// format.
pub(crate) fn is_kopfs(object: &Object, prefix: &str, name: &str, value: &str) -> bool {
    let starts = ["{\"spec\":", "{\"metadata\":", "{\"data\":", "{}"];
    let is_a_diff_base =
        || value.ends_with("}\n") && starts.iter().any(|start| value.starts_with(start));
    // kopf sets no marker under a prefix that begins with its own name.
    let is_marked = || {
        prefix.starts_with("kopf.") || object.annotation(&format!("{prefix}/{MARKER}")).is_some()
    };
    prefix == DEFAULT_PREFIX
        || [MARKER, DIFF_BASE, TOUCH].contains(&name)
        || ((is_progress(value) || is_a_diff_base()) && is_marked())
}

fn is_progress(value: &str) -> bool {
    value.starts_with("{\"started\":")
}

/// What kopf's keys end in on this object.
fn suffix(object: &Object) -> &'static str {
    let mut owners = object.meta("ownerReferences").as_array().into_iter().flatten();
    let of_deployment = owners.any(|owner| owner["kind"] == "Deployment");
    if of_deployment && object.kind() == Some("ReplicaSet") { REPLICA_SET } else { "" }
}

impl Marks {
    /// Checks the names.
    pub fn new(names: &Kopf, operator: &OperatorName) -> Result<Self, String> {
        let prefix = names.prefix.as_deref().unwrap_or(DEFAULT_PREFIX);
        let key = names.diff_base_key.as_deref().unwrap_or(DIFF_BASE);
        let (base_prefix, name) = key.split_once('/').unwrap_or((prefix, key));
        if !is_subdomain(prefix)
            || !is_subdomain(base_prefix)
            || name.is_empty()
            || name.contains('/')
        {
            return Err(format!(
                "kopf cannot have used the prefix {prefix:?} and the key {key:?}; give them as in \
                 its settings, like \"db.example.com\" and \"last\""
            ));
        }
        let finalizer =
            names.finalizer.as_deref().unwrap_or("kopf.zalando.org/KopfFinalizerMarker");
        Ok(Self {
            prefix: prefix.into(),
            diff_base: format!("{base_prefix}/{name}"),
            others: names.others.clone(),
            finalizer: (finalizer != operator.finalizer()).then(|| finalizer.into()),
            operator: operator.clone(),
        })
    }

    /// Whether a finalizer is kopf's and not also ours.
    pub fn is_finalizer(&self, finalizer: &str) -> bool {
        self.finalizer.as_deref() == Some(finalizer)
    }

    fn base<'a>(&self, object: &'a Object) -> Option<&'a str> {
        object.annotation(&format!("{}{}", self.diff_base, suffix(object)))
    }

    /// This kopf operator's annotations, except those that are also ours. Never includes a user's.
    fn own<'a>(&'a self, object: &'a Object) -> impl Iterator<Item = (&'a str, &'a str, &'a str)> {
        let (base, suffix) = (self.base(object), suffix(object));
        let (base_prefix, base_name) = self.diff_base.split_once('/').unwrap_or_default();
        annotations(object).filter(move |(prefix, name, value)| {
            let is_also_ours = *prefix == self.operator.as_str()
                && [MARKER, "record", "paused", crate::name::MARK_ANNOTATION].contains(name);
            let name = name.strip_suffix(suffix).or(may_be_cut(prefix, name).then_some(name));
            let Some(name) = name.filter(|_| !is_also_ours) else { return false };
            // Under a long prefix, kopf writes each value a second time, with a shortened key.
            let is_the_base = *prefix == base_prefix
                && ([base_name, MARKER].contains(&name) || Some(*value) == base);
            is_the_base
                || (*prefix == self.prefix
                    && ([MARKER, TOUCH].contains(&name) || is_progress(value)))
        })
    }

    /// A merge patch for `metadata.annotations` that removes kopf's.
    pub fn removals(&self, object: &Object) -> serde_json::Map<String, Value> {
        self.own(object)
            .map(|(prefix, name, _)| (format!("{prefix}/{name}"), Value::Null))
            .collect()
    }

    /// Whether there is anything to take over.
    pub(crate) fn are_on(&self, object: &Object) -> bool {
        self.own(object).next().is_some()
            || object.finalizers().any(|finalizer| self.is_finalizer(finalizer))
    }

    /// The object without kopf's annotations, and with our finalizer in the place of kopf's.
    pub(crate) fn taken_over(&self, object: &Object) -> Object {
        let swap = |finalizer| {
            if self.is_finalizer(finalizer) { self.operator.finalizer() } else { finalizer }
        };
        let finalizers: Value = object.finalizers().map(swap).collect();
        object.patched(
            &json!({"metadata": {"annotations": self.removals(object), "finalizers": finalizers}}),
        )
    }

    /// `None` if kopf left no state. The error says what cannot be read, and never quotes it.
    pub(crate) fn read(&self, object: &Object) -> Result<Option<KopfState>, String> {
        let (key, in_status) = (&self.diff_base, &object.value()["status"]["kopf"]);
        let suffix = suffix(object);
        let mut progress: BTreeMap<_, _> = patch::members(&in_status["progress"])
            .filter_map(|(id, state)| {
                Some((
                    annotation_name(&format!("{id}{suffix}")),
                    KopfProgress::deserialize(state).ok()?,
                ))
            })
            .collect();
        let states = || self.own(object).filter(|(_, _, value)| is_progress(value));
        for (prefix, name, value) in states() {
            let has_longer_twin =
                || states().any(|(_, longer, same)| same == value && longer.len() > name.len());
            if !(may_be_cut(prefix, name) && has_longer_twin()) {
                let state = serde_json::from_str(value)
                    .map_err(|_| format!("{prefix}/{name} is not a handler's progress"))?;
                progress.insert(name.into(), state);
            }
        }
        if let Some(base) = self.base(object).or(in_status[DIFF_BASE].as_str()) {
            let base = crate::json::parse(base).filter(Value::is_object);
            let base = base.ok_or_else(|| format!("{key} is not a JSON object"))?;
            return Ok(Some(KopfState {
                handled: Some(self.as_handled(object, &base)),
                progress,
                suffix,
            }));
        }
        if progress
            .values()
            .filter_map(|state| state.purpose.as_deref())
            .any(|purpose| purpose != "create")
        {
            return Err(format!("kopf was past its creation, but there is no {key}"));
        }
        let is_read =
            |prefix: &str, name: &str| self.own(object).any(|own| (own.0, own.1) == (prefix, name));
        let unknown = annotations(object).find(|(prefix, name, value)| {
            let is_about_it =
                name.ends_with(suffix) && *name != MARKER && is_kopfs(object, prefix, name, value);
            is_about_it && !is_read(prefix, name) && self.others.iter().all(|other| other != prefix)
        });
        match unknown {
            Some((prefix, name, _)) if prefix == self.prefix => Err(format!(
                "{prefix}/{name} is not a handler's progress; if it is the diff-base, name it \
                 with `Kopf::diff_base_key`"
            )),
            Some((prefix, ..)) if progress.is_empty() => Err(format!(
                "it is under {prefix}; name that with `Kopf::prefix` if it is yours, or else with \
                 `Kopf::other_operator`"
            )),
            _ => {
                Ok((!progress.is_empty()).then_some(KopfState { handled: None, progress, suffix }))
            }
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
        let unseen: Value =
            unseen.map(|(prefix, name, value)| (format!("{prefix}/{name}"), value)).collect();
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
