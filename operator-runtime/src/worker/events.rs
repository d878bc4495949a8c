//! Calls `on::event` handlers, which get each watch event once and in order.
//!
//! The planner does not plan these calls, since it looks only at an object's newest state. Here
//! each handler gets the state that came with the event.

use std::sync::Arc;

use operator_core::{
    object::Object,
    planner::{Cause, Event, EventKind, HandlerKind, Run},
};

use super::Pass;
use crate::{clock, registry::ObjectMatcher, store::StoredObject};

impl Pass<'_> {
    /// Delivers the events that this pass has taken from the inbox, but stops if this replica is
    /// giving up the Lease.
    pub(super) async fn deliver_events(&mut self) {
        while let Some((kind, stored)) = self.events.pop_front() {
            if self.is_draining() {
                return;
            }
            self.deliver_event(kind, stored).await;
        }
    }

    /// Calls each `on::event` handler whose filters match `stored`, the state in the event.
    async fn deliver_event(&mut self, kind: EventKind, stored: StoredObject) {
        let object = Arc::new(Object::shared(&stored.json.text()));
        let mut matcher =
            ObjectMatcher::new(&self.functions.handlers, object.json(), None, &object);
        for (index, handler) in self.resource.rules.indexed() {
            if !matches!(handler.kind, HandlerKind::Event) {
                continue;
            }
            // A handler does not get the event for its own write. Otherwise it could write again
            // for each such event, without end.
            let is_own_write = self.worker_state.memory.has_written(index, stored.version);
            let matches =
                self.planner_at(&object, |planner| planner.wants_event(index, &mut matcher));
            if matches && !is_own_write {
                let timeout = handler.retry.timeout;
                let run = Run::unplanned(index, Cause::Event(kind), clock::now(), timeout);
                self.run_handler(run, object.clone(), &mut matcher).await;
            }
        }
        self.tell_planner(Event::EventDelivered(stored.version));
    }
}
