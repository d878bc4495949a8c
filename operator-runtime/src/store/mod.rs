//! The objects of one resource. Whatever order states arrive in, the newest one is kept.
//!
//! Locks are taken in one order: the store's, then a slot's, then the queue's.

mod entry;
mod index;
mod queue;
mod removal;
mod state;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use operator_core::{plan::EventKind, resource::Version};
use parking_lot::Mutex;

use self::entry::{ChildState, Life};
use crate::{clock::Stamp, ownership::Term};

pub(crate) use self::entry::{
    INBOX_LIMIT, Inbox, Lane, Presence, ResourceIndex, Slot, SlotState, Standing, Stored,
};
pub(crate) use self::{
    index::{AnyIndex, Table},
    queue::Queue,
    state::{Memos, Mind, OwnWrites},
};

/// How a state reached us.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Via {
    Watch,
    List {
        asked: Stamp,
        /// It is the first in the object's term.
        first: bool,
    },
    /// The reply to a write of a child.
    Reply {
        asked: Stamp,
    },
}

/// One state of an object, and what the store needs to know about it.
pub(crate) struct Sighting<'a> {
    pub(crate) key: &'a str,
    pub(crate) uid: &'a str,
    pub(crate) version: Version,
    pub(crate) deleting: bool,
    /// It is being deleted with `--cascade=orphan`.
    pub(crate) orphaning: bool,
    pub(crate) parent_uid: Option<&'a str>,
    pub(crate) via: Via,
    /// The term that the object is in, if this state is known to be no older than its beginning.
    pub(crate) term: Option<Arc<Term>>,
}

/// What the watch has newly said about a name.
pub(crate) struct News {
    pub(crate) slot: Arc<Slot>,
    pub(crate) before: Option<Stored>,
    pub(crate) after: Option<Stored>,
    /// Whether a worker must look. The echo of our own write needs none.
    pub(crate) needs_turn: bool,
}

/// What the store does for its resource.
#[derive(Clone, Copy, Default)]
pub(crate) struct Duties {
    /// Watch events are kept for `on::event`.
    pub(crate) events: bool,
    /// The server filters the watch, so DELETED may only mean that an object stopped matching.
    pub(crate) filtered: bool,
}

#[derive(Default)]
struct Contents {
    slots: HashMap<Arc<str>, Arc<Slot>>,
    by_parent: HashMap<Arc<str>, HashSet<Arc<str>>>,
    out_of_sight: HashSet<Arc<str>>,
    departed: usize,
    /// How far the watch of each namespace has come; "" is for all.
    positions: HashMap<String, Version>,
}

pub(crate) struct Store {
    resource: ResourceIndex,
    duties: Duties,
    contents: Mutex<Contents>,
}

pub(crate) fn key(namespace: Option<&str>, name: &str) -> String {
    [namespace.unwrap_or_default(), "/", name].concat()
}

impl Store {
    pub(crate) fn new(resource: ResourceIndex, duties: Duties) -> Self {
        Self { resource, duties, contents: Mutex::default() }
    }

    pub(crate) fn get(&self, key: &str) -> Option<Arc<Slot>> {
        self.contents.lock().slots.get(key).cloned()
    }

    pub(crate) fn len(&self) -> usize {
        self.contents.lock().slots.len()
    }

    /// Every slot, or those of one namespace.
    pub(crate) fn slots(&self, namespace: Option<&str>) -> Vec<Arc<Slot>> {
        let contents = self.contents.lock();
        contents
            .slots
            .values()
            .filter(|slot| namespace.is_none() || slot.namespace() == namespace)
            .cloned()
            .collect()
    }

    /// Shows each slot to `look`, until that returns `true`.
    pub(crate) fn any(&self, mut look: impl FnMut(&SlotState) -> bool) -> bool {
        // Not under the store's lock, which the watch needs.
        self.slots(None).iter().any(|slot| look(&slot.lock()))
    }

    pub(crate) fn children_of(&self, parent_uid: &str) -> Vec<Arc<Slot>> {
        let contents = self.contents.lock();
        contents
            .by_parent
            .get(parent_uid)
            .into_iter()
            .flatten()
            .filter_map(|key| contents.slots.get(key).cloned())
            .collect()
    }

