//! The HTTP error for a request that is not a usable review, such as one that is too large.
//!
//! This is not how a handler denies a request. A denial is a valid review with `allowed: false`,
//! and is sent with the status 200.

use http::StatusCode;

/// An HTTP error status, and a line of plain text as the body.
pub(super) struct Refusal {
    pub(super) code: StatusCode,
    pub(super) message: String,
}

impl Refusal {
    pub(super) fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Refuses a body that is not the `expected` kind of review, such as "a ConversionReview". The
    /// parser's own message is left out, because it may quote the body, and the body may hold a
    /// Secret.
    pub(super) fn malformed(expected: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("the body is not {expected} with a request"))
    }
}
