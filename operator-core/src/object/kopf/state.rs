//! Works out how far kopf, the Python operator framework, had got with an object. An operator that
//! replaces a kopf operator carries on from there.
//!
//! kopf stores the *diff-base*, which is the object as kopf last handled it, and the *progress* of
//! each handler in an unfinished change. Both are in annotations, or in `status.kopf`.
//!
//! A wrong guess here would run a create handler a second time. So a damaged annotation, or state
//! that may be under another name than the user gave, is an error and never counts as "no state".

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    KopfKeys,
    annotation::{
        Annotation, DEFAULT_PREFIX, DIFF_BASE, MARKER, annotations, has_marker, name_suffix,
        progress_name,
    },
};
use crate::{
    json::{self, patch},
    object::Object,
};

/// One handler's progress in an unfinished change, as kopf stores it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct KopfProgress {
    /// What the handler ran for, such as `create`, `update` or `delete`.
    pub(crate) purpose: Option<String>,
    success: Option<bool>,
    /// The handler has failed for good.
    failure: Option<bool>,
    /// The ids of the handler's sub-handlers.
    pub(crate) subrefs: Option<Vec<String>>,
}

impl KopfProgress {
    pub(crate) fn succeeded(&self) -> bool {
        self.success == Some(true)
    }

    /// Whether kopf would not have run the handler again for this change.
    pub(crate) fn is_finished(&self) -> bool {
        self.succeeded() || self.failure == Some(true)
    }
}

/// The progress of each handler, by the name of its annotation.
type ProgressByName = BTreeMap<String, KopfProgress>;

/// What kopf has stored for one object.
pub(crate) struct KopfState {
    /// The object as kopf last handled it; `None` if kopf had not finished its creation.
    pub(crate) handled: Option<Object>,
    pub(crate) progress: ProgressByName,
    /// The object's [`name_suffix`].
    suffix: &'static str,
}

impl KopfState {
    /// The name of the progress annotation for the handler with this id.
    pub(crate) fn name_of(&self, id: &str) -> String {
        progress_name(id, self.suffix)
    }

    /// The progress of the handler with this id.
    pub(crate) fn progress_of(&self, id: &str) -> Option<&KopfProgress> {
        self.progress.get(&self.name_of(id))
    }

    /// The Python function in a progress annotation's name: `resize` in `resize.spec.size`.
    pub(crate) fn function_in<'a>(&self, name: &'a str) -> &'a str {
        let id = name.trim_end_matches(self.suffix);
        match id.split_once('.') {
            Some((function, _)) => function,
            None => id,
        }
    }
}

impl KopfKeys {
    /// Reads the kopf operator's state; `None` if it left none on this object. An error says what
    /// cannot be read, but never quotes it, since the object may be a Secret.
    pub(crate) fn read(&self, object: &Object) -> Result<Option<KopfState>, String> {
        let suffix = name_suffix(object);
        let in_status = &object.value()["status"]["kopf"];
        let mut progress = progress_in_status(in_status, suffix);
        self.add_progress_in_annotations(object, &mut progress)?;

        let diff_base_key = format!("{}/{}", self.diff_base_prefix, self.diff_base_name);
        if let Some(text) = self.diff_base_on(object).or(in_status[DIFF_BASE].as_str()) {
            let Some(diff_base @ Value::Object(_)) = json::parse(text) else {
                return Err(format!("{diff_base_key} is not a JSON object"));
            };
            let handled = self.as_last_handled(object, &diff_base);
            return Ok(Some(KopfState { handled: Some(handled), progress, suffix }));
        }

        // kopf writes the diff-base when the creation is finished. Without a diff-base, kopf must
        // have been in the middle of the creation, or must never have seen the object.
        let mut purposes = progress.values().filter_map(|state| state.purpose.as_deref());
        if purposes.any(|purpose| purpose != "create") {
            return Err(format!("kopf was past its creation, but there is no {diff_base_key}"));
        }
        // The diff-base may only seem to be missing, because the user has given the wrong key or
        // prefix.
        if let Some(Annotation { prefix, name, .. }) = self.unexplained_annotation(object, suffix) {
            if prefix == self.prefix {
                return Err(format!(
                    "{prefix}/{name} is not a handler's progress; if it is the diff-base, name it \
                     with `Kopf::diff_base_key`"
                ));
            }
            if progress.is_empty() {
                return Err(format!(
                    "it is under {prefix}; name that with `Kopf::prefix` if it is yours, or else \
                     with `Kopf::other_operator`"
                ));
            }
        }
        if progress.is_empty() {
            return Ok(None);
        }
        Ok(Some(KopfState { handled: None, progress, suffix }))
    }

