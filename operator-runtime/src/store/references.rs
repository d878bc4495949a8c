//! The objects of one kind that handlers have read through `Refs`, and who has read each.
//!
//! Say a handler reads the Secret that its object names. The operator keeps that one Secret in
//! memory, and runs the handler again when the Secret changes. A *reader* is such a handler of one
//! object. A reader is registered before it reads, so no change is missed: a change is either in
//! what the reader gets, or wakes the reader afterwards.
//!
//! `extract/refs.rs` makes the reads, and `watch/references.rs` reports the changes. A [`LocalSeq`]
//! is a moment in this process, which tells whether a read was sent before or after a change.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use operator_core::{failure::Failure, planner::HandlerIndex, resource::Version};
use parking_lot::Mutex;

use super::{ResourceIndex, StoreEntry, StoredObject, namespace_in};
use crate::clock::LocalSeq;

/// The referenced objects, by store key. No other lock is taken under this lock.
#[derive(Default)]
pub(crate) struct References(Mutex<HashMap<Arc<str>, Referenced>>);

/// What is known about one referenced `namespace/name`. It is dropped with its last reader.
struct Referenced {
    /// What a read found; `None` if the object may have changed since. Every reader has been given
    /// this answer, or has been woken.
    known: Option<Found>,
    /// The get that a reader has begun since the object last changed, for other readers to share.
    /// It is weak, so that the request ends when no reader waits for it any more.
    request: Option<WeakShared<BoxFuture<'static, Reply>>>,
    /// When the object was last reported as changed.
    changed: LocalSeq,
    /// Each reader's object and handler, by [`Dependency::id`].
    readers: HashMap<LocalSeq, (Weak<StoreEntry>, HandlerIndex)>,
}

/// The answer to a read: `None` if there is no such object.
pub(crate) type Found = Option<StoredObject>;

/// The server's answer to a request for one object.
#[derive(Clone)]
pub(crate) struct Reply {
    /// When the request was sent.
    pub(crate) asked: LocalSeq,
    pub(crate) object: Result<StoredObject, Failure>,
}

/// Where a reader gets an object from.
pub(crate) enum Lookup {
    /// An earlier read is still current.
    Known(Found),
    /// The object comes from this request, which other readers may be waiting for too.
    Requested(Shared<BoxFuture<'static, Reply>>),
}

/// Handlers to wake, each with the entry of its object.
pub(crate) type Readers = Vec<(Arc<StoreEntry>, HandlerIndex)>;
/// What one run of a handler has read, by resource and store key.
pub(crate) type Dependencies = Arc<Mutex<HashMap<(ResourceIndex, String), Arc<Dependency>>>>;

/// What the watch or a list says of an object.
#[derive(Clone, Copy)]
pub(crate) enum Seen {
    /// An ADDED or MODIFIED event.
    Written(Version),
    /// A DELETED event.
    Deleted(Version),
    /// A list has the object.
    Listed(Version),
    /// A list lacks the object.
    NotListed,
    /// The object's namespace has left the scope.
    OutOfScope,
}

impl Seen {
    /// Whether a reader that has `found` has nothing to learn from this report.
    fn is_old_news_for(self, found: &Found) -> bool {
        let Some(object) = found else {
            return matches!(self, Self::Deleted(_) | Self::NotListed);
        };
        match self {
            // The watch may lag behind a read, so an event can be older than `found`.
            Self::Written(version) | Self::Deleted(version) => !version.supersedes(object.version),
            // Versions can go back between two lists, as after an etcd restore.
            Self::Listed(version) => version == object.version,
            Self::NotListed | Self::OutOfScope => false,
        }
    }
}

/// One reader's interest in one object. The reader is woken by changes until this is dropped.
pub(crate) struct Dependency {
    references: Arc<References>,
    key: Arc<str>,
    /// Tells this dependency from all others on the same object.
    id: LocalSeq,
}

impl References {
    /// Registers `handler` of the object in `reader` as a reader of the object at `key`.
    pub(crate) fn depend(
        self: &Arc<Self>,
        key: &str,
        reader: &Arc<StoreEntry>,
        handler: HandlerIndex,
    ) -> Dependency {
        let key: Arc<str> = key.into();
        let id = LocalSeq::now();
        let mut objects = self.0.lock();
        let referenced = objects.entry(key.clone()).or_insert_with(|| Referenced {
            known: None,
            request: None,
            changed: id,
            readers: HashMap::new(),
        });
        referenced.readers.insert(id, (Arc::downgrade(reader), handler));
        Dependency { references: self.clone(), key, id }
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    /// The referenced keys in one namespace, or with `None` in all.
    pub(crate) fn keys(&self, namespace: Option<&str>) -> Vec<Arc<str>> {
        let objects = self.0.lock();
        let keys = objects.keys();
        keys.filter(|key| namespace.is_none() || namespace_in(key) == namespace).cloned().collect()
    }

    /// What the last read of `key` found; `None` if the object must be read again.
    pub(crate) fn known(&self, key: &str) -> Option<Found> {
        self.0.lock().get(key)?.known.clone()
    }

    /// Takes a report from the watch, and returns the readers to wake. If the saved answer of a
    /// read is still current, the list is empty. Otherwise that answer is dropped, and all readers
    /// are returned. Returns `None` if the object has no reader.
    pub(crate) fn observe(&self, key: &str, seen: Seen) -> Option<Readers> {
        let mut objects = self.0.lock();
        let referenced = objects.get_mut(key)?;
        if referenced.known.as_ref().is_some_and(|found| seen.is_old_news_for(found)) {
            return Some(Readers::new());
        }
        referenced.known = None;
        referenced.request = None;
        referenced.changed = LocalSeq::now();
        Some(referenced.live_readers())
    }

    /// The handlers that have read the object at `key`.
    pub(crate) fn readers(&self, key: &str) -> Readers {
        self.0.lock().get(key).map(Referenced::live_readers).unwrap_or_default()
    }
}

impl Referenced {
    /// The readers, apart from those whose own object has left the store.
    fn live_readers(&self) -> Readers {
        let readers = self.readers.values();
        readers.filter_map(|(entry, handler)| Some((entry.upgrade()?, *handler))).collect()
    }
}

impl Dependency {
    /// Says where the reader gets the object from. The first of these that exists is used:
    ///
    /// - the saved answer of an earlier read;
    /// - a request that another reader has begun since the object last changed;
    /// - `request`, which later readers then share.
    ///
    /// So a change that wakes 300 readers leads to one request.
    ///
    /// A shared request may have been sent before this reader asked. So call this only while the
    /// watch works, and would report a change since then.
    pub(crate) fn look_up(&self, request: impl Future<Output = Reply> + Send + 'static) -> Lookup {
        let mut objects = self.references.0.lock();
        let Some(referenced) = objects.get_mut(&self.key) else {
            return Lookup::Requested(request.boxed().shared());
        };
        if let Some(found) = &referenced.known {
            return Lookup::Known(found.clone());
        }
        if let Some(begun) = referenced.request.as_ref().and_then(WeakShared::upgrade) {
            return Lookup::Requested(begun);
        }
        let request = request.boxed().shared();
        referenced.request = request.downgrade();
        Lookup::Requested(request)
    }

