//! The finalizer, and the handlers that run when an object is deleted or stops matching.
//!
//! A delete handler is "armed" once it has an entry in the record, meaning it matched before deletion.

use super::{Cause, Handler, Kind, evaluation::Evaluation, input::FilterResult};

impl Evaluation<'_, '_> {
    /// Before deletion: arms delete handlers, offers those with `unmatched`, and decides on the finalizer.
    pub(super) fn plan_finalizer(&mut self) {
        let held = self.planner.rules.holds(self.object);
        let handlers = &self.planner.rules.handlers;
        let mut guards: Vec<&Handler> = self.due.daemons.iter().map(|index| &handlers[*index]).collect();
        let mut needed = self.planner.memory.has_daemons();
        let mut cleaning = false;
        for (index, handler) in self.handlers(|kind| matches!(kind, Kind::Delete { .. } | Kind::Sweep)) {
            let armed = self.planner.memory.known(handler).is_some();
            needed |= held && self.awaits_finally(handler);
            let Kind::Delete { optional, unmatched } = handler.kind else {
                needed |= armed;
                continue;
            };
            match self.filter_result(handler) {
                FilterResult::Unknown(_) => needed |= held && !optional,
                FilterResult::Matches if !optional || unmatched => {
                    self.abandon(handler);
                    self.planner.memory.entry(handler).done = false;
                    guards.extend((!optional).then_some(handler));
                    let creating = self.due.ready.iter().any(|(_, cause)| *cause == Cause::Create);
                    let is_settled = !creating && self.due.undecodable.is_none();
                    self.planner.memory.kept |= is_settled && (held || optional);
                }
                FilterResult::NotSelected | FilterResult::NotMatched if armed && unmatched => {
                    needed |= !optional;
                    if !cleaning {
                        cleaning = true;
                        self.offer(index, handler, Cause::Unmatched);
                    }
                }
                _ => self.planner.memory.record.entries.remove(&handler.key),
            }
        }
        // The finalizer is not added yet if no handler can decode the object.
        let acting = held || !self.due.ready.is_empty();
        for handler in guards {
            match if acting { Ok(()) } else { self.matcher.decodes(handler) } {
                Ok(()) => needed = true,
                Err(why) => self.due.undecodable = Some(why),
            }
        }
        self.due.finalizer = Some(needed);
    }

    /// During or after deletion: stops daemons, then runs `finally` functions, then delete handlers.
    pub(super) fn deletion(&mut self) {
        if self.planner.memory.has_daemons() {
            return;
        }
        for (_, handler) in self.handlers(|kind| matches!(kind, Kind::Create | Kind::Update | Kind::Field)) {
            if handler.has_finally {
                self.abandon(handler);
            }
        }
        self.finally_handlers();
        if self.due.ready.is_empty() && self.due.wake.is_none() && self.deletes_are_finished() {
            self.due.finalizer = Some(false);
        }
    }

    fn deletes_are_finished(&mut self) -> bool {
        let held = self.planner.rules.holds(self.object);
        for (index, handler) in self.handlers(|kind| matches!(kind, Kind::Delete { .. } | Kind::Sweep)) {
            let armed = match self.planner.memory.known(handler) {
                Some(entry) if entry.done => continue,
                known => known.is_some(),
            };
            let was_guarded = held || (armed && self.planner.memory.kept);
            let applies = match handler.kind {
                // The object was deleted before our finalizer was added, so there is nothing to clean up.
                Kind::Delete { optional: false, .. } if !was_guarded => Ok(false),
                Kind::Delete { unmatched: true, .. } if armed => self.matcher.decodes(handler).map(|()| true),
                Kind::Delete { .. } => self.planner.rules.matches(handler, self.object, self.matcher),
                _ => Ok(armed),
            };
            match applies {
                Ok(false) => {}
                Ok(true) => {
                    self.offer(index, handler, Cause::Delete);
                    return false;
                }
                // Waiting for a handler that can never be called would block the deletion forever.
                Err(why) => self.planner.warn_once("CleanupSkipped", Some(index), format!("not run: {why}")),
            }
        }
        true
    }
}
