//! Takes one request to the API server, unless a fault delays it or answers in the server's place.
//!
//! The fault proxy calls [`forward`] for each request of the operator. [`fault::claim`] picks the
//! injected fault that applies at each stage, and counts it as used.

use std::io;

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use kube::Client;
use tokio::sync::watch;

use super::relay::{Relay, ReplyBody};
use crate::{
    Proxied,
    fault::{self, Action, Faults},
};

/// How the proxy reaches the API server.
#[derive(Clone)]
pub(super) struct Upstream {
    pub(super) client: Client,
    /// The `Authorization` header that each request must have, if `client` has credentials of its
    /// own. With `None`, a request's header is passed on for the server to check.
    pub(super) required_authorization: Option<String>,
}

/// Answers one request. On an error, hyper closes the connection without a reply.
pub(super) async fn forward(
    request: Request<Incoming>,
    upstream: Upstream,
    faults: watch::Receiver<Faults>,
) -> io::Result<Response<ReplyBody>> {
    let (mut head, body) = request.into_parts();
    if let Some(required) = &upstream.required_authorization {
        // The header is meant for the proxy, so the server does not get it.
        let given = head.headers.remove(header::AUTHORIZATION);
        if given.is_none_or(|given| given != required) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
    }
    let proxied = Proxied { method: head.method.to_string(), uri: head.uri.to_string() };
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();

    let latency = fault::claim(&faults.borrow(), &proxied, Action::delays_the_request);
    if let Some(fault) = latency
        && let Action::Latency(by) = fault.action
    {
        tokio::time::sleep(by).await;
    }

    let replacement = fault::claim(&faults.borrow(), &proxied, Action::replaces_the_server);
    if let Some(fault) = replacement {
        return match &fault.action {
            Action::Reply { code, headers, body } => made_up_reply(*code, headers, body),
            // The only other action of this stage is `Refuse`.
            _ => Err(io::ErrorKind::ConnectionRefused.into()),
        };
    }

    // The request's `Host` names the proxy, and not the server.
    head.headers.remove(header::HOST);
    // Faults split and rewrite the reply, so it must not be compressed.
    head.headers.remove(header::ACCEPT_ENCODING);
    let reply = upstream.client.send(Request::from_parts(head, body.into())).await;
    let (mut head, body) = reply.map_err(io::Error::other)?.into_parts();
    // A fault may change the length of the body.
    head.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, Relay::new(proxied, body, faults).into_body()))
}

fn made_up_reply(
    code: u16,
    headers: &[(String, String)],
    body: &Bytes,
) -> io::Result<Response<ReplyBody>> {
    let mut reply = Response::builder().status(code);
    for (name, value) in headers {
        reply = reply.header(name, value);
    }
    let body = Full::new(body.clone()).map_err(io::Error::other).boxed_unsync();
    reply.body(body).map_err(io::Error::other)
}
