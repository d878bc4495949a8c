//! The loop that lists and watches one resource, in one namespace or in all.
//!
//! `namespaces.rs` starts the reflectors. This file has the loop and its states. The steps are
//! methods of [`Reflector`] in the files beside this one: `list.rs`, `stream.rs` and `ingest.rs`.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use operator_core::{
    failure::{Cause, Failure, Policy},
    time::Time,
};
use tokio::{
    sync::{Notify, Semaphore, SemaphorePermit},
    time::sleep,
};

use super::{back_off, related};
use crate::{
    Error,
    clock::{self, LocalSeq},
    cluster::{Cluster, Resource, View},
    handler::Env,
    health::WatchHealth,
    registry::Registry,
};

/// The poll interval when RBAC allows `list` but not `watch`, or a list has no `resourceVersion`.
const POLL_WITHOUT_WATCH: Duration = Duration::from_secs(10);
/// How many pages one resource may request at once, and how many watches it may be opening at once.
/// Each request takes a socket, and a page takes a few MiB.
const REQUESTS_AT_ONCE: usize = 4;

/// What the reflectors of one resource share.
pub(super) struct Shared {
    /// Limits the requests for pages of a list. Other resources, writes and Leases do not wait for
    /// these permits.
    page_requests: Semaphore,
    /// Limits the watches that are being opened. A watch must not wait behind slow lists.
    pub(super) watch_requests: Semaphore,
    /// The server has accepted the field selectors, so no other reflector needs to ask.
    fields_are_checked: AtomicBool,
    /// Notified when the objects of a whole namespace come or go after handlers have begun to run.
    /// A `watches(..)` with no `map` wakes every object of its reconciler, so that is done once for
    /// the namespace, and not once for each object in the namespace.
    pub(super) namespace_changed: Notify,
}

impl Shared {
    pub(super) fn new() -> Self {
        Self {
            page_requests: Semaphore::new(REQUESTS_AT_ONCE),
            watch_requests: Semaphore::new(REQUESTS_AT_ONCE),
            fields_are_checked: AtomicBool::new(false),
            namespace_changed: Notify::new(),
        }
    }
}

/// Mirrors one resource into its store, as client-go's reflector does.
///
/// A reflector is in one of these states:
///
/// - **Checking.** Before its first list, the reflector asks whether the server supports the field
///   selectors. If the server does not, the operator stops. Otherwise *Listing* follows.
/// - **Listing.** There is no `position`. The reflector reads every page into the store, and takes
///   the list's `resourceVersion` as its position. *Watching* follows, or *Polling* if the list had
///   no `resourceVersion`.
/// - **Watching.** Each event moves the position on. The server ends the request after about 20 s,
///   and the next request resumes at the position. *Listing* follows if this replica has acquired a
///   Lease, since a watch may lag behind what the Lease's previous holder wrote.
/// - **Polling.** The reflector sleeps for [`POLL_WITHOUT_WATCH`]. *Listing* follows.
/// - **Backing off.** A request has failed, and the reflector sleeps. *Listing* follows if
///   [`must_list_after`](Self::must_list_after) says so, and otherwise the failed state is entered
///   again. The first 410 Gone in a row needs no sleep.
/// - **Ended.** The server no longer serves the resource, so [`supervise`](super::supervise) goes
///   back to discovery.
pub(super) struct Reflector<'a> {
    pub(super) env: &'a Env,
    pub(super) registry: &'a Registry,
    pub(super) cluster: &'a Cluster,
    pub(super) resource: &'a Resource,
    pub(super) shared: &'a Shared,
    /// The namespace to watch; `None` for all namespaces, or for a cluster-scoped resource.
    pub(super) namespace: Option<String>,
    /// The `resourceVersion` at which the watch resumes. `None` forces a list.
    pub(super) position: Option<String>,
    /// The latest complete list; `None` until the first list is complete.
    pub(super) last_list: Option<CompleteList>,
}

/// A list of which every page has been read.
#[derive(Clone, Copy)]
pub(super) struct CompleteList {
    /// When its first page was requested. The store is at least as new as this moment.
    pub(super) asked: LocalSeq,
    pub(super) ended: Time,
}

/// How a watch request ended, if it did not fail.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WatchEnd {
    /// The server ended the request on time, and had sent events or bookmarks.
    OnTime,
    /// The server ended the request on time, but had not even sent a bookmark.
    Silent,
    /// The server ended the request well before its time.
    Early,
    /// We ended the request, because a newly acquired Lease needs a fresh list.
    LeaseAcquired,
}

impl<'a> Reflector<'a> {
    pub(super) fn new(
        env: &'a Env,
        registry: &'a Registry,
        resource: &'a Resource,
        shared: &'a Shared,
        namespace: Option<String>,
    ) -> Self {
        Self {
            env,
            registry,
            cluster: &env.cluster,
            resource,
            shared,
            namespace,
            position: None,
            last_list: None,
        }
    }

    /// The URL path that is listed and watched.
    pub(super) fn collection(&self) -> String {
        self.resource.id.collection_path(self.namespace.as_deref())
    }

