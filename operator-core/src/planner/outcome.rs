//! Turns an attempt's outcome into the handler's next state: done, retrying, waiting or parked.

use std::time::Duration;

use super::{
    Cause, DENIED, Errors, Handler, HandlerKind, Notice, Planner, Rules, Run, Severity, Trigger,
};
use crate::{
    backoff::Backoff,
    object::Object,
    redact::truncated,
    status::{Patch, set_generation},
    stored::record::{Ending, Progress},
    syntax::condition::check_reason,
    time::{Time, rounded},
};

pub(super) const ERROR_LIMIT: usize = 512;
/// The reason of the Event for a handler that is parked.
pub const GAVE_UP: &str = "HandlerGaveUp";
/// The reason of the Event for a handler that keeps no record, and is no longer parked.
pub const RECOVERED: &str = "HandlerRecovered";
const DEFAULT_POLL: Duration = Duration::from_secs(10);
/// A daemon that ran this long counts as recovered, and its failure count restarts.
const STABLE: Duration = Duration::from_secs(60);

/// How an attempt ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// `None` for success.
    pub fault: Option<Fault>,
    /// When a reconciler wants to run again.
    pub requeue: Option<Duration>,
    /// Changes to the object, in order: the result, then the `Edit`.
    pub patches: Vec<Patch>,
    /// The process stopped it. That says nothing about the object, so its conditions stay as they
    /// are.
    pub interrupted: bool,
    /// When it ended.
    pub ended: Time,
}

/// Why an attempt did not succeed.
#[derive(Clone, Debug)]
pub struct Fault {
    /// What it says about trying again.
    pub kind: FaultKind,
    /// The text, with secrets removed.
    pub message: String,
    /// The reason for conditions, if the error gave one.
    pub reason: Option<String>,
}

/// What an error says about trying again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    /// No advice: an ordinary error, a panic or a timeout.
    Plain,
    /// Do not retry.
    Permanent,
    /// Retry, perhaps after this long.
    Temporary(Option<Duration>),
    /// Not a failure: poll again, perhaps after this long.
    Waiting(Option<Duration>),
    /// Admission refused one of the handler's own requests.
    Refused,
    /// The API server could not serve one of the handler's requests, and perhaps sent
    /// `Retry-After`.
    Outage(Option<Duration>),
}

enum Verdict {
    Retry(Duration),
    Poll(Duration),
    Park,
    Ignore,
}

impl Run {
    /// Whether this fault at this time makes the attempt the last.
    pub fn is_last(&self, rules: &Rules, fault: &Fault, ended: Time) -> bool {
        let verdict = self.verdict(&rules.handlers[self.handler], fault, ended, "");
        matches!(verdict, Verdict::Park | Verdict::Ignore)
    }

    /// For a process-level handler: the wait before the next attempt, or `None` if this was the
    /// last.
    pub fn retry_in(&mut self, handler: &Handler, fault: &Fault, ended: Time) -> Option<Duration> {
        self.only_chance = false;
        let wait = match self.verdict(handler, fault, ended, &handler.key) {
            Verdict::Park | Verdict::Ignore => return None,
            Verdict::Poll(after) => {
                self.trigger = Trigger::Requeue;
                after
            }
            Verdict::Retry(after) => {
                self.trigger = Trigger::Retry;
                self.failures = self.failures_at(ended);
                after
            }
        };
        self.last_error = Some(fault.message.clone());
        let remaining =
            handler.retry.deadline.map(|deadline| (self.since + deadline).since(ended + wait));
        self.time_limit = handler.retry.timeout.into_iter().chain(remaining).min();
        (remaining != Some(Duration::ZERO)).then_some(wait)
    }

    fn failures_at(&self, ended: Time) -> u32 {
        let recovered = self.cause == Cause::Daemon && ended.since(self.began) >= STABLE;
        if recovered { 1 } else { self.failures.saturating_add(1) }
    }

