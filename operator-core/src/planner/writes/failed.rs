//! What follows when a write has failed.
//!
//! | The failure | Then |
//! |---|---|
//! | A conflict, or a 404 | The object is read again. The next try is a JSON patch. |
//! | The record is too large | The record gives up its previous states. |
//! | The write is invalid | Its parts go one by one. An invalid status is shelved, and an invalid edit fails its attempt. |
//! | Anything else | The write's lane backs off. |

use std::time::Duration;

use crate::{
    backoff::Backoff,
    failure::{Cause, Failure, Policy},
    planner::{
        Planner, Reason, Write,
        memory::{Footprint, Lane, Retry, Unstored},
    },
    time::Time,
};

const REREADS_WITHOUT_A_PAUSE: u32 = 5;
const MISSES_BEFORE_WARNING: u32 = 30;

fn lane_of(write: &Write) -> Lane {
    if write.changes_status() {
        Lane::Status
    } else if write.is_for_record() {
        Lane::Record
    } else {
        Lane::Edit
    }
}

fn reason_for(lane: Lane) -> Reason {
    if lane == Lane::Record { Reason::RecordNotWritten } else { Reason::ResultNotWritten }
}

fn noun_for(lane: Lane) -> &'static str {
    match lane {
        Lane::Status => "the status",
        Lane::Edit => "the handler's changes",
        Lane::Record => "the record or the finalizer",
    }
}

/// Whether the write has several parts, of which any may be the one that the server finds invalid.
fn is_combined(write: &Write) -> bool {
    let parts = usize::from(write.status.is_some())
        + usize::from(write.conditions.is_some())
        + write.edits.len();
    parts > 1 || write.is_strict || (write.changes_status() && write.seq.is_some())
}

