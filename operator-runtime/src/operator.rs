//! The builder that a program starts from.

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use kube::{Client, CustomResourceExt};
use operator_core::{kopf::Kopf, lease::Mode, selector::is_dns_label};

use crate::{
    Error, EventPolicy, HandlerOptions, cli,
    client::{Api, Provider, Session, auth::Environment},
    config::{Address, CrdSource, LEASE_DURATIONS, MOST_SHARDS, MOST_WORKERS, SHORTEST_DIGEST_KEY, Settings},
    handler::States,
    health::Health,
    login::Login,
    manager::Engine,
    manifests,
    registry::{Blueprint, registration::Attribute},
    server,
};

/// An operator: the handlers in this binary, and how they are run.
///
/// ```no_run
/// # use operator_runtime::prelude::*;
/// # use std::time::Duration;
/// # async fn embedded(client: Client, shutdown: impl Future<Output = ()>) -> Result<()> {
/// Operator::new("db.example.com")
///     .namespace("databases")
///     .configure("provision", |handler| handler.retries(5).timeout(Duration::from_secs(60)))
///     .run(client, shutdown)
///     .await?;
/// # Ok(()) }
/// ```
///
/// Under [`cli`](Self::cli), a flag overrides the method of the same name.
#[must_use]
pub struct Operator {
    pub(crate) name: String,
    pub(crate) modules: Vec<String>,
    pub(crate) configured: Vec<(String, HandlerOptions)>,
    pub(crate) default_backoff: Option<Duration>,
    pub(crate) retired: Vec<String>,
    pub(crate) digest_key: Option<Vec<u8>>,
    pub(crate) crds: Vec<CrdSource>,
    pub(crate) settings: Settings,
    states: States,
}

/// How the operator gets its client.
pub(crate) enum Connection {
    Given(Client),
    Found(Environment),
}

impl Operator {
    /// `name` is a DNS name that you own, such as `db.example.com`. It prefixes the finalizer and
    /// the record, so changing it makes every object new.
    pub fn new(name: impl Into<String>) -> Self {
        let settings = Settings {
            namespaces: Vec::new(),
            concurrency: 32,
            // Kubernetes kills a pod 30 seconds after SIGTERM.
            grace_period: Duration::from_secs(25),
            give_up_after: Some(Duration::from_secs(300)),
            events: EventPolicy::default(),
            install_crds: false,
            health: Address::Off,
            webhooks: Default::default(),
            election: None,
            lease_duration: Duration::from_secs(15),
            own_namespace: None,
            kopf: None,
            observer: None,
        };
        let (modules, configured, default_backoff, retired, digest_key, crds, states) = Default::default();
        Self {
            name: name.into(),
            modules,
            configured,
            default_backoff,
            retired,
            digest_key,
            crds,
            settings,
            states,
        }
    }

