//! The *record*: what an operator remembers about an object, stored in one annotation on the
//! object.
//!
//! The record says which handlers have run, which state each has handled, and how far an unfinished
//! change has got. So a restart repeats no finished work. The planner works on a `Record`, which is
//! encoded as a `StoredRecord`. docs/record.md has the format.
//!
//! A *handler key* names one handler in the record. It is `name/cause`, with the field at the end
//! if the handler follows one, as in `resize/update/spec.size`. A handler's *input* is the part of
//! the object that it reacts to, and a *digest* is a short hash.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    child_record::{ChildNotes, ChildRecord},
    ticks::{BegunTick, Ticks},
};
use crate::{
    json::digest::Digest,
    object::Object,
    stored::diff::Snapshot,
    syntax::{field_selector::FieldSelector, selector::Selector},
    time::{Skew, Time},
};

/// The format that this release writes.
pub const FORMAT: u32 = 1;

/// The most bytes that a record may take. All of an object's annotations share 256 KiB.
pub const RECORD_LIMIT: usize = 48 * 1024;

/// The conditions that one handler has set: for each type, the digest of the condition's status and
/// reason. Until the API server has stored a new value, the list has both the old and the new
/// digest.
pub type OwnConditions = BTreeMap<String, Vec<Digest>>;

/// The handlers' state for one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The time of the last write in Unix milliseconds, raised if need be so that it always grows.
    /// It shows when an old record has been put back, as by `kubectl rollout undo`.
    pub seq: u64,
    /// The name of the secret key that the digests were made with; `None` if there was no such key.
    pub key: Option<String>,
    /// The API version of the states that the digests were made of. Earlier releases did not store
    /// it.
    pub version: Option<Arc<str>>,
    /// If the object came with another object's record, as after a restore from a backup, the UID
    /// of that other object.
    pub copied_from: Option<String>,
    /// When the `retry` command asked for another try. The operator acts on it and then removes it.
    pub retry: Option<Time>,
    /// See [`ChildRecord::namespaces`].
    pub child_namespaces: Option<Arc<BTreeSet<String>>>,
    /// See [`ChildNotes`].
    pub child_notes: Option<Arc<ChildNotes>>,
    /// By handler key: the merge patch for the status that the handler has returned, and that the
    /// API server has not stored yet.
    pub results: Option<Arc<BTreeMap<String, Value>>>,
    /// By the name of a reconciler or a timer: the conditions that its results have set.
    pub conditions: Option<Arc<BTreeMap<String, OwnConditions>>>,
    /// The paths of the status fields that a reconciler or a timer has set and must not remove,
    /// because another handler has returned the same value. They are grouped by that other handler:
    /// see `planner/writes/kept.rs`.
    pub kept: Option<Arc<BTreeMap<String, BTreeSet<Vec<String>>>>>,
    /// By handler key: the last and the next tick of each timer whose ticks are stored.
    pub ticks: Option<Arc<BTreeMap<String, Ticks>>>,
    /// Each handler's state, by handler key.
    pub entries: Entries,
}

/// The handlers' entries, sorted by handler key. Each object has its own few entries, so a `Vec`
/// takes less memory than a map would.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entries(Vec<(Arc<str>, Entry)>);

/// One handler's state for one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// A handler that runs once has run, or a timer has ticked.
    pub done: bool,
    /// The digest of the input that was last handled.
    pub digest: Option<Digest>,
    /// The state that was last handled, for `Diff` and `Old`.
    pub old: Option<Arc<Snapshot>>,
    /// The progress of a change that the handler has begun and not finished.
    pub open: Option<Box<Progress>>,
    /// For a delete handler, or a handler with a `finally`: the selectors that it was configured
    /// with. Several installations of an operator share the record, and this shows which of them
    /// the entry belongs to.
    pub selectors: Option<Arc<Selectors>>,
    /// When a timer, daemon or requeued reconciler is next due. It is not stored.
    pub wake: Option<Time>,
    /// For a timer: the digest of the schedule that `wake` was worked out from. It is not stored.
    pub schedule: Option<Digest>,
}

/// The selectors with which one installation of the operator chooses the objects that it handles.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Selectors {
    /// The label selector.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub labels: String,
    /// The annotation selector.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub annotations: String,
    /// The field selector.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fields: String,
}

impl Selectors {
    /// Whether `object` matches all three selectors. A selector that does not parse matches
    /// nothing.
    pub(crate) fn select(&self, object: &Object) -> bool {
        let Ok(labels) = self.labels.parse::<Selector>() else { return false };
        let Ok(annotations) = self.annotations.parse::<Selector>() else { return false };
        let Ok(fields) = self.fields.parse::<FieldSelector>() else { return false };
        labels.matches(|key| object.label(key))
            && annotations.matches(|key| object.annotation(key))
            && fields.matches(|key| object.part(key))
    }
}