    /// Takes in a state. `json` is called only if it is not held already.
    pub(crate) fn see(&self, sighting: &Sighting<'_>, json: impl FnOnce() -> Arc<[u8]>) -> Option<News> {
        let Sighting { key, uid, version, via, .. } = *sighting;
        let contents = &mut *self.contents.lock();
        let asked = match via {
            Via::Watch => None,
            Via::Reply { .. } if contents.watch_has_passed(key, version) => return None,
            Via::List { asked, .. } | Via::Reply { asked } => Some(asked),
        };
        let slot = contents.slots.get(key).cloned().unwrap_or_else(|| {
            let slot = Arc::new(Slot::new(self.resource, key.into()));
            contents.slots.insert(slot.key.clone(), slot.clone());
            slot
        });
        let mut state = slot.lock();
        let mut before = None;
        if let Some(other) = state.current.as_ref().filter(|life| *life.uid != *uid) {
            if !other.yields_to(version, asked) {
                return None;
            }
            before = self.depart(contents, &slot, &mut state);
        }
        let held = state.current.as_ref().map(|life| &life.newest).filter(|newest| newest.version == version);
        let stored = held.cloned().unwrap_or_else(|| Stored { json: json(), version });
        let mut needs_turn = state.current.is_none();
        let life = state.current.get_or_insert_with(|| Life::new(uid, stored.clone()));
        let entered = sighting.term.as_ref().filter(|term| !life.is_in(term) && term.is_held());
        if let Some(term) = entered {
            life.enter(Some(term.clone()));
            (life.existed_at_start, needs_turn) = (matches!(via, Via::List { first: true, .. }), true);
        }
        if life.term.is_some() && !life.visited && life.yields_to(version, asked) {
            let first = life.newest.clone();
            life.inbox().first.get_or_insert(first);
        }
        if life.presence == Presence::OutOfSight
            || (life.presence == Presence::Vanished && asked > Some(life.stamp))
        {
            (life.presence, needs_turn) = (Presence::Present, true);
        }
        needs_turn |= life.offer(&stored, asked);
        if needs_turn {
            contents.link(&slot.key, life, sighting.parent_uid);
        }
        if sighting.deleting {
            life.interrupt();
        }
        life.orphaning |= sighting.orphaning;
        let heard = life.heard.as_ref().map(|heard| heard.version);
        let unheard = match via {
            Via::Watch => heard.is_none_or(|heard| version.supersedes(heard)),
            Via::List { .. } => heard != Some(version),
            Via::Reply { .. } => false,
        };
        if unheard || entered.is_some() {
            let kind =
                if heard.is_some() && entered.is_none() { EventKind::Modified } else { EventKind::Added };
            needs_turn |= self.note_event(life, kind, &stored);
        }
        if unheard {
            before = life.heard.replace(stored.clone()).or(before);
        }
        drop(state);
        (needs_turn || unheard).then(|| News { slot, before, after: unheard.then_some(stored), needs_turn })
    }

    fn note_event(&self, life: &mut Life, kind: EventKind, state: &Stored) -> bool {
        if self.duties.events && life.term.is_some() {
            let inbox = life.inbox();
            if inbox.events.len() >= INBOX_LIMIT {
                inbox.events.pop_front();
                inbox.events_dropped += 1;
            }
            inbox.events.push_back((kind, state.clone()));
        }
        self.duties.events
    }

    /// The watch of `namespace` has come as far as `version`.
    pub(crate) fn advance(&self, namespace: Option<&str>, version: Version) {
        let contents = &mut *self.contents.lock();
        match contents.positions.get_mut(namespace.unwrap_or_default()) {
            Some(position) => *position = version,
            None => drop(contents.positions.insert(namespace.unwrap_or_default().into(), version)),
        }
    }

    /// Drops everything, and with it what handlers kept in a `Memo`.
    pub(crate) fn clear(&self) {
        for slot in std::mem::take(&mut *self.contents.lock()).slots.into_values() {
            let lives = std::mem::take(&mut *slot.lock());
            drop(lives);
        }
    }
}

impl Contents {
    fn watch_has_passed(&self, key: &str, version: Version) -> bool {
        let namespace = key.split('/').next().unwrap_or_default();
        let position = self.positions.get(namespace).or_else(|| self.positions.get(""));
        position.is_some_and(|position| !version.supersedes(*position))
    }

    fn remove_if_empty(&mut self, slot: &Arc<Slot>, state: &SlotState) -> bool {
        let empty = state.current.is_none() && state.departed.is_empty();
        if empty && self.slots.get(&slot.key).is_some_and(|known| Arc::ptr_eq(known, slot)) {
            self.slots.remove(&slot.key);
        }
        empty
    }

    fn link(&mut self, key: &Arc<str>, life: &mut Life, parent_uid: Option<&str>) {
        if life.child.as_ref().map(|child| &*child.parent_uid) == parent_uid {
            return;
        }
        if let Some(child) = life.child.take()
            && let Some(siblings) = self.by_parent.get_mut(&child.parent_uid)
            && siblings.remove(key)
            && siblings.is_empty()
        {
            self.by_parent.remove(&child.parent_uid);
        }
        if let Some(parent_uid) = parent_uid.map(Arc::<str>::from) {
            self.by_parent.entry(parent_uid.clone()).or_default().insert(key.clone());
            life.child = Some(Box::new(ChildState { parent_uid, applied: None, deleted: false }));
        }
    }
}
