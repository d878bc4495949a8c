//! The changes that have woken handlers through another watch, and that this watch has yet to show.
//!
//! One kind can have several watches, each on its own connection. Say a narrowed watch of Pods sees
//! a Pod become the primary, and wakes a reconciler. The reconciler reads an index that a second
//! watch fills, and that watch may be a moment behind. Such a wake is *early*. `watch/catch_up.rs`
//! notes the wake here, on the watch that is behind, and repeats the wake when that watch shows a
//! change of the same object.
//!
//! The first wake cannot simply wait for the second watch. If the second watch has a selector, it
//! may never be sent the change, and only its next bookmark would show that it has *passed* the
//! change: that it has reached a later `resourceVersion`.

use std::{collections::HashMap, sync::Arc};

use operator_core::resource::Version;
use parking_lot::Mutex;

use super::{Delta, ResourceIndex, Store, namespace_in};

/// How many changes are kept for one watch. Of further changes, only the namespace is kept.
const MOST_CHANGES: usize = 10_000;

/// The early wakes of one watch. Take this lock before the store's lock, never after.
#[derive(Default)]
pub(crate) struct EarlyWakes(Mutex<Noted>);

#[derive(Default)]
struct Noted {
    /// The wakes for each changed object, by its store key, oldest first.
    by_key: HashMap<Arc<str>, Vec<EarlyWake>>,
    /// How many wakes `by_key` has in all.
    count: usize,
    /// For each namespace with changes that did not fit, the version of the last such change. The
    /// namespace is given as the [`key`](super::key) of an object with no name.
    overflowed: HashMap<String, Version>,
}

/// A change as the other watch saw it.
#[derive(Clone)]
pub(crate) struct EarlyWake {
    /// The other watch.
    pub(crate) watch: ResourceIndex,
    pub(crate) delta: Delta,
    pub(crate) version: Version,
}

/// The key in `Noted::overflowed` for the object with the store key `key`.
fn namespace_key(key: &str) -> String {
    super::key(namespace_in(key), "")
}

impl EarlyWakes {
    /// Notes a wake, unless the watch that fills `store` has passed the change.
    pub(crate) fn note(&self, wake: EarlyWake, store: &Store) {
        let key = wake.delta.entry.key.clone();
        if store.watch_has_passed(&key, wake.version) {
            return;
        }
        let mut noted = self.0.lock();
        if noted.count < MOST_CHANGES {
            noted.count += 1;
            noted.by_key.entry(key).or_default().push(wake);
            return;
        }
        let last = noted.overflowed.entry(namespace_key(&key)).or_insert(wake.version);
        if wake.version.supersedes(*last) {
            *last = wake.version;
        }
    }

    /// Takes the wakes to repeat, now that the watch shows the object at `key` as of `version`.
    ///
    /// A wake for a change after `version` is returned too, and also stays noted. If this watch has
    /// a selector, it may never be sent that later change, so this may be the last chance to repeat
    /// the wake.
    pub(crate) fn take_due(&self, key: &str, version: Version) -> Vec<EarlyWake> {
        let mut noted = self.0.lock();
        let Some((key, due)) = noted.by_key.remove_entry(key) else { return Vec::new() };
        let later: Vec<_> =
            due.iter().filter(|wake| wake.version.is_after(version)).cloned().collect();
        noted.count -= due.len() - later.len();
        if !later.is_empty() {
            noted.by_key.insert(key, later);
        }
        due
    }

    /// Whether a wake for the object at `key` may have been left out for lack of room.
    pub(crate) fn may_have_lost(&self, key: &str) -> bool {
        let noted = self.0.lock();
        !noted.overflowed.is_empty() && noted.overflowed.contains_key(&namespace_key(key))
    }

    /// Forgets the changes that the watch of `store` has passed, and the changes in each namespace
    /// for which `is_watched` is false.
    pub(crate) fn forget_passed(&self, store: &Store, is_watched: impl Fn(Option<&str>) -> bool) {
        let Noted { by_key, count, overflowed } = &mut *self.0.lock();
        by_key.retain(|key, wakes| {
            wakes.retain(|wake| !store.watch_has_passed(key, wake.version));
            !wakes.is_empty() && is_watched(namespace_in(key))
        });
        *count = by_key.values().map(Vec::len).sum();
        overflowed.retain(|key, version| {
            !store.watch_has_passed(key, *version) && is_watched(namespace_in(key))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{StoreEntry, StoreOptions};

    fn version(number: usize) -> Version {
        Version::parse(&number.to_string())
    }

    fn wake(key: &str, number: usize) -> EarlyWake {
        let entry = Arc::new(StoreEntry::new(ResourceIndex(0), key.into()));
        let delta = Delta { entry, before: None, after: None, needs_pass: true };
        EarlyWake { watch: ResourceIndex(0), delta, version: version(number) }
    }

    fn store() -> Store {
        let options = StoreOptions {
            events: false,
            filtered: false,
            keeps_previous: true,
            compresses: false,
        };
        Store::new(ResourceIndex(1), options)
    }

    #[test]
    fn a_wake_is_repeated_until_the_watch_has_reached_its_change() {
        let store = store();
        let wakes = EarlyWakes::default();
        store.advance(None, version(3));
        for number in [3, 5, 7] {
            wakes.note(wake("a/x", number), &store);
        }
        assert_eq!(wakes.take_due("a/y", version(4)).len(), 0);
        assert_eq!(wakes.take_due("a/x", version(5)).len(), 2);
        assert_eq!(wakes.take_due("a/x", version(7)).len(), 1);
        assert_eq!(wakes.take_due("a/x", version(8)).len(), 0);
    }

    #[test]
    fn beyond_the_bound_the_namespace_is_kept_until_the_watch_has_caught_up() {
        let store = store();
        let wakes = EarlyWakes::default();
        for number in 1..=MOST_CHANGES + 5 {
            wakes.note(wake(&format!("a/{number}"), number), &store);
        }
        assert_eq!(wakes.0.lock().count, MOST_CHANGES);
        assert!(wakes.may_have_lost("a/x") && !wakes.may_have_lost("b/x"));

        store.advance(None, version(MOST_CHANGES + 5));
        wakes.forget_passed(&store, |_| true);
        assert_eq!(wakes.0.lock().count, 0);
        assert!(!wakes.may_have_lost("a/x"));
    }
}