/// The state of an unfinished change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The digest of the input that the attempts were made on; `None` before the first attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Digest>,
    /// When the first attempt began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// The original value of `since`, if `since` has been reset or shifted. The idempotency key
    /// that the handler gets is made from the original time, and must stay the same for the whole
    /// change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first: Option<Time>,
    /// The handler key at the first attempt, if the handler's `field` has changed since. The
    /// idempotency key is made from this original key too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// How many attempts have failed.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    /// When the next attempt may begin.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Time>,
    /// Why the last attempt did not finish.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The reason that came with the last attempt's error or `Waiting`. The SDK's conditions show
    /// it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The last attempt returned `Waiting`.
    #[serde(skip_serializing_if = "is_default")]
    pub waiting: bool,
    /// The handler has failed for good: no attempt follows until something changes, such as its input.
    #[serde(skip_serializing_if = "is_default")]
    pub parked: bool,
    /// A create handler has succeeded, and is parked only because the API server rejected its edit.
    /// Its work is done, so unlike other parked handlers it is not run again when it is woken, or
    /// when a new build of the operator starts.
    #[serde(skip_serializing_if = "is_default")]
    pub rejected: bool,
    /// A digest of the operator's executable at the time that the handler was parked. Another build
    /// may have fixed the bug, and so tries the handler again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binary: Option<String>,
    /// The result of each finished step of the handler's `Steps`, by the step's id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub steps: BTreeMap<String, Value>,
    /// In the entry of a `finally` function: how the change that it follows has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
    /// For a timer: the tick that the attempts are for. The record has it in [`Ticks`].
    #[serde(skip)]
    pub tick: Option<BegunTick>,
    /// When a waiting handler is polled again. It is not stored, so that waiting costs no writes.
    #[serde(skip)]
    pub poll: Option<Time>,
}

impl Progress {
    /// Forgets the attempts so far. The change stays the same, so its finished steps, its ending
    /// and its idempotency key are kept.
    pub(crate) fn restart(&mut self) {
        let steps = std::mem::take(&mut self.steps);
        let first = self.first.or(self.since);
        let Self { ending, tick, .. } = *self;
        *self = Self { steps, first, key: self.key.take(), ending, tick, ..Self::default() };
    }

    /// Converts the times between the steady clock and the wall clock. The idempotency key must not
    /// change, so `first` keeps the unconverted time that the key is made from.
    fn convert_times(&mut self, convert: impl Fn(Time) -> Time) {
        let time_in_idempotency_key = self.first.or(self.since);
        self.since = self.since.map(&convert);
        self.next = self.next.map(&convert);
        self.first =
            if time_in_idempotency_key == self.since { None } else { time_in_idempotency_key };
    }
}

/// How a change ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Ending {
    /// The handler succeeded.
    Succeeded,
    /// The handler failed for good.
    Failed,
    /// An edit or a deletion came before the handler had finished.
    Overtaken,
}

/// What `Record::decode` has found in the record annotation.
#[derive(Debug, PartialEq)]
pub enum Found {
    /// This object's record.
    Own(Record),
    /// A record that was copied from another object, which has this UID.
    Copied(String),
    /// This object's record, in a format from a later release.
    Newer(u32),
    /// Something that is not a record.
    Unreadable,
}

/// The members that a record has in every format.
#[derive(Deserialize)]
struct Header {
    v: u32,
    uid: String,
}

/// The JSON form of a `Record`. `v` is the number of the format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredRecord<'a> {
    v: u32,
    uid: Cow<'a, str>,
    seq: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    version: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    copied_from: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    retry: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    child_namespaces: Option<Cow<'a, BTreeSet<String>>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    children: Option<Cow<'a, ChildNotes>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    results: Option<Cow<'a, BTreeMap<String, Value>>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    conditions: Option<Cow<'a, BTreeMap<String, OwnConditions>>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kept: Option<Cow<'a, BTreeMap<String, BTreeSet<Vec<String>>>>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ticks: Option<Cow<'a, BTreeMap<String, Ticks>>>,
    handlers: BTreeMap<Cow<'a, str>, StoredEntry<'a>>,
    /// The previous states that the entries refer to by index. Most handlers have the same previous
    /// state, so each distinct state is stored once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    states: Vec<Cow<'a, Snapshot>>,
}

