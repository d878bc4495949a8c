//! A proxy in front of a test's fake of an outside system, such as a cloud's API.
//!
//! In an ordinary test it only passes calls on. In `explore`, each call that can change something
//! goes through the run's interceptor, and so is a fault point like a write to the API server.

use std::{collections::BTreeMap, io, net::IpAddr, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, Uri, header, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use operator_runtime::Operator;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{Harness, HarnessBuilder, explore::Interceptor};
use crate::{Error, error::Doing};

/// The proxies of one harness.
#[derive(Default)]
pub(super) struct Proxies {
    /// Each proxy's `host:port`, by that of its fake.
    pub(super) addresses: BTreeMap<String, String>,
    /// Dropping the set ends the proxies and their connections.
    servers: JoinSet<()>,
}

impl HarnessBuilder {
    /// For an operator that gets the URL of an outside system as a setting. At each start of the
    /// harness's operator, `give` gets that operator and [`harness.outside(url)`](Harness::outside).
    pub fn outside(
        mut self,
        url: impl Into<String>,
        give: impl Fn(Operator, String) -> Operator + Send + Sync + 'static,
    ) -> Self {
        self.checks.outside.push((url.into(), Arc::new(give)));
        self
    }
}

impl Harness {
    /// Starts a proxy for your fake of an outside system at `url`, and returns the same URL through
    /// that proxy. Give it to the operator in an object's spec, or with [`HarnessBuilder::outside`].
    ///
    /// In [`explore`](Self::explore), each call through it that is no GET, HEAD or OPTIONS is a fault
    /// point, and a run fails if it creates more than a clean run.
    ///
    /// # Errors
    /// If `url` is not plain HTTP on loopback, or no port is free.
    pub fn outside(&self, url: &str) -> Result<String, Error> {
        let fake = loopback_address(url).ok_or_else(|| {
            Error::Other(format!(
                "`outside` is for a fake on loopback, such as http://127.0.0.1:8080, and not for \
                 {url:?}; a crash test repeats its calls many times"
            ))
        })?;
        let mut proxies = self.outside_proxies.lock();
        if !proxies.addresses.contains_key(&fake) {
            let listener = listen().doing("listen on loopback")?;
            let address = listener.local_addr().doing("listen on loopback")?;
            proxies.servers.spawn(accept(listener, fake.clone(), self.interceptor.clone()));
            proxies.addresses.insert(fake.clone(), address.to_string());
        }
        Ok(url.replacen(&fake, &proxies.addresses[&fake], 1))
    }
}

/// The `host:port` in `url`, if that is plain HTTP on loopback.
fn loopback_address(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let host = uri.host()?;
    let is_loopback = host == "localhost"
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    let address = format!("{host}:{}", uri.port()?);
    (is_loopback && uri.scheme_str() == Some("http") && *uri.authority()? == *address)
        .then_some(address)
}

fn listen() -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

async fn accept(listener: TcpListener, fake: String, interceptor: Option<Arc<Interceptor>>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let _ = stream.set_nodelay(true);
        let (fake, interceptor) = (fake.clone(), interceptor.clone());
        let service = service_fn(move |call| forward(call, fake.clone(), interceptor.clone()));
        let server = hyper::server::conn::http1::Builder::new();
        connections.spawn(server.serve_connection(TokioIo::new(stream), service));
        // Forget the connections that have ended, so that the set does not grow.
        while connections.try_join_next().is_some() {}
    }
}

/// On an error, hyper closes the connection without a reply.
async fn forward(
    call: Request<Incoming>,
    fake: String,
    interceptor: Option<Arc<Interceptor>>,
) -> io::Result<Response<Full<Bytes>>> {
    let (head, body) = call.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let exchange = exchange(&fake, &head, &body);
    let reply = match interceptor {
        Some(interceptor) if !head.method.is_safe() => {
            interceptor.send_outside(&head, &body, exchange).await?
        }
        _ => exchange.await?,
    };
    Ok(reply.map(Full::new))
}

/// Sends a call to the fake, and reads its reply whole.
async fn exchange(fake: &str, head: &Parts, body: &Bytes) -> io::Result<Response<Bytes>> {
    let stream = TcpStream::connect(fake).await?;
    stream.set_nodelay(true)?;
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    let mut driver = JoinSet::new();
    driver.spawn(connection);
    let mut call = Request::from_parts(head.clone(), Full::new(body.clone()));
    call.headers_mut().remove(header::TRANSFER_ENCODING);
    // The interceptor reads the reply, so it must not be compressed.
    call.headers_mut().remove(header::ACCEPT_ENCODING);
    let (mut head, body) = sender.send_request(call).await.map_err(io::Error::other)?.into_parts();
    head.headers.remove(header::TRANSFER_ENCODING);
    Ok(Response::from_parts(head, body.collect().await.map_err(io::Error::other)?.to_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_http_on_loopback_is_proxied() {
        for url in ["http://127.0.0.1:80/v1", "http://localhost:80", "http://[::1]:80"] {
            assert!(loopback_address(url).is_some(), "{url}");
        }
        for url in
            ["", "https://127.0.0.1:80", "http://example.com:80", "http://localhost:1@a.example:80"]
        {
            assert_eq!(loopback_address(url), None, "{url}");
        }
    }
}
