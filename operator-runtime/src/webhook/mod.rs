//! Admission and conversion webhooks.
//!
//! An operator with an `on::validate`, `on::mutate` or `on::convert` handler runs two tasks:
//!
//! - The [`server`] accepts the API server's HTTPS requests. It hands each AdmissionReview to
//!   [`admit`], and each ConversionReview to [`convert`].
//! - The [`registrar`] renews the server's [`certificates`], and writes the objects that make the
//!   API server call the webhooks.
//!
//! Neither task depends on a watch or on a Lease. Every replica answers, and does so before its
//! watches have synced, because listing a CRD's objects may need this operator's own conversion
//! webhook.
//!
//! A *local run* is an operator that was started with `--webhook-url`, usually on a developer's
//! machine. The API server calls that URL instead of a Service.

mod admit;
mod certificates;
mod convert;
mod read;
mod readiness;
mod refusal;
mod registrar;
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
    config::webhooks::{Endpoint, Settings, WEBHOOK_PORT, WebhookMode},
    handler::Env,
    net::{bind, bind_everywhere},
    registry::Registry,
};

/// How long a Service may still send requests to a pod that is no longer ready.
const SERVICE_DRAIN: Duration = Duration::from_secs(3);
/// How long the API server may still call a local run after its webhooks were deleted.
const LOCAL_DRAIN: Duration = Duration::from_millis(500);
/// How long shutdown waits for each of the two tasks to end.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// A list that the linker fills. Each `on::validate`, `on::mutate` and `on::convert` in the program
/// adds [`SERVER`] to the list, and nothing else refers to the server's code. So the linker leaves
/// the server out of a program that has no webhook.
#[linkme::distributed_slice]
pub static SERVERS: [Server];

/// A pointer to the function that starts the webhook server.
pub struct Server(for<'a> fn(&'a mut Webhooks, &'a mut [Crd]) -> Starting<'a>);

type Starting<'a> = BoxFuture<'a, Result<(), Error>>;

/// The entry for `SERVERS`.
pub const SERVER: Server = Server(|webhooks, crds| Box::pin(webhooks.serve(crds)));

/// The webhooks of a running operator.
///
/// [`new`](Self::new) checks the flags and binds the port, [`start`](Self::start) starts the two
/// tasks, and [`stop`](Self::stop) ends them. If the operator serves no webhook, none of the three
/// starts or waits for anything.
pub(crate) struct Webhooks {
    env: Env,
    registry: Arc<Registry>,
    /// The bound port and the registrar, until `start` takes them. `None` from then on, and for an
    /// operator that serves no webhook.
    unstarted: Option<Unstarted>,
    /// How long the server keeps answering at shutdown: [`SERVICE_DRAIN`] or [`LOCAL_DRAIN`].
    drain: Duration,
    registrar: Task,
    server: Task,
}

/// What `new` has prepared for `start`.
struct Unstarted {
    listener: TcpListener,
    registrar: Registrar,
}

/// A background task, and the token that asks it to end. Dropping this aborts the task.
#[derive(Default)]
struct Task {
    /// Empty until the task has been started.
    running: JoinSet<()>,
    stop: CancellationToken,
}

impl Task {
    async fn stop_and_wait(&mut self) {
        self.stop.cancel();
        let _ = timeout(STOP_TIMEOUT, self.running.join_next()).await;
    }
}

impl Webhooks {
    pub(crate) fn new(env: &Env, registry: &Arc<Registry>) -> Result<Self, Error> {
        let cluster = &env.cluster;
        let mut webhooks = Self {
            env: env.clone(),
            registry: registry.clone(),
            unstarted: None,
            drain: SERVICE_DRAIN,
            registrar: Task::default(),
            server: Task::default(),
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
        let listener = listen(settings, &endpoint).map_err(|source| Error::Listen {
            what: "webhooks".into(),
            flag: "--webhook-addr",
            source,
        })?;
        if matches!(endpoint, Endpoint::Url { .. }) {
            webhooks.drain = LOCAL_DRAIN;
        }
        cluster.health.webhooks.lock().problem = Some("not registered yet".into());
        let registrar = Registrar::new(cluster, registry, endpoint)?;
        webhooks.unstarted = Some(Unstarted { listener, registrar });
        Ok(webhooks)
    }

    /// Starts to serve. `crds` are the CRDs that the operator is about to install: each CRD with
    /// several versions is changed so that its conversion webhook leads to this operator.
    pub(crate) async fn start(&mut self, crds: &mut [Crd]) -> Result<(), Error> {
        match SERVERS.first() {
            Some(Server(serve)) => serve(self, crds).await,
            // The program has no webhook handler, so the server was not linked in.
            None => Ok(()),
        }
    }

    /// Gets a certificate, and starts the server and then the registrar. In that order, the API
    /// server never calls a webhook that does not answer yet.
    async fn serve(&mut self, crds: &mut [Crd]) -> Result<(), Error> {
        let Some(Unstarted { listener, mut registrar }) = self.unstarted.take() else {
            return Ok(());
        };
        registrar.prepare().await?;
        let serving = server::serve(
            &self.env,
            &self.registry,
            listener,
            registrar.served_certificate(),
            registrar.dropped_webhooks(),
            self.server.stop.clone(),
        )?;
        self.server.running.spawn(serving);
        registrar.claim_conversions(crds).await;
        self.registrar.running.spawn(registrar.maintain(self.registrar.stop.clone()));
        Ok(())
    }

    /// Shuts down without failing a request. First the readiness probe fails, and a local run
    /// deletes its webhooks, so that new requests go elsewhere. The server goes on answering for
    /// the time in `drain`, and only then closes.
    pub(crate) async fn stop(mut self) {
        if self.server.running.is_empty() {
            return;
        }
        self.env.cluster.health.webhooks.lock().serving = false;
        self.registrar.stop_and_wait().await;
        tokio::time::sleep(self.drain).await;
        self.server.stop_and_wait().await;
    }
}

/// Binds the server's port. Without `--webhook-addr`, a local run with a loopback URL listens only
/// on loopback, and any other operator listens on all interfaces.
fn listen(settings: &Settings, endpoint: &Endpoint) -> std::io::Result<TcpListener> {
    if let Some(address) = settings.webhook_addr {
        return bind(address);
    }
    let Endpoint::Url { host, port, .. } = endpoint else { return bind_everywhere(WEBHOOK_PORT) };
    if host == "::1" {
        TcpListener::bind((Ipv6Addr::LOCALHOST, *port))
    } else if is_loopback(host) {
        // The host is an address such as `127.0.0.2`, or the name `localhost`.
        let address = host.parse().unwrap_or(Ipv4Addr::LOCALHOST);
        TcpListener::bind((address, *port))
    } else {
        bind_everywhere(*port)
    }
}