/// The JSON form of an `Entry`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredEntry<'a> {
    #[serde(skip_serializing_if = "is_default")]
    done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    digest: Option<Digest>,
    /// An index into the record's `states`.
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    open: Option<Cow<'a, Progress>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    selectors: Option<Cow<'a, Selectors>>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Record {
    /// Reads the annotation of the object with this UID.
    pub fn decode(annotation: &str, uid: &str) -> Found {
        match serde_json::from_str::<StoredRecord>(annotation) {
            Ok(stored) if stored.v == FORMAT && stored.uid == uid => Found::Own(stored.into()),
            _ => match serde_json::from_str::<Header>(annotation) {
                Ok(header) if header.uid != uid => {
                    // Anybody can edit the annotation, so its UID may be of any length.
                    Found::Copied(crate::redact::truncated(&header.uid, 64))
                }
                Ok(header) if header.v > FORMAT => Found::Newer(header.v),
                _ => Found::Unreadable,
            },
        }
    }

    /// The annotation for the object with this UID.
    pub fn encode(&self, uid: &str) -> String {
        self.encode_with_seq(uid, self.seq)
    }

    /// The record with its times on the wall clock, ready to be stored. In memory the times are on
    /// this process's steady clock, which never jumps, but other processes can read only wall-clock
    /// times. `skew` is the difference between the two clocks.
    pub(crate) fn on_wall_clock(&self, skew: Skew) -> Cow<'_, Self> {
        let mut record = Cow::Borrowed(self);
        if skew != Skew::default() {
            record.to_mut().convert_times(|time| skew.to_wall(time));
        }
        record
    }

    /// The reverse of [`on_wall_clock`](Self::on_wall_clock), for a record that has been read.
    pub(crate) fn on_steady_clock(mut self, skew: Skew) -> Self {
        if skew != Skew::default() {
            self.convert_times(|time| skew.to_steady(time));
        }
        self
    }

    fn convert_times(&mut self, convert: impl Fn(Time) -> Time) {
        for open in self.entries.values_mut().filter_map(|entry| entry.open.as_mut()) {
            open.convert_times(&convert);
        }
    }

    /// Whether the record says nothing that is worth an annotation.
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
            && self.child_namespaces.is_none()
            && self.child_notes.is_none()
            && self.results.is_none()
            && self.conditions.is_none()
            && self.kept.is_none()
            && self.ticks.is_none()
    }

    /// The stored ticks of the timer with this handler key.
    pub fn ticks_of(&self, key: &str) -> Option<&Ticks> {
        self.ticks.as_ref()?.get(key)
    }

    /// Stores a timer's ticks, or with `None` forgets them.
    pub(crate) fn set_ticks(&mut self, key: &str, ticks: Option<Ticks>) {
        let all = Arc::make_mut(self.ticks.get_or_insert_default());
        match ticks {
            Some(ticks) => all.insert(key.into(), ticks),
            None => all.remove(key),
        };
        self.ticks.take_if(|all| all.is_empty());
    }

    /// What the record says about the object's children.
    pub fn children(&self) -> ChildRecord {
        ChildRecord {
            copied_from: self.copied_from.clone(),
            namespaces: self.child_namespaces.clone(),
            notes: self.child_notes.clone(),
        }
    }

    /// Changes what the record says about the object's children.
    pub(crate) fn change_children(&mut self, change: impl FnOnce(&mut ChildRecord)) {
        let mut children = ChildRecord {
            copied_from: None,
            namespaces: self.child_namespaces.take(),
            notes: self.child_notes.take(),
        };
        change(&mut children);
        self.child_namespaces = children.namespaces;
        self.child_notes = children.notes;
    }

    fn encode_with_seq(&self, uid: &str, seq: u64) -> String {
        let mut states: Vec<Cow<Snapshot>> = Vec::new();
        let mut handlers = BTreeMap::new();
        for (key, entry) in self.entries.iter() {
            let stored = StoredEntry {
                done: entry.done,
                digest: entry.digest,
                state: entry.old.as_deref().map(|old| find_or_add(&mut states, old)),
                open: entry.open.as_deref().map(Cow::Borrowed),
                selectors: entry.selectors.as_deref().map(Cow::Borrowed),
            };
            handlers.insert(Cow::Borrowed(key), stored);
        }
        let stored = StoredRecord {
            v: FORMAT,
            uid: uid.into(),
            seq,
            key: self.key.as_deref().map(Cow::Borrowed),
            version: self.version.as_deref().map(Cow::Borrowed),
            copied_from: self.copied_from.as_deref().map(Cow::Borrowed),
            retry: self.retry,
            child_namespaces: self.child_namespaces.as_deref().map(Cow::Borrowed),
            children: self.child_notes.as_deref().map(Cow::Borrowed),
            results: self.results.as_deref().map(Cow::Borrowed),
            conditions: self.conditions.as_deref().map(Cow::Borrowed),
            kept: self.kept.as_deref().map(Cow::Borrowed),
            ticks: self.ticks.as_deref().map(Cow::Borrowed),
            handlers,
            states,
        };
        serde_json::to_string(&stored).unwrap_or_default()
    }

    /// Like [`encode`](Self::encode) with this `seq`, but leaves out previous states until the
    /// record fits.
    pub fn encode_within_limit(&self, uid: &str, seq: u64) -> String {
        let mut record = Cow::Borrowed(self);
        loop {
            let encoded = record.encode_with_seq(uid, seq);
            if encoded.len() <= RECORD_LIMIT || !record.to_mut().forget_a_state() {
                return encoded;
            }
        }
    }

    /// Drops one handler's previous state, to make the record smaller. Returns `false` if no
    /// handler had a state left to drop.
    pub fn forget_a_state(&mut self) -> bool {
        self.entries.values_mut().rev().find_map(|entry| entry.old.take()).is_some()
    }
}

