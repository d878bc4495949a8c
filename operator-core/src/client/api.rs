//! The requests that the operator makes for itself, as opposed to those of a handler's kube client.
//!
//! A server that hangs or sends without end must not stall the operator or fill its memory. So each
//! request has a time limit, each whole reply has a size limit, and only so many writes are in
//! flight. A request that fails returns a classified [`Failure`].

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header};
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::{
    Session, Verb,
    batching::{BATCH, Batcher},
    body::{OBJECT_LIMIT, ReplyBody, collect, cut_short, too_long},
    garbled,
    transport::Multiplexed,
    verb::JSON_PATCH_TYPE,
};
use crate::failure::{self, Cause, Failure, Reply, classify};

/// The most writes in flight. More would add no throughput, and would cause 429s.
const WRITES_IN_FLIGHT: usize = 16;
/// The size in bytes from which an object counts as large.
pub const LARGE_OBJECT: usize = 256 << 10;
/// The reply to a write has the whole object. To bound the memory that those replies take, only
/// this many writes to a [`LARGE_OBJECT`] are in flight.
const LARGE_WRITES_IN_FLIGHT: usize = 4;
/// A write may have to pass an admission webhook, for which the server waits up to 30 seconds.
const WRITE_TIMEOUT: Duration = Duration::from_secs(40);
/// The server itself gives up on a request after 60 seconds.
const LIST_TIMEOUT: Duration = Duration::from_secs(65);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// A reply that grows beyond this size is read in batches: see [`Batcher`].
const LONG_REPLY: usize = 32 << 10;
/// The most bytes that one page of a list may have.
pub const PAGE_LIMIT: usize = 128 << 20;

/// The `Accept` headers that ask for metadata only. A server that cannot leave out the rest falls
/// back to the second type, and sends whole objects.
const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// How [`Api::stream`] opens a watch.
#[derive(Clone, Copy)]
pub struct WatchOptions {
    /// Ask for `PartialObjectMetadata` in place of whole objects.
    pub metadata_only: bool,
    /// Share a connection with other watches, because the operator has too many watches to give
    /// each its own. This has no effect if the program has passed in its own client.
    pub shares_connection: bool,
}

/// How long a request may take, and how large its reply may be.
#[derive(Clone, Copy)]
struct Limits {
    time: Duration,
    bytes: usize,
}

/// Counts the operator's own requests for the metrics.
pub trait RequestObserver: Send + Sync {
    /// Records a request that has ended. `failure` is `None` if the request succeeded.
    fn requested(&self, verb: &'static str, failure: Option<&Failure>);
}

/// Makes the operator's own requests, and limits how many writes are in flight.
pub struct Api {
    /// A kube client that sends through `session`. It is made once, since each kube client spawns a
    /// task.
    client: Client,
    session: Session,
    field_manager: String,
    /// A permit for each write in flight.
    writes: Semaphore,
    /// A further permit for each write to a [`LARGE_OBJECT`].
    large_writes: Semaphore,
    observer: Option<Arc<dyn RequestObserver>>,
}

impl Api {
    /// Makes an `Api` that sends through `session`. `field_manager` is the name under which the
    /// server records the operator's writes.
    pub fn new(session: Session, field_manager: &str) -> Self {
        let mut most_writes = WRITES_IN_FLIGHT;
        if session.batcher().is_some() {
            // Under load, the session lets several replies arrive before it reads them. So on
            // average half a batch of writes has been answered but still has its permits. Allow
            // that many more, so that the server has `WRITES_IN_FLIGHT` writes to work on.
            most_writes += BATCH / 2;
        }
        Self {
            client: session.client(),
            session,
            field_manager: field_manager.into(),
            writes: Semaphore::new(most_writes),
            large_writes: Semaphore::new(LARGE_WRITES_IN_FLIGHT),
            observer: None,
        }
    }

    /// Reports every request to `observer`.
    pub fn observed_by(self, observer: Arc<dyn RequestObserver>) -> Self {
        Self { observer: Some(observer), ..self }
    }

    fn report(&self, verb: &'static str, failure: Option<&Failure>) {
        if let Some(observer) = &self.observer {
            observer.requested(verb, failure);
        }
    }

