//! Serves `/healthz`, `/readyz` and `/metrics` on its own thread, so that they answer even if the
//! main runtime is blocked.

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
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Error,
    cluster::Cluster,
    config::{Address, DEFAULT_PORT},
    health::Health,
    net::{bind_everywhere, in_a_pod},
};

const CONNECTIONS: usize = 128;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves until it is dropped.
pub(crate) struct Server {
    sources: Arc<Sources>,
    _close: DropGuard,
}

/// The state that the endpoints report.
struct Sources {
    health: Arc<Health>,
    /// Unset until the operator has logged in.
    cluster: OnceLock<Weak<Cluster>>,
    /// One scrape at a time, so that a gauge that blocks holds one thread.
    #[cfg_attr(not(feature = "metrics"), allow(dead_code))]
    scraping: Arc<Semaphore>,
}

impl Server {
    pub(crate) fn attach(&self, cluster: &Arc<Cluster>) {
        let _ = self.sources.cluster.set(Arc::downgrade(cluster));
    }
}

fn cannot_listen(what: String, source: io::Error) -> Error {
    Error::Listen { what, flag: "--health-addr", source }
}

pub(crate) fn serve(health: &Arc<Health>, address: Address) -> Result<Option<Server>, Error> {
    let listener = match address {
        Address::Off => return Ok(None),
        Address::Given(address) => crate::net::bind(address)
            .map_err(|source| cannot_listen(format!("health on {address}"), source))?,
        Address::Default => {
            bind_default().map_err(|source| cannot_listen("health".into(), source))?
        }
    };
    let sources = Arc::new(Sources {
        health: health.clone(),
        cluster: OnceLock::new(),
        scraping: Semaphore::new(1).into(),
    });
    let closed = CancellationToken::new();
    let server = Server { sources: sources.clone(), _close: closed.clone().drop_guard() };
    let start = || -> io::Result<()> {
        tracing::info!(address = %listener.local_addr()?, "serving /healthz and /readyz{}", if cfg!(feature = "metrics") { ", and /metrics" } else { "" });
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = move || runtime.block_on(closed.run_until_cancelled(accept(listener, sources)));
        std::thread::Builder::new().name("health".into()).spawn(serve).map(drop)
    };
    start().map_err(|error| Error::io("serve health", error))?;
    Ok(Some(server))
}

fn bind_default() -> io::Result<TcpListener> {
    let bind = |port| {
        if in_a_pod() {
            bind_everywhere(port)
        } else {
            TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        }
    };
    bind(DEFAULT_PORT).or_else(|error| {
        tracing::warn!(
            "port {DEFAULT_PORT} is not available ({error}), so health is served on another; \
             --health-addr picks one"
        );
        bind(0)
    })
}

async fn accept(listener: TcpListener, sources: Arc<Sources>) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let room = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let sources = sources.clone();
        tokio::spawn(async move {
            let service = service_fn(|request| answer(&sources, request));
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(16 * 1024)
                .serve_connection(TokioIo::new(stream), service);
            // A client's error or timeout is not the operator's problem, so it is not logged.
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
            drop(place);
        });
    }
    Ok(())
}

/// On another thread, since it runs the program's code, and the probes must not wait for that.
#[cfg(feature = "metrics")]
async fn metrics(sources: &Sources) -> Option<String> {
    let turn = sources.scraping.clone().acquire_owned().await.ok()?;
    let cluster = sources.cluster.get().and_then(Weak::upgrade);
    let render = move || {
        let _turn = turn;
        scrape::render(cluster.as_deref())
    };
    tokio::task::spawn_blocking(render).await.ok()?
}

async fn answer(
    sources: &Sources,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let health = &sources.health;
    #[cfg(feature = "metrics")]
    if request.uri().path() == "/metrics"
        && let Some(text) = metrics(sources).await
    {
        let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        return Ok(response(StatusCode::OK, content_type, text));
    }
    let verdict = |(well, report)| {
        (if well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, report)
    };
    let (status, report) = match request.uri().path() {
        "/healthz" => verdict(health.liveness().await),
        "/readyz" => verdict(health.readiness()),
        "/readyz/webhooks" => verdict(health.webhook_readiness()),
        _ => (StatusCode::NOT_FOUND, json!({"paths": ["/healthz", "/readyz", "/readyz/webhooks"]})),
    };
    Ok(response(status, "application/json", format!("{report:#}\n")))
}

fn response(status: StatusCode, content_type: &'static str, body: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, http::HeaderValue::from_static(content_type));
    response
}
