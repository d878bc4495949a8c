//! A running operator: what its tasks share, and the order in which they start and stop.

mod crds;
mod process;
mod sources;
mod unmarked;

use std::{pin::pin, sync::Arc, time::Duration};

use kube::Client;
use operator_core::{
    client::{self, Api, Session, auth::Environment},
    time::rounded,
};
use tokio::{sync::oneshot, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Error,
    cluster::Cluster,
    commands::manifests,
    config::Config,
    election,
    handler::{CallHook, Env, States},
    health::Health,
    login,
    metrics::Metrics,
    net::in_a_pod,
    registry::Registry,
    server, watch,
    webhook::Webhooks,
    worker,
};
use futures::future::BoxFuture;

/// Extra time after the grace period, for cancelled handlers to end and Leases to be released.
const HANDOVER: Duration = Duration::from_secs(2);
const EVENTS_AT_EXIT: Duration = Duration::from_secs(2);

/// How the operator gets its client.
pub(crate) enum Connection {
    Given(Client),
    Found(Environment),
    /// From the testkit's kubeconfig. An `on::login` handler is not called, because its credentials
    /// may be for a real cluster.
    #[cfg(feature = "testkit")]
    Test(Environment),
}

/// Lets the testkit see inside a running operator.
#[derive(Default)]
pub(crate) struct Hooks {
    pub(crate) on_call: Option<CallHook>,
    pub(crate) on_start: Option<StartHook>,
}

type StartHook = Box<dyn FnOnce(&Arc<Cluster>, &Registry) + Send + Sync>;

/// Runs an operator until `stop` completes.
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
    config.check()?;
    let registry = Registry::new(&config)?;
    registry.check_states(&states)?;
    #[cfg(feature = "metrics")]
    (config.metrics.check(|id| registry.specs().any(|spec| spec.id == *id && spec.is_handled())))
        .map_err(Error::Setup)?;
    let crds = if config.install_crds { manifests::crds(&config)? } else { Vec::new() };
    let health = Health::new();
    let server = server::serve(&health, config.health)?;
    let mut stop = pin!(stop);
    let is_local = matches!(connection, Connection::Found(_)) && !in_a_pod();
    let session = match connection {
        Connection::Given(client) => Session::from_client(client),
        #[cfg(feature = "testkit")]
        Connection::Test(environment) => login::open_session(&registry, environment, None).await?,
        Connection::Found(environment) => tokio::select! {
            session = login::log_in(&registry, &states, environment) => session?,
            () = &mut stop => return Ok(()),
        },
    };
    let metrics = Arc::new(Metrics::default());
    let api = Api::new(session, &config.name).observed_by(metrics.clone());
    if config.take_over {
        tokio::select! {
            joined = election::deployed::join(&api, &registry.name, &mut config) => joined?,
            () = &mut stop => return Ok(()),
        }
    }
    for function in registry.functions() {
        metrics.register(&function.labels);
    }
    for spec in registry.specs().filter(|spec| spec.is_handled()) {
        metrics.register_wakes(&spec.label);
    }
    let (resources, indexes) = (registry.resources(), registry.indexes());
    let cluster = Arc::new(Cluster::new(
        registry.name.clone(),
        config,
        api,
        metrics,
        resources,
        indexes,
        health,
    ));
    if let Some(server) = &server {
        server.attach(&cluster);
    }
    if let Some(on_start) = hooks.on_start {
        on_start(&cluster, &registry);
    }
    let env = Env { cluster, states, on_call: hooks.on_call };
    Manager { env, registry: Arc::new(registry), is_local }.run(crds, stop).await
}

struct Manager {
    env: Env,
    registry: Arc<Registry>,
    /// Whether it was started from a command line outside the cluster.
    is_local: bool,
}

/// Ends the tasks and frees what they held, even if `run` is dropped half-way.
impl Drop for Manager {
    fn drop(&mut self) {
        let cluster = &self.env.cluster;
        cluster.stopping.cancel();
        cluster.ownership.leases().iter().for_each(|lease| lease.halt());
        cluster.resources.iter().for_each(|resource| resource.store.clear());
        self.env.states.clear();
    }
}

impl Manager {
    async fn run(
        &self,
        crds: Vec<manifests::Crd>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        // Webhooks start first and stop last: a list, a startup handler or a handler's last write
        // may call them.
        let mut webhooks = Webhooks::new(&self.env, &self.registry)?;
        let result = self.serve(&mut webhooks, crds, stop).await;
        self.env.cluster.stopping.cancel();
        webhooks.stop().await;
        result
    }

