//! The store against states that arrive late, twice, or out of order.

use fastrand::Rng;
use operator_core::{children::ParentLink, planner::EventKind, resource::Version};
use tokio_util::sync::CancellationToken;

use super::*;
use crate::clock::LocalSeq;

const KEY: &str = "ns/a";

/// A store, and the Lease under which all of its objects are handled.
struct Fixture {
    store: Store,
    lease: Arc<HeldLease>,
}

fn version(number: u64) -> Version {
    Version::parse(&number.to_string())
}

/// A state whose text is `uid@number`.
fn state(uid: &str, number: u64) -> StoredObject {
    StoredObject { json: format!("{uid}@{number}").into_bytes().into(), version: version(number) }
}

fn list() -> Via {
    Via::List { asked: LocalSeq::now(), first: false }
}

fn reply() -> Via {
    Via::Reply { asked: LocalSeq::now() }
}

impl Fixture {
    fn new(options: StoreOptions) -> Self {
        Self {
            store: Store::new(ResourceIndex(0), options),
            lease: HeldLease::new(&CancellationToken::new(), 0, None),
        }
    }

    fn plain() -> Self {
        Self::new(StoreOptions::default())
    }

    fn observation<'a>(
        &self,
        key: &'a str,
        uid: &'a str,
        number: u64,
        via: Via,
    ) -> Observation<'a> {
        let version = version(number);
        let lease = Some(self.lease.clone());
        Observation { key, uid, version, deleting: false, cascade: None, child: None, via, lease }
    }

    fn observe(&self, key: &str, uid: &str, number: u64, via: Via) -> Option<Delta> {
        self.store
            .observe(&self.observation(key, uid, number, via), || state(uid, number).json.text())
    }

    /// The object that has the name now, as `uid@version`.
    fn present(&self, key: &str) -> Option<String> {
        Some(String::from_utf8(self.store.get(key)?.present()?.json.text().to_vec()).unwrap())
    }

    fn tombstones(&self) -> Vec<String> {
        self.store
            .get(KEY)
            .unwrap()
            .lock()
            .tombstones
            .iter()
            .map(|tracked| tracked.uid.to_string())
            .collect()
    }
}

#[test]
fn a_late_watch_event_does_not_undo_our_write() {
    let fixture = Fixture::plain();
    fixture.observe(KEY, "u", 1, Via::Watch);
    fixture.observe(KEY, "u", 3, reply());
    assert!(!fixture.observe(KEY, "u", 2, Via::Watch).unwrap().needs_pass);
    assert_eq!(fixture.present(KEY).unwrap(), "u@3");
}

#[test]
fn the_watch_event_for_our_own_write_is_a_change_but_needs_no_pass() {
    let fixture = Fixture::plain();
    fixture.observe(KEY, "u", 1, Via::Watch);
    fixture.observe(KEY, "u", 2, reply());
    let delta = fixture.observe(KEY, "u", 2, Via::Watch).unwrap();
    assert_eq!(
        (delta.before.unwrap().version, delta.after.unwrap().version),
        (version(1), version(2))
    );
    assert!(!delta.needs_pass);
    assert!(fixture.observe(KEY, "u", 3, Via::Watch).unwrap().needs_pass);
}

#[test]
fn only_a_list_that_was_asked_for_later_can_move_a_version_back() {
    let fixture = Fixture::plain();
    let earlier = list();
    fixture.observe(KEY, "u", 9, Via::Watch);
    fixture.observe(KEY, "u", 4, earlier);
    assert_eq!(fixture.present(KEY).unwrap(), "u@9");
    fixture.observe(KEY, "u", 4, list());
    assert_eq!(fixture.present(KEY).unwrap(), "u@4");
}

#[test]
fn a_late_reply_does_not_bring_back_a_deleted_object() {
    let fixture = Fixture::plain();
    let asked = reply();
    fixture.observe(KEY, "u", 1, Via::Watch);
    fixture.store.on_deleted(KEY, "u", state("u", 2));
    fixture.store.advance(None, version(2));
    assert!(fixture.observe(KEY, "u", 1, asked).is_none());
    assert_eq!(fixture.present(KEY), None);
}

