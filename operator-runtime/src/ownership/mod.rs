//! Which objects this replica may handle right now.

mod held_lease;

use std::sync::Arc;

use operator_core::lease::Mode;
use parking_lot::RwLock;
use tokio::sync::watch;

pub(crate) use self::held_lease::Term;
use crate::clock::Stamp;

/// This replica's term for each shard. Without an election there is one shard, held for good.
pub(crate) struct Tenure {
    pub(crate) mode: Option<Mode>,
    terms: RwLock<Vec<Option<Arc<Term>>>>,
    /// When the latest term began. Only a list that is asked for after that can start work in it:
    /// a watch may lag behind what the last holder wrote.
    latest: watch::Sender<Stamp>,
}

impl Tenure {
    pub(crate) fn new(mode: Option<Mode>) -> Self {
        let terms = RwLock::new(vec![None; mode.map_or(1, Mode::shards) as usize]);
        Self { mode, terms, latest: watch::Sender::new(Stamp::now()) }
    }

    /// The term in which the object with this UID is ours.
    pub(crate) fn term_of(&self, uid: &str) -> Option<Arc<Term>> {
        let shard = self.mode.map_or(0, |mode| mode.shard_of(uid));
        self.terms.read()[shard as usize].clone().filter(|term| term.is_held())
    }

    /// Whether the object with this UID is worth storing. A standby stores all, to stay warm.
    pub(crate) fn covers(&self, uid: &str) -> bool {
        !matches!(self.mode, Some(Mode::Shards(_))) || self.term_of(uid).is_some()
    }

    pub(crate) fn terms(&self) -> Vec<Arc<Term>> {
        self.terms.read().iter().flatten().cloned().collect()
    }

    pub(crate) fn beginnings(&self) -> watch::Receiver<Stamp> {
        self.latest.subscribe()
    }

    pub(crate) fn has_begun_since(&self, stamp: Stamp) -> bool {
        *self.latest.borrow() > stamp
    }

    pub(crate) fn begin(&self, terms: &[Arc<Term>]) {
        terms.iter().for_each(|term| self.terms.write()[term.shard as usize] = Some(term.clone()));
        if let Some(began) = terms.iter().map(|term| term.began).max() {
            self.latest.send_replace(began);
        }
    }

    pub(crate) fn end(&self, shard: u32) {
        self.terms.write()[shard as usize] = None;
    }
}
