//! Reads the request in an AdmissionReview.
//!
//! kube's `AdmissionRequest` is not used, because it decodes the objects along with the rest. An
//! object that is nested too deeply, or that has a key which serde_json reserves for itself, such
//! as `$serde_json::private::RawValue`, would then make the whole review unreadable. Here serde
//! skips the objects, and [`Objects::find`] cuts their text out of the body.

use std::{borrow::Cow, sync::Arc};

use k8s_openapi::api::authentication::v1::UserInfo;
use operator_core::{
    admission::Operation,
    json::{self, patch},
};
use serde::Deserialize;
use serde_json::json;

use crate::{handler::ReviewData, webhook::refusal::Refusal};

#[derive(Deserialize)]
struct AdmissionReview {
    request: Request,
}

/// The fields of an AdmissionRequest that we use, other than its objects.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Request {
    /// Identifies the request, and must be repeated in the response.
    pub(super) uid: String,
    pub(super) operation: Operation,
    /// The object's name. It is empty if the API server has yet to generate the name.
    #[serde(default)]
    name: String,
    namespace: Option<String>,
    #[serde(default)]
    user_info: UserInfo,
    dry_run: Option<bool>,
    options: Option<WriteOptions>,
}

/// The part that we use of a request's CreateOptions, UpdateOptions or PatchOptions.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WriteOptions {
    field_manager: Option<String>,
}

impl Request {
    /// Reads the request from `body`, which is a whole AdmissionReview.
    pub(super) fn parse(body: &[u8]) -> Result<Self, Refusal> {
        match serde_json::from_slice::<AdmissionReview>(body) {
            Ok(review) => Ok(review.request),
            Err(_) => Err(Refusal::malformed("an AdmissionReview")),
        }
    }

    /// Who made the request. It is empty if the review does not say.
    pub(super) fn username(&self) -> &str {
        self.user_info.username.as_deref().unwrap_or_default()
    }

    pub(super) fn field_manager(&self) -> Option<&str> {
        self.options.as_ref()?.field_manager.as_deref()
    }

    /// What a handler's `Review` parameter shows of the request.
    pub(super) fn into_review_data(self) -> ReviewData {
        let UserInfo { username, uid, groups, extra, .. } = self.user_info;
        ReviewData {
            operation: self.operation,
            name: self.name,
            namespace: self.namespace,
            user: username.unwrap_or_default(),
            user_uid: uid,
            user_extra: extra.unwrap_or_default(),
            groups: groups.unwrap_or_default(),
            dry_run: self.dry_run == Some(true),
            warnings: Arc::default(),
        }
    }
}

/// The objects of a request, as JSON text.
pub(super) struct Objects<'a> {
    /// The object that the handler gets. It is the object as it would be stored, or for a deletion
    /// the object as it is stored now.
    pub(super) reviewed: Cow<'a, [u8]>,
    /// The object as it is stored now. Only an update or a deletion has it.
    pub(super) old: Option<&'a [u8]>,
    /// Whether the response may have a patch. A deletion has no new object that a patch could
    /// change.
    pub(super) can_be_patched: bool,
}

impl<'a> Objects<'a> {
    /// Cuts the objects out of `body`, the whole AdmissionReview from which `request` was parsed.
    pub(super) fn find(body: &'a [u8], request: &Request) -> Result<Self, Refusal> {
        let new = json::find(body, &["request", "object"]).map(str::as_bytes);
        let old = json::find(body, &["request", "oldObject"]).map(str::as_bytes);
        let mut reviewed = match new.or(old) {
            Some(text) if text.starts_with(b"{") => Cow::Borrowed(text),
            _ => return Err(Refusal::malformed("an AdmissionReview about an object")),
        };
        // The object of a CONNECT request is a set of options, such as PodExecOptions, and has no
        // metadata. It gets the pod's name and namespace, so that a handler knows which pod it is.
        if request.operation == Operation::Connect
            && let Some(mut options) = json::parse(&reviewed)
        {
            let metadata = json!({"name": request.name, "namespace": request.namespace});
            patch::merge(&mut options, &patch::under("metadata", metadata));
            reviewed = Cow::Owned(options.to_string().into_bytes());
        }
        Ok(Self { reviewed, old, can_be_patched: new.is_some() })
    }
}
