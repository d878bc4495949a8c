//! The operator's own requests. Each has a time limit and a size limit, and fails with a classified
//! cause.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, header};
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

/// More concurrent writes add no throughput, and cause 429s.
const WRITES_IN_FLIGHT: usize = 16;
/// The reply to a write holds the whole object. So writes to objects of at least this size also
/// wait for each other.
pub const LARGE_OBJECT: usize = 256 << 10;
const LARGE_WRITES_IN_FLIGHT: usize = 4;
/// A webhook may take 30 seconds.
const WRITE_TIMEOUT: Duration = Duration::from_secs(40);
const LIST_TIMEOUT: Duration = Duration::from_secs(65);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

const LONG_REPLY: usize = 32 << 10;
/// The most bytes that one page of a list may have.
pub const PAGE_LIMIT: usize = 128 << 20;

/// A server that cannot leave out the body sends whole objects.
const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// Is told of each request that has ended, so that it can keep metrics.
pub trait RequestObserver: Send + Sync {
    /// One of the operator's own requests has ended.
    fn requested(&self, verb: &'static str, failure: Option<&Failure>);
}

/// Makes the operator's own requests, and limits how many writes are in flight.
pub struct Api {
    /// Sends through `session`. It is made once, since each kube client spawns a task.
    client: Client,
    session: Session,
    field_manager: String,
    writes: Semaphore,
    large_writes: Semaphore,
    observer: Option<Arc<dyn RequestObserver>>,
}

impl Api {
    /// `field_manager` is the name under which the server records our writes.
    pub fn new(session: Session, field_manager: &str) -> Self {
        // With batching, half a batch of writes is answered but unread on average, so allow that
        // many more.
        let writes = Semaphore::new(
            WRITES_IN_FLIGHT + if session.batcher().is_some() { BATCH / 2 } else { 0 },
        );
        let large_writes = Semaphore::new(LARGE_WRITES_IN_FLIGHT);

        Self {
            client: session.client(),
            session,
            field_manager: field_manager.into(),
            writes,
            large_writes,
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
        self.exchange(
            "get",
            request(Method::GET, path, None)?,
            READ_TIMEOUT,
            OBJECT_LIMIT,
            Vec::new(),
        )
        .await
    }

    /// Reads one object, and decodes it.
    pub async fn get_as<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        serde_json::from_slice(&self.get(path).await?).map_err(|_| garbled())
    }

    /// `None` if there is no such object.
    pub async fn get_optional(&self, path: &str) -> Result<Option<Value>, Failure> {
        match self.get(path).await {
            Err(failure) if *failure.cause() == Cause::Gone => Ok(None),
            found => crate::json::parse(found?).ok_or_else(garbled).map(Some),
        }
    }

    /// Reads one page of a list, as JSON text.
    pub async fn page(&self, path: &str) -> Result<Bytes, Failure> {
        self.page_over(path, false, Bytes::new(), PAGE_LIMIT).await
    }

    /// Reuses the buffer of an `earlier` page, since freed pages would stay resident in each
    /// thread.
    pub async fn page_over(
        &self,
        path: &str,
        metadata_only: bool,
        earlier: Bytes,
        limit: usize,
    ) -> Result<Bytes, Failure> {
        let mut room = Vec::from(earlier);
        room.clear();
        let mut request = request(Method::GET, path, None)?;
        request.headers_mut().extend(accept(METADATA_LIST).filter(|_| metadata_only));
        self.exchange("list", request, LIST_TIMEOUT, limit, room).await
    }

    /// Reads one page of a list, and decodes it.
    pub async fn list_as<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        serde_json::from_slice(&self.page(path).await?).map_err(|_| garbled())
    }

    /// A watch that is `one_of_many` shares its connection, if we built the client.
    pub async fn stream(
        &self,
        path: &str,
        metadata_only: bool,
        one_of_many: bool,
    ) -> Result<ReplyBody, Failure> {
        let mut request = request(Method::GET, path, None)?;
        if one_of_many {
            request.extensions_mut().insert(Multiplexed);
        }
        request.headers_mut().extend(accept(METADATA).filter(|_| metadata_only));
        // A compressed stream is buffered, and so delayed.
        request
            .headers_mut()
            .insert(header::ACCEPT_ENCODING, http::HeaderValue::from_static("identity"));
        let opened = self.within(READ_TIMEOUT, self.open(request)).await;
        self.report("watch", opened.as_ref().err());
        opened
    }

