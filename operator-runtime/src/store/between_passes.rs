//! What an object's handlers keep between passes: what they have read, and their places at a limit.
//!
//! Both point back at the object's entry, so the entry keeps them without knowing their type.

use std::sync::Arc;

use operator_core::planner::HandlerIndex;

use super::{Dependencies, Ticket, WorkerState};

#[derive(Default)]
pub(crate) struct BetweenPasses {
    /// What each handler read through `Refs` in its last run.
    pub(crate) dependencies: Vec<(HandlerIndex, Dependencies)>,
    /// For the handlers that wait for a limit.
    pub(crate) tickets: Vec<(HandlerIndex, Arc<Ticket>)>,
}

impl WorkerState {
    /// `None` if nothing was ever kept.
    pub(crate) fn between_passes(&mut self) -> Option<&mut BetweenPasses> {
        self.handler_resources.as_mut()?.between_passes.as_mut()?.downcast_mut()
    }

    pub(crate) fn keep_between_passes<T>(
        &mut self,
        add: impl FnOnce(&mut BetweenPasses) -> T,
    ) -> T {
        let slot = &mut self.handler_resources.get_or_insert_default().between_passes;
        let mut saved: Box<BetweenPasses> =
            slot.take().and_then(|saved| saved.downcast().ok()).unwrap_or_default();
        let added = add(&mut saved);
        *slot = Some(saved);
        added
    }
}
