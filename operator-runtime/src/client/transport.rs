//! Connections to one server. kube handles TLS and proxies, but not authentication, which `Session` does.

use std::{error::Error, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::BoxFuture;
use http::{HeaderValue, Request, Response, header::USER_AGENT};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, RustlsTlsError},
    config::{AuthInfo, Cluster, Kubeconfig},
};
use operator_core::failure::{Cause, Failure};
use parking_lot::{Mutex, RwLock};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tower::{Service, ServiceBuilder, ServiceExt};

use super::{
    auth::AuthError,
    batching::{Batched, Batcher},
    body::{ReplyBody, boxed, transport_failure},
};
use crate::net::is_loopback;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// The server gives up on a request after 60 seconds.
const HEADERS_TIMEOUT: Duration = Duration::from_secs(70);

/// Every setting that affects a connection, as a kubeconfig with all data inline. It holds a private key.
#[derive(PartialEq)]
pub(super) struct Route {
    kubeconfig: Value,
    user_agent: String,
}

pub(super) struct SendError {
    pub(super) failure: Failure,
    /// The handshake failed, so a replaced CA or certificate may help.
    pub(super) is_tls: bool,
}

pub(super) struct Transport {
    pub(super) route: Route,
    batcher: Arc<Batcher>,
    pool: RwLock<Pool>,
}

type Pool = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, kube::Result<Response<ReplyBody>>> + Send + Sync>;

impl Route {
    pub(super) fn new(
        cluster: &Cluster,
        user: Option<&AuthInfo>,
        authority: Option<Vec<u8>>,
        identity: Option<(Vec<u8>, SecretString)>,
        user_agent: &str,
    ) -> Self {
        let certificate_authority_data = authority.map(|pem| BASE64_STANDARD.encode(pem));
        let cluster = Cluster { certificate_authority: None, certificate_authority_data, ..cluster.clone() };
        let mut user = json!({
            "client-certificate-data": identity.as_ref().map(|(certificate, _)| BASE64_STANDARD.encode(certificate)),
            "client-key-data": identity.as_ref().map(|(_, key)| BASE64_STANDARD.encode(key.expose_secret())),
            "as": user.map(|user| &user.impersonate),
            "as-uid": user.map(|user| &user.impersonate_uid),
            "as-groups": user.map(|user| &user.impersonate_groups),
            "as-user-extra": user.map(|user| &user.impersonate_user_extra),
        });
        operator_core::patch::drop_nulls(&mut user);
        let kubeconfig = json!({
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user}],
        });
        Self { kubeconfig, user_agent: user_agent.into() }
    }

    fn config(&self) -> Result<Config, Box<dyn Error>> {
        let mut config = Config::try_from(serde_json::from_value::<Kubeconfig>(self.kubeconfig.clone())?)?;
        let is_local = config.cluster_url.host().is_some_and(is_loopback);
        let is_plain = config.cluster_url.scheme_str() == Some("http");
        // Like kubectl, HTTPS_PROXY is not for loopback or for plain HTTP.
        if (is_local || is_plain) && self.kubeconfig["clusters"][0]["cluster"]["proxy-url"].is_null() {
            config.proxy_url = None;
        }
        if is_plain && config.proxy_url.is_none() {
            // So that an image without root certificates can use `kubectl proxy`.
            config.root_cert.get_or_insert_default();
        }
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        // kube would retry for eight minutes, POSTs too. Our callers have back-offs of their own.
        config.default_retry = false;
        config.headers.push((USER_AGENT, HeaderValue::from_str(&self.user_agent)?));
        Ok(config)
    }

    fn pool(&self, batcher: &Arc<Batcher>) -> Result<Pool, Box<dyn Error>> {
        let config = self.config()?;
        if config.proxy_url.is_some() {
            let client = Client::try_from(config)?;
            return Ok(Arc::new(move |request| {
                let client = client.clone();
                Box::pin(async move { Ok(client.send(request).await?.map(boxed)) })
            }));
        }
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(KEEP_ALIVE));
        tcp.set_keepalive_interval(Some(KEEP_ALIVE));
        let batcher = batcher.clone();
        let tcp = tcp.map_response(move |stream| TokioIo::new(Batched::new(stream.into_inner(), batcher)));
        let http: legacy::Client<_, Body> = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(60))
            .pool_max_idle_per_host(64)
            .build(config.rustls_https_connector_with_connector(tcp)?);
        // Call hyper directly: a kube `Client` would first pass each request to another task.
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .layer(config.extra_headers_layer()?)
            .service_fn(move |request| http.request(request));
        let service = Mutex::new(service);
        Ok(Arc::new(move |request| {
            let sent = service.lock().call(request);
            Box::pin(async { Ok(sent.await.map_err(|error| kube::Error::Service(error.into()))?.map(boxed)) })
        }))
    }
}

impl Transport {
    pub(super) fn new(route: Route, batcher: &Arc<Batcher>) -> Result<Self, AuthError> {
        let pool = route.pool(batcher).map_err(|error| AuthError(explain(&*error)))?;
        Ok(Self { route, batcher: batcher.clone(), pool: RwLock::new(pool) })
    }

    pub(super) fn reconnect(&self) {
        if let Ok(pool) = self.route.pool(&self.batcher) {
            *self.pool.write() = pool;
        }
    }

    pub(super) async fn send(&self, request: Request<Body>) -> Result<Response<ReplyBody>, SendError> {
        let pool = self.pool.read().clone();
        let Ok(sent) = tokio::time::timeout(HEADERS_TIMEOUT, pool(request)).await else {
            self.reconnect();
            let message = format!("no answer within {}s", HEADERS_TIMEOUT.as_secs());
            return Err(SendError { failure: Failure::new(Cause::Unavailable, message), is_tls: false });
        };
        sent.map_err(|error| SendError { failure: transport_failure(&error), is_tls: is_tls(&error) })
    }
}

fn is_tls(error: &(dyn Error + 'static)) -> bool {
    // `io::Error::source` skips the error that it wraps, so use `get_ref`.
    let wrapped = error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref);
    let inner = wrapped.map(|inner| inner as &(dyn Error + 'static));
    error.is::<rustls::Error>() || inner.or_else(|| error.source()).is_some_and(is_tls)
}

/// kube's own text may quote a line of a key, or a proxy's URL with its password.
fn explain(error: &(dyn Error + 'static)) -> String {
    match error.downcast_ref() {
        Some(kube::Error::RustlsTls(RustlsTlsError::InvalidIdentityPem(_))) => {
            "the client certificate or its key is not valid PEM".into()
        }
        Some(kube::Error::ProxyProtocolUnsupported { .. }) => {
            "the proxy's scheme must be http, https or socks5".into()
        }
        _ => error.to_string(),
    }
}

#[allow(deprecated, reason = "ring is what kube is built with here, and it needs no more than a C compiler")]
pub(crate) fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
