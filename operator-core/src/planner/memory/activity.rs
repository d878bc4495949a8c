//! What is running for the object, and what has woken the handlers that have yet to start.
//!
//! An object has at most one *call* at a time. Beside it, each daemon is in one of three states: not
//! running, running, or told to stop. A daemon leaves either of the last two when it returns.

use std::sync::Arc;

use super::lean::{Lean, idle};
use crate::{
    brake::Brake,
    json::digest::Digest,
    object::Object,
    planner::{HandlerIndex, Trigger},
    time::Time,
};

#[derive(Debug, Default)]
pub(crate) struct Activity {
    busy: Lean<Busy>,
    rounds: Rounds,
}

#[derive(Debug, Default)]
struct Busy {
    call: Option<Call>,
    last_run: Option<HandlerIndex>,
    daemons: Vec<Daemon>,
    /// What has woken each handler since its last run began.
    triggers: Vec<(HandlerIndex, Arc<Trigger>)>,
    debounces: Vec<Debounce>,
}
idle!(Busy);

#[derive(Debug)]
struct Call {
    handler: HandlerIndex,
    /// The handler's input, with what has been written for the handler itself during the call.
    input: Digest,
    /// The state that has this input, if it is not the state that the handler was called with.
    state: Option<Box<Object>>,
}

#[derive(Debug)]
struct Daemon {
    handler: HandlerIndex,
    is_told_to_stop: bool,
}

/// The changes that a handler with a `debounce` has yet to run for.
#[derive(Debug)]
pub(crate) struct Debounce {
    handler: HandlerIndex,
    /// The handler's input when it was last looked at.
    pub(crate) input: Option<Digest>,
    pub(crate) first_change: Time,
    pub(crate) last_change: Time,
}

/// Counts how often handlers have woken each other since the last cause from outside. A *round* is
/// over when a handler changes something for the second time. The sets have one bit for a handler.
#[derive(Debug, Default)]
struct Rounds {
    /// The handlers whose last run has not been counted.
    uncounted: u32,
    /// The handlers that have changed something in this round.
    in_this_round: u32,
    brake: Brake,
}

/// With more than 32 handlers some share a bit, which can only end a round early.
fn bit(handler: HandlerIndex) -> u32 {
    1 << (handler.0 % u32::BITS)
}

impl Activity {
    pub(crate) fn start_call(&mut self, handler: HandlerIndex, input: Digest) {
        self.start(handler);
        self.busy.call = Some(Call { handler, input, state: None });
    }

    pub(crate) fn start_daemon(&mut self, handler: HandlerIndex) {
        self.start(handler);
        self.busy.daemons.push(Daemon { handler, is_told_to_stop: false });
    }

    fn start(&mut self, handler: HandlerIndex) {
        self.take_trigger(handler);
        self.busy.debounces.retain(|debounce| debounce.handler != handler);
        self.busy.last_run = Some(handler);
    }

    /// Whether this handler is being called, or is a daemon that has not returned.
    pub(crate) fn is_running(&self, handler: HandlerIndex) -> bool {
        self.busy.call.as_ref().is_some_and(|call| call.handler == handler)
            || self.daemons().any(|daemon| daemon == handler)
    }

    pub(crate) fn has_call(&self) -> bool {
        self.busy.call.is_some()
    }

    /// A write of the handler's own has changed its input from `was` to `is`, and made `state`.
    pub(crate) fn rebase_call(
        &mut self,
        handler: HandlerIndex,
        was: Digest,
        is: Digest,
        state: &Object,
    ) {
        if let Some(call) = self.busy.if_any().and_then(|busy| busy.call.as_mut())
            && call.handler == handler
            && call.input == was
        {
            call.input = is;
            call.state = Some(Box::new(state.clone()));
        }
    }

    /// Returns the input and the state that the call has been rebased on, if it has been.
    pub(crate) fn end_call(&mut self, handler: HandlerIndex) -> Option<(Digest, Box<Object>)> {
        let call = self.busy.if_any()?.call.take_if(|call| call.handler == handler)?;
        Some((call.input, call.state?))
    }

    /// The handler that started last, unless the object has come to rest since.
    pub(crate) fn last_run(&self) -> Option<HandlerIndex> {
        self.busy.last_run
    }

    /// The daemons that have not returned, whether or not they were told to stop.
    pub(crate) fn daemons(&self) -> impl Iterator<Item = HandlerIndex> {
        self.busy.daemons.iter().map(|daemon| daemon.handler)
    }

    pub(crate) fn unstopped_daemons(&self) -> impl Iterator<Item = HandlerIndex> {
        let unstopped = self.busy.daemons.iter().filter(|daemon| !daemon.is_told_to_stop);
        unstopped.map(|daemon| daemon.handler)
    }

    pub(crate) fn tell_daemon_to_stop(&mut self, handler: HandlerIndex) {
        for daemon in &mut self.busy.daemons {
            daemon.is_told_to_stop |= daemon.handler == handler;
        }
    }

    /// Returns whether the daemon had been told to stop.
    pub(crate) fn end_daemon(&mut self, handler: HandlerIndex) -> bool {
        let daemons = &mut self.busy.daemons;
        let position = daemons.iter().position(|daemon| daemon.handler == handler);
        position.is_some_and(|position| daemons.remove(position).is_told_to_stop)
    }

