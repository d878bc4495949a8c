//! Runs an operator from its start to its shutdown.
//!
//! This file checks the settings, logs in, and builds the [`Cluster`], which is the state that all
//! of the operator's tasks share. `lifecycle` then starts and stops those tasks in order.
//!
//! A mistake in the handlers or the settings is reported before any request is sent. The health
//! server starts before the login, so that the kubelet's probes are answered even if the login is
//! slow. A request to stop is obeyed at every stage, including the login.

mod crds;
mod leftover_webhooks;
mod lifecycle;
mod process;
mod sources;
mod unmarked;

use std::{pin::pin, sync::Arc};

use futures::future::BoxFuture;
use kube::Client;
use operator_core::client::{Api, Session, auth::Environment};
use tokio_util::sync::CancellationToken;

use self::lifecycle::Manager;
use crate::{
    Error,
    cluster::{Cluster, View},
    commands::manifests,
    config::Config,
    election,
    handler::{CallHook, Env, States},
    health::Health,
    login,
    metrics::Metrics,
    net::in_a_pod,
    registry::Registry,
    server,
};

/// How the operator gets its client.
pub(crate) enum Connection {
    /// The program has built a client itself.
    Given(Client),
    /// The operator logs in, with an `on::login` handler, a kubeconfig or its pod's ServiceAccount.
    LogIn(Environment),
    /// The operator logs in with the testkit's kubeconfig. An `on::login` handler is not called,
    /// because its credentials may be for a real cluster.
    #[cfg(feature = "testkit")]
    Test(Environment),
}

impl Connection {
    /// Whether the operator runs in a pod. A test does not count, even if a CI job runs it in one.
    fn is_deployed(&self) -> bool {
        match self {
            Self::Given(_) | Self::LogIn(_) => in_a_pod(),
            #[cfg(feature = "testkit")]
            Self::Test(_) => false,
        }
    }
}

/// Lets the testkit see inside a running operator.
#[derive(Default)]
pub(crate) struct Hooks {
    /// This is called after each call of a handler, with its outcome.
    pub(crate) on_call: Option<CallHook>,
    /// This is called once, after the login and before any task starts.
    pub(crate) on_start: Option<StartHook>,
}

type StartHook = Box<dyn FnOnce(&Arc<Cluster>, &Registry) + Send + Sync>;

/// Runs an operator until `stop` is cancelled, or until an error ends it.
///
/// The future is boxed here, so that its code is compiled once, and not again in the user's crate.
pub(crate) fn run(
    config: Config,
    states: States,
    hooks: Hooks,
    connection: Connection,
    stop: CancellationToken,
) -> BoxFuture<'static, Result<(), Error>> {
    Box::pin(log_in_and_run(config, states, hooks, connection, stop.cancelled_owned()))
}

async fn log_in_and_run(
    mut config: Config,
    states: States,
    hooks: Hooks,
    connection: Connection,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    if connection.is_deployed() {
        config.assume_a_pod();
    }
    let registry = checked_registry(&mut config, &states)?;
    let crds = if config.install_crds { manifests::crds(&config)? } else { Vec::new() };
    let health = Health::new();
    let server = server::serve(&health, config.health)?;

    let mut stop = pin!(stop);
    let is_local = matches!(connection, Connection::LogIn(_)) && !in_a_pod();
    let session = match connection {
        Connection::Given(client) => Session::from_client(client),
        #[cfg(feature = "testkit")]
        Connection::Test(environment) => login::open_session(&registry, environment, None).await?,
        Connection::LogIn(environment) => tokio::select! {
            session = login::log_in(&registry, &states, environment) => session?,
            () = &mut stop => return Ok(()),
        },
    };
    let metrics = Arc::new(Metrics::default());
    let api = Api::new(session, &config.name).observed_by(metrics.clone());
    tokio::select! {
        checked = avoid_clash_with_deployed(&api, &registry, &mut config, is_local) => checked?,
        () = &mut stop => return Ok(()),
    }

    register_series(&metrics, &registry);
    let name = registry.name.clone();
    let resources = registry.resources();
    let indexes = registry.indexes();
    let cluster = Arc::new(Cluster::new(name, config, api, metrics, resources, indexes, health));
    if let Some(server) = &server {
        server.attach(&cluster);
    }
    if let Some(on_start) = hooks.on_start {
        on_start(&cluster, &registry);
    }
    let env = Env { cluster, states, on_call: hooks.on_call };
    Manager { env, registry: Arc::new(registry), is_local }.run(crds, stop).await
}

/// Keeps a run on a developer's machine from handling objects at the same time as deployed
/// replicas. With `--take-over`, the run joins the replicas' election. Otherwise it is refused
/// while such replicas run, unless the user has turned the election off.
async fn avoid_clash_with_deployed(
    api: &Api,
    registry: &Registry,
    config: &mut Config,
    is_local: bool,
) -> Result<(), Error> {
    let is_election_turned_off = config.election.is_none() && !config.election_is_default;
    if config.take_over {
        election::deployed::join(api, &registry.name, config).await
    } else if is_local && !is_election_turned_off {
        election::deployed::check_not_running(api, &registry.name, config).await
    } else {
        Ok(())
    }
}

/// Makes every check that needs no cluster, puts the namespaces of `config` into their standard
/// form, and returns the handlers.
fn checked_registry(config: &mut Config, states: &States) -> Result<Registry, Error> {
    config.check()?;
    let registry = Registry::new(config)?;
    registry.check_states(states)?;
    #[cfg(feature = "metrics")]
    config.metrics.check(|resource| is_handled(&registry, resource)).map_err(Error::Setup)?;
    Ok(registry)
}

/// Whether the resource has a handler. `Operator::gauge` is allowed only for such a resource.
#[cfg(feature = "metrics")]
fn is_handled(registry: &Registry, resource: &operator_core::resource::ResourceId) -> bool {
    registry.specs().any(|spec| spec.id == *resource && spec.is_handled())
}

/// Creates the series of each handler, handled resource and kind of child, so that a scrape has
/// them at zero before anything has happened.
fn register_series(metrics: &Metrics, registry: &Registry) {
    for function in registry.functions() {
        metrics.register(&function.labels);
    }
    for spec in registry.specs().filter(|spec| spec.is_handled()) {
        metrics.register_wakes(&spec.label);
    }
    for spec in registry.specs().filter(|spec| spec.is_child_kind()) {
        metrics.register_children(&spec.id.to_string());
    }
    if registry.specs().any(|spec| spec.view == View::Members) {
        metrics.register_members();
    }
}
