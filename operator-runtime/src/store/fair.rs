//! A queue in which resources take turns, and so do the namespaces within each.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
};

use super::{Priority, ResourceIndex, StoreEntry};

/// Live changes get this many passes for each pass at another priority, so the others never starve.
const LIVE_SHARE: usize = 8;

type ByNamespace<T> = RoundRobin<Arc<str>, VecDeque<T>>;

pub(crate) struct FairQueue<T> {
    by_priority: [RoundRobin<ResourceIndex, ByNamespace<T>>; 3],
    served: usize,
    len: usize,
}

/// It holds no empty queue.
struct RoundRobin<K, Q> {
    queues: BTreeMap<K, Q>,
    last: Option<K>,
}

impl<K, Q> Default for RoundRobin<K, Q> {
    fn default() -> Self {
        Self { queues: BTreeMap::new(), last: None }
    }
}

impl<K: Ord + Clone, Q> RoundRobin<K, Q> {
    /// Calls `pop` on the next queue. It returns an item, and whether that was the last.
    fn next<T>(&mut self, pop: impl FnOnce(&mut Q) -> Option<(T, bool)>) -> Option<(T, bool)> {
        let after = self.last.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let later = self.queues.range((after, Bound::Unbounded)).next();
        let key = later.or(self.queues.first_key_value())?.0.clone();
        let (item, was_last) = pop(self.queues.get_mut(&key)?)?;
        if was_last {
            self.queues.remove(&key);
        }
        self.last = Some(key);
        Some((item, self.queues.is_empty()))
    }
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { by_priority: Default::default(), served: 0, len: 0 }
    }
}

impl<T> FairQueue<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Queues `item` with the others of `entry`'s resource and namespace.
    pub(crate) fn push(&mut self, entry: &StoreEntry, priority: Priority, item: T) {
        let namespaces = &mut self.by_priority[priority as usize]
            .queues
            .entry(entry.resource)
            .or_default()
            .queues;
        let namespace = entry.namespace().unwrap_or_default();
        match namespaces.get_mut(namespace) {
            Some(queue) => queue.push_back(item),
            None => drop(namespaces.insert(namespace.into(), [item].into())),
        }
        self.len += 1;
    }

    pub(crate) fn pop(&mut self) -> Option<(T, Priority)> {
        use Priority::{Backlog, Live, Timed};
        self.len = self.len.checked_sub(1)?;
        self.served = self.served.wrapping_add(1);
        let order = match (self.served % (LIVE_SHARE + 1), self.served % 2) {
            (0, 0) => [Timed, Backlog, Live],
            (0, _) => [Backlog, Timed, Live],
            (_, 0) => [Live, Timed, Backlog],
            _ => [Live, Backlog, Timed],
        };
        let pop = |queue: &mut VecDeque<T>| Some((queue.pop_front()?, queue.is_empty()));
        order.into_iter().find_map(|priority| {
            let (item, _) =
                self.by_priority[priority as usize].next(|namespaces| namespaces.next(pop))?;
            Some((item, priority))
        })
    }

    pub(crate) fn retain(&mut self, mut stays: impl FnMut(&T) -> bool) {
        self.len = 0;
        for resources in &mut self.by_priority {
            resources.queues.retain(|_, namespaces| {
                namespaces.queues.retain(|_, queue| {
                    queue.retain(&mut stays);
                    self.len += queue.len();
                    !queue.is_empty()
                });
                !namespaces.queues.is_empty()
            });
        }
    }
}
