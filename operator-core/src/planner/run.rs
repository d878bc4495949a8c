//! One attempt of one handler: its inputs, and the steps that it finishes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;

use super::{HandlerIndex, HandlerKind, Planner, Rules, Step, Trigger, state::LoopDetector};
use crate::{
    json::{
        self,
        digest::{Digest, DigestKey},
    },
    object::Object,
    status::{Patch, set_generation},
    stored::{
        diff::Snapshot,
        record::{Ending, RECORD_LIMIT},
    },
    time::Time,
};

const STEP_LIMIT: usize = 2 * 1024;
const STEPS_LIMIT: usize = 16 * 1024;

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
    /// When the change was first tried, if that was before `since`.
    pub(super) first: Option<Time>,
    /// The handler's key then, if that was another.
    pub(super) key: Option<String>,
    pub(super) input: Digest,
    pub(super) baseline: Option<Digest>,
    pub(super) began: Time,
    /// The object is gone, so there is nowhere to keep the state of a retry.
    pub(super) only_chance: bool,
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
        let round = (!matches!(self.cause, Cause::Create | Cause::Delete))
            .then_some(self.first.unwrap_or(self.since).0);
        let key = self.key.as_deref().unwrap_or(&rules.handlers[self.handler].key);
        let change = serde_json::json!([rules.operator.as_str(), key, round]);
        DigestKey::default().salted(uid).of(Some(&change)).to_hex()
    }
}

impl Planner<'_> {
    /// Marks a handler's change as begun.
    pub(super) fn begin(&mut self, index: HandlerIndex, object: &Object) -> Digest {
        let handler = &self.rules.handlers[index];
        let input = self.rules.input(handler, object);
        if handler.kind.is_recorded() {
            self.memory.kept = true;
            // Makes memory take precedence over any record that an earlier process wrote.
            self.memory.record.seq = self.memory.record.seq.max(self.now.0);
        }
        if handler.kind.needs_intent() {
            self.stamp_version();
        }
        if handler.has_finally {
            self.memory.entry(handler).selectors.clone_from(&handler.configured_selectors);
        }
        let open = self.memory.open(handler);
        open.input = Some(input);
        // If the deadline passed before any attempt ended, the operator was late: restart the
        // deadline.
        let is_overdue =
            |since: Time| handler.retry.deadline.is_some_and(|limit| since + limit <= self.now);
        let late = open.since.take_if(|since| open.error.is_none() && is_overdue(*since));
        open.first = open.first.or(late);
        open.since.get_or_insert(self.now);
        input
    }

    pub(super) fn start(&mut self, index: HandlerIndex, cause: Cause, object: &Object) -> Step {
        let handler = &self.rules.handlers[index];
        let trigger = self.take_trigger(index, cause);
        if let Some(in_flight) = &mut self.memory.in_flight {
            in_flight.debounces.retain(|debounce| debounce.handler != index);
        }
        let input = self.begin(index, object);
        let now = self.now;
        let entry = self.memory.entry(handler);
        let open = entry.open.as_deref().cloned().unwrap_or_default();
        let waited = entry.wake.or(open.next).or(open.poll).is_some();
        let since = open.since.unwrap_or(now);
        let remaining = handler.retry.deadline.map(|deadline| (since + deadline).since(now));
        let run = Run {
            handler: index,
            cause,
            trigger,
            failures: open.failures,
            since,
            first: open.first,
            key: open.key,
            old: entry.old.clone(),
            last_error: open.error,
            steps: open.steps,
            ending: open.ending,
            time_limit: handler.retry.timeout.into_iter().chain(remaining).min(),
            input,
            baseline: entry.digest,
            copied_from: self.memory.record.copied_from.clone(),
            began: now,
            only_chance: self.memory.gone,
        };
        if waited && (cause == Cause::Timer || !self.memory.loops.is_slowed()) {
            // A scheduled wake-up counts as an external cause, unless loop detection imposed the
            // wait.
            self.memory.loops = LoopDetector::default();
        }
        self.memory.last_run = Some(index);
        if matches!(handler.kind, HandlerKind::Daemon { .. }) {
            self.memory.in_flight().daemons.push((index, false));
            return Step::StartDaemon(run);
        }
        Step::Run(run)
    }

    /// Queues the edits that a running handler has made up to a finished step. They are written
    /// before it.
    pub fn step_edited(&mut self, run: &Run, seen: &Object, mut patches: Vec<Patch>) {
        set_generation(&mut patches, seen.generation());
        if !patches.is_empty()
            && let Some(pending) = self.enqueue(run.handler, patches)
        {
            pending.is_for_step = true;
            // A handler with many steps is not a loop.
            pending.counted = true;
        }
    }

    /// Notes a finished step of a running handler. [`checkpoint`](Self::checkpoint) stores it.
    pub fn step_finished(
        &mut self,
        run: &Run,
        object: &Object,
        id: &str,
        result: Value,
    ) -> Result<(), StepError> {
        let size = |id: &str, result: &Value| id.len() + result.to_string().len() + 4;
        if size(id, &result) > STEP_LIMIT {
            return Err(StepError::Large(size(id, &result)));
        }
        if !json::is_safe_in_a_record(&result.to_string()) {
            return Err(StepError::Unreadable);
        }
        self.release_brake();
        let handler = &self.rules.handlers[run.handler];
        let mut record = self.memory.record.clone();
        let steps = &mut record.entries.entry(&handler.key).open.get_or_insert_default().steps;
        steps.insert(id.into(), result);
        let total: usize = steps.iter().map(|(id, result)| size(id, result)).sum();
        if total > STEPS_LIMIT
            || record.encode_within_limit(object.uid(), record.seq).len() > RECORD_LIMIT
        {
            return Err(StepError::Many);
        }
        *self.memory.record = record;
        Ok(())
    }
}