/// The index of `state` in `states`, to which it is appended if it is not there yet.
fn find_or_add<'a>(states: &mut Vec<Cow<'a, Snapshot>>, state: &'a Snapshot) -> usize {
    if let Some(index) = states.iter().position(|known| **known == *state) {
        return index;
    }
    states.push(Cow::Borrowed(state));
    states.len() - 1
}

impl From<StoredRecord<'_>> for Record {
    fn from(stored: StoredRecord<'_>) -> Self {
        let states: Vec<_> =
            stored.states.into_iter().map(|state| Arc::new(state.into_owned())).collect();
        let entries = stored.handlers.into_iter().map(|(key, entry)| {
            let old = entry.state.and_then(|index| states.get(index).cloned());
            let open = entry.open.map(|open| Box::new(open.into_owned()));
            let selectors = entry.selectors.map(|selectors| Arc::new(selectors.into_owned()));
            (
                key.into(),
                Entry {
                    done: entry.done,
                    digest: entry.digest,
                    old,
                    open,
                    selectors,
                    ..Entry::default()
                },
            )
        });
        Self {
            seq: stored.seq,
            key: stored.key.map(Cow::into_owned),
            version: stored.version.map(Into::into),
            copied_from: stored.copied_from.map(Cow::into_owned),
            retry: stored.retry,
            child_namespaces: stored.child_namespaces.map(|known| Arc::new(known.into_owned())),
            child_notes: stored.children.map(|notes| Arc::new(notes.into_owned())),
            results: stored.results.map(|results| Arc::new(results.into_owned())),
            conditions: stored.conditions.map(|types| Arc::new(types.into_owned())),
            kept: stored.kept.map(|kept| Arc::new(kept.into_owned())),
            ticks: stored.ticks.map(|ticks| Arc::new(ticks.into_owned())),
            entries: Entries(entries.collect()),
        }
    }
}

impl Entries {
    /// `Ok` with the index of `key`, or `Err` with the index at which `key` would be inserted.
    fn find(&self, key: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(known, _)| (**known).cmp(key))
    }

    /// Whether there is no entry.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Every entry, by key.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Entry)> {
        self.0.iter().map(|(key, entry)| (&**key, entry))
    }

    pub(crate) fn values_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Entry> {
        self.0.iter_mut().map(|(_, entry)| entry)
    }

    /// The entry for this handler key.
    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.find(key).ok().map(|index| &self.0[index].1)
    }

    /// The entry for this handler key, to change.
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Entry> {
        self.find(key).ok().map(|index| &mut self.0[index].1)
    }

    /// The entry for this handler key. An empty entry is added if there is none.
    pub fn entry(&mut self, key: &Arc<str>) -> &mut Entry {
        let index = self.find(key).unwrap_or_else(|index| {
            self.0.reserve_exact(1);
            self.0.insert(index, (key.clone(), Entry::default()));
            index
        });
        &mut self.0[index].1
    }

    /// Keeps the entries that `keep` accepts.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &mut Entry) -> bool) {
        self.0.retain_mut(|(key, entry)| keep(key, entry));
    }

    /// Removes the entry for this handler key.
    pub fn remove(&mut self, key: &str) {
        self.retain(|known, _| known != key);
    }
}

/// The text of an encoded record after its `seq`. Each write has a new `seq`, so compare this text
/// to tell whether two records say the same.
pub(crate) fn after_seq(encoded: &str) -> &str {
    let (_, rest) = encoded.split_once("\"seq\":").unwrap_or(("", encoded));
    rest.trim_start_matches(|digit: char| digit.is_ascii_digit())
}

