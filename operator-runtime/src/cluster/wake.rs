//! Wakes an object's handlers for something other than a change of the object.

use std::sync::Arc;

use operator_core::planner::{HandlerIndex, Trigger};

use super::{Cluster, Resource};
use crate::store::{Inbox, Priority, Seen, StoreEntry};

/// A change that wakes more objects than this queues them below `Priority::Live`.
const FEW: usize = 16;

impl Cluster {
    /// Triggers of one handler merge until it runs.
    pub(crate) fn trigger(&self, readers: &[(Arc<StoreEntry>, HandlerIndex)], trigger: Trigger) {
        let priority = if readers.len() > FEW { Priority::Timed } else { Priority::Live };
        let trigger = Arc::new(trigger);
        for (entry, handler) in readers {
            self.wake_with(entry, priority, |inbox| {
                inbox.triggers.retain(|(known, _)| known != handler);
                inbox.triggers.push((*handler, trigger.clone()));
            });
        }
    }

    /// Wakes the handlers that have read an object through `Refs`, if it has changed. Returns
    /// whether there are any.
    pub(crate) fn tell_readers(&self, kind: &Resource, key: &str, seen: Seen) -> bool {
        let Some(readers) = kind.references.observe(key, seen) else { return false };
        if !readers.is_empty() {
            self.trigger(&readers, Trigger::Reference(kind.related(key)));
        }
        true
    }

    /// It does nothing for an object that has had no pass yet, since its handlers will run anyway.
    pub(crate) fn wake_with(
        &self,
        entry: &Arc<StoreEntry>,
        priority: Priority,
        note: impl FnOnce(&mut Inbox),
    ) {
        match &mut entry.lock().current {
            Some(tracked) if tracked.visited => note(tracked.inbox()),
            _ => return,
        }
        self.queue.wake(entry, priority);
    }
}
