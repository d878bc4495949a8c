//! The patches that an object gets: status first, then the `Edit` and the record in one.
//!
//! Each patch carries the `resourceVersion` that it was computed from. So it applies to exactly
//! that state or fails, which makes it safe to send the whole list of finalizers. After a conflict,
//! the next try tests only what it changes.

mod brake;
mod changes;
mod failed;
mod pending;
mod rebase;

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{
    Planner,
    state::{Part, Pending, Write},
};
use crate::{
    backoff::fingerprint,
    json::{json_patch, patch},
    object::{
        Object,
        kopf::{self, Marks},
    },
    stored::record::Record,
};

pub use self::failed::{DENIED, RECORD_NOT_WRITTEN, Recovery};

/// The operator's own changes to `metadata`.
#[derive(Default)]
struct MetadataPatch {
    /// Null if there are none.
    metadata: Value,
    /// The `seq` of the record among them.
    seq: Option<u64>,
}

impl Write {
    fn new(part: Part, change: Value, own: MetadataPatch, object: &Object) -> Self {
        let MetadataPatch { mut metadata, seq } = own;
        metadata["uid"] = object.uid().into();
        metadata["resourceVersion"] = object.resource_version().into();
        let mut patch = change.clone();
        // Not a merge: the nulls in it must reach the server.
        match patch.get_mut("metadata") {
            Some(edited) => {
                for (key, value) in patch::members(&metadata) {
                    edited[key] =
                        patch::compose(&edited[key], value).unwrap_or_else(|| value.clone());
                }
            }
            None => patch["metadata"] = metadata,
        }
        Self { patch, part, change, adopts: false, seq, is_json_patch: false }
    }

    /// For a JSON patch of the record: the state to go on from, without what others wrote
    /// meanwhile. Otherwise an intent would be out of date before each attempt.
    pub fn state_after(&self, before: &Object) -> Option<Object> {
        (self.is_json_patch && self.part == Part::Record && !before.body_missing())
            .then(|| before.patched(&self.patch))
    }

    /// What this write alone made of `before`, given the server's reply to a JSON patch.
    fn own_effect(&self, before: &Object, reply: &Object) -> Object {
        let edits_body =
            patch::members(&self.change).any(|(key, _)| key != "metadata" && key != "status");
        let is_own =
            edits_body && reply.generation() == before.generation().map(|it| it.saturating_add(1));
        let generation = if is_own { reply.generation() } else { before.generation() };
        let metadata =
            json!({"generation": generation, "resourceVersion": reply.resource_version()});
        before
            .patched(&json_patch::as_stored(&self.change, before.value(), reply.value()))
            .patched(&patch::under("metadata", metadata))
    }

    /// Whether it holds nothing of a handler's: only the record, and perhaps the finalizer.
    pub fn is_for_record(&self) -> bool {
        self.part == Part::Record
    }

    /// Whether it goes to `/status`.
    pub fn to_status(&self) -> bool {
        self.part == Part::Status
    }
}

