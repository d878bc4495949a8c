//! Moves a handler's baseline past a write that must not wake that handler.
//!
//! A handler is not woken by its own result or edit, and no handler is woken by the SDK's own
//! conditions. If such a write changes a handler's input, the new input counts as handled.

use crate::{
    json::{digest::Digest, patch},
    object::Object,
    planner::{Cause, Handler, HandlerIndex, HandlerKind, Memory, Rules, Write},
    stored::record::{Entries, Record},
};

/// A write that has turned, or will turn, `before` into `after`.
pub(super) struct Rebase<'a> {
    pub(super) rules: &'a Rules,
    pub(super) write: &'a Write,
    pub(super) before: &'a Object,
    pub(super) after: &'a Object,
}

/// A handler whose input went from `was` to `is`, with no other handler's help.
struct Moved<'a> {
    index: HandlerIndex,
    handler: &'a Handler,
    was: Digest,
    is: Digest,
}

impl<'a> Rebase<'a> {
    pub(super) fn apply(&self, memory: &mut Memory) {
        for moved in self.moved(memory) {
            self.advance(&moved, memory.handlers.entries_for(moved.handler));
            memory.activity.rebase_call(moved.index, moved.was, moved.is, self.after);
        }
        // If a create handler's edit is rejected later, only a user's edit may run it again.
        for run in memory.outbox.revocable_runs().filter(|run| run.cause == Cause::Create) {
            let handler = &self.rules.handlers[run.handler];
            if run.input == self.rules.input(handler, self.before) {
                run.input = self.rules.input(handler, self.after);
            }
        }
    }

    /// The record as [`apply`](Self::apply) would leave it.
    pub(super) fn preview(&self, memory: &Memory) -> Record {
        let mut record = memory.handlers.record().clone();
        for moved in self.moved(memory) {
            if moved.handler.kind.is_recorded() {
                self.advance(&moved, &mut record.entries);
            }
        }
        record
    }

    fn moved(&self, memory: &Memory) -> Vec<Moved<'a>> {
        let rules = self.rules;
        let mut moved = Vec::new();
        for (index, handler) in rules.indexed() {
            // The attributes that are stacked on one function count as one author.
            let is_author =
                self.write.authors().any(|author| rules.handlers[author].name == handler.name);
            let sees_conditions = self.write.conditions.is_some() && handler.follows_status();
            let entry = memory.handlers.get(handler);
            let has_baseline = matches!(handler.kind, HandlerKind::Field)
                || entry.is_some_and(|entry| entry.digest.is_some() || entry.open.is_some());
            // A create handler that has done its work must not run again for another handler's edit.
            let is_rejected = memory.handlers.progress(handler).is_some_and(|open| open.rejected);
            if !has_baseline || !(is_author || sees_conditions || is_rejected) {
                continue;
            }
            let was = rules.input(handler, self.before);
            let is = rules.input(handler, self.after);
            if was == is {
                continue;
            }
            let by_others = self.with_changes_of_others(&handler.name);
            if is_rejected || by_others.is_none_or(|state| rules.input(handler, &state) == was) {
                moved.push(Moved { index, handler, was, is });
            }
        }
        moved
    }

    /// `before` with what handlers of other names have put into the write; `None` if there are none.
    fn with_changes_of_others(&self, name: &str) -> Option<Object> {
        let is_another = |author: HandlerIndex| *self.rules.handlers[author].name != *name;
        let mut changes = Vec::new();
        if let Some(status) = &self.write.status
            && status.author.is_none_or(is_another)
        {
            changes.push(patch::under("status", status.change.clone()));
        }
        for (author, edit) in &self.write.edits {
            if is_another(*author) {
                changes.push(edit.clone());
            }
        }
        if changes.is_empty() {
            return None;
        }
        let mut state = self.before.value().clone();
        for change in &changes {
            patch::merge(&mut state, change);
        }
        Some(state.into())
    }

    fn advance(&self, &Moved { handler, was, is, .. }: &Moved<'_>, entries: &mut Entries) {
        let mut baseline = entries.get(&handler.key).and_then(|entry| entry.digest);
        // A field handler with no entry starts from the field's absence.
        if baseline.is_none() && matches!(handler.kind, HandlerKind::Field) {
            baseline = Some(self.rules.digester(self.before).of(None));
        }
        if baseline == Some(was) {
            let entry = entries.entry(&handler.key);
            entry.digest = Some(is);
            entry.old = self.rules.snapshot(handler, self.after);
        }
        if let Some(open) = entries.get_mut(&handler.key).and_then(|entry| entry.open.as_mut())
            && open.input == Some(was)
        {
            open.input = Some(is);
        }
    }
}
