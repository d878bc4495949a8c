//! The order in which a deleted object is let go: daemons stop, `finally` functions run, delete
//! handlers run one after the other, the sweep deletes children, and the finalizer comes off.

use super::{Evaluation, finalizer::is_cleanup};
use crate::planner::{
    Cause, Errors, Handler, HandlerIndex, HandlerKind, LostStatus, Planner, Reason,
};

/// How far the clean-up of a deleted object is.
enum Cleanup {
    /// A daemon, a `finally` function or a delete handler has yet to end.
    Running,
    /// A delete handler cannot be called, since the object does not decode for this reason.
    Blocked(String),
    /// Only the children are left to delete, or only a peer is waited for.
    WaitingForPeerOrSweep,
    Finished,
}

impl Planner<'_> {
    /// The end of a sentence about an object that cannot be handled.
    pub(super) fn how_to_free(&self) -> String {
        let namespace = self.object.namespace().map(|namespace| format!(" -n {namespace}"));
        format!(
            "a deletion waits; to let the object go without its clean-up, run `uninstall {}/{}{}`",
            self.rules.resource,
            self.object.name(),
            namespace.unwrap_or_default()
        )
    }
}

impl Evaluation<'_, '_> {
    /// Returns what to tell people if the deletion waits because the object does not decode.
    pub(super) fn deletion(&mut self) -> Option<String> {
        match self.clean_up() {
            Cleanup::Running => self.offer_reconcilers_while_deleting(),
            Cleanup::Blocked(why) => {
                return Some(format!(
                    "{why}; edit the object or roll the operator back, since until then {}",
                    self.planner.how_to_free()
                ));
            }
            Cleanup::WaitingForPeerOrSweep => {}
            Cleanup::Finished => self.due.finalizer = Some(false),
        }
        None
    }

    fn clean_up(&mut self) -> Cleanup {
        if self.planner.memory.has_daemons() {
            return Cleanup::Running;
        }
        for (_, handler) in self.handlers(HandlerKind::can_be_overtaken) {
            if handler.has_finally && !self.planner.is_left_to_a_peer(handler) {
                self.abandon(handler);
            }
        }
        self.offer_finally_functions();
        if !self.due.ready.is_empty() || self.due.wake.is_some() {
            return Cleanup::Running;
        }
        for (index, handler) in self.handlers(|kind| matches!(kind, HandlerKind::Delete { .. })) {
            if let Some(unfinished) = self.delete_handler(index, handler) {
                return unfinished;
            }
        }
        // A peer's delete handler may still need the children.
        if self.wait_for_peer() {
            return Cleanup::WaitingForPeerOrSweep;
        }
        for (index, sweep) in self.handlers(|kind| matches!(kind, HandlerKind::Sweep)) {
            if self.planner.memory.handlers.get(sweep).is_some_and(|entry| !entry.done) {
                self.offer(index, Cause::Delete);
                return Cleanup::WaitingForPeerOrSweep;
            }
        }
        Cleanup::Finished
    }

    /// Offers a delete handler if it applies. Returns `None` if the next may have its turn.
    fn delete_handler(&mut self, index: HandlerIndex, handler: &Handler) -> Option<Cleanup> {
        let mut applies = self.applies(handler);
        if applies == Ok(true) && self.must_wait_for(handler) && self.would_miss_status(handler) {
            applies =
                Err("the status does not decode, so the delete handler would get none".into());
        }
        match applies {
            Ok(false) => {
                if self.was_guarded_and_has_not_run(handler) {
                    self.warn_of_lost_match(index, handler);
                }
                None
            }
            Ok(true) => {
                self.offer(index, Cause::Delete);
                Some(Cleanup::Running)
            }
            Err(why) if self.must_wait_for(handler) => Some(Cleanup::Blocked(why)),
            Err(why) => {
                self.planner.notify_once(
                    Reason::CleanupSkipped,
                    Some(index),
                    format!("not run: {why}"),
                );
                None
            }
        }
    }

    /// Whether the delete handler has yet to run. An error says why that cannot be told, or why the
    /// handler cannot be called.
    fn applies(&mut self, handler: &Handler) -> Result<bool, String> {
        let HandlerKind::Delete { optional, unmatched } = handler.kind else { return Ok(false) };
        let planner = &*self.planner;
        let handlers = &planner.memory.handlers;
        let is_a_peers = !planner.has_given_up_on_peers() && planner.is_left_to_a_peer(handler);
        if handlers.is_done(handler) || is_a_peers {
            return Ok(false);
        }
        let has_matched = handlers.has(handler);
        let was_guarded = planner.has_finalizer() || (has_matched && handlers.is_record_needed());
        // The object was deleted before our finalizer was added, so no handler has made anything.
        if !optional && !was_guarded {
            return Ok(false);
        }
        if unmatched && has_matched {
            return self.matcher.decodes(handler).map(|()| true);
        }
        planner.rules.matches(handler, self.object, self.matcher)
    }

    /// Whether the finalizer is on for this delete handler, and the handler has not finished.
    fn was_guarded_and_has_not_run(&self, handler: &Handler) -> bool {
        let planner = &*self.planner;
        matches!(handler.kind, HandlerKind::Delete { optional: false, .. })
            && planner.memory.handlers.get(handler).is_some_and(|entry| !entry.done)
            && planner.has_finalizer()
            && !planner.is_left_to_a_peer(handler)
    }

    /// A delete handler that gets no status finds no id in it, and takes that for nothing to do.
    fn would_miss_status(&mut self, handler: &Handler) -> bool {
        match self.matcher.lost_status(handler) {
            None => false,
            Some(LostStatus::Undecodable) => true,
            // Until a create handler has finished, that is how a status normally is.
            Some(LostStatus::Incomplete) => {
                let mut creates = self.handlers(|kind| matches!(kind, HandlerKind::Create));
                creates.any(|(_, create)| self.planner.memory.handlers.is_done(create))
            }
        }
    }

    /// Whether the finalizer stays for a delete handler that cannot be called. To skip the handler
    /// would leak whatever it cleans up, and only its author can say that this does not matter.
    fn must_wait_for(&self, handler: &Handler) -> bool {
        let is_optional = matches!(handler.kind, HandlerKind::Delete { optional: true, .. });
        let handlers = &self.planner.memory.handlers;
        // After `kubectl replace`, or with an inherited finalizer, the record names no clean-up at all.
        // Then only the finalizer says that some delete handler had matched.
        let names_a_cleanup = handlers.record().entries.iter().any(|(key, _)| is_cleanup(key));
        let may_have_matched = handlers.has(handler) || !names_a_cleanup;
        may_have_matched
            && !is_optional
            && handler.retry.errors != Errors::Ignore
            && self.planner.lifecycle.exists()
            && self.planner.has_finalizer()
    }

    /// A database must keep its failover while its delete handler waits for a last backup.
    fn offer_reconcilers_while_deleting(&mut self) {
        if !self.planner.lifecycle.exists() || !self.planner.has_finalizer() {
            return;
        }
        for (index, handler) in self.planner.rules.indexed() {
            if handler.while_deleting {
                self.reconcile(index, handler);
            }
        }
    }
}
