//! Advances a handler's baseline past its own patch, so that only other changes trigger it.

use serde_json::Value;

use crate::{
    json::{digest::Digest, patch},
    object::Object,
    planner::{Handler, HandlerIndex, HandlerKind, Memory, Rules, state::Pending},
    status::Target,
    stored::record::{Entries, Entry},
};

/// A write that has turned, or will turn, `before` into `after`.
pub(super) struct Rebase<'a> {
    pub(super) rules: &'a Rules,
    pub(super) pending: &'a Pending,
    /// The part of `pending` that the write carries.
    pub(super) change: &'a Value,
    pub(super) before: &'a Object,
    pub(super) after: &'a Object,
}

/// A handler whose input went from `was` to `is` by its own patch alone.
struct Moved<'a> {
    handler: &'a Handler,
    was: Digest,
    is: Digest,
}

impl<'a> Rebase<'a> {
    pub(super) fn apply(&self, memory: &mut Memory) {
        for moved in self.moved(memory) {
            self.advance(&moved, memory.entries(moved.handler));
        }
    }

    /// The record's entries as [`apply`](Self::apply) would leave them.
    pub(super) fn preview(&self, memory: &Memory) -> Entries {
        let mut entries = memory.record.entries.clone();
        for moved in self.moved(memory).iter().filter(|moved| moved.handler.kind.is_recorded()) {
            self.advance(moved, &mut entries);
        }
        entries
    }

    fn moved(&self, memory: &Memory) -> Vec<Moved<'a>> {
        let rules = self.rules;
        let has_baseline = |entry: &Entry| entry.digest.is_some() || entry.open.is_some();
        let mut moved = Vec::new();
        for author in self.pending.authors() {
            let name = &rules.handlers[author].name;
            let with_theirs = self.with_patches_of_others(name);
            for handler in rules.handlers.iter().filter(|handler| handler.name == *name) {
                if !memory.known(handler).is_some_and(has_baseline)
                    && !matches!(handler.kind, HandlerKind::Field)
                {
                    continue;
                }
                let (was, is) =
                    (rules.input(handler, self.before), rules.input(handler, self.after));
                let by_own_patch =
                    || with_theirs.as_ref().is_none_or(|it| rules.input(handler, it) == was);
                if was != is && by_own_patch() {
                    moved.push(Moved { handler, was, is });
                }
            }
        }
        moved
    }

    /// `before` with what other handlers contributed to the write; `None` if there are none.
    fn with_patches_of_others(&self, name: &str) -> Option<Object> {
        let is_others = |author: &HandlerIndex| *self.rules.handlers[*author].name != *name;
        if !self.pending.patch_authors().any(|author| is_others(&author)) {
            return None;
        }
        let mut state = self.before.value().clone();
        for (_, edit) in self.pending.edits.iter().filter(|(author, _)| is_others(author)) {
            let sent = patch::members(edit).filter(|(key, _)| self.change.get(key).is_some());
            patch::merge(&mut state, &sent.map(|(key, part)| (key, part.clone())).collect());
        }
        let target = Target {
            stored: self.before.part("status"),
            generation: self.before.generation(),
            ..Target::default()
        };
        let status = self.pending.status.iter().filter(|_| self.change.get("status").is_some());
        for (_, change) in status.filter(|(author, _)| is_others(author)) {
            change.apply(&mut state["status"], &target);
        }
        Some(state.into())
    }

    fn advance(&self, &Moved { handler, was, is }: &Moved<'_>, entries: &mut Entries) {
        // A field handler with no entry starts from the field's absence.
        let absent = matches!(handler.kind, HandlerKind::Field)
            .then(|| self.rules.digester(self.before).of(None));
        if entries.get(&handler.key).and_then(|entry| entry.digest).or(absent) == Some(was) {
            let entry = entries.entry(&handler.key);
            entry.digest = Some(is);
            entry.old = self.rules.snapshot(handler, self.after);
        }
        let open = entries.get_mut(&handler.key).and_then(|entry| entry.open.as_mut());
        if let Some(open) = open.filter(|open| open.input == Some(was)) {
            open.input = Some(is);
        }
    }
}