    /// Whether the first list is complete.
    pub(super) fn has_listed(&self) -> bool {
        self.last_list.is_some()
    }

    /// Waits until one more page may be requested. The permit is returned when it is dropped.
    pub(super) async fn page_permit(&self) -> Option<SemaphorePermit<'a>> {
        self.shared.page_requests.acquire().await.ok()
    }

    /// Runs the reflector. It returns `Ok` with the failure that showed that the resource is no
    /// longer served, and `Err` if the resource can never be watched with its selectors.
    pub(super) async fn run(mut self, health: WatchHealth) -> Result<Failure, Error> {
        let mut failures = 0;
        loop {
            if !self.has_listed() {
                self.check_field_selectors().await?;
            }
            let Err(failure) = self.list_and_watch(&health, &mut failures).await else { continue };
            // Both policies come from a 404, which for a list or a watch is taken to mean that the
            // resource is no longer served.
            if matches!(failure.policy(), Policy::Rediscover | Policy::Forget) {
                return Ok(failure);
            }
            if self.must_list_after(&failure, failures) {
                self.position = None;
            }
            if failure.policy() == Policy::Relist {
                tracing::debug!("listing {} again: {failure}", self.resource.id);
                // One 410 Gone is routine, so it is not reported and needs no back-off. It is
                // counted, so that a second in a row does back off.
                if failures == 0 {
                    failures = 1;
                    continue;
                }
            }
            back_off(&health, &failure, &mut failures).await;
        }
    }

    /// Whether the reflector must list again after `failure`, and cannot just resume its watch.
    /// `earlier_failures` is the number of failures in a row before this one.
    fn must_list_after(&self, failure: &Failure, earlier_failures: u32) -> bool {
        if failure.policy() == Policy::Relist {
            return true;
        }
        match failure.cause() {
            // RBAC may allow `list` and forbid `watch`. Lists then keep the store up to date.
            Cause::Rbac => {
                self.last_list.is_some_and(|list| list.ended + POLL_WITHOUT_WATCH <= clock::now())
            }
            // One failure is usually a cut connection, and the watch resumes. After a longer outage
            // the server may come back with a restored etcd, which a watch would never notice.
            Cause::Unavailable => earlier_failures > 0,
            _ => false,
        }
    }

    /// Fails if the server does not support one of the resource's field selectors.
    async fn check_field_selectors(&self) -> Result<(), Error> {
        let _permit = self.page_permit().await;
        if self.shared.fields_are_checked.load(Ordering::Relaxed) {
            return Ok(());
        }
        let namespace = self.namespace.as_deref();
        match self.resource.unsupported_fields(&self.cluster.api, namespace).await {
            Ok(Some(why)) => return Err(Error::Setup(why)),
            Ok(None) => self.shared.fields_are_checked.store(true, Ordering::Relaxed),
            // The server cannot be asked. The list will fail too, and will report that.
            Err(_) => {}
        }
        Ok(())
    }

    /// Lists if there is no position, and then makes one watch request.
    async fn list_and_watch(
        &mut self,
        health: &WatchHealth,
        failures: &mut u32,
    ) -> Result<(), Failure> {
        if self.position.is_none() {
            let asked = self.list().await?;
            self.announce_list(asked);
        }
        if self.position.is_none() {
            // The list had no `resourceVersion`. A watch from no version would miss the objects
            // that were deleted since the list, so poll instead.
            *failures = 0;
            health.connected();
            health.working();
            sleep(POLL_WITHOUT_WATCH).await;
            return Ok(());
        }
        match self.watch(health, failures).await? {
            WatchEnd::OnTime => {}
            WatchEnd::LeaseAcquired => self.position = None,
            // A server that is behind our position, as after an etcd restore, accepts the watch and
            // sends nothing. `check_position` then fails like a 410, which leads to a list.
            WatchEnd::Silent => self.check_position().await?,
            WatchEnd::Early => {
                self.rediscover().await;
                self.check_position().await?;
            }
        }
        Ok(())
    }

    /// Records that the list requested at `asked` is complete, and releases the handlers that wait
    /// for it.
    fn announce_list(&self, asked: LocalSeq) {
        let Self { cluster, resource, .. } = *self;
        // The resource is back, so the reconcilers that read it must run again. Wake them before
        // `mark_listed` lets waiting handlers start.
        let was_missing = resource.clear_missing();
        if was_missing {
            related::wake_reconcilers(cluster, self.registry, resource);
        }
        // This view watches Namespaces, to work out which of them the operator handles.
        if resource.view == View::Scope {
            cluster.update_scope(resource);
        }
        resource.lists.mark_listed(self.namespace.as_deref(), asked, &cluster.queue);
    }

    /// Asks discovery about the resource again, after a watch has ended early. An edit of a CRD
    /// ends its watches early, and may have added or removed the status subresource.
    async fn rediscover(&self) {
        let _permit = self.shared.watch_requests.acquire().await;
        self.resource.rediscover(&self.cluster.api).await;
    }
}
