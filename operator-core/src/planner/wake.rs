//! Makes a handler due when something that it depends on has changed, and remembers the trigger for
//! its run.

use std::sync::Arc;

use super::{Cause, HandlerIndex, HandlerKind, Planner, Trigger, state::LoopDetector};
use crate::stored::record::{Entry, Progress};

impl Planner<'_> {
    /// Something that the handler with this index depends on has changed. A reconciler runs again,
    /// and so does any other handler that has not succeeded. `is_from_own_handler` says that
    /// another of the object's reconcilers made the change.
    pub fn trigger(
        &mut self,
        index: HandlerIndex,
        trigger: Arc<Trigger>,
        is_from_own_handler: bool,
    ) {
        let handler = &self.rules.handlers[index];
        if !is_from_own_handler {
            self.memory.loops = LoopDetector::default();
        }
        let wake = self.slowdown(&handler.key).map(|delay| self.now + delay);
        if !self.follows_references(index) {
            return;
        }
        let entry = self.memory.entry(handler);
        let open = entry.open.get_or_insert_default();
        match handler.kind {
            HandlerKind::Reconcile if open.parked => **open = Progress::default(),
            _ if open.parked => open.restart(),
            _ => {}
        }
        open.next = None;
        open.poll = None;
        if matches!(handler.kind, HandlerKind::Reconcile) {
            entry.wake = wake;
        }
        let triggers = &mut self.memory.in_flight().triggers;
        triggers.retain(|(known, _)| *known != index);
        triggers.push((index, trigger));
        self.restart_debounce(index);
    }

    /// A daemon's trigger is noted while it runs, and so before the failure that it is to cut
    /// short.
    pub(super) fn repeat_trigger(&mut self, index: HandlerIndex) {
        if let Some(trigger) = self.given_trigger(index) {
            self.trigger(index, trigger, false);
        }
    }

    fn given_trigger(&mut self, index: HandlerIndex) -> Option<Arc<Trigger>> {
        let triggers = &mut self.memory.in_flight.as_mut()?.triggers;
        triggers.extract_if(.., |(known, _)| *known == index).next().map(|(_, trigger)| trigger)
    }

    /// Whether a change of what this handler has read would make it run.
    pub fn follows_references(&self, index: HandlerIndex) -> bool {
        let handler = &self.rules.handlers[index];
        let follows =
            |entry: &Entry| entry.open.is_some() || matches!(handler.kind, HandlerKind::Reconcile);
        self.memory.known(handler).is_some_and(follows)
    }

    /// Whether the handler would run only because this process has begun to handle the object.
    pub(super) fn is_due_to_start(&self, cause: Cause) -> bool {
        let runs_at_start = matches!(cause, Cause::Reconcile | Cause::Daemon);
        cause == Cause::Resume
            || (runs_at_start && self.memory.existed_at_start && !self.memory.has_changed)
    }

    /// Why the handler with this index starts now.
    pub(super) fn take_trigger(&mut self, index: HandlerIndex, cause: Cause) -> Trigger {
        if let Some(trigger) = self.given_trigger(index) {
            return Arc::unwrap_or_clone(trigger);
        }
        let entry = self.memory.known(&self.rules.handlers[index]);
        let has_run = entry.is_some_and(|entry| entry.digest.is_some());
        match entry.and_then(|entry| entry.open.as_deref()) {
            Some(open) if open.waiting => Trigger::Requeue,
            Some(open) if open.error.is_some() => Trigger::Retry,
            open if cause == Cause::Timer || (cause == Cause::Reconcile && open.is_none()) => {
                Trigger::Requeue
            }
            _ if !has_run && self.is_due_to_start(cause) => Trigger::Start,
            _ => Trigger::Object,
        }
    }
}
