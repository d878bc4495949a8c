//! The [`Attempt`] extractor: why a handler is called, and how often it has been tried.
//!
//! An `Attempt` is a snapshot from the start of the call. Only [`Attempt::now`] changes while the
//! handler runs.

use std::time::SystemTime;

use super::{Cause, Context, Ending, Extract, Trigger};
use crate::{clock, plan_mode};

/// Which attempt this is, and why it is made.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::PersistentVolumeClaim;
/// # async fn create_volume(_token: &str) -> Result<()> { Ok(()) }
/// #[on::create]
/// async fn provision(_claim: &PersistentVolumeClaim, attempt: Attempt) -> Result<()> {
///     // A repeat after a crash carries the same key, so the provider makes one volume.
///     create_volume(attempt.idempotency_key()).await
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Attempt {
    cause: Cause,
    trigger: Trigger,
    count: u32,
    start: SystemTime,
    scheduled: Option<SystemTime>,
    idempotency_key: String,
    copied_from: Option<String>,
    last_error: Option<String>,
    ending: Option<Ending>,
    is_plan: bool,
    /// The time that a unit test has set. With `None`, the operator's clock is read.
    fixed_now: Option<SystemTime>,
}

impl Attempt {
    /// For a unit test: a first attempt.
    pub fn new(cause: Cause) -> Self {
        Self {
            cause,
            trigger: Trigger::Object,
            count: 1,
            start: SystemTime::now(),
            scheduled: None,
            idempotency_key: format!("{:024x}", fastrand::u64(..)),
            copied_from: None,
            last_error: None,
            ending: None,
            is_plan: false,
            fixed_now: None,
        }
    }

    /// For a unit test: the next attempt, after this attempt has failed with `error`.
    #[must_use]
    pub fn after_failure(self, error: impl Into<String>) -> Self {
        Self {
            count: self.count.saturating_add(1),
            trigger: Trigger::Retry,
            last_error: Some(error.into()),
            ..self
        }
    }

    /// For a unit test: sets what led to the attempt.
    #[must_use]
    pub fn with_trigger(self, trigger: Trigger) -> Self {
        Self { trigger, ..self }
    }

    /// For a unit test: makes the handler's object count as a copy of the object with this UID.
    #[must_use]
    pub fn with_copied_from(self, uid: impl Into<String>) -> Self {
        Self { copied_from: Some(uid.into()), ..self }
    }

    /// For a unit test of a `finally` function: sets how the handler has ended.
    #[must_use]
    pub fn with_ending(self, ending: Ending) -> Self {
        Self { ending: Some(ending), ..self }
    }

    /// For a unit test: [`now`](Self::now) returns this time.
    #[must_use]
    pub fn with_now(self, now: SystemTime) -> Self {
        Self { fixed_now: Some(now), ..self }
    }

    /// For a unit test of a timer: [`scheduled`](Self::scheduled) returns this time.
    #[must_use]
    pub fn with_scheduled(self, time: SystemTime) -> Self {
        Self { scheduled: Some(time), ..self }
    }

    /// For a unit test: makes the call count as coming from the command `plan`.
    #[must_use]
    pub fn in_plan(self) -> Self {
        Self { is_plan: true, ..self }
    }

    /// Whether the command `plan` makes the call, so that each write to the cluster is a dry run.
    /// Only a handler with the flag `plannable` is called then.
    pub fn is_plan(&self) -> bool {
        self.is_plan
    }

    /// Why the handler is called.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// What led to this attempt. Several triggers can merge into one run, so use the trigger to
    /// explain a run, and never to skip work.
    pub fn trigger(&self) -> &Trigger {
        &self.trigger
    }

    /// The number of this attempt, starting at 1. An attempt that ends in `Waiting` does not raise
    /// the number, and an edit that the handler reacts to resets it.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// When the first attempt began.
    pub fn start(&self) -> SystemTime {
        self.start
    }

    /// The time that a timer's tick is for. It is earlier than the call if the tick is retried or
    /// made up for. For any other handler it is [`start`](Self::start).
    pub fn scheduled(&self) -> SystemTime {
        self.scheduled.unwrap_or(self.start)
    }

    /// The present time on the operator's wall clock. Unlike `SystemTime::now`, it follows the
    /// testkit's `Harness::advance`, so a test of an expiry need not wait for the expiry.
    pub fn now(&self) -> SystemTime {
        match self.fixed_now {
            Some(now) => now,
            None => clock::to_system(clock::wall()),
        }
    }

    /// A key by which an outside system can recognise a repeated request: 24 hex digits that are
    /// the same for every attempt at one change, across restarts, and differ for any other change,
    /// handler or object. Each tick of a timer has one key. A reconciler, whose progress is not
    /// stored on the object, gets a new key after a restart.
    pub fn idempotency_key(&self) -> &str {
        &self.idempotency_key
    }

    /// The UID of the object that this object is a copy of, as after a restore from a backup. The
    /// copy is recognised by the operator's annotation, which names the original's UID.
    pub fn copied_from(&self) -> Option<&str> {
        self.copied_from.as_deref()
    }

    /// Why the last attempt did not finish. In `on_failure`, that is the final error.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    /// In the clean-up function that a handler names with `finally = f`: whether the handler
    /// succeeded, failed for good, or was cut short, as by an edit. `None` in the handler itself.
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }
}

impl Extract for Attempt {
    fn extract(context: &Context) -> anyhow::Result<Self> {
        let run = &context.call.run;
        let idempotency_key = match context.scope() {
            Ok((scope, resource)) => run.idempotency_key(&resource.rules, scope.object.uid()),
            // A call with no object, such as that of an `on::startup` handler, is told apart by the
            // time of its first attempt.
            Err(_) => format!("{:024x}", run.since.0),
        };
        Ok(Self {
            cause: run.cause,
            trigger: run.trigger.clone(),
            count: run.failures.saturating_add(1),
            start: clock::to_system(clock::skew().to_wall(run.since)),
            scheduled: match &run.tick {
                Some(Ok(tick)) => Some(clock::to_system(tick.scheduled)),
                _ => None,
            },
            idempotency_key,
            copied_from: run.copied_from.clone(),
            last_error: run.last_error.clone(),
            ending: run.ending,
            is_plan: plan_mode::is_on(),
            fixed_now: None,
        })
    }
}