    /// To be held around a [`write`](Self::write) to a [`LARGE_OBJECT`].
    pub async fn large_write_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.large_writes.acquire().await.ok()
    }

    /// Writes, once fewer than the most writes are in flight. It returns the body of the reply.
    pub async fn write(&self, verb: Verb, path: &str, body: &Value) -> Result<Bytes, Failure> {
        let _permit = match self.writes.try_acquire() {
            Ok(permit) => Some(permit),
            Err(_) => {
                let _queued = self.session.batcher().map(Batcher::queue);
                self.writes.acquire().await.ok()
            }
        };
        self.write_at_once(verb, path, body).await
    }

    /// A write that skips the limit on concurrent writes, so it never waits behind writes to
    /// objects.
    pub async fn write_at_once(
        &self,
        verb: Verb,
        path: &str,
        body: &Value,
    ) -> Result<Bytes, Failure> {
        let url = verb.url(path, &self.field_manager);
        let request = request(verb.method(), &url, Some((verb.content_type(), verb.encode(body))))?;
        self.exchange(verb.word(), request, WRITE_TIMEOUT, OBJECT_LIMIT, Vec::new()).await
    }

    /// Drops the pool after a connection went silent, since its idle connections may be dead too.
    pub fn reset_connections(&self) {
        self.session.reconnect();
    }

    async fn exchange(
        &self,
        verb: &'static str,
        request: Request<Body>,
        time_limit: Duration,
        limit: usize,
        room: Vec<u8>,
    ) -> Result<Bytes, Failure> {
        let read = async { self.gather(self.open(request).await?, limit, room).await };
        let reply = self.within(time_limit, read).await;
        self.report(verb, reply.as_ref().err());
        reply
    }

    /// Puts a shorter time limit on one of the requests above.
    pub async fn with_timeout<T>(
        &self,
        verb: &'static str,
        time_limit: Duration,
        request: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let answer = self.within(time_limit, async { Ok(request.await) }).await;
        answer.inspect_err(|silence| self.report(verb, Some(silence)))?
    }

    async fn within<T>(
        &self,
        time_limit: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        timeout(time_limit, work).await.unwrap_or_else(|_| {
            self.reset_connections();
            let limit = crate::time::rounded(time_limit);
            Err(Failure::new(Cause::Unavailable, format!("no answer within {limit}")))
        })
    }

    /// Reads a whole body. A long one is read in batches: it arrives in pieces of a few KiB, and
    /// waking for each piece costs more than parsing it.
    async fn gather(
        &self,
        mut body: ReplyBody,
        limit: usize,
        mut whole: Vec<u8>,
    ) -> Result<Bytes, Failure> {
        let mut batching = None;
        while let Some(frame) = body.frame().await {
            let piece = frame.map_err(cut_short)?.into_data().unwrap_or_default();
            if whole.is_empty() && piece.len() <= limit && hyper::body::Body::is_end_stream(&body) {
                return Ok(piece);
            }
            if whole.len() + piece.len() > limit {
                return Err(too_long(limit));
            }
            whole.extend_from_slice(&piece);
            if whole.len() > LONG_REPLY && batching.is_none() {
                batching = self.session.batcher().map(Batcher::queue);
            }
        }
        Ok(whole.into())
    }

    async fn open(&self, request: Request<Body>) -> Result<ReplyBody, Failure> {
        let is_json_patch =
            request.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == JSON_PATCH_TYPE);
        let asked = if is_json_patch {
            failure::Request::new().json_patch()
        } else {
            failure::Request::new()
        };
        let response = self.session.send(request).await?;
        if response.status().is_success() {
            Ok(response.into_body())
        } else {
            Err(refusal(&asked, response).await)
        }
    }
}

async fn refusal(request: &failure::Request<'_>, response: Response<ReplyBody>) -> Failure {
    let (head, body) = response.into_parts();
    let body = collect(body, OBJECT_LIMIT).await.unwrap_or_default();
    let retry_after = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
    classify(request, &Reply::new(head.status.as_u16(), &body).retry_after(retry_after))
        .unwrap_or_else(garbled)
}

fn accept(media_types: &'static str) -> Option<(header::HeaderName, http::HeaderValue)> {
    Some((header::ACCEPT, http::HeaderValue::from_static(media_types)))
}

fn request(
    method: Method,
    path: &str,
    body: Option<(&'static str, Vec<u8>)>,
) -> Result<Request<Body>, Failure> {
    let builder = Request::builder().method(method).uri(path);
    let request = match body {
        Some((content_type, body)) => builder
            .header(header::CONTENT_TYPE, http::HeaderValue::from_static(content_type))
            .body(body.into()),
        None => builder.body(Body::empty()),
    };
    request.map_err(|error| {
        Failure::new(Cause::Invalid, format!("cannot make a request for {path}: {error}"))
    })
}
