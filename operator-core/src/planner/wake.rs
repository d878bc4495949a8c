//! The one way in which a handler becomes due for something other than a change of its object.
//!
//! A change of anything that a handler has read or made wakes that handler, if it is a reconciler
//! or has not succeeded yet. So a create handler that is parked because its Deployment missed a
//! deadline runs again when the Deployment recovers.

use std::sync::Arc;

use super::{Author, Cause, HandlerIndex, HandlerKind, Planner, Reason, Trigger, Wake, due::Ready};
use crate::stored::record::Progress;

impl Planner<'_> {
    pub(super) fn on_woken(&mut self, wake: Wake) {
        match wake {
            Wake::Reader(handler, trigger) => {
                self.note_outside_cause();
                self.wake_handler(handler, trigger);
            }
            Wake::Child { author, trigger } => {
                match author {
                    Author::Handler(author) => match self.rules.handlers[author].kind {
                        // The sweep only puts marks on children, and the handlers run after that.
                        HandlerKind::Sweep => return,
                        // These keep their own time.
                        HandlerKind::Timer(_) | HandlerKind::Daemon { .. } => {
                            self.note_outside_cause()
                        }
                        _ => {}
                    },
                    Author::Other => self.note_outside_cause(),
                    Author::Unknown => {}
                }
                for (index, handler) in self.rules.indexed() {
                    let is_concerned =
                        handler.has_children || matches!(handler.kind, HandlerKind::Reconcile);
                    if is_concerned && Author::Handler(index) != author {
                        self.wake_handler(index, trigger.clone());
                    }
                }
            }
        }
    }

    /// Whether a change of what this handler has read or made would make it run.
    pub fn can_be_woken(&self, index: HandlerIndex) -> bool {
        let handler = &self.rules.handlers[index];
        let Some(entry) = self.memory.handlers.get(handler) else { return false };
        let is_unfinished = entry.open.as_ref().is_some_and(|open| !open.rejected);
        is_unfinished || matches!(handler.kind, HandlerKind::Reconcile)
    }

    /// Ends the handler's back-off, or unparks it. Of several wakes before a run, the last is the
    /// run's trigger.
    pub(super) fn wake_handler(&mut self, index: HandlerIndex, trigger: Arc<Trigger>) {
        if !self.can_be_woken(index) {
            return;
        }
        let handler = &self.rules.handlers[index];
        let is_reconciler = matches!(handler.kind, HandlerKind::Reconcile);
        let slowed_until = self.memory.activity.loop_brake().until(self.now);
        let entry = self.memory.handlers.entry(handler);
        let open = entry.open.get_or_insert_default();
        if open.parked && is_reconciler {
            **open = Progress::default();
        } else if open.parked {
            open.restart();
        }
        open.next = None;
        // Unlike `next`, this is not in the record, and so costs no write.
        open.poll = slowed_until;
        if is_reconciler {
            // A wake does not wait for a `Requeue`.
            entry.wake = None;
        }
        self.memory.activity.set_trigger(index, trigger);
        if handler.limits.debounce.is_some() {
            self.memory.activity.restart_debounce(index, self.now);
        }
    }

    /// Something other than the object's own handlers has happened, so those are in no loop.
    pub(super) fn note_outside_cause(&mut self) {
        self.memory.activity.reset_rounds();
        self.memory.notices.resolve(Reason::HandlersLooping);
    }

    /// The last run of `author` has changed the object or a child, and so may wake other handlers.
    pub(super) fn count_towards_a_loop(&mut self, author: HandlerIndex) {
        if self.memory.activity.count_change(author, self.now, self.object.uid()) {
            let message = "its handlers have woken each other for many rounds with no change from \
                           outside, so it is slowed; make what they write settle";
            self.notify_once(Reason::HandlersLooping, None, message.into());
        }
    }

    /// Forgets the triggers and the debounces of handlers that no longer have a run to wait for.
    pub(super) fn forget_needless_waits(&mut self, ready: &[Ready]) {
        let handlers = &self.memory.handlers;
        let has_work = |index| handlers.progress(&self.rules.handlers[index]).is_some();
        let is_ready = |index| ready.iter().any(|ready| ready.handler == index);
        self.memory.activity.retain_waits(has_work, is_ready);
    }

    /// Whether the handler would run only because this process has begun to handle the object.
    pub(super) fn is_due_only_to_the_start(&self, cause: Cause) -> bool {
        match cause {
            Cause::Resume => true,
            Cause::Reconcile | Cause::Daemon => self.memory.sighting.is_as_at_start(),
            _ => false,
        }
    }

    /// Why the handler starts now.
    pub(super) fn trigger_for(&self, Ready { handler, cause }: Ready) -> Trigger {
        if let Some(trigger) = self.memory.activity.trigger(handler) {
            return Trigger::clone(trigger);
        }
        let entry = self.memory.handlers.get(&self.rules.handlers[handler]);
        let has_run = entry.is_some_and(|entry| entry.digest.is_some());
        match entry.and_then(|entry| entry.open.as_deref()) {
            Some(open) if open.waiting => Trigger::Requeue,
            Some(open) if open.error.is_some() => Trigger::Retry,
            _ if cause == Cause::Timer => Trigger::Requeue,
            None if cause == Cause::Reconcile => Trigger::Requeue,
            _ if !has_run && self.is_due_only_to_the_start(cause) => Trigger::Start,
            _ => Trigger::Object,
        }
    }
}
