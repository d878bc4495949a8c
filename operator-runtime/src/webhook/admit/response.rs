//! Builds the response in an AdmissionReview: allowed or denied, with a patch and warnings.
//!
//! kube's `AdmissionResponse` is not used, because it can only be built from kube's own request
//! type, and it writes a patch as a list of numbers instead of as base64.

use k8s_openapi::ByteString;
use kube::core::Status;
use operator_core::{
    json::patch,
    redact::{one_line, truncated},
    status::Patch,
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::Span;

use super::decide::Objection;
use crate::{clock, commands::manifests::admission::AdmissionWebhook, handler::Admission};

/// The API server may cut off a warning that is longer than this.
const LONGEST_WARNING: usize = 256;

/// An AdmissionResponse.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Response {
    uid: String,
    allowed: bool,
    /// The error that the client gets, if the request is denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<ByteString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<Vec<String>>,
}

impl Response {
    /// Allows the request that has this UID, with no change to its object.
    pub(super) fn allowed(uid: String) -> Self {
        Self { uid, allowed: true, ..Self::default() }
    }

    /// Adds the changes that the handler has made through `Edit`, if there are any.
    pub(super) fn add_patch(&mut self, admission: &Admission) {
        let object = admission.object.value();
        let edits = Patch::to_merge_patches(&admission.edit.take(), object, clock::wall());
        let operations = json_patch_for(object, &edits);
        if !operations.is_empty() {
            self.patch_type = Some("JSONPatch");
            self.patch = Some(ByteString(json!(operations).to_string().into_bytes()));
        }
    }

    /// Denies the request. The exception is a webhook with the failure policy `Ignore` whose
    /// handler gave no verdict, for example because it panicked. The request then stays allowed,
    /// and the client gets a warning.
    pub(super) fn apply_objection(
        &mut self,
        objection: Objection,
        webhook: &AdmissionWebhook<'_>,
        admission: &Admission,
        span: &Span,
    ) {
        let _in_span = span.enter();
        let status = match objection {
            Objection::Undecodable(why)
            | Objection::ParentNotFound(why)
            | Objection::Failed(why)
                if webhook.fails_open() =>
            {
                tracing::warn!("failed, and the request is allowed: {}", one_line(&why));
                admission.review.warn(&format!("{} was skipped: {why}", webhook.name));
                return;
            }
            Objection::Denied(message) | Objection::Undecodable(message) => {
                Status { code: 400, message, ..Status::default() }
            }
            // The client gets the error that the API server itself would give. `kubectl drain`, for
            // example, carries on when an eviction is answered with NotFound.
            Objection::ParentNotFound(message) => {
                Status { code: 404, message, reason: "NotFound".into(), ..Status::default() }
            }
            Objection::Failed(why) => {
                tracing::warn!("failed, and the request is refused: {}", one_line(&why));
                let message = format!("the webhook failed: {why}");
                Status { code: 500, message, ..Status::default() }
            }
        };
        self.allowed = false;
        self.status = Some(status);
    }

    /// Adds the warnings for the client, without any secret value that they may quote.
    pub(super) fn add_warnings(&mut self, admission: &Admission) {
        let mut warnings = Vec::new();
        for warning in admission.review.warnings.lock().iter() {
            warnings.push(truncated(&admission.secrets.scrub(warning), LONGEST_WARNING));
        }
        self.warnings = Some(warnings);
    }

    pub(super) fn into_review(self) -> Value {
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": self})
    }
}

/// Turns merge patches into the JSON Patch that the API server expects from a webhook. The patch is
/// computed from the request's own JSON, so it never touches a field that the Rust type lacks.
fn json_patch_for(object: &Value, edits: &[Value]) -> json_patch::Patch {
    let mut edited = object.clone();
    for edit in edits {
        patch::merge(&mut edited, edit);
    }
    json_patch::diff(object, &edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keys that have a special meaning in a JSON Pointer, or must be escaped there.
    const KEYS: [&str; 8] = ["a", "a/b", "~", "~0", "~1/", "", "0", "-"];

    #[derive(Clone, Copy, PartialEq)]
    enum Nulls {
        Allowed,
        Never,
    }

    fn random_key(rng: &mut fastrand::Rng) -> &'static str {
        KEYS[rng.usize(..KEYS.len())]
    }

    fn random_object(rng: &mut fastrand::Rng, depth: u8, nulls: Nulls) -> Value {
        let mut object = json!({});
        for _ in 0..3 {
            let value = match rng.u8(..6) {
                0 if nulls == Nulls::Allowed => Value::Null,
                1..=3 if depth > 0 => random_object(rng, depth - 1, nulls),
                4 => (0..rng.u8(..4)).map(|_| random_object(rng, 0, Nulls::Never)).collect(),
                _ => rng.u8(..3).into(),
            };
            object[random_key(rng)] = value;
        }
        object
    }

    #[test]
    fn the_patch_turns_the_requests_object_into_the_edited_one() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..3000 {
            let object = random_object(&mut rng, 3, Nulls::Never);
            let merge_patch = random_object(&mut rng, 3, Nulls::Allowed);
            let key = random_key(&mut rng);
            let edits = [
                merge_patch.clone(),
                json!({"metadata": {"labels": {key: "set"}}}),
                json!({"metadata": {"annotations": {key: null}}}),
            ];

            let mut expected = object.clone();
            json_patch::merge(&mut expected, &merge_patch);
            expected["metadata"] = json!({"labels": {key: "set"}, "annotations": {}});

            let sent = json!(json_patch_for(&object, &edits));
            let received: json_patch::Patch = serde_json::from_value(sent).unwrap();
            let mut patched = object.clone();
            json_patch::patch(&mut patched, &received).unwrap();
            assert_eq!(patched, expected);
        }
    }
}
