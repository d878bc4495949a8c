//! Wakes an object's handlers for something other than a change of the object itself.
//!
//! Say a Secret that a handler has read is edited. The watch on Secrets leaves a *trigger*, which
//! names the handler and the reason, in the inbox of the handler's object, and queues that object.
//! The *inbox* holds the messages that a worker reads when it next takes the object.

use std::sync::Arc;

use operator_core::planner::{HandlerIndex, Trigger};

use super::{Cluster, Resource};
use crate::store::{Inbox, Priority, Seen, StoreEntry};

/// A change that wakes more handlers than this queues their objects below `Priority::Live`. So an
/// edit of a ConfigMap that thousands of objects read does not delay other changes.
const MOST_WOKEN_AS_LIVE: usize = 16;

impl Cluster {
    /// Triggers each handler in `readers` for its object. A handler that is triggered several times
    /// before it runs will run once, with the last reason.
    pub(crate) fn trigger(&self, readers: &[(Arc<StoreEntry>, HandlerIndex)], trigger: Trigger) {
        let priority =
            if readers.len() > MOST_WOKEN_AS_LIVE { Priority::Timed } else { Priority::Live };
        let trigger = Arc::new(trigger);
        for (entry, handler) in readers {
            self.wake_with(entry, priority, |inbox| {
                inbox.triggers.retain(|(triggered, _)| triggered != handler);
                inbox.triggers.push((*handler, trigger.clone()));
            });
        }
    }

    /// Triggers the handlers that have read the object at `key` through `Refs`, if `seen` shows
    /// that the object has changed. Returns whether any handler refers to that object.
    pub(crate) fn tell_readers(&self, kind: &Resource, key: &str, seen: Seen) -> bool {
        let Some(readers) = kind.references.observe(key, seen) else { return false };
        if !readers.is_empty() {
            self.trigger(&readers, Trigger::Reference(kind.related(key)));
        }
        true
    }

    /// Lets `leave_message` write into the object's inbox, and queues the object. This does nothing
    /// for an object that no worker has taken yet, since its handlers will run anyway.
    pub(crate) fn wake_with(
        &self,
        entry: &Arc<StoreEntry>,
        priority: Priority,
        leave_message: impl FnOnce(&mut Inbox),
    ) {
        let mut state = entry.lock();
        let Some(tracked) = &mut state.current else { return };
        if !tracked.visited {
            return;
        }
        leave_message(tracked.inbox());
        drop(state);
        self.queue.wake(entry, priority);
    }
}
