//! Ends this replica's work on one *shard*: the objects that one Lease covers. The election calls
//! [`hold`] when it has taken the Lease, and releases the Lease only after `hold` has returned.
//!
//! To *drain* a shard is to start no more handlers, let the running handlers finish, and write
//! their results, so that the next holder repeats no work. If the Lease is lost, another replica
//! may soon handle the same objects, so the handlers are cancelled without a drain.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{
    clock,
    cluster::Cluster,
    ownership::HeldLease,
    store::{EntryState, Priority},
};

/// How long a drain waits for unwritten results, and for deletions that are not handled yet.
const LAST_WRITES_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a drain checks whether the shard's objects are idle.
const DRAIN_POLL: Duration = Duration::from_millis(25);

/// How this replica's work on a shard came to an end.
pub(super) enum Ending {
    /// The handlers finished, or used up the grace period, while the Lease was still held.
    Drained,
    /// The Lease was not renewed in time, or another replica took it.
    Lost,
}

/// Waits until the Lease is lost, or until a drain was asked for and is over. Then it cancels what
/// still runs, and returns once no handler of the shard runs.
pub(super) async fn hold(cluster: &Cluster, lease: &Arc<HeldLease>) -> Ending {
    let ending = tokio::select! {
        // If both branches are ready, as after the process was frozen, the Lease counts as lost.
        biased;
        () = lease.lapsed() => Ending::Lost,
        () = drain_when_asked(cluster, lease) => {
            if lease.is_held() { Ending::Drained } else { Ending::Lost }
        }
    };
    lease.halt();
    lease.join_daemons().await;
    until_idle(cluster, lease, EntryState::is_running).await;
    // At shutdown the stores stay as they are, since clean-up handlers may still read them.
    if !cluster.stopping.is_cancelled() {
        release_unneeded_objects(cluster);
    }
    ending
}

/// Waits until a drain is asked for, and then drains the shard for at most the grace period. A
/// drain is asked for at shutdown, and when another replica should get the shard.
async fn drain_when_asked(cluster: &Cluster, lease: &Arc<HeldLease>) {
    lease.stopping.cancelled().await;
    if timeout(cluster.config.grace_period, drain(cluster, lease)).await.is_err() {
        tracing::warn!(
            "cancelling the handlers that still run; they run again after a restart or on another \
             replica"
        );
    }
}

/// Waits for running handlers to end and for their outcomes to be written.
async fn drain(cluster: &Cluster, lease: &Arc<HeldLease>) {
    lease.join_daemons().await;
    until_idle(cluster, lease, EntryState::is_running).await;
    // An object may still have work left: a handler's result whose write has failed and waits for
    // its retry, or a deletion that is not handled yet. Wait for that work only if the object's
    // next pass is due by `limit`. An object that keeps changing may never be idle, so the wait
    // itself also ends at `limit`.
    let limit = clock::now() + LAST_WRITES_TIMEOUT;
    let writes_done =
        until_idle(cluster, lease, |entry| entry.is_running() || entry.has_work_due_by(limit));
    let _ = timeout(LAST_WRITES_TIMEOUT, writes_done).await;
}

/// Waits until `is_busy` is false for every object of the Lease's shard.
async fn until_idle(
    cluster: &Cluster,
    lease: &Arc<HeldLease>,
    is_busy: impl Fn(&EntryState) -> bool,
) {
    loop {
        let has_busy_object = cluster
            .resources
            .iter()
            .filter(|resource| resource.is_handled())
            .any(|resource| resource.store.any(|entry| entry.is_in(lease) && is_busy(entry)));
        if !has_busy_object {
            return;
        }
        sleep(DRAIN_POLL).await;
    }
}

/// Frees memory: drops from the stores each object that this replica needed only for the shard that
/// has ended.
fn release_unneeded_objects(cluster: &Cluster) {
    let ownership = &cluster.ownership;
    for resource in &cluster.resources {
        let to_wake =
            resource.store.release(|uid, parent| resource.is_needed(ownership, uid, parent));
        // Each of these objects was waiting until a deleted object of the same name had been
        // handled. That deleted object has now been dropped.
        for entry in to_wake {
            cluster.queue.wake(&entry, Priority::Live);
        }
    }
}
