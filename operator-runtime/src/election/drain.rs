//! Drains a shard before this replica gives up its Lease, and handles a lost Lease by cancelling
//! the shard's handlers.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{
    clock,
    cluster::Cluster,
    ownership::HeldLease,
    store::{EntryState, Priority},
};

/// How long a drain waits for writes that have failed and are being retried.
const LAST_WRITES: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(25);

/// Returns once the Lease is no longer held and none of its handlers runs: `true` if the shard was
/// drained, `false` if the Lease was lost.
pub(super) async fn hold(cluster: &Cluster, lease: &Arc<HeldLease>) -> bool {
    let drained = async {
        lease.stopping.cancelled().await;
        if timeout(cluster.config.grace_period, drain(cluster, lease)).await.is_err() {
            tracing::warn!(
                "cancelling the handlers that still run; they run again after a restart or on \
                 another replica"
            );
        }
    };
    let was_drained = tokio::select! {
        biased;
        () = lease.lapsed() => false,
        () = drained => lease.is_held(),
    };
    lease.halt();
    lease.join_daemons().await;
    until_idle(cluster, lease, EntryState::is_running).await;
    // At shutdown, clean-up handlers may still read the caches.
    if !cluster.stopping.is_cancelled() {
        let ownership = &cluster.ownership;
        for resource in &cluster.resources {
            for entry in
                resource.store.release(|uid, parent| resource.is_needed(ownership, uid, parent))
            {
                cluster.queue.wake(&entry, Priority::Live);
            }
        }
    }
    was_drained
}

/// Waits for running handlers to end and for their outcomes to be written.
async fn drain(cluster: &Cluster, lease: &Arc<HeldLease>) {
    lease.join_daemons().await;
    // An object that keeps changing is always running or queued, so the wait for writes has a time
    // limit.
    until_idle(cluster, lease, EntryState::is_running).await;
    let limit = clock::now() + LAST_WRITES;
    let is_busy = |entry: &EntryState| entry.is_running() || entry.writes_before(limit);
    let _ = timeout(LAST_WRITES, until_idle(cluster, lease, is_busy)).await;
}

async fn until_idle(
    cluster: &Cluster,
    lease: &Arc<HeldLease>,
    is_busy: impl Fn(&EntryState) -> bool,
) {
    let handled = || cluster.resources.iter().filter(|resource| resource.is_handled());
    while handled().any(|resource| resource.store.any(|entry| entry.is_in(lease) && is_busy(entry)))
    {
        sleep(DRAIN_POLL).await;
    }
}
