//! Picks the next step from an [`Agenda`]. This only reads: the memory changes when the caller
//! reports that the step has begun.

use super::{Agenda, Cause, HandlerIndex, HandlerKind, Planner, Run, Write, due::Ready};
use crate::time::Time;

/// One thing to do.
#[derive(Debug)]
pub enum Step {
    /// Send the patch, and report the answer.
    Write(Write),
    /// Call the handler, and report its outcome.
    Run(Run),
    /// Start the daemon in the background, and report its outcome when it has ended.
    StartDaemon(Run),
    /// Tell the daemon with this index to stop.
    StopDaemon(HandlerIndex),
    /// Nothing until the object changes or is woken, or until this time.
    Wait(Option<Time>),
    /// Like `Wait`, but a handler is due and waits for its `debounce` or for [`Permits`].
    Limited(Option<Time>),
    /// The object is gone or out of scope, and nothing is left to do for it.
    Forget,
}

/// The limits on handlers that concern more than one object, and that the caller keeps.
pub trait Permits {
    /// Whether the handler may start, as far as its `concurrency`, its `rate` and the caches go. If
    /// not, the caller plans again once it may.
    fn permits(&mut self, _handler: HandlerIndex) -> bool {
        true
    }

    /// Whether a handler waits for its `debounce`.
    fn debounces(&self) -> bool {
        true
    }
}

impl Planner<'_> {
    /// The next step. `agenda` must come from this planner's [`observe`](Self::observe).
    pub fn plan(&self, mut agenda: Agenda, permits: &mut dyn Permits) -> Step {
        if let Some(write) = agenda.first_write.take() {
            return Step::Write(write);
        }
        let mut running = self.memory.activity.unstopped_daemons();
        if let Some(daemon) = running.find(|daemon| !agenda.daemons.contains(daemon)) {
            return Step::StopDaemon(daemon);
        }
        if let Some(next) = self.first_allowed(&mut agenda, permits) {
            return match self.write_before(next, &mut agenda) {
                Some(write) => Step::Write(write),
                None => self.start(next),
            };
        }
        if let Some(write) = agenda.record_write.or(agenda.last_write) {
            Step::Write(write)
        } else if !agenda.ready.is_empty() {
            Step::Limited(agenda.wake)
        } else if agenda.is_last && !self.memory.has_daemons() {
            Step::Forget
        } else {
            Step::Wait(agenda.wake)
        }
    }

    /// The first handler that is ready and within its limits. Notes when each debounce ends.
    fn first_allowed(&self, agenda: &mut Agenda, permits: &mut dyn Permits) -> Option<Ready> {
        for ready in &agenda.ready {
            let debounced = self.debounced_until(ready.handler);
            if permits.debounces() && debounced.is_some() {
                agenda.wake = Time::sooner(agenda.wake, debounced);
            } else if permits.permits(ready.handler) {
                return Some(*ready);
            }
        }
        None
    }

    /// The write of the record or the finalizer that must come before `next` starts.
    fn write_before(&self, next: Ready, agenda: &mut Agenda) -> Option<Write> {
        if !agenda.can_write_record {
            return None;
        }
        let kind = &self.rules.handlers[next.handler].kind;
        // Store that the handler has begun. An update must run again if the operator crashes and the
        // edit is then reverted. The idempotency key for `unmatched` has the start time in it, which
        // must outlast a crash too.
        if kind.needs_intent() || next.cause == Cause::Unmatched {
            return self.intent_write(next.handler, agenda.finalizer);
        }
        // A handler that runs once needs no entry beforehand. New entries go out with its outcome.
        let runs_once =
            matches!(kind, HandlerKind::Create | HandlerKind::Delete { .. } | HandlerKind::Sweep);
        if runs_once && agenda.finalizer.is_none() && !self.memory.handlers.is_record_behind() {
            return None;
        }
        agenda.record_write.take()
    }

    fn start(&self, next: Ready) -> Step {
        let run = self.run_for(next);
        if next.cause == Cause::Daemon { Step::StartDaemon(run) } else { Step::Run(run) }
    }
}
