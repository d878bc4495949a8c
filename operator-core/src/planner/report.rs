//! An object's handler states, for `inspect` and for the metrics.

use std::{num::NonZeroU64, sync::Arc};

use serde::Serialize;

use super::{
    Handler, HandlerKind, Matcher, Notice, Planner, Reason, conditions, input::FilterResult,
    timer::Period,
};
use crate::{
    json::patch,
    stored::{
        record::Progress,
        ticks::{TickTrouble, Ticks},
    },
    time::Time,
};

/// One handler's state for one object, according to the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// The filter does not match.
    Unmatched,
    /// It has nothing to do.
    Idle,
    /// It has run, and runs only once.
    Done,
    /// It is running, or runs as soon as an operator gets to it.
    Due,
    /// It has work, and must wait for another handler or for the object to be fixed.
    Held,
    /// It said `Waiting`.
    Waiting,
    /// It failed, and is tried again.
    Retrying,
    /// It failed for good.
    Parked,
    /// It keeps no record: only the running operator knows.
    Unrecorded,
}

/// One line of `inspect`.
#[derive(Clone, Debug)]
pub struct HandlerStatus {
    /// The handler's key.
    pub handler: Arc<str>,
    /// Its state.
    pub state: State,
    /// Failed attempts at the unfinished change.
    pub failures: u32,
    /// Why the last attempt did not finish.
    pub error: Option<String>,
    /// When the next attempt is due.
    pub next: Option<Time>,
    /// For a timer whose ticks are stored: the time of its last finished tick.
    pub last_tick: Option<Time>,
    /// For a timer: the time of the tick that is under way or comes next, if that can be known
    /// outside the running operator.
    pub next_tick: Option<Time>,
}

/// What is wrong with an object, as a running operator knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Trouble {
    /// A handler or a write has failed, and is tried again.
    pub failing: bool,
    /// A handler has failed for good.
    pub parked: bool,
    /// A handler has returned `Waiting`.
    pub waiting: bool,
    /// The API server has pruned or rejected a result, or a rival keeps undoing it.
    pub unstored: bool,
    /// No handler can run until a person acts.
    pub held: bool,
    /// It has the pause annotation.
    pub paused: bool,
    /// It is being deleted, and waits for our finalizer.
    pub awaits_finalizer: bool,
    /// A handler is due, and waits for its `concurrency`, `rate` or `debounce`.
    pub limited: bool,
    /// The time on the wall clock after which a tick of one of its timers is overdue, in Unix
    /// milliseconds. Each object has this, so it is smaller than an `Option<Time>`.
    pub tick_overdue_after: Option<NonZeroU64>,
}

impl State {
    /// The state of an unrecorded handler, derived from the reason of its status condition.
    pub fn of_condition(reason: &str) -> Self {
        match reason {
            conditions::FAILED => Self::Parked,
            conditions::RETRYING => Self::Retrying,
            conditions::WAITING => Self::Waiting,
            conditions::SUCCEEDED => Self::Idle,
            // A handler's own reason does not say what follows.
            _ => Self::Unrecorded,
        }
    }
}

