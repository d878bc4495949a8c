//! The objects of one kind that handlers have read through `Refs`, and who read each.
//!
//! A reader is noted before it reads. So a change is either in what it reads, or wakes it
//! afterwards.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use operator_core::{planner::HandlerIndex, resource::Version};
use parking_lot::Mutex;

use super::{ResourceIndex, StoreEntry, StoredObject};
use crate::clock::LocalSeq;

/// No other lock is taken while this one is held.
#[derive(Default)]
pub(crate) struct References(Mutex<HashMap<Arc<str>, Row>>);

struct Row {
    /// What a read found, unless the object may have changed since. Every reader has that, or has
    /// been woken.
    known: Option<Found>,
    /// When it was last reported as changed.
    changed: LocalSeq,
    readers: HashMap<LocalSeq, (Weak<StoreEntry>, HandlerIndex)>,
}

/// `None` if there is no such object.
pub(crate) type Found = Option<StoredObject>;
pub(crate) type Readers = Vec<(Arc<StoreEntry>, HandlerIndex)>;
/// What one run of a handler has read.
pub(crate) type Dependencies = Arc<Mutex<HashMap<(ResourceIndex, String), Arc<Dependency>>>>;

/// What the watch or a list says of an object.
#[derive(Clone, Copy)]
pub(crate) enum Seen {
    Written(Version),
    Deleted(Version),
    Listed(Version),
    NotListed,
    OutOfScope,
}

/// One reader's interest in one object. The object is dropped with the last of these.
pub(crate) struct Dependency {
    references: Arc<References>,
    key: Arc<str>,
    id: LocalSeq,
}

impl References {
    pub(crate) fn depend(
        self: &Arc<Self>,
        key: &str,
        reader: &Arc<StoreEntry>,
        handler: HandlerIndex,
    ) -> Dependency {
        let (key, id): (Arc<str>, _) = (key.into(), LocalSeq::now());
        let mut rows = self.0.lock();
        let row = rows.entry(key.clone()).or_insert_with(|| Row {
            known: None,
            changed: id,
            readers: HashMap::new(),
        });
        row.readers.insert(id, (Arc::downgrade(reader), handler));
        Dependency { references: self.clone(), key, id }
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// The keys in one namespace, or in all.
    pub(crate) fn keys(&self, namespace: Option<&str>) -> Vec<Arc<str>> {
        let is_in = |key: &&Arc<str>| namespace.is_none() || super::namespace_in(key) == namespace;
        self.0.lock().keys().filter(is_in).cloned().collect()
    }

    #[cfg(feature = "testkit")]
    pub(crate) fn known(&self, key: &str) -> Option<Found> {
        self.0.lock().get(key)?.known.clone()
    }

    /// Returns the readers to wake; `None` if nobody refers to the object.
    pub(crate) fn observe(&self, key: &str, seen: Seen) -> Option<Readers> {
        let mut rows = self.0.lock();
        let row = rows.get_mut(key)?;
        let known = row.known.as_ref().map(|found| found.as_ref().map(|object| object.version));
        let is_known = match (seen, known) {
            // The watch may lag behind a read.
            (Seen::Written(version) | Seen::Deleted(version), Some(Some(known))) => {
                !version.supersedes(known)
            }
            // Versions can go back between two lists, as after an etcd restore.
            (Seen::Listed(version), Some(Some(known))) => version == known,
            (Seen::Deleted(_) | Seen::NotListed, Some(None)) => true,
            _ => false,
        };
        if is_known {
            return Some(Vec::new());
        }
        row.known = None;
        row.changed = LocalSeq::now();
        Some(
            row.readers
                .values()
                .filter_map(|(entry, handler)| Some((entry.upgrade()?, *handler)))
                .collect(),
        )
    }
}

impl Dependency {
    pub(crate) fn known(&self) -> Option<Found> {
        self.references.0.lock().get(&self.key)?.known.clone()
    }