    async fn serve(
        &self,
        webhooks: &mut Webhooks,
        mut crds: Vec<manifests::Crd>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut stop = pin!(stop);
        let Self { env, registry, .. } = self;
        let cluster = &env.cluster;
        // These tasks return only on a fatal error.
        let mut services = JoinSet::new();
        services.spawn(self.with(|cluster| async move {
            cluster.health.supervise(cluster.config.give_up_after).await
        }));
        services.spawn(self.with(|cluster| async move {
            match client::announce(&cluster.api, &cluster.known_as).await {
                Ok(()) => std::future::pending().await,
                Err(why) => Error::Credentials(why.0),
            }
        }));
        let (mut recorder, closing) = (JoinSet::new(), CancellationToken::new());
        let closed = closing.clone();
        recorder.spawn(self.with(|cluster| async move {
            cluster.recorder.run(&cluster.api, cluster.name.as_str(), &closed).await
        }));

        let mut leases = JoinSet::new();
        let start_up = async {
            webhooks.start(&mut crds).await?;
            crds::install(cluster, &crds).await?;
            process::start_up(env, registry).await?;
            // Try for the Leases before starting the watches, or their first lists would be wasted.
            let (begun, first_try) = oneshot::channel();
            leases.spawn(election::run(cluster.clone(), begun));
            let _ = first_try.await;
            Ok::<_, Error>(())
        };
        tokio::select! {
            started = start_up => started?,
            error = first_error(&mut services) => return Err(error),
            () = &mut stop => return Ok(()),
        }
        for resource in &cluster.resources {
            cluster.health.watch(resource.label.clone());
            services.spawn(watch::supervise(env.clone(), registry.clone(), resource.index));
            for limiter in resource.limiters.iter().flatten() {
                let limiter = limiter.clone();
                services
                    .spawn(self.with(|cluster| async move { limiter.run(&cluster.queue).await }));
            }
        }
        services.spawn(self.with(|cluster| async move { cluster.queue.requeue_delayed().await }));
        services.spawn(process::answer_probes(env.clone(), registry.clone()));
        let functions = registry.clone();
        services.spawn(self.with(|cluster| async move {
            for warning in functions.unknown_fields(&cluster.api, &cluster.config).await {
                tracing::warn!("{warning}");
            }
            unmarked::warn(cluster).await;
            std::future::pending().await
        }));
        if self.is_local {
            services.spawn(self.with(|cluster| async move {
                election::deployed::warn(&cluster).await;
                std::future::pending().await
            }));
        }
        let mut workers: JoinSet<()> = (0..cluster.config.concurrency)
            .map(|_| worker::work(env.clone(), registry.clone()))
            .collect();
        let sources: JoinSet<()> =
            [sources::run(env.clone(), registry.clone())].into_iter().collect();
        cluster.health.started();
        let resources: Vec<_> =
            cluster.resources.iter().map(|resource| resource.label.clone()).collect();
        let (operator, namespaces) = (cluster.name.as_str(), cluster.config.namespaces.to_string());
        let watching = (!resources.is_empty()).then(|| resources.join(", "));
        tracing::info!(operator, watching, namespaces, "running");

        let result = tokio::select! {
            error = first_error(&mut services) => Err(error),
            Some(Err(panic)) = workers.join_next() => Err(Error::Panicked(panic)),
            Some(ended) = leases.join_next() => {
                ended.unwrap_or_else(|panic| Err(Error::Panicked(panic)))
            }
            () = stop => Ok(()),
        };
        self.wind_down(leases).await;
        workers.abort_all();
        sources.join_all().await;
        // Stay ready until now, since the handlers' last writes may go through our own webhooks.
        cluster.health.webhooks.lock().serving = false;
        process::clean_up(env, registry).await;
        closing.cancel();
        let _ = timeout(EVENTS_AT_EXIT, recorder.join_all()).await;
        result
    }

    fn with<F>(&self, task: impl FnOnce(Arc<Cluster>) -> F) -> F {
        task(self.env.cluster.clone())
    }

    /// Waits, up to the grace period, for running handlers to end and their results to be written.
    async fn wind_down(&self, mut leases: JoinSet<Result<(), Error>>) {
        let grace = self.env.cluster.config.grace_period;
        tracing::info!("stopping; running handlers have {}", rounded(grace));
        self.env.cluster.health.starting("stopping".into());
        self.env.cluster.stopping.cancel();
        let _ = timeout(grace.saturating_add(HANDOVER), leases.join_next()).await;
        self.env.cluster.ownership.leases().iter().for_each(|lease| lease.halt());
    }
}

async fn first_error(services: &mut JoinSet<Error>) -> Error {
    match services.join_next().await {
        Some(ended) => ended.unwrap_or_else(Error::Panicked),
        None => std::future::pending().await,
    }
}
