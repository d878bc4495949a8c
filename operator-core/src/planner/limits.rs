//! Puts off a handler that is due: for its `debounce`, or until its `concurrency` and `rate` allow
//! a run.

use super::{Cause, HandlerIndex, Matcher, Planner, evaluation::Ready, state::Debounce};
use crate::{object::Object, time::Time};

/// Under constant change, a handler runs after this many times its `debounce`.
const LONGEST_DEBOUNCE: u32 = 5;

impl Planner<'_> {
    /// The first of `ready` that may start now. `wake` moves up to when a debounce ends.
    pub(super) fn first_allowed(
        &mut self,
        ready: &[Ready],
        object: &Object,
        matcher: &mut dyn Matcher,
        wake: &mut Option<Time>,
    ) -> Option<Ready> {
        for &(index, cause) in ready {
            match self.debounced_until(index, cause, object).filter(|_| matcher.debounces()) {
                None if matcher.permits(index) => return Some((index, cause)),
                until => *wake = Time::sooner(*wake, until),
            }
            self.memory.is_put_off = true;
        }
        None
    }

    /// Forgets what belongs to a run that is no longer due.
    pub(super) fn keep_waits_of(&mut self, ready: &[Ready]) {
        let Some(in_flight) = &mut self.memory.in_flight else { return };
        in_flight
            .debounces
            .retain(|debounce| ready.iter().any(|(index, _)| *index == debounce.handler));
        let mut triggers = std::mem::take(&mut in_flight.triggers);
        triggers.retain(|(index, _)| self.memory.progress(&self.rules.handlers[*index]).is_some());
        self.memory.in_flight().triggers = triggers;
    }

    /// Notes a change that concerns this handler.
    pub(super) fn restart_debounce(&mut self, index: HandlerIndex) {
        if self.rules.handlers[index].limits.debounce.is_none() {
            return;
        }
        let (now, debounces) = (self.now, &mut self.memory.in_flight().debounces);
        match debounces.iter_mut().find(|debounce| debounce.handler == index) {
            Some(debounce) => debounce.last = now,
            None => debounces.push(Debounce { handler: index, input: None, first: now, last: now }),
        }
    }

    fn debounced_until(
        &mut self,
        index: HandlerIndex,
        cause: Cause,
        object: &Object,
    ) -> Option<Time> {
        let handler = &self.rules.handlers[index];
        let quiet = handler.limits.debounce?;
        let (input, entry) = (self.rules.input(handler, object), self.memory.known(handler)?);
        let handled = entry.digest.filter(|_| cause == Cause::Reconcile);
        let attempted = entry.open.as_ref().and_then(|open| open.input).or(handled);
        let is_own = |debounce: &&mut Debounce| debounce.handler == index;
        let seen = self
            .memory
            .in_flight()
            .debounces
            .iter_mut()
            .find(is_own)
            .and_then(|debounce| debounce.input);
        // A retry, a requeue and the run at start follow no change.
        if seen.or(attempted).map_or(!self.is_due_to_start(cause), |known| known != input) {
            self.restart_debounce(index);
        }
        let debounce = self.memory.in_flight().debounces.iter_mut().find(is_own)?;
        debounce.input = Some(input);
        let until =
            (debounce.last + quiet).min(debounce.first + quiet.saturating_mul(LONGEST_DEBOUNCE));
        (until > self.now).then_some(until)
    }
}
