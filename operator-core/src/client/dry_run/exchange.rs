//! Sends the requests that the command `plan` has turned into dry runs, and the reads that go with
//! them. Each reply is read whole, so that the dry run can look into the reply before the handler
//! gets it.

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use kube::client::Body;
use serde_json::Value;

use crate::{
    client::body::{OBJECT_LIMIT, ReplyBody, boxed, collect},
    failure::{Cause, Failure},
    redact::{redact_quoted_values, truncated},
};

/// How many of one reply's warnings are read, and how many bytes of each.
const MOST_WARNINGS: usize = 16;
const LONGEST_WARNING: usize = 2000;

/// The API server, as the dry run reaches it. [`Session`](crate::client::Session) implements this:
/// it sends the request without passing it through the dry run a second time.
pub(in crate::client) trait Server: Sync {
    /// Sends `request` unchanged, so a write must already have been made a dry run.
    fn send_as_it_is(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<ReplyBody>, Failure>> + Send;
}

/// A reply whose body has been read to its end. Of its headers, only the warnings are kept.
#[derive(Clone)]
pub(super) struct WholeReply {
    pub(super) status: StatusCode,
    pub(super) body: Bytes,
    pub(super) warnings: Vec<String>,
}

impl WholeReply {
    /// Makes up a reply, for a request that the server would answer differently had it stored the
    /// plan's earlier writes.
    pub(super) fn made_up(status: StatusCode, body: &Value) -> Self {
        Self { status, body: body.to_string().into(), warnings: Vec::new() }
    }

    pub(super) fn into_response(self) -> Response<ReplyBody> {
        let mut response = Response::new(boxed(Full::new(self.body)));
        *response.status_mut() = self.status;
        response
    }
}

/// Sends `request` unchanged, and reads the whole reply. A refusal by the server is a reply too,
/// and not an error.
pub(super) async fn exchange(
    server: &impl Server,
    request: Request<Body>,
) -> Result<WholeReply, Failure> {
    let response = server.send_as_it_is(request).await?;
    let status = response.status();
    let warnings = warnings_in(response.headers());
    let body = collect(response.into_body(), OBJECT_LIMIT).await?;
    Ok(WholeReply { status, body, warnings })
}

/// The texts that kubectl would print as warnings. Each is in a header like `Warning: 299 - "text"`.
pub(super) fn warnings_in(headers: &HeaderMap) -> Vec<String> {
    let mut warnings = Vec::new();
    for value in headers.get_all(header::WARNING).iter().take(MOST_WARNINGS) {
        let value = String::from_utf8_lossy(value.as_bytes());
        let quoted = value.splitn(3, ' ').last().unwrap_or_default();
        // The server escapes only quotes and backslashes, as JSON does.
        let text: String = serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned());
        warnings.push(truncated(&redact_quoted_values(&text), LONGEST_WARNING));
    }
    warnings
}

pub(super) fn json_request(
    method: Method,
    url: &str,
    body: Vec<u8>,
) -> Result<Request<Body>, Failure> {
    Request::builder()
        .method(method)
        .uri(url)
        .header(header::CONTENT_TYPE, "application/json")
        .body(body.into())
        .map_err(|error| Failure::new(Cause::Invalid, format!("cannot ask for {url}: {error}")))
}
