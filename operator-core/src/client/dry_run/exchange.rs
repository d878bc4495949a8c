//! Sends the requests that the command `plan` has turned into dry runs, and the reads that go with
//! them. Each reply is read whole, so that the dry run can look into the reply before the handler
//! gets it.

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use kube::client::Body;

use crate::{
    client::body::{OBJECT_LIMIT, ReplyBody, boxed, collect},
    failure::{Cause, Failure},
};

/// The API server, as the dry run reaches it. [`Session`](crate::client::Session) implements this:
/// it sends the request without passing it through the dry run a second time.
pub(in crate::client) trait Server: Sync {
    fn send_as_it_is(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<ReplyBody>, Failure>> + Send;
}

/// A reply whose body has been read to its end. Its headers are dropped.
#[derive(Clone)]
pub(super) struct WholeReply {
    pub(super) status: StatusCode,
    pub(super) body: Bytes,
}

impl WholeReply {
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
    let body = collect(response.into_body(), OBJECT_LIMIT).await?;
    Ok(WholeReply { status, body })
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
