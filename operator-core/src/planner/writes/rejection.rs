//! An edit that the API server rejects as invalid fails the attempt that made it.
//!
//! The edit is written after the handler has returned, when its entry already shows a success. So
//! the edit's delivery keeps a [`Success`], with which the entry is put back. The handler's result
//! has a write of its own, and stays.
//!
//! | The handler | Then |
//! |---|---|
//! | Create, update or field | It is parked. A create handler has done its work, so only a user's edit or `retry` runs it again. |
//! | A reconciler or a timer | It is retried with back-off, since its edit may come from something that no watch shows. |
//! | Any other | There is only a warning. A label must not hold up a deletion. |

use crate::{
    failure::Failure,
    object::Object,
    planner::{
        Cause, Fault, FaultKind, HandlerIndex, Outcome, Planner, Reason, Run, memory::Success,
    },
};

impl Planner<'_> {
    /// Called before a success is counted. `None` if a rejected edit would not fail this attempt.
    pub(crate) fn revocable_success(&self, run: &Run, seen: &Object) -> Option<Box<Success>> {
        let can_fail = matches!(
            run.cause,
            Cause::Create | Cause::Update | Cause::Field | Cause::Reconcile | Cause::Timer
        );
        if !can_fail {
            return None;
        }
        let entry = self.memory.handlers.get(&self.rules.handlers[run.handler])?.clone();
        Some(Box::new(Success { run: run.clone(), seen: seen.clone(), entry }))
    }

    /// Whether the handler has succeeded, and the write that may yet fail it is still to come.
    pub(crate) fn awaits_verdict_on_edit(&self, author: HandlerIndex) -> bool {
        let outbox = &self.memory.outbox;
        // Without the subresource, the edit and the conditions are stored or rejected together.
        if !self.status_subresource && !outbox.is_one_by_one() {
            return false;
        }
        let mut edits = outbox.edits().iter();
        edits.any(|delivery| delivery.author == author && delivery.success.is_some())
            && self.sendable_edits().iter().any(|(sender, _)| *sender == author)
    }

    pub(super) fn on_edit_rejected(&mut self, author: HandlerIndex, failure: &Failure) {
        let why = format!("the server rejected an edit: {failure}");
        let delivery = self.memory.outbox.take_edit(author);
        let is_of_an_earlier_attempt =
            delivery.as_ref().is_some_and(|it| it.is_of_an_earlier_attempt);
        if let Some(success) = delivery.and_then(|delivery| delivery.success)
            && !self.lifecycle.is_deleted()
        {
            return self.revoke(*success, &why);
        }
        self.notify_once(Reason::ResultRejected, Some(author), format!("{why}; it is dropped"));
        if self.memory.activity.is_running(author) && !is_of_an_earlier_attempt {
            self.memory.outbox.note_lost_edit(author, why, true);
        }
    }

    /// Counts the attempt as failed after all.
    pub(crate) fn revoke(&mut self, success: Success, why: &str) {
        let Success { mut run, seen, entry } = success;
        let handler = &self.rules.handlers[run.handler];
        // The handler's own result may have changed its input, and that must not start it again.
        // A create handler has no baseline, so `Rebase` has moved the input of its `Success`.
        if !matches!(run.cause, Cause::Create | Cause::Timer) {
            let handled = self.memory.handlers.get(handler).and_then(|entry| entry.digest);
            run.input = handled.unwrap_or(run.input);
        }
        *self.memory.handlers.entry(handler) = entry;

        let is_recorded = handler.kind.is_recorded();
        let fault = Fault {
            kind: if is_recorded { FaultKind::Permanent } else { FaultKind::Plain },
            message: self.rules.secrecy.values_of(&seen).scrub(why),
            reason: None,
        };
        let outcome = Outcome { fault: Some(fault), ended: self.now, ..Outcome::default() };
        self.apply_outcome(&run, &seen, &outcome);
        self.note_outcome_for_conditions(run.handler, &seen, &outcome);
        if is_recorded {
            self.memory.handlers.mark_record_behind();
        }
        if run.cause == Cause::Create
            && let Some(open) = &mut self.memory.handlers.entry(handler).open
        {
            open.rejected = true;
        }
    }
}