    /// A kube client for the same session. Its requests have no limits and are not reported.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The session that sends the requests.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Reads one object, as JSON text.
    pub async fn get(&self, path: &str) -> Result<Bytes, Failure> {
        let limits = Limits { time: READ_TIMEOUT, bytes: OBJECT_LIMIT };
        self.exchange("get", get_request(path)?, limits, Vec::new()).await
    }

    /// Reads one object, and decodes it.
    pub async fn get_as<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        serde_json::from_slice(&self.get(path).await?).map_err(|_| garbled())
    }

    /// Reads one object; `None` if there is no such object.
    pub async fn get_optional(&self, path: &str) -> Result<Option<Value>, Failure> {
        match self.get(path).await {
            Ok(body) => crate::json::parse(body).map(Some).ok_or_else(garbled),
            Err(failure) if *failure.cause() == Cause::Gone => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Reads one page of a list of whole objects, as JSON text.
    pub async fn page(&self, path: &str) -> Result<Bytes, Failure> {
        let metadata_only = false;
        self.page_over(path, metadata_only, Bytes::new(), PAGE_LIMIT).await
    }

    /// Reads one page of at most `most_bytes` into the buffer of an `earlier_page`. A new buffer
    /// for each page would cost memory, since the allocator retains freed pages in each thread.
    pub async fn page_over(
        &self,
        path: &str,
        metadata_only: bool,
        earlier_page: Bytes,
        most_bytes: usize,
    ) -> Result<Bytes, Failure> {
        let mut buffer = Vec::from(earlier_page);
        buffer.clear();
        let mut request = get_request(path)?;
        if metadata_only {
            request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_LIST));
        }
        let limits = Limits { time: LIST_TIMEOUT, bytes: most_bytes };
        self.exchange("list", request, limits, buffer).await
    }

