//! Why a request failed, and what to do about it.
//!
//! Every failed request becomes a [`Failure`]. Its [`Cause`] says what happened, and its [`Policy`]
//! what the caller should do next. Callers decide by these, and never by the HTTP code or the text.
//!
//! The HTTP code alone misleads. A webhook may deny with 404, 409 or 500; RBAC, quota and
//! PodSecurity all say 403; an object that is too large says 500.

mod classify;

use std::{fmt, time::Duration};

pub use classify::{Reply, Request, classify};

use crate::redact::{redact_quoted_values, truncated};

/// The most bytes of a failure's message. With the words that callers add, the message still fits
/// in an Event.
const MESSAGE_LIMIT: usize = 900;

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The server saw no credentials.
    Anonymous,
    /// The credentials have expired, or were never valid (HTTP 401). This is not Kubernetes' status
    /// reason `Expired`, which is [`OutOfHistory`](Self::OutOfHistory).
    Expired,
    /// RBAC does not allow the user this verb on this resource.
    Rbac,
    /// Admission denied the request.
    Denied(Denier),
    /// A ResourceQuota is used up.
    Quota,
    /// The namespace is being deleted and takes nothing new.
    NamespaceTerminating,
    /// Forbidden for another reason, which the message gives.
    Forbidden,
    /// The object changed since it was read, or another manager owns the field.
    Conflict,
    /// An object of that name exists.
    AlreadyExists,
    /// The object or its namespace does not exist (HTTP 404), or the name now belongs to another
    /// UID. This is not HTTP 410 Gone, which is [`OutOfHistory`](Self::OutOfHistory).
    Gone,
    /// The server does not serve that resource or subresource, as when its CRD is not installed.
    NotServed,
    /// A `resourceVersion` or continue token is outside the server's history, as in HTTP 410 Gone.
    OutOfHistory,
    /// The request can never succeed as it is.
    Invalid,
    /// The object or the request is too large.
    TooLarge,
    /// The server asks for fewer requests.
    Throttled,
    /// The server, or a webhook behind it, gave no usable answer.
    Unavailable,
}

/// Who denied a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Denier {
    /// The admission webhook of this name.
    Webhook(String),
    /// The ValidatingAdmissionPolicy of this name.
    Policy(String),
    /// Pod Security admission.
    PodSecurity,
}

/// Why admission refused an owner reference that has `blockOwnerDeletion`.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockOwnerDeletionRefusal {
    /// The operator may not update the owner's `finalizers`.
    LacksPermission,
    /// Any other reason, such as an owner's kind that the server does not know yet.
    Other,
}

/// What to do about a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Get new credentials, then try again.
    Login,
    /// Try again with back-off.
    Retry,
    /// Read the object, then decide afresh.
    Reread,
    /// List again from the start.
    Relist,
    /// Ask discovery again.
    Rediscover,
    /// The object is no longer there to act on.
    Forget,
    /// Wait for the object to change. Also try again at long intervals, in case the cause has gone.
    Hold,
    /// Do not send this request again.
    GiveUp,
}

/// A classified failure. Values that the server quoted are removed from its text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    cause: Cause,
    message: String,
    /// How long the server asked the client to wait.
    retry_after: Option<Duration>,
    /// The paths of the fields that validation refused.
    invalid_fields: Box<[String]>,
    /// One of those fields cannot be changed in an existing object.
    is_immutable: bool,
    /// A server-side apply has set a field that another manager owns.
    pub(crate) is_owned_by_another: bool,
}

impl Failure {
    /// A failure that no reply describes, such as a refused connection.
    #[doc(hidden)]
    pub fn new(cause: Cause, message: impl AsRef<str>) -> Self {
        let message = truncated(&redact_quoted_values(message.as_ref()), MESSAGE_LIMIT);
        Self {
            cause,
            message,
            retry_after: None,
            invalid_fields: Box::default(),
            is_immutable: false,
            is_owned_by_another: false,
        }
    }