    /// What the last read of the object found; `None` if the object must be read.
    pub(crate) fn known(&self) -> Option<Found> {
        self.references.known(&self.key)
    }

    /// Saves what a read that was sent at `asked` has found, unless the object changed meanwhile.
    ///
    /// Returns what the reader is to get. If another reader's answer was saved first, this reader
    /// gets the saved answer too. Watch events are compared with the saved answer, so a reader that
    /// had another answer could miss a wake.
    pub(crate) fn keep(&self, found: Found, asked: LocalSeq) -> Found {
        let mut objects = self.references.0.lock();
        let Some(referenced) = objects.get_mut(&self.key) else { return found };
        if let Some(saved) = &referenced.known {
            return saved.clone();
        }
        if referenced.changed < asked {
            referenced.known = Some(found.clone());
        }
        found
    }
}

impl Drop for Dependency {
    fn drop(&mut self) {
        let mut objects = self.references.0.lock();
        let Some(referenced) = objects.get_mut(&self.key) else { return };
        referenced.readers.remove(&self.id);
        if referenced.readers.is_empty() {
            objects.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// The object that every reader reads.
    const KEY: &str = "a/s";

    /// How far a reader has come in one run.
    enum Stage {
        Idle,
        Registered,
        Asked(LocalSeq),
        Answered(LocalSeq, Found),
    }

    struct Reader {
        entry: Arc<StoreEntry>,
        dependency: Option<Dependency>,
        stage: Stage,
        is_woken: bool,
        /// The version that the reader's last run got.
        has: Option<Version>,
    }

    fn version_of(found: Found) -> Option<Version> {
        found.map(|object| object.version)
    }

    impl Reader {
        fn new(key: &str) -> Self {
            let entry = Arc::new(StoreEntry::new(ResourceIndex(0), key.into()));
            Self { entry, dependency: None, stage: Stage::Idle, is_woken: true, has: None }
        }

        fn step(&mut self, references: &Arc<References>, on_server: Option<Version>) {
            let dependency = self.dependency.as_ref();
            match std::mem::replace(&mut self.stage, Stage::Idle) {
                Stage::Idle if self.is_woken => {
                    self.is_woken = false;
                    self.dependency = Some(references.depend(KEY, &self.entry, HandlerIndex(0)));
                    self.stage = Stage::Registered;
                }
                Stage::Idle => {}
                Stage::Registered => match dependency.unwrap().known() {
                    Some(found) => self.has = version_of(found),
                    None => self.stage = Stage::Asked(LocalSeq::now()),
                },
                Stage::Asked(asked) => {
                    let found =
                        on_server.map(|version| StoredObject { json: Default::default(), version });
                    self.stage = Stage::Answered(asked, found);
                }
                Stage::Answered(asked, found) => {
                    self.has = version_of(dependency.unwrap().keep(found, asked));
                }
            }
        }
    }

    fn deliver(seen: Seen, references: &References, readers: &mut [Reader]) {
        let Some(woken) = references.observe(KEY, seen) else { return };
        for (entry, _) in woken {
            for reader in &mut *readers {
                reader.is_woken |= Arc::ptr_eq(&reader.entry, &entry);
            }
        }
    }

    #[test]
    fn every_reader_ends_with_the_last_state_however_reads_events_and_lists_interleave() {
        for seed in 0..20_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let references = Arc::<References>::default();
            let mut readers = ["a/1", "a/2", "a/3"].map(Reader::new);
            let mut on_server = None;
            let mut undelivered = VecDeque::new();
            let changes_end = rng.u32(1..40);
            for step in 1..400 {
                let version = Version::parse(&step.to_string());
                match rng.u8(..8) {
                    0 if step < changes_end => {
                        if on_server.is_none() || rng.bool() {
                            on_server = Some(version);
                            undelivered.push_back(Seen::Written(version));
                        } else {
                            on_server = None;
                            undelivered.push_back(Seen::Deleted(version));
                        }
                    }
                    // The watch breaks off, and a list takes the place of its events.
                    1 if step < changes_end => {
                        undelivered = [on_server.map_or(Seen::NotListed, Seen::Listed)].into();
                    }
                    2 => {
                        if let Some(seen) = undelivered.pop_front() {
                            deliver(seen, &references, &mut readers);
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
