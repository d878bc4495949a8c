//! The order in which an object is let go, on deletion and when it stops matching: daemons stop,
//! then `finally` functions run, then delete handlers.

use super::{Cause, HandlerKind, evaluation::Evaluation, input::FilterResult};

fn can_be_overtaken(kind: &HandlerKind) -> bool {
    matches!(kind, HandlerKind::Create | HandlerKind::Update | HandlerKind::Field)
}

impl Evaluation<'_, '_> {
    /// During or after deletion.
    pub(super) fn deletion(&mut self) {
        if self.planner.memory.has_daemons() {
            return;
        }
        for (_, handler) in self.handlers(can_be_overtaken) {
            if handler.has_finally && !self.planner.is_left_to_a_peer(handler, self.object) {
                self.abandon(handler);
            }
        }
        self.finally_handlers();
        if self.due.ready.is_empty() && self.due.wake.is_none() && self.deletes_are_finished() {
            self.due.finalizer = Some(false);
        }
    }

    /// Before a delete handler with `unmatched`. Returns whether all that no longer matches has
    /// ended.
    pub(super) fn wind_down(&mut self) -> bool {
        for (_, handler) in self.handlers(can_be_overtaken) {
            if self.filter_result(handler) == FilterResult::NotMatched {
                self.set_aside(handler);
            }
        }
        !self.is_stopping_daemons() && !self.owes_finally()
    }

    /// For an object that is out of scope.
    pub(super) fn set_all_aside(&mut self) {
        for (_, handler) in self.handlers(can_be_overtaken) {
            self.set_aside(handler);
        }
        self.finally_handlers();
    }

    fn deletes_are_finished(&mut self) -> bool {
        let has_finalizer = self.planner.rules.has_finalizer(self.object);
        let has_given_up = self.planner.has_given_up_on_peers(self.object);
        for (index, handler) in
            self.handlers(|kind| matches!(kind, HandlerKind::Delete { .. } | HandlerKind::Sweep))
        {
            let armed = match self.planner.memory.known(handler) {
                Some(entry) if entry.done => continue,
                known => known.is_some(),
            };
            let was_guarded = has_finalizer || (armed && self.planner.memory.kept);
            let applies = match handler.kind {
                // A peer's delete handler may still need the children.
                HandlerKind::Sweep if armed && self.wait_for_peer() => return false,
                HandlerKind::Delete { .. }
                    if !has_given_up && self.planner.is_left_to_a_peer(handler, self.object) =>
                {
                    Ok(false)
                }
                // The object was deleted before our finalizer was added, so there is nothing to
                // clean up.
                HandlerKind::Delete { optional: false, .. } if !was_guarded => Ok(false),
                HandlerKind::Delete { unmatched: true, .. } if armed => {
                    self.matcher.decodes(handler).map(|()| true)
                }
                HandlerKind::Delete { .. } => {
                    self.planner.rules.matches(handler, self.object, self.matcher)
                }
                _ => Ok(armed),
            };
            match applies {
                Ok(false) => {}
                Ok(true) => {
                    self.offer(index, handler, Cause::Delete);
                    return false;
                }
                // Waiting for a handler that can never be called would block the deletion forever.
                Err(why) => {
                    self.planner.warn_once("CleanupSkipped", Some(index), format!("not run: {why}"))
                }
            }
        }
        !self.wait_for_peer()
    }
}
