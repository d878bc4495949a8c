//! Takes in a state of the object, and the record in its annotation.
//!
//! The first record that a process reads becomes its memory. After that the memory wins, since the
//! annotation may have been wiped or rolled back. Only a record with a higher `seq` is taken over:
//! a *peer* has written that, such as the other release in a rolling update.

use serde_json::Value;

use crate::{
    brake::Brake,
    json::digest::Digest,
    planner::{
        HandlerKind, Planner, Previous, Reason,
        memory::{Hold, Lane, Shelved, Unstored},
    },
    status,
    stored::{
        child_record::ChildRecord,
        record::{Found, Record},
    },
};

impl Planner<'_> {
    /// Reads the record from a state that a newer state replaced before the first pass. The newer
    /// state may lack the record, as after `kubectl replace`.
    pub fn recall(&mut self) {
        self.read_object();
    }

    /// Updates the memory from the object. Returns `false` if the object must be left alone.
    pub(crate) fn read_object(&mut self) -> bool {
        if self.memory.sighting.see(self.object.version()) {
            self.note_outside_cause();
            self.warn_of_a_rival();
            for lane in [Lane::Status, Lane::Edit, Lane::Record] {
                self.memory.outbox.cut_short(lane);
            }
        }
        if !self.load_record() {
            return false;
        }
        self.settle_unanswered_writes();
        true
    }

    /// Returns `false` if the record is in a later release's format.
    fn load_record(&mut self) -> bool {
        let is_first_sight = self.memory.handlers.is_unread();
        if is_first_sight && let Some(key) = self.rules.key.name() {
            self.memory.handlers.record_mut().key = Some(key.into());
        }
        if let Some(annotation) = self.object.annotation(self.rules.operator.record())
            && !self.memory.handlers.has_decoded(annotation)
        {
            let found = Record::decode(annotation, self.object.uid());
            let seq = if let Found::Own(record) = &found { record.seq } else { 0 };
            match found {
                Found::Own(record) => self.load_own(record.on_steady_clock(self.skew)),
                Found::Newer(format) => {
                    let message = format!(
                        "its record has format {format}, from a later release; run that release again"
                    );
                    self.hold(Hold::RecordTooNew, None, message);
                    return false;
                }
                Found::Copied(uid) if is_first_sight => self.load_copy(annotation, uid),
                Found::Unreadable if is_first_sight => {
                    let key = self.rules.operator.record();
                    let message = format!("{key} is not a record; treating the object as new");
                    self.notify(Reason::RecordUnreadable, None, message);
                }
                // The memory wins, and the next write of the record replaces this annotation.
                Found::Copied(_) | Found::Unreadable => {}
            }
            self.memory.handlers.note_decoded(annotation, seq);
        }
        self.memory.handlers.mark_read();
        true
    }

    /// The object is a copy or a restore of the object `uid`. It is new to the handlers, but its
    /// children may have been restored with it.
    fn load_copy(&mut self, annotation: &str, uid: String) {
        let record = self.memory.handlers.record_mut();
        if let Found::Own(original) = Record::decode(annotation, &uid) {
            record.child_namespaces = original.child_namespaces;
            record.child_notes = original.child_notes.map(|notes| notes.after_restore().into());
        }
        record.copied_from = Some(uid);
    }

    fn load_own(&mut self, mut record: Record) {
        let asks_for_retry = record.retry.take().is_some();
        // A record that carries only that request is no reason to begin keeping a record.
        let is_needed = !asks_for_retry || !record.is_empty();
        self.memory.notices.clear_hold(Hold::RecordTooNew);
        if self.memory.handlers.is_unread() {
            self.adopt(record);
            self.doubt_a_foreign_record();
        } else if record.seq > self.memory.handlers.record().seq {
            self.adopt_from_a_peer(record);
        }
        if is_needed {
            self.memory.handlers.need_record();
        }
        if asks_for_retry {
            self.memory.handlers.retry_all();
            self.memory.handlers.record_mut().change_children(ChildRecord::retry);
            self.memory.outbox.release_shelf();
            self.memory.redos.release_all();
        }
    }

    /// While the operator was down, somebody applied a saved copy of the object, with the old spec
    /// and the old record. The two agree, and yet the handlers have last seen another spec.
    fn doubt_a_foreign_record(&mut self) {
        let Some(writer) = self.object.foreign_writer_of_record() else { return };
        let mut is_in_doubt = false;
        for handler in self.rules.of_kind(HandlerKind::needs_intent) {
            let Some(entry) = self.memory.handlers.record_mut().entries.get_mut(&handler.key)
            else {
                continue;
            };
            // A change that the record shows is handled as such, with its `old` filter.
            if entry.open.is_some() || entry.digest != Some(self.rules.input(handler, self.object))
            {
                continue;
            }
            // No input has this digest. So the handler runs, and its `Diff` has no old values.
            entry.digest = Some(Digest::default());
            entry.old = None;
            is_in_doubt = true;
        }
        if is_in_doubt {
            let message = format!(
                "its record was written by {writer:?}, and may be out of date; its update and field \
                 handlers run once"
            );
            self.notify(Reason::RecordDistrusted, None, message);
        }
    }

    fn adopt_from_a_peer(&mut self, mut record: Record) {
        // The peer may have retired a handler and dropped its entry, or not have seen it finish.
        let runs_once = |kind: &_| matches!(kind, HandlerKind::Create | HandlerKind::Delete { .. });
        for handler in self.rules.of_kind(runs_once) {
            let may_be_missed =
                self.object.is_deleting() || record.entries.get(&handler.key).is_none();
            if self.memory.handlers.is_done(handler) && may_be_missed {
                record.entries.entry(&handler.key).done = true;
            }
        }
        self.memory.finalizer.note_peer_is_alive();
        let results = record.results.clone();
        self.adopt(record);
        self.drop_retired_entries();
        // An earlier release drops the unstored results, and those must be written again.
        let adapted = Record { results, ..self.memory.handlers.record().clone() };
        let adapted = adapted.on_wall_clock(self.skew);
        self.memory
            .handlers
            .accept_peers_record(&adapted.encode_within_limit(self.object.uid(), adapted.seq));
    }

    /// Takes the annotation to say the same as the memory, so that it is not rewritten.
    pub(super) fn accept_stored_record(&mut self) {
        let record = self.record_to_store();
        let encoded =
            record.on_wall_clock(self.skew).encode_within_limit(self.object.uid(), record.seq);
        self.memory.handlers.accept_peers_record(&encoded);
    }

    /// Adapts a stored record to this release, and makes it the memory.
    fn adopt(&mut self, mut record: Record) {
        self.follow_changed_fields(&mut record);
        self.follow_digest_key(&mut record);
        self.adapt_previous_states(&mut record);
        self.shelve_results_of(&mut record);
        // A peer of an earlier release drops the members that it does not know.
        let known = self.memory.handlers.record();
        record.child_namespaces =
            record.child_namespaces.or_else(|| known.child_namespaces.clone());
        record.child_notes = record.child_notes.or_else(|| known.child_notes.clone());
        record.conditions = record.conditions.or_else(|| known.conditions.clone());
        record.kept = record.kept.or_else(|| known.kept.clone());
        record.ticks = record.ticks.or_else(|| known.ticks.clone());
        self.forget_timers_that_differ_from(&record);
        self.memory.handlers.set_may_be_of_another_version(record.version != self.rules.version);
        *self.memory.handlers.record_mut() = record;
    }

    /// A release may add or drop a handler's `Diff`, or declare a field `sensitive`. The entries of
    /// retired handlers go too, but those that a new handler may inherit from go only later.
    fn adapt_previous_states(&self, record: &mut Record) {
        let rules = self.rules;
        record.entries.retain(|key, entry| {
            entry.old.take_if(|old| old.exposes(&rules.secrecy));
            let Some(handler) = rules.by_key(key) else {
                return !self.is_retired(key)
                    || (entry.digest.is_some() && !self.lifecycle.is_deleted());
            };
            if handler.previous == Previous::Nothing {
                entry.old = None;
            } else if entry.old.is_none()
                && entry.open.is_none()
                && entry.digest == Some(rules.input(handler, self.object))
            {
                entry.old = rules.snapshot(handler, self.object);
            }
            true
        });
    }

    /// Moves the results that an earlier process could not get stored into the outbox.
    fn shelve_results_of(&mut self, record: &mut Record) {
        let Some(results) = record.results.take() else { return };
        let is_saved_copy = self.object.foreign_writer_of_record().is_some();
        let stored = self.object.part("status").unwrap_or(&Value::Null);
        for (key, result) in results.iter() {
            let Some(mut members) = result.as_object().cloned() else { continue };
            if self.memory.outbox.shelved(key, false).is_some() {
                continue;
            }
            // A saved copy of the object may be old, and the status may have newer values by now.
            if is_saved_copy {
                members.retain(|member, _| stored[member].is_null());
            }
            let (status, conditions) =
                status::from_record(members.into(), self.skew.to_wall(self.now));
            self.memory.outbox.shelve(Shelved {
                key: key.as_str().into(),
                author: self.rules.index_of(key),
                is_owned: false,
                status,
                conditions,
                secret_members: Vec::new(),
                cause: Unstored::Untried,
                brake: Brake::default(),
            });
        }
    }
}
