//! When a handler's `finally` function is due.
//!
//! A change that has begun is closed by the `finally` function, however the change ends: in
//! success, in failure, or *overtaken* by an edit or a deletion. While that function is *owed*, it
//! has an entry of its own in the record, and its handler begins no other change.

use super::Evaluation;
use crate::{
    planner::{Cause, Handler, HandlerKind, Planner},
    stored::record::{Ending, Progress},
    time::Time,
};

impl Planner<'_> {
    /// Makes the handler's `finally` function owed, if it has one. `began` is when the change
    /// began, which gives that function the same idempotency key after a crash.
    pub(crate) fn require_finally(&mut self, handler: &Handler, ending: Ending, began: Time) {
        if let Some(finally) = self.rules.finally_of(handler) {
            self.memory.handlers.mark_record_behind();
            *self.memory.handlers.open(finally) =
                Progress { ending: Some(ending), first: Some(began), ..Progress::default() };
        }
    }
}

impl Evaluation<'_, '_> {
    pub(super) fn offer_finally_functions(&mut self) {
        if self.is_stopping_daemons() {
            return;
        }
        for (index, handler) in self.planner.rules.indexed() {
            if self.is_owed(handler) {
                self.offer(index, Cause::Finally);
            }
        }
    }

    pub(super) fn is_stopping_daemons(&self) -> bool {
        self.planner.memory.activity.daemons().any(|daemon| !self.due.daemons.contains(&daemon))
    }

    pub(super) fn owes_finally(&self) -> bool {
        self.planner.rules.handlers.iter().any(|handler| self.is_owed(handler))
    }

    /// Whether `finally` is a `finally` function that this process owes.
    fn is_owed(&self, finally: &Handler) -> bool {
        let HandlerKind::Finally(key) = &finally.kind else { return false };
        let planner = &*self.planner;
        planner.memory.handlers.has(finally)
            && !planner.rules.by_key(key).is_some_and(|handler| planner.is_left_to_a_peer(handler))
    }

    pub(super) fn awaits_finally(&self, handler: &Handler) -> bool {
        let finally = self.planner.rules.finally_of(handler);
        finally.is_some_and(|finally| self.planner.memory.handlers.has(finally))
    }

    /// Cancels a handler's unfinished change. If an attempt had begun, the change is overtaken.
    pub(super) fn abandon(&mut self, handler: &Handler) {
        let handlers = &mut self.planner.memory.handlers;
        if handlers.progress(handler).is_none() {
            return;
        }
        // A change that is parked has been closed already.
        if let Some(open) = handlers.entry(handler).open.take()
            && let Some(began) = open.since
            && !open.parked
        {
            self.planner.require_finally(handler, Ending::Overtaken, began);
        }
    }

    /// For a handler that no longer matches: its `finally` function becomes owed. The change itself
    /// stays open, and starts afresh if the object matches again.
    pub(super) fn set_aside(&mut self, handler: &Handler) {
        let progress = self.planner.memory.handlers.progress(handler);
        let has_begun = progress.is_some_and(|open| open.since.is_some() && !open.parked);
        if handler.has_finally && has_begun && !self.planner.is_left_to_a_peer(handler) {
            self.abandon(handler);
            self.planner.memory.handlers.open(handler);
        }
    }
}
