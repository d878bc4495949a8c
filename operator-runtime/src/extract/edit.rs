use std::{fmt, sync::Arc};

use operator_core::{
    json::patch,
    status::{Condition, Patch, StatusPatch, variants_in},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Context, Extract, Needs};
use crate::{
    clock,
    handler::{ObjectExtractor, PatchSink},
};

/// Changes to the object. They are written with the handler's next finished step or its outcome, on
/// `Err` too; a daemon's are written as it makes them. They never run the handler that made them
/// again.
///
/// Of `metadata`, only labels, annotations and owner references can be changed.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// #[on::create]
/// async fn adopt(_map: &ConfigMap, edit: Edit) {
///     edit.label("team", "data").remove_annotation("example.com/todo");
/// }
///
/// # #[tokio::main] async fn main() {
/// let edit = Edit::default();
/// adopt(&ConfigMap::default(), edit.clone()).await;
/// assert_eq!(edit.patch()["metadata"]["labels"]["team"], "data");
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Edit(Arc<PatchSink>);

impl Edit {
    /// Sets a label.
    pub fn label(&self, key: impl Into<String>, value: impl Into<String>) -> &Self {
        self.push(json!({"metadata": {"labels": {key.into(): value.into()}}}))
    }

    /// Removes a label.
    pub fn remove_label(&self, key: impl Into<String>) -> &Self {
        self.push(json!({"metadata": {"labels": {key.into(): null}}}))
    }

    /// Sets an annotation.
    pub fn annotation(&self, key: impl Into<String>, value: impl Into<String>) -> &Self {
        self.push(json!({"metadata": {"annotations": {key.into(): value.into()}}}))
    }

    /// Removes an annotation.
    pub fn remove_annotation(&self, key: impl Into<String>) -> &Self {
        self.push(json!({"metadata": {"annotations": {key.into(): null}}}))
    }

    /// Merges into `.status`. Unlike in a handler's result, a null or a `None` clears its field.
    pub fn status(&self, status: impl Serialize) -> &Self {
        self.push_status(
            self.serialized(&status).map(|json| StatusPatch::Merge(json, variants_in(&status))),
        )
    }

    /// Replaces one member of `.status` whole, as the option `replace` does for each member of a
    /// result. A null or a `None` removes it.
    pub fn replace_status(&self, key: impl Into<String>, value: impl Serialize) -> &Self {
        self.push_status(
            self.serialized(value).and_then(|value| StatusPatch::replacing(key.into(), value)),
        )
    }

    /// Sets the condition of this type, and leaves the others as they are. `status` is a `bool`, or
    /// an `Option<bool>` whose `None` is `Unknown`. The SDK fills in `observedGeneration` and
    /// `lastTransitionTime`.
    ///
    /// A type or a reason that Kubernetes would refuse does not compile if it is a literal in the
    /// handler. Otherwise the condition is left out, with a warning.
    ///
    /// ```
    /// # use operator_runtime::prelude::*;
    /// let edit = Edit::default();
    /// edit.condition("BackedUp", false, "BucketMissing", "there is no bucket named backups");
    /// assert_eq!(edit.patch()["status"]["conditions"][0]["status"], "False");
    /// ```
    pub fn condition(
        &self,
        r#type: impl Into<String>,
        status: impl Into<Option<bool>>,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> &Self {
        let (kind, status, reason, message) =
            (r#type.into(), status.into(), reason.into(), message.into());
        self.push_status(Some(StatusPatch::SetCondition(Condition {
            kind,
            status,
            reason,
            message,
            generation: None,
        })))
    }

    /// Removes the condition of this type, and leaves the others as they are.
    pub fn remove_condition(&self, r#type: impl Into<String>) -> &Self {
        self.push_status(Some(StatusPatch::RemoveCondition(r#type.into())))
    }

    /// Merges into the whole object, as a JSON merge patch: a null clears, and a list replaces.
    pub fn merge(&self, patch: impl Serialize) -> &Self {
        match self.serialized(patch) {
            Some(patch) if patch.is_object() => return self.push(patch),
            Some(_) => tracing::warn!(
                "`Edit::merge` takes a map, like json!({{\"spec\": {{..}}}}); nothing is changed"
            ),
            None => {}
        }
        self
    }

    /// For a unit test: the changes so far, as one merge patch for an object that has no
    /// conditions.
    pub fn patch(&self) -> Value {
        let PatchSink::Kept(patches) = &*self.0 else { return json!({}) };
        Patch::to_merge_patches(&patches.lock(), &json!({}), clock::now()).iter().fold(
            json!({}),
            |all, next| {
                patch::compose(&all, next).unwrap_or_else(|| {
                    let mut all = all.clone();
                    patch::merge(&mut all, next);
                    all
                })
            },
        )
    }

    fn serialized(&self, value: impl Serialize) -> Option<Value> {
        let warn = |error: &_| tracing::warn!("an edit is not JSON, and is left out: {error}");
        serde_json::to_value(value).inspect_err(warn).ok()
    }

    fn push(&self, change: Value) -> &Self {
        self.0.push(Patch::Object(change));
        self
    }

    fn push_status(&self, change: Option<StatusPatch>) -> &Self {
        if let Some(change) = change {
            self.0.push(Patch::Status(change));
        }
        self
    }
}

/// Shows no values, since they may be secret.
impl fmt::Debug for Edit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Edit").finish_non_exhaustive()
    }
}

impl Extract for Edit {
    fn declare(needs: &mut Needs) {
        needs.bound_to_object.push(ObjectExtractor::Edit);
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        match &context.0.admission {
            Some(admission) => Ok(Self(admission.edit.clone())),
            None => Ok(Self(context.scope()?.0.edit.clone())),
        }
    }
}