    /// Reads one page of a list, and decodes it.
    pub async fn list_as<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        serde_json::from_slice(&self.page(path).await?).map_err(|_| garbled())
    }

    /// Opens a watch, and returns its body.
    pub async fn stream(&self, path: &str, options: WatchOptions) -> Result<ReplyBody, Failure> {
        let mut request = get_request(path)?;
        if options.shares_connection {
            request.extensions_mut().insert(Multiplexed);
        }
        let headers = request.headers_mut();
        if options.metadata_only {
            headers.insert(header::ACCEPT, HeaderValue::from_static(METADATA));
        }
        // Ask for no compression: a compressor buffers its output, which would delay the events.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let opened = match timeout(READ_TIMEOUT, self.open(request)).await {
            Ok(opened) => opened,
            Err(_) => Err(self.give_up_after(READ_TIMEOUT)),
        };
        self.report("watch", opened.as_ref().err());
        opened
    }

    /// Waits until there is room for another write to a [`LARGE_OBJECT`]. The caller must keep the
    /// permit until its [`write`](Self::write) has returned. The semaphore is never closed, so the
    /// result is never `None`.
    pub async fn large_write_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.large_writes.acquire().await.ok()
    }

    /// Waits until there is room for another write in flight, and writes. Returns the reply's body.
    pub async fn write(&self, verb: Verb<'_>, path: &str, body: &Value) -> Result<Bytes, Failure> {
        let _permit = match self.writes.try_acquire() {
            Ok(permit) => Some(permit),
            Err(_) => {
                // Writes are queueing up. While this write waits, replies are read in batches.
                let _backlog = self.session.batcher().map(Batcher::join_backlog);
                self.writes.acquire().await.ok()
            }
        };
        self.write_unqueued(verb, path, body).await
    }

    /// A write that skips the limit on concurrent writes. It is for requests such as the renewal of
    /// a Lease, which must not wait behind the writes of a thousand objects' handlers.
    pub async fn write_unqueued(
        &self,
        verb: Verb<'_>,
        path: &str,
        body: &Value,
    ) -> Result<Bytes, Failure> {
        let url = verb.url(path, &self.field_manager);
        let request = Request::builder()
            .method(verb.method())
            .uri(url.as_str())
            .header(header::CONTENT_TYPE, HeaderValue::from_static(verb.content_type()))
            .body(verb.encode(body).into())
            .map_err(|error| invalid_request(&url, &error))?;
        let limits = Limits { time: WRITE_TIMEOUT, bytes: OBJECT_LIMIT };
        self.exchange(verb.word(), request, limits, Vec::new()).await
    }

    /// Makes later requests use new connections. Call this when one connection has gone silent,
    /// since the idle connections to the same server may be dead too.
    pub fn reset_connections(&self) {
        self.session.reconnect();
    }

    /// Puts a shorter time limit on `request`, which is a call of another method of this `Api`. If
    /// the time runs out, the failure is reported to the observer under `verb`.
    pub async fn with_timeout<T>(
        &self,
        verb: &'static str,
        time_limit: Duration,
        request: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        if let Ok(answer) = timeout(time_limit, request).await {
            return answer;
        }
        // The request was cancelled before it could report itself.
        let failure = self.give_up_after(time_limit);
        self.report(verb, Some(&failure));
        Err(failure)
    }

    /// Sends a request, reads its whole reply into `buffer`, and reports the outcome.
    async fn exchange(
        &self,
        verb: &'static str,
        request: Request<Body>,
        limits: Limits,
        buffer: Vec<u8>,
    ) -> Result<Bytes, Failure> {
        let send_and_read = async {
            let body = self.open(request).await?;
            self.read_whole(body, limits.bytes, buffer).await
        };
        let reply = match timeout(limits.time, send_and_read).await {
            Ok(reply) => reply,
            Err(_) => Err(self.give_up_after(limits.time)),
        };
        self.report(verb, reply.as_ref().err());
        reply
    }

    /// Resets the connections after a request has timed out, and returns the request's failure.
    fn give_up_after(&self, time_limit: Duration) -> Failure {
        self.reset_connections();
        let time_limit = crate::time::rounded(time_limit);
        Failure::new(Cause::Unavailable, format!("no answer within {time_limit}"))
    }

    /// Reads a whole body. A long body is read in batches: it arrives in pieces of a few KiB, and
    /// waking for each piece costs more than parsing the piece.
    async fn read_whole(
        &self,
        mut body: ReplyBody,
        most_bytes: usize,
        mut buffer: Vec<u8>,
    ) -> Result<Bytes, Failure> {
        // Once this holds a guard, the session reads in batches until this function returns.
        let mut backlog = None;
        while let Some(frame) = body.frame().await {
            // A frame of trailers has no data.
            let piece = frame.map_err(cut_short)?.into_data().unwrap_or_default();
            if buffer.len() + piece.len() > most_bytes {
                return Err(too_long(most_bytes));
            }
            if buffer.is_empty() && hyper::body::Body::is_end_stream(&body) {
                // The body has come in one piece, which need not be copied.
                return Ok(piece);
            }
            buffer.extend_from_slice(&piece);
            if buffer.len() > LONG_REPLY && backlog.is_none() {
                backlog = self.session.batcher().map(Batcher::join_backlog);
            }
        }
        Ok(buffer.into())
    }

    /// Sends a request, and returns the unread body of a successful reply.
    async fn open(&self, request: Request<Body>) -> Result<ReplyBody, Failure> {
        let mut about_request = failure::Request::new();
        let content_type = request.headers().get(header::CONTENT_TYPE);
        if content_type.is_some_and(|content_type| content_type == JSON_PATCH_TYPE) {
            about_request = about_request.json_patch();
        }
        let response = self.session.send(request).await?;
        if response.status().is_success() {
            Ok(response.into_body())
        } else {
            Err(classify_refusal(&about_request, response).await)
        }
    }
}

/// Reads a reply whose HTTP code is not 2xx, and turns it into a failure.
async fn classify_refusal(
    request: &failure::Request<'_>,
    response: Response<ReplyBody>,
) -> Failure {
    let (head, body) = response.into_parts();
    // If the body cannot be read, the HTTP code alone decides.
    let body = collect(body, OBJECT_LIMIT).await.unwrap_or_default();
    let retry_after = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
    let reply = Reply::new(head.status.as_u16(), &body).retry_after(retry_after);
    // `classify` returns `None` only for a success, which this reply is not.
    classify(request, &reply).unwrap_or_else(garbled)
}

fn get_request(url: &str) -> Result<Request<Body>, Failure> {
    Request::get(url).body(Body::empty()).map_err(|error| invalid_request(url, &error))
}

fn invalid_request(url: &str, error: &http::Error) -> Failure {
    Failure::new(Cause::Invalid, format!("cannot make a request for {url}: {error}"))
}