    /// Adds a CRD to those that the `crds` command prints and [`install_crds`](Self::install_crds) applies.
    ///
    /// Several versions of one kind become one CRD, and the first of them is the one that is stored.
    pub fn crd<K: CustomResourceExt + 'static>(mut self) -> Self {
        self.crds.push(CrdSource::of::<K>());
        self
    }

    /// Makes `value` available as [`State<T>`](crate::extract::State). It replaces an earlier one of its type.
    pub fn state<T: Send + Sync + 'static>(self, value: T) -> Self {
        self.states.insert(Arc::new(value));
        self
    }

    /// Takes only the handlers in this module and below it, such as `module_path!()`. It can be
    /// repeated; without it, every handler in the binary is taken.
    pub fn module(mut self, path: impl Into<String>) -> Self {
        self.modules.push(path.into());
        self
    }

    /// Overrides options of the handlers with this name, or of the one with this whole key.
    pub fn configure(
        mut self,
        id: impl Into<String>,
        change: impl FnOnce(HandlerOptions) -> HandlerOptions,
    ) -> Self {
        self.configured.push((id.into(), change(HandlerOptions::default())));
        self
    }

    /// The first wait between attempts, for handlers that set no `backoff`. The default is one second.
    pub fn default_backoff(self, first: Duration) -> Self {
        Self { default_backoff: Some(first), ..self }
    }

    /// Says that the handler with this name or key was removed, not renamed. Its entries leave the records.
    pub fn retired(mut self, id: impl Into<String>) -> Self {
        self.retired.push(id.into());
        self
    }

    /// Keys the digests in records with a secret of at least 16 bytes, so that a weak password
    /// cannot be guessed from them. Under a new key, handlers take a new baseline and run nothing.
    pub fn digest_key(self, key: impl AsRef<[u8]>) -> Self {
        Self { digest_key: Some(key.as_ref().to_vec()), ..self }
    }

    /// Watches namespaced resources only in this namespace. It can be repeated; the default is all.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.settings.namespaces.push(namespace.into());
        self
    }

    /// How many objects are handled at once. The default is 32.
    pub fn concurrency(mut self, objects: usize) -> Self {
        self.settings.concurrency = objects;
        self
    }

    /// How long running handlers get at shutdown. The default is 25 seconds.
    pub fn grace_period(mut self, period: Duration) -> Self {
        self.settings.grace_period = period;
        self
    }

    /// How long a watch may keep failing before the operator stops with [`Error::GaveUp`]. The
    /// default is five minutes; `None` is never.
    pub fn give_up_after(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.settings.give_up_after = limit.into();
        self
    }

    /// Which Events are posted.
    pub fn events(mut self, policy: EventPolicy) -> Self {
        self.settings.events = policy;
        self
    }

    /// Applies the CRDs at start.
    pub fn install_crds(mut self) -> Self {
        self.settings.install_crds = true;
        self
    }

    /// Handles objects only while this replica holds a Lease. The others stand by.
    pub fn leader_elect(mut self) -> Self {
        self.settings.election.get_or_insert(Mode::Leader);
        self
    }

    /// Splits the objects into this many shards, from 1 to 64, which the replicas share evenly.
    /// It takes the place of [`leader_elect`](Self::leader_elect).
    pub fn shards(mut self, count: u32) -> Self {
        self.settings.election = Some(Mode::Shards(count));
        self
    }

    /// How long the others wait for a replica that has gone silent. The default is 15 seconds. The
    /// replica itself stops after two thirds of that.
    pub fn lease_duration(mut self, duration: Duration) -> Self {
        self.settings.lease_duration = duration;
        self
    }

    /// Where its Leases and its webhooks' Service are. The default is the namespace of its pod or
    /// of the kubeconfig's context.
    pub fn own_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.settings.own_namespace = Some(namespace.into());
        self
    }

    /// Takes objects over from a kopf operator that has been stopped: what it handled counts as created.
    ///
    /// ```
    /// use operator_runtime::{Kopf, Operator};
    ///
    /// let names = Kopf::default().prefix("db.example.com").finalizer("db.example.com/kopf");
    /// let operator = Operator::new("db.example.com").adopt_kopf(names);
    /// ```
    pub fn adopt_kopf(mut self, names: Kopf) -> Self {
        self.settings.kopf = Some(names);
        self
    }

    /// Serves `/healthz`, `/readyz` and `/metrics` here. [`run`](Self::run) serves nothing without it.
    pub fn health_addr(mut self, address: SocketAddr) -> Self {
        self.settings.health = Address::Given(address);
        self
    }

    /// Runs as the whole program: it reads the arguments, sets up logging, logs in, and stops on
    /// SIGTERM or Ctrl-C.
    pub async fn cli(self) -> ExitCode {
        self.cli_with(|operator, (): ()| operator).await
    }

    /// Like [`cli`](Self::cli), with flags of your own for the `run` command.
    ///
    /// ```no_run
    /// # use operator_runtime::prelude::*;
    /// #[derive(clap::Args)]
    /// struct Flags {
    ///     /// The region to create databases in.
    ///     #[arg(long, default_value = "eu-west-1")]
    ///     region: String,
    /// }
    ///
    /// #[tokio::main]
    /// async fn main() -> ExitCode {
    ///     Operator::new("db.example.com").cli_with(|operator, flags: Flags| operator.state(flags)).await
    /// }
    /// ```
    pub async fn cli_with<Flags: clap::Args>(self, apply: impl FnOnce(Self, Flags) -> Self) -> ExitCode {
        cli::main(self, apply).await
    }

    /// Logs in as [`cli`](Self::cli) does, `on::login` included, and returns a client whose
    /// credentials stay fresh. kube's own client does not renew them after a 401.
    ///
    /// # Errors
    /// If the handlers are wrong, or there are no credentials.
    pub async fn connect(&self) -> Result<Client, Error> {
        Ok(self.log_in(&Blueprint::new(self)?, Environment::of_process()).await?.client())
    }

    /// Runs inside your program until `stop` completes. It touches no global state: logs go to your
    /// `tracing` subscriber.
    ///
    /// # Errors
    /// If the operator cannot start, or gives up on a watch.
    pub async fn run(self, client: Client, stop: impl Future<Output = ()>) -> Result<(), Error> {
        self.start(Connection::Given(client), stop).await
    }

    pub(crate) async fn start(
        mut self,
        connection: Connection,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.check_settings()?;
        let blueprint = Blueprint::new(&self)?;
        blueprint.check_states(&self.states)?;
        let crds = if self.settings.install_crds { manifests::crds(&self)? } else { Vec::new() };
        let health = Health::new();
        let _server = server::serve(&health, self.settings.health)?;
        let mut stop = std::pin::pin!(stop);
        let api = match connection {
            Connection::Given(client) => Api::new(client, None, &self.name),
            Connection::Found(environment) => tokio::select! {
                session = self.log_in(&blueprint, environment) => session.map(|session| Api::new(session.client(), Some(session), &self.name))?,
                () = &mut stop => return Ok(()),
            },
        };
        let engine = Engine::new(blueprint, self.settings, api, self.states, health);
        engine.settings.observer.iter().for_each(|observer| observer.attach(&engine));
        engine.run(crds, stop).await
    }

    pub(crate) async fn log_in(
        &self,
        blueprint: &Blueprint,
        environment: Environment,
    ) -> Result<Session, Error> {
        let login = blueprint
            .process_handlers(Attribute::Login)
            .next()
            .map(|function| Login::new(function, self.states.clone()));
        Session::open(Provider::new(environment, login, &self.name)).await
    }

    pub(crate) fn check_settings(&mut self) -> Result<(), Error> {
        let Settings { namespaces, concurrency, election, lease_duration, own_namespace, .. } =
            &mut self.settings;
        namespaces.sort();
        namespaces.dedup();
        if let Some(wrong) =
            namespaces.iter().chain(&*own_namespace).find(|namespace| !is_dns_label(namespace))
        {
            return Err(Error::Setup(format!(
                "{wrong:?} is not a namespace's name; give each name in full, or none for all"
            )));
        }
        if !(1..=MOST_WORKERS).contains(concurrency) {
            return Err(Error::Setup(format!(
                "the concurrency is {concurrency}; it must be from 1 to {MOST_WORKERS}"
            )));
        }
        if let Some(Mode::Shards(count)) = election.filter(|mode| !(1..=MOST_SHARDS).contains(&mode.shards()))
        {
            return Err(Error::Setup(format!(
                "there cannot be {count} shards; --shards must be from 1 to {MOST_SHARDS}"
            )));
        }
        if !LEASE_DURATIONS.contains(lease_duration) {
            return Err(Error::setup("--lease-duration must be from 2 seconds to an hour"));
        }
        if self.default_backoff.is_some_and(|first| first.as_millis() == 0) {
            return Err(Error::setup("the default back-off must be at least 1ms"));
        }
        if self.digest_key.as_ref().is_some_and(|key| key.len() < SHORTEST_DIGEST_KEY) {
            return Err(Error::Setup(format!(
                "the digest key is too short to be a secret; give at least {SHORTEST_DIGEST_KEY} random bytes"
            )));
        }
        Ok(())
    }
}

