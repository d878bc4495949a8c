//! When each namespace of a resource was last listed, and the objects that wait for a list.
//!
//! A handler must not run before what it reads has been listed: it would take an empty cache to
//! mean that nothing exists. Each namespace is listed separately, and an object waits only for the
//! namespaces that it needs. So one namespace that cannot be listed does not stop the others.
//!
//! The watches record their lists here, and a worker asks [`Lists::is_listed`] before it starts a
//! handler. Each time here is a [`LocalSeq`], a counter that orders the moments of this process.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::RwLock;

use crate::{
    clock::LocalSeq,
    store::{Priority, Queue, StoreEntry},
};

/// The key that stands for all namespaces together, in the maps whose keys are namespaces.
const ALL: &str = "";

/// The lists of one resource.
pub(crate) struct Lists(RwLock<State>);

/// Entries by their address, so that an entry that asks many times waits once.
type Waiters = HashMap<usize, Weak<StoreEntry>>;

struct State {
    /// For each watched namespace, when its last complete list was requested; `None` before the
    /// first. A watch across the cluster has the one key [`ALL`].
    by_namespace: HashMap<String, Option<LocalSeq>>,
    /// The oldest time in `by_namespace`; `None` while some namespace has not been listed.
    oldest: Option<LocalSeq>,
    /// When the resource's CRD was last found missing. That counts as an empty list of every
    /// namespace, until a real list succeeds.
    missing: Option<LocalSeq>,
    /// The objects that wait for a list, by the namespace that they wait for, or [`ALL`].
    waiting: HashMap<String, Waiters>,
}

impl Default for Lists {
    fn default() -> Self {
        Self(RwLock::new(State {
            by_namespace: nothing_listed(),
            oldest: None,
            missing: None,
            waiting: HashMap::new(),
        }))
    }
}

fn nothing_listed() -> HashMap<String, Option<LocalSeq>> {
    HashMap::from([(ALL.into(), None)])
}

impl State {
    /// When `namespace` was last listed. With `None`, the oldest such time of any namespace.
    fn listed_at(&self, namespace: Option<&str>) -> Option<LocalSeq> {
        let listed_at = match namespace {
            None => self.oldest,
            Some(namespace) => {
                let own = self.by_namespace.get(namespace);
                own.or(self.by_namespace.get(ALL)).copied().flatten()
            }
        };
        listed_at.or(self.missing)
    }

    fn is_listed(&self, namespace: Option<&str>, since: Option<LocalSeq>) -> bool {
        let Some(listed_at) = self.listed_at(namespace) else { return false };
        since.is_none_or(|since| listed_at > since)
    }

    fn is_complete(&self) -> bool {
        self.listed_at(None).is_some()
    }

    fn update_oldest(&mut self) {
        // `None` is less than any time, so one unlisted namespace makes the minimum `None`.
        self.oldest = match self.by_namespace.values().min() {
            Some(oldest) => *oldest,
            // With no namespace in the scope, there is nothing to wait for.
            None => Some(LocalSeq::LAST),
        };
    }
}

impl Lists {
    /// Whether every namespace has been listed, or the resource is known not to be installed.
    pub(crate) fn are_complete(&self) -> bool {
        self.0.read().is_complete()
    }

    /// Whether any namespace has been listed, so that a handler that reads it may have run.
    pub(crate) fn have_begun(&self) -> bool {
        let state = self.0.read();
        state.is_complete() || state.by_namespace.values().any(Option::is_some)
    }

    /// Whether `namespace`, or with `None` every namespace, has been listed. With `since`, only a
    /// list that was requested after that time counts.
    ///
    /// If the answer is no, `entry` is queued as soon as the answer may have changed.
    pub(crate) fn is_listed(
        &self,
        namespace: Option<&str>,
        since: Option<LocalSeq>,
        entry: &Arc<StoreEntry>,
    ) -> bool {
        if self.0.read().is_listed(namespace, since) {
            return true;
        }
        // Check again: a list may have finished between the read lock and the write lock.
        let mut state = self.0.write();
        if state.is_listed(namespace, since) {
            return true;
        }
        let waiters = state.waiting.entry(namespace.unwrap_or(ALL).into()).or_default();
        // Before the table grows, clear out the entries that have left the store.
        if waiters.len() == waiters.capacity() {
            waiters.retain(|_, waiter| waiter.strong_count() > 0);
        }
        waiters.insert(Arc::as_ptr(entry).addr(), Arc::downgrade(entry));
        false
    }

