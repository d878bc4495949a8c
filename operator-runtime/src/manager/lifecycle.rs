//! Starts the tasks of an operator that has logged in, and stops them at shutdown, both in a fixed
//! order.
//!
//! The operator goes through these stages:
//!
//! 1. **Starting.** It checks that it may use Leases, serves its webhooks, installs its CRDs, runs
//!    the `on::startup` handlers and makes a first attempt at the Leases. A request to stop or an
//!    error ends it at once, since no object has been handled yet.
//! 2. **Running.** The watches fill the queue, and the workers handle the objects. This lasts until
//!    a request to stop, or until a task ends with an error.
//! 3. **Stopping.** No new handler starts. Running handlers get the grace period, their results are
//!    written, and the Leases are released. Then the `on::cleanup` handlers run, and the last
//!    Events are posted.
//!
//! The webhooks start first and stop last, because a list, a startup handler or a handler's last
//! write may make the API server call them.

use std::{pin::pin, sync::Arc, time::Duration};

use operator_core::{client, time::rounded};
use tokio::{sync::oneshot, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{crds, leftover_webhooks, process, sources, unmarked};
use crate::{
    Error, clock, cluster::Cluster, commands::manifests::Crd, election, handler::Env, pacer,
    registry::Registry, watch, webhook::Webhooks, worker,
};

/// Extra time after the grace period, for cancelled handlers to end and Leases to be released.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the Events that are still queued at shutdown get to be posted.
const LAST_EVENTS_TIMEOUT: Duration = Duration::from_secs(2);

/// Tasks that run for as long as the operator does. Such a task returns only with an error, and
/// that error stops the operator. Dropping the set aborts its tasks.
type Services = JoinSet<Error>;

/// The task that acquires and renews the Leases. At shutdown, it waits for the running handlers,
/// releases the Leases and returns. The one task is in a `JoinSet`, because dropping a `JoinSet`
/// aborts its tasks.
type Election = JoinSet<Result<(), Error>>;

/// Takes an operator that has logged in through the three stages.
pub(super) struct Manager {
    pub(super) env: Env,
    pub(super) registry: Arc<Registry>,
    /// Whether the operator has logged in from outside the cluster, as on a developer's machine.
    pub(super) is_local: bool,
}

/// Ends the tasks and frees their memory, even if the future of `run` is dropped half-way.
impl Drop for Manager {
    fn drop(&mut self) {
        let cluster = &self.env.cluster;
        cluster.stopping.cancel();
        cancel_running_handlers(cluster);
        for resource in &cluster.resources {
            resource.store.clear();
        }
        self.env.states.clear();
    }
}

impl Manager {
    /// Goes through all stages. `crds` are those to install, and `stop` is the request to stop.
    pub(super) async fn run(
        &self,
        crds: Vec<Crd>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut webhooks = Webhooks::new(&self.env, &self.registry)?;
        let result = self.run_stages(&mut webhooks, crds, stop).await;
        self.env.cluster.stopping.cancel();
        webhooks.stop().await;
        result
    }

    async fn run_stages(
        &self,
        webhooks: &mut Webhooks,
        crds: Vec<Crd>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut stop = pin!(stop);
        let Self { env, registry, .. } = self;
        let cluster = &env.cluster;

        // Starting.
        let mut services = Services::new();
        services.spawn(supervise_health(cluster.clone()));
        services.spawn(follow_wall_clock(cluster.clone()));
        services.spawn(announce_user(cluster.clone()));
        let event_poster = EventPoster::spawn(cluster.clone());
        let mut election = Election::new();
        tokio::select! {
            started = self.start(webhooks, crds, &mut election) => started?,
            error = first_error(&mut services) => return Err(error),
            () = &mut stop => return Ok(()),
        }

        // Running.
        self.spawn_services(&mut services);
        let mut workers = JoinSet::new();
        workers.spawn(worker::run(env.clone(), registry.clone()));
        let mut source_handlers = JoinSet::new();
        source_handlers.spawn(sources::run(env.clone(), registry.clone()));
        cluster.health.end_start_up();
        log_running(cluster);
        let result = tokio::select! {
            error = first_error(&mut services) => Err(error),
            Some(Ok(panic) | Err(panic)) = workers.join_next() => Err(Error::Panicked(panic)),
            Some(ended) = election.join_next() => {
                ended.unwrap_or_else(|panic| Err(Error::Panicked(panic)))
            }
            () = stop => Ok(()),
        };

        // Stopping.
        stop_handlers(cluster, election).await;
        workers.abort_all();
        // The `on::source` handlers have been told to stop, and get at most the grace period.
        source_handlers.join_all().await;
        // The webhooks have reported ready until now, which kept this pod in their Service for the
        // handlers' last writes.
        cluster.health.webhooks.lock().serving = false;
        process::clean_up(env, registry).await;
        event_poster.finish().await;
        result
    }

    /// The steps that must succeed before any object is handled.
    async fn start(
        &self,
        webhooks: &mut Webhooks,
        mut crds: Vec<Crd>,
        election: &mut Election,
    ) -> Result<(), Error> {
        let cluster = &self.env.cluster;
        election::check_permissions(cluster).await?;
        // This also writes the conversion webhook's address into `crds`.
        webhooks.start(&mut crds).await?;
        crds::install(cluster, &crds).await?;
        process::start_up(&self.env, &self.registry).await?;
        // A watch lists again when this replica gains a Lease. So the first attempt at the Leases
        // comes before the watches, whose first lists would otherwise be wasted.
        let (first_attempt_sender, first_attempt) = oneshot::channel();
        election.spawn(election::run(cluster.clone(), first_attempt_sender));
        // If the election has ended instead, the running stage reports its error.
        let _ = first_attempt.await;
        Ok(())
    }

    /// Spawns the watches, and the other tasks that the workers depend on.
    fn spawn_services(&self, services: &mut Services) {
        let Self { env, registry, .. } = self;
        let cluster = &env.cluster;
        for resource in &cluster.resources {
            cluster.health.register_watch(resource.label.clone());
            services.spawn(watch::supervise(env.clone(), registry.clone(), resource.index));
            // A handler has a limiter only if its attribute sets a limit, such as `rate`.
            for limiter in resource.limiters.iter().flatten() {
                let limiter = limiter.clone();
                let cluster = cluster.clone();
                services.spawn(async move { limiter.run(&cluster.queue).await });
            }
        }
        services.spawn(requeue_delayed_objects(cluster.clone()));
        services.spawn(process::run_probe_handlers(env.clone(), registry.clone()));
        services.spawn(warn_of_likely_mistakes(cluster.clone(), registry.clone()));
        services.spawn(remove_leftover_webhooks(cluster.clone(), registry.clone()));
        if cluster.may_pace() {
            services.spawn(pacer::run(cluster.clone()));
        }
        if self.is_local {
            services.spawn(warn_of_deployed_replicas(cluster.clone()));
        }
    }
}

/// Checks the health of the watches. Returns when a watch has kept failing for as long as
/// `give_up_after` allows.
async fn supervise_health(cluster: Arc<Cluster>) -> Error {
    cluster.health.supervise(cluster.config.give_up_after).await
}

/// Logs which user the server takes the operator for. Returns if the server rejects the login.
async fn announce_user(cluster: Arc<Cluster>) -> Error {
    match client::announce(&cluster.api, &cluster.known_as).await {
        Ok(()) => std::future::pending().await,
        Err(why) => Error::Credentials(why.0),
    }
}

/// Wakes all waiting objects whenever the system's clock jumps. An object that waits for a cron
/// tick at 03:00 is queued with a fixed delay, which is wrong once the clock has been set forward
/// or back. It never returns.
async fn follow_wall_clock(cluster: Arc<Cluster>) -> Error {
    let mut skew = clock::skew();
    loop {
        skew = clock::next_jump(skew).await;
        tracing::info!("the system's clock has jumped to {}", clock::wall());
        cluster.queue.wake_all_delayed();
    }
}

/// Puts each object back into the queue when its retry or its timer is due. It never returns.
async fn requeue_delayed_objects(cluster: Arc<Cluster>) -> Error {
    cluster.queue.requeue_delayed().await
}

/// Warns once of a CRD that is out of date, of a field that a handler names and the schema lacks,
/// and of children that a kopf operator has left. It never returns, since a service that returns
/// stops the operator.
async fn warn_of_likely_mistakes(cluster: Arc<Cluster>, registry: Arc<Registry>) -> Error {
    crds::warn_of_stale(&cluster).await;
    for warning in registry.unknown_fields(&cluster.api, &cluster.config).await {
        tracing::warn!("{warning}");
    }
    unmarked::warn(&cluster).await;
    std::future::pending().await
}

/// Deletes the webhook configurations that only an earlier release answered. It never returns.
async fn remove_leftover_webhooks(cluster: Arc<Cluster>, registry: Arc<Registry>) -> Error {
    leftover_webhooks::remove(&cluster, &registry).await;
    std::future::pending().await
}

/// Warns a developer whose local run handles the same objects as deployed replicas do. It never
/// returns.
async fn warn_of_deployed_replicas(cluster: Arc<Cluster>) -> Error {
    election::deployed::warn(&cluster).await;
    std::future::pending().await
}

/// Waits until a service ends, and returns its error.
async fn first_error(services: &mut Services) -> Error {
    match services.join_next().await {
        Some(Ok(error)) => error,
        Some(Err(panic)) => Error::Panicked(panic),
        None => std::future::pending().await,
    }
}

fn log_running(cluster: &Cluster) {
    let operator = cluster.name.as_str();
    let namespaces = cluster.config.namespaces.to_string();
    let resources: Vec<_> =
        cluster.resources.iter().map(|resource| resource.label.clone()).collect();
    // An operator that has only webhooks watches nothing, and its line has no such field.
    let watching = if resources.is_empty() { None } else { Some(resources.join(", ")) };
    tracing::info!(operator, watching, namespaces, "running");
}

/// Lets no new handler start. Then waits, up to the grace period, until the running handlers have
/// ended, their results are written and the Leases are released. Handlers that are still running
/// then are cancelled.
async fn stop_handlers(cluster: &Cluster, mut election: Election) {
    let grace = cluster.config.grace_period;
    tracing::info!("stopping; running handlers have {}", rounded(grace));
    // From here on, `/readyz` fails with this reason.
    cluster.health.set_not_ready("stopping".into());
    cluster.stopping.cancel();
    // The election task returns once the handlers have ended and the Leases are released.
    let _ = timeout(grace.saturating_add(HANDOVER_TIMEOUT), election.join_next()).await;
    cancel_running_handlers(cluster);
}

/// Cancels every handler that is still running. Each handler runs under one of the Leases that this
/// replica holds, and halting that Lease cancels the handler. An operator with no election has one
/// such Lease, in memory.
fn cancel_running_handlers(cluster: &Cluster) {
    for lease in cluster.ownership.leases().iter() {
        lease.halt();
    }
}

/// The task that posts the operator's Kubernetes Events. Dropping it aborts the task.
struct EventPoster {
    task: JoinSet<()>,
    /// Tells the task to post what is queued, and then to return.
    closing: CancellationToken,
}

impl EventPoster {
    fn spawn(cluster: Arc<Cluster>) -> Self {
        let closing = CancellationToken::new();
        let closed = closing.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            cluster.recorder.run(&cluster.api, cluster.name.as_str(), &closed).await;
        });
        Self { task, closing }
    }

    async fn finish(self) {
        self.closing.cancel();
        let _ = timeout(LAST_EVENTS_TIMEOUT, self.task.join_all()).await;
    }
}
