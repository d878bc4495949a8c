//! What follows when the API server has accepted a write.
//!
//! To accept is not to store: the server prunes the fields that the CRD lacks and adds defaults, and
//! a mutating webhook can change anything. So the reply is compared with what was sent.

use serde_json::{Map, Value};

use super::rebase::Rebase;
use crate::{
    backoff::Backoff,
    brake::Brake,
    json::patch,
    object::Object,
    planner::{
        HandlerIndex, HandlerKind, Planner, Reason, Write,
        memory::{Footprint, Lane, Shelved, Subject, Unstored},
        write::{Derived, SentStatus},
    },
    status::{CONDITIONS, Patch, StatusPatch},
    syntax::path::FieldPath,
};

/// The most pruned fields that one message names.
const MOST_NAMED: usize = 20;

fn names_of(fields: &[FieldPath]) -> Vec<String> {
    fields.iter().take(MOST_NAMED).map(ToString::to_string).collect()
}

impl Planner<'_> {
    /// [`Self::object`] is the reply.
    pub(crate) fn on_written(&mut self, write: &Write, before: &Object) {
        // The reply to a JSON patch also has what others have written meanwhile, and that is news.
        let known = if write.is_json_patch { before } else { self.object };
        self.memory.sighting.know(known.version());
        self.memory.outbox.note_success(write);
        if write.is_for_record() {
            self.end_back_off(Lane::Record);
        } else if write.is_json_patch {
            self.on_changes_stored(write, before, &write.own_effect(before, self.object));
        } else {
            self.on_changes_stored(write, before, self.object);
        }
        self.on_record_stored(write);
    }

    /// A write got no answer. If a newer state has its changes, the write was stored after all, and
    /// those changes must not pass for somebody else's.
    pub(crate) fn settle_unanswered_writes(&mut self) {
        for (write, before) in self.memory.outbox.take_unanswered(self.object.version()) {
            if self.object.effect_of(&write.change).is_none() {
                let after = before.patched(&write.change);
                Rebase { rules: self.rules, write: &write, before: &before, after: &after }
                    .apply(self.memory);
                self.update_kept_fields(&write, &before);
            }
        }
    }

    /// `after` is what this write alone has made of `before`.
    fn on_changes_stored(&mut self, write: &Write, before: &Object, after: &Object) {
        Rebase { rules: self.rules, write, before, after }.apply(self.memory);
        let is_as_sent = after.effect_of(&write.change).is_none();
        if !is_as_sent {
            self.report_pruned(write, after);
        }
        if write.changes_status() {
            self.end_back_off(Lane::Status);
        }
        self.update_kept_fields(write, before);
        if let Some(sent) = &write.status {
            self.on_status_stored(sent, write.owner.is_some(), before, after, is_as_sent);
        }
        if let Some(wanted) = &write.conditions {
            self.on_conditions_stored(wanted, before, after, is_as_sent);
        }
        for (author, change) in &write.edits {
            self.on_edit_stored(*author, change, before, after);
        }
        if after.version() == before.version() {
            return;
        }
        for author in write.authors() {
            self.count_towards_a_loop(author);
            if matches!(self.rules.handlers[author].kind, HandlerKind::Event) {
                self.memory.outbox.note_event_write(author, after.version());
            }
        }
    }

    fn update_kept_fields(&mut self, write: &Write, before: &Object) {
        if let (Some(sent), Some(name)) = (&write.status, &write.owner) {
            self.release_changed_fields(&sent.change);
            self.keep_rest_of_atomic_maps(name, &sent.change, before);
        }
    }

    fn on_status_stored(
        &mut self,
        sent: &SentStatus,
        is_owned: bool,
        before: &Object,
        after: &Object,
        is_as_sent: bool,
    ) {
        let stored = after.part("status").unwrap_or(&Value::Null);
        let rest = if is_as_sent { None } else { patch::effective(stored, &sent.change) };
        let lost = rest.as_ref().and_then(|rest| self.pruned_members(rest, stored));
        match (lost, rest) {
            (Some((lost, names)), _) => {
                return self.shelve_sent(sent, is_owned, lost, Unstored::Pruned(names));
            }
            (None, Some(rest)) => {
                if let Some(author) = sent.author {
                    self.note_unchanged_field(
                        author,
                        &rest,
                        before.part("status").unwrap_or(&Value::Null),
                        stored,
                    );
                }
                let key = self.altered_key_of(&rest, stored);
                self.memory.redos.note_altered(
                    Footprint::of(&sent.change),
                    key,
                    self.now,
                    after.uid(),
                );
            }
            (None, None) => self.note_stored(
                Subject::Status,
                Footprint::of(&sent.change),
                self.key_of(&sent.change),
            ),
        }
        match &sent.shelved_under {
            Some(key) => drop(self.memory.outbox.take_shelved(key, is_owned)),
            None => self.finish_queued_status(),
        }
    }

    /// The members of the merge patch `rest` that have a field which `stored` lacks, and the names
    /// of those fields. A condition is no data that could be lost, and does not count.
    fn pruned_members(&self, rest: &Value, stored: &Value) -> Option<(Value, String)> {
        let mut fields = patch::pruned(rest, stored, self.rules.is_custom);
        fields.retain(|field| field.keys().first().is_some_and(|member| member != CONDITIONS));
        let mut lost = Map::new();
        for member in fields.iter().filter_map(|field| field.keys().first()) {
            lost.insert(member.clone(), rest[member].clone());
        }
        let names: Vec<_> = names_of(&fields).iter().map(|name| format!("status.{name}")).collect();
        Some((patch::non_empty(lost)?, names.join(", ")))
    }

    /// The server has not kept `unstored`, which is all or part of `sent`. The next try waits longer
    /// than the last did.
    pub(super) fn shelve_sent(
        &mut self,
        sent: &SentStatus,
        is_owned: bool,
        mut unstored: Value,
        cause: Unstored,
    ) {
        let queued_key = sent.author.map(|author| &self.rules.handlers[author].key);
        let Some(key) = sent.shelved_under.as_ref().or(queued_key) else { return };
        let earlier = self.memory.outbox.shelved(key, is_owned);
        let mut brake = earlier.map_or(Brake::default(), |shelved| shelved.brake);
        brake.count_refusal(self.now, Backoff::HANDLER, self.object.uid());
        if sent.shelved_under.is_none() {
            return self.shelve_queued_status(unstored, cause, brake);
        }
        let Some(mut earlier) = self.memory.outbox.take_shelved(key, is_owned) else { return };
        if unstored.as_object_mut().and_then(|members| members.remove(CONDITIONS)).is_none() {
            earlier.conditions.clear();
        }
        self.memory.outbox.shelve(Shelved { status: unstored, cause, brake, ..earlier });
    }

    fn on_conditions_stored(
        &mut self,
        wanted: &Derived,
        before: &Object,
        after: &Object,
        is_as_sent: bool,
    ) {
        self.memory.conditions.note_written();
        let is_for_older_generation = wanted.patches.iter().any(|patch| {
            matches!(patch, StatusPatch::SetCondition(set) if set.generation != before.generation())
        });
        if !self.status_subresource && !is_for_older_generation {
            let content = self.content_fingerprint(after);
            self.memory.conditions.describe(content);
        }
        // With the subresource, the reply shows whether the conditions are as wanted. Without it, the
        // write has raised their generations, so only a comparison with the patch can tell.
        let is_altered =
            !is_as_sent && (!self.status_subresource || self.differs(&wanted.patches, after));
        // Without the subresource, the key has no generation, so a move to a new one is no redo.
        let may_be_a_redo =
            self.status_subresource || self.differs_in_content(&wanted.patches, before);
        if is_altered {
            let key = self.altered_key_of_conditions(wanted, after);
            self.memory.redos.note_altered(Footprint::CONDITIONS, key, self.now, after.uid());
        } else if may_be_a_redo {
            self.note_stored(
                Subject::Conditions,
                Footprint::CONDITIONS,
                self.key_of_conditions(wanted, before, after),
            );
        }
    }

    fn on_edit_stored(
        &mut self,
        author: HandlerIndex,
        change: &Value,
        before: &Object,
        after: &Object,
    ) {
        self.end_back_off(Lane::Edit);
        match after.effect_of(change) {
            Some(rest) => {
                self.note_unchanged_field(author, &rest, before.value(), after.value());
                let key = self.altered_key_of(&rest, after.value());
                self.memory.redos.note_altered(Footprint::of(change), key, self.now, after.uid());
            }
            None => self.note_stored(Subject::Edit, Footprint::of(change), self.key_of(change)),
        }
        let Some(delivery) = self.memory.outbox.take_edit(author) else { return };
        // The handler's own edit has raised the generation, so the handler has observed that too.
        if self.status_subresource && after.generation() != before.generation() {
            let mut conditions = delivery.conditions;
            conditions.retain(|patch| {
                matches!(patch, StatusPatch::SetCondition(set) if set.generation == before.generation())
            });
            let patches: Vec<_> = conditions.into_iter().map(Patch::Status).collect();
            self.enqueue(author, patches.into(), after.generation());
        }
    }

    fn on_record_stored(&mut self, write: &Write) {
        let operator = &self.rules.operator;
        let sent = &write.patch["metadata"];
        let is_record_lost = sent["annotations"][operator.record()]
            .as_str()
            .is_some_and(|sent| self.object.annotation(operator.record()) != Some(sent));
        let is_finalizer_lost = sent["finalizers"].as_array().is_some_and(|sent| {
            sent.iter().any(|name| name == operator.finalizer()) != self.has_finalizer()
        });
        if is_record_lost || is_finalizer_lost {
            return self.on_record_taken_out();
        }
        if write.adopts {
            self.memory.finalizer.note_adopted();
        }
        if let Some(key) = write.record_key {
            self.note_stored(Subject::Record, Footprint::RECORD, key);
        }
    }

    fn note_stored(&mut self, subject: Subject, footprint: Footprint, key: u64) {
        self.memory.redos.note_stored(subject, footprint, key, self.now, self.object.uid());
    }

    /// Somebody has changed the object again since a write has been redone too often. The warning
    /// comes now, while that change is on the object and its `managedFields` can name the rival.
    pub(crate) fn warn_of_a_rival(&mut self) {
        let Some(subject) = self.memory.redos.take_warning() else { return };
        let (reason, what) = match subject {
            Subject::Status => (Reason::Contested, "its status"),
            Subject::Edit => (Reason::Contested, "a handler's edit"),
            Subject::Conditions => (Reason::Contested, "its condition"),
            Subject::Record => (Reason::RecordContested, "its record or finalizer"),
        };
        let message = format!(
            "{what} keeps being undone, so it is written less often; look for another release of \
             this operator, or a tool that resets the object"
        );
        self.notify(reason, None, message);
    }

    /// Names each field that the server did not store, once.
    fn report_pruned(&mut self, write: &Write, after: &Object) {
        let mut names =
            names_of(&patch::pruned(&write.change, after.value(), self.rules.is_custom));
        names.retain(|name| self.memory.notices.is_first(Reason::FieldsDropped, name));
        if !names.is_empty() {
            let message = format!(
                "the server dropped {}; add that to the schema, or leave it out",
                names.join(", ")
            );
            self.notify(Reason::FieldsDropped, write.authors().next(), message);
        }
    }
}
