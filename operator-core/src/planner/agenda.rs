//! Brings the memory up to date with a state of the object, and lists what there is to do.
//!
//! This is the first half of each decision. It may change the memory: it reads the record, opens a
//! change for each handler whose input differs, and drops writes that would change nothing. The
//! second half, in `step.rs`, only picks from the [`Agenda`].

use super::{
    HandlerIndex, Lifecycle, Matcher, Planner, Reason, Write,
    due::{DueHandlers, Ready},
    input::FilterResult,
    write::OutboxWrite,
};
use crate::time::Time;

/// What there is to do for an object, from the most urgent to the least. It holds for one state of
/// the object, and only until the next [`Event`](super::Event).
#[derive(Debug, Default)]
pub struct Agenda {
    /// A write that comes before all else, such as a handler's result.
    pub(super) first_write: Option<Write>,
    /// The daemons that may go on running. Any other is told to stop.
    pub(super) daemons: Vec<HandlerIndex>,
    /// The handlers that could start now, in the order in which they get their turn.
    pub(super) ready: Vec<Ready>,
    /// The write that stores the record, or adds or removes the finalizer.
    pub(super) record_write: Option<Write>,
    /// `Some(true)` if the finalizer is to be added, and `Some(false)` if it is to be removed.
    pub(super) finalizer: Option<bool>,
    /// Whether the record can be written now. It cannot during a back-off, or if the object is gone.
    pub(super) can_write_record: bool,
    /// A write that is made only if no handler can start, since a quick handler makes it needless.
    pub(super) last_write: Option<Write>,
    /// When there will be something to do, even if nothing changes.
    pub(super) wake: Option<Time>,
    /// Once all of the above is done, the object can be forgotten.
    pub(super) is_last: bool,
}

/// What to do about unstored work while a handler runs.
#[derive(Debug)]
pub enum WriteRetry {
    /// Send the patch, report the answer, and ask again.
    Now(Box<Write>),
    /// Ask again at this time. `None` if no write waits for a time.
    Later(Option<Time>),
}

impl Agenda {
    pub(super) fn writing(write: Write) -> Self {
        Self { first_write: Some(write), ..Self::default() }
    }

    pub(super) fn wake_at(&mut self, time: Option<Time>) {
        self.wake = Time::sooner(self.wake, time);
    }
}

