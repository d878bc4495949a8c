//! Makes a handler that has a `debounce` wait until its input has stopped changing.

use super::{Cause, HandlerIndex, Planner, due::Ready};
use crate::time::Time;

/// Under constant change, a handler runs after this many times its `debounce`.
const LONGEST_DEBOUNCE: u32 = 5;

impl Planner<'_> {
    /// Restarts the wait of each ready handler whose input has changed since the last look.
    pub(super) fn update_debounces(&mut self, ready: &[Ready]) {
        for &Ready { handler: index, cause } in ready {
            let handler = &self.rules.handlers[index];
            if handler.limits.debounce.is_none() {
                continue;
            }
            let Some(entry) = self.memory.handlers.get(handler) else { continue };
            let input = self.rules.input(handler, self.object);
            let at_last_look = self.memory.activity.debounce(index).and_then(|wait| wait.input);
            let attempted = entry.open.as_ref().and_then(|open| open.input);
            let reconciled = if cause == Cause::Reconcile { entry.digest } else { None };
            // A retry, a requeue and the run at start follow no change, and so do not wait.
            let has_changed = match at_last_look.or(attempted).or(reconciled) {
                Some(known) => known != input,
                None => !self.is_due_only_to_the_start(cause),
            };
            if has_changed {
                self.memory.activity.restart_debounce(index, self.now);
            }
            self.memory.activity.note_debounced_input(index, input);
        }
    }

    /// When the handler's wait ends; `None` if the handler need not wait.
    pub(super) fn debounced_until(&self, index: HandlerIndex) -> Option<Time> {
        let quiet = self.rules.handlers[index].limits.debounce?;
        let wait = self.memory.activity.debounce(index)?;
        let latest = wait.first_change + quiet.saturating_mul(LONGEST_DEBOUNCE);
        let until = latest.min(wait.last_change + quiet);
        if until > self.now { Some(until) } else { None }
    }
}
