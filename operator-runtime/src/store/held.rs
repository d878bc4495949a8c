//! What an object's handlers hold between passes: what they have read, and their places at a limit.
//!
//! Both point back at the object's entry, so the entry keeps them without knowing their type.

use std::sync::Arc;

use operator_core::plan::HandlerIndex;

use super::{Dependencies, Ticket, WorkerState};

#[derive(Default)]
pub(crate) struct Held {
    /// What each handler read through `Refs` in its last run.
    pub(crate) dependencies: Vec<(HandlerIndex, Dependencies)>,
    /// For the handlers that wait for a limit.
    pub(crate) tickets: Vec<(HandlerIndex, Arc<Ticket>)>,
}

impl WorkerState {
    /// `None` if nothing was ever held.
    pub(crate) fn held(&mut self) -> Option<&mut Held> {
        self.handler_resources.as_mut()?.held.as_mut()?.downcast_mut()
    }

    pub(crate) fn hold<T>(&mut self, add: impl FnOnce(&mut Held) -> T) -> T {
        let slot = &mut self.handler_resources.get_or_insert_default().held;
        let mut held: Box<Held> =
            slot.take().and_then(|held| held.downcast().ok()).unwrap_or_default();
        let added = add(&mut held);
        *slot = Some(held);
        added
    }
}
