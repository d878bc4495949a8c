//! Keeps each resource's store up to date, and decides when to relist, as after a 410 Gone. A watch
//! never ends silently: it is live, or it is retrying and reported as failing.

mod ingest;
mod list;
mod namespaces;
mod once;
mod references;
mod related;
mod stream;

use operator_core::{
    backoff::Backoff,
    client::{Discovered, discover, is_served, other_version},
    failure::{Cause, Failure, Policy},
    time::Time,
};
use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};
use tokio::{sync::SemaphorePermit, time::sleep};

use self::{namespaces::Shared, stream::Ended};
use crate::{
    Error,
    clock::{self, LocalSeq},
    cluster::{Cluster, Resource, View},
    handler::Env,
    health::WatchHealth,
    registry::Registry,
    store::{Presence, ResourceIndex},
};

pub(crate) use self::once::list_once;

const CRD_POLL: Duration = Duration::from_secs(2);
/// The poll interval when RBAC allows `list` but not `watch`, or a list has no `resourceVersion`.
const POLL_WITHOUT_WATCH: Duration = Duration::from_secs(10);

/// Follows one resource. It returns only if the resource can never be watched.
pub(crate) async fn supervise(env: Env, registry: Arc<Registry>, index: ResourceIndex) -> Error {
    let cluster = &*env.cluster;
    let resource = &cluster.resources[index];
    let health = cluster.health.watch(resource.label.clone());
    let mut failures = 0;
    loop {
        let served = match discover(&cluster.api, &resource.id).await {
            Ok(Discovered::Served(served)) if served.watchable => resource.set_served(served),
            Ok(Discovered::Served(_)) => {
                let why = format!(
                    "{} cannot be watched, so it cannot have handlers or a cache",
                    resource.id
                );
                return Error::Setup(why);
            }
            Ok(Discovered::Missing(why))
                if !resource.id.could_be_custom() && !resource.optional =>
            {
                return Error::Setup(format!("cannot watch {}: {why}", resource.id));
            }
            Ok(Discovered::Missing(why)) => {
                match on_missing(cluster, resource, &health, why).await {
                    Ok(()) => sleep(CRD_POLL).await,
                    Err(failure) => pause(&health, &failure, &mut failures).await,
                }
                continue;
            }
            Err(failure) => {
                pause(&health, &failure, &mut failures).await;
                continue;
            }
        };
        let failure =
            match namespaces::follow(&env, &registry, resource, served.namespaced, &health).await {
                Ok(failure) => failure,
                Err(error) => return error,
            };
        // Discovery may lag behind a CRD's removal, and keep naming what is no longer served.
        if is_served(&cluster.api, &resource.id).await {
            pause(&health, &failure, &mut failures).await;
        }
    }
}

/// A resource whose CRD is not installed counts as empty. One that is served in another version has
/// objects that we cannot see, so its readers wait: with an empty cache, `sync` would prune.
async fn on_missing(
    cluster: &Cluster,
    resource: &Resource,
    health: &WatchHealth,
    why: String,
) -> Result<(), Failure> {
    let is_read = !resource.optional
        || resource.is_cached()
        || resource.view == View::References
        || !resource.index_filters.is_empty();
    let served_as = if is_read { other_version(&cluster.api, &resource.id).await? } else { None };
    resource.set_missing(true);
    if let Some(version) = served_as {
        health.waiting(format!(
            "{why}; it is served as {version}, so the handlers that read it wait"
        ));
        resource.lists.mark_unserved(false, &cluster.queue);
        resource.store.suspend(Presence::Suspended);
        return Ok(());
    }
    if resource.optional {
        health.absent()
    } else {
        health.waiting(why)
    }
    // No version may be served while the objects still exist. Only a list can say that they are
    // gone.
    resource.store.suspend(Presence::NotFound);
    resource.lists.mark_unserved(true, &cluster.queue);
    Ok(())
}

async fn pause(health: &WatchHealth, failure: &Failure, failures: &mut u32) {
    *failures = failures.saturating_add(1);
    let backoff = Backoff::CONNECTION.delay(*failures, fastrand::u64(..));
    let wait = backoff.max(failure.retry_after().unwrap_or_default());
    health.failing(failure, wait);
    sleep(wait).await;
}

/// The list and the watch of one resource, in one namespace or in all.
struct Reflector<'a> {
    env: &'a Env,
    registry: &'a Registry,
    cluster: &'a Cluster,
    resource: &'a Resource,
    shared: &'a Shared,
    namespace: Option<String>,
    /// The `resourceVersion` at which the watch resumes; `None` forces a list.
    position: Option<String>,
    /// When the last complete list was requested, and when it ended.
    asked: Option<LocalSeq>,
    listed_at: Option<Time>,
}

