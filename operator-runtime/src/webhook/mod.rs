//! Admission and conversion webhooks: an HTTPS server, its certificates, and the objects that
//! make the API server call it.

mod admit;
mod certificates;
mod convert;
mod refusal;
mod registrar;
mod releases;
mod server;

use std::{
    net::{Ipv4Addr, Ipv6Addr, TcpListener},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use operator_core::client::is_loopback;
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use self::registrar::Registrar;
use crate::{
    Error,
    commands::manifests::Crd,
    config::webhooks::{Endpoint, WEBHOOK_PORT, WebhookMode},
    handler::Env,
    net::{bind, bind_everywhere},
    registry::Registry,
};

/// How long it takes a Service, or the API server, to stop sending us requests.
const SERVICE_DRAIN: Duration = Duration::from_secs(3);
const LOCAL_DRAIN: Duration = Duration::from_millis(500);
const LAST_ANSWERS: Duration = Duration::from_secs(5);

/// Each webhook's attribute puts [`SERVER`] here, so that a program without one does not link the
/// server.
#[linkme::distributed_slice]
pub static SERVERS: [Server];

/// Starts the server.
pub struct Server(for<'a> fn(&'a mut Webhooks, &'a mut [Crd]) -> Starting<'a>);

type Starting<'a> = BoxFuture<'a, Result<(), Error>>;

/// Refers to all of the server's code.
pub const SERVER: Server = Server(|webhooks, crds| Box::pin(webhooks.serve(crds)));

pub(crate) struct Webhooks {
    env: Env,
    registry: Arc<Registry>,
    /// `None` once the server has started, and for an operator with no webhooks.
    unstarted: Option<(TcpListener, Registrar)>,
    drain: Duration,
    registrar: JoinSet<()>,
    unregister: CancellationToken,
    server: JoinSet<()>,
    close: CancellationToken,
}

impl Webhooks {
    pub(crate) fn new(env: &Env, registry: &Arc<Registry>) -> Result<Self, Error> {
        let cluster = &env.cluster;
        let (registrar, unregister, server, close) = Default::default();
        let mut webhooks = Self {
            env: env.clone(),
            registry: registry.clone(),
            unstarted: None,
            drain: SERVICE_DRAIN,
            registrar,
            unregister,
            server,
            close,
        };
        let settings = &cluster.config.webhooks;
        if registry.webhooks.is_empty() || settings.mode == WebhookMode::Off {
            // Report ready, so that the same readiness probe works for operators without webhooks.
            cluster.health.webhooks.lock().serving = true;
            return Ok(webhooks);
        }
        if settings.mode == WebhookMode::Static && settings.webhook_cert_dir.is_none() {
            return Err(Error::setup(
                "`--webhooks static` issues no certificate; give --webhook-cert-dir, or for a \
                 local run `--webhooks off`",
            ));
        }
        let endpoint = settings.endpoint(cluster.name.as_str(), cluster.own_namespace())?;
        let listener = match (settings.webhook_addr, &endpoint) {
            (Some(address), _) => bind(address),
            (None, Endpoint::Url { host, port, .. }) if host == "::1" => {
                TcpListener::bind((Ipv6Addr::LOCALHOST, *port))
            }
            (None, Endpoint::Url { host, port, .. }) if is_loopback(host) => {
                TcpListener::bind((host.parse().unwrap_or(Ipv4Addr::LOCALHOST), *port))
            }
            (None, Endpoint::Url { port, .. }) => bind_everywhere(*port),
            (None, Endpoint::Service { .. }) => bind_everywhere(WEBHOOK_PORT),
        };
        let listener = listener.map_err(|source| Error::Listen {
            what: "webhooks".into(),
            flag: "--webhook-addr",
            source,
        })?;
        if matches!(endpoint, Endpoint::Url { .. }) {
            webhooks.drain = LOCAL_DRAIN;
        }
        cluster.health.webhooks.lock().problem = Some("not registered yet".into());
        webhooks.unstarted = Some((listener, Registrar::new(cluster, registry, endpoint)?));
        Ok(webhooks)
    }

    /// Serves, and fills in the conversion of CRDs that are about to be installed.
    pub(crate) async fn start(&mut self, crds: &mut [Crd]) -> Result<(), Error> {
        match SERVERS.first() {
            Some(server) => server.0(self, crds).await,
            None => Ok(()),
        }
    }

    async fn serve(&mut self, crds: &mut [Crd]) -> Result<(), Error> {
        let Some((listener, mut registrar)) = self.unstarted.take() else { return Ok(()) };
        registrar.prepare().await?;
        let presented = registrar.presented();
        self.server.spawn(server::serve(
            &self.env,
            &self.registry,
            listener,
            presented,
            registrar.dropped(),
            self.close.clone(),
        )?);
        registrar.claim_conversions(crds).await;
        self.registrar.spawn(registrar.maintain(self.unregister.clone()));
        Ok(())
    }

    /// Stops new requests from being routed here, drains, and only then closes the server.
    pub(crate) async fn stop(mut self) {
        if self.server.is_empty() {
            return;
        }
        self.env.cluster.health.webhooks.lock().serving = false;
        self.unregister.cancel();
        let _ = timeout(LAST_ANSWERS, self.registrar.join_next()).await;
        tokio::time::sleep(self.drain).await;
        self.close.cancel();
        let _ = timeout(LAST_ANSWERS, self.server.join_next()).await;
    }
}