#[test]
fn a_list_from_before_our_create_does_not_remove_the_object() {
    let fixture = Fixture::plain();
    let asked = LocalSeq::now();
    fixture.observe(KEY, "u", 5, reply());
    assert!(fixture.store.on_missing_from_list(KEY, asked, version(4)).is_none());
    assert!(fixture.store.on_missing_from_list(KEY, asked, version(6)).is_some());
    assert_eq!(fixture.present(KEY), None);
}

#[test]
fn a_replaced_object_gets_its_last_pass_before_the_new_one_gets_its_first() {
    let fixture = Fixture::plain();
    fixture.observe(KEY, "old", 1, Via::Watch);
    let entry = fixture.observe(KEY, "new", 3, list()).unwrap().entry;
    assert_eq!(&*entry.lock().oldest().unwrap().uid, "old");
    assert!(fixture.store.forget(&entry, "old"));
    assert_eq!(&*entry.lock().oldest().unwrap().uid, "new");
}

#[test]
fn tombstones_of_one_name_are_bounded() {
    let fixture = Fixture::plain();
    for number in 1..200 {
        fixture.observe(KEY, &format!("u{number}"), number, Via::Watch);
    }
    assert_eq!(fixture.tombstones().len(), 64);
    assert_eq!(fixture.present(KEY).unwrap(), "u199@199");
}

#[test]
fn the_oldest_events_are_dropped_and_counted_when_nobody_takes_them() {
    let fixture = Fixture::new(StoreOptions {
        keeps_previous: true,
        compresses: true,
        events: true,
        filtered: false,
    });
    for number in 1..=INBOX_LIMIT as u64 + 5 {
        fixture.observe(KEY, "u", number, Via::Watch);
    }
    let inbox = fixture
        .store
        .get(KEY)
        .unwrap()
        .with_tracked("u", |tracked| tracked.inbox.take())
        .flatten()
        .unwrap();
    assert_eq!((inbox.events.len(), inbox.events_dropped), (INBOX_LIMIT, 5));
    assert_eq!((inbox.events[0].0, inbox.events[0].1.version), (EventKind::Modified, version(6)));
}

#[test]
fn behind_a_selector_an_object_with_unfinished_work_is_kept_and_can_come_back() {
    let fixture = Fixture::new(StoreOptions {
        keeps_previous: true,
        compresses: true,
        events: false,
        filtered: true,
    });
    let entry = fixture.observe(KEY, "u", 1, Via::Watch).unwrap().entry;
    entry.with_tracked("u", |tracked| tracked.visited = true);
    fixture.store.on_deleted(KEY, "u", state("u", 2));
    assert_eq!(entry.with_tracked("u", |tracked| tracked.presence), Some(Presence::FilteredOut));
    assert!(fixture.observe(KEY, "u", 3, Via::Watch).unwrap().needs_pass);
    assert_eq!((fixture.present(KEY).unwrap(), fixture.tombstones()), ("u@3".into(), vec![]));
}

#[test]
fn a_child_is_found_under_its_latest_parent_until_it_goes() {
    let fixture = Fixture::plain();
    for (number, parent) in [(1, "first"), (2, "second")] {
        let parent = ParentLink { uid: parent.into(), name: None, is_labelled: true };
        let child = Some(ChildMeta { parent, managers: Default::default() });
        let observation =
            Observation { child, ..fixture.observation(KEY, "u", number, Via::Watch) };
        fixture.store.observe(&observation, || state("u", number).json.text());
    }
    assert_eq!(["first", "second"].map(|parent| fixture.store.children_of(parent).len()), [0, 1]);
    fixture.store.on_deleted(KEY, "u", state("u", 3));
    assert!(fixture.store.children_of("second").is_empty());
}

#[test]
fn a_lost_lease_drops_the_objects_that_nothing_else_needs() {
    let fixture = Fixture::plain();
    fixture.observe("ns/cached", "cached", 1, Via::Watch);
    fixture.observe("ns/handled", "handled", 2, Via::Watch);
    fixture.lease.halt();
    fixture.store.release(|uid, _| uid == "cached");
    assert_eq!(
        (fixture.store.len(), fixture.present("ns/cached").unwrap()),
        (1, "cached@1".into())
    );
}

/// The object under each of three names, as its UID and version.
type Objects = [Option<(u64, u64)>; 3];

