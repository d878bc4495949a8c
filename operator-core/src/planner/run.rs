//! One attempt of one handler: why it runs, and what it is told.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;

use super::{HandlerIndex, Rules, Trigger, timer::Period};
use crate::{
    json::digest::{Digest, DigestKey},
    stored::{diff::Snapshot, record::Ending},
    time::Time,
};

/// The most bytes that one step, or one member of an unstored result, may take in the record.
pub(super) const STEP_LIMIT: usize = 2 * 1024;
/// The most bytes that one handler's steps, or all unstored results, may take in the record.
pub(super) const STEPS_LIMIT: usize = 16 * 1024;

/// Why a handler is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The object matched for the first time.
    Create,
    /// The object changed.
    Update,
    /// A field appeared, changed or went.
    Field,
    /// The object is being deleted, or has been.
    Delete,
    /// The object stopped matching a delete handler that has `unmatched = true`.
    Unmatched,
    /// The process started.
    Resume,
    /// A reconciler was woken.
    Reconcile,
    /// A timer ticked.
    Timer,
    /// A daemon starts.
    Daemon,
    /// A change ended, and its `finally` function is due.
    Finally,
    /// The watch delivered an event.
    Event(EventKind),
    /// The function is called for the process, not for an object.
    Process,
    /// A source starts.
    Source,
}

/// What a watch event says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// The object is new to this process.
    Added,
    /// The object changed.
    Modified,
    /// The object is gone.
    Deleted,
}

/// One attempt.
#[derive(Clone, Debug)]
pub struct Run {
    /// The handler's index.
    pub handler: HandlerIndex,
    /// Why it runs.
    pub cause: Cause,
    /// What led to it.
    pub trigger: Trigger,
    /// Failed attempts before this one.
    pub failures: u32,
    /// When the first attempt began.
    pub since: Time,
    /// The previous state, if the handler asked for it.
    pub old: Option<Arc<Snapshot>>,
    /// Why the last attempt did not finish.
    pub last_error: Option<String>,
    /// Steps that are finished already.
    pub steps: BTreeMap<String, Value>,
    /// For a `finally` function: how the change ended.
    pub ending: Option<Ending>,
    /// The UID of the object that this one's record was copied from.
    pub copied_from: Option<String>,
    /// How long the attempt may take. Zero means that the deadline has passed: do not call it.
    pub time_limit: Option<Duration>,
    /// For a timer: the tick that this attempt is for, or why the object's schedule is invalid. For
    /// an invalid schedule, do not call the handler: the attempt fails for good with that message.
    pub tick: Option<Result<Tick, String>>,
    /// When the change was first tried, if that was before `since`.
    pub(super) first: Option<Time>,
    /// The handler's key then, if that was another.
    pub(super) key: Option<String>,
    /// The digest of the handler's input in the state that it is called with.
    pub(super) input: Digest,
    /// The digest of the input that the handler has last handled.
    pub(super) baseline: Option<Digest>,
    /// When this attempt began.
    pub(super) began: Time,
    /// The object is gone, so there is nowhere to keep the state of a retry.
    pub(super) only_chance: bool,
}

/// One tick of a timer.
#[derive(Clone, Debug)]
pub struct Tick {
    /// The time that the tick is for, on the wall clock.
    pub scheduled: Time,
    /// When it became due, on the timer's own clock.
    pub(super) due: Time,
    /// The object's schedule when the attempt began.
    pub(super) period: Period,
}

impl Tick {
    /// The reason in the conditions of an object whose schedule is invalid.
    pub const INVALID_SCHEDULE: &str = "InvalidSchedule";
}

/// Why a step cannot be recorded.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    /// One result is too large.
    #[error(
        "its id and result take {0} bytes, and the record has room for {STEP_LIMIT}; return a \
         name or an id instead"
    )]
    Large(usize),
    /// It could not be read back.
    #[error(
        "its result nests too deeply for the record, or has a key that begins with `$serde_json::`"
    )]
    Unreadable,
    /// There are too many.
    #[error(
        "the handler's steps would take more than the {STEPS_LIMIT} bytes that the record has \
         room for; use fewer"
    )]
    Many,
}

impl Run {
    /// An attempt that is not planned: one for a watch event, or for the process.
    pub fn unplanned(
        handler: HandlerIndex,
        cause: Cause,
        now: Time,
        time_limit: Option<Duration>,
    ) -> Self {
        Self {
            handler,
            cause,
            trigger: if matches!(cause, Cause::Event(_)) {
                Trigger::Object
            } else {
                Trigger::Start
            },
            failures: 0,
            since: now,
            old: None,
            last_error: None,
            steps: BTreeMap::new(),
            ending: None,
            copied_from: None,
            time_limit,
            tick: None,
            first: None,
            key: None,
            input: Digest::default(),
            baseline: None,
            began: now,
            only_chance: true,
        }
    }

    /// The same for every attempt at one change, across restarts, and for no other change.
    pub fn idempotency_key(&self, rules: &Rules, uid: &str) -> String {
        // An object is created once and deleted once. Any other change is told apart by its time.
        let round = match (self.cause, &self.tick) {
            (Cause::Create | Cause::Delete, _) => None,
            (_, Some(Ok(tick))) => Some(tick.scheduled.0),
            _ => Some(self.first.unwrap_or(self.since).0),
        };
        let key = self.key.as_deref().unwrap_or(&rules.handlers[self.handler].key);
        let change = serde_json::json!([rules.operator.as_str(), key, round]);
        DigestKey::default().salted(uid).of(Some(&change)).to_hex()
    }
}
