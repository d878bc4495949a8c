//! The [`Diff`] and [`Old`] extractors: what an object was like when the handler last succeeded.
//!
//! Both read the *record*, the annotation in which the operator stores each handler's progress. In
//! a webhook, they read the old object of the admission request instead.

use std::sync::{Arc, Weak};

use operator_core::{
    json::{digest::DigestKey, patch},
    object::{Object, user_content::to_value},
    planner::Previous,
    redact::Secrecy,
    stored::diff::Snapshot,
    syntax::path::FieldPath,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Change, Context, Extract, Needs, fixture::value_for_test};
use crate::{
    decode::{Decodable, decode},
    handler::{Call, ObjectExtractor},
};

/// What has changed since the handler last succeeded, field by field. A list counts as one field.
///
/// With `field`, it covers that field alone. For `on::create`, everything is new. The diff is empty
/// if a change was reverted before the handler had succeeded for that change.
///
/// Outside a webhook, anybody who may edit the object can forge the old values. See [`Old`].
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::apps::v1::Deployment;
/// #[on::update]
/// async fn audit(_deployment: &Deployment, diff: Diff) {
///     if let Some(change) = diff.get("spec.replicas") {
///         tracing::info!("scaled from {:?} to {:?}", change.old_value(), change.new_value());
///     }
/// }
/// ```
#[derive(Clone, Default)]
pub struct Diff {
    changes: Vec<Change>,
    /// The call to fail if the handler passes a malformed path; `None` in a unit test. The pointer
    /// is weak, since a `Diff` that is stored in a `Memo` outlives its call.
    call: Option<Weak<Call>>,
}

impl std::fmt::Debug for Diff {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Diff").field(&self.changes).finish()
    }
}

impl Diff {
    /// For a unit test: the changes from one object to another, status included.
    pub fn between(old: &impl Serialize, new: &impl Serialize) -> Self {
        let old = Snapshot::plain(content_and_status(old));
        let new = content_and_status(new);
        let whole_object = FieldPath::default();
        // Nothing is secret here, so no digest is made with this key.
        let key = DigestKey::default();
        let changes = old.changes(&whole_object, Some(&new), &Secrecy::default(), key.salted(""));
        Self { changes, call: None }
    }

    /// Whether nothing differs.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// How many fields differ.
    pub fn len(&self) -> usize {
        self.changes.len()
    }

    /// The changes, ordered by path.
    pub fn iter(&self) -> std::slice::Iter<'_, Change> {
        self.changes.iter()
    }

    /// The change of exactly this field. A malformed path fails the attempt.
    ///
    /// # Panics
    /// In a unit test, if the path is malformed.
    #[track_caller]
    pub fn get(&self, path: &str) -> Option<&Change> {
        let path = self.parse_path("get", path)?;
        self.iter().find(|change| change.keys() == path.keys())
    }

    /// Whether this field has changed, or a field inside it, or a field that contains it. A
    /// malformed path fails the attempt.
    ///
    /// # Panics
    /// In a unit test, if the path is malformed.
    #[track_caller]
    pub fn touches(&self, path: &str) -> bool {
        let Some(path) = self.parse_path("touches", path) else { return false };
        self.iter().any(|change| {
            let is_inside = change.keys().starts_with(path.keys());
            let contains_it = path.keys().starts_with(change.keys());
            is_inside || contains_it
        })
    }

    /// Parses the path that the handler has passed to `method`. A malformed path gives `None`, and
    /// fails the attempt. Otherwise a handler with a typo would conclude that nothing has changed,
    /// and the change would count as handled.
    #[track_caller]
    fn parse_path(&self, method: &str, path: &str) -> Option<FieldPath> {
        let misuse = match path.parse() {
            Ok(path) => return Some(path),
            Err(why) => format!("`Diff::{method}` got a bad path: {why}"),
        };
        let Some(call) = &self.call else { panic!("{misuse}") };
        match call.upgrade() {
            Some(call) => {
                call.misuse.get_or_init(|| misuse);
            }
            // The call has ended, so there is no attempt to fail.
            None => tracing::warn!("{misuse}"),
        }
        None
    }
}

/// The parts of a unit test's object that are compared. An object that does not serialize counts as
/// empty, with a warning.
fn content_and_status(object: &impl Serialize) -> Value {
    let mut json = value_for_test(object);
    patch::drop_nulls(&mut json);
    to_value(Object::from(json).user_content_and_status())
}

impl<'a> IntoIterator for &'a Diff {
    type Item = &'a Change;
    type IntoIter = std::slice::Iter<'a, Change>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl Extract for Diff {
    fn declare(needs: &mut Needs) {
        needs.previous = needs.previous.max(Previous::Input);
        needs.bound_to_object.push(ObjectExtractor::Diff);
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let call = Some(Arc::downgrade(&context.call));
        if let Some(admission) = &context.call.admission {
            return Ok(Self { changes: admission.changes.clone(), call });
        }
        let (scope, resource) = context.scope()?;
        Ok(Self { changes: resource.rules.changes(&context.call.run, &scope.object), call })
    }
}

/// The object as it was when the handler last succeeded: its labels, annotations and body, and the
/// status only as far as `field` names it.
///
/// It comes from the record, the operator's annotation on the object. Anybody who may edit the
/// object can rewrite that annotation, and a webhook that checks only the spec does not notice.
/// Before you delete or grant something by an old value, check that the thing belongs to this
/// object: use [`Children`](super::Children), or the status. In a webhook, `Old` comes from the API
/// server, and can be trusted.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// #[on::update]
/// async fn compare(map: &ConfigMap, old: Old<ConfigMap>) {
///     if old.get().is_some_and(|old| old.data != map.data) {
///         tracing::info!("the data changed");
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Old<K>(Option<K>);

impl<K> Old<K> {
    /// For a unit test: an `Old` that holds this earlier state of the object.
    pub fn new(old: Option<K>) -> Self {
        Self(old)
    }

    /// The object's earlier state. `None` at creation, and when the record could not keep the whole
    /// state: for a Secret, with a `sensitive` field, or past the size limit. [`Diff`] still names
    /// what changed.
    pub fn get(&self) -> Option<&K> {
        self.0.as_ref()
    }

    /// Like [`get`](Self::get), by value.
    pub fn into_inner(self) -> Option<K> {
        self.0
    }
}

impl<K: Decodable> Extract for Old<K> {
    fn declare(needs: &mut Needs) {
        needs.previous = Previous::Object;
        needs.bound_to_object.push(ObjectExtractor::Old);
        needs.own_type::<K>();
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        if let Some(admission) = &context.call.admission {
            let old = admission.old.as_ref().and_then(|old| K::deserialize(old.value()).ok());
            return Ok(Self(old));
        }
        let (scope, _) = context.scope()?;
        let recorded = context.call.run.old.as_ref().and_then(|old| old.whole());
        let Some(mut old) = recorded.cloned() else { return Ok(Self(None)) };
        // The record leaves out what never changes, but `K` may need those fields to decode.
        let object = &scope.object;
        let identity = json!({
            "apiVersion": object.value()["apiVersion"],
            "kind": object.value()["kind"],
            "metadata": {
                "name": object.name(),
                "namespace": object.namespace(),
                "uid": object.uid(),
            },
        });
        patch::merge(&mut old, &identity);
        Ok(Self(decode(old.to_string().as_bytes()).ok()))
    }
}
