//! The writes of a handler's changes to the object outside its status.

use serde_json::{Value, json};

use crate::{
    json::patch,
    planner::{HandlerIndex, Planner, Write, memory::Lane},
};

impl Planner<'_> {
    /// The least merge patch that has the effect of `patches` on the object; `None` if they change
    /// nothing. Of `metadata`, a handler can change only labels, annotations and owner references.
    pub(super) fn edit_change<'e>(
        &self,
        patches: impl IntoIterator<Item = &'e Value>,
    ) -> Option<Value> {
        let stored = self.object.value();
        let mut wanted = stored.clone();
        for edit in patches {
            patch::merge(&mut wanted, edit);
        }
        let edited = std::mem::replace(&mut wanted["metadata"], stored["metadata"].clone());
        let record = self.rules.operator.record();
        for key in ["labels", "annotations"] {
            // A null removes them all.
            let mut map = edited[key].as_object().cloned().unwrap_or_default();
            if key == "annotations" {
                map.remove(record);
                if let Some(annotation) = self.object.annotation(record) {
                    map.insert(record.into(), annotation.into());
                }
            }
            if !map.is_empty() || wanted["metadata"].get(key).is_some() {
                wanted["metadata"][key] = map.into();
            }
        }
        patch::merge(
            &mut wanted["metadata"],
            &json!({"ownerReferences": edited["ownerReferences"]}),
        );
        patch::between(stored, &wanted)
    }

    /// Drops the queued edits that would change nothing, or that the server is known not to keep.
    pub(super) fn drop_needless_edits(&mut self) {
        let mut needless = Vec::new();
        for delivery in self.memory.outbox.edits() {
            let change = self.edit_change(&delivery.patches);
            if change.as_ref().is_none_or(|change| self.is_edit_not_kept(change)) {
                needless.push((delivery.author, change));
            }
        }
        for (author, change) in needless {
            self.memory.outbox.take_edit(author);
            if let Some(change) = change {
                let stored = self.object.value();
                self.note_unchanged_field(author, &change, stored, stored);
            }
        }
        if self.memory.outbox.edits().is_empty() {
            self.end_back_off(Lane::Edit);
        }
    }

    fn is_edit_not_kept(&self, change: &Value) -> bool {
        let redos = &self.memory.redos;
        redos.has_altered()
            && redos.engaged(self.altered_key_of(change, self.object.value()), self.now).is_some()
    }

    /// The patch of each queued edit, apart from those that a rival keeps undoing and that must wait.
    pub(super) fn sendable_edits(&self) -> Vec<(HandlerIndex, Value)> {
        let mut sendable = Vec::new();
        for delivery in self.memory.outbox.edits() {
            if let Some(change) = self.edit_change(&delivery.patches)
                && self.memory.redos.engaged(self.key_of(&change), self.now).is_none()
            {
                sendable.push((delivery.author, change));
            }
        }
        sendable
    }

    pub(super) fn next_edit_write(&self) -> Option<Write> {
        let outbox = &self.memory.outbox;
        if outbox.blocked_until(Lane::Edit, self.now).is_some() {
            return None;
        }
        let mut edits = self.sendable_edits();
        // Admission may accept a refused edit together with another handler's newer edit.
        let was_refused = outbox.retry(Lane::Edit).is_some_and(|retry| retry.is_refusal);
        if !was_refused || outbox.is_one_by_one() {
            edits.truncate(1);
        }
        if edits.is_empty() {
            return None;
        }
        let mut write = Write { change: json!({}), ..Write::default() };
        self.add_edits(&mut write, edits);
        let metadata = self.add_record_if_last(&mut write);
        Some(self.seal(write, metadata))
    }

    pub(super) fn add_edits(&self, write: &mut Write, edits: Vec<(HandlerIndex, Value)>) {
        let change = match &edits[..] {
            [(_, only)] => Some(only.clone()),
            several => self.edit_change(several.iter().map(|(_, change)| change)),
        };
        if let Some(Value::Object(members)) = change {
            for (key, member) in members {
                write.change[key] = member;
            }
        }
        write.edits = edits;
    }
}