    /// Adds the progress that is in annotations. If `progress` has an entry for the same handler
    /// from the status, the annotation wins.
    fn add_progress_in_annotations(
        &self,
        object: &Object,
        progress: &mut ProgressByName,
    ) -> Result<(), String> {
        let all: Vec<_> =
            self.annotations_on(object).filter(|annotation| annotation.is_progress()).collect();
        for annotation in &all {
            // kopf writes the progress under two forms of a long key. Read only the longer form.
            let is_shortened_copy = annotation.may_be_shortened()
                && all.iter().any(|other| {
                    other.value == annotation.value && other.name.len() > annotation.name.len()
                });
            if is_shortened_copy {
                continue;
            }
            let state = serde_json::from_str(annotation.value)
                .map_err(|_| format!("{} is not a handler's progress", annotation.key()))?;
            progress.insert(annotation.name.into(), state);
        }
        Ok(())
    }

    /// An annotation with kopf's state for this object that the user's settings do not explain: it
    /// is neither this kopf operator's, nor under a prefix that the user has named as another's.
    fn unexplained_annotation<'a>(
        &self,
        object: &'a Object,
        suffix: &str,
    ) -> Option<Annotation<'a>> {
        let diff_base = self.diff_base_on(object);
        annotations(object).find(|annotation| {
            let is_kopf_state = annotation.name.ends_with(suffix)
                && annotation.name != MARKER
                && annotation.is_kopfs(object);
            is_kopf_state
                && !self.includes(*annotation, suffix, diff_base)
                && !self.other_prefixes.iter().any(|other| other == annotation.prefix)
        })
    }

    /// The whole object as it was when kopf stored `diff_base`.
    ///
    /// Of the metadata, a diff-base has only the labels and some of the annotations. The rest is
    /// taken from the object as it is now, and so counts as unchanged.
    fn as_last_handled(&self, object: &Object, diff_base: &Value) -> Object {
        let current = self.taken_over(object);
        let untracked_annotations: Value = annotations(&current)
            .filter(|annotation| self.is_left_out_of_diff_base(annotation.prefix, object))
            .map(|annotation| (annotation.key(), annotation.value))
            .collect();

        let mut metadata = current.value()["metadata"].clone();
        patch::merge(&mut metadata, &json!({"labels": null, "annotations": null}));
        patch::merge(&mut metadata, &json!({"annotations": untracked_annotations}));
        if diff_base["metadata"].is_object() {
            patch::merge(&mut metadata, &diff_base["metadata"]);
        }
        // The result is compared with the present object by their digests, which include the UID.
        // So a UID in the diff-base must not replace the object's own.
        patch::merge(&mut metadata, &json!({"uid": object.uid()}));

        let mut handled = diff_base.clone();
        handled["metadata"] = metadata;
        Object::from(handled)
    }

    /// Whether kopf leaves the annotations under `prefix` out of its diff-base. It does so for each
    /// prefix that it knows to be an operator's.
    fn is_left_out_of_diff_base(&self, prefix: &str, object: &Object) -> bool {
        prefix == self.prefix || prefix.ends_with(DEFAULT_PREFIX) || has_marker(object, prefix)
    }
}

/// The progress under `status.kopf`. All kopf operators on the object share that map, so an entry
/// of another shape is skipped: it may not be this operator's.
fn progress_in_status(in_status: &Value, suffix: &str) -> ProgressByName {
    let mut progress = ProgressByName::new();
    for (handler_id, state) in patch::members(&in_status["progress"]) {
        if let Ok(state) = KopfProgress::deserialize(state) {
            progress.insert(progress_name(handler_id, suffix), state);
        }
    }
    progress
}
