//! A queue with priorities, in which resources take turns, and so do the namespaces within each.
//!
//! If one namespace creates ten thousand objects, a change in another namespace waits for one of
//! those objects, and not for all. Within one priority, resource and namespace, the first in is
//! first out.
//!
//! The work queue (`queue.rs`) and each handler's limiter (`limiter.rs`) are built on this queue.

use std::{
    collections::{
        BTreeMap, VecDeque,
        btree_map::{Entry, OccupiedEntry},
    },
    ops::Bound,
    sync::Arc,
};

use super::{ResourceIndex, StoreEntry};

/// Live changes get this many turns for each turn of another priority, so the others never starve.
const LIVE_SHARE: usize = 8;

/// Why an object is queued. The lesser of two priorities is the more urgent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// The object has just changed.
    #[default]
    Live,
    /// A retry or a timer is due, or one change has woken many objects at once.
    Timed,
    /// The object was in the first list, as at start-up, or has waited for a list.
    Backlog,
}

type ByNamespace<T> = RoundRobin<Arc<str>, VecDeque<T>>;
type ByResource<T> = RoundRobin<ResourceIndex, ByNamespace<T>>;

pub(crate) struct FairQueue<T> {
    /// Indexed by [`Priority`].
    by_priority: [ByResource<T>; 3],
    /// How many items have been popped. It decides which priority has the next turn.
    turn: usize,
    len: usize,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { by_priority: Default::default(), turn: 0, len: 0 }
    }
}

impl<T> FairQueue<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Queues `item` behind the other items of `entry`'s resource and namespace.
    pub(crate) fn push(&mut self, entry: &StoreEntry, priority: Priority, item: T) {
        let resources = &mut self.by_priority[priority as usize].queues;
        let namespaces = &mut resources.entry(entry.resource).or_default().queues;
        let namespace = entry.namespace().unwrap_or("");
        if let Some(queue) = namespaces.get_mut(namespace) {
            queue.push_back(item);
        } else {
            namespaces.insert(namespace.into(), VecDeque::from([item]));
        }
        self.len += 1;
    }

    /// The item whose turn it is, and the priority at which it was pushed.
    pub(crate) fn pop(&mut self) -> Option<(T, Priority)> {
        if self.len == 0 {
            return None;
        }
        self.len -= 1;
        self.turn = self.turn.wrapping_add(1);
        for priority in priorities_in_turn(self.turn) {
            if let Some(item) = pop_in_turn(&mut self.by_priority[priority as usize]) {
                return Some((item, priority));
            }
        }
        None
    }

    /// Removes the items for which `stays` is false.
    pub(crate) fn retain(&mut self, mut stays: impl FnMut(&T) -> bool) {
        self.len = 0;
        for resources in &mut self.by_priority {
            for namespaces in resources.queues.values_mut() {
                for queue in namespaces.queues.values_mut() {
                    queue.retain(&mut stays);
                    self.len += queue.len();
                }
                namespaces.queues.retain(|_, queue| !queue.is_empty());
            }
            resources.queues.retain(|_, namespaces| !namespaces.queues.is_empty());
        }
    }
}

/// The order in which the priorities are tried. `Live` is first in eight turns out of nine, and
/// last in the ninth. The other two swap places in every turn.
fn priorities_in_turn(turn: usize) -> [Priority; 3] {
    use Priority::{Backlog, Live, Timed};
    let [first, second] = if turn.is_multiple_of(2) { [Timed, Backlog] } else { [Backlog, Timed] };
    if turn.is_multiple_of(LIVE_SHARE + 1) { [first, second, Live] } else { [Live, first, second] }
}

/// Pops from the next namespace of the next resource, and removes any queue that this empties.
fn pop_in_turn<T>(resources: &mut ByResource<T>) -> Option<T> {
    let mut namespaces = resources.take_turn()?;
    let mut queue = namespaces.get_mut().take_turn()?;
    let item = queue.get_mut().pop_front();
    if queue.get().is_empty() {
        queue.remove();
    }
    if namespaces.get().queues.is_empty() {
        namespaces.remove();
    }
    item
}

/// Queues that take turns in the order of their keys. None of them is empty.
struct RoundRobin<K, Q> {
    queues: BTreeMap<K, Q>,
    /// The key that had the last turn.
    last: Option<K>,
}

impl<K, Q> Default for RoundRobin<K, Q> {
    fn default() -> Self {
        Self { queues: BTreeMap::new(), last: None }
    }
}

impl<K: Ord + Clone, Q> RoundRobin<K, Q> {
    /// Gives the turn to the queue after `last`, and wraps around to the first queue at the end.
    fn take_turn(&mut self) -> Option<OccupiedEntry<'_, K, Q>> {
        let after_last = self.last.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let next = self.queues.range((after_last, Bound::Unbounded)).next();
        let (key, _) = next.or(self.queues.first_key_value())?;
        let key = key.clone();
        self.last = Some(key.clone());
        match self.queues.entry(key) {
            Entry::Occupied(queue) => Some(queue),
            Entry::Vacant(_) => None,
        }
    }
}
