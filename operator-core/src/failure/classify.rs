//! Turns a reply of the API server into a [`Failure`].
//!
//! Kubernetes has no reason code for many causes. This file tells those apart by the text of the
//! server's messages, so that no caller has to. tests/replies has real replies. An admission denial
//! is looked for before the HTTP code, since a webhook can deny with any code.

use std::time::Duration;

use kube::core::{Status, response::StatusCause};
use serde::Deserialize;

use super::{Cause, Denier, Failure};
use crate::{json::raw::RawObject, redact::redact_quoted_values};

/// The cap on `Retry-After` in seconds, so that a server cannot stall the client for long.
const LONGEST_RETRY_AFTER: u64 = 60;
/// How many of a reply's invalid fields are looked at.
const MOST_CAUSES: usize = 64;

/// What is known about the request that a reply answers. Every part is optional.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    uid: Option<&'a str>,
    json_patch: bool,
    unserved_subresource: bool,
}

impl<'a> Request<'a> {
    /// A request about which nothing special is known.
    pub fn new() -> Self {
        Self::default()
    }

    /// The request was meant for the object with this UID.
    pub fn uid(self, uid: &'a str) -> Self {
        Self { uid: Some(uid), ..self }
    }

    /// The request was a JSON patch. A failed `test` in such a patch is a conflict, but the server
    /// answers 422, as it does to an invalid request.
    pub fn json_patch(self) -> Self {
        Self { json_patch: true, ..self }
    }

    /// The request went to a subresource, and `served` says whether discovery lists that
    /// subresource. If it does not, a 404 is about the subresource even if the reply names the
    /// object.
    pub fn subresource(self, served: bool) -> Self {
        Self { unserved_subresource: !served, ..self }
    }
}

/// An HTTP reply, or one line of a watch.
#[derive(Clone, Copy, Debug)]
pub struct Reply<'a> {
    code: u16,
    body: &'a [u8],
    retry_after: Option<&'a str>,
}

impl<'a> Reply<'a> {
    /// A reply with this HTTP code and body.
    pub fn new(code: u16, body: &'a [u8]) -> Self {
        Self { code, body, retry_after: None }
    }

    /// Adds the `Retry-After` header.
    pub fn retry_after(self, header: Option<&'a str>) -> Self {
        Self { retry_after: header, ..self }
    }
}

/// A line of a watch that carries a `Status`. If its type is `ERROR`, the watch has failed.
#[derive(Deserialize)]
struct StatusLine {
    #[serde(rename = "type")]
    event_type: String,
    object: Status,
}

/// Classifies a reply; `None` means that the request succeeded.
pub fn classify(request: &Request<'_>, reply: &Reply<'_>) -> Option<Failure> {
    if (200..300).contains(&reply.code) {
        return failure_despite_success_code(request, reply.body);
    }
    let status = match serde_json::from_slice::<Status>(reply.body) {
        Ok(status) if status.is_failure() => status,
        _ => Status { message: String::from_utf8_lossy(reply.body).into(), ..Status::default() },
    };
    let mut failure = classify_status(request, &status.with_code(reply.code));
    if let Some(header) = reply.retry_after
        && let Ok(seconds) = header.trim().parse()
        && let Some(delay) = retry_delay(seconds)
    {
        failure.retry_after = Some(delay);
    }
    Some(failure)
}

/// Two failures come with a 2xx code: an `ERROR` event in a watch, and a write that has reached
/// another object than the intended one.
fn failure_despite_success_code(request: &Request<'_>, body: &[u8]) -> Option<Failure> {
    if let Ok(line) = serde_json::from_slice::<StatusLine>(body)
        && line.event_type == "ERROR"
    {
        return Some(classify_status(request, &line.object));
    }
    // A custom resource's /status ignores a wrong UID, so only the reply shows that the object was
    // deleted and created again.
    let intended_uid = request.uid?;
    if RawObject::parse(body)?.meta("uid") != intended_uid {
        return Some(Failure::new(Cause::Gone, "the name now belongs to another object"));
    }
    None
}

/// The delay that the server has asked for, up to the cap; `None` for zero seconds.
fn retry_delay(seconds: u64) -> Option<Duration> {
    if seconds == 0 { None } else { Some(Duration::from_secs(seconds.min(LONGEST_RETRY_AFTER))) }
}

/// Classifies a failed request by its `Status`. If the reply was no `Status`, its text is in the
/// `message` of `status`.
pub(super) fn classify_status(request: &Request<'_>, status: &Status) -> Failure {
    // kube sets this reason when the body was not a Status.
    let is_from_kubernetes = status.is_failure() && status.reason != "Failed to parse error data";
    let mut failure = if is_from_kubernetes {
        Failure::new(cause(request, status), &status.message)
    } else {
        classify_foreign(status)
    };
    if let Some(details) = &status.details {
        failure.retry_after = retry_delay(details.retry_after_seconds.into());
    }
    if failure.cause == Cause::Invalid && status.code == 422 {
        let causes = listed_causes(status).iter().take(MOST_CAUSES);
        failure.invalid_fields = causes.clone().map(|cause| cause.field.clone()).collect();
        failure.is_immutable = causes.map(|cause| cause.message.as_str()).any(says_immutable);
    }
    failure.is_owned_by_another = lists_reason(status, "FieldManagerConflict");
    failure
}

/// The entries of `details.causes`. For an invalid object, there is one for each wrong field.
fn listed_causes(status: &Status) -> &[StatusCause] {
    match &status.details {
        Some(details) => &details.causes,
        None => &[],
    }
}

fn lists_reason(status: &Status, reason: &str) -> bool {
    listed_causes(status).iter().any(|cause| cause.reason == reason)
}

