//! The health server, which answers `/healthz`, `/readyz` and `/metrics` over plain HTTP.
//!
//! It has its own thread and its own async runtime. If a handler blocks the operator's runtime,
//! `/healthz` still answers, and says so. This file accepts the connections, whose number, duration
//! and buffer are each bounded. `endpoints` answers the requests.

mod endpoints;
#[cfg(all(feature = "metrics", target_os = "linux"))]
mod process;
#[cfg(feature = "metrics")]
mod scrape;
#[cfg(feature = "metrics")]
mod user;

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, TcpListener},
    sync::Arc,
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::endpoints::Endpoints;
use crate::{
    Error,
    cluster::Cluster,
    config::{Address, DEFAULT_PORT},
    health::Health,
    net::{self, bind_everywhere, in_a_pod},
};

/// The most connections that are served at once. Further clients wait in the operating system's
/// backlog.
const MAX_CONNECTIONS: usize = 128;
/// A connection serves one request, and is closed after this long whatever its state.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BUFFER_BYTES: usize = 16 * 1024;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// A running health server. Dropping it stops the server.
pub(crate) struct Server {
    endpoints: Arc<Endpoints>,
    _stop_on_drop: DropGuard,
}

impl Server {
    /// Gives `/metrics` the operator's state. The server starts before the login, and so before
    /// that state exists.
    pub(crate) fn attach(&self, cluster: &Arc<Cluster>) {
        self.endpoints.attach(cluster);
    }
}

/// Starts the server. `None` if `address` is [`Address::Off`].
pub(crate) fn serve(health: &Arc<Health>, address: Address) -> Result<Option<Server>, Error> {
    let listener = match address {
        Address::Off => return Ok(None),
        Address::Given(address) => net::bind(address)
            .map_err(|source| cannot_listen(format!("health on {address}"), source))?,
        Address::Default => bind_default(DEFAULT_PORT, in_a_pod())
            .map_err(|source| cannot_listen(format!("health on port {DEFAULT_PORT}"), source))?,
    };
    let endpoints = Arc::new(Endpoints::new(health.clone()));
    let stop = CancellationToken::new();
    spawn_thread(listener, endpoints.clone(), stop.clone())
        .map_err(|error| Error::io("serve health", error))?;
    Ok(Some(Server { endpoints, _stop_on_drop: stop.drop_guard() }))
}

fn cannot_listen(what: String, source: io::Error) -> Error {
    Error::Listen { what, flag: "--health-addr", source }
}

/// Binds the port when no `--health-addr` is given.
///
/// The kubelet probes a pod at the pod's IP and at the port in its manifest, so no other port will
/// do there. Outside a pod, only this machine may connect, and it is no error if the port is taken,
/// as it is when a developer runs two operators. The operating system then picks a free port.
fn bind_default(port: u16, is_in_a_pod: bool) -> io::Result<TcpListener> {
    const ANY_FREE_PORT: u16 = 0;
    if is_in_a_pod {
        return bind_everywhere(port);
    }
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).or_else(|error| {
        tracing::warn!(
            "port {port} is not available ({error}), so health is served on another; \
             --health-addr picks one"
        );
        TcpListener::bind((Ipv4Addr::LOCALHOST, ANY_FREE_PORT))
    })
}

fn spawn_thread(
    listener: TcpListener,
    endpoints: Arc<Endpoints>,
    stop: CancellationToken,
) -> io::Result<()> {
    let address = listener.local_addr()?;
    let and_metrics = if cfg!(feature = "metrics") { ", and /metrics" } else { "" };
    tracing::info!(%address, "serving /healthz and /readyz{and_metrics}");
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new().name("health".into()).spawn(move || {
        runtime.block_on(stop.run_until_cancelled(accept_connections(listener, endpoints)))
    })?;
    Ok(())
}

async fn accept_connections(listener: TcpListener, endpoints: Arc<Endpoints>) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    // The semaphore is never closed, so this loop ends only when the server is stopped.
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(serve_connection(stream, endpoints.clone(), permit));
            }
            // The process is most likely out of file descriptors, and retrying at once would spin.
            Err(_) => tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await,
        }
    }
    Ok(())
}

/// Answers one request. The permit counts this connection against [`MAX_CONNECTIONS`] until the
/// function returns.
async fn serve_connection(
    stream: TcpStream,
    endpoints: Arc<Endpoints>,
    _permit: OwnedSemaphorePermit,
) {
    let service = service_fn(|request| answer(&endpoints, request));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client's error or timeout is not the operator's problem, so it is not logged.
    let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
}

async fn answer(
    endpoints: &Endpoints,
    request: http::Request<hyper::body::Incoming>,
) -> Result<endpoints::Reply, Infallible> {
    Ok(endpoints.answer(request.uri().path()).await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_port_that_is_taken_is_an_error_only_in_a_pod() {
        let other_server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = other_server.local_addr().unwrap().port();
        assert_eq!(bind_default(port, true).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        assert_ne!(bind_default(port, false).unwrap().local_addr().unwrap().port(), port);
    }
}