    /// Keeps what a read that was sent at `asked` has found. Returns what the reader is to get: if
    /// another reader's answer came first, that, since only a change from it wakes anybody.
    pub(crate) fn keep(&self, found: Found, asked: LocalSeq) -> Found {
        let mut rows = self.references.0.lock();
        let Some(row) = rows.get_mut(&self.key) else { return found };
        if row.known.is_none() && row.changed < asked {
            row.known = Some(found.clone());
        }
        row.known.clone().unwrap_or(found)
    }
}

impl Drop for Dependency {
    fn drop(&mut self) {
        let mut rows = self.references.0.lock();
        if rows
            .get_mut(&self.key)
            .is_some_and(|row| row.readers.remove(&self.id).is_some() && row.readers.is_empty())
        {
            rows.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// How far a reader has come in one run.
    enum Stage {
        Idle,
        Noted,
        Asked(LocalSeq),
        Answered(LocalSeq, Found),
    }

    struct Reader {
        entry: Arc<StoreEntry>,
        dependency: Option<Dependency>,
        stage: Stage,
        is_woken: bool,
        has: Option<Version>,
    }

    impl Reader {
        fn step(&mut self, references: &Arc<References>, on_server: Option<Version>) {
            let (dependency, version) =
                (self.dependency.as_ref(), |found: Found| found.map(|it| it.version));
            match std::mem::replace(&mut self.stage, Stage::Idle) {
                Stage::Idle if std::mem::take(&mut self.is_woken) => {
                    self.dependency = Some(references.depend("a/s", &self.entry, HandlerIndex(0)));
                    self.stage = Stage::Noted;
                }
                Stage::Idle => {}
                Stage::Noted => match dependency.unwrap().known() {
                    Some(found) => self.has = version(found),
                    None => self.stage = Stage::Asked(LocalSeq::now()),
                },
                Stage::Asked(asked) => {
                    let found =
                        on_server.map(|version| StoredObject { json: Default::default(), version });
                    self.stage = Stage::Answered(asked, found);
                }
                Stage::Answered(asked, found) => {
                    self.has = version(dependency.unwrap().keep(found, asked))
                }
            }
        }
    }

    #[test]
    fn every_reader_ends_with_the_last_state_however_reads_events_and_lists_interleave() {
        for seed in 0..20_000 {
            let (mut rng, references) =
                (fastrand::Rng::with_seed(seed), Arc::<References>::default());
            let mut readers = ["a/1", "a/2", "a/3"].map(|key| {
                let entry = Arc::new(StoreEntry::new(ResourceIndex(0), key.into()));
                Reader { entry, dependency: None, stage: Stage::Idle, is_woken: true, has: None }
            });
            let (mut on_server, mut news, changes_end) = (None, VecDeque::new(), rng.u32(1..40));
            for step in 1..400 {
                let version = Version::parse(&step.to_string());
                match rng.u8(..8) {
                    0 if step < changes_end => {
                        on_server = (on_server.is_none() || rng.bool()).then_some(version);
                        news.push_back(on_server.map_or(Seen::Deleted(version), Seen::Written));
                    }
                    // The watch breaks off, and a list takes the place of its events.
                    1 if step < changes_end => {
                        news = [on_server.map_or(Seen::NotListed, Seen::Listed)].into()
                    }
                    2 => {
                        let woken =
                            news.pop_front().and_then(|seen| references.observe("a/s", seen));
                        for (entry, _) in woken.unwrap_or_default() {
                            readers.iter_mut().for_each(|reader| {
                                reader.is_woken |= Arc::ptr_eq(&reader.entry, &entry)
                            });
                        }
                    }
                    _ => readers[rng.usize(..3)].step(&references, on_server),
                }
            }
            assert!(readers.iter().all(|reader| reader.has == on_server), "seed {seed}");
            drop(readers);
            assert_eq!(references.len(), 0);
        }
    }
}
