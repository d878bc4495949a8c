//! The patches that an object gets: status first, then the `Edit` and the record in one.
//!
//! Each patch carries the `resourceVersion` that it was worked out from. So it lands on that state
//! of that object or not at all, and a list of finalizers can be sent whole.

mod failed;
mod pending;

use serde_json::{Value, json};

use super::{
    Kind, Memory, Planner, Rules,
    state::{Part, Pending, Write},
};
use crate::{
    backoff::fingerprint,
    kopf::{self, Marks},
    object::Object,
    patch,
    record::{Entries, Entry},
};

pub use self::failed::Recovery;

impl Write {
    fn new(part: Part, change: Value, mut metadata: Value, object: &Object) -> Self {
        metadata["uid"] = object.uid().into();
        metadata["resourceVersion"] = object.resource_version().into();
        let mut patch = change.clone();
        // Not a merge: the nulls in it must reach the server.
        match patch.get_mut("metadata") {
            Some(edited) => {
                for (key, value) in metadata.as_object().into_iter().flatten() {
                    edited[key] = patch::compose(&edited[key], value).unwrap_or_else(|| value.clone());
                }
            }
            None => patch["metadata"] = metadata,
        }
        Self { patch, part, change, adopts: false }
    }

    /// Whether it goes to `/status`.
    pub fn to_status(&self) -> bool {
        self.part == Part::Status
    }
}

impl Memory {
    /// An author's own write is no change to it: what it had handled before, it has handled after.
    /// `with_theirs` is `before` with the changes of other authors in the same write.
    fn rebase(
        &mut self,
        rules: &Rules,
        author: usize,
        before: &Object,
        after: &Object,
        with_theirs: Option<&Object>,
    ) {
        let name = &rules.handlers[author].name;
        for handler in rules.handlers.iter().filter(|handler| handler.name == *name) {
            let tracks = |entry: &Entry| entry.digest.is_some() || entry.open.is_some();
            if !self.known(handler).is_some_and(tracks) && !matches!(handler.kind, Kind::Field) {
                continue;
            }
            let (was, is) = (rules.input(handler, before), rules.input(handler, after));
            if was == is || with_theirs.is_some_and(|theirs| rules.input(handler, theirs) != was) {
                continue;
            }
            let absent = matches!(handler.kind, Kind::Field).then(|| rules.digester(before).of(None));
            if self.known(handler).and_then(|entry| entry.digest).or(absent) == Some(was) {
                let entry = self.entry(handler);
                (entry.digest, entry.old) = (Some(is), rules.snapshot(handler, after));
            }
            let open = self.entries(handler).get_mut(&handler.key).and_then(|entry| entry.open.as_mut());
            if let Some(open) = open.filter(|open| open.input == Some(was)) {
                open.input = Some(is);
            }
        }
    }
}

