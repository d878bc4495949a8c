//! Connections to one server. `Session` adds the credentials that go in a header.

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Uri, header::USER_AGENT};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    client::{Body, middleware::BaseUriLayer},
    config::{AuthInfo, Cluster},
};
use parking_lot::{Mutex, RwLock};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::{ClientConfig, pki_types::ServerName};
use secrecy::{ExposeSecret, SecretString};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

use super::{
    auth::AuthError,
    batching::{Batched, Batcher},
    body::{ReplyBody, boxed, transport_failure, with_guard},
    proxy::{Proxy, Stream},
    tls,
};
use crate::failure::{Cause, Failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// The server gives up on a request after 60 seconds.
const HEADERS_TIMEOUT: Duration = Duration::from_secs(70);
/// API servers allow at least 100 streams on a connection, and a request beyond that would wait for
/// ever.
const STREAMS_PER_CONNECTION: usize = 64;
/// No request times out sooner. The watches of a dead connection each reconnect, and must not drop
/// its successor.
const TOO_NEW_TO_BE_DEAD: Duration = Duration::from_secs(10);
const NOT_IN_A_HEADER_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Every setting that affects a connection. It holds a private key.
#[derive(PartialEq)]
pub(super) struct Route {
    server: Uri,
    proxy: Option<Proxy>,
    authority: Option<Vec<u8>>,
    server_name: Option<ServerName<'static>>,
    is_insecure: bool,
    identity: Option<(Vec<u8>, String)>,
    headers: HeaderMap,
}

/// Why a request got no reply.
pub struct SendError {
    /// The classified cause.
    pub failure: Failure,
    /// The handshake failed, so a replaced CA or certificate may help.
    pub is_tls: bool,
}

/// The connections to one host.
pub struct Transport {
    pub(super) route: Route,
    batcher: Arc<Batcher>,
    /// HTTP/1.1, so that a long reply delays no other, and `exec` can upgrade its connection.
    pool: RwLock<Pool>,
    /// Each is one HTTP/2 connection, if the server offers that, and when it was made. Every open
    /// reply holds a clone.
    shared: Mutex<Vec<(Pool, Instant)>>,
}

/// As a request's extension: it stays open for long, and should share its connection with others.
#[derive(Clone)]
pub(super) struct Multiplexed;

type Pool = Arc<
    dyn Fn(Request<Body>) -> BoxFuture<'static, kube::Result<Response<ReplyBody>>> + Send + Sync,
>;

impl Route {
    pub(super) fn new(
        cluster: &Cluster,
        user: Option<&AuthInfo>,
        authority: Option<Vec<u8>>,
        identity: Option<(Vec<u8>, SecretString)>,
        user_agent: &str,
    ) -> Result<Self, AuthError> {
        let server = cluster.server.as_ref().and_then(|server| server.parse::<Uri>().ok());
        let server = server.filter(|server| matches!(server.scheme_str(), Some("http" | "https")));
        let server = server
            .ok_or_else(|| AuthError("server must be a URL like https://10.0.0.1:6443".into()))?;
        let server_name = cluster.tls_server_name.clone().map(ServerName::try_from).transpose();
        let mut headers = HeaderMap::new();
        for (name, value) in
            user.into_iter().flat_map(impersonation).chain([(USER_AGENT.to_string(), user_agent)])
        {
            let header = HeaderName::try_from(&name)
                .ok()
                .zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            let (name, value) = header.ok_or_else(|| {
                AuthError(format!("the value for {name} does not fit in a header"))
            })?;
            headers.append(name, value);
        }
        Ok(Self {
            proxy: Proxy::choose(&server, cluster.proxy_url.as_deref(), |name| {
                std::env::var(name).ok()
            })?,
            server,
            authority,
            server_name: server_name.map_err(|_| {
                AuthError("tls-server-name is not a host name or an address".into())
            })?,
            is_insecure: cluster.insecure_skip_tls_verify == Some(true),
            identity: identity.map(|(certificate, key)| (certificate, key.expose_secret().into())),
            headers,
        })
    }

    fn with_tls<C>(
        &self,
        config: ClientConfig,
        connector: C,
        offers_http2: bool,
    ) -> HttpsConnector<C> {
        let mut builder = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http();
        if let Some(name) = &self.server_name {
            builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name.clone()));
        }
        match offers_http2 {
            #[cfg(feature = "http2")]
            true => builder.enable_all_versions().wrap_connector(connector),
            _ => builder.enable_http1().wrap_connector(connector),
        }
    }

    fn pool(&self, batcher: &Arc<Batcher>, offers_http2: bool) -> Result<Pool, AuthError> {
        let identity =
            self.identity.as_ref().map(|(certificate, key)| (&certificate[..], key.as_bytes()));
        let tls = tls::config(&self.server, self.authority.as_deref(), identity, self.is_insecure)?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(KEEP_ALIVE));
        tcp.set_keepalive_interval(Some(KEEP_ALIVE));
        let (proxy, to_proxy, batcher) =
            (self.proxy.clone(), self.with_tls(tls.clone(), tcp.clone(), false), batcher.clone());
        let connect = tower::service_fn(
            move |server: Uri| -> BoxFuture<'static, Result<Box<dyn Stream>, BoxError>> {
                let (tcp, batcher) = (tcp.clone(), batcher.clone());
                match proxy.clone() {
                    Some(proxy) => Box::pin(proxy.connect(server, tcp, to_proxy.clone())),
                    None => Box::pin(async move {
                        let stream = Batched::new(tcp.oneshot(server).await?.into_inner(), batcher);
                        Ok(Box::new(TokioIo::new(stream)) as Box<dyn Stream>)
                    }),
                }
            },
        );
        let http: legacy::Client<_, Body> = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(60))
            .pool_max_idle_per_host(64)
            .build(self.with_tls(tls, connect, offers_http2));
        // Call hyper directly: a kube `Client` would first pass each request to another task.
        let service = ServiceBuilder::new()
            .layer(BaseUriLayer::new(self.server.clone()))
            .service_fn(move |request| http.request(request));
        let (service, headers) = (Mutex::new(service), self.headers.clone());
        Ok(Arc::new(move |mut request| {
            for (name, value) in &headers {
                request.headers_mut().append(name, value.clone());
            }
            let sent = service.lock().call(request);
            Box::pin(async {
                Ok(sent.await.map_err(|error| kube::Error::Service(error.into()))?.map(boxed))
            })
        }))
    }
}