impl Planner<'_> {
    /// Takes in [`Self::object`], and returns what there is to do for it.
    pub fn observe(&mut self, matcher: &mut dyn Matcher) -> Agenda {
        if !self.read_object() {
            return self.agenda_for_a_later_format();
        }
        if self.memory.sighting.take_first_pass() {
            self.unpark_at_start();
        }
        self.record_cascade();
        if self.lifecycle.is_out_of_scope() {
            return self.agenda_for_leaving_the_scope(matcher);
        }
        self.memory.finalizer.stay_in_scope();
        if self.is_paused() {
            return self.agenda_while_paused(matcher);
        }
        self.memory.notices.resolve(Reason::Paused);

        // Without conditions, a handler's result can be written with no look at what else is due.
        if !self.rules.has_conditions()
            && let OutboxWrite::Now(write) = self.next_outbox_write(None, matcher)
        {
            return Agenda::writing(write);
        }
        if let Some(agenda) = self.adopt_from_kopf(matcher) {
            return agenda;
        }
        let due = self.evaluate(matcher);
        if let Lifecycle::Gone(_) = self.lifecycle {
            return Agenda { ready: due.ready, is_last: true, ..Agenda::default() };
        }
        self.agenda_for(due, matcher)
    }

    /// The usual case: the object exists, and is this operator's to handle.
    fn agenda_for(&mut self, due: DueHandlers, matcher: &mut dyn Matcher) -> Agenda {
        let mut agenda = Agenda::default();
        match self.next_outbox_write(Some(&due), matcher) {
            OutboxWrite::Now(write) => return Agenda::writing(write),
            OutboxWrite::IfIdle(write) => agenda.last_write = Some(write),
            OutboxWrite::None => {}
        }
        agenda.wake = Time::sooner(due.wake, self.next_outbox_retry());
        agenda.daemons = due.daemons;
        agenda.finalizer = self.finalizer_change(due.finalizer);
        self.add_record_write(&mut agenda);

        self.forget_needless_waits(&due.ready);
        self.update_debounces(&due.ready);
        let awaits_finalizer = agenda.finalizer == Some(true) && !agenda.can_write_record;
        // Handlers that keep waking each other wait with their writes.
        if !awaits_finalizer && !self.is_slowing_a_loop() {
            agenda.ready = self.in_turn(due.ready, agenda.can_write_record);
        }
        agenda
    }

    /// Orders the handlers that are ready, and leaves out those that must wait for the record.
    fn in_turn(&self, mut ready: Vec<Ready>, can_write_record: bool) -> Vec<Ready> {
        if !can_write_record {
            ready.retain(|ready| !self.rules.handlers[ready.handler].kind.needs_intent());
        }
        // Go on after the handler that ran last, so that one whose input keeps changing cannot
        // starve the later ones.
        if let Some(last) = self.memory.activity.last_run() {
            let earlier = ready.partition_point(|ready| ready.handler <= last);
            ready.rotate_left(earlier);
        }
        ready
    }

    /// A later release has written the record, so this release leaves the object alone.
    fn agenda_for_a_later_format(&self) -> Agenda {
        if self.lifecycle.exists() && !self.lifecycle.is_out_of_scope() {
            Agenda { daemons: self.memory.activity.daemons().collect(), ..Agenda::default() }
        } else {
            Agenda { is_last: true, ..Agenda::default() }
        }
    }

    /// No handler starts and the finalizer is left alone, but finished work is still stored.
    fn agenda_while_paused(&mut self, matcher: &mut dyn Matcher) -> Agenda {
        self.forget_timers_that_skip();
        if let OutboxWrite::Now(write) = self.next_outbox_write(None, matcher) {
            return Agenda::writing(write);
        }
        let annotation = self.rules.operator.paused();
        let message = format!("paused until its annotation {annotation} is removed");
        self.notify_once(Reason::Paused, None, message);
        if !self.lifecycle.exists() {
            return Agenda { is_last: true, ..Agenda::default() };
        }
        let mut agenda = Agenda { wake: self.next_outbox_retry(), ..Agenda::default() };
        if self.memory.handlers.is_record_behind() {
            self.add_record_write(&mut agenda);
        }
        agenda
    }

    /// While a slow handler runs: the next write of earlier work that is not stored.
    pub fn retry_during_call(&mut self, matcher: &mut dyn Matcher) -> WriteRetry {
        if !self.read_object() || !self.lifecycle.exists() {
            return WriteRetry::Later(None);
        }
        if let Some(write) = self.flush(matcher, true) {
            return WriteRetry::Now(Box::new(write));
        }
        let mut agenda = Agenda { wake: self.next_outbox_retry(), ..Agenda::default() };
        self.add_record_write(&mut agenda);
        match agenda.record_write {
            Some(write) => WriteRetry::Now(Box::new(write)),
            None => WriteRetry::Later(agenda.wake),
        }
    }

    /// While a handler runs: a daemon that must be told to stop.
    pub fn daemon_to_stop(&self, matcher: &mut dyn Matcher) -> Option<HandlerIndex> {
        let is_active = self.lifecycle == Lifecycle::Live && !self.is_paused();
        for daemon in self.memory.activity.unstopped_daemons() {
            let handler = &self.rules.handlers[daemon];
            let goes_on = is_active
                && matches!(
                    self.rules.filter_result(handler, self.object, matcher),
                    FilterResult::Matches | FilterResult::Unknown(_)
                );
            if !goes_on {
                return Some(daemon);
            }
        }
        None
    }
}
