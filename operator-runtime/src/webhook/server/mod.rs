//! The HTTPS server for the webhooks: it accepts connections, and hands their requests to
//! [`routes`].
//!
//! The server does not authenticate its clients, so anybody who can reach the pod can connect. Such
//! a client must not be able to lock out the API server. So every wait for a client has a time
//! limit, the connections are limited here, and the memory for requests is limited in [`body`].

mod body;
mod routes;

use std::{pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::{body::Incoming, server::conn::http1};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use operator_core::client::tls_provider;
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{certificates::ServedCertificate, registrar::DroppedWebhooks};
use crate::{Error, handler::Env, registry::Registry};

/// At this limit, a new connection takes the place of an open one; see [`close_one`].
const MAX_CONNECTIONS: usize = 512;
/// A client gets this long for each of the TLS handshake, its first request, and a request's body.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be idle between requests. It is longer than the API server's own idle
/// timeout, so that we never close a connection that the API server is about to reuse.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The pause after `accept` has failed, most likely because file descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Sets the server up, and returns the future that runs it. When `close` is cancelled, the future
/// finishes the requests that are in progress and then ends.
pub(super) fn serve(
    env: &Env,
    registry: &Arc<Registry>,
    listener: std::net::TcpListener,
    certificate: Arc<ServedCertificate>,
    dropped: Arc<DroppedWebhooks>,
    close: CancellationToken,
) -> Result<impl Future<Output = ()> + use<>, Error> {
    let tls = tls_acceptor(certificate)?;
    listener.set_nonblocking(true).map_err(cannot_serve)?;
    let listener = TcpListener::from_std(listener).map_err(cannot_serve)?;
    tracing::info!("serving webhooks on {}", listener.local_addr().map_err(cannot_serve)?);
    env.cluster.health.webhooks.lock().serving = true;
    let router = routes::router(env, registry, dropped);
    Ok(HttpsServer { tls, router, close }.accept_connections(listener))
}

fn tls_acceptor(certificate: Arc<ServedCertificate>) -> Result<TlsAcceptor, Error> {
    let config = ServerConfig::builder_with_provider(Arc::new(tls_provider()))
        .with_safe_default_protocol_versions()
        .map_err(Error::setup)?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    Ok(TlsAcceptor::from(Arc::new(config)))
}

fn cannot_serve(error: std::io::Error) -> Error {
    Error::io("serve webhooks", error)
}

/// What is needed to serve a connection. Each connection's task gets a clone.
#[derive(Clone)]
struct HttpsServer {
    tls: TlsAcceptor,
    router: Router,
    close: CancellationToken,
}

/// An open connection, as the accept loop sees it.
struct Connection {
    task: AbortHandle,
    /// A flag, and no request to stop: the token is cancelled when the connection's first request
    /// arrives.
    first_request: CancellationToken,
}

impl Connection {
    fn has_sent_a_request(&self) -> bool {
        self.first_request.is_cancelled()
    }
}

impl HttpsServer {
    async fn accept_connections(self, listener: TcpListener) {
        let mut tasks = JoinSet::new();
        // The oldest connection is first.
        let mut open: Vec<Connection> = Vec::new();
        while let Some(accepted) = self.close.run_until_cancelled(listener.accept()).await {
            let Ok((stream, _address)) = accepted else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            // Forget the connections that have ended.
            while tasks.try_join_next().is_some() {}
            open.retain(|connection| !connection.task.is_finished());
            if open.len() >= MAX_CONNECTIONS {
                close_one(&mut open);
            }
            let first_request = CancellationToken::new();
            let task = tasks.spawn(self.clone().serve_connection(stream, first_request.clone()));
            open.push(Connection { task, first_request });
        }
        // Close the port, so that new connections are refused while the open ones finish.
        drop(listener);
        while tasks.join_next().await.is_some() {}
    }

    async fn serve_connection(self, stream: TcpStream, first_request: CancellationToken) {
        let Self { tls, router, close } = self;
        let _ = stream.set_nodelay(true);
        let handshake = timeout(CLIENT_TIMEOUT, tls.accept(stream));
        let Some(Ok(Ok(stream))) = close.run_until_cancelled(handshake).await else {
            // The server is closing, or the handshake has timed out or failed.
            return;
        };

        let request_arrived = first_request.clone();
        let service = router.map_request(move |request: http::Request<Incoming>| {
            request_arrived.cancel();
            request
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        let mut connection =
            pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
        tokio::select! {
            _ = &mut connection => {}
            // The client has sent no request in time. If a request has arrived, the pattern does
            // not match, and `select!` keeps waiting for the other two branches.
            Err(_) = timeout(CLIENT_TIMEOUT, first_request.cancelled()) => {}
            () = close.cancelled() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
}

/// Makes room for a new connection. It closes the oldest connection that has sent no request, so
/// that silent clients cannot push out the API server. If every connection has sent a request, it
/// closes the oldest connection.
fn close_one(open: &mut Vec<Connection>) {
    let oldest_silent = open.iter().position(|connection| !connection.has_sent_a_request());
    let closed = open.remove(oldest_silent.unwrap_or(0));
    closed.task.abort();
}
