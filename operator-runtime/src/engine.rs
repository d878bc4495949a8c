//! A running operator: what its tasks share, and the order in which they start and stop.

use std::{pin::pin, sync::Arc, time::Duration};

use operator_core::time::rounded;
use tokio::{task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Error,
    api::Api,
    clock,
    events::Poster,
    execute::{self, process},
    extract::States,
    health::Health,
    login, manifests,
    operator::Settings,
    queue::Queue,
    registry::{Blueprint, Watched},
    store::Slot,
    watch,
    webhook::Webhooks,
};

/// How long a shutdown waits for writes that have failed and are being retried.
const LAST_WRITES: Duration = Duration::from_secs(5);
const EVENTS_AT_EXIT: Duration = Duration::from_secs(2);

pub(crate) struct Engine {
    pub(crate) blueprint: Blueprint,
    pub(crate) settings: Settings,
    pub(crate) api: Api,
    pub(crate) states: States,
    pub(crate) queue: Queue,
    pub(crate) poster: Arc<Poster>,
    pub(crate) health: Arc<Health>,
    /// Our user name, once the server has said it.
    pub(crate) known_as: tokio::sync::watch::Sender<Option<String>>,
    /// No handler starts any more, and those that run are told.
    pub(crate) stopping: CancellationToken,
    /// The grace period is over.
    halted: CancellationToken,
    daemons: TaskTracker,
}

/// Ends the engine's tasks and frees what they held, even if `run` is dropped half-way.
struct Teardown(Arc<Engine>);

impl Drop for Teardown {
    fn drop(&mut self) {
        let engine = &self.0;
        engine.stopping.cancel();
        engine.halted.cancel();
        engine.blueprint.resources.iter().for_each(|resource| resource.store.clear());
        engine.states.clear();
    }
}

impl Engine {
    pub(crate) fn new(
        blueprint: Blueprint,
        settings: Settings,
        api: Api,
        states: States,
        health: Arc<Health>,
    ) -> Arc<Self> {
        let poster = Arc::new(Poster::new(settings.events));
        let (queue, known_as, stopping, halted, daemons) = Default::default();
        Arc::new(Self {
            blueprint,
            settings,
            api,
            states,
            queue,
            poster,
            health,
            known_as,
            stopping,
            halted,
            daemons,
        })
    }

    /// Whether all that a resource's handlers read has been listed.
    pub(crate) fn is_ready_for(&self, watched: &Watched) -> bool {
        watched.depends_on.iter().all(|index| self.blueprint.resources[*index].is_complete())
    }

    pub(crate) fn spawn_daemon(&self, daemon: impl Future<Output = ()> + Send + 'static) {
        self.daemons.spawn(self.halted.clone().run_until_cancelled_owned(daemon));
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
            self.with(|engine| async move { engine.health.supervise(engine.settings.give_up_after).await }),
        );
        services.spawn(self.with(|engine| async move {
            forever(login::announce(&engine.api, &engine.known_as).await).await
        }));
        let (mut poster, closing) = (JoinSet::new(), CancellationToken::new());
        let closed = closing.clone();
        poster.spawn(self.with(|engine| async move {
            engine.poster.run(&engine.api, engine.blueprint.name.as_str(), &closed).await
        }));

        let start_up = async {
            webhooks.start(&mut crds).await?;
            manifests::install(self, &crds).await?;
            process::start_up(self).await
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
            (0..self.settings.concurrency).map(|_| execute::work(self.clone())).collect();
        self.health.started();
        let resources: Vec<_> =
            self.blueprint.resources.iter().map(|resource| resource.id.to_string()).collect();
        let namespaces = Some(self.settings.namespaces.join(", ")).filter(|names| !names.is_empty());
        let (operator, namespaces) = (self.blueprint.name.as_str(), namespaces.as_deref().unwrap_or("all"));
        let watching = (!resources.is_empty()).then(|| resources.join(", "));
        tracing::info!(operator, watching, namespaces, "running");

        let result = tokio::select! {
            error = first_error(&mut services) => Err(error),
            Some(Err(panic)) = workers.join_next() => Err(broken(&panic)),
            () = stop => Ok(()),
        };
        self.wind_down(workers).await;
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

    async fn until_no_slot(&self, is_busy: impl Fn(&Slot) -> bool) {
        let handled = || self.blueprint.resources.iter().filter(|resource| resource.is_handled());
        while handled().any(|resource| resource.store.slots(None).iter().any(|slot| is_busy(slot))) {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }

    /// Lets running handlers end and their outcomes land, for as long as the grace period allows.
    async fn wind_down(&self, mut workers: JoinSet<()>) {
        let grace = self.settings.grace_period;
        tracing::info!("stopping; running handlers have {}", rounded(grace));
        self.health.starting("stopping".into());
        self.stopping.cancel();
        self.daemons.close();
        let drained = async {
            // The workers stay for this, to write what the daemons leave.
            self.daemons.wait().await;
            self.until_no_slot(|slot| slot.is_running()).await;
            let limit = clock::now() + LAST_WRITES;
            let _ = timeout(
                LAST_WRITES,
                self.until_no_slot(|slot| slot.is_running() || slot.writes_before(limit)),
            )
            .await;
            self.queue.close();
            while workers.join_next().await.is_some() {}
        };
        if timeout(grace, drained).await.is_err() {
            tracing::warn!("cancelling the handlers that still run; they run again after a restart");
        }
        self.halted.cancel();
        workers.abort_all();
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

/// To go on without one of our own tasks would be to go deaf.
fn broken(panic: &tokio::task::JoinError) -> Error {
    Error::GaveUp(format!("giving up after a bug in operator-runtime: {panic}"))
}