/// An API server as the list of its states. A state's place is its `resourceVersion`.
struct Model {
    fixture: Fixture,
    history: Vec<Objects>,
    /// How far the watch has come.
    watched: usize,
    /// A list that was asked for, and the version that the server answered at.
    listing: Option<(LocalSeq, usize)>,
    /// Replies to our writes that are on their way: the name, the version, and when we asked.
    replies: Vec<(usize, usize, Via)>,
    /// The version of the latest news about each name that has reached the store.
    known: [usize; 3],
}

#[derive(PartialEq)]
enum Change {
    Update,
    Delete,
}

fn key_of(name: usize) -> String {
    format!("ns/{name}")
}

impl Model {
    /// Changes the object on the server, or creates it if there is none. Returns the new version.
    fn change(&mut self, name: usize, change: Change) -> usize {
        let mut objects = *self.history.last().unwrap();
        let number = self.history.len() as u64;
        objects[name] = match objects[name] {
            Some(_) if change == Change::Delete => None,
            Some((uid, _)) => Some((uid, number)),
            None => Some((number, number)),
        };
        self.history.push(objects);
        number as usize
    }

    /// Gives the store the state that the object had at the version `at`.
    fn deliver(&mut self, name: usize, at: usize, via: Via) {
        let (uid, number) = self.history[at][name].unwrap();
        self.fixture.observe(&key_of(name), &uid.to_string(), number, via);
        self.known[name] = self.known[name].max(at);
    }

    /// Delivers the next watch event.
    fn watch(&mut self) {
        let before = self.history[self.watched];
        let after = self.history[self.watched + 1];
        self.watched += 1;
        let name = (0..3).find(|name| before[*name] != after[*name]).unwrap();
        if after[name].is_some() {
            self.deliver(name, self.watched, Via::Watch);
        } else {
            let uid = before[name].unwrap().0.to_string();
            self.fixture.store.on_deleted(&key_of(name), &uid, state(&uid, self.watched as u64));
            self.known[name] = self.known[name].max(self.watched);
        }
        self.fixture.store.advance(None, version(self.watched as u64));
    }

    fn finish_list(&mut self, asked: LocalSeq, at: usize) {
        for name in 0..3 {
            if self.history[at][name].is_some() {
                self.deliver(name, at, Via::List { asked, first: false });
            } else {
                self.fixture.store.on_missing_from_list(&key_of(name), asked, version(at as u64));
                self.known[name] = self.known[name].max(at);
            }
        }
        self.fixture.store.advance(None, version(at as u64));
        self.watched = at;
    }

    /// One random step: a change by somebody else, a write of ours, a reply, a list or an event.
    fn step(&mut self, rng: &mut Rng) {
        let name = rng.usize(..3);
        match (rng.u8(..10), self.listing) {
            (0 | 1, _) => {
                let change = if rng.bool() { Change::Delete } else { Change::Update };
                self.change(name, change);
            }
            (2 | 3, _) => {
                let asked = reply();
                let at = self.change(name, Change::Update);
                self.replies.push((name, at, asked));
            }
            (4 | 5, _) if !self.replies.is_empty() => {
                let (name, at, via) = self.replies.swap_remove(rng.usize(..self.replies.len()));
                self.deliver(name, at, via);
            }
            (6, None) => self.listing = Some((LocalSeq::now(), self.history.len() - 1)),
            (6 | 7, Some((asked, at))) => {
                self.listing = None;
                self.finish_list(asked, at);
            }
            (_, None) if self.watched + 1 < self.history.len() => self.watch(),
            _ => {}
        }
    }
}

#[test]
fn the_store_holds_the_newest_state_that_reached_it_in_any_order() {
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut model = Model {
            fixture: Fixture::plain(),
            history: vec![[None; 3]],
            watched: 0,
            listing: None,
            replies: Vec::new(),
            known: [0; 3],
        };
        for step in 0..80 {
            model.step(&mut rng);
            for name in 0..3 {
                let expected = model.history[model.known[name]][name]
                    .map(|(uid, number)| format!("{uid}@{number}"));
                assert_eq!(
                    model.fixture.present(&key_of(name)),
                    expected,
                    "seed {seed}, step {step}"
                );
            }
        }
    }
}
