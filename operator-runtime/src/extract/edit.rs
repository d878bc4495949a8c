//! The [`Edit`] extractor: a handler's changes to its own object.
//!
//! An `Edit` makes no request itself. Each method adds a patch to the call's [`PatchSink`], and the
//! worker writes the patches. Bad input, such as a value that is not JSON, fails the handler's
//! attempt.

use std::{fmt, sync::Arc};

use anyhow::{Context as _, bail};
use operator_core::{
    json::patch,
    status::{Condition, Patch, StatusPatch, variants_in},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Context, Extract, Needs};
use crate::{
    Permanent, clock,
    handler::{Checkpoint, ObjectExtractor, PatchSink},
};

/// Changes to the handler's own object. They are written when the handler next finishes one of its
/// `Steps`, when it calls [`commit`](Self::commit), or when it returns, even with `Err`. A daemon's
/// changes are written as it makes them. A change never triggers the handler that made it.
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
pub struct Edit {
    sink: Arc<PatchSink>,
    /// The handler's call, which `commit` writes through and bad input fails. `None` in a unit
    /// test.
    context: Option<Context>,
}

impl Edit {
    /// Sets a label.
    pub fn label(&self, key: impl Into<String>, value: impl Into<String>) -> &Self {
        self.push_merge_patch(json!({"metadata": {"labels": {key.into(): value.into()}}}))
    }

    /// Removes a label.
    pub fn remove_label(&self, key: impl Into<String>) -> &Self {
        self.push_merge_patch(json!({"metadata": {"labels": {key.into(): null}}}))
    }

    /// Sets an annotation.
    pub fn annotation(&self, key: impl Into<String>, value: impl Into<String>) -> &Self {
        self.push_merge_patch(json!({"metadata": {"annotations": {key.into(): value.into()}}}))
    }

    /// Removes an annotation.
    pub fn remove_annotation(&self, key: impl Into<String>) -> &Self {
        self.push_merge_patch(json!({"metadata": {"annotations": {key.into(): null}}}))
    }

    /// Merges into `.status`. Unlike in a handler's result, a null or a `None` clears its field.
    pub fn status(&self, status: impl Serialize) -> &Self {
        let Some(json) = self.json_of(&status) else { return self };
        if !json.is_object() && !json.is_null() {
            self.fail(
                "`Edit::status` takes a struct or a map; to set one member, use `replace_status`"
                    .into(),
            );
            return self;
        }
        // JSON does not show which maps are enums. The merge must know, to remove the stored
        // variant when this status has another.
        self.push_status(StatusPatch::Merge(json, variants_in(&status)))
    }

    /// Replaces one member of `.status` whole, as the option `replace` does for each member of a
    /// result. A null or a `None` removes it.
    ///
    /// `conditions` and `observedGeneration` are shared with other writers, so a null leaves those
    /// two members alone. A list of `conditions` replaces only the stored conditions whose types
    /// are in the list.
    pub fn replace_status(&self, key: impl Into<String>, value: impl Serialize) -> &Self {
        if let Some(json) = self.json_of(value)
            && let Some(change) = StatusPatch::replacing(key.into(), json)
        {
            self.push_status(change);
        }
        self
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
        self.push_status(StatusPatch::SetCondition(Condition {
            kind: r#type.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            generation: None,
        }))
    }

    /// Removes the condition of this type, and leaves the others as they are.
    pub fn remove_condition(&self, r#type: impl Into<String>) -> &Self {
        self.push_status(StatusPatch::RemoveCondition(r#type.into()))
    }

    /// Merges into the whole object, as a JSON merge patch: a null clears, and a list replaces.
    pub fn merge(&self, patch: impl Serialize) -> &Self {
        let Some(patch) = self.json_of(patch) else { return self };
        if !patch.is_object() {
            self.fail(r#"`Edit::merge` takes a map, like json!({"spec": {..}})"#.into());
            return self;
        }
        self.push_merge_patch(patch)
    }

    /// Writes the changes so far, and returns once the API server has stored them. With this, a
    /// handler can store its intent before it calls something outside the cluster.
    ///
    /// In a unit test this returns at once, and [`patch`](Self::patch) still shows the changes.
    ///
    /// # Errors If the write fails, or the server does not keep all of it. The operator then goes
    /// on trying to write the changes. It gives up only on a change outside the status that the
    /// server rejects as invalid.
    ///
    /// In a webhook this always fails, since the edits go out with the webhook's answer.
    pub async fn commit(&self) -> anyhow::Result<()> {
        let Some(context) = &self.context else { return Ok(()) };
        if context.call.admission.is_some() {
            bail!(Permanent::new(
                "a webhook's edits go out with its answer, and cannot be committed"
            ));
        }
        // An earlier method got bad input, and its change was left out. The handler must not go on
        // as if that change had been stored.
        if let Some(misuse) = context.call.misuse.get() {
            bail!(Permanent::new(misuse.clone()));
        }
        context.checkpoint(Checkpoint::Commit).await.context("cannot commit the edits")
    }

    /// For a unit test: the changes so far, as one merge patch for an object that has no
    /// conditions.
    pub fn patch(&self) -> Value {
        let mut combined = json!({});
        // A daemon's sink passes each patch on at once, so it has none to show.
        let PatchSink::Collected(patches) = &*self.sink else { return combined };
        let empty_object = json!({});
        for next in &Patch::to_merge_patches(&patches.lock(), &empty_object, clock::wall()) {
            match patch::compose(&combined, next) {
                Some(composed) => combined = composed,
                // No single merge patch has the effect of both, so show what the two lead to.
                None => patch::merge(&mut combined, next),
            }
        }
        combined
    }

    fn push_merge_patch(&self, change: Value) -> &Self {
        self.sink.push(Patch::Object(change));
        self
    }

    fn push_status(&self, change: StatusPatch) -> &Self {
        self.sink.push(Patch::Status(change));
        self
    }

    /// `value` as JSON. If `value` does not serialize, this fails the attempt and returns `None`.
    fn json_of(&self, value: impl Serialize) -> Option<Value> {
        match serde_json::to_value(value) {
            Ok(json) => Some(json),
            Err(error) => {
                self.fail(format!("an edit is not JSON: {error}"));
                None
            }
        }
    }

    /// Makes the attempt fail with `why`, whatever the handler returns. A unit test fails at once.
    fn fail(&self, why: String) {
        let Some(context) = &self.context else { panic!("{why}") };
        // Only a daemon has this sink. Its attempt may not end for days, so log the mistake now.
        if let PatchSink::Sent(_) = &*self.sink {
            tracing::warn!("{}", context.secrets().scrub(&why));
        }
        context.call.misuse.get_or_init(|| why);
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
        let sink = match &context.call.admission {
            Some(admission) => admission.edit.clone(),
            None => {
                let (scope, _) = context.scope()?;
                scope.edit.clone()
            }
        };
        Ok(Self { sink, context: Some(context.clone()) })
    }
}
