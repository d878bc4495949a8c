//! A running operator: what its tasks share, and the order in which they start and stop.

mod crds;
mod process;

use std::{
    pin::pin,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use operator_core::time::rounded;
use tokio::{sync::oneshot, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Error,
    client::{self, Api},
    cluster::{Poster, Watched},
    config::Config,
    election,
    error::broken,
    handler::States,
    health::Health,
    manifests,
    metrics::Metrics,
    ownership::Tenure,
    registry::Blueprint,
    store::Queue,
    testing::Observer,
    watch,
    webhook::Webhooks,
    worker,
};

/// Beyond the grace period, how long a shutdown waits for cancelled handlers and to release Leases.
const HANDOVER: Duration = Duration::from_secs(2);
const EVENTS_AT_EXIT: Duration = Duration::from_secs(2);

pub(crate) struct Engine {
    pub(crate) blueprint: Blueprint,
    pub(crate) config: Config,
    pub(crate) api: Api,
    pub(crate) states: States,
    pub(crate) queue: Queue,
    pub(crate) poster: Arc<Poster>,
    pub(crate) health: Arc<Health>,
    /// Our user name, once the server has said it.
    pub(crate) known_as: tokio::sync::watch::Sender<Option<String>>,
    /// No handler starts any more, and those that run are told.
    pub(crate) stopping: CancellationToken,
    pub(crate) tenure: Tenure,
    /// It has been said that objects carry kopf's marks.
    pub(crate) kopf_noticed: AtomicBool,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) observer: Option<Arc<Observer>>,
}

/// Ends the engine's tasks and frees what they held, even if `run` is dropped half-way.
struct Teardown(Arc<Engine>);

impl Drop for Teardown {
    fn drop(&mut self) {
        let engine = &self.0;
        engine.stopping.cancel();
        engine.tenure.terms().iter().for_each(|term| term.halt());
        engine.blueprint.resources.iter().for_each(|resource| resource.store.clear());
        engine.states.clear();
    }
}

impl Engine {
    pub(crate) fn new(
        blueprint: Blueprint,
        config: Config,
        api: Api,
        states: States,
        health: Arc<Health>,
        observer: Option<Arc<Observer>>,
    ) -> Arc<Self> {
        let poster = Arc::new(Poster::new(config.events));
        let (tenure, metrics) = (Tenure::new(config.election), api.metrics.clone());
        let (queue, known_as, stopping, kopf_noticed) = Default::default();
        let engine = Arc::new(Self {
            blueprint,
            config,
            api,
            states,
            queue,
            poster,
            health,
            known_as,
            stopping,
            tenure,
            kopf_noticed,
            metrics,
            observer,
        });
        let _ = engine.health.engine.set(Arc::downgrade(&engine));
        engine
    }

    /// Where its Leases and its webhooks' Service are.
    pub(crate) fn own_namespace(&self) -> &str {
        self.config.own_namespace.as_deref().unwrap_or(self.api.client().default_namespace())
    }

    /// Whether all that a resource's handlers read has been listed.
    pub(crate) fn is_ready_for(&self, watched: &Watched) -> bool {
        watched.depends_on.iter().all(|index| self.blueprint.resources[*index].is_complete())
    }

    pub(crate) async fn run(
        self: Arc<Self>,
        crds: Vec<manifests::Crd>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let _teardown = Teardown(self.clone());
        // First up and last down: a list, a startup handler or a handler's last write may need them.
        let mut webhooks = Webhooks::new(&self)?;
        let result = self.serve(&mut webhooks, crds, stop).await;
        self.stopping.cancel();
        webhooks.stop().await;
        result
    }

    async fn serve(
        self: &Arc<Self>,
        webhooks: &mut Webhooks,
        mut crds: Vec<manifests::Crd>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut stop = pin!(stop);
        // Each of these ends only with a reason to stop the operator.
        let mut services = JoinSet::new();
        services.spawn(
            self.with(|engine| async move { engine.health.supervise(engine.config.give_up_after).await }),
        );
        services.spawn(self.with(|engine| async move {
            forever(client::announce(&engine.api, &engine.known_as).await).await
        }));
        let (mut poster, closing) = (JoinSet::new(), CancellationToken::new());
        let closed = closing.clone();
        poster.spawn(self.with(|engine| async move {
            engine.poster.run(&engine.api, engine.blueprint.name.as_str(), &closed).await
        }));

        let mut terms = JoinSet::new();
        let start_up = async {
            webhooks.start(&mut crds).await?;
            crds::install(self, &crds).await?;
            process::start_up(self).await?;
            // Before the watches, or their first lists would be made in vain.
            let (begun, first_try) = oneshot::channel();
            terms.spawn(election::run(self.clone(), begun));
            let _ = first_try.await;
            Ok::<_, Error>(())
        };
        tokio::select! {
            started = start_up => started?,
            error = first_error(&mut services) => return Err(error),
            () = &mut stop => return Ok(()),
        }
        for (index, resource) in self.blueprint.resources.iter().enumerate() {
            self.health.watch(resource.id.to_string());
            services.spawn(watch::supervise(self.clone(), index));
        }
        services.spawn(self.with(|engine| async move { engine.queue.ring_alarms().await }));
        services.spawn(self.with(|engine| async move { process::answer_probes(engine).await }));
        let mut workers: JoinSet<()> =
            (0..self.config.concurrency).map(|_| worker::work(self.clone())).collect();
        self.health.started();
        let resources: Vec<_> =
            self.blueprint.resources.iter().map(|resource| resource.id.to_string()).collect();
        let namespaces = Some(self.config.namespaces.join(", ")).filter(|names| !names.is_empty());
        let (operator, namespaces) = (self.blueprint.name.as_str(), namespaces.as_deref().unwrap_or("all"));
        let watching = (!resources.is_empty()).then(|| resources.join(", "));
        tracing::info!(operator, watching, namespaces, "running");

        let result = tokio::select! {
            error = first_error(&mut services) => Err(error),
            Some(Err(panic)) = workers.join_next() => Err(broken(&panic)),
            Some(ended) = terms.join_next() => ended.unwrap_or_else(|panic| Err(broken(&panic))),
            () = stop => Ok(()),
        };
        self.wind_down(terms).await;
        workers.abort_all();
        // Not sooner: the handlers' last writes may have had to pass our own webhooks.
        self.health.webhooks.lock().serving = false;
        process::clean_up(self).await;
        closing.cancel();
        let _ = timeout(EVENTS_AT_EXIT, poster.join_all()).await;
        result
    }

    fn with<F>(self: &Arc<Self>, task: impl FnOnce(Arc<Self>) -> F) -> F {
        task(self.clone())
    }

    /// Lets running handlers end and their outcomes land, for as long as the grace period allows.
    async fn wind_down(&self, mut terms: JoinSet<Result<(), Error>>) {
        let grace = self.config.grace_period;
        tracing::info!("stopping; running handlers have {}", rounded(grace));
        self.health.starting("stopping".into());
        self.stopping.cancel();
        let _ = timeout(grace.saturating_add(HANDOVER), terms.join_next()).await;
        self.tenure.terms().iter().for_each(|term| term.halt());
    }
}

async fn forever(result: Result<(), Error>) -> Error {
    match result {
        Ok(()) => std::future::pending().await,
        Err(error) => error,
    }
}

async fn first_error(services: &mut JoinSet<Error>) -> Error {
    match services.join_next().await {
        Some(ended) => ended.unwrap_or_else(|panic| broken(&panic)),
        None => std::future::pending().await,
    }
}
