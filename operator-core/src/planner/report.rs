//! An object's handler states, for `inspect` and for the metrics.

use std::sync::Arc;

use serde::Serialize;

use super::{Handler, HandlerKind, Matcher, Planner, Step, condition, input::FilterResult};
use crate::{object::Object, stored::record::Progress, time::Time};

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
}

/// What is wrong with an object, as a running operator knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Trouble {
    /// A handler or a write has failed, and is tried again.
    pub failing: bool,
    /// A handler has failed for good.
    pub parked: bool,
    /// No handler can run until a person acts.
    pub held: bool,
    /// It has the pause annotation.
    pub paused: bool,
    /// It is being deleted, and waits for our finalizer.
    pub awaits_finalizer: bool,
    /// A handler is due, and waits for its `concurrency`, `rate` or `debounce`.
    pub limited: bool,
}

impl State {
    /// The state of an unrecorded handler, derived from the reason of its status condition.
    pub fn of_condition(reason: &str) -> Self {
        match reason {
            condition::FAILED => Self::Parked,
            condition::RETRYING => Self::Retrying,
            condition::WAITING => Self::Waiting,
            condition::SUCCEEDED => Self::Idle,
            // A handler's own reason does not say what follows.
            _ => Self::Unrecorded,
        }
    }
}

impl Planner<'_> {
    /// What is wrong with `object`, once [`plan`](Self::plan) has said to wait.
    pub fn trouble(&self, object: &Object) -> Trouble {
        let memory = &*self.memory;
        let entries = || memory.record.entries.iter().chain(memory.volatile.iter());
        let open = || entries().filter_map(|(_, entry)| entry.open.as_deref());
        let retrying = open().any(|open| open.error.is_some() && !open.waiting && !open.parked);
        let paused = object.is_paused_for(&self.rules.operator);
        Trouble {
            failing: !paused && (memory.has_failed_write() || retrying),
            parked: !paused && open().any(|open| open.parked),
            held: memory.is_held(),
            paused,
            limited: memory.is_put_off,
            awaits_finalizer: object.is_deleting() && self.rules.has_finalizer(object),
        }
    }

    /// Each handler's state for an object, for a planner with a new `Memory`. A hold on the whole
    /// object is reported in the notices.
    pub fn explain(&mut self, object: &Object, matcher: &mut dyn Matcher) -> Vec<HandlerStatus> {
        if !self.observe(object) {
            return Vec::new();
        }
        match self.adopt_from_kopf(object, matcher) {
            Some(Step::Write(write)) => {
                return self.explain(&object.patched(&write.patch), matcher);
            }
            Some(_) => return Vec::new(),
            None => {}
        }
        let due = self.evaluate(object, matcher).ready;
        let mut statuses = Vec::new();
        for (index, handler) in self.rules.indexed() {
            let is_due = due.iter().any(|(due, _)| *due == index);
            let is_implicit = matches!(handler.kind, HandlerKind::Finally(_) | HandlerKind::Sweep);
            if is_implicit && self.memory.known(handler).is_none() {
                continue;
            }
            let state = self.state_of(handler, is_due, object, matcher);
            let Progress { failures, error, next, .. } =
                self.memory.progress(handler).cloned().unwrap_or_default();
            statuses.push(HandlerStatus {
                handler: handler.key.clone(),
                state,
                failures,
                error,
                next,
            });
        }
        statuses
    }

    fn state_of(
        &self,
        handler: &Handler,
        is_due: bool,
        object: &Object,
        matcher: &mut dyn Matcher,
    ) -> State {
        let filter_result = self.rules.filter_result(handler, object, matcher);
        let filtered_out =
            matches!(filter_result, FilterResult::NotSelected | FilterResult::NotMatched);
        let kind = &handler.kind;
        let runs_unmatched = matches!(kind, HandlerKind::Delete { unmatched: true, .. });
        let overtaken = object.is_deleting()
            && matches!(kind, HandlerKind::Create | HandlerKind::Update | HandlerKind::Field);
        match self.memory.progress(handler) {
            _ if self.memory.known(handler).is_some_and(|entry| entry.done) => State::Done,
            _ if filtered_out && !is_due && !runs_unmatched => State::Unmatched,
            _ if !handler.kind.is_recorded() => State::Unrecorded,
            _ if overtaken => State::Idle,
            Some(open) if open.parked => State::Parked,
            Some(open) if open.waiting => State::Waiting,
            Some(open) if open.error.is_some() => State::Retrying,
            _ if is_due && object.is_paused_for(&self.rules.operator) => State::Held,
            _ if is_due => State::Due,
            Some(_) => State::Held,
            None if matches!(handler.kind, HandlerKind::Create) => State::Held,
            None if object.is_deleting() && self.rules.has_finalizer(object) => State::Held,
            None => State::Idle,
        }
    }
}
