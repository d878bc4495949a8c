//! Wakes an object's handlers for something other than a change of the object.

use std::sync::Arc;

use operator_core::plan::{HandlerIndex, Trigger};

use super::Cluster;
use crate::store::{Inbox, Priority, StoreEntry};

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
