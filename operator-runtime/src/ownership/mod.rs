//! Which objects this replica may handle right now.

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
    pub(crate) mode: Option<Mode>,
    leases: RwLock<Vec<Option<Arc<HeldLease>>>>,
    /// When the latest Lease was acquired. Work on its shard can start only from a list requested
    /// after that, since a watch may lag behind what the previous holder wrote.
    latest: watch::Sender<LocalSeq>,
    holds_any: watch::Sender<bool>,
}

impl Ownership {
    pub(crate) fn new(mode: Option<Mode>) -> Self {
        let leases = RwLock::new(vec![None; mode.map_or(1, Mode::shards) as usize]);
        Self {
            mode,
            leases,
            latest: watch::Sender::new(LocalSeq::now()),
            holds_any: watch::Sender::new(false),
        }
    }

    /// The Lease of this UID's shard, if this replica holds it.
    pub(crate) fn lease_of(&self, uid: &str) -> Option<Arc<HeldLease>> {
        let shard = self.mode.map_or(0, |mode| mode.shard_of(uid));
        self.leases.read()[shard as usize].clone().filter(|lease| lease.is_held())
    }

    /// Whether to store the object with this UID. A standby for leader stores all, to take over
    /// quickly.
    pub(crate) fn covers(&self, uid: &str) -> bool {
        !matches!(self.mode, Some(Mode::Shards(_))) || self.lease_of(uid).is_some()
    }

    pub(crate) fn leases(&self) -> Vec<Arc<HeldLease>> {
        self.leases.read().iter().flatten().cloned().collect()
    }

    pub(crate) fn acquisitions(&self) -> watch::Receiver<LocalSeq> {
        self.latest.subscribe()
    }

    /// Returns once this replica handles some objects, or once it handles none.
    pub(crate) async fn until_holds_any(&self, wanted: bool) {
        drop(self.holds_any.subscribe().wait_for(|holds| *holds == wanted).await);
    }

    pub(crate) fn begin(&self, leases: &[Arc<HeldLease>]) {
        for lease in leases {
            self.leases.write()[lease.shard as usize] = Some(lease.clone());
        }
        if let Some(acquired) = leases.iter().map(|lease| lease.acquired).max() {
            self.latest.send_replace(acquired);
            self.holds_any.send_replace(true);
        }
    }

    pub(crate) fn end(&self, shard: u32) {
        self.leases.write()[shard as usize] = None;
        self.holds_any.send_replace(!self.leases().is_empty());
    }
}

#[cfg(test)]
mod tests;