impl Planner<'_> {
    /// After a failed request: when the object must be read from the server, before the next plan.
    /// `None` if there is no need.
    pub fn reread_at(&self) -> Option<Time> {
        self.memory.outbox.reread_at()
    }

    pub(crate) fn on_write_failed(&mut self, write: &Write, failure: &Failure) {
        let policy = failure.policy();
        let lane = lane_of(write);
        let outbox = &mut self.memory.outbox;
        outbox.set_reread_at(None);
        outbox.set_had_conflict(*failure.cause() == Cause::Conflict && !write.is_json_patch);
        if *failure.cause() == Cause::Unavailable && lane != Lane::Record {
            outbox.note_unanswered(write, self.object);
        }
        // The write may have added the finalizer all the same, and there is no watch to show that.
        if *failure.cause() == Cause::Unavailable && self.lifecycle.is_out_of_scope() {
            outbox.set_reread_at(Some(self.now));
        }
        // A 404 can also mean that the subresource was removed, so only a read proves the object gone.
        if matches!(policy, Policy::Reread | Policy::Forget) {
            return self.on_miss(failure);
        }
        // A JSON patch has the old values too, and may be too large where a merge patch is not.
        let is_too_large = *failure.cause() == Cause::TooLarge;
        if is_too_large && write.is_json_patch {
            return;
        }
        if is_too_large && write.seq.is_some() {
            let has_shrunk = self.shrink_record();
            if has_shrunk {
                return;
            }
        }
        if policy == Policy::GiveUp && lane != Lane::Record {
            return self.on_rejected(write, failure);
        }
        // Admission may deny an edit that shares its write with the status.
        if write.changes_status() && !write.edits.is_empty() {
            self.memory.outbox.go_one_by_one();
        }
        self.retry_later(write, failure);
    }

    /// Returns whether the next try will be smaller.
    fn shrink_record(&mut self) -> bool {
        let record = self.memory.handlers.record_mut();
        if record.forget_a_state() {
            while record.forget_a_state() {}
            return true;
        }
        // The write that only removes the finalizer then leaves the record out.
        let is_first = !self.memory.outbox.has_no_room();
        self.memory.outbox.note_no_room();
        is_first
    }

    fn retry_later(&mut self, write: &Write, failure: &Failure) {
        let lane = lane_of(write);
        let needs_a_person = matches!(failure.policy(), Policy::Hold | Policy::GiveUp);
        let sequel = if needs_a_person { "waiting for the object to change" } else { "retrying" };
        let message = format!("cannot write {}: {failure}; {sequel}", noun_for(lane));
        if self.memory.notices.is_first(reason_for(lane), &message) {
            let is_denied = matches!(failure.cause(), Cause::Denied(_));
            let reason = if is_denied { Reason::Denied } else { reason_for(lane) };
            self.notify(reason, write.authors().next(), message);
        }
        let backoff = if needs_a_person { self.recheck() } else { Backoff::REQUEST };
        let is_refusal = needs_a_person
            || matches!(failure.cause(), Cause::Rbac | Cause::Forbidden | Cause::Quota);
        let retry = self.next_retry(lane, backoff, failure.retry_after().unwrap_or(Duration::ZERO));
        self.memory.outbox.back_off(lane, Retry { is_refusal, ..retry });
        // A server that asks for a pause is not sent the record in place of the status.
        if failure.retry_after().is_some() && self.memory.outbox.retry(Lane::Record).is_none() {
            self.memory.outbox.back_off(Lane::Record, retry);
        }
    }

    /// An object that is being deleted will not change again, and somebody is waiting for it.
    fn recheck(&self) -> Backoff {
        if self.object.is_deleting() { Backoff::DELETION_RECHECK } else { Backoff::RECHECK }
    }

    fn next_retry(&mut self, lane: Lane, backoff: Backoff, least: Duration) -> Retry {
        // Only a state after this one is a change that cuts the back-off short.
        self.memory.sighting.know(self.object.version());
        let last = self.memory.outbox.retry(lane);
        let failures = last.map_or(1, |last| last.failures.saturating_add(1));
        let until = self.now + backoff.delay(failures, self.object.uid()).max(least);
        Retry { failed_at: self.now, until, failures, is_refusal: false }
    }

    pub(crate) fn end_back_off(&mut self, lane: Lane) {
        // The status and the edits share one reason, so the other lane may still need its warning.
        if self.memory.outbox.end_back_off(lane) && !self.is_still_failing(reason_for(lane)) {
            self.memory.notices.resolve(reason_for(lane));
        }
    }

    fn is_still_failing(&self, reason: Reason) -> bool {
        let mut lanes = [Lane::Status, Lane::Edit, Lane::Record].into_iter();
        lanes.any(|lane| reason_for(lane) == reason && self.memory.outbox.retry(lane).is_some())
    }

    /// The reply lacks the record or the finalizer that was sent, so a mutating webhook refuses it.
    pub(super) fn on_record_taken_out(&mut self) {
        // The reply to the write that completes a deletion may be the state before that write.
        if !self.object.is_deleting() {
            let message =
                "the server took the record or the finalizer back out; look for a mutating webhook";
            self.notify_once(Reason::RecordNotWritten, None, message.into());
        }
        let retry = self.next_retry(Lane::Record, self.recheck(), Duration::ZERO);
        self.memory.outbox.back_off(Lane::Record, Retry { is_refusal: true, ..retry });
    }

    fn on_rejected(&mut self, write: &Write, failure: &Failure) {
        if is_combined(write) {
            return self.memory.outbox.go_one_by_one();
        }
        if let Some(sent) = &write.status {
            let cause = Unstored::Rejected(failure.clone());
            self.shelve_sent(sent, write.owner.is_some(), sent.change.clone(), cause);
        } else if let Some(wanted) = &write.conditions {
            let key = self.altered_key_of_conditions(wanted, self.object);
            self.memory.redos.note_altered(Footprint::CONDITIONS, key, self.now, self.object.uid());
        } else {
            for author in write.authors() {
                self.on_edit_rejected(author, failure);
            }
            return;
        }
        let message = format!(
            "the server rejected {}: {failure}; it is tried less and less often",
            noun_for(lane_of(write))
        );
        self.notify_once(Reason::ResultRejected, write.authors().next(), message);
    }

    pub(crate) fn on_read_failed(&mut self, failure: &Failure) {
        let delay = Backoff::REQUEST.delay(self.memory.outbox.count_miss(), self.object.uid());
        let delay = delay.max(failure.retry_after().unwrap_or(Duration::ZERO));
        self.memory.outbox.set_reread_at(Some(self.now + delay));
        let message = format!("cannot read the object again: {failure}; retrying");
        self.notify_once(Reason::RecordNotWritten, None, message);
    }

    /// Our state of the object is out of date.
    fn on_miss(&mut self, failure: &Failure) {
        let misses = self.memory.outbox.count_miss();
        if misses == MISSES_BEFORE_WARNING {
            let message = format!("{misses} writes in a row failed: {failure}; retrying");
            self.notify(Reason::WriteContended, None, message);
        }
        let pause = match misses.checked_sub(REREADS_WITHOUT_A_PAUSE) {
            Some(excess) => Backoff::CONTENTION.delay(excess, self.object.uid()),
            None => Duration::ZERO,
        };
        self.memory.outbox.set_reread_at(Some(self.now + pause));
    }
}