    fn verdict(&self, handler: &Handler, fault: &Fault, ended: Time, seed: &str) -> Verdict {
        let retry = &handler.retry;
        let failures = self.failures_at(ended);
        let overdue = retry.deadline.is_some_and(|deadline| ended >= self.since + deadline);
        let limited = retry.retries.is_some() || retry.deadline.is_some();
        let spent = retry.retries.is_some_and(|retries| failures > retries);
        let last = match fault.kind {
            FaultKind::Permanent => true,
            FaultKind::Waiting(_) => false,
            FaultKind::Temporary(_) => spent,
            _ => {
                spent
                    || retry.errors == Errors::Permanent
                    || (retry.errors == Errors::Ignore && !limited)
            }
        };
        if last || overdue || self.only_chance {
            let never_parks = matches!(handler.kind, HandlerKind::Finally(_) | HandlerKind::Event);
            let ignores = retry.errors == Errors::Ignore || never_parks;
            return if ignores { Verdict::Ignore } else { Verdict::Park };
        }
        let backoff = |default: Backoff| {
            let policy = retry.backoff.map_or(default, |first| Backoff::HANDLER.starting_at(first));
            let delay = policy.delay(failures, seed);
            match &handler.kind {
                HandlerKind::Timer(timer) => delay.min(timer.next_tick(ended, ended).since(ended)),
                _ => delay,
            }
        };
        match fault.kind {
            FaultKind::Waiting(after) => Verdict::Poll(after.unwrap_or(DEFAULT_POLL)),
            FaultKind::Temporary(Some(after)) => Verdict::Retry(after),
            FaultKind::Refused => Verdict::Retry(Backoff::RECHECK.delay(failures, seed)),
            FaultKind::Outage(wait) => {
                Verdict::Retry(backoff(Backoff::REQUEST).max(wait.unwrap_or_default()))
            }
            _ => Verdict::Retry(backoff(Backoff::HANDLER)),
        }
    }
}