fn impersonation(user: &AuthInfo) -> Vec<(String, &str)> {
    let named = [("User", user.impersonate.as_slice()), ("Uid", user.impersonate_uid.as_slice())];
    let groups = ("Group", user.impersonate_groups.as_deref().unwrap_or_default());
    let named = named.into_iter().chain([groups]).map(|(name, values)| (name.to_owned(), values));
    let extra = user.impersonate_user_extra.iter().flatten().map(|(key, values)| {
        (format!("Extra-{}", utf8_percent_encode(key, NOT_IN_A_HEADER_NAME)), &values[..])
    });
    let all = named.chain(extra).flat_map(|(name, values)| {
        values.iter().map(move |value| (format!("Impersonate-{name}"), &**value))
    });
    all.collect()
}

impl Transport {
    /// For the host of a URL that is not the API server's. The arguments are PEM.
    pub fn to_host_of(
        url: &Uri,
        authority: Option<Vec<u8>>,
        identity: Option<(Vec<u8>, SecretString)>,
        user_agent: &str,
    ) -> Result<Self, AuthError> {
        let host =
            url.scheme().zip(url.authority()).map(|(scheme, host)| format!("{scheme}://{host}"));
        let cluster = Cluster {
            server: Some(host.ok_or_else(|| AuthError("not an absolute URL".into()))?),
            ..Cluster::default()
        };
        Self::new(Route::new(&cluster, None, authority, identity, user_agent)?, &Arc::default())
    }
    pub(super) fn new(route: Route, batcher: &Arc<Batcher>) -> Result<Self, AuthError> {
        let pool = route.pool(batcher, false)?;
        Ok(Self {
            route,
            batcher: batcher.clone(),
            pool: RwLock::new(pool),
            shared: Mutex::default(),
        })
    }

    pub(super) fn reconnect(&self) {
        if let Ok(pool) = self.route.pool(&self.batcher, false) {
            *self.pool.write() = pool;
        }
        self.shared.lock().retain(|(_, made)| made.elapsed() < TOO_NEW_TO_BE_DEAD);
    }

    fn shared_pool(&self) -> Option<Pool> {
        let mut pools = self.shared.lock();
        if let Some((pool, _)) =
            pools.iter().find(|(pool, _)| Arc::strong_count(pool) <= STREAMS_PER_CONNECTION)
        {
            return Some(pool.clone());
        }
        let pool = self.route.pool(&self.batcher, true).ok()?;
        pools.push((pool.clone(), Instant::now()));
        Some(pool)
    }

    /// Sends a request as it is: this adds no `Authorization` header, and does not retry.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<ReplyBody>, SendError> {
        let shared = request.extensions().get::<Multiplexed>().and_then(|_| self.shared_pool());
        let pool = shared.clone().unwrap_or_else(|| self.pool.read().clone());
        let sending = pool(request);
        drop(pool);
        let Ok(sent) = tokio::time::timeout(HEADERS_TIMEOUT, sending).await else {
            self.reconnect();
            let message = format!("no answer within {}s", HEADERS_TIMEOUT.as_secs());
            return Err(SendError {
                failure: Failure::new(Cause::Unavailable, message),
                is_tls: false,
            });
        };
        let response = sent.map_err(|error| SendError {
            failure: transport_failure(&error),
            is_tls: is_tls(&error),
        })?;
        Ok(match shared {
            Some(pool) => response.map(|body| with_guard(body, pool)),
            None => response,
        })
    }
}

fn is_tls(error: &(dyn Error + 'static)) -> bool {
    // `io::Error::source` skips the error that it wraps, so use `get_ref`.
    let wrapped = error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref);
    let inner = wrapped.map(|inner| inner as &(dyn Error + 'static));
    error.is::<rustls::Error>() || inner.or_else(|| error.source()).is_some_and(is_tls)
}
