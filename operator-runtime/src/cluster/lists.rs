//! When each namespace of a resource was last listed, and the objects that wait for that.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::RwLock;

use crate::{
    clock::LocalSeq,
    store::{Priority, Queue, StoreEntry},
};

/// The key for all namespaces together.
const ALL: &str = "";

pub(crate) struct Lists(RwLock<State>);

/// By address, so that an object waits once.
type Waiters = HashMap<usize, Weak<StoreEntry>>;

struct State {
    /// When the last complete list was requested.
    by_namespace: HashMap<String, Option<LocalSeq>>,
    /// The least of those.
    oldest: Option<LocalSeq>,
    /// When its CRD was last found missing. It counts as empty until a list succeeds.
    missing: Option<LocalSeq>,
    waiting: HashMap<String, Waiters>,
}

impl Default for Lists {
    fn default() -> Self {
        let by_namespace = [(ALL.into(), None)].into();
        Self(RwLock::new(State {
            by_namespace,
            oldest: None,
            missing: None,
            waiting: HashMap::new(),
        }))
    }
}

impl State {
    fn listed(&self, namespace: Option<&str>) -> Option<LocalSeq> {
        let of = |namespace| *self.by_namespace.get(namespace).or(self.by_namespace.get(ALL))?;
        namespace.map_or(self.oldest, of).or(self.missing)
    }
}

impl Lists {
    /// Whether every namespace has been listed, or the resource is known not to be installed.
    pub(crate) fn are_complete(&self) -> bool {
        self.0.read().listed(None).is_some()
    }

    /// Whether some handler that depends on the resource may have run.
    pub(crate) fn have_begun(&self) -> bool {
        let state = self.0.read();
        state.listed(None).is_some() || state.by_namespace.values().any(Option::is_some)
    }

    /// Whether `namespace`, or with `None` each one, has been listed after `since`. If not, `entry`
    /// is queued once that may have changed.
    pub(crate) fn is_listed(
        &self,
        namespace: Option<&str>,
        since: Option<LocalSeq>,
        entry: &Arc<StoreEntry>,
    ) -> bool {
        if self.0.read().listed(namespace) > since {
            return true;
        }
        let mut state = self.0.write();
        if state.listed(namespace) > since {
            return true;
        }
        let waiters = state.waiting.entry(namespace.unwrap_or(ALL).into()).or_default();
        if waiters.len() == waiters.capacity() {
            waiters.retain(|_, waiter| waiter.strong_count() > 0);
        }
        waiters.insert(Arc::as_ptr(entry).addr(), Arc::downgrade(entry));
        false
    }

    /// Says which namespaces are listed from now on.
    pub(crate) fn set_namespaces(&self, namespaces: &[Option<&str>], queue: &Queue) {
        self.change(ALL, queue, |state| {
            let keys = namespaces.iter().map(|namespace| namespace.unwrap_or(ALL));
            let with_mark =
                |key: &str| (key.to_owned(), state.by_namespace.get(key).copied().flatten());
            state.by_namespace = keys.map(with_mark).collect();
        });
    }

    /// Records a list that was requested at `asked`.
    pub(crate) fn mark_listed(&self, namespace: Option<&str>, asked: LocalSeq, queue: &Queue) {
        let key = namespace.unwrap_or(ALL);
        self.change(key, queue, |state| {
            state.missing = None;
            state.by_namespace.insert(key.into(), Some(asked));
        });
    }

    /// Forgets every list. Its readers go on if it `counts_as_empty`, and otherwise wait.
    pub(crate) fn mark_unserved(&self, counts_as_empty: bool, queue: &Queue) {
        self.change(ALL, queue, |state| {
            state.by_namespace = [(ALL.into(), None)].into();
            state.missing = counts_as_empty.then(LocalSeq::now);
        });
    }

    /// Applies a change to the namespace `key`, and queues those whom it may let go on.
    fn change(&self, key: &str, queue: &Queue, change: impl FnOnce(&mut State)) {
        let mut state = self.0.write();
        change(&mut state);
        // With no namespace in the scope, there is nothing to wait for.
        state.oldest = state.by_namespace.values().copied().min().unwrap_or(Some(LocalSeq::LAST));
        let is_complete = state.listed(None).is_some();
        let goes_on = |awaited: &String| {
            if awaited == ALL { is_complete } else { key == ALL || awaited == key }
        };
        let woken: Vec<_> = state.waiting.extract_if(|awaited, _| goes_on(awaited)).collect();
        drop(state);
        for entry in woken
            .into_iter()
            .flat_map(|(_, waiters)| waiters.into_values())
            .filter_map(|it| it.upgrade())
        {
            queue.wake(&entry, Priority::Backlog);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::store::ResourceIndex;

    #[test]
    fn an_object_waits_only_for_the_namespaces_that_it_asked_about() {
        let (lists, queue) = (Lists::default(), Queue::default());
        let [local, across] = ["a/local", "a/across"]
            .map(|key| Arc::new(StoreEntry::new(ResourceIndex(0), key.into())));
        let woken = || queue.next().now_or_never().map(|entry| entry.key.to_string());
        lists.set_namespaces(&[Some("a"), Some("b")], &queue);
        assert!(!lists.is_listed(Some("a"), None, &local) && !lists.is_listed(None, None, &across));
        lists.mark_listed(Some("a"), LocalSeq::now(), &queue);
        assert_eq!([woken(), woken()], [Some("a/local".into()), None]);
        assert!(
            lists.is_listed(Some("a"), None, &local)
                && !lists.is_listed(Some("a"), Some(LocalSeq::now()), &local)
        );
        lists.set_namespaces(&[Some("a")], &queue);
        assert_eq!(woken().as_deref(), Some("a/across"));
        assert!(lists.are_complete());
    }
}
