//! The ways in which an object leaves the store: deleted, replaced, filtered out, or no longer served.

use std::sync::Arc;

use operator_core::{plan::EventKind, resource::Version};

use super::{Contents, News, Presence, Slot, SlotState, Standing, Store, Stored, entry::Life};
use crate::clock::Stamp;

const DEPARTED_PER_NAME: usize = 64;
const DEPARTED_IN_ALL: usize = 100_000;

impl Store {
    /// The watch says that the object with this UID is gone.
    pub(crate) fn lose(&self, key: &str, uid: &str, last: Stored) -> Option<News> {
        self.lose_if(key, last.version, |life| {
            let same = *life.uid == *uid;
            if same && !self.duties.filtered {
                life.offer(&last, None);
            }
            same
        })
    }

    /// A list that was asked for at `asked`, and stands at `version`, lacks this name.
    pub(crate) fn miss(&self, key: &str, asked: Stamp, version: Version) -> Option<News> {
        self.lose_if(key, version, |life| life.stamp < asked || !life.newest.version.supersedes(version))
    }

    fn lose_if(&self, key: &str, version: Version, is_lost: impl FnOnce(&mut Life) -> bool) -> Option<News> {
        let contents = &mut *self.contents.lock();
        let slot = contents.slots.get(key)?.clone();
        let mut state = slot.lock();
        let life = state.current.as_mut()?;
        if !is_lost(life) {
            return None;
        }
        let unfinished = !life.is_settled() || life.newest.version.supersedes(version);
        let before =
            if self.duties.filtered && life.is_ours() && unfinished && life.presence != Presence::Vanished {
                // It may still exist, and then its outcome must still reach it.
                life.presence = Presence::OutOfSight;
                contents.out_of_sight.insert(slot.key.clone());
                life.heard.take()
            } else {
                self.depart(contents, &slot, &mut state)
            };
        contents.remove_if_empty(&slot, &state);
        drop(state);
        Some(News { slot, before, after: None, needs_turn: true })
    }

    /// Moves the current object to the departed. Returns what was last heard of it.
    pub(super) fn depart(
        &self,
        contents: &mut Contents,
        slot: &Slot,
        state: &mut SlotState,
    ) -> Option<Stored> {
        let mut life = state.current.take()?;
        contents.link(&slot.key, &mut life, None);
        life.presence = Presence::Gone;
        life.interrupt();
        let last = life.newest.clone();
        self.note_event(&mut life, EventKind::Deleted, &last);
        let full = state.departed.len() >= DEPARTED_PER_NAME || contents.departed >= DEPARTED_IN_ALL;
        let heard = life.heard.take();
        // Behind a filter nothing is owed to an object that has left, and the same UID may come back.
        let owed_a_turn = life.is_ours() && (!self.duties.filtered || (life.visited && life.mind.is_none()));
        if owed_a_turn && (life.visited || !full) {
            contents.departed += 1;
            state.departed.push(life);
        } else if owed_a_turn {
            tracing::warn!(
                namespace = slot.namespace(),
                name = slot.name(),
                "too many deleted objects wait for a turn; dropping this one"
            );
        }
        heard.or(Some(last))
    }

    /// A read has found that the object with this UID no longer exists.
    pub(crate) fn vanish(&self, slot: &Slot, uid: &str) {
        let contents = &mut *self.contents.lock();
        let mut state = slot.lock();
        match state.current.as_mut().filter(|life| *life.uid == *uid) {
            // The watch has said all that it will.
            Some(life) if life.presence == Presence::OutOfSight => {
                drop(self.depart(contents, slot, &mut state))
            }
            Some(life) => (life.presence, life.stamp) = (Presence::Vanished, Stamp::now()),
            None => {}
        }
    }

    /// The resource is not served. Its objects get no turn until a list has them again, or lacks them.
    pub(crate) fn suspend(&self) {
        for slot in self.slots(None) {
            slot.lock()
                .current
                .iter_mut()
                .for_each(|life| (life.presence, life.stamp) = (Presence::Vanished, Stamp::now()));
        }
    }

    /// The departed object with this UID has had its last turn. Returns whether another waits.
    pub(crate) fn forget(&self, slot: &Arc<Slot>, uid: &str) -> bool {
        let contents = &mut *self.contents.lock();
        let mut state = slot.lock();
        contents.departed -= state.departed.extract_if(.., |life| *life.uid == *uid).count();
        !contents.remove_if_empty(slot, &state)
    }

    /// A term is over. Its objects are forgotten, or dropped unless `is_needed` wants their UID or
    /// their parent's. Returns the slots where another object was waiting behind one of them.
    pub(crate) fn release(&self, is_needed: impl Fn(&str, Option<&str>) -> bool) -> Vec<Arc<Slot>> {
        let mut unblocked = Vec::new();
        for slot in self.slots(None) {
            // Declared first and so dropped last: a `Memo`'s destructor must not run under our locks.
            let (mut departed, mut minds) = (Vec::new(), Vec::new());
            let mut contents = self.contents.lock();
            let mut state = slot.lock();
            departed.extend(state.departed.extract_if(.., |life| !life.is_ours()));
            contents.departed -= departed.len();
            if let Some(life) = state.current.as_mut().filter(|life| !life.is_ours()) {
                minds.extend(life.mind.take());
                life.enter(None);
                if !is_needed(&life.uid, life.child.as_ref().map(|child| &*child.parent_uid)) {
                    contents.link(&slot.key, life, None);
                    state.current = None;
                }
            }
            if !contents.remove_if_empty(&slot, &state) && !departed.is_empty() {
                unblocked.push(slot.clone());
            }
        }
        unblocked
    }

    /// Drops objects that are out of sight, once no event about them can be on its way.
    pub(crate) fn tidy(&self) {
        let contents = &mut *self.contents.lock();
        for key in std::mem::take(&mut contents.out_of_sight) {
            let Some(slot) = contents.slots.get(&key).cloned() else { continue };
            let mut state = slot.lock();
            let idle = state.standing == Standing::Idle;
            let Some(life) = state.current.as_ref().filter(|life| life.presence == Presence::OutOfSight)
            else {
                continue;
            };
            if idle && life.is_settled() && contents.watch_has_passed(&key, life.newest.version) {
                state.current = None;
                contents.remove_if_empty(&slot, &state);
            } else {
                contents.out_of_sight.insert(key);
            }
        }
    }
}
