//! What the beginning and the end of an attempt do to a handler's state.
//!
//! A handler's unfinished change is its [`Progress`]. It goes through these states:
//!
//! - **Open:** the handler has work, and no attempt has begun. An attempt makes it *begun*.
//! - **Begun:** it has the attempt's input and start time. A success ends the change. An error
//!   leads to one of the next three states, as `outcome.rs` decides.
//! - **Retrying:** the next attempt follows at `next`.
//! - **Waiting:** the handler has returned `Waiting`, and is polled at `poll`.
//! - **Parked:** the handler has failed for good.
//!
//! From the last three, another input, a wake or the command `retry` leads back to an attempt.

use std::time::Duration;

use serde_json::Value;

use super::{
    Cause, Changes, Fault, FaultKind, Handler, HandlerIndex, HandlerKind, Notice, Outcome, Planner,
    Reason, Run, StepError,
    due::Ready,
    outcome::{ERROR_LIMIT, Verdict},
    run::{STEP_LIMIT, STEPS_LIMIT},
};
use crate::{
    json,
    object::Object,
    redact::truncated,
    status::Patch,
    stored::record::{Ending, Progress, RECORD_LIMIT, Record},
    syntax::condition::check_reason,
    time::{Time, rounded},
};

/// A `finally` function that keeps failing blocks a deletion for only this many attempts.
const FINALLY_ATTEMPTS_IN_DELETION: u32 = 3;

