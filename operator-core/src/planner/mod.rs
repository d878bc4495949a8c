//! What to do next about one object.
//!
//! [`Planner::plan`] is a function of the object, its [`Memory`], the [`Rules`] and the time. The
//! caller carries out the [`Step`], reports how it went, and asks again. Nothing here does I/O.

mod adoption;
mod children;
mod condition;
mod deletion;
mod evaluation;
mod finalizer;
mod input;
mod kstatus;
mod limits;
mod load;
mod loops;
mod memory;
mod outcome;
mod report;
mod rules;
mod run;
mod scope;
mod state;
mod timer;
mod trigger;
mod version;
mod wake;
mod writes;

use std::sync::Arc;

use self::{
    evaluation::{DueHandlers, Ready},
    input::FilterResult,
    state::Hold,
};
use crate::{object::Object, time::Time};

pub use finalizer::ANNOUNCE_AFTER;
pub use memory::Memory;
pub use outcome::{Fault, FaultKind, GAVE_UP, Outcome, RECOVERED};
pub use report::{HandlerStatus, State, Trouble};
pub use rules::{
    Errors, Expect, Filter, Handler, HandlerIndex, HandlerKind, Limits, Previous, Retry, Rules,
};
pub use run::{Cause, EventKind, Run, StepError};
pub use state::Write;
pub use timer::{Period, Timer};
pub use trigger::{Related, Trigger};
pub use version::{Earlier, RecordedIn};
pub use writes::{DENIED, RECORD_NOT_WRITTEN, Recovery};

const PAUSED: &str = "Paused";

/// One thing to do.
#[derive(Debug)]
pub enum Step {
    /// Send the patch, then call [`Planner::written`] or [`Planner::write_failed`].
    Write(Write),
    /// Call the handler, then [`Planner::finished`].
    Run(Run),
    /// Start the daemon in the background, and call [`Planner::finished`] when it has ended.
    StartDaemon(Run),
    /// Tell the daemon with this index to stop.
    StopDaemon(HandlerIndex),
    /// Nothing until the object changes, or until this time.
    Wait(Option<Time>),
    /// The object is gone or out of scope, and nothing is left to do for it.
    Forget,
}

/// Answers the questions about an object that need the user's types. An error says what is wrong.
pub trait Matcher {
    /// Whether the object decodes as the handler's type.
    fn decodes(&mut self, handler: &Handler) -> Result<(), String>;
    /// What the handler's `when` says.
    fn accepts(&mut self, handler: &Handler) -> Result<bool, String>;
    /// Whether a handler waits for its `debounce`.
    fn debounces(&self) -> bool {
        true
    }
    /// Whether the handler may start, as far as its `concurrency`, its `rate` and the caches go. If
    /// not, the caller plans again once it may.
    fn permits(&mut self, _handler: HandlerIndex) -> bool {
        true
    }
}

/// How much a [`Notice`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// All is well.
    Info,
    /// Something is wrong, and will be tried again or has been worked around.
    Warning,
    /// A handler has failed for good.
    Error,
}

/// Something to tell people about the object, in the log and as an Event.
#[derive(Clone, Debug)]
pub struct Notice {
    /// How much it matters.
    pub severity: Severity,
    /// The Event's reason.
    pub reason: &'static str,
    /// The key of the handler that it concerns.
    pub handler: Option<Arc<str>>,
    /// What happened, and what follows.
    pub message: String,
    /// What differs from one repeat to the next. The Event leaves it out, so that repeats are
    /// counted.
    pub detail: Option<String>,
}

/// Decides for one object at one moment.
pub struct Planner<'a> {
    /// The resource's handlers.
    pub rules: &'a Rules,
    /// What this process knows about the object.
    pub memory: &'a mut Memory,
    /// The time.
    pub now: Time,
    /// Whether status is written through `/status`.
    pub status_subresource: bool,
    /// Where notices are left for the caller.
    pub notices: &'a mut Vec<Notice>,
}

