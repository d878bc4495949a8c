//! The settings of a connection to one server, and the pool of connections that is built from them.
//!
//! After a renewal of the credentials, the session compares the new [`Route`] with the old. If they
//! are equal, the connections stay. If a certificate or a CA has changed, new connections are made.

use std::{sync::Arc, time::Duration};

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
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::{ClientConfig, pki_types::ServerName};
use secrecy::{ExposeSecret, SecretString};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

use super::{
    auth::AuthError,
    batching::{Batched, Batcher},
    body::{ReplyBody, boxed},
    proxy::{Proxy, Stream},
    tls::{ClientCertificate, TlsSettings},
};

/// The limit for opening a TCP connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time between TCP keep-alive probes, by which the kernel notices a dead connection.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// A connection that no request has used for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MOST_IDLE_CONNECTIONS: usize = 64;
/// The characters that are percent-encoded when a key of `as-user-extra` goes into a header's name.
const NOT_IN_A_HEADER_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Every setting that affects a connection. A route contains a private key, so it has no `Debug`.
#[derive(PartialEq)]
pub(super) struct Route {
    server: Uri,
    proxy: Option<Proxy>,
    tls: TlsSettings,
    /// `tls-server-name`: the name to expect in the server's certificate, in place of the host.
    server_name: Option<ServerName<'static>>,
    /// The headers of every request: the user agent, and those for impersonation.
    headers: HeaderMap,
}

/// The HTTP versions that a connection offers to the server.
#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Http1,
    /// HTTP/2 if the server accepts it and the feature `http2` is on, and otherwise HTTP/1.1.
    PreferHttp2,
}

/// A pool of connections, as a function that sends a request. The function hides hyper's types.
pub(super) type Pool = Arc<
    dyn Fn(Request<Body>) -> BoxFuture<'static, kube::Result<Response<ReplyBody>>> + Send + Sync,
>;

impl Route {
    /// `authority` is the CA bundle, and `identity` a client certificate and its key, all as PEM.
    /// Of `user`, only the settings for impersonation are used.
    pub(super) fn new(
        cluster: &Cluster,
        user: Option<&AuthInfo>,
        authority: Option<Vec<u8>>,
        identity: Option<(Vec<u8>, SecretString)>,
        user_agent: &str,
    ) -> Result<Self, AuthError> {
        let server = server_url(cluster)?;
        let mut headers = HeaderMap::new();
        if let Some(user) = user {
            add_impersonation(&mut headers, user)?;
        }
        add_header(&mut headers, USER_AGENT.as_str(), user_agent)?;
        let proxy =
            Proxy::choose(&server, cluster.proxy_url.as_deref(), |name| std::env::var(name).ok())?;
        let server_name = cluster.tls_server_name.clone().map(ServerName::try_from).transpose();
        let server_name = server_name
            .map_err(|_| AuthError("tls-server-name is not a host name or an address".into()))?;
        let tls = TlsSettings {
            authority,
            client_certificate: identity
                .map(|(chain, key)| ClientCertificate { chain, key: key.expose_secret().into() }),
            is_insecure: cluster.insecure_skip_tls_verify == Some(true),
        };
        Ok(Self { server, proxy, tls, server_name, headers })
    }