/// Whether a validation message says that the field cannot be changed. Kubernetes has no reason
/// code for this, and each kind has its own words.
fn says_immutable(message: &str) -> bool {
    const PHRASES: [&str; 8] = [
        "is immutable",
        "are immutable",
        "updates to statefulset spec for fields other than",
        "pod updates may not change fields other than",
        "may not change once set",
        "cannot change roleRef",
        "are forbidden.",
        "may not be changed in an update",
    ];
    // The message quotes the user's value, which could contain any of the phrases.
    let message = redact_quoted_values(message);
    PHRASES.iter().any(|phrase| message.contains(phrase))
}

/// Classifies a reply that is not a Status, such as an error page from a proxy or from the server's
/// HTTP router.
fn classify_foreign(status: &Status) -> Failure {
    let cause = match status.code {
        401 => Cause::Expired,
        403 => Cause::Forbidden,
        404 => Cause::NotServed,
        410 => Cause::OutOfHistory,
        413 => Cause::TooLarge,
        429 => Cause::Throttled,
        _ => Cause::Unavailable,
    };
    // An error page may repeat the request with its `Authorization` header. So the text is shown
    // only if it is one short line without HTML or JSON.
    let text = status.message.trim();
    let is_plain = text.len() < 100 && !text.contains(['<', '\n', '{']);
    let shown = if is_plain { text } else { "not a Kubernetes reply" };
    Failure::new(cause, format!("HTTP {}: {shown}", status.code))
}

fn cause(request: &Request<'_>, status: &Status) -> Cause {
    if let Some(denier) = denier(&status.message) {
        return Cause::Denied(denier);
    }
    match status.code {
        401 => Cause::Expired,
        403 => cause_of_forbidden(status),
        404 => cause_of_not_found(request, status),
        408 => cause_of_server_error(status),
        409 => cause_of_conflict(status),
        410 => Cause::OutOfHistory,
        413 => Cause::TooLarge,
        422 => cause_of_unprocessable(request, status),
        429 => Cause::Throttled,
        code if (400..500).contains(&code) => Cause::Invalid,
        _ => cause_of_server_error(status),
    }
}

fn cause_of_forbidden(status: &Status) -> Cause {
    let message = &status.message;
    if message.contains("User \"system:anonymous\"") {
        Cause::Anonymous
    } else if lists_reason(status, "NamespaceTerminating") {
        Cause::NamespaceTerminating
    } else if message.contains("exceeded quota:") || message.contains("failed quota:") {
        Cause::Quota
    } else if message.contains("User \"") && message.contains("\" cannot ") {
        Cause::Rbac
    } else {
        Cause::Forbidden
    }
}

/// Tells a missing object from a missing resource. Only the reply for a missing object names the
/// object.
fn cause_of_not_found(request: &Request<'_>, status: &Status) -> Cause {
    let names_an_object = status.details.as_ref().is_some_and(|details| !details.name.is_empty());
    if names_an_object && !request.unserved_subresource { Cause::Gone } else { Cause::NotServed }
}

/// The cause of a 409. A wrong UID means that the object was deleted and created again.
fn cause_of_conflict(status: &Status) -> Cause {
    const WRONG_UID: [&str; 3] = ["UID in precondition", "UID in the precondition", "uid mismatch"];
    if status.reason == "AlreadyExists" {
        Cause::AlreadyExists
    } else if WRONG_UID.iter().any(|phrase| status.message.contains(phrase)) {
        Cause::Gone
    } else {
        Cause::Conflict
    }
}

/// The cause of a 422.
fn cause_of_unprocessable(request: &Request<'_>, status: &Status) -> Cause {
    let causes = listed_causes(status);
    let has_too_long_annotations = causes
        .iter()
        .any(|cause| cause.field == "metadata.annotations" && cause.reason == "FieldValueTooLong");
    if causes.iter().any(|cause| cause.field == "metadata.uid") {
        // The write would change the UID, so the name now belongs to another object.
        Cause::Gone
    } else if has_too_long_annotations {
        Cause::TooLarge
    } else if request.json_patch && causes.is_empty() {
        // No field is invalid, so a `test` of the patch has failed.
        Cause::Conflict
    } else {
        Cause::Invalid
    }
}

/// The cause of a 408 or a 5xx. Most mean that the server is unavailable, but some are the
/// request's own fault.
fn cause_of_server_error(status: &Status) -> Cause {
    let message = &status.message;
    if lists_reason(status, "ResourceVersionTooLarge") {
        Cause::OutOfHistory
    } else if message.contains("failed calling webhook") {
        // The rest of the message is about the webhook, and could match one of the phrases below.
        Cause::Unavailable
    } else if message.starts_with("failed to create typed patch object")
        || message.starts_with("failed to convert new object")
    {
        // Server-side apply answers 500 to a body that does not fit the schema, or has a bad
        // quantity.
        Cause::Invalid
    } else if message.contains("request is too large")
        || message.contains("message larger than max")
    {
        Cause::TooLarge
    } else {
        Cause::Unavailable
    }
}

/// Who denied the request, if the message is that of an admission denial.
fn denier(message: &str) -> Option<Denier> {
    if let Some(rest) = message.strip_prefix("admission webhook \"")
        && let Some((name, rest)) = rest.split_once('"')
        && rest.starts_with(" denied the request")
    {
        return Some(Denier::Webhook(name.into()));
    }
    let (_, why) = message.split_once(" is forbidden: ")?;
    if let Some(rest) = why.strip_prefix("ValidatingAdmissionPolicy '")
        && let Some((name, _)) = rest.split_once('\'')
    {
        return Some(Denier::Policy(name.into()));
    }
    if why.starts_with("violates PodSecurity") {
        return Some(Denier::PodSecurity);
    }
    None
}