/// The cause in a handler key: `update` in `resize/update/spec.size`.
pub fn cause_in(key: &str) -> &str {
    key.split('/').nth(1).unwrap_or_default()
}

/// Splits a handler key before its field: `resize/update/spec.size` gives `resize/update` and
/// `spec.size`.
pub(crate) fn split_field(key: &str) -> (&str, Option<&str>) {
    // The key of a `finally` function has one more part, as in `resize/finally/update/spec.size`.
    let parts = if cause_in(key) == "finally" { 3 } else { 2 };
    match key.match_indices('/').nth(parts - 1) {
        Some((at, _)) => (&key[..at], Some(&key[at + 1..])),
        None => (key, None),
    }
}

/// Whether `given`, which a user wrote, refers to the handler with this key. It may be the whole
/// key, such as `resize/update`, or only the name, `resize`.
pub fn names(given: &str, key: &str) -> bool {
    given == key || key.split('/').next() == Some(given)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sample of format 1. Such records are on users' objects, so never change the sample. For a
    /// new format, add another sample.
    const FORMAT_1: &str = include_str!("../../tests/records/format-1.json");

    #[test]
    fn a_step_of_the_clock_moves_the_stored_times_and_not_the_idempotency_key() {
        let open = Progress { since: Some(Time(10)), next: Some(Time(20)), ..Progress::default() };
        let mut record = Record::default();
        record.entries.entry(&"a/update".into()).open = Some(Box::new(open));
        let stored = record.on_wall_clock(Skew(500)).into_owned();
        let open = stored.entries.get("a/update").unwrap().open.as_ref().unwrap();
        assert_eq!([open.first, open.since, open.next], [10, 510, 520].map(|at| Some(Time(at))));
        assert_eq!(stored.on_steady_clock(Skew(500)), record);
    }

    #[test]
    fn a_stored_record_is_read_whole() {
        let Found::Own(record) = Record::decode(FORMAT_1, "11111111-2222-3333-4444-555555555555")
        else {
            panic!()
        };
        assert_eq!(record.encode("11111111-2222-3333-4444-555555555555"), FORMAT_1.trim());
        let open = record.entries.get("resize/update/spec.size").unwrap().open.as_ref().unwrap();
        assert_eq!((open.failures, open.steps.len(), record.seq), (2, 1, 7));
    }

    #[test]
    fn a_record_with_a_version_and_a_reason_is_read_whole() {
        let stored = include_str!("../../tests/records/format-1-version.json");
        let Found::Own(record) = Record::decode(stored, "u") else { panic!() };
        assert_eq!((record.version.as_deref(), &*record.encode("u")), (Some("v2"), stored.trim()));
    }

    #[test]
    fn a_record_with_results_conditions_and_a_binary_is_read_whole() {
        let stored = include_str!("../../tests/records/format-1-results.json");
        let Found::Own(record) = Record::decode(stored, "u") else { panic!() };
        assert_eq!(record.results.as_ref().unwrap()["provision/create"]["id"], "db-7");
        let degraded = serde_json::json!({"status": "True", "reason": "DiskFull"});
        let digest = crate::status::conditions::digest_of(&degraded);
        assert_eq!(record.conditions.as_ref().unwrap()["serve"]["Degraded"], [digest]);
        assert_eq!(record.encode("u"), stored.trim());
    }

    #[test]
    fn other_annotations_are_told_apart() {
        assert_eq!(
            Record::decode(r#"{"v":1,"uid":"a","seq":1,"handlers":{}}"#, "b"),
            Found::Copied("a".into())
        );
        assert_eq!(Record::decode(r#"{"v":2,"uid":"a","other":[]}"#, "a"), Found::Newer(2));
        for rubbish in
            ["", "[]", "{\"v\":1", r#"{"v":1,"uid":"a","seq":1,"handlers":{"x":{"digest":"!"}}}"#]
        {
            assert_eq!(Record::decode(rubbish, "a"), Found::Unreadable);
        }
    }

    #[test]
    fn a_record_gives_up_states_to_fit() {
        let mut record = Record::default();
        for n in 0..10 {
            let state = Snapshot::plain(format!("{n}").repeat(15_000).into());
            record.entries.entry(&format!("h{n}/update").into()).old = Some(Arc::new(state));
        }
        let encoded = record.encode_within_limit("u", 1);
        assert!(encoded.len() <= RECORD_LIMIT);
        let Found::Own(record) = Record::decode(&encoded, "u") else { panic!() };
        assert_eq!(record.entries.iter().filter(|(_, entry)| entry.old.is_some()).count(), 3);
    }
}
