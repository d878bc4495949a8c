//! Shows handlers what earlier handlers have returned, while the API server has not stored it.
//!
//! A create handler returns the id of a cloud resource, the write of the status fails, and the
//! object is deleted. The delete handler must still see the id, or the resource would leak.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    json::patch,
    object::Object,
    planner::{HandlerIndex, HandlerKind, Lifecycle, Planner, Trigger},
    status,
};

impl Planner<'_> {
    /// The state to call handlers with, if that is not [`Self::object`]: the object with all that is
    /// in the outbox laid over it. The planner itself goes by the object as it is stored.
    pub fn overlaid(&self) -> Option<Object> {
        let outbox = &self.memory.outbox;
        // Usually the queue is written before any handler is called, and this would be wasted.
        let may_stay_queued = outbox.has_failed_write()
            || !self.memory.redos.is_empty()
            || self.lifecycle != Lifecycle::Live;
        let is_needed =
            !outbox.shelf().is_empty() || (may_stay_queued && self.memory.has_queued_changes());
        if !is_needed || self.object.body_missing() || !self.object.has_metadata() {
            return None;
        }
        let mut status = self.stored_status().clone();
        for patch in outbox.shelf().iter().flat_map(|shelved| shelved.patches()) {
            patch.apply(&mut status, &self.target(None));
        }
        for delivery in outbox.statuses() {
            let target = self.target(Some(delivery.author));
            for patch in &delivery.patches {
                patch.apply(&mut status, &target);
            }
        }
        let mut object: Value = self.object.value().clone();
        if let Some(edit) =
            self.edit_change(outbox.edits().iter().flat_map(|queued| &queued.patches))
        {
            patch::merge(&mut object, &edit);
        }
        status::set_member(&mut object, "status", status);
        Some(object.into())
    }

    /// A result of `author` is on the shelf. No change of the object will wake the reconcilers that
    /// follow the status, and yet they can see that result now.
    pub(super) fn wake_followers_of_status(&mut self, author: HandlerIndex) {
        let name = &self.rules.handlers[author].name;
        for (index, handler) in self.rules.indexed() {
            if matches!(handler.kind, HandlerKind::Reconcile)
                && handler.follows_status()
                && handler.name != *name
            {
                self.wake_handler(index, Arc::new(Trigger::Object));
            }
        }
    }
}
