//! The answer to a request that is not a usable review.

use http::StatusCode;

/// Why a request gets no review back.
pub(super) type Refusal = (StatusCode, String);

/// The parser's message is left out, since it may quote the body.
pub(super) fn malformed(expected: &str) -> Refusal {
    (StatusCode::BAD_REQUEST, format!("the body is not {expected} with a request"))
}
