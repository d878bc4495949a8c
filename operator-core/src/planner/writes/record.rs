//! The writes of the record and of the finalizer.
//!
//! The record never says more than a crash would leave true. A handler whose changes are still in
//! the outbox is shown as unfinished, so that it would run again. Or, if its status has failed to be
//! written, that status goes into the record, and the next process writes it.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use serde_json::{Map, Value, json};

use super::rebase::Rebase;
use crate::{
    backoff::fingerprint,
    json::{self, patch},
    object::{
        Object,
        kopf::{self, KopfKeys},
    },
    planner::{
        Agenda, HandlerIndex, Planner, Write,
        attempt::size_in_record,
        memory::{Lane, StatusDelivery},
        run::{STEP_LIMIT, STEPS_LIMIT},
    },
    schema::main_name,
    status::{self, CONDITIONS, StatusPatch},
    stored::record::{self, Found, RECORD_LIMIT, Record},
};

/// The unstored results that go into a record.
#[derive(Default)]
struct Results {
    by_key: BTreeMap<String, Value>,
    bytes: usize,
}

impl Planner<'_> {
    /// The record as it should be stored now.
    pub(crate) fn record_to_store(&self) -> Cow<'_, Record> {
        self.record_beside(Cow::Borrowed(self.memory.handlers.record()), &Write::default())
    }

    /// `record` as it should be stored by the same request as `write`.
    fn record_beside<'r>(&self, mut record: Cow<'r, Record>, write: &Write) -> Cow<'r, Record> {
        let outbox = &self.memory.outbox;
        let mut results = Results::default();
        let mut unfinished = Vec::new();
        for shelved in outbox.shelf() {
            // The server has pruned or rejected this result, and would do so again after another run.
            // So the handler stays finished, even if the record has no room for all of it.
            if shelved.author.is_none_or(|author| self.rules.handlers[author].kind.is_recorded()) {
                self.add_result(
                    &mut results,
                    &shelved.key,
                    &shelved.patches(),
                    &shelved.secret_members,
                );
            }
        }
        // A write of the status that has the record in it leaves no status queued.
        if write.status.is_none() {
            for delivery in outbox.statuses() {
                if !self.add_failed_delivery(&mut results, delivery) {
                    unfinished.push(delivery.author);
                }
            }
        }
        for delivery in outbox.edits() {
            if write.edits.iter().all(|(author, _)| *author != delivery.author) {
                unfinished.push(delivery.author);
            }
        }
        if !results.by_key.is_empty() {
            record.to_mut().results = Some(Arc::new(results.by_key));
            if record.encode_within_limit(self.object.uid(), record.seq).len() > RECORD_LIMIT {
                record.to_mut().results = None;
                unfinished.extend(outbox.statuses().iter().map(|delivery| delivery.author));
            }
        }
        for author in unfinished {
            let key = &self.rules.handlers[author].key;
            if record.entries.get(key).is_some() {
                let entry = record.to_mut().entries.entry(key);
                entry.done = false;
                entry.open.get_or_insert_default();
            }
            if let Some(ticks) = record.ticks_of(key) {
                let ticks = ticks.with_last_unfinished();
                record.to_mut().set_ticks(key, Some(ticks));
            }
        }
        record
    }

    /// Whether the delivery goes into the record, as far as there is room.
    fn waits_in_record(&self, delivery: &StatusDelivery) -> bool {
        self.rules.handlers[delivery.author].kind.is_recorded()
            && self.memory.outbox.retry(Lane::Status).is_some()
    }

    /// Takes out of `change` what a later result in the record undoes. The record does not say which
    /// result came first, so its results must have the same effect in any order.
    fn drop_outdated(&self, change: &mut Value) {
        let mut alone = self.stored_status().clone();
        patch::merge(&mut alone, change);
        let target = self.target_of_merges();
        let outbox = &self.memory.outbox;
        let mut in_order = self.stored_status().clone();
        for patch in outbox.shelf().iter().flat_map(|shelved| shelved.patches()) {
            patch.apply(&mut in_order, &target);
        }
        let waiting = outbox.statuses().iter().filter(|delivery| self.waits_in_record(delivery));
        for patch in waiting.flat_map(|delivery| &delivery.patches) {
            patch.apply(&mut in_order, &target);
        }
        if let Some(Value::Object(mut later)) = patch::between(&alone, &in_order) {
            // Conditions go into the record one by one, and not as this list.
            later.remove(CONDITIONS);
            patch::drop_contradicted(change, &later.into());
        }
    }

    /// Returns whether the record now has all of the delivery, so that its author can be finished.
    fn add_failed_delivery(&self, results: &mut Results, delivery: &StatusDelivery) -> bool {
        let handler = &self.rules.handlers[delivery.author];
        if !self.waits_in_record(delivery) {
            return false;
        }
        self.add_result(results, &handler.key, &delivery.patches, &delivery.secret_members)
    }

    /// Adds each member of the status that `patches` change, within the limits that steps have.
    /// Returns whether none was left out.
    fn add_result(
        &self,
        results: &mut Results,
        key: &str,
        patches: &[StatusPatch],
        secret_members: &[String],
    ) -> bool {
        let Some(mut change) = self.status_change(None, patches) else { return true };
        self.drop_outdated(&mut change);
        let Value::Object(members) = change else { return false };
        let mut is_whole = true;
        let mut added = Map::new();
        for (member, mut value) in members {
            // The changed list has other writers' conditions too, so only the handler's are taken.
            if member == CONDITIONS {
                is_whole &=
                    !patches.iter().any(|patch| matches!(patch, StatusPatch::RemoveCondition(_)));
                value = status::conditions_set_by(patches, self.object.generation());
            }
            let size = size_in_record(&member, &value);
            let schema = self.rules.status_schema.as_ref().unwrap_or(&Value::Null);
            let is_secret =
                secret_members.iter().any(|secret| secret == main_name(schema, &member))
                    || self.rules.secrecy.touches(&["status", &member]);
            let fits = size <= STEP_LIMIT && results.bytes + size <= STEPS_LIMIT;
            if fits && !is_secret && json::is_safe_in_a_record(&value.to_string()) {
                results.bytes += size;
                added.insert(member, value);
            } else {
                is_whole = false;
            }
        }
        if !added.is_empty() {
            let known = results.by_key.entry(key.into()).or_insert_with(|| json!({}));
            let added = Value::Object(added);
            *known = patch::compose(known, &added).unwrap_or(added);
        }
        is_whole
    }

    /// Puts the annotation for `record` into `write`, unless `object` has one that says the same.
    /// Returns the patch for `metadata`, which is null if there is nothing to write.
    fn add_record(&self, write: &mut Write, record: &Record, object: &Object) -> Value {
        // A deletion must not wait for room that will never come.
        if object.is_deleting() && self.memory.outbox.has_no_room() {
            return Value::Null;
        }
        let operator = &self.rules.operator;
        let handlers = &self.memory.handlers;
        let record = record.on_wall_clock(self.skew);
        let says_the_same = match object.annotation(operator.record()) {
            Some(stored) => {
                let ours = record.encode_within_limit(object.uid(), handlers.stored_seq());
                ours == stored || handlers.is_peers_record(&ours)
            }
            None => record.is_empty(),
        };
        // A record that somebody else has put there is replaced even if it says the same. The next
        // process would distrust it, and run the update handlers for nothing.
        if says_the_same && object.foreign_writer_of_record().is_none() {
            return Value::Null;
        }
        let seq = record.seq.max(handlers.stored_seq()).saturating_add(1).max(self.now.0);
        let encoded = record.encode_within_limit(object.uid(), seq);
        write.seq = Some(seq);
        write.record_key = Some(fingerprint(record::after_seq(&encoded)));
        let mut metadata = json!({"annotations": {operator.record(): encoded}});
        if kopf::prefix_on(object).is_some() {
            // Without the marker, that kopf operator would take each record for a user's edit.
            metadata["annotations"][operator.key(kopf::MARKER)] = "yes".into();
        }
        metadata
    }

    /// The last write of a handler's edits has the record too, as it is once those edits are stored.
    pub(super) fn add_record_if_last(&self, write: &mut Write) -> Value {
        let is_last = self.memory.outbox.edits().len() == write.edits.len();
        if !is_last || !self.memory.handlers.is_record_needed() {
            return Value::Null;
        }
        let after = self.object.patched(&write.change);
        let rebase = Rebase { rules: self.rules, write, before: self.object, after: &after };
        let record = self.record_beside(Cow::Owned(rebase.preview(self.memory)), write);
        self.add_record(write, &record, self.object)
    }

    /// The write that stores `record` if there is one, adds or removes the finalizer, and removes
    /// kopf's `keys`. `None` if nothing would change.
    fn record_write(
        &self,
        record: Option<&Record>,
        finalizer: Option<bool>,
        keys: Option<&KopfKeys>,
    ) -> Option<Write> {
        let mut write = Write { change: json!({}), adopts: keys.is_some(), ..Write::default() };
        let removals = keys.map(|keys| keys.removals(self.object)).unwrap_or_default();
        let mut metadata = Value::Null;
        let only_releases = finalizer == Some(false) && self.memory.outbox.has_no_room();
        if let Some(record) = record
            && !only_releases
        {
            metadata = if removals.is_empty() {
                self.add_record(&mut write, record, self.object)
            } else {
                let remaining =
                    self.object.patched(&json!({"metadata": {"annotations": removals}}));
                self.add_record(&mut write, record, &remaining)
            };
        }
        for (key, null) in removals {
            metadata["annotations"][key] = null;
        }
        if let Some(is_wanted) = finalizer {
            let mut finalizers: Vec<_> = self.object.finalizers().collect();
            finalizers.retain(|name| {
                !self.owns_finalizer(name) && !keys.is_some_and(|keys| keys.is_finalizer(name))
            });
            if is_wanted {
                finalizers.push(self.rules.operator.finalizer());
            }
            metadata["finalizers"] = finalizers.into();
            write.record_key = Some(fingerprint((write.record_key, is_wanted)));
        }
        if metadata.is_null() { None } else { Some(self.seal(write, metadata)) }
    }

    /// The write of the record as it is, and of the finalizer.
    fn plain_record_write(
        &self,
        finalizer: Option<bool>,
        keys: Option<&KopfKeys>,
    ) -> Option<Write> {
        // The first record goes out with the finalizer. It counts as needed once it has come back.
        if self.memory.handlers.is_record_needed() || finalizer == Some(true) {
            self.record_write(Some(&self.record_to_store()), finalizer, keys)
        } else {
            self.record_write(None, finalizer, keys)
        }
    }

    pub(crate) fn adoption_write(&self, keys: &KopfKeys, finalizer: Option<bool>) -> Option<Write> {
        self.plain_record_write(finalizer, Some(keys))
    }

    /// The write which says that `handler` is about to run; `None` if the record says so already.
    pub(crate) fn intent_write(
        &self,
        handler: HandlerIndex,
        finalizer: Option<bool>,
    ) -> Option<Write> {
        let mut record = self.record_to_store().into_owned();
        self.begin_in(&mut record, &self.rules.handlers[handler], self.now);
        let write = self.record_write(Some(&record), finalizer, None)?;
        Some(Write { intent: Some((handler, self.now)), ..write })
    }

    /// Puts on the agenda the write that the record and the finalizer need, or when it can be tried.
    pub(crate) fn add_record_write(&mut self, agenda: &mut Agenda) {
        let Some(write) = self.plain_record_write(agenda.finalizer, None) else {
            if !self.memory.has_queued_changes() {
                self.memory.handlers.mark_record_stored();
            }
            self.end_back_off(Lane::Record);
            agenda.can_write_record = true;
            return;
        };
        let outbox = &self.memory.outbox;
        let brake = write.record_key.and_then(|key| self.memory.redos.engaged(key, self.now));
        let braked_until = brake.and_then(|brake| brake.until(self.now));
        if let Some(until) = outbox.blocked_until(Lane::Record, self.now).or(braked_until) {
            return agenda.wake_at(Some(until));
        }
        agenda.can_write_record = true;
        // The record goes out with the edits that wait, and in an outage would fail like them. But a
        // refusal may be for one edit alone, and must not keep other handlers' work unrecorded.
        let is_outage = outbox.retry(Lane::Edit).is_some_and(|retry| !retry.is_refusal);
        let waits_for_edits = is_outage || self.is_slowing_a_loop();
        if agenda.finalizer.is_some() || !waits_for_edits {
            agenda.record_write = Some(write);
        }
    }

    /// Whether the record on the object has results that the next process would write.
    pub fn has_results_in_stored_record(&self) -> bool {
        let Some(annotation) = self.object.annotation(self.rules.operator.record()) else {
            return false;
        };
        let found = Record::decode(annotation, self.object.uid());
        matches!(found, Found::Own(record) if record.results.is_some())
    }

    /// While a handler runs: the write that stores its steps, or where it is about to make children.
    /// `None` once the record has those.
    pub fn checkpoint(&mut self) -> Option<Write> {
        if !self.read_object() || !self.lifecycle.exists() {
            return None;
        }
        let is_unguarded =
            !self.object.is_deleting() && !self.object.has_finalizer_of(&self.rules.operator);
        let finalizer = if is_unguarded && self.has_sweep() { Some(true) } else { None };
        self.plain_record_write(finalizer, None)
    }
}