impl<'a> Reflector<'a> {
    fn new(
        env: &'a Env,
        registry: &'a Registry,
        resource: &'a Resource,
        shared: &'a Shared,
        namespace: Option<String>,
    ) -> Self {
        let cluster = &env.cluster;
        Self {
            env,
            registry,
            cluster,
            resource,
            shared,
            namespace,
            position: None,
            asked: None,
            listed_at: None,
        }
    }

    fn collection(&self) -> String {
        self.resource.id.collection_path(self.namespace.as_deref())
    }

    /// Waits until one more page may be asked for.
    async fn permit(&self) -> Option<SemaphorePermit<'a>> {
        self.shared.lists.acquire().await.ok()
    }

    /// If the server cannot be asked, the list fails too, and reports that.
    async fn check_fields(&self) -> Result<(), Error> {
        let _permit = self.permit().await;
        if !self.shared.fields_are_checked.load(Ordering::Relaxed)
            && let Ok(why) =
                self.resource.unsupported_fields(&self.cluster.api, self.namespace.as_deref()).await
        {
            self.shared.fields_are_checked.store(why.is_none(), Ordering::Relaxed);
            return why.map_or(Ok(()), |why| Err(Error::Setup(why)));
        }
        Ok(())
    }

    /// Returns when the resource is no longer served, and fails if it can never be watched as it
    /// was asked for.
    async fn follow(mut self, health: WatchHealth) -> Result<Failure, Error> {
        let (health, mut failures) = (&health, 0);
        loop {
            if self.asked.is_none() {
                self.check_fields().await?;
            }
            let Err(failure) = self.list_and_watch(health, &mut failures).await else { continue };
            let is_poll_due =
                self.listed_at.is_some_and(|at| at + POLL_WITHOUT_WATCH <= clock::now());
            match failure.policy() {
                Policy::Rediscover | Policy::Forget => return Ok(failure),
                Policy::Relist => {
                    tracing::debug!("listing {} again: {failure}", self.resource.id);
                    self.position = None;
                    if failures == 0 {
                        failures = 1;
                        continue;
                    }
                }
                _ if *failure.cause() == Cause::Rbac && is_poll_due => self.position = None,
                // The server may come back with a restored etcd, which a watch would never notice.
                _ if *failure.cause() == Cause::Unavailable && failures > 0 => self.position = None,
                _ => {}
            }
            pause(health, &failure, &mut failures).await;
        }
    }

    async fn list_and_watch(
        &mut self,
        health: &WatchHealth,
        failures: &mut u32,
    ) -> Result<(), Failure> {
        if self.position.is_none() {
            let asked = self.list().await?;
            let (cluster, resource) = (self.cluster, self.resource);
            // First, so that no reconciler goes on before it has been triggered.
            if resource.set_missing(false) {
                related::wake_readers(cluster, self.registry, resource);
            }
            if resource.view == View::Scope {
                cluster.update_scope(resource);
            }
            resource.lists.mark_listed(self.namespace.as_deref(), asked, &cluster.queue);
        }
        if self.position.is_none() {
            // A watch from no version would miss what was deleted since the list.
            *failures = 0;
            health.connected();
            health.working();
            sleep(POLL_WITHOUT_WATCH).await;
            return Ok(());
        }
        match self.stream(health, failures).await? {
            Ended::OnTime => {}
            Ended::Outdated => self.position = None,
            Ended::Silent => self.check_position().await?,
            Ended::Early => {
                // A change of the CRD ends its watches, and may add or remove the status
                // subresource.
                let permit = self.shared.watches.acquire().await;
                self.resource.rediscover(&self.cluster.api).await;
                drop(permit);
                self.check_position().await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use operator_core::failure::{Reply, Request, classify};
    use tokio::time::Instant;

    use super::*;
    use crate::health::Health;

    async fn seconds_paused(failure: &Failure, failures: &mut u32) -> f64 {
        let began = Instant::now();
        pause(&Health::new().watch("pods".into()), failure, failures).await;
        began.elapsed().as_secs_f64()
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_watch_backs_off_up_to_a_cap() {
        let mut failures = 0;
        for least in [0.25, 0.5, 1.0, 2.0, 4.0, 6.0, 6.0] {
            let waited =
                seconds_paused(&Failure::new(Cause::Unavailable, "down"), &mut failures).await;
            assert!((least..least * 1.26).contains(&waited), "{waited} after {failures}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_lengthens_the_back_off_by_a_minute_at_most() {
        for (header, seconds) in [("20", 20.0), ("86400", 60.0)] {
            let failure =
                classify(&Request::new(), &Reply::new(429, b"").retry_after(Some(header))).unwrap();
            assert_eq!(seconds_paused(&failure, &mut 0).await.round(), seconds);
        }
    }
}