impl Planner<'_> {
    /// What is wrong with the object, once [`plan`](Self::plan) has said to wait. The caller sets
    /// `limited`, which it knows from that step.
    pub fn trouble(&self) -> Trouble {
        let paused = self.is_paused();
        let mut trouble = Trouble {
            failing: !paused && self.memory.outbox.has_failed_write(),
            unstored: !self.memory.outbox.shelf().is_empty(),
            held: self.memory.notices.holds().next().is_some(),
            paused,
            awaits_finalizer: self.object.is_deleting() && self.has_finalizer(),
            tick_overdue_after: self.tick_overdue_after().and_then(|time| NonZeroU64::new(time.0)),
            ..Trouble::default()
        };
        if !paused {
            // The record may also have the entries of handlers that only another release has.
            for open in self
                .rules
                .handlers
                .iter()
                .filter_map(|handler| self.memory.handlers.progress(handler))
            {
                trouble.parked |= open.parked;
                trouble.waiting |= open.waiting;
                trouble.failing |= open.error.is_some() && !open.waiting && !open.parked;
            }
        }
        trouble
    }

    /// Each handler's state for an object, for a planner with a new `Memory`. A hold on the whole
    /// object, and a result that waits in the record, are reported in the notices.
    pub fn explain(&mut self, matcher: &mut dyn Matcher) -> Vec<HandlerStatus> {
        if !self.read_object() {
            return Vec::new();
        }
        if let Some(adoption) = self.adopt_from_kopf(matcher) {
            let Some(write) = adoption.first_write else { return Vec::new() };
            let adopted = self.object.patched(&write.patch);
            return self.for_state(&adopted).explain(matcher);
        }
        self.explain_unstored_results();
        let stored = self.memory.handlers.record().clone();
        let due = self.evaluate(matcher);
        let mut statuses = Vec::new();
        for (index, handler) in self.rules.indexed() {
            let is_implicit = matches!(handler.kind, HandlerKind::Finally(_) | HandlerKind::Sweep);
            if is_implicit && self.memory.handlers.get(handler).is_none() {
                continue;
            }
            let Progress { failures, error, next, .. } =
                self.memory.handlers.progress(handler).cloned().unwrap_or_default();
            let mut status = HandlerStatus {
                handler: handler.key.clone(),
                state: self.state_of(handler, due.is_ready(index), matcher),
                failures,
                error,
                next,
                last_tick: None,
                next_tick: None,
            };
            if status.state != State::Unmatched {
                self.explain_ticks(handler, stored.ticks_of(&handler.key), &mut status);
            }
            statuses.push(status);
        }
        statuses
    }

    /// Adds what is known of a timer from its schedule and from its `stored` ticks.
    fn explain_ticks(&self, handler: &Handler, stored: Option<&Ticks>, status: &mut HandlerStatus) {
        let tick = match self.tick_for(handler) {
            None => return,
            Some(Err(why)) => {
                status.state = State::Parked;
                status.error = Some(why);
                return;
            }
            Some(Ok(tick)) => tick,
        };
        let Some(stored) = stored else {
            // An interval counts from a moment that only the running operator knows.
            if let Period::Cron(_) = tick.period {
                status.next_tick = Some(tick.scheduled);
            }
            return;
        };
        status.last_tick = stored.last;
        status.next_tick = Some(stored.next);
        status.state = match &stored.trouble {
            Some(TickTrouble::Failed { error, .. }) => {
                status.error = Some(error.clone());
                State::Parked
            }
            Some(TickTrouble::Waiting) => State::Waiting,
            Some(TickTrouble::Retrying) => State::Retrying,
            None if stored.next <= self.skew.to_wall(self.now) => State::Due,
            None => State::Idle,
        };
    }

    fn explain_unstored_results(&mut self) {
        for shelved in self.memory.outbox.shelf() {
            let members: Vec<_> = patch::members(&shelved.status).map(|(key, _)| &**key).collect();
            let message = format!(
                "the result of {} is not in the status yet: {}; is the CRD up to date?",
                shelved.key,
                members.join(", ")
            );
            self.notices.push(Notice::new(Reason::ResultNotWritten, None, message));
        }
    }

    fn state_of(&self, handler: &Handler, is_due: bool, matcher: &mut dyn Matcher) -> State {
        let object = self.object;
        let filter_result = self.rules.filter_result(handler, object, matcher);
        let filtered_out =
            matches!(filter_result, FilterResult::NotSelected | FilterResult::NotMatched);
        let kind = &handler.kind;
        let runs_unmatched = matches!(kind, HandlerKind::Delete { unmatched: true, .. });
        let overtaken = object.is_deleting()
            && matches!(kind, HandlerKind::Create | HandlerKind::Update | HandlerKind::Field);
        match self.memory.handlers.progress(handler) {
            _ if self.memory.handlers.is_done(handler) && kind.is_recorded() => State::Done,
            _ if filtered_out && !is_due && !runs_unmatched => State::Unmatched,
            _ if !handler.kind.is_recorded() => State::Unrecorded,
            _ if overtaken => State::Idle,
            Some(open) if open.parked => State::Parked,
            Some(open) if open.waiting => State::Waiting,
            Some(open) if open.error.is_some() => State::Retrying,
            _ if is_due && self.is_paused() => State::Held,
            _ if is_due => State::Due,
            Some(_) => State::Held,
            None if matches!(handler.kind, HandlerKind::Create) => State::Held,
            None if object.is_deleting() && self.has_finalizer() => State::Held,
            None => State::Idle,
        }
    }
}
