//! Keeps each resource's store up to date with the API server. The manager starts one [`supervise`]
//! task for each watch.
//!
//! A watch never ends silently: it is live, or it is retrying and `/readyz` reports it as failing.
//!
//! - [`supervise`] asks discovery whether the resource is served, and waits for a missing CRD.
//! - [`namespaces`] runs one [`Reflector`] for each namespace that the operator works in.
//! - A [`Reflector`] lists ([`list`]), then watches ([`stream`]), and lists again when it must.
//! - [`ingest`] puts each object into the store, [`index`] updates the indexes, and [`related`] and
//!   [`references`] wake the handlers of other objects that depend on the object.
//! - [`catch_up`] wakes those handlers again if another watch of the same kind was behind.
//! - [`once`] lists without watching, for the command `plan`.

mod catch_up;
mod index;
mod ingest;
mod list;
mod namespaces;
mod once;
mod references;
mod reflector;
mod related;
mod stream;

use std::{sync::Arc, time::Duration};

use operator_core::{
    backoff::Backoff,
    client::{Discovered, discover, is_served, other_version},
    failure::Failure,
};
use tokio::time::{Instant, sleep};

use self::reflector::Reflector;
use crate::{
    Error,
    cluster::{Cluster, Resource, View},
    handler::Env,
    health::WatchHealth,
    registry::Registry,
    store::{Presence, ResourceIndex},
};

pub(crate) use self::once::list_once;

/// How often discovery is asked whether a missing CRD has been installed.
const CRD_POLL: Duration = Duration::from_secs(2);
/// A failure that comes this long after the last back-off is the first of a new outage.
const RECOVERED_AFTER: Duration = Duration::from_secs(120);

/// Follows one resource for as long as the operator runs. It returns only if the resource can never
/// be watched.
///
/// Each round begins with discovery, whose answer decides what follows:
///
/// - **Served.** The reflectors run until the server stops serving the resource.
/// - **Missing.** A CRD may be installed later, so discovery is asked again after [`CRD_POLL`]. A
///   built-in resource will not appear, so that is an error unless the resource is optional.
/// - **No answer.** Discovery is asked again after a back-off.
pub(crate) async fn supervise(env: Env, registry: Arc<Registry>, index: ResourceIndex) -> Error {
    let cluster = &*env.cluster;
    let resource = &cluster.resources[index];
    let health = cluster.health.register_watch(resource.label.clone());
    let mut failures = RecentFailures::default();
    loop {
        match discover(&cluster.api, &resource.id).await {
            Ok(Discovered::Served(served)) => {
                if !served.watchable {
                    return Error::Setup(format!(
                        "{} cannot be watched, so it cannot have handlers or a cache",
                        resource.id
                    ));
                }
                let is_namespaced = resource.set_served(served).namespaced;
                let following =
                    namespaces::follow(&env, &registry, resource, is_namespaced, &health);
                let failure = match following.await {
                    Ok(failure) => failure,
                    Err(error) => return error,
                };
                // Discovery may lag behind a CRD's removal, and keep naming the resource. Without a
                // back-off, the list would then fail again at once.
                if is_served(&cluster.api, &resource.id).await {
                    failures.back_off(&health, &failure).await;
                }
            }
            Ok(Discovered::Missing(why)) => {
                if !resource.id.could_be_custom() && !resource.optional {
                    return Error::Setup(format!("cannot watch {}: {why}", resource.id));
                }
                match on_missing(cluster, resource, &health, why).await {
                    Ok(()) => sleep(CRD_POLL).await,
                    Err(failure) => failures.back_off(&health, &failure).await,
                }
            }
            Err(failure) => failures.back_off(&health, &failure).await,
        }
    }
}

/// Records that discovery does not name the resource, for the reason `why`.
///
/// If its CRD is not installed, the resource looks empty, and the handlers that read it go on. But
/// unless the resource is optional, `Children::sync` deletes no children in a call that has read
/// it, since the CRD and its objects may only be late.
///
/// If the resource is served in another version, it has objects that we cannot see. Those handlers
/// then wait, since a handler that found the cache empty would have `Children::sync` delete its
/// children.
async fn on_missing(
    cluster: &Cluster,
    resource: &Resource,
    health: &WatchHealth,
    why: String,
) -> Result<(), Failure> {
    let must_see_every_object = !resource.optional
        || resource.is_cached()
        || resource.view == View::References
        || !resource.index_filters.is_empty();
    let served_as =
        if must_see_every_object { other_version(&cluster.api, &resource.id).await? } else { None };
    resource.mark_missing();
    if let Some(version) = served_as {
        health.waiting(format!(
            "{why}; it is served as {version}, so the handlers that read it wait"
        ));
        resource.lists.mark_served_in_other_version(&cluster.queue);
        resource.store.suspend(Presence::Suspended);
        return Ok(());
    }
    if resource.optional {
        health.absent();
    } else {
        health.waiting(why);
    }
    // A CRD can stop serving all of its versions while its objects still exist. So the stored
    // objects are not treated as deleted until a list says that they are gone.
    resource.store.suspend(Presence::NotFound);
    resource.lists.mark_not_installed(&cluster.queue);
    Ok(())
}

/// Counts the failures in a row of `supervise`, for its back-off. That loop never returns with a
/// success that could reset the count. So the count is reset after `RECOVERED_AFTER` without a
/// failure.
#[derive(Default)]
struct RecentFailures {
    count: u32,
    last_retry: Option<Instant>,
}

impl RecentFailures {
    async fn back_off(&mut self, health: &WatchHealth, failure: &Failure) {
        if self.last_retry.is_some_and(|retry| retry.elapsed() >= RECOVERED_AFTER) {
            self.count = 0;
        }
        back_off(health, failure, &mut self.count).await;
        self.last_retry = Some(Instant::now());
    }
}

/// Reports `failure`, adds it to the count of `failures` in a row, and sleeps until the next try.
async fn back_off(health: &WatchHealth, failure: &Failure, failures: &mut u32) {
    *failures = failures.saturating_add(1);
    let backoff = Backoff::CONNECTION.delay(*failures, fastrand::u64(..));
    let wait = backoff.max(failure.retry_after().unwrap_or(Duration::ZERO));
    health.failing(failure, wait);
    sleep(wait).await;
}

#[cfg(test)]
mod tests {
    use operator_core::failure::{Cause, Reply, Request, classify};

    use super::*;
    use crate::health::Health;

    async fn seconds_paused(failure: &Failure, failures: &mut u32) -> f64 {
        let began = Instant::now();
        back_off(&Health::new().register_watch("pods".into()), failure, failures).await;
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

    #[tokio::test(start_paused = true)]
    async fn a_failure_once_a_day_is_retried_as_soon_as_the_first() {
        let health = Health::new().register_watch("pods".into());
        let failure = Failure::new(Cause::Unavailable, "down");
        let mut failures = RecentFailures::default();
        for _day in 0..3 {
            for least in [0.25, 0.5] {
                let began = Instant::now();
                failures.back_off(&health, &failure).await;
                assert!((least..least * 1.26).contains(&began.elapsed().as_secs_f64()));
            }
            sleep(Duration::from_secs(24 * 3600)).await;
        }
    }
}
