//! Reads the body of an HTTP reply, and makes the [`Failure`] for a reply that is missing, too
//! long, cut short or not JSON.

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited, combinators::UnsyncBoxBody};
use tower::BoxError;

use crate::failure::{Cause, Failure};

/// The most bytes that a reply with one object may have.
pub const OBJECT_LIMIT: usize = 16 << 20;

/// The body of a reply, which is read as it arrives.
pub type ReplyBody = UnsyncBoxBody<Bytes, kube::Error>;

/// Turns any HTTP body into a [`ReplyBody`].
pub(crate) fn boxed(
    body: impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
) -> ReplyBody {
    body.map_err(|error| kube::Error::Service(error.into())).boxed_unsync()
}

/// Makes `guard` live until the body is dropped. The transport uses this to count the replies that
/// are open on a connection.
pub(crate) fn with_guard(body: ReplyBody, guard: impl Send + 'static) -> ReplyBody {
    body.map_frame(move |frame| {
        // Naming the guard moves it into the closure, which the body owns.
        let _ = &guard;
        frame
    })
    .boxed_unsync()
}

/// Reads a whole body of at most `limit` bytes.
pub(crate) async fn collect(body: ReplyBody, limit: usize) -> Result<Bytes, Failure> {
    match Limited::new(body, limit).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_long(limit)),
        Err(error) => Err(cut_short(error)),
    }
}

pub(crate) fn too_long(limit: usize) -> Failure {
    Failure::new(Cause::TooLarge, format!("a reply is over {} MiB", limit >> 20))
}

pub(crate) fn cut_short(error: impl std::fmt::Display) -> Failure {
    Failure::new(Cause::Unavailable, format!("the reply was cut short: {error}"))
}

/// The failure for a request that got no reply.
pub(crate) fn transport_failure(error: &kube::Error) -> Failure {
    Failure::of(error).unwrap_or_else(|| Failure::new(Cause::Unavailable, error.to_string()))
}

/// The failure for a reply that cannot be decoded.
///
/// The parser's own message is left out, since it may quote the body.
pub fn garbled() -> Failure {
    Failure::new(Cause::Unavailable, "the reply is not the JSON that Kubernetes sends")
}