impl Planner<'_> {
    /// Records the outcome of `run`, which ran on the state `seen`.
    pub fn finished(&mut self, run: &Run, seen: &Object, mut outcome: Outcome) {
        let handler = &self.rules.handlers[run.handler];

        // A handler's own edits are not a change that it has yet to handle.
        let after_steps = if run.cause == Cause::Daemon { None } else { self.memory.end_steps() };
        let rebased = after_steps
            .as_ref()
            .map(|after| Run { input: self.rules.input(handler, after), ..run.clone() });
        let (run, seen) = (rebased.as_ref().unwrap_or(run), after_steps.as_deref().unwrap_or(seen));
        if let Some(fault) = &mut outcome.fault
            && let Some(Err(why)) = fault.reason.as_deref().map(check_reason)
        {
            fault.reason = None;
            self.refuse_condition(run.handler, &why);
        }
        if handler.kind.is_recorded() {
            self.memory.unsaved = true;
            self.release_brake();
        }
        // Only Events tell `inspect` of such a handler.
        if outcome.fault.as_ref().is_none_or(|fault| matches!(fault.kind, FaultKind::Waiting(_)))
            && self.memory.take_report(GAVE_UP, &handler.key)
        {
            self.notify(Severity::Info, RECOVERED, Some(run.handler), "no longer parked".into());
        }
        let told_to_stop = self.memory.daemon(run.handler) == Some(true);
        if run.cause == Cause::Daemon {
            self.memory.in_flight().daemons.retain(|(index, _)| *index != run.handler);
        }
        match &outcome.fault {
            _ if told_to_stop => self.memory.volatile.remove(&handler.key),
            None => {
                self.complete(run, seen, &outcome, Ending::Succeeded);
                if !matches!(run.cause, Cause::Reconcile | Cause::Timer | Cause::Event(_)) {
                    self.notify(Severity::Info, "Succeeded", Some(run.handler), "succeeded".into());
                }
            }
            Some(fault) => self.failed(run, seen, &outcome, fault),
        }
        if run.cause == Cause::Daemon {
            self.repeat_trigger(run.handler);
        }
        if outcome.interrupted {
            self.leave_conditions(handler);
        }
        let has_conditions =
            !outcome.interrupted && self.outdate_conditions(run, outcome.fault.as_ref(), seen);
        if run.cause != Cause::Daemon {
            set_generation(&mut outcome.patches, seen.generation());
        }
        if has_conditions || !outcome.patches.is_empty() {
            self.enqueue(run.handler, outcome.patches);
        }
    }

    fn complete(&mut self, run: &Run, seen: &Object, outcome: &Outcome, ending: Ending) {
        let handler = &self.rules.handlers[run.handler];
        self.require_finally(handler, ending, run.since);
        if matches!(run.cause, Cause::Unmatched | Cause::Resume | Cause::Finally | Cause::Event(_))
        {
            return self.memory.entries(handler).remove(&handler.key);
        }
        let entry = self.memory.entry(handler);
        entry.open = None;
        match &handler.kind {
            HandlerKind::Update | HandlerKind::Field | HandlerKind::Reconcile => {
                entry.digest = Some(run.input);
                entry.old = self.rules.snapshot(handler, seen);
                entry.wake = outcome.requeue.map(|after| outcome.ended + after);
            }
            HandlerKind::Timer(timer) => {
                entry.done = true;
                entry.wake = Some(timer.next_tick(entry.wake.unwrap_or(run.began), outcome.ended));
            }
            _ => entry.done = true,
        }
    }

    fn failed(&mut self, run: &Run, seen: &Object, outcome: &Outcome, fault: &Fault) {
        let handler = &self.rules.handlers[run.handler];
        let error = truncated(&fault.message, ERROR_LIMIT);
        let is_new = run.last_error.as_ref() != Some(&error);
        let (failures, message) = (run.failures_at(outcome.ended), &fault.message);
        let mut verdict = run.verdict(handler, fault, outcome.ended, seen.uid());
        // A `finally` function that keeps failing must not block the deletion forever.
        let blocks_deletion = run.cause == Cause::Finally && seen.is_deleting();
        if blocks_deletion && failures >= 3 && matches!(verdict, Verdict::Retry(_)) {
            verdict = Verdict::Ignore;
        }
        let mut say =
            |severity, reason, text| self.notify(severity, reason, Some(run.handler), text);
        let mut progress = Progress {
            failures,
            error: Some(error),
            reason: fault.reason.clone(),
            ..Progress::default()
        };
        match verdict {
            Verdict::Ignore => {
                say(
                    Severity::Warning,
                    "HandlerFailed",
                    format!("failed, and is not tried again: {message}"),
                );
                return self.complete(run, seen, outcome, Ending::Failed);
            }
            Verdict::Poll(after) => {
                if is_new {
                    say(Severity::Info, "Waiting", format!("waiting: {message}"));
                }
                progress.failures = run.failures;
                progress.waiting = true;
                progress.poll = Some(outcome.ended + after);
            }
            Verdict::Retry(after) => {
                if fault.kind != FaultKind::Refused {
                    let detail = Some(format!("attempt {failures}, next in {}", rounded(after)));
                    let (severity, reason) = (Severity::Warning, "HandlerFailed");
                    let handler = Some(handler.key.clone());
                    let message = format!("failed: {message}");
                    self.notices.push(Notice { severity, reason, handler, message, detail });
                } else if is_new {
                    say(
                        Severity::Warning,
                        DENIED,
                        format!("{message}; waiting for the object to change"),
                    );
                }
                progress.next = Some(outcome.ended + after);
            }
            Verdict::Park => {
                let sequel = match run.cause {
                    _ if run.only_chance => "the object is gone, so it is not tried again",
                    Cause::Delete => {
                        "the object is kept until it changes or its finalizer is removed"
                    }
                    _ => "parked until its input changes",
                };
                say(Severity::Error, GAVE_UP, format!("failed for good: {message}; {sequel}"));
                self.require_finally(handler, Ending::Failed, run.since);
                progress.parked = true;
                if !handler.kind.is_recorded() {
                    self.memory.first_report(GAVE_UP, &handler.key);
                }
            }
        }
        let open = self.memory.open(handler);
        progress.steps = std::mem::take(&mut open.steps);
        let Run { input, since, first, ending, .. } = *run;
        *open = Progress {
            input: Some(input),
            since: Some(since),
            first,
            key: run.key.clone(),
            ending,
            ..progress
        };
    }

    /// `began` is when the handler did. It gives the `finally` function the same idempotency key
    /// after a crash.
    pub(super) fn require_finally(&mut self, handler: &Handler, ending: Ending, began: Time) {
        if let Some(finally) = self.rules.finally_of(handler) {
            self.memory.unsaved = true;
            *self.memory.open(finally) =
                Progress { ending: Some(ending), first: Some(began), ..Progress::default() };
        }
    }
}
