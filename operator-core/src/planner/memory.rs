//! A process's in-memory state for one object.

use std::{
    collections::VecDeque,
    ops::{Deref, DerefMut},
    sync::{Arc, LazyLock},
};

use super::{
    Handler, HandlerIndex, Trigger,
    state::{Block, Debounce, FinalizerOwner, Hold, LoopDetector, Outdated, Pending},
};
use crate::{
    backoff::fingerprint,
    children::Cascade,
    object::Object,
    resource::Version,
    status::StatusPatch,
    stored::record::{Entries, Entry, Progress, Record},
    time::Time,
};

/// Bounds each of the small lists below.
pub(super) const LIST_LIMIT: usize = 64;

/// What a process knows about one object. It takes precedence over a record that was wiped or
/// rolled back.
#[derive(Debug, Default)]
pub struct Memory {
    pub(super) record: RecordIfAny,
    /// The state of the handlers that keep no record.
    pub(super) volatile: Entries,
    /// The last version that we saw or wrote. Any other version is an external change.
    pub(super) seen: Option<Version>,
    /// The fingerprint of the annotation that was last decoded, and the `seq` in it.
    pub(super) stored: (u64, u64),
    /// The fingerprint of another process's record after we adapted it to our handlers. The stored
    /// record is equivalent to that, so it is not rewritten.
    pub(super) agreed: u64,
    pub(super) last_run: Option<HandlerIndex>,
    pub(super) loops: LoopDetector,
    /// Boxed, because most objects are idle most of the time.
    pub(super) in_flight: Option<Box<InFlight>>,
    pub(super) loaded: bool,
    /// Whether the record is to be stored on the object. Nothing is written until a handler has
    /// matched.
    pub(super) kept: bool,
    /// A handler has finished since the record was last known to be stored.
    pub(super) unsaved: bool,
    pub(super) existed_at_start: bool,
    /// Somebody else has changed the object since this process first saw it.
    pub(super) has_changed: bool,
    /// A handler is due, and waits for one of its limits.
    pub(super) is_put_off: bool,
    pub(super) resumed: bool,
    pub(super) gone: bool,
    pub(super) is_out_of_scope: bool,
    pub(super) cascade: Option<Cascade>,
    /// This process has taken it over from kopf.
    pub(super) adopted: bool,
    /// The record was loaded, and its digests may be of another API version than the handlers'.
    pub(super) must_check_version: bool,
    /// This process has reported a handler's problem in a condition.
    pub(super) reported_problem: bool,
    /// The low bits of the last generation that a success was carried over to, so that a refusal is
    /// not retried for ever.
    pub(super) carried_over_to: u32,
    pub(super) finalizer_owner: FinalizerOwner,
    /// Writes of the record or the finalizer alone, since a recorded handler last got anywhere.
    pub(super) record_writes: u8,
}

/// A record that allocates nothing while empty. It stays empty with only reconcilers and timers.
#[derive(Debug, Default)]
pub(super) struct RecordIfAny(Option<Box<Record>>);

impl Deref for RecordIfAny {
    type Target = Record;

    fn deref(&self) -> &Record {
        static EMPTY: LazyLock<Record> = LazyLock::new(Record::default);
        self.0.as_deref().unwrap_or_else(|| &EMPTY)
    }
}

impl DerefMut for RecordIfAny {
    fn deref_mut(&mut self) -> &mut Record {
        self.0.get_or_insert_default()
    }
}