impl Planner<'_> {
    /// The next step for `object`, which must be no older than any state that was given before.
    pub fn plan(&mut self, object: &Object, matcher: &mut dyn Matcher) -> Step {
        self.memory.is_put_off = false;
        if !self.observe(object) {
            return if self.memory.gone || self.memory.is_out_of_scope {
                Step::Forget
            } else {
                Step::Wait(None)
            };
        }
        self.record_cascade(object);
        if !self.memory.gone && self.memory.has_outcome() {
            self.derive_conditions(object, None, matcher);
            if let Some(write) = self.deliver(object) {
                return Step::Write(write);
            }
        }
        if self.memory.is_out_of_scope {
            return self.leave_scope(object, matcher);
        }
        if object.is_paused_for(&self.rules.operator) {
            return self.pause(object);
        }
        self.memory.resolve(PAUSED);
        if let Some(step) = self.adopt_from_kopf(object, matcher) {
            return step;
        }
        let mut due = self.evaluate(object, matcher);
        if let Some(daemon) = self.memory.stop_daemon_except(&due.daemons) {
            return Step::StopDaemon(daemon);
        }
        if self.memory.gone {
            return match self.first_allowed(&due.ready, object, matcher, &mut None) {
                Some((index, cause)) => self.start(index, cause, object),
                None if self.memory.has_daemons() || self.memory.is_put_off => Step::Wait(None),
                None => Step::Forget,
            };
        }

        self.outdate_kstatus(object);
        self.outdate_reverted_conditions(object, matcher);
        self.derive_conditions(object, Some(&due), matcher);
        if let Some(write) = self.deliver(object) {
            return Step::Write(write);
        }

        let finalizer = due.finalizer.filter(|wanted| *wanted != self.rules.has_finalizer(object));
        self.drop_needless_block(object, finalizer);
        self.brake(object, finalizer);
        let can_save = self.can_save();
        let next = self.choose(&mut due, object, finalizer, matcher);
        if can_save
            && self.must_save(next.map(|(index, _)| index), object, finalizer)
            && let Some(write) = self.save(object, finalizer, None)
        {
            return Step::Write(write);
        }
        match next {
            Some((index, cause)) => self.start(index, cause, object),
            None => Step::Wait(Time::sooner(due.wake, self.memory.rest())),
        }
    }

    /// While a handler runs: a daemon that must be told to stop.
    pub fn daemon_to_stop(
        &mut self,
        object: &Object,
        matcher: &mut dyn Matcher,
    ) -> Option<HandlerIndex> {
        let is_leaving = object.is_deleting() || self.memory.gone || self.memory.is_out_of_scope;
        let is_active = !is_leaving && !object.is_paused_for(&self.rules.operator);
        let mut goes_on = |index: &HandlerIndex| {
            let result = self.rules.filter_result(&self.rules.handlers[*index], object, matcher);
            matches!(result, FilterResult::Matches | FilterResult::Unknown(_))
        };
        let wanted: Vec<_> =
            self.memory.daemons().filter(|index| is_active && goes_on(index)).collect();
        self.memory.stop_daemon_except(&wanted)
    }

    /// Starts no handler and leaves the finalizer alone, but still stores finished work.
    fn pause(&mut self, object: &Object) -> Step {
        if self.memory.first_report(PAUSED, "") {
            let message =
                format!("paused until its annotation {} is removed", self.rules.operator.paused());
            self.notify(Severity::Info, PAUSED, None, message);
        }
        if let Some(daemon) = self.memory.stop_daemon_except(&[]) {
            return Step::StopDaemon(daemon);
        }
        if self.memory.gone {
            return if self.memory.has_daemons() { Step::Wait(None) } else { Step::Forget };
        }
        if self.memory.unsaved && !self.memory.has_outcome() {
            self.drop_needless_block(object, None);
            if self.can_save()
                && let Some(write) = self.save(object, None, None)
            {
                return Step::Write(write);
            }
        }
        Step::Wait(self.memory.rest().filter(|_| !self.memory.is_saved()))
    }

    fn choose(
        &mut self,
        due: &mut DueHandlers,
        object: &Object,
        finalizer: Option<bool>,
        matcher: &mut dyn Matcher,
    ) -> Option<Ready> {
        let DueHandlers { ready, wake, .. } = due;
        self.keep_waits_of(ready);
        let can_save = self.can_save();
        let awaits_outcome = self.memory.outcome_comes_first() && !object.is_deleting();
        let awaits_finalizer = !can_save && finalizer == Some(true);
        if awaits_outcome || awaits_finalizer {
            return None;
        }
        ready.retain(|(index, _)| can_save || !self.rules.handlers[*index].kind.needs_intent());
        // Round-robin, so that a handler whose input keeps changing cannot starve later ones.
        let earlier = ready.partition_point(|(index, _)| Some(*index) <= self.memory.last_run);
        ready.rotate_left(earlier);
        self.first_allowed(ready, object, matcher, wake)
    }

    /// Whether the record must be written before the handler `next` starts.
    fn must_save(
        &mut self,
        next: Option<HandlerIndex>,
        object: &Object,
        finalizer: Option<bool>,
    ) -> bool {
        let kind = next.map(|index| &self.rules.handlers[index].kind);
        // An object can stop matching more than once, so the time in the idempotency key must be
        // stored.
        let is_unmatched =
            matches!(kind, Some(HandlerKind::Delete { .. })) && !object.is_deleting();
        let needs_intent = kind.is_some_and(HandlerKind::needs_intent) || is_unmatched;
        if needs_intent && let Some(index) = next {
            self.begin(index, object);
            return true;
        }
        // A create or delete handler needs no write before it runs, so new record entries can be
        // sent with its outcome. While an outcome is pending, the record waits for it.
        let runs_once = matches!(
            kind,
            Some(HandlerKind::Create | HandlerKind::Delete { .. } | HandlerKind::Sweep)
        );
        finalizer.is_some() || (!self.memory.has_outcome() && (self.memory.unsaved || !runs_once))
    }

    fn notify(
        &mut self,
        severity: Severity,
        reason: &'static str,
        by: Option<HandlerIndex>,
        text: String,
    ) {
        let handler = by.map(|index| self.rules.handlers[index].key.clone());
        self.notices.push(Notice { severity, reason, handler, message: text, detail: None });
    }

    fn set_hold(&mut self, hold: Hold, handler: Option<HandlerIndex>, message: String) {
        let holds = &mut self.memory.in_flight().holds;
        if !holds.contains(&hold) {
            holds.push(hold);
        }
        self.warn_once(hold.reason(), handler, message);
    }

    /// Warns, unless the same warning was given since [`Memory::resolve`] was last called for the
    /// reason.
    fn warn_once(&mut self, reason: &'static str, handler: Option<HandlerIndex>, message: String) {
        if self.memory.first_report(reason, &message) {
            self.notify(Severity::Warning, reason, handler, message);
        }
    }
}
