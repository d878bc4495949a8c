//! How an attempt has ended, and whether and when another attempt follows.

use std::time::Duration;

use super::{Cause, Errors, Handler, HandlerKind, Rules, Run, Trigger};
use crate::{backoff::Backoff, status::Patch, time::Time};

/// The most bytes of an error that go into the record or into a condition.
pub(super) const ERROR_LIMIT: usize = 512;
/// How soon a handler that has returned `Waiting` is called again, unless it names a time.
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
    pub changes: Changes,
    /// The attempt has created, changed or deleted a child.
    pub has_written_children: bool,
    /// The process stopped it. That says nothing about the object, so its conditions stay as they
    /// are.
    pub interrupted: bool,
    /// When it ended.
    pub ended: Time,
}

/// What a handler wants written to its object.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// The changes, in order.
    pub patches: Vec<Patch>,
    /// The members of the status among them that hold a secret value. Those never go into the record.
    pub secret_members: Vec<String>,
}

impl From<Vec<Patch>> for Changes {
    fn from(patches: Vec<Patch>) -> Self {
        Self { patches, secret_members: Vec::new() }
    }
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

/// What follows an attempt that did not succeed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// Another attempt after this long. The attempt counts as a failure.
    Retry(Duration),
    /// Another attempt after this long. The attempt does not count as a failure.
    Poll(Duration),
    /// No attempt until something changes.
    Park,
    /// The handler counts as finished.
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

    /// The number of failures in a row, if this attempt fails at `ended`.
    pub(super) fn failures_at(&self, ended: Time) -> u32 {
        let recovered = self.cause == Cause::Daemon && ended.since(self.began) >= STABLE;
        if recovered { 1 } else { self.failures.saturating_add(1) }
    }

    /// `seed` spreads the back-offs of different objects.
    pub(super) fn verdict(
        &self,
        handler: &Handler,
        fault: &Fault,
        ended: Time,
        seed: &str,
    ) -> Verdict {
        let failures = self.failures_at(ended);
        let is_overdue = handler.retry.deadline.is_some_and(|limit| ended >= self.since + limit);
        if is_overdue || self.only_chance || rules_out_a_retry(handler, fault, failures) {
            let never_parks = matches!(handler.kind, HandlerKind::Finally(_) | HandlerKind::Event);
            // An invalid schedule has no next tick to go on to.
            let has_invalid_schedule = matches!(self.tick, Some(Err(_)));
            let ignores =
                (handler.retry.errors == Errors::Ignore && !has_invalid_schedule) || never_parks;
            return if ignores { Verdict::Ignore } else { Verdict::Park };
        }
        match fault.kind {
            FaultKind::Waiting(after) => Verdict::Poll(after.unwrap_or(DEFAULT_POLL)),
            FaultKind::Temporary(Some(after)) => Verdict::Retry(after),
            FaultKind::Refused => Verdict::Retry(Backoff::RECHECK.delay(failures, seed)),
            FaultKind::Outage(retry_after) => {
                let delay = policy(handler, Backoff::REQUEST).delay(failures, seed);
                let delay = self.at_most_a_tick(delay, ended);
                Verdict::Retry(delay.max(retry_after.unwrap_or(Duration::ZERO)))
            }
            FaultKind::Plain | FaultKind::Temporary(None) | FaultKind::Permanent => {
                let delay = policy(handler, Backoff::HANDLER).delay(failures, seed);
                Verdict::Retry(self.at_most_a_tick(delay, ended))
            }
        }
    }

    /// A timer's retry comes no later than its next tick would.
    fn at_most_a_tick(&self, delay: Duration, ended: Time) -> Duration {
        match &self.tick {
            Some(Ok(tick)) => delay.min(tick.period.after(ended).since(ended)),
            _ => delay,
        }
    }
}

/// Whether the error, or the handler's `retries` and `errors`, allow no further attempt.
fn rules_out_a_retry(handler: &Handler, fault: &Fault, failures: u32) -> bool {
    let retry = &handler.retry;
    let are_retries_spent = retry.retries.is_some_and(|retries| failures > retries);
    let has_limit = retry.retries.is_some() || retry.deadline.is_some();
    match (fault.kind, retry.errors) {
        (FaultKind::Permanent, _) => true,
        (FaultKind::Waiting(_), _) => false,
        (FaultKind::Temporary(_), _) | (_, Errors::Retry) => are_retries_spent,
        (_, Errors::Permanent) => true,
        // With a limit, the error is ignored only once that limit is reached.
        (_, Errors::Ignore) => are_retries_spent || !has_limit,
    }
}

/// The handler's own `backoff`, or else `default`.
fn policy(handler: &Handler, default: Backoff) -> Backoff {
    handler.retry.backoff.map_or(default, |first| Backoff::HANDLER.starting_at(first))
}

#[cfg(test)]
mod tests {
    use super::{super::HandlerIndex, *};

    fn verdict(errors: Errors, retries: Option<u32>, failures: u32, kind: FaultKind) -> Verdict {
        let mut handler = Handler::new("f", HandlerKind::Create, None);
        handler.retry.errors = errors;
        handler.retry.retries = retries;
        let run = Run::unplanned(HandlerIndex(0), Cause::Create, Time(0), None);
        let run = Run { failures, only_chance: false, ..run };
        run.verdict(&handler, &Fault { kind, message: String::new(), reason: None }, Time(0), "")
    }

    #[test]
    fn an_error_is_retried_until_the_retries_are_spent_and_waiting_spends_none() {
        assert!(matches!(verdict(Errors::Retry, Some(1), 0, FaultKind::Plain), Verdict::Retry(_)));
        assert_eq!(verdict(Errors::Retry, Some(1), 1, FaultKind::Plain), Verdict::Park);
        let waiting = FaultKind::Waiting(None);
        assert_eq!(verdict(Errors::Retry, Some(1), 1, waiting), Verdict::Poll(DEFAULT_POLL));
    }

    #[test]
    fn an_ignored_error_is_retried_only_if_there_is_a_limit() {
        assert_eq!(verdict(Errors::Ignore, None, 0, FaultKind::Plain), Verdict::Ignore);
        assert!(matches!(verdict(Errors::Ignore, Some(1), 0, FaultKind::Plain), Verdict::Retry(_)));
        assert_eq!(verdict(Errors::Ignore, Some(1), 1, FaultKind::Plain), Verdict::Ignore);
    }
}