    pub(crate) fn trigger(&self, handler: HandlerIndex) -> Option<&Trigger> {
        let (_, trigger) = self.busy.triggers.iter().find(|(woken, _)| *woken == handler)?;
        Some(trigger)
    }

    pub(crate) fn set_trigger(&mut self, handler: HandlerIndex, trigger: Arc<Trigger>) {
        self.take_trigger(handler);
        self.busy.triggers.push((handler, trigger));
    }

    pub(crate) fn take_trigger(&mut self, handler: HandlerIndex) -> Option<Arc<Trigger>> {
        let triggers = &mut self.busy.if_any()?.triggers;
        let position = triggers.iter().position(|(woken, _)| *woken == handler)?;
        let (_, trigger) = triggers.remove(position);
        Some(trigger)
    }

    pub(crate) fn debounce(&self, handler: HandlerIndex) -> Option<&Debounce> {
        self.busy.debounces.iter().find(|debounce| debounce.handler == handler)
    }

    fn debounce_mut(&mut self, handler: HandlerIndex) -> Option<&mut Debounce> {
        self.busy.if_any()?.debounces.iter_mut().find(|debounce| debounce.handler == handler)
    }

    pub(crate) fn restart_debounce(&mut self, handler: HandlerIndex, now: Time) {
        match self.debounce_mut(handler) {
            Some(debounce) => debounce.last_change = now,
            None => self.busy.debounces.push(Debounce {
                handler,
                input: None,
                first_change: now,
                last_change: now,
            }),
        }
    }

    pub(crate) fn note_debounced_input(&mut self, handler: HandlerIndex, input: Digest) {
        if let Some(debounce) = self.debounce_mut(handler) {
            debounce.input = Some(input);
        }
    }

    /// A trigger stays while its handler has work, and a debounce while its handler is ready.
    pub(crate) fn retain_waits(
        &mut self,
        has_work: impl Fn(HandlerIndex) -> bool,
        is_ready: impl Fn(HandlerIndex) -> bool,
    ) {
        if let Some(busy) = self.busy.if_any() {
            busy.triggers.retain(|(handler, _)| has_work(*handler));
            busy.debounces.retain(|debounce| is_ready(debounce.handler));
        }
    }

    /// The brake on handlers that keep waking each other.
    pub(crate) fn loop_brake(&self) -> Brake {
        self.rounds.brake
    }

    /// A handler that can be part of a loop has run.
    pub(crate) fn note_run(&mut self, handler: HandlerIndex) {
        self.rounds.uncounted |= bit(handler);
    }

    /// The handler's last run has changed something. A run counts once, however much it changes.
    /// Returns whether the brake has just engaged.
    pub(crate) fn count_change(&mut self, handler: HandlerIndex, now: Time, seed: &str) -> bool {
        let rounds = &mut self.rounds;
        if rounds.uncounted & bit(handler) == 0 {
            return false;
        }
        rounds.uncounted &= !bit(handler);
        if rounds.in_this_round & bit(handler) == 0 {
            rounds.in_this_round |= bit(handler);
            return false;
        }
        rounds.in_this_round = bit(handler);
        rounds.brake.count_redo(now, seed)
    }

    pub(crate) fn reset_rounds(&mut self) {
        self.rounds = Rounds::default();
    }

    pub(super) fn rest(&mut self) {
        if let Some(busy) = self.busy.if_any() {
            busy.last_run = None;
        }
        self.busy.free_if(|busy| {
            busy.daemons.is_empty() && busy.triggers.is_empty() && busy.debounces.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: HandlerIndex = HandlerIndex(0);
    const B: HandlerIndex = HandlerIndex(1);

    #[test]
    fn a_daemon_runs_until_it_returns_and_is_told_to_stop_once() {
        let mut activity = Activity::default();
        activity.start_daemon(A);
        activity.start_daemon(B);
        activity.tell_daemon_to_stop(A);
        activity.rest();
        assert_eq!(activity.unstopped_daemons().collect::<Vec<_>>(), [B]);
        assert_eq!(activity.daemons().count(), 2);
        assert_eq!((activity.end_daemon(A), activity.end_daemon(B)), (true, false));
    }

    #[test]
    fn the_last_wake_is_the_trigger_and_a_start_uses_it_up() {
        let mut activity = Activity::default();
        activity.set_trigger(A, Trigger::Start.into());
        activity.set_trigger(A, Trigger::Retry.into());
        assert_eq!(activity.trigger(A), Some(&Trigger::Retry));
        activity.start_call(A, Digest::default());
        assert_eq!(activity.trigger(A), None);
    }

    #[test]
    fn two_handlers_that_wake_each_other_engage_the_brake_once() {
        let mut activity = Activity::default();
        let mut warnings = 0;
        for handler in [A, B].repeat(12) {
            activity.note_run(handler);
            warnings += u32::from(activity.count_change(handler, Time(0), ""));
        }
        assert!(warnings == 1 && activity.loop_brake().until(Time(0)).is_some());
    }

    #[test]
    fn one_run_with_many_writes_is_no_loop() {
        let mut activity = Activity::default();
        activity.note_run(A);
        assert!((0..100).all(|_| !activity.count_change(A, Time(0), "")));
    }
}
