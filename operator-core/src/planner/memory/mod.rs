//! What one process remembers about one object.
//!
//! The operator remembers what it has run. So an old watch event cannot run a handler again, and a
//! record that somebody has wiped or rolled back is put right.
//!
//! The memory is in parts. Each part has private fields, describes its own states, and knows
//! nothing of the other parts.

mod activity;
mod conditions;
mod delivery;
mod finalizer;
mod handlers;
mod lean;
mod notices;
mod outbox;
mod redos;
mod sighting;

use self::{
    activity::Activity, conditions::Conditions, finalizer::Finalizer, handlers::Handlers,
    notices::Notices, outbox::Outbox, redos::Redos, sighting::Sighting,
};
pub(super) use self::{
    conditions::{LastOutcome, Problem, Said},
    delivery::{EditDelivery, Shelved, StatusDelivery, Success, Unstored},
    finalizer::FinalizerOwner,
    notices::Hold,
    outbox::{Lane, Retry},
    redos::{Footprint, Subject},
};
use super::HandlerIndex;
use crate::{resource::Version, time::Time};

/// What a process knows about one object.
#[derive(Debug, Default)]
pub struct Memory {
    /// Which states of the object this process has seen.
    pub(super) sighting: Sighting,
    /// Each handler's progress, and how much of that the record on the object has.
    pub(super) handlers: Handlers,
    /// The call and the daemons that are running, and what has woken the other handlers.
    pub(super) activity: Activity,
    /// What handlers have returned and the API server has yet to store.
    pub(super) outbox: Outbox,
    /// The writes that have had to be made again and again.
    pub(super) redos: Redos,
    /// The handlers' outcomes that the conditions may not show yet.
    pub(super) conditions: Conditions,
    /// Whose the finalizer is, and how long it has waited to come off.
    pub(super) finalizer: Finalizer,
    /// What people have been told already.
    pub(super) notices: Notices,
}

impl Memory {
    /// `existed_at_start` says whether the object was in the first list.
    pub fn new(existed_at_start: bool) -> Self {
        Self { sighting: Sighting::new(existed_at_start), ..Self::default() }
    }

    /// Whether the object has all that this process has done for it, as far as the API server will
    /// take it.
    pub fn is_saved(&self) -> bool {
        !self.handlers.is_record_behind() && self.outbox.is_flushed()
    }

    /// Whether some write of finished work has yet to succeed, even if the API server has pruned or
    /// rejected it.
    pub fn has_unstored_work(&self) -> bool {
        !self.is_saved() || self.outbox.has_failed_write() || !self.outbox.shelf().is_empty()
    }

    /// Whether any handler's changes are queued for a write.
    pub fn has_queued_changes(&self) -> bool {
        self.outbox.authors().next().is_some()
    }

    /// Whether a daemon is running.
    pub fn has_daemons(&self) -> bool {
        self.activity.daemons().next().is_some()
    }

    /// Whether this `on::event` handler made this version. A handler that got the event for its own
    /// write would write again, without end.
    pub fn has_written(&self, handler: HandlerIndex, version: Version) -> bool {
        self.outbox.is_event_write(handler, version)
    }

    /// There is nothing to do, so this frees what is needed only during work.
    pub(super) fn rest(&mut self, now: Time) {
        self.handlers.rest();
        self.activity.rest();
        self.outbox.rest();
        self.redos.rest(now);
        self.conditions.rest();
        self.finalizer.rest();
        self.notices.rest();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_idle_object_takes_little_room() {
        assert!(size_of::<super::Memory>() <= 224, "{}", size_of::<super::Memory>());
    }
}
