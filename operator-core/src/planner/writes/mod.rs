//! Which patch goes next, and what follows from the API server's answer.
//!
//! A handler's outcome takes up to three writes, in this order: its result, its other changes to
//! the status, and then its edits together with the record. The SDK's conditions go with the last
//! write of the status, but say that the handler has succeeded only after its edits are stored.
//! Without a status subresource, one write has all of that. A write that would change nothing is
//! skipped.
//!
//! `memory/outbox.rs` has the states that a change goes through until it is stored.

mod edits;
mod enqueue;
mod failed;
mod kept;
mod keys;
mod overlay;
mod rebase;
mod record;
mod rejection;
mod status;
mod written;

use serde_json::Value;

use super::{
    HandlerIndex, Matcher, Planner, Write, conditions::Derivation, due::DueHandlers, memory::Lane,
    write::OutboxWrite,
};
use crate::{
    json::{
        leaves::{for_each_leaf, value_at},
        patch,
    },
    time::Time,
};

impl Planner<'_> {
    /// `due` is the evaluation of the present state, if there is one.
    pub(super) fn next_outbox_write(
        &mut self,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> OutboxWrite {
        if !self.lifecycle.exists() || !self.object.has_metadata() {
            return OutboxWrite::None;
        }
        self.drop_needless_edits();
        if self.is_slowing_a_loop() {
            return OutboxWrite::None;
        }
        let mut if_idle = None;
        if self.memory.outbox.blocked_until(Lane::Status, self.now).is_none() {
            match self.next_status_write(due, matcher) {
                OutboxWrite::Now(write) => return OutboxWrite::Now(write),
                OutboxWrite::IfIdle(write) => if_idle = Some(write),
                OutboxWrite::None => {}
            }
        }
        match (self.next_edit_write(), if_idle) {
            (Some(write), _) => OutboxWrite::Now(write),
            (None, Some(write)) => OutboxWrite::IfIdle(write),
            (None, None) => OutboxWrite::None,
        }
    }

    fn next_status_write(
        &mut self,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> OutboxWrite {
        while let Some(change) = self.next_queued_status() {
            let derivation = self.derive_conditions(due, matcher);
            match self.queued_status_write(change, derivation) {
                Some(write) => return OutboxWrite::Now(write),
                // The handler has set only a condition that the SDK keeps. The SDK's value overwrites
                // it, so nothing is left to write.
                None => self.finish_queued_status(),
            }
        }
        if let Some(write) = self.shelved_status_write() {
            return OutboxWrite::Now(write);
        }
        self.forget_types_of_removed_conditions();
        self.release_unowned_fields();
        let derivation = self.derive_conditions(due, matcher);
        let can_wait = derivation.can_wait;
        match self.own_conditions_write(derivation) {
            Some(write) if can_wait => OutboxWrite::IfIdle(write),
            Some(write) => OutboxWrite::Now(write),
            None => {
                self.end_back_off(Lane::Status);
                OutboxWrite::None
            }
        }
    }

    /// The write of the SDK's conditions alone, if they differ and are not braked.
    fn own_conditions_write(&mut self, derivation: Derivation) -> Option<Write> {
        if !derivation.is_news {
            // An edit that is still queued may raise the generation that the outcomes are about.
            if !self.memory.has_queued_changes() {
                self.note_conditions_are_stored(&derivation);
            }
            return None;
        }
        if self.are_conditions_braked(&derivation.wanted) {
            return None;
        }
        self.conditions_write(derivation.wanted)
    }

    /// Whether the queued changes wait, because the handlers keep waking each other.
    pub(super) fn is_slowing_a_loop(&self) -> bool {
        let activity = &self.memory.activity;
        let mut authors = self.memory.outbox.authors();
        activity.loop_brake().until(self.now).is_some()
            && !activity.has_call()
            && authors.any(|author| self.rules.handlers[author].kind.can_loop())
    }

    /// When a write that has to wait can be tried.
    pub(super) fn next_outbox_retry(&self) -> Option<Time> {
        let memory = &*self.memory;
        let lanes =
            [Lane::Status, Lane::Edit].map(|lane| memory.outbox.blocked_until(lane, self.now));
        let shelf = memory.outbox.shelf().iter().map(|shelved| shelved.brake.until(self.now));
        let slowed = if self.is_slowing_a_loop() {
            memory.activity.loop_brake().until(self.now)
        } else {
            None
        };
        lanes
            .into_iter()
            .chain(shelf)
            .chain([slowed, memory.redos.next_release(self.now)])
            .flatten()
            .min()
    }

    /// While a handler runs: the next write of what it and the daemons have handed over so far. If
    /// the handler `is_slow`, that includes the conditions which say that work has begun.
    pub fn flush(&mut self, matcher: &mut dyn Matcher, is_slow: bool) -> Option<Write> {
        if !self.read_object() {
            return None;
        }
        match self.next_outbox_write(None, matcher) {
            OutboxWrite::Now(write) => Some(write),
            OutboxWrite::IfIdle(write) if is_slow && !self.is_paused() => Some(write),
            OutboxWrite::IfIdle(_) | OutboxWrite::None => None,
        }
    }

    /// Whether any of this handler's changes are still queued for an object that exists.
    pub fn has_queued_changes_of(&self, handler: HandlerIndex) -> bool {
        self.lifecycle.exists() && self.memory.outbox.authors().any(|author| author == handler)
    }

    /// For `Edit::commit`, once the handler's changes have left the queue: why the object lacks some
    /// of them.
    pub fn why_edit_is_unstored(&mut self, handler: HandlerIndex) -> Option<String> {
        self.memory.outbox.tell_of_lost_edit(handler)
    }

    /// Only a handler that is still running can commit, so for any other this is not remembered.
    fn note_lost_edit(&mut self, author: HandlerIndex, why: String) {
        if self.memory.activity.is_running(author) {
            self.memory.outbox.note_lost_edit(author, why, false);
        }
    }

    /// Notes if the merge patch `change` has left a field of `stored` as it was in `before`.
    fn note_unchanged_field(
        &mut self,
        author: HandlerIndex,
        change: &Value,
        before: &Value,
        stored: &Value,
    ) {
        let mut unchanged = None;
        for_each_leaf(change, |path, wanted| {
            let value = value_at(stored, path);
            // The server adds defaults to the items of a list, so a stored list may well differ.
            let is_stored = wanted.is_object()
                || (wanted.is_array() && value.is_some())
                || (!self.rules.is_custom && patch::is_zero(wanted) && value.is_none());
            if !is_stored && value == value_at(before, path) {
                unchanged = Some(path.join("."));
            }
        });
        if let Some(field) = unchanged {
            self.note_lost_edit(
                author,
                format!("the server has not stored {field}; look at the CRD and the webhooks"),
            );
        }
    }

    /// Completes a write: `patch` gets `change`, the preconditions, and our own `metadata`.
    fn seal(&self, mut write: Write, mut metadata: Value) -> Write {
        metadata["uid"] = self.object.uid().into();
        metadata["resourceVersion"] = self.object.resource_version().into();
        write.patch = write.change.clone();
        match write.patch.get_mut("metadata") {
            // This is no `patch::merge`, since the nulls in the edit must reach the server.
            Some(edited) => {
                for (key, value) in patch::members(&metadata) {
                    edited[key] =
                        patch::compose(&edited[key], value).unwrap_or_else(|| value.clone());
                }
            }
            None => write.patch["metadata"] = metadata,
        }
        write.is_json_patch = self.memory.outbox.had_conflict();
        write
    }

    pub(super) fn on_write_began(&mut self, write: &Write) {
        if let Some((handler, began)) = write.intent {
            self.begin(&self.rules.handlers[handler], began);
        }
        // When this record comes back from the server, it must not pass for a peer's.
        if let Some(seq) = write.seq {
            self.memory.handlers.record_mut().seq = seq;
        }
        // If the running handler returns, the caller stops waiting for the answer.
        if self.memory.activity.has_call() && !write.is_for_record() {
            self.memory.outbox.note_unanswered(write, self.object);
        }
    }
}