    /// Says which namespaces are watched from now on. `None` stands for all namespaces. A namespace
    /// that was watched before keeps the time of its last list.
    pub(crate) fn set_namespaces(&self, namespaces: &[Option<&str>], queue: &Queue) {
        self.change(ALL, queue, |state| {
            let mut by_namespace = HashMap::new();
            for namespace in namespaces {
                let key = namespace.unwrap_or(ALL);
                let listed_at = state.by_namespace.get(key).copied().flatten();
                by_namespace.insert(key.to_owned(), listed_at);
            }
            state.by_namespace = by_namespace;
        });
    }

    /// Records a complete list that was requested at `asked`.
    pub(crate) fn mark_listed(&self, namespace: Option<&str>, asked: LocalSeq, queue: &Queue) {
        let key = namespace.unwrap_or(ALL);
        self.change(key, queue, |state| {
            state.missing = None;
            state.by_namespace.insert(key.into(), Some(asked));
        });
    }

    /// Forgets every list, because the resource's CRD is not installed. The resource then has no
    /// objects, so the handlers that read it go on.
    pub(crate) fn mark_not_installed(&self, queue: &Queue) {
        self.change(ALL, queue, |state| {
            state.by_namespace = nothing_listed();
            state.missing = Some(LocalSeq::now());
        });
    }

    /// Forgets every list, because the API server serves the resource only in another version. The
    /// resource has objects that we cannot see, so the handlers that read it wait.
    pub(crate) fn mark_served_in_other_version(&self, queue: &Queue) {
        self.change(ALL, queue, |state| {
            state.by_namespace = nothing_listed();
            state.missing = None;
        });
    }

    /// Applies a change that concerns the namespace `changed`, or [`ALL`]. Then queues the entries
    /// whose wait may be over. An entry that must wait longer asks again when it gets a worker.
    fn change(&self, changed: &str, queue: &Queue, apply: impl FnOnce(&mut State)) {
        let mut state = self.0.write();
        apply(&mut state);
        state.update_oldest();
        let is_complete = state.is_complete();
        let woken: Vec<_> = state
            .waiting
            .extract_if(|awaited, _| match awaited.as_str() {
                ALL => is_complete,
                namespace => changed == ALL || changed == namespace,
            })
            .collect();
        // Unlock before waking, which locks each entry. A worker takes the two locks in the
        // opposite order, so holding both here could deadlock.
        drop(state);
        for (_, waiters) in woken {
            for entry in waiters.values().filter_map(Weak::upgrade) {
                queue.wake(&entry, Priority::Backlog);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::store::ResourceIndex;

    fn entry(key: &str) -> Arc<StoreEntry> {
        Arc::new(StoreEntry::new(ResourceIndex(0), key.into()))
    }

    fn next_woken(queue: &Queue) -> Option<String> {
        queue.next().now_or_never().map(|entry| entry.key.to_string())
    }

    #[test]
    fn an_object_waits_only_for_the_namespaces_that_it_asked_about() {
        let lists = Lists::default();
        let queue = Queue::default();
        let local = entry("a/local");
        let across = entry("a/across");
        lists.set_namespaces(&[Some("a"), Some("b")], &queue);
        assert!(!lists.is_listed(Some("a"), None, &local));
        assert!(!lists.is_listed(None, None, &across));

        lists.mark_listed(Some("a"), LocalSeq::now(), &queue);
        assert_eq!(next_woken(&queue).as_deref(), Some("a/local"));
        assert_eq!(next_woken(&queue), None);
        assert!(lists.is_listed(Some("a"), None, &local));
        assert!(!lists.is_listed(Some("a"), Some(LocalSeq::now()), &local));

        lists.set_namespaces(&[Some("a")], &queue);
        assert_eq!(next_woken(&queue).as_deref(), Some("a/across"));
        assert!(lists.are_complete());
    }
}
