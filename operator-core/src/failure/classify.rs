//! Classifies a reply. Admission denials are checked before the HTTP code, since they can use any
//! code.

use std::time::Duration;

use kube::core::Status;
use serde::Deserialize;

use super::{Cause, Denier, Failure};
use crate::{json::raw::RawObject, redact::redact_quoted_values};

/// The cap on `Retry-After` in seconds, so that a server cannot stall the client for long.
const LONGEST_RETRY_AFTER: u64 = 60;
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

    /// The request was a JSON patch, whose failed `test` looks like any other invalid request.
    pub fn json_patch(self) -> Self {
        Self { json_patch: true, ..self }
    }

    /// The request went to a subresource, and discovery does or does not list it.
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

#[derive(Deserialize)]
struct StreamError {
    #[serde(rename = "type")]
    kind: String,
    object: Status,
}

/// Classifies a reply; `None` means that it succeeded.
pub fn classify(request: &Request<'_>, reply: &Reply<'_>) -> Option<Failure> {
    if (200..300).contains(&reply.code) {
        if let Ok(line) = serde_json::from_slice::<StreamError>(reply.body)
            && line.kind == "ERROR"
        {
            return Some(status(request, &line.object));
        }
        // A custom resource's /status ignores a wrong UID.
        let (meant, answered) = (request.uid?, RawObject::parse(reply.body)?.meta("uid"));
        return (answered != meant)
            .then(|| Failure::new(Cause::Gone, "the name now belongs to another object"));
    }
    let parsed = serde_json::from_slice::<Status>(reply.body).ok().filter(Status::is_failure);
    let message = || String::from_utf8_lossy(reply.body).into();
    let parsed = parsed.unwrap_or_else(|| Status { message: message(), ..Status::default() });
    let failure = status(request, &parsed.with_code(reply.code));
    let from_header = reply.retry_after.and_then(|header| seconds(header.trim().parse().ok()?));
    Some(Failure { retry_after: from_header.or(failure.retry_after), ..failure })
}

fn seconds(count: u64) -> Option<Duration> {
    (count > 0).then(|| Duration::from_secs(count.min(LONGEST_RETRY_AFTER)))
}

pub(super) fn status(request: &Request<'_>, status: &Status) -> Failure {
    // kube sets this reason when the body was not a Status.
    let from_kubernetes = status.is_failure() && status.reason != "Failed to parse error data";
    let retry_after = status.details.as_ref().and_then(|it| seconds(it.retry_after_seconds.into()));
    let classified = || Failure::new(cause(request, status), &status.message);
    let mut failure =
        Failure { retry_after, ..if from_kubernetes { classified() } else { foreign(status) } };
    if failure.cause == Cause::Invalid && status.code == 422 {
        let causes = || status.details.iter().flat_map(|details| &details.causes).take(MOST_CAUSES);
        failure.invalid_fields = causes().map(|cause| cause.field.clone()).collect();
        failure.is_immutable = causes().any(|cause| says_immutable(&cause.message));
    }
    failure
}

/// Kubernetes has no reason code for this, and each kind has its own words.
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
    // A user's value could hold any of them.
    let message = redact_quoted_values(message);
    PHRASES.iter().any(|phrase| message.contains(phrase))
}

/// Classifies a reply that is not a Status: one from a proxy, or from the server's HTTP router.
fn foreign(status: &Status) -> Failure {
    let cause = match status.code {
        401 => Cause::Expired,
        403 => Cause::Forbidden,
        404 => Cause::NotServed,
        410 => Cause::OutOfHistory,
        413 => Cause::TooLarge,
        429 => Cause::Throttled,
        _ => Cause::Unavailable,
    };
    // An error page may repeat the request, headers and all.
    let text = status.message.trim();
    let plain = text.len() < 100 && !text.contains(['<', '\n', '{']);
    let shown = if plain { text } else { "not a Kubernetes reply" };
    Failure::new(cause, format!("HTTP {}: {shown}", status.code))
}

fn cause(request: &Request<'_>, status: &Status) -> Cause {
    let says = |text: &str| status.message.contains(text);
    let causes = || status.details.iter().flat_map(|details| &details.causes);
    let because = |reason: &str| causes().any(|cause| cause.reason == reason);
    let too_long =
        |field| causes().any(|cause| cause.field == field && cause.reason == "FieldValueTooLong");
    if let Some(denier) = denier(status) {
        return Cause::Denied(denier);
    }
    match status.code {
        401 => Cause::Expired,
        403 if says("User \"system:anonymous\"") => Cause::Anonymous,
        403 if because("NamespaceTerminating") => Cause::NamespaceTerminating,
        403 if says("exceeded quota:") || says("failed quota:") => Cause::Quota,
        403 if says("User \"") && says("\" cannot ") => Cause::Rbac,
        403 => Cause::Forbidden,
        404 if request.unserved_subresource => Cause::NotServed,
        404 if status.details.as_ref().is_none_or(|details| details.name.is_empty()) => {
            Cause::NotServed
        }
        404 => Cause::Gone,
        409 if status.reason == "AlreadyExists" => Cause::AlreadyExists,
        409 if says("UID in precondition") || says("UID in the precondition") => Cause::Gone,
        409 if says("uid mismatch") => Cause::Gone,
        409 => Cause::Conflict,
        410 => Cause::OutOfHistory,
        413 => Cause::TooLarge,
        422 if causes().any(|cause| cause.field == "metadata.uid") => Cause::Gone,
        422 if too_long("metadata.annotations") => Cause::TooLarge,
        422 if request.json_patch && causes().next().is_none() => Cause::Conflict,
        429 => Cause::Throttled,
        400..500 if status.code != 408 => Cause::Invalid,
        _ if because("ResourceVersionTooLarge") => Cause::OutOfHistory,
        _ if says("failed calling webhook") => Cause::Unavailable,
        // Server-side apply answers 500 to a body that does not fit the schema.
        _ if status.message.starts_with("failed to create typed patch object") => Cause::Invalid,
        _ if says("request is too large") || says("message larger than max") => Cause::TooLarge,
        _ => Cause::Unavailable,
    }
}

fn denier(status: &Status) -> Option<Denier> {
    let webhook = status.message.strip_prefix("admission webhook \"");
    if let Some((name, rest)) = webhook.and_then(|rest| rest.split_once('"'))
        && rest.starts_with(" denied the request")
    {
        return Some(Denier::Webhook(name.into()));
    }
    let (_, why) = status.message.split_once(" is forbidden: ")?;
    let policy = why.strip_prefix("ValidatingAdmissionPolicy '");
    if let Some((name, _)) = policy.and_then(|rest| rest.split_once('\'')) {
        return Some(Denier::Policy(name.into()));
    }
    why.starts_with("violates PodSecurity").then_some(Denier::PodSecurity)
}
