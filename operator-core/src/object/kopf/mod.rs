//! Reads what kopf, the Python operator framework, has left on an object.
//!
//! When an operator is rewritten from kopf to this SDK, its objects already exist. To carry on
//! where kopf stopped, and not run the create handlers again, the new operator reads kopf's
//! *keys* and then replaces them with its own. The keys are a finalizer and these annotations:
//!
//! | Annotation | Meaning |
//! |---|---|
//! | `<prefix>/last-handled-configuration` | The *diff-base*: the object as last handled |
//! | `<prefix>/<handler id>` | One handler's *progress* in a change that is not finished |
//! | `<prefix>/kopf-managed` | The *marker*, which says that the prefix is an operator's |
//! | `<prefix>/touch-dummy` | Written only to cause a watch event |
//!
//! Several kopf operators can share an object, each with its own prefix. [`KopfKeys`] finds the keys
//! of one kopf operator, and never mistakes a user's annotation or another operator's for one.

mod annotation;
mod names;
mod state;

use serde_json::{Map, Value, json};

use self::annotation::{DEFAULT_PREFIX, DIFF_BASE, TOUCH, annotations, name_suffix};
pub(crate) use self::{
    annotation::Annotation,
    state::{KopfProgress, KopfState},
};
pub use self::{
    annotation::{MARKER, prefix_on},
    names::Kopf,
};
use crate::{
    name::{MARK_ANNOTATION, OperatorName},
    object::Object,
    syntax::selector::is_subdomain,
};

const DEFAULT_FINALIZER: &str = "kopf.zalando.org/KopfFinalizerMarker";

/// Finds the annotations and the finalizer of the one kopf operator that is being replaced.
#[derive(Clone, Debug)]
pub struct KopfKeys {
    /// The prefix of the kopf operator's progress annotations.
    prefix: String,
    /// The prefix of its diff-base annotation, which is usually the same as `prefix`.
    diff_base_prefix: String,
    /// The diff-base annotation's key after the slash.
    diff_base_name: String,
    /// The prefixes that are known to be other kopf operators'.
    other_prefixes: Vec<String>,
    /// The kopf operator's finalizer; `None` if the new operator has the same finalizer, so that
    /// there is nothing to replace.
    finalizer: Option<String>,
    /// The new operator.
    operator: OperatorName,
}

impl KopfKeys {
    /// Fills in kopf's defaults, and checks that kopf could have used these names.
    pub fn new(names: &Kopf, operator: &OperatorName) -> Result<Self, String> {
        let prefix = names.prefix.as_deref().unwrap_or(DEFAULT_PREFIX);
        let key = names.diff_base_key.as_deref().unwrap_or(DIFF_BASE);
        let (diff_base_prefix, diff_base_name) = key.split_once('/').unwrap_or((prefix, key));
        let is_valid = is_subdomain(prefix)
            && is_subdomain(diff_base_prefix)
            && !diff_base_name.is_empty()
            && !diff_base_name.contains('/');
        if !is_valid {
            return Err(format!(
                "kopf cannot have used the prefix {prefix:?} and the key {key:?}; give them as in \
                 its settings, like \"db.example.com\" and \"last\""
            ));
        }
        let finalizer = names.finalizer.as_deref().unwrap_or(DEFAULT_FINALIZER);
        Ok(Self {
            prefix: prefix.into(),
            diff_base_prefix: diff_base_prefix.into(),
            diff_base_name: diff_base_name.into(),
            other_prefixes: names.others.clone(),
            finalizer: if finalizer == operator.finalizer() {
                None
            } else {
                Some(finalizer.into())
            },
            operator: operator.clone(),
        })
    }

    /// Whether `finalizer` is the kopf operator's, and not also the new operator's.
    pub fn is_finalizer(&self, finalizer: &str) -> bool {
        self.finalizer.as_deref() == Some(finalizer)
    }

    /// Whether the object has any of these keys, so that there is something to take over.
    pub(crate) fn are_on(&self, object: &Object) -> bool {
        self.annotations_on(object).next().is_some()
            || object.finalizers().any(|finalizer| self.is_finalizer(finalizer))
    }

    /// A merge patch for `metadata.annotations` that removes the kopf operator's annotations.
    pub fn removals(&self, object: &Object) -> Map<String, Value> {
        self.annotations_on(object).map(|annotation| (annotation.key(), Value::Null)).collect()
    }

    /// The object without the kopf operator's annotations, and with the new operator's finalizer in
    /// the place of kopf's.
    pub(crate) fn taken_over(&self, object: &Object) -> Object {
        let mut finalizers = Vec::new();
        for finalizer in object.finalizers() {
            let is_kopfs = self.is_finalizer(finalizer);
            finalizers.push(if is_kopfs { self.operator.finalizer() } else { finalizer });
        }
        object.patched(&json!({
            "metadata": {"annotations": self.removals(object), "finalizers": finalizers},
        }))
    }

    /// The text of the object's diff-base annotation.
    fn diff_base_on<'a>(&self, object: &'a Object) -> Option<&'a str> {
        let suffix = name_suffix(object);
        object.annotation(&format!("{}/{}{suffix}", self.diff_base_prefix, self.diff_base_name))
    }

    /// The kopf operator's annotations on the object.
    fn annotations_on<'a>(&'a self, object: &'a Object) -> impl Iterator<Item = Annotation<'a>> {
        let suffix = name_suffix(object);
        let diff_base = self.diff_base_on(object);
        annotations(object).filter(move |annotation| self.includes(*annotation, suffix, diff_base))
    }

    /// Whether `annotation` is the kopf operator's, on an object with this [`name_suffix`] and this
    /// diff-base.
    fn includes(&self, annotation: Annotation<'_>, suffix: &str, diff_base: Option<&str>) -> bool {
        if self.is_new_operators(annotation) {
            return false;
        }
        let name = match annotation.name.strip_suffix(suffix) {
            Some(name) => name,
            // kopf may have cut the suffix off together with the end of a long name.
            None if annotation.may_be_shortened() => annotation.name,
            None => return false,
        };
        // Under a long prefix, kopf writes the diff-base a second time with a shortened name. That
        // copy is recognised by its value.
        let is_of_diff_base_storage = annotation.prefix == self.diff_base_prefix
            && (name == self.diff_base_name
                || name == MARKER
                || Some(annotation.value) == diff_base);
        let is_of_progress_storage = annotation.prefix == self.prefix
            && (name == MARKER || name == TOUCH || annotation.is_progress());
        is_of_diff_base_storage || is_of_progress_storage
    }

    /// Whether `annotation` is one that the new operator uses. The new operator's name may be the
    /// same as kopf's prefix, and its annotations must not be removed with kopf's.
    fn is_new_operators(&self, annotation: Annotation<'_>) -> bool {
        annotation.prefix == self.operator.as_str()
            && [MARKER, "record", "paused", MARK_ANNOTATION].contains(&annotation.name)
    }
}
