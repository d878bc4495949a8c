//! Recovery from failed writes.

use std::time::Duration;

use crate::{
    backoff::Backoff,
    failure::{Cause, Failure, Policy},
    json::patch,
    object::Object,
    planner::{
        HandlerIndex, Planner, Severity,
        state::{Block, Part, Write},
    },
    time::Time,
};

/// The reason of the Event for a record or a finalizer that cannot be written.
pub const RECORD_NOT_WRITTEN: &str = "RecordNotWritten";
/// The reason of the Event for a write that admission denied.
pub const DENIED: &str = "Denied";
const REREADS_WITHOUT_A_PAUSE: u32 = 5;
const MISSES_BEFORE_WARNING: u32 = 30;

/// What the caller does after a failed request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recovery {
    /// Plan again.
    Replan,
    /// At this time, read the object from the server and then plan again.
    Reread(Time),
}

impl Part {
    fn reason(self) -> &'static str {
        if self == Self::Record { RECORD_NOT_WRITTEN } else { "ResultNotWritten" }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Status => "the status",
            Self::Edit => "the handler's changes",
            Self::Record => "the record or the finalizer",
        }
    }
}

impl Planner<'_> {
    fn block_mut(&mut self, part: Part) -> &mut Option<Block> {
        let in_flight = self.memory.in_flight();
        if part == Part::Record {
            &mut in_flight.record_block
        } else {
            &mut in_flight.outcome_block
        }
    }

    pub(super) fn block(&self, part: Part) -> Option<&Block> {
        let in_flight = self.memory.in_flight.as_ref()?;
        if part == Part::Record { &in_flight.record_block } else { &in_flight.outcome_block }
            .as_ref()
    }

    pub(super) fn is_blocked(&self, part: Part) -> bool {
        self.block(part).is_some_and(|block| block.until > Some(self.now))
    }

    pub(super) fn unblock(&mut self, part: Part) {
        let Some(in_flight) = &mut self.memory.in_flight else { return };
        in_flight.misses = 0;
        if self.block_mut(part).take().is_some() {
            self.memory.resolve(part.reason());
        }
    }

    /// `write` was sent to the state `object`, and failed.
    pub fn write_failed(&mut self, write: &Write, object: &Object, failure: &Failure) -> Recovery {
        let policy = failure.policy();
        self.memory.in_flight().had_conflict =
            *failure.cause() == Cause::Conflict && !write.is_json_patch;
        let pending =
            self.memory.in_flight().pending.front_mut().filter(|_| write.part != Part::Record);
        let author = pending.as_ref().and_then(|pending| pending.author);
        if let Some(pending) = pending.filter(|_| *failure.cause() == Cause::Unavailable) {
            pending.unconfirmed = Some(Box::new((write.clone(), object.clone())));
        }
        // A 404 can also mean that the subresource was removed, so only a read proves the object
        // gone.
        if matches!(policy, Policy::Reread | Policy::Forget) {
            return self.missed(object, failure);
        }
        let carries_record =
            write.patch["metadata"]["annotations"].get(self.rules.operator.record()).is_some();
        if *failure.cause() == Cause::TooLarge
            && carries_record
            && self.memory.record.forget_a_state()
        {
            while self.memory.record.forget_a_state() {}
            return Recovery::Replan;
        }
        let has_no_room = &mut self.memory.in_flight().has_no_room;
        if *failure.cause() == Cause::TooLarge
            && carries_record
            && !std::mem::replace(has_no_room, true)
        {
            return Recovery::Replan;
        }
        if policy == Policy::GiveUp && write.part != Part::Record {
            self.give_up(write, object, author, failure);
            return Recovery::Replan;
        }
        let for_people = matches!(policy, Policy::Hold | Policy::GiveUp);
        let refused =
            for_people || matches!(failure.cause(), Cause::Rbac | Cause::Forbidden | Cause::Quota);
        let sequel = if for_people { "waiting for the object to change" } else { "retrying" };
        let message = format!("cannot write {}: {failure}; {sequel}", write.part.noun());
        if self.memory.first_report(write.part.reason(), &message) {
            let is_denied = matches!(failure.cause(), Cause::Denied(_));
            let reason = if is_denied { DENIED } else { write.part.reason() };
            self.notify(Severity::Warning, reason, author, message);
        }
        // A deleting object will not change again and someone is waiting, so it is rechecked
        // sooner.
        let backoff = match (for_people, object.is_deleting()) {
            (true, true) => Backoff::DELETION_RECHECK,
            (true, false) => Backoff::RECHECK,
            (false, _) => Backoff::REQUEST,
        };
        self.back_off(
            write.part,
            object,
            refused,
            backoff,
            failure.retry_after().unwrap_or_default(),
        );
        Recovery::Replan
    }

    fn back_off(
        &mut self,
        part: Part,
        object: &Object,
        refused: bool,
        backoff: Backoff,
        least: Duration,
    ) {
        self.memory.seen = Some(object.version());
        let last = self.block(part);
        let failures = last.map_or(1, |last| last.failures.saturating_add(1));
        let overtaken = last.is_some_and(|last| last.overtaken);
        let pause =
            Block::pause(self.now, self.now + backoff.delay(failures, object.uid()).max(least));
        *self.block_mut(part) =
            Some(Block { failures, refused, lifts: refused, overtaken, ..pause });
    }

    /// Backs off after a mutating webhook removed our record or finalizer. Retrying at once would
    /// loop.
    pub(super) fn undone(&mut self, after: &Object) {
        if !after.is_deleting() {
            let message =
                "the server took the record or the finalizer back out; look for a mutating webhook";
            self.warn_once(Part::Record.reason(), None, message.into());
        }
        let backoff =
            if after.is_deleting() { Backoff::DELETION_RECHECK } else { Backoff::RECHECK };
        self.back_off(Part::Record, after, true, backoff, Duration::ZERO);
    }

    fn give_up(
        &mut self,
        write: &Write,
        object: &Object,
        author: Option<HandlerIndex>,
        failure: &Failure,
    ) {
        let names_status =
            write.change.get("status").is_some() && failure.message().contains("status");
        let status_at_fault =
            names_status || patch::members(&write.change).all(|(key, _)| key == "status");
        let in_flight = self.memory.in_flight();
        if status_at_fault {
            in_flight.outdated.retain(|outdated| !outdated.is_decided);
            in_flight.derived.clear();
        }
        match in_flight.pending.front_mut() {
            // kstatus is derived anew for each state, so the same write would be tried again.
            Some(pending) if status_at_fault && pending.status.is_empty() => {
                self.mark_futile(&write.change, object)
            }
            Some(pending) if status_at_fault => {
                pending.status.clear();
                in_flight.status_rejected_at = object.generation();
            }
            Some(pending) => pending.edits.clear(),
            None => {}
        }
        let what = if status_at_fault { Part::Status } else { Part::Edit }.noun();
        let message =
            format!("the server rejected {what}: {failure}; the handler is not run again for that");
        self.warn_once("ResultRejected", author, message);
    }

    /// The object could not be read again.
    pub fn read_failed(&mut self, uid: &str, failure: &Failure) -> Time {
        let in_flight = self.memory.in_flight();
        in_flight.misses = in_flight.misses.saturating_add(1);
        let delay = Backoff::REQUEST.delay(in_flight.misses, uid);
        let message = format!("cannot read the object again: {failure}; retrying");
        self.warn_once(Part::Record.reason(), None, message);
        self.now + delay.max(failure.retry_after().unwrap_or_default())
    }

    fn missed(&mut self, object: &Object, failure: &Failure) -> Recovery {
        let in_flight = self.memory.in_flight();
        in_flight.misses = in_flight.misses.saturating_add(1);
        let misses = in_flight.misses;
        if misses == MISSES_BEFORE_WARNING {
            let message = format!("{misses} writes in a row failed: {failure}; retrying");
            self.notify(Severity::Warning, "WriteContended", None, message);
        }
        let excess = misses.checked_sub(REREADS_WITHOUT_A_PAUSE);
        let pause = excess.map(|excess| Backoff::CONTENTION.delay(excess, object.uid()));
        Recovery::Reread(self.now + pause.unwrap_or_default())
    }
}
