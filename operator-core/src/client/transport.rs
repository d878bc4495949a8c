//! Sends requests to one server over pooled connections. `Session` adds the `Authorization` header.
//!
//! An ordinary request has an HTTP/1.1 connection to itself, so that a long reply delays no other
//! request and `exec` can upgrade its connection. An operator that watches hundreds of namespaces
//! would need hundreds of connections that way, so such watches share HTTP/2 connections.

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Request, Response, Uri};
use kube::{client::Body, config::Cluster};
use parking_lot::{Mutex, RwLock};
use secrecy::SecretString;

use super::{
    auth::AuthError,
    batching::Batcher,
    body::{ReplyBody, transport_failure, with_guard},
    route::{Pool, Protocol, Route},
};
use crate::failure::{Cause, Failure};

/// The wait for a reply's headers. The server itself gives up on a request after 60 seconds.
const HEADERS_TIMEOUT: Duration = Duration::from_secs(70);
/// The most watches that share one connection. API servers allow at least 100 streams on a
/// connection. A watch beyond the server's limit would wait for ever, so this stays well below 100.
const STREAMS_PER_CONNECTION: usize = 64;
/// [`Transport::reconnect`] leaves a shared connection alone if it is younger than this.
///
/// When a shared connection dies, each of its watches times out and calls `reconnect`. The first
/// watch then makes a new connection, which the later watches must not drop. No watch times out
/// sooner than this, so a younger connection cannot be the connection that went silent.
const TOO_NEW_TO_BE_DEAD: Duration = Duration::from_secs(10);

/// Why a request got no reply.
pub struct SendError {
    /// The classified cause.
    pub failure: Failure,
    /// The TLS handshake failed. The CA or the client certificate may have been rotated, so reading
    /// the credentials again may help.
    pub is_tls: bool,
}

/// The connections to one host.
pub struct Transport {
    pub(super) route: Route,
    batcher: Arc<Batcher>,
    /// The HTTP/1.1 connections for ordinary requests.
    pool: RwLock<Pool>,
    /// The connections for requests that are [`Multiplexed`].
    shared: Mutex<Vec<SharedConnection>>,
}

/// One HTTP/2 connection, if the server offers HTTP/2.
struct SharedConnection {
    /// A pool is an `Arc`, of which every open reply has a clone. So the reference count, less this
    /// field, is the number of streams in use.
    pool: Pool,
    made_at: Instant,
}

impl SharedConnection {
    fn has_room(&self) -> bool {
        let open_streams = Arc::strong_count(&self.pool) - 1;
        open_streams < STREAMS_PER_CONNECTION
    }
}

/// An extension that marks a request which stays open for long, and should share its connection.
#[derive(Clone)]
pub(super) struct Multiplexed;

impl Transport {
    /// A transport for a server other than the API server, such as an OIDC issuer. `authority` is
    /// the CA bundle, and `identity` a client certificate and its key, all as PEM.
    pub fn to_host_of(
        url: &Uri,
        authority: Option<Vec<u8>>,
        identity: Option<(Vec<u8>, SecretString)>,
        user_agent: &str,
    ) -> Result<Self, AuthError> {
        let (Some(scheme), Some(host)) = (url.scheme(), url.authority()) else {
            return Err(AuthError("not an absolute URL".into()));
        };
        let cluster = Cluster { server: Some(format!("{scheme}://{host}")), ..Cluster::default() };
        let route = Route::new(&cluster, None, authority, identity, user_agent)?;
        Self::new(route, &Arc::default())
    }

    pub(super) fn new(route: Route, batcher: &Arc<Batcher>) -> Result<Self, AuthError> {
        let pool = RwLock::new(route.pool(batcher, Protocol::Http1)?);
        Ok(Self { route, batcher: batcher.clone(), pool, shared: Mutex::default() })
    }

    /// Makes later requests use new connections. Replies that are open are not affected.
    pub(super) fn reconnect(&self) {
        if let Ok(pool) = self.route.pool(&self.batcher, Protocol::Http1) {
            *self.pool.write() = pool;
        }
        self.shared.lock().retain(|connection| connection.made_at.elapsed() < TOO_NEW_TO_BE_DEAD);
    }

    /// The pool of a shared connection with room for another stream. If all are full, a new pool is
    /// made; `None` if that fails.
    fn shared_pool(&self) -> Option<Pool> {
        let mut connections = self.shared.lock();
        if let Some(connection) = connections.iter().find(|connection| connection.has_room()) {
            return Some(connection.pool.clone());
        }
        let pool = self.route.pool(&self.batcher, Protocol::PreferHttp2).ok()?;
        connections.push(SharedConnection { pool: pool.clone(), made_at: Instant::now() });
        Some(pool)
    }

    /// Sends a request as it is: this adds no `Authorization` header, and does not retry.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<ReplyBody>, SendError> {
        let is_multiplexed = request.extensions().get::<Multiplexed>().is_some();
        let shared = if is_multiplexed { self.shared_pool() } else { None };
        let sending = match &shared {
            Some(pool) => pool(request),
            None => {
                let pool = self.pool.read().clone();
                pool(request)
            }
        };
        let Ok(sent) = tokio::time::timeout(HEADERS_TIMEOUT, sending).await else {
            self.reconnect();
            let message = format!("no answer within {}s", HEADERS_TIMEOUT.as_secs());
            let failure = Failure::new(Cause::Unavailable, message);
            return Err(SendError { failure, is_tls: false });
        };
        let response = sent.map_err(|error| SendError {
            failure: transport_failure(&error),
            is_tls: is_caused_by_tls(&error),
        })?;
        // The body keeps the clone of the pool, so that the stream counts as in use until the body
        // is dropped.
        Ok(match shared {
            Some(pool) => response.map(|body| with_guard(body, pool)),
            None => response,
        })
    }
}

fn is_caused_by_tls(error: &(dyn Error + 'static)) -> bool {
    if error.is::<rustls::Error>() {
        return true;
    }
    // `io::Error::source` skips the error that it wraps, so use `get_ref`.
    if let Some(io_error) = error.downcast_ref::<std::io::Error>()
        && let Some(wrapped) = io_error.get_ref()
    {
        return is_caused_by_tls(wrapped);
    }
    error.source().is_some_and(is_caused_by_tls)
}