    /// Makes an empty pool, which connects when a request needs a connection. The pool puts the
    /// server's address and this route's headers on each request.
    pub(super) fn pool(
        &self,
        batcher: &Arc<Batcher>,
        protocol: Protocol,
    ) -> Result<Pool, AuthError> {
        let tls = self.tls.client_config(&self.server)?;
        let tcp = tcp_connector();
        let dialer = Dialer {
            proxy: self.proxy.clone(),
            tls_to_proxy: self.with_tls(tls.clone(), tcp.clone(), Protocol::Http1),
            tcp,
            batcher: batcher.clone(),
        };
        let connector = tower::service_fn(move |server: Uri| dialer.dial(server));
        let http: legacy::Client<_, Body> = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MOST_IDLE_CONNECTIONS)
            .build(self.with_tls(tls, connector, protocol));
        // Call hyper directly: a kube `Client` would first pass each request to another task.
        let service = ServiceBuilder::new()
            .layer(BaseUriLayer::new(self.server.clone()))
            .service_fn(move |request| http.request(request));
        // `call` needs `&mut`. The lock is held only to start a request, and not while the request
        // runs.
        let service = Mutex::new(service);
        let headers = self.headers.clone();
        Ok(Arc::new(move |mut request| {
            for (name, value) in &headers {
                request.headers_mut().append(name, value.clone());
            }
            let sending = service.lock().call(request);
            Box::pin(async {
                let response = sending.await.map_err(|error| kube::Error::Service(error.into()))?;
                Ok(response.map(boxed))
            })
        }))
    }

    /// Wraps a connector so that it speaks TLS to `https://` URLs.
    fn with_tls<C>(
        &self,
        config: ClientConfig,
        connector: C,
        protocol: Protocol,
    ) -> HttpsConnector<C> {
        let mut builder = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http();
        if let Some(name) = &self.server_name {
            builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name.clone()));
        }
        match protocol {
            #[cfg(feature = "http2")]
            Protocol::PreferHttp2 => builder.enable_all_versions().wrap_connector(connector),
            _ => builder.enable_http1().wrap_connector(connector),
        }
    }
}

/// Opens the stream to the server on which TLS then runs, directly or through the proxy.
#[derive(Clone)]
struct Dialer {
    proxy: Option<Proxy>,
    tcp: HttpConnector,
    tls_to_proxy: HttpsConnector<HttpConnector>,
    batcher: Arc<Batcher>,
}

impl Dialer {
    fn dial(&self, server: Uri) -> BoxFuture<'static, Result<Box<dyn Stream>, BoxError>> {
        let tcp = self.tcp.clone();
        if let Some(proxy) = self.proxy.clone() {
            return Box::pin(proxy.connect(server, tcp, self.tls_to_proxy.clone()));
        }
        let batcher = self.batcher.clone();
        Box::pin(async move {
            let socket = tcp.oneshot(server).await?.into_inner();
            Ok(Box::new(TokioIo::new(Batched::new(socket, batcher))) as Box<dyn Stream>)
        })
    }
}

fn tcp_connector() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    // The connector must accept `https://` URLs, since TLS is added on top of it.
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEP_ALIVE));
    tcp.set_keepalive_interval(Some(KEEP_ALIVE));
    tcp
}

fn server_url(cluster: &Cluster) -> Result<Uri, AuthError> {
    if let Some(server) = &cluster.server
        && let Ok(url) = server.parse::<Uri>()
        && matches!(url.scheme_str(), Some("http" | "https"))
    {
        return Ok(url);
    }
    Err(AuthError("server must be a URL like https://10.0.0.1:6443".into()))
}

/// Adds the headers for the kubeconfig's `as`, `as-uid`, `as-groups` and `as-user-extra`.
fn add_impersonation(headers: &mut HeaderMap, user: &AuthInfo) -> Result<(), AuthError> {
    if let Some(name) = &user.impersonate {
        add_header(headers, "Impersonate-User", name)?;
    }
    if let Some(uid) = &user.impersonate_uid {
        add_header(headers, "Impersonate-Uid", uid)?;
    }
    for group in user.impersonate_groups.iter().flatten() {
        add_header(headers, "Impersonate-Group", group)?;
    }
    for (key, values) in user.impersonate_user_extra.iter().flatten() {
        let name = format!("Impersonate-Extra-{}", utf8_percent_encode(key, NOT_IN_A_HEADER_NAME));
        for value in values {
            add_header(headers, &name, value)?;
        }
    }
    Ok(())
}

fn add_header(headers: &mut HeaderMap, name: &str, value: &str) -> Result<(), AuthError> {
    if let Ok(name) = HeaderName::try_from(name)
        && let Ok(value) = HeaderValue::from_bytes(value.as_bytes())
    {
        headers.append(name, value);
        return Ok(());
    }
    Err(AuthError(format!("the value for {name} does not fit in a header")))
}
