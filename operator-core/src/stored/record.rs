//! What an operator remembers about an object, and its stored form. docs/record.md is the format.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::child_record::{ChildNotes, ChildRecord};
use crate::{
    json::digest::Digest,
    object::Object,
    stored::diff::Snapshot,
    syntax::{field_selector::FieldSelector, selector::Selector},
    time::{Skew, Time},
};

/// The format that this release writes.
pub const FORMAT: u32 = 1;

/// The most that a record may take. All of an object's annotations share 256 KiB.
pub const RECORD_LIMIT: usize = 48 * 1024;

/// By type: the digest of a condition's status and reason. While a new value is on its way to the API
/// server, the digest of the stored one is there too.
pub type OwnConditions = BTreeMap<String, Vec<Digest>>;

/// The handlers' state for one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The time of the last write, forced to increase. It tells a rolled-back record from a newer
    /// one.
    pub seq: u64,
    /// The name of the key that the digests were made with.
    pub key: Option<String>,
    /// The API version of the states that the digests were made of. Earlier releases did not store
    /// it.
    pub version: Option<Arc<str>>,
    /// The UID of the object that this one's record was copied from.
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
    /// The paths of the status fields that a reconciler or a timer has set and must not remove, by
    /// who else has said their values.
    pub kept: Option<Arc<BTreeMap<String, BTreeSet<Vec<String>>>>>,
    /// State by handler key.
    pub entries: Entries,
}

/// Entries by handler key. There are few, and there is one list for each object, so it is a `Vec`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entries(Vec<(Arc<str>, Entry)>);

/// One handler's state for one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// A handler that runs once has run, or a timer has ticked.
    pub done: bool,
    /// The input that was last handled.
    pub digest: Option<Digest>,
    /// The state that was last handled, for `Diff` and `Old`.
    pub old: Option<Arc<Snapshot>>,
    /// An unfinished change.
    pub open: Option<Box<Progress>>,
    /// For a delete handler, or one with a `finally`: which installation's it is.
    pub selectors: Option<Arc<Selectors>>,
    /// When a timer, daemon or requeued reconciler is next due. It is not stored.
    pub wake: Option<Time>,
}

/// The selectors by which an installation took an object for its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Selectors {
    /// For labels.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub labels: String,
    /// For annotations.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub annotations: String,
    /// For fields.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fields: String,
}

impl Selectors {
    /// A stored selector that does not parse selects nothing.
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
    /// The input that the attempts were made on; `None` before the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Digest>,
    /// When the first attempt began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// When the change was first tried, if its attempts have begun afresh since. The idempotency
    /// key has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first: Option<Time>,
    /// The handler's key then, if its `field` has changed since. The idempotency key has it too.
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
    /// The reason that the last attempt gave for conditions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The last attempt returned `Waiting`.
    #[serde(skip_serializing_if = "is_default")]
    pub waiting: bool,
    /// No attempt follows until the input changes.
    #[serde(skip_serializing_if = "is_default")]
    pub parked: bool,
    /// A create handler has succeeded, and is parked because the server rejected its edit. Neither a
    /// wake nor another binary runs it again.
    #[serde(skip_serializing_if = "is_default")]
    pub rejected: bool,
    /// The binary in which the handler was parked. Another binary may have the fix, and tries again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binary: Option<String>,
    /// Finished steps and their results.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub steps: BTreeMap<String, Value>,
    /// For a `finally` function: how its change ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
    /// When a waiting handler is polled again. It is not stored, so that waiting costs no writes.
    #[serde(skip)]
    pub poll: Option<Time>,
}

impl Progress {
    /// Forgets the attempts so far. It is still the same change, with its finished steps and its
    /// ending.
    pub(crate) fn restart(&mut self) {
        let steps = std::mem::take(&mut self.steps);
        let first = self.first.or(self.since);
        *self = Self { steps, first, key: self.key.take(), ending: self.ending, ..Self::default() };
    }

    /// Puts the times onto another clock. The idempotency key must stay the same, so `first` keeps
    /// the time that the key has.
    fn convert_times(&mut self, convert: impl Fn(Time) -> Time) {
        let in_key = self.first.or(self.since);
        self.since = self.since.map(&convert);
        self.next = self.next.map(&convert);
        self.first = if in_key == self.since { None } else { in_key };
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

/// What an annotation turned out to hold.
#[derive(Debug, PartialEq)]
pub enum Found {
    /// This object's record.
    Own(Record),
    /// The record of the object with this UID.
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
    handlers: BTreeMap<Cow<'a, str>, StoredEntry<'a>>,
    /// Handlers mostly share their previous state, so each is stored once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    states: Vec<Cow<'a, Snapshot>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredEntry<'a> {
    #[serde(skip_serializing_if = "is_default")]
    done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    digest: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    /// An index into the record's `states`.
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

    /// The record as it is stored. In memory its times are on the steady clock, but other processes
    /// read them by the wall clock.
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

    /// Drops one handler's previous state. Returns whether there was one.
    pub fn forget_a_state(&mut self) -> bool {
        self.entries.values_mut().rev().find_map(|entry| entry.old.take()).is_some()
    }
}

/// The index of `state` among `states`.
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
                Entry { done: entry.done, digest: entry.digest, old, open, selectors, wake: None },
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
            entries: Entries(entries.collect()),
        }
    }
}

impl Entries {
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

    /// One entry.
    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.find(key).ok().map(|index| &self.0[index].1)
    }

    /// One entry, to change.
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Entry> {
        self.find(key).ok().map(|index| &mut self.0[index].1)
    }

    /// One entry, made if there is none.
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

    /// Forgets one entry.
    pub fn remove(&mut self, key: &str) {
        self.retain(|known, _| known != key);
    }
}

/// The part of an encoded record that follows its `seq`. Two writes of the same record differ only
/// in their `seq`, and so have the same such part.
pub(crate) fn after_seq(encoded: &str) -> &str {
    let (_, rest) = encoded.split_once("\"seq\":").unwrap_or(("", encoded));
    rest.trim_start_matches(|digit: char| digit.is_ascii_digit())
}

/// The cause in a handler key, `name/cause[/field]`.
pub fn cause_in(key: &str) -> &str {
    key.split('/').nth(1).unwrap_or_default()
}

/// A handler key without its field, and the field.
pub(crate) fn split_field(key: &str) -> (&str, Option<&str>) {
    let parts = if cause_in(key) == "finally" { 3 } else { 2 };
    match key.match_indices('/').nth(parts - 1) {
        Some((at, _)) => (&key[..at], Some(&key[at + 1..])),
        None => (key, None),
    }
}

/// Whether `given` is `key`, or the name in it.
pub fn names(given: &str, key: &str) -> bool {
    given == key || key.split('/').next() == Some(given)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records of this format are on users' objects. This file never changes; a new format adds
    /// one.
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