#[derive(Debug, Default)]
pub(super) struct InFlight {
    pub(super) pending: VecDeque<Pending>,
    pub(super) outdated: Vec<Outdated>,
    /// What to write for `outdated`. It is worked out anew for each state, and goes with the last
    /// of `pending`.
    pub(super) derived: Vec<StatusPatch>,
    /// The types that handlers have set with `Edit::condition`.
    pub(super) edited_conditions: Vec<String>,
    /// The generation at which the server rejected the last status that a handler gave.
    pub(super) status_rejected_at: Option<i64>,
    /// The state that the running handler saw, with the edits that its steps have stored since.
    pub(super) after_steps: Option<Box<Object>>,
    pub(super) outcome_block: Option<Block>,
    pub(super) record_block: Option<Block>,
    /// Writes in a row that needed a re-read, and re-reads that failed.
    pub(super) misses: u32,
    /// The last write had a `resourceVersion` that was out of date.
    pub(super) had_conflict: bool,
    /// The server has refused the record for its size.
    pub(super) has_no_room: bool,
    /// When the last of many record writes was made, and the fingerprint of the rest of the object
    /// then.
    pub(super) rewritten: Option<(Time, u64)>,
    /// Since when a deletion has waited for a peer's delete handler.
    pub(super) awaits_peer_since: Option<Time>,
    /// Since when nothing but writes and `finally` functions has kept an object that is out of
    /// scope.
    pub(super) leaving_since: Option<Time>,
    /// Patches that the server accepted but did not store, and until when they are not sent again.
    pub(super) futile: Vec<(u64, Time)>,
    /// Versions that event handlers wrote, each with its handler.
    pub(super) authored: Vec<(Version, HandlerIndex)>,
    /// Running daemons, and whether each was told to stop.
    pub(super) daemons: Vec<(HandlerIndex, bool)>,
    pub(super) holds: Vec<Hold>,
    /// What has woken each handler since its last run.
    pub(super) triggers: Vec<(HandlerIndex, Arc<Trigger>)>,
    pub(super) debounces: Vec<Debounce>,
    /// The reason and the fingerprint of each warning that is not to be repeated.
    reported: Vec<(&'static str, u64)>,
}

impl InFlight {
    fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.outcome_block.iter().chain(&self.record_block)
    }

    fn is_idle(&self) -> bool {
        let no_writes =
            self.pending.is_empty() && self.futile.is_empty() && self.authored.is_empty();
        let no_warnings = self.holds.is_empty() && self.reported.is_empty();
        let no_conditions = self.outdated.is_empty()
            && self.edited_conditions.is_empty()
            && self.status_rejected_at.is_none();
        let no_waits = self.rewritten.is_none()
            && self.awaits_peer_since.is_none()
            && self.leaving_since.is_none()
            && self.triggers.is_empty()
            && self.debounces.is_empty();
        no_writes
            && no_warnings
            && no_conditions
            && no_waits
            && self.daemons.is_empty()
            && self.blocks().next().is_none()
    }
}

pub(super) fn push_bounded<T>(list: &mut Vec<T>, item: T) {
    if list.len() >= LIST_LIMIT {
        list.remove(0);
    }
    list.push(item);
}

impl Memory {
    /// `existed_at_start` says whether the object was in the first list.
    pub fn new(existed_at_start: bool) -> Self {
        Self { existed_at_start, resumed: !existed_at_start, ..Self::default() }
    }

    /// The object no longer exists.
    pub fn mark_gone(&mut self) {
        self.gone = true;
    }

    /// A state of the object showed how it is being deleted.
    pub fn note_cascade(&mut self, cascade: Option<Cascade>) {
        self.cascade = self.cascade.max(cascade);
    }

    /// Whether the event handler with this index wrote this version. The answer is then forgotten.
    pub fn take_authorship(&mut self, version: Version, index: HandlerIndex) -> bool {
        let Some(in_flight) = &mut self.in_flight else { return false };
        in_flight.authored.extract_if(.., |own| *own == (version, index)).count() > 0
    }

    /// Whether all that this process has done for the object is stored on it.
    pub fn is_saved(&self) -> bool {
        !self.unsaved && !self.has_outcome()
    }

    pub(super) fn in_flight(&mut self) -> &mut InFlight {
        self.in_flight.get_or_insert_default()
    }

    pub(super) fn entries(&mut self, handler: &Handler) -> &mut Entries {
        if handler.kind.is_recorded() { &mut self.record.entries } else { &mut self.volatile }
    }

    pub(super) fn entry(&mut self, handler: &Handler) -> &mut Entry {
        self.entries(handler).entry(&handler.key)
    }

    pub(super) fn known(&self, handler: &Handler) -> Option<&Entry> {
        if handler.kind.is_recorded() { &self.record.entries } else { &self.volatile }
            .get(&handler.key)
    }

    /// The handler's unfinished change, if it has one.
    pub(super) fn progress(&self, handler: &Handler) -> Option<&Progress> {
        self.known(handler)?.open.as_deref()
    }

    /// The handler's unfinished change, which is opened if it has none.
    pub(super) fn open(&mut self, handler: &Handler) -> &mut Progress {
        self.entry(handler).open.get_or_insert_default()
    }