#[cfg(feature = "webhooks")]
impl Operator {
    /// Serves webhooks here. The default is port 9443, or that of [`webhook_url`](Self::webhook_url).
    pub fn webhook_addr(mut self, address: SocketAddr) -> Self {
        self.settings.webhooks.webhook_addr = Some(address);
        self
    }

    /// Makes this a local run: the API server calls `url`, through configurations that go on exit.
    pub fn webhook_url(mut self, url: impl Into<String>) -> Self {
        self.settings.webhooks.webhook_url = Some(url.into());
        self
    }

    /// Names the Service that leads to the webhooks, as `NAME` or `NAMESPACE/NAME`. The default is
    /// the operator's name with dashes for dots, in its own namespace.
    pub fn webhook_service(mut self, service: impl Into<String>) -> Self {
        self.settings.webhooks.webhook_service = Some(service.into());
        self
    }

    /// Reads `tls.crt`, `tls.key` and `ca.crt` from a folder, and again when they change.
    pub fn webhook_cert_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.webhooks.webhook_cert_dir = Some(folder.into());
        self
    }

    /// How long a self-issued certificate lasts. The default is 90 days.
    pub fn webhook_cert_lifetime(mut self, lifetime: Duration) -> Self {
        self.settings.webhooks.webhook_cert_lifetime = Some(lifetime);
        self
    }
}
