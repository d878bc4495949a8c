//! What happens when this replica gives up a Lease or loses it.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{
    clock,
    cluster::Cluster,
    ownership::Term,
    store::{Lane, SlotState},
};

/// How long a drain waits for writes that have failed and are being retried.
const LAST_WRITES: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(25);

/// Returns when the term is over and nothing runs in it. Says whether it was drained, rather than lost.
pub(super) async fn hold(cluster: &Cluster, term: &Arc<Term>) -> bool {
    let drained = async {
        term.stopping.cancelled().await;
        if timeout(cluster.config.grace_period, drain(cluster, term)).await.is_err() {
            tracing::warn!(
                "cancelling the handlers that still run; they run again after a restart or on another replica"
            );
        }
    };
    let was_drained = tokio::select! {
        biased;
        () = term.lapsed() => false,
        () = drained => term.is_held(),
    };
    term.halt();
    term.join_daemons().await;
    until_no_slot(cluster, term, SlotState::is_running).await;
    // At shutdown, clean-up handlers may still read the caches.
    if !cluster.stopping.is_cancelled() {
        for watched in &cluster.resources {
            let is_needed = |uid: &str, parent: Option<&str>| watched.is_needed(&cluster.tenure, uid, parent);
            watched.store.release(is_needed).iter().for_each(|slot| cluster.queue.wake(slot, Lane::Live));
        }
    }
    was_drained
}

/// Lets running handlers end and their outcomes land.
async fn drain(cluster: &Cluster, term: &Arc<Term>) {
    term.join_daemons().await;
    // An object that keeps changing is always running or queued, so the rest has a limit of its own.
    until_no_slot(cluster, term, SlotState::is_running).await;
    let limit = clock::now() + LAST_WRITES;
    let _ = timeout(
        LAST_WRITES,
        until_no_slot(cluster, term, |slot| slot.is_running() || slot.writes_before(limit)),
    )
    .await;
}

async fn until_no_slot(cluster: &Cluster, term: &Arc<Term>, is_busy: impl Fn(&SlotState) -> bool) {
    let handled = || cluster.resources.iter().filter(|resource| resource.is_handled());
    while handled().any(|resource| resource.store.any(|slot| slot.is_in(term) && is_busy(slot))) {
        sleep(DRAIN_POLL).await;
    }
}
