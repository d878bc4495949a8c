//! What a paced workload stores about its pod template, and whether a restart is asked for.
//!
//! The state is in the workload's annotation `<operator name>/pod-template`, and is written in the
//! same apply as the template. It is a stored format: see docs/record.md.
//!
//! Each call of `apply` compares the desired template and the parent with those of the last call:
//!
//! | The desired template | The parent | The restart |
//! |---|---|---|
//! | Has changed | Has been edited | Is asked for, and takes a waiting change along |
//! | Has changed | Is the same | Waits for a turn |
//! | Is the same | Has been edited, as to scale it | Goes on waiting, if it did |
//! | Is the applied one again | Either | Is called off |

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::TemplateDigest;
use crate::{
    json::digest::{Digest, Digester},
    name::OperatorName,
    object::Object,
};

/// Shows whether a parent's spec has been edited.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ParentVersion {
    /// The generation of a custom resource that has a status subresource.
    Generation(i64),
    /// Any other parent has no generation, or has one that the operator's own writes raise too.
    Content {
        /// The digest of all but its `metadata` and `status`. A new chart labels all parents anew,
        /// and that is no edit.
        body: Digest,
        /// Differs if the body was digested with another key or UID.
        salt: Digest,
    },
}

/// The annotation's value, as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TemplateState {
    /// The desired template that the workload has. It is all zeros if that is not known.
    pub applied: TemplateDigest,
    /// The desired template that waits for a turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<TemplateDigest>,
    /// Data that `restart_on` names has changed by itself, as when a certificate is renewed. That
    /// part of the waiting change ignores the window and the halt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub urgent: bool,
    /// The parent as it was at the last apply.
    pub parent: ParentVersion,
    /// A restart was asked for, and some pods are still to restart. Only `Members` stores this,
    /// since the controller of any other workload needs no permission to restart its pods.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asked: bool,
    /// The time of the last `kubectl rollout restart` that `Members` has seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted_at: Option<String>,
    /// The ControllerRevision with the applied template. It is stored only in the parent's record,
    /// while a StatefulSet is being replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

/// What one call of `apply` sees.
#[derive(Clone, Copy)]
pub struct Observation<'a> {
    /// The template that the handler wants.
    pub desired: TemplateDigest,
    /// The parent that the handler was called with.
    pub parent: ParentVersion,
    /// The live template's annotation from `kubectl rollout restart`.
    pub restarted_at: Option<&'a str>,
    /// Every pod of the live workload is current and ready.
    pub is_rolled_out: bool,
}

impl ParentVersion {
    /// The version of `parent`. `digester` is that of the parent's record.
    pub fn of(parent: &Object, has_reliable_generation: bool, digester: Digester<'_>) -> Self {
        if let Some(generation) = parent.generation()
            && has_reliable_generation
        {
            return Self::Generation(generation);
        }
        let mut body = parent.value().as_object().cloned().unwrap_or_default();
        body.retain(|member, _| !["apiVersion", "metadata", "status"].contains(&member.as_str()));
        Self::Content { body: digester.of(Some(&body.into())), salt: digester.of(None) }
    }

    /// Versions that cannot be compared show no edit: those from before a restore, a new digest key,
    /// or a release that gives the kind a status subresource. Each of these comes to all parents at
    /// once.
    fn is_edit_of(self, before: Self) -> bool {
        match (self, before) {
            (Self::Generation(now), Self::Generation(before)) => now > before,
            (Self::Content { body, salt }, Self::Content { body: old_body, salt: old_salt }) => {
                salt == old_salt && body != old_body
            }
            _ => false,
        }
    }
}

impl TemplateState {
    /// The state in a workload's `metadata.annotations`. A malformed state counts as none.
    pub fn read(annotations: &Value, operator: &OperatorName) -> Option<Self> {
        serde_json::from_str(annotations[operator.pod_template()].as_str()?).ok()
    }

    /// A merge patch that gives a workload this state.
    pub fn to_patch(&self, operator: &OperatorName) -> Value {
        // Digests, strings and numbers always serialize.
        let text = serde_json::to_string(self).unwrap_or_default();
        serde_json::json!({"metadata": {"annotations": {operator.pod_template(): text}}})
    }

    /// The state of a workload that has stored none, such as one from an earlier release. Nothing
    /// shows that a person wants a restart, so none is asked for. `has_desired_template` says that
    /// an apply of the desired template would restart no pod.
    pub fn first(seen: &Observation<'_>, has_desired_template: bool) -> Self {
        Self {
            applied: if has_desired_template { seen.desired } else { TemplateDigest::default() },
            waiting: if has_desired_template { None } else { Some(seen.desired) },
            urgent: false,
            parent: seen.parent,
            asked: false,
            restarted_at: seen.restarted_at.map(Into::into),
            revision: None,
        }
    }

    /// The state that follows this stored one, by the table at the top of the file.
    pub fn after(&self, seen: &Observation<'_>) -> Self {
        let desired = seen.desired;
        let desired_before = self.waiting.unwrap_or(self.applied);
        let has_run_kubectl =
            seen.restarted_at.is_some() && seen.restarted_at != self.restarted_at.as_deref();
        let mut next = Self::first(seen, true);
        next.asked = (self.asked || has_run_kubectl) && !seen.is_rolled_out;
        if desired != desired_before && seen.parent.is_edit_of(self.parent) {
            next.asked = true;
        } else if desired != self.applied {
            // A release that changes both a ConfigMap and the image is not urgent: the new settings
            // may be wrong for the old image.
            let is_data_change =
                desired.pod == desired_before.pod && desired.data != desired_before.data;
            let is_only_data = desired.pod == self.applied.pod;
            next.applied = self.applied;
            next.waiting = Some(desired);
            next.urgent = desired.data != self.applied.data
                && (self.urgent || is_data_change || is_only_data);
        }
        next
    }

    /// Notes that `target` is applied now. It is the waiting template, its urgent part, or the
    /// template that the workload has anyway.
    pub fn apply(&mut self, target: TemplateDigest) {
        // Nobody has asked for this template, so its pods restart only in a turn.
        self.asked &= target.pod == self.applied.pod;
        self.applied = target;
        self.waiting.take_if(|waiting| *waiting == target);
        self.urgent &= self.waiting.is_some_and(|waiting| waiting.data != target.data);
    }
}