    pub(super) fn pending(&self) -> impl Iterator<Item = &Pending> {
        self.in_flight.iter().flat_map(|in_flight| &in_flight.pending)
    }

    /// Whether edits that belong to a finished step are still to be written.
    pub fn has_step_edits(&self) -> bool {
        self.pending().any(|pending| pending.is_for_step)
    }

    /// The running handler has ended. Returns the state that its steps' edits made, if they made
    /// one.
    pub(super) fn end_steps(&mut self) -> Option<Box<Object>> {
        let in_flight = self.in_flight.as_mut()?;
        for pending in &mut in_flight.pending {
            pending.is_for_step = false;
        }
        in_flight.after_steps.take()
    }

    /// Whether a handler's changes are still to be written.
    pub fn has_outcome(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|in_flight| !in_flight.pending.is_empty())
    }

    /// Handlers wait until a pending outcome is written, unless it was refused and the object
    /// changed since.
    pub(super) fn outcome_comes_first(&self) -> bool {
        let block = self.in_flight.as_ref().and_then(|in_flight| in_flight.outcome_block.as_ref());
        self.has_outcome() && !block.is_some_and(|block| block.overtaken)
    }

    /// Whether a daemon is running.
    pub fn has_daemons(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|in_flight| !in_flight.daemons.is_empty())
    }

    /// `Some(stopping)` if the daemon is running.
    pub(super) fn daemon(&self, index: HandlerIndex) -> Option<bool> {
        let daemons = &self.in_flight.as_ref()?.daemons;
        daemons.iter().find(|(running, _)| *running == index).map(|(_, stopping)| *stopping)
    }

    pub(super) fn daemons(&self) -> impl Iterator<Item = HandlerIndex> {
        self.in_flight.iter().flat_map(|in_flight| &in_flight.daemons).map(|(index, _)| *index)
    }

    pub(super) fn stop_daemon_except(&mut self, wanted: &[HandlerIndex]) -> Option<HandlerIndex> {
        let daemons = &mut self.in_flight.as_mut()?.daemons;
        let (index, stopping) =
            daemons.iter_mut().find(|(it, stopping)| !stopping && !wanted.contains(it))?;
        *stopping = true;
        Some(*index)
    }

    pub(super) fn first_report(&mut self, reason: &'static str, message: &str) -> bool {
        let report = (reason, fingerprint(message));
        let reported = &mut self.in_flight().reported;
        let first = !reported.contains(&report);
        if first {
            push_bounded(reported, report);
        }
        first
    }

    /// Whether this was reported. It is then forgotten.
    pub(super) fn take_report(&mut self, reason: &'static str, message: &str) -> bool {
        let Some(in_flight) = &mut self.in_flight else { return false };
        in_flight.reported.extract_if(.., |known| *known == (reason, fingerprint(message))).count()
            > 0
    }

    pub(super) fn is_held(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|in_flight| !in_flight.holds.is_empty())
    }

    pub(super) fn clear_hold(&mut self, hold: Hold) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.holds.retain(|known| *known != hold);
        }
        self.resolve(hold.reason());
    }

    pub(super) fn has_failed_write(&self) -> bool {
        self.in_flight
            .as_ref()
            .is_some_and(|in_flight| in_flight.blocks().any(|block| block.failures > 0))
    }

    /// For the `retry` command: every failed or waiting handler restarts its attempts now.
    pub(super) fn rearm(&mut self) {
        for entry in self.record.entries.values_mut().chain(self.volatile.values_mut()) {
            if let Some(open) = entry.open.as_mut().filter(|open| open.error.is_some()) {
                open.restart();
                entry.wake = None;
            }
        }
        self.agreed = 0;
    }

    /// Marks the problem behind `reason` as over, so that it is reported again if it returns.
    pub(super) fn resolve(&mut self, reason: &'static str) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.reported.retain(|(reported, _)| *reported != reason);
        }
    }

    /// Frees unused state once there is nothing to do. Returns when a blocked write is next tried.
    pub(super) fn rest(&mut self) -> Option<Time> {
        self.last_run = None;
        self.record.0.take_if(|record| **record == Record::default());
        self.in_flight.take_if(|in_flight| in_flight.is_idle());
        self.in_flight.as_ref()?.blocks().filter_map(|block| block.until).min()
    }
}
