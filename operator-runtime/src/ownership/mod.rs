//! Which objects this replica may handle right now.
//!
//! Each object belongs to a *shard*, by a hash of its UID, and a replica handles the object only
//! while it holds the shard's Lease. The election records here which Leases this replica holds.
//! The watches ask here before they store an object or hand it to a worker.

mod held_lease;

use std::sync::Arc;

use operator_core::stored::lease::Mode;
use parking_lot::RwLock;
use tokio::sync::watch;

pub(crate) use self::held_lease::HeldLease;
use crate::clock::LocalSeq;

/// The Lease that this replica holds for each shard. Without an election there is one shard, always
/// held.
pub(crate) struct Ownership {
    /// How the replicas divide the work; `None` without an election.
    pub(crate) mode: Option<Mode>,
    /// Indexed by shard. A Lease that has *lapsed*, because it was lost or given up, stays here
    /// until its handlers have ended.
    leases: RwLock<Vec<Option<Arc<HeldLease>>>>,
    /// When the latest Lease was acquired. Work on its shard can start only from a list requested
    /// after that, since a watch may lag behind what the previous holder wrote.
    last_acquired: watch::Sender<LocalSeq>,
    /// Whether `leases` has any Lease.
    holds_any: watch::Sender<bool>,
}

impl Ownership {
    pub(crate) fn new(mode: Option<Mode>) -> Self {
        let leases = RwLock::new(vec![None; mode.map_or(1, Mode::shards) as usize]);
        Self {
            mode,
            leases,
            last_acquired: watch::Sender::new(LocalSeq::now()),
            holds_any: watch::Sender::new(false),
        }
    }

    /// The Lease of this UID's shard, if this replica holds it.
    pub(crate) fn lease_of(&self, uid: &str) -> Option<Arc<HeldLease>> {
        // Without an election, every object is in shard 0.
        let shard = self.mode.map_or(0, |mode| mode.shard_of(uid));
        let lease = self.leases.read()[shard as usize].clone()?;
        if lease.is_held() { Some(lease) } else { None }
    }

    /// Whether to store the object with this UID. With shards, a replica stores only the objects of
    /// its own shards. In a leader election a standby stores every object, to take over quickly.
    pub(crate) fn covers(&self, uid: &str) -> bool {
        match self.mode {
            Some(Mode::Shards(_)) => self.lease_of(uid).is_some(),
            Some(Mode::Leader) | None => true,
        }
    }

    /// The Leases that this replica has taken, and for which `end` has not been called yet. Some of
    /// them may have lapsed.
    pub(crate) fn leases(&self) -> Vec<Arc<HeldLease>> {
        self.leases.read().iter().flatten().cloned().collect()
    }

    /// A receiver of the moment at which this replica last took a Lease. It tells a watch of each
    /// new Lease, so that the watch can list again and see the previous holder's last writes.
    pub(crate) fn acquisitions(&self) -> watch::Receiver<LocalSeq> {
        self.last_acquired.subscribe()
    }

    /// Waits until this replica has at least one shard.
    pub(crate) async fn until_holds_a_shard(&self) {
        // The wait fails only if the sender is dropped, and the sender is part of `self`.
        let _ = self.holds_any.subscribe().wait_for(|holds_any| *holds_any).await;
    }

    /// Waits until this replica has no shard.
    pub(crate) async fn until_holds_no_shard(&self) {
        let _ = self.holds_any.subscribe().wait_for(|holds_any| !*holds_any).await;
    }

    /// Records Leases that this replica has just taken.
    pub(crate) fn begin(&self, leases: &[Arc<HeldLease>]) {
        for lease in leases {
            self.leases.write()[lease.shard as usize] = Some(lease.clone());
        }
        if let Some(acquired) = leases.iter().map(|lease| lease.acquired).max() {
            self.last_acquired.send_replace(acquired);
            self.holds_any.send_replace(true);
        }
    }

    /// Forgets a shard's Lease, once no handler of the shard runs any more.
    pub(crate) fn end(&self, shard: u32) {
        self.leases.write()[shard as usize] = None;
        self.holds_any.send_replace(!self.leases().is_empty());
    }
}

#[cfg(test)]
mod tests;
