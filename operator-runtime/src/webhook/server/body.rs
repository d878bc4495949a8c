//! Reads the body of a request to a webhook. Anybody who can reach the pod can send a request, so
//! there are limits on a body's size, on the time that it takes to arrive, and on the memory of all
//! bodies together.

use axum::{
    body::Body,
    extract::Request,
    http::{StatusCode, header},
};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::CLIENT_TIMEOUT;
use crate::webhook::refusal::Refusal;

/// How many bytes the bodies of one [`BodyReader`] may take at the same time.
const MEMORY_BUDGET: usize = 256 << 20;

/// Reads the bodies of one kind of review.
pub(super) struct BodyReader {
    /// The most bytes that one body may have.
    size_limit: usize,
    /// Holds one permit for each byte of [`MEMORY_BUDGET`] that is free.
    budget: Semaphore,
}

/// A whole body. Its bytes count against the reader's budget until it is dropped.
pub(super) struct ReviewBody<'a> {
    pub(super) bytes: Vec<u8>,
    reservation: SemaphorePermit<'a>,
}

impl BodyReader {
    pub(super) fn new(size_limit: usize) -> Self {
        Self { size_limit, budget: Semaphore::new(MEMORY_BUDGET) }
    }

    pub(super) async fn read(&self, request: Request) -> Result<ReviewBody<'_>, Refusal> {
        if !is_json(&request) {
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/json"));
        }
        match timeout(CLIENT_TIMEOUT, self.collect(request.into_body())).await {
            Ok(collected) => collected,
            Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly")),
        }
    }

    /// Memory is reserved as the bytes arrive, and not by `Content-Length`. Otherwise a client
    /// could use up the budget by announcing large bodies that it never sends.
    async fn collect(&self, mut incoming: Body) -> Result<ReviewBody<'_>, Refusal> {
        let mut body = ReviewBody { bytes: Vec::new(), reservation: self.reserve(0)? };
        loop {
            // This is the part of the `Content-Length` that has not arrived yet. So a body that
            // announces too much is refused before it is read.
            let still_announced =
                usize::try_from(incoming.size_hint().lower()).unwrap_or(usize::MAX);
            if body.bytes.len().saturating_add(still_announced) > self.size_limit {
                let message = format!("a review may take {} MiB", self.size_limit >> 20);
                return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            let Some(frame) = incoming.frame().await else { return Ok(body) };
            let Ok(frame) = frame else {
                return Err(Refusal::new(StatusCode::BAD_REQUEST, "the body was cut short"));
            };
            // A frame without data has HTTP trailers, which we ignore.
            if let Some(chunk) = frame.data_ref() {
                body.reservation.merge(self.reserve(chunk.len())?);
                body.bytes.extend_from_slice(chunk);
            }
        }
    }

    /// Takes `bytes` from the budget. It fails at once if the budget is used up.
    fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Refusal> {
        let permits = u32::try_from(bytes).unwrap_or(u32::MAX);
        self.budget.try_acquire_many(permits).map_err(|_| {
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too much is being reviewed at once")
        })
    }
}

/// Whether the `Content-Type` is JSON, with or without parameters such as `; charset=utf-8`.
fn is_json(request: &Request) -> bool {
    let Some(content_type) = request.headers().get(header::CONTENT_TYPE) else { return false };
    let Ok(content_type) = content_type.to_str() else { return false };
    let media_type = content_type.split_once(';').map_or(content_type, |(before, _)| before);
    media_type.trim().eq_ignore_ascii_case("application/json")
}