impl Planner<'_> {
    /// The annotation to write, if the stored one says something else than memory does.
    fn new_annotation(&mut self, object: &Object) -> Option<String> {
        let stored = object.annotation(self.rules.operator.record());
        let Memory { record, kept, agreed, stored: (_, stored_seq), .. } = &mut *self.memory;
        if !*kept || (stored.is_none() && record.entries.is_empty()) {
            return None;
        }
        let seq = std::mem::replace(&mut record.seq, *stored_seq);
        let unchanged = stored.map(|stored| (stored, record.encode_within_limit(object.uid())));
        if unchanged.is_some_and(|(stored, ours)| ours == stored || fingerprint(ours) == *agreed) {
            record.seq = seq;
            return None;
        }
        record.seq = seq.max(*stored_seq).saturating_add(1).max(self.now.0);
        Some(record.encode_within_limit(object.uid()))
    }

    fn record_metadata(&mut self, object: &Object) -> Value {
        match self.new_annotation(object) {
            Some(annotation) => {
                let mut metadata = json!({"annotations": {self.rules.operator.record(): annotation}});
                if kopf::prefix_on(object).is_some() {
                    // Or that operator would take each record for a user's edit.
                    metadata["annotations"][self.rules.operator.key(kopf::MARKER)] = "yes".into();
                }
                metadata
            }
            None => json!({}),
        }
    }

    /// Stores the record, and puts the finalizer on or takes it off. `None` if nothing would change.
    pub(super) fn save(&mut self, object: &Object, finalizer: Option<bool>) -> Option<Write> {
        self.save_without(object, finalizer, None)
    }

    /// The same, and removes a kopf operator's marks.
    pub(super) fn save_without(
        &mut self,
        object: &Object,
        finalizer: Option<bool>,
        kopf: Option<&Marks>,
    ) -> Option<Write> {
        let removals = kopf.map(|marks| marks.removals(object)).unwrap_or_default();
        // The record goes out with the finalizer, but counts as kept only once that has landed.
        let kept = self.memory.kept;
        self.memory.kept |= finalizer == Some(true);
        let finished = self.reopen_unlanded();
        let remaining = (!removals.is_empty())
            .then(|| pending::patched(object, &json!({"metadata": {"annotations": removals}})));
        let mut metadata = self.record_metadata(remaining.as_ref().unwrap_or(object));
        removals.into_iter().for_each(|(key, null)| metadata["annotations"][key] = null);
        self.memory.kept = kept;
        finished.into_iter().for_each(|entries| self.memory.record.entries = entries);
        if let Some(wanted) = finalizer {
            let ours = self.rules.operator.finalizer();
            let goes = |entry: &str| {
                self.rules.owns_finalizer(object, entry)
                    || kopf.is_some_and(|marks| marks.is_finalizer(entry))
            };
            let others = object.finalizers().filter(|entry| !goes(entry));
            metadata["finalizers"] = others.chain(wanted.then_some(ours)).collect();
        }
        if metadata.as_object().is_some_and(|members| members.is_empty()) {
            self.memory.unsaved = false;
            return None;
        }
        Some(Write { adopts: kopf.is_some(), ..Write::new(Part::Record, json!({}), metadata, object) })
    }

    /// A stored record must not claim an outcome that has not landed, or a crash would lose the
    /// outcome. Returns the true entries, to be put back.
    fn reopen_unlanded(&mut self) -> Option<Entries> {
        let Memory { record, busy, .. } = &mut *self.memory;
        let pending = &busy.as_ref().filter(|busy| !busy.pending.is_empty())?.pending;
        let finished = record.entries.clone();
        for author in pending.iter().flat_map(Pending::authors) {
            if let Some(entry) = record.entries.get_mut(&self.rules.handlers[author].key) {
                entry.done = false;
                entry.open.get_or_insert_default();
            }
        }
        Some(finished)
    }

    pub(super) fn record_is_blocked(&mut self) -> bool {
        self.is_blocked(Part::Record)
    }

    /// Whether a write of the record may be tried now.
    pub(super) fn can_save(&mut self, object: &Object, finalizer: Option<bool>) -> bool {
        if self.memory.busy.as_ref().is_none_or(|busy| busy.record_block.is_none()) {
            return true;
        }
        if self.save(object, finalizer).is_none() {
            self.unblock(Part::Record);
        }
        !self.is_blocked(Part::Record)
    }

    /// The write that stores a running handler's steps, or arms the sweep; `None` once it is stored.
    pub fn checkpoint(&mut self, object: &Object) -> Option<Write> {
        if !self.observe(object) || self.memory.gone {
            return None;
        }
        let mut sweeps = self.rules.handlers.iter().filter(|handler| matches!(handler.kind, Kind::Sweep));
        let unguarded = !object.is_deleting() && !object.is_held_by(&self.rules.operator);
        self.save(
            object,
            (unguarded && sweeps.any(|sweep| self.memory.known(sweep).is_some())).then_some(true),
        )
    }

    /// `write` turned `before` into `after`.
    pub fn written(&mut self, write: &Write, before: &Object, after: &Object) {
        self.memory.seen = Some(after.version());
        self.unblock(write.part);
        if write.part != Part::Record {
            self.landed(write, before, after);
        }
        let key = self.rules.operator.record();
        let sent = write.patch["metadata"]["annotations"][key].as_str();
        let wanted = write.patch["metadata"]["finalizers"]
            .as_array()
            .map(|list| list.iter().any(|entry| entry == self.rules.operator.finalizer()));
        // The reply to the write that completes a deletion may be the state before it.
        let undone = sent.is_some_and(|sent| after.annotation(key) != Some(sent))
            || wanted.is_some_and(|wanted| wanted != self.rules.holds(after));
        self.memory.adopted |= write.adopts && !undone;
        if undone {
            self.undone(after);
        }
    }
}