impl Planner<'_> {
    /// The annotation for `record`, unless the object has an equivalent one.
    fn record_to_write(&self, record: &Record, object: &Object) -> Option<MetadataPatch> {
        // A deletion must not wait for room that will never come.
        if object.is_deleting() && self.has_no_room() {
            return None;
        }
        let operator = &self.rules.operator;
        let (_, stored_seq) = self.memory.stored;
        let says_the_same = |stored: &str| {
            let ours = record.encode_within_limit(object.uid(), stored_seq);
            ours == stored || fingerprint(ours) == self.memory.agreed
        };
        let is_empty = record.entries.is_empty()
            && record.child_namespaces.is_none()
            && record.child_notes.is_none();
        if object.annotation(operator.record()).map_or(is_empty, says_the_same) {
            return None;
        }
        let seq = record.seq.max(stored_seq).saturating_add(1).max(self.now.0);
        let encoded = record.encode_within_limit(object.uid(), seq);
        let mut metadata = json!({"annotations": {operator.record(): encoded}});
        if kopf::prefix_on(object).is_some() {
            // Without the marker, that kopf operator would take each record for a user's edit.
            metadata["annotations"][operator.key(kopf::MARKER)] = "yes".into();
        }
        Some(MetadataPatch { metadata, seq: Some(seq) })
    }

    fn has_no_room(&self) -> bool {
        self.memory.in_flight.as_ref().is_some_and(|in_flight| in_flight.has_no_room)
    }

    /// The record, with handlers whose outcome is not yet written shown as unfinished. Otherwise a
    /// crash would lose that outcome.
    fn landed_record(&self) -> Cow<'_, Record> {
        let mut record = Cow::Borrowed(&*self.memory.record);
        for author in self.memory.pending().flat_map(Pending::authors) {
            if let Some(entry) = record.to_mut().entries.get_mut(&self.rules.handlers[author].key) {
                entry.done = false;
                entry.open.get_or_insert_default();
            }
        }
        record
    }

    /// The write that stores the record, adds or removes the finalizer, and removes `kopf`'s marks.
    /// `None` if nothing would change.
    fn record_write(
        &self,
        object: &Object,
        finalizer: Option<bool>,
        kopf: Option<&Marks>,
    ) -> Option<Write> {
        let removals = kopf.map(|marks| marks.removals(object)).unwrap_or_default();
        let removal =
            (!removals.is_empty()).then(|| json!({"metadata": {"annotations": removals}}));
        let remaining = removal.map(|removal| object.patched(&removal));
        let mut own = MetadataPatch::default();
        // The first record is sent with the finalizer, but `kept` is set only once that write
        // succeeds.
        let only_releases = finalizer == Some(false) && self.has_no_room();
        if (self.memory.kept || finalizer == Some(true)) && !only_releases {
            let base = remaining.as_ref().unwrap_or(object);
            own = self.record_to_write(&self.landed_record(), base).unwrap_or_default();
        }
        for (key, null) in removals {
            own.metadata["annotations"][key] = null;
        }
        if let Some(wanted) = finalizer {
            let is_kopfs = |entry: &str| kopf.is_some_and(|marks| marks.is_finalizer(entry));
            let stays =
                |entry: &&str| !self.rules.owns_finalizer(object, entry) && !is_kopfs(entry);
            let ours = wanted.then_some(self.rules.operator.finalizer());
            own.metadata["finalizers"] = object.finalizers().filter(stays).chain(ours).collect();
        }
        (!own.metadata.is_null()).then(|| Write {
            adopts: kopf.is_some(),
            ..Write::new(Part::Record, json!({}), own, object)
        })
    }

    /// Notes the `seq` of a write that is about to be sent, so that its record is not taken for a
    /// peer's.
    fn issue(&mut self, write: Write) -> Write {
        if let Some(seq) = write.seq {
            self.memory.record.seq = seq;
        }
        Write {
            is_json_patch: self.memory.in_flight.as_ref().is_some_and(|it| it.had_conflict),
            ..write
        }
    }

    /// Issues the [`record_write`](Self::record_write), if one is needed.
    pub(super) fn save(
        &mut self,
        object: &Object,
        finalizer: Option<bool>,
        kopf: Option<&Marks>,
    ) -> Option<Write> {
        let write = self.record_write(object, finalizer, kopf);
        self.memory.unsaved &= write.is_some();
        write.map(|write| self.issue(write))
    }

    /// Ends the back-off of a record write that is no longer needed.
    pub(super) fn drop_needless_block(&mut self, object: &Object, finalizer: Option<bool>) {
        let is_backing_off = self.block(Part::Record).is_some();
        if is_backing_off && self.record_write(object, finalizer, None).is_none() {
            self.memory.unsaved = false;
            self.unblock(Part::Record);
        }
    }

    /// Whether the record may be written now.
    pub(super) fn can_save(&self) -> bool {
        !self.is_blocked(Part::Record)
    }

    /// The write that stores a running handler's steps, or arms the sweep. `None` once it is
    /// stored, or while the step's edits cannot be written, which
    /// [`Memory::has_step_edits`](super::Memory::has_step_edits) tells.
    pub fn checkpoint(&mut self, object: &Object) -> Option<Write> {
        if !self.observe(object) || self.memory.gone {
            return None;
        }
        if self.memory.has_step_edits() {
            let write = self.deliver(object);
            if self.memory.has_step_edits() {
                return write;
            }
        }
        let has_sweep = self.rules.sweeps().any(|sweep| self.memory.known(sweep).is_some());
        let unguarded = !object.is_deleting() && !object.has_finalizer_of(&self.rules.operator);
        self.save(object, (unguarded && has_sweep).then_some(true), None)
    }

    /// While a handler runs: the next write of a daemon's edits.
    pub fn flush(&mut self, object: &Object) -> Option<Write> {
        (self.observe(object) && !self.memory.gone).then(|| self.deliver(object))?
    }

    /// `write` turned `before` into `after`.
    pub fn written(&mut self, write: &Write, before: &Object, after: &Object) {
        // The reply to a JSON patch holds others' changes too.
        self.memory.seen = Some(if write.is_json_patch { before } else { after }.version());
        self.unblock(write.part);
        if let Some(in_flight) = &mut self.memory.in_flight {
            in_flight.had_conflict = false;
            in_flight.has_no_room &= write.seq.is_none();
        }
        match write.part {
            Part::Record => self.count_record_write(before),
            _ if write.is_json_patch => {
                self.landed(write, before, &write.own_effect(before, after))
            }
            _ => self.landed(write, before, after),
        }
        let key = self.rules.operator.record();
        let sent = write.patch["metadata"]["annotations"][key].as_str();
        let finalizers = write.patch["metadata"]["finalizers"].as_array();
        let wanted = finalizers
            .map(|list| list.iter().any(|entry| entry == self.rules.operator.finalizer()));
        // The reply to the write that completes a deletion may be the state before it.
        let undone = sent.is_some_and(|sent| after.annotation(key) != Some(sent))
            || wanted.is_some_and(|wanted| wanted != self.rules.has_finalizer(after));
        self.memory.adopted |= write.adopts && !undone;
        if undone {
            self.undone(after);
        }
    }
}