impl Planner<'_> {
    /// The handler's progress as it is once an attempt has begun at `began`.
    fn begun(&self, handler: &Handler, began: Time) -> Progress {
        let mut open = self.memory.handlers.progress(handler).cloned().unwrap_or_default();
        open.input = Some(self.rules.input(handler, self.object));
        // If the deadline passed before any attempt ended, the operator was late and the handler is
        // not to blame. So the deadline starts again.
        if let (Some(since), Some(deadline)) = (open.since, handler.retry.deadline)
            && open.error.is_none()
            && since + deadline <= began
        {
            open.first = open.first.or(open.since.take());
        }
        open.since = open.since.or(Some(began));
        open
    }

    /// Notes in `record` that an attempt of the recorded `handler` has begun.
    pub(super) fn begin_in(&self, record: &mut Record, handler: &Handler, began: Time) {
        // This makes our record newer than any that an earlier process has written.
        record.seq = record.seq.max(began.0);
        if handler.kind.needs_intent() {
            record.version.clone_from(&self.rules.version);
        }
        let entry = record.entries.entry(&handler.key);
        if handler.has_finally {
            entry.selectors.clone_from(&handler.configured_selectors);
        }
        entry.open = Some(Box::new(self.begun(handler, began)));
    }

    pub(super) fn begin(&mut self, handler: &Handler, began: Time) {
        if handler.kind.is_recorded() {
            let mut record = self.memory.handlers.record().clone();
            self.begin_in(&mut record, handler, began);
            *self.memory.handlers.record_mut() = record;
            self.memory.handlers.need_record();
        } else {
            *self.memory.handlers.open(handler) = self.begun(handler, began);
        }
    }

    /// The attempt that would begin now.
    pub(super) fn run_for(&self, ready: Ready) -> Run {
        let handler = &self.rules.handlers[ready.handler];
        let entry = self.memory.handlers.get(handler);
        let open = self.begun(handler, self.now);
        let since = open.since.unwrap_or(self.now);
        let remaining = handler.retry.deadline.map(|deadline| (since + deadline).since(self.now));
        Run {
            handler: ready.handler,
            cause: ready.cause,
            trigger: self.trigger_for(ready),
            failures: open.failures,
            since,
            first: open.first,
            key: open.key,
            old: entry.and_then(|entry| entry.old.clone()),
            last_error: open.error,
            steps: open.steps,
            ending: open.ending,
            time_limit: handler.retry.timeout.into_iter().chain(remaining).min(),
            tick: self.tick_for(handler),
            input: open.input.unwrap_or_default(),
            baseline: entry.and_then(|entry| entry.digest),
            copied_from: self.memory.handlers.record().copied_from.clone(),
            began: self.now,
            only_chance: !self.lifecycle.exists(),
        }
    }

    pub(super) fn on_run_began(&mut self, run: &Run) {
        let handler = &self.rules.handlers[run.handler];
        self.begin(handler, run.began);
        self.memory.outbox.begin_attempt(run.handler);
        let entry = self.memory.handlers.entry(handler);
        let retry_at = entry.open.as_ref().and_then(|open| open.next.or(open.poll));
        let was_scheduled = entry.wake.or(retry_at).is_some();
        // A run that a timer or a back-off has started is no part of a loop. The exception is a run
        // that the brake on a loop has itself delayed.
        let is_slowed = self.memory.activity.loop_brake().is_engaged();
        if was_scheduled && (run.cause == Cause::Timer || !is_slowed) {
            self.note_outside_cause();
        }
        if run.cause == Cause::Daemon {
            self.memory.activity.start_daemon(run.handler);
        } else {
            self.memory.activity.start_call(run.handler, run.input);
        }
    }

    /// Whether the record has room for a finished step of the running handler.
    pub fn check_step(
        &self,
        index: HandlerIndex,
        id: &str,
        result: &Value,
    ) -> Result<(), StepError> {
        if size_in_record(id, result) > STEP_LIMIT {
            return Err(StepError::Large(size_in_record(id, result)));
        }
        if !json::is_safe_in_a_record(&result.to_string()) {
            return Err(StepError::Unreadable);
        }
        let mut record = self.memory.handlers.record().clone();
        let entry = record.entries.entry(&self.rules.handlers[index].key);
        let steps = &mut entry.open.get_or_insert_default().steps;
        steps.insert(id.into(), result.clone());
        let total: usize = steps.iter().map(|(id, result)| size_in_record(id, result)).sum();
        let encoded = record.encode_within_limit(self.object.uid(), record.seq);
        if total > STEPS_LIMIT || encoded.len() > RECORD_LIMIT {
            return Err(StepError::Many);
        }
        Ok(())
    }

    pub(super) fn on_edited(&mut self, author: HandlerIndex, changes: Changes, seen: Option<i64>) {
        // A daemon keeps its own time, so its edits are a cause from outside.
        if matches!(self.rules.handlers[author].kind, HandlerKind::Daemon { .. }) {
            self.note_outside_cause();
        }
        if !changes.patches.is_empty() {
            self.memory.outbox.forget_told_lost_edit(author);
        }
        self.enqueue(author, changes, seen);
    }

    pub(super) fn on_finished(&mut self, run: &Run, seen: &Object, mut outcome: Outcome) {
        if let Some(fault) = &mut outcome.fault
            && let Some(Err(why)) = fault.reason.as_deref().map(check_reason)
        {
            fault.reason = None;
            self.refuse_condition(run.handler, &why);
        }
        self.report_recovery(run, &outcome);
        // An edit that went out with a step may have been rejected without the handler's knowledge.
        let rejection = self.memory.outbox.untold_rejection(run.handler).map(str::to_owned);
        self.memory.outbox.forget_lost_edit(run.handler);
        if run.cause == Cause::Daemon {
            return self.on_daemon_ended(run, seen, outcome);
        }
        self.split_off_result_conditions(run.handler, seen, &mut outcome.changes);
        // What the handler itself has had written during its run is no change for it to handle.
        let rebased = self.memory.activity.end_call(run.handler);
        let (input, seen) = match &rebased {
            Some((input, state)) => (*input, &**state),
            None => (run.input, seen),
        };
        let run = &Run { input, ..run.clone() };
        let handler = &self.rules.handlers[run.handler];
        if handler.kind.is_recorded() {
            self.memory.handlers.mark_record_behind();
        }
        let has_edits = rejection.is_some()
            || self.memory.outbox.has_edit_of(run.handler)
            || outcome.changes.patches.iter().any(|patch| matches!(patch, Patch::Object(_)));
        let mut success = None;
        if has_edits && outcome.fault.is_none() && !self.lifecycle.is_deleted() {
            success = self.revocable_success(run, seen);
        }
        self.apply_outcome(run, seen, &outcome);
        self.note_outcome_for_conditions(run.handler, seen, &outcome);
        // A handler that has not succeeded is woken by its children too.
        let is_woken_by_children =
            handler.has_children && outcome.fault.is_some() && run.cause != Cause::Timer;
        if handler.kind.can_loop() || is_woken_by_children {
            self.memory.activity.note_run(run.handler);
            if outcome.has_written_children {
                self.count_towards_a_loop(run.handler);
            }
        }
        if outcome.fault.is_none() {
            let rules = self.rules;
            let is_same_function =
                |author: HandlerIndex| rules.handlers[author].name == handler.name;
            self.memory.outbox.supersede_rejections(is_same_function, STEP_LIMIT);
        }
        self.enqueue(run.handler, outcome.changes, seen.generation());
        match (success, rejection) {
            (Some(success), Some(why)) => self.revoke(*success, &why),
            (success, _) => self.memory.outbox.set_success(run.handler, success),
        }
    }

    fn on_daemon_ended(&mut self, run: &Run, seen: &Object, outcome: Outcome) {
        let was_told_to_stop = self.memory.activity.end_daemon(run.handler);
        if was_told_to_stop {
            self.memory.handlers.remove(&self.rules.handlers[run.handler]);
        } else {
            self.apply_outcome(run, seen, &outcome);
        }
        // A wake that came while the daemon ran must cut short the back-off that has begun now.
        if let Some(trigger) = self.memory.activity.take_trigger(run.handler) {
            self.wake_handler(run.handler, trigger);
        }
        self.enqueue(run.handler, outcome.changes, None);
    }

    /// A handler that keeps no record shows in `inspect` as parked until an Event says otherwise.
    fn report_recovery(&mut self, run: &Run, outcome: &Outcome) {
        let has_failed = outcome
            .fault
            .as_ref()
            .is_some_and(|fault| !matches!(fault.kind, FaultKind::Waiting(_)));
        let key = &self.rules.handlers[run.handler].key;
        if !has_failed && self.memory.notices.take(Reason::HandlerGaveUp, key) {
            self.notify(Reason::HandlerRecovered, Some(run.handler), "no longer parked".into());
        }
    }

    pub(super) fn apply_outcome(&mut self, run: &Run, seen: &Object, outcome: &Outcome) {
        if let Some(fault) = &outcome.fault {
            self.fail(run, seen, outcome, fault);
            return self.store_ticks_after(run);
        }
        self.complete(run, seen, outcome, Ending::Succeeded);
        self.store_ticks_after(run);
        // The others succeed too often to be worth a line each time.
        if !matches!(run.cause, Cause::Reconcile | Cause::Timer | Cause::Event(_)) {
            self.notify(Reason::Succeeded, Some(run.handler), "succeeded".into());
        }
    }

    /// Ends the handler's change, after a success or an error that is ignored.
    fn complete(&mut self, run: &Run, seen: &Object, outcome: &Outcome, ending: Ending) {
        let handler = &self.rules.handlers[run.handler];
        self.require_finally(handler, ending, run.since);
        // For these causes, the entry says only that the handler is due.
        if matches!(run.cause, Cause::Unmatched | Cause::Resume | Cause::Finally | Cause::Event(_))
        {
            return self.memory.handlers.remove(handler);
        }
        let entry = self.memory.handlers.entry(handler);
        entry.open = None;
        match &handler.kind {
            HandlerKind::Update | HandlerKind::Field | HandlerKind::Reconcile => {
                entry.digest = Some(run.input);
                entry.old = self.rules.snapshot(handler, seen);
                entry.wake = outcome.requeue.map(|after| outcome.ended + after);
            }
            HandlerKind::Timer(timer) => {
                entry.done = true;
                if let Some(Ok(tick)) = &run.tick {
                    let ended = timer.skew(self.skew).to_wall(outcome.ended);
                    let schedule = Some(tick.period.digest());
                    // A schedule that was edited during the tick starts from now.
                    entry.wake = Some(if entry.schedule == schedule {
                        timer.tick_after(&tick.period, tick.due, ended)
                    } else {
                        tick.period.after(ended)
                    });
                    entry.schedule = schedule;
                }
            }
            _ => entry.done = true,
        }
    }

    fn fail(&mut self, run: &Run, seen: &Object, outcome: &Outcome, fault: &Fault) {
        let handler = &self.rules.handlers[run.handler];
        let failures = run.failures_at(outcome.ended);
        let mut verdict = run.verdict(handler, fault, outcome.ended, seen.uid());
        let blocks_deletion = run.cause == Cause::Finally && seen.is_deleting();
        if blocks_deletion
            && failures >= FINALLY_ATTEMPTS_IN_DELETION
            && matches!(verdict, Verdict::Retry(_))
        {
            verdict = Verdict::Ignore;
        }
        self.report_failure(run, fault, verdict, failures);

        let mut progress = Progress {
            input: Some(run.input),
            since: Some(run.since),
            first: run.first,
            key: run.key.clone(),
            ending: run.ending,
            failures,
            error: Some(truncated(&fault.message, ERROR_LIMIT)),
            reason: fault.reason.clone(),
            ..Progress::default()
        };
        match verdict {
            Verdict::Ignore => return self.complete(run, seen, outcome, Ending::Failed),
            Verdict::Poll(after) => {
                // Waiting is no failure, and uses up no retry.
                progress.failures = run.failures;
                progress.waiting = true;
                progress.poll = Some(outcome.ended + after);
            }
            Verdict::Retry(after) => progress.next = Some(outcome.ended + after),
            Verdict::Park => {
                self.require_finally(handler, Ending::Failed, run.since);
                progress.parked = true;
                if handler.kind.is_recorded() {
                    progress.binary = Some((self.rules.binary)().into());
                } else {
                    self.memory.notices.is_first(Reason::HandlerGaveUp, &handler.key);
                }
            }
        }
        let open = self.memory.handlers.open(handler);
        progress.steps = std::mem::take(&mut open.steps);
        *open = progress;
    }

    fn report_failure(&mut self, run: &Run, fault: &Fault, verdict: Verdict, failures: u32) {
        let message = &fault.message;
        let is_repeat = run.last_error.as_ref() == Some(&truncated(message, ERROR_LIMIT));
        let is_denial = fault.kind == FaultKind::Refused;
        let (reason, text) = match verdict {
            Verdict::Ignore => {
                (Reason::HandlerFailed, format!("failed, and is not tried again: {message}"))
            }
            Verdict::Poll(_) if is_repeat => return,
            Verdict::Poll(_) => (Reason::Waiting, format!("waiting: {message}")),
            Verdict::Retry(_) if is_denial && is_repeat => return,
            Verdict::Retry(_) if is_denial => {
                (Reason::Denied, format!("{message}; waiting for the object to change"))
            }
            Verdict::Retry(after) => return self.report_retry(run, message, failures, after),
            Verdict::Park => {
                let sequel = match run.cause {
                    _ if run.only_chance => "the object is gone, so it is not tried again",
                    Cause::Delete => {
                        "the object is kept until it changes or its finalizer is removed"
                    }
                    Cause::Timer if matches!(run.tick, Some(Ok(_))) => {
                        "its next tick runs as usual"
                    }
                    _ => "parked until its input changes",
                };
                (Reason::HandlerGaveUp, format!("failed for good: {message}; {sequel}"))
            }
        };
        self.notify(reason, Some(run.handler), text);
    }

    fn report_retry(&mut self, run: &Run, message: &str, failures: u32, after: Duration) {
        let key = self.rules.handlers[run.handler].key.clone();
        let notice = Notice::new(Reason::HandlerFailed, Some(key), format!("failed: {message}"));
        let detail = format!("attempt {failures}, next in {}", rounded(after));
        self.notices.push(Notice { detail: Some(detail), ..notice });
    }

    /// Gives a parked handler one more attempt if what parked it may have been put right unseen:
    /// this is another binary, which may have the fix; or the handler has children or references,
    /// which may have changed while no operator was running.
    pub(super) fn unpark_at_start(&mut self) {
        for handler in self.rules.of_kind(HandlerKind::is_recorded) {
            let Some(open) = self.memory.handlers.progress(handler) else { continue };
            // An object that the handler does not select may be another installation's.
            if !open.parked || open.rejected || !handler.filter.selects(self.object) {
                continue;
            }
            let may_have_missed_a_wake = handler.has_children || handler.has_references;
            if may_have_missed_a_wake || open.binary.as_deref() != Some((self.rules.binary)()) {
                let open = self.memory.handlers.open(handler);
                // The count of failures stays, so that spent `retries` allow only one attempt.
                let failures = open.failures;
                open.restart();
                open.failures = failures;
            }
        }
    }
}

/// The bytes that a member of a map takes in the record, with two quotes, a colon and a comma.
pub(super) fn size_in_record(key: &str, value: &Value) -> usize {
    key.len() + value.to_string().len() + 4
}