    /// The paths of the fields that validation refused, such as `spec.selector`.
    pub(crate) fn invalid_fields(&self) -> &[String] {
        &self.invalid_fields
    }

    /// Whether the request changes a field that cannot be changed in an existing object.
    #[doc(hidden)]
    pub fn is_immutable(&self) -> bool {
        self.is_immutable
    }

    /// Why admission refused an owner reference's `blockOwnerDeletion`; `None` if the request
    /// failed for anything else.
    #[doc(hidden)]
    pub fn block_owner_deletion_refusal(&self) -> Option<BlockOwnerDeletionRefusal> {
        if self.cause != Cause::Forbidden {
            return None;
        }
        let (_, why) = self.message.split_once("cannot set blockOwnerDeletion")?;
        if why.contains("finalizers") {
            Some(BlockOwnerDeletionRefusal::LacksPermission)
        } else {
            Some(BlockOwnerDeletionRefusal::Other)
        }
    }

    /// Classifies an error of kube's client; `None` if the server and the network are not to blame.
    pub fn of(error: &kube::Error) -> Option<Self> {
        match error {
            kube::Error::Api(status) => Some(classify::classify_status(&Request::new(), status)),
            // If the client sends through our `Session`, the error may be a `Failure` already,
            // which kube has wrapped as a service error.
            kube::Error::Service(cause) => Some(match cause.downcast_ref::<Self>() {
                Some(failure) => failure.clone(),
                None => Self::unreachable(&**cause),
            }),
            kube::Error::HyperError(cause) => Some(Self::unreachable(cause)),
            kube::Error::ReadEvents(cause) => Some(Self::unreachable(cause)),
            // kube's own message quotes the exec plugin's output, which may have a token.
            kube::Error::Auth(_) => {
                Some(Self::new(Cause::Expired, "the client could not get credentials"))
            }
            _ => None,
        }
    }

    /// The failure for a network error. The outermost error says little, and only its innermost
    /// source says what went wrong, so the message has the whole chain.
    fn unreachable(error: &(dyn std::error::Error + 'static)) -> Self {
        let mut causes: Vec<_> = std::iter::successors(Some(error), |error| error.source())
            .map(ToString::to_string)
            .collect();
        causes.dedup();
        Self::new(Cause::Unavailable, causes.join(": "))
    }

    /// Why it failed.
    pub fn cause(&self) -> &Cause {
        &self.cause
    }

    /// What to do about it.
    pub fn policy(&self) -> Policy {
        match self.cause {
            Cause::Anonymous | Cause::Expired => Policy::Login,
            // A 403 may pass by itself: a server that has just restarted refuses requests until it
            // has read the RBAC roles.
            Cause::Rbac | Cause::Forbidden => Policy::Retry,
            Cause::Quota | Cause::Throttled | Cause::Unavailable => Policy::Retry,
            Cause::Denied(_) | Cause::NamespaceTerminating => Policy::Hold,
            Cause::Conflict | Cause::AlreadyExists => Policy::Reread,
            Cause::Gone => Policy::Forget,
            Cause::NotServed => Policy::Rediscover,
            Cause::OutOfHistory => Policy::Relist,
            Cause::Invalid | Cause::TooLarge => Policy::GiveUp,
        }
    }

    /// How long the server asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The server's message, without any value that it quoted.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = &*crate::redact::one_line(&self.message);
        match self.cause {
            Cause::Anonymous => write!(out, "the server saw no credentials: {message}"),
            Cause::Expired => write!(out, "no valid credentials: {message}"),
            Cause::Rbac => write!(out, "{message} (grant that in a Role or ClusterRole)"),
            Cause::TooLarge => write!(out, "too large: {message}"),
            Cause::Throttled => write!(out, "throttled: {message}"),
            Cause::Unavailable => write!(out, "unavailable: {message}"),
            _ => out.write_str(message),
        }
    }
}

impl std::error::Error for Failure {}
