//! Reads the stored record into [`Memory`](super::Memory), and adapts it to the current handlers.

use super::{
    Handler, HandlerKind, Planner, Previous, Severity,
    loops::SLOWED,
    state::{Hold, LoopDetector},
};
use crate::{
    backoff::fingerprint,
    object::Object,
    stored::child_record::ChildRecord,
    stored::record::{self, Entry, Found, Progress, Record},
};

/// An entry for another key than `key`, which it had.
fn moved(entry: &Entry, key: &str) -> Entry {
    let mut entry = entry.clone();
    if let Some(open) = &mut entry.open {
        open.key.get_or_insert_with(|| key.into());
    }
    entry
}

impl Planner<'_> {
    /// Reads the record from a state that was superseded before its pass, since the newer one may
    /// lack it.
    pub fn recall(&mut self, earlier: &Object) {
        self.observe(earlier);
    }

    /// Updates memory from a state of the object. Returns `false` if the object must be left alone.
    pub(super) fn observe(&mut self, object: &Object) -> bool {
        self.note_version(object);
        self.load_record(object)
    }

    /// A version that we did not write is an external change: it resets loop detection and cuts
    /// back-offs.
    fn note_version(&mut self, object: &Object) {
        let before = self.memory.seen.replace(object.version());
        let is_foreign = before != Some(object.version());
        if is_foreign {
            self.memory.has_changed |= before.is_some();
            self.memory.loops = LoopDetector::default();
            self.memory.resolve(SLOWED);
        }
        let Some(in_flight) = &mut self.memory.in_flight else { return };
        for block in
            [&mut in_flight.outcome_block, &mut in_flight.record_block].into_iter().flatten()
        {
            if is_foreign {
                block.object_changed();
            }
            block.expire(self.now);
        }
    }

    /// Returns `false` if the record is in a later release's format.
    fn load_record(&mut self, object: &Object) -> bool {
        let first_sight = !self.memory.loaded;
        if let Some(key) = self.rules.key.name().filter(|_| first_sight) {
            self.memory.record.key = Some(key.into());
        }
        let annotation = object.annotation(self.rules.operator.record());
        if let Some(annotation) =
            annotation.filter(|text| fingerprint(text) != self.memory.stored.0)
        {
            let mut seq = 0;
            match Record::decode(annotation, object.uid()) {
                Found::Own(record) => {
                    seq = record.seq;
                    self.load_own(record, object);
                }
                Found::Newer(format) => {
                    let message = format!(
                        "its record has format {format}, from a later release; run that release \
                         again"
                    );
                    self.set_hold(Hold::RecordTooNew, None, message);
                    return false;
                }
                Found::Copied(uid) if first_sight => {
                    if let Found::Own(original) = Record::decode(annotation, &uid) {
                        self.memory.record.child_namespaces = original.child_namespaces;
                        let notes = original.child_notes.map(|notes| notes.after_restore().into());
                        self.memory.record.child_notes = notes;
                    }
                    self.memory.record.copied_from = Some(uid);
                }
                Found::Unreadable if first_sight => {
                    let key = self.rules.operator.record();
                    let message = format!("{key} is not a record; treating the object as new");
                    self.notify(Severity::Warning, "RecordUnreadable", None, message);
                }
                Found::Copied(_) | Found::Unreadable => {}
            }
            self.memory.stored = (fingerprint(annotation), seq);
        }
        self.memory.loaded = true;
        true
    }

    fn load_own(&mut self, mut record: Record, object: &Object) {
        let retry = record.retry.take().is_some();
        // A record that only carries the `retry` request is no reason to start keeping one.
        self.memory.kept |= !retry || !record.entries.is_empty() || record.child_notes.is_some();
        self.memory.clear_hold(Hold::RecordTooNew);
        if !self.memory.loaded {
            self.adopt(record, object);
        } else if record.seq > self.memory.record.seq {
            // Another process wrote it, as in a rolling update. The two must not keep overwriting
            // each other.
            self.adopt_from_a_peer(record, object);
        }
        if retry {
            self.memory.rearm();
            self.memory.record.change_children(ChildRecord::forget_missing);
        }
    }

    /// Keeps finished create and delete handlers done, since the peer may have retired them and
    /// dropped their entries, or may not have seen them finish.
    fn adopt_from_a_peer(&mut self, mut record: Record, object: &Object) {
        for handler in self
            .rules
            .of_kind(|kind| matches!(kind, HandlerKind::Create | HandlerKind::Delete { .. }))
        {
            let is_done = self.memory.known(handler).is_some_and(|entry| entry.done);
            if is_done && (object.is_deleting() || record.entries.get(&handler.key).is_none()) {
                record.entries.entry(&handler.key).done = true;
            }
        }
        // That is a sign of life.
        if let Some(in_flight) = &mut self.memory.in_flight {
            in_flight.awaits_peer_since = None;
        }
        self.adopt(record, object);
        self.agree(object);
    }

    /// Takes the stored record for equivalent to the one in memory.
    pub(super) fn agree(&mut self, object: &Object) {
        let adopted = &self.memory.record;
        self.memory.agreed = fingerprint(adopted.encode_within_limit(object.uid(), adopted.seq));
    }

    /// Adapts a stored record to the current handlers and digest key.
    fn adopt(&mut self, mut record: Record, object: &Object) {
        let rules = self.rules;
        let rekeyed = record.key.as_deref() != rules.key.name();
        record.key = rules.key.name().map(str::to_owned);
        self.follow_fields(&mut record);
        record.entries.retain(|key, entry| {
            entry.old.take_if(|old| old.exposes(&rules.secrecy));
            let Some(handler) = rules.by_key(key) else {
                let retired = rules.retired.iter().any(|retired| record::names(retired, key));
                return !(retired || (rekeyed && entry.digest.is_some()));
            };
            let input = || rules.input(handler, object);
            if rekeyed {
                entry.digest = entry.digest.map(|_| input());
                entry.old.take_if(|old| entry.open.is_none() || old.whole().is_none());
                if let Some(open) = &mut entry.open {
                    open.input = open.input.map(|_| input());
                }
            }
            if handler.previous == Previous::Nothing {
                entry.old = None;
            } else if entry.old.is_none() && entry.open.is_none() && entry.digest == Some(input()) {
                entry.old = rules.snapshot(handler, object);
            }
            true
        });
        self.memory.must_check_version = record.version != rules.version;
        // A peer of an earlier release drops these members.
        if record.child_namespaces.is_none() {
            record.child_namespaces.clone_from(&self.memory.record.child_namespaces);
        }
        if record.child_notes.is_none() {
            record.child_notes.clone_from(&self.memory.record.child_notes);
        }
        *self.memory.record = record;
    }

    /// A handler that runs once is the same handler when it gains, loses or changes its `field`.
    fn follow_fields(&self, record: &mut Record) {
        let runs_once = |kind: &HandlerKind| {
            matches!(
                kind,
                HandlerKind::Create | HandlerKind::Delete { .. } | HandlerKind::Finally(_)
            )
        };
        let mut followed = Vec::new();
        for handler in self.rules.of_kind(runs_once) {
            if let Some((key, entry)) = self.rules.predecessor(handler, &record.entries) {
                // The release before this one may still look for a finished create under its own
                // key.
                followed.extend((!entry.done).then(|| key.to_owned()));
                *record.entries.entry(&handler.key) = moved(entry, key);
            }
        }
        record.entries.retain(|key, _| followed.iter().all(|followed| followed != key));
    }

    /// An update handler whose `field` is new still gets a change that it had yet to handle.
    pub(super) fn inherit_change(&mut self, handler: &Handler, object: &Object) {
        let Some((before, entry)) =
            self.as_it_was(handler).filter(|_| matches!(handler.kind, HandlerKind::Update))
        else {
            return;
        };
        let (was, is) = (self.rules.input(&before, object), self.rules.input(handler, object));
        if entry.open.is_some() || entry.digest != Some(was) {
            // Attempts on the same input go on, with their steps and their idempotency key.
            let open = moved(&entry, &before.key).open.filter(|open| open.input == Some(was));
            let open = open.map(|open| Progress { input: Some(is), ..*open }).unwrap_or_default();
            *self.memory.entry(handler) =
                Entry { digest: entry.digest, open: Some(open.into()), ..Entry::default() };
            self.memory.record.entries.remove(&before.key);
        }
    }

    /// For an update or field handler that the record lacks: the same function with its earlier
    /// `field`, and its entry.
    pub(super) fn as_it_was(&self, handler: &Handler) -> Option<(Handler, Entry)> {
        let entries = &self.memory.record.entries;
        let (key, entry) =
            self.rules.predecessor(handler, entries).filter(|_| handler.kind.needs_intent())?;
        let fields = record::split_field(key).1.into_iter().flat_map(|fields| fields.split(", "));
        let field: Vec<_> = fields.map(str::parse).collect::<Result<_, _>>().ok()?;
        Some((Handler::new(&handler.name, handler.kind.clone(), field), entry.clone()))
    }

    /// A create handler that the record names and the operator no longer has.
    pub(super) fn vanished_create(&self) -> Option<&str> {
        let mut keys = self.memory.record.entries.iter().map(|(key, _)| key);
        keys.find(|key| {
            record::cause_in(key) == HandlerKind::Create.word()
                && !self.rules.has_with_any_field(key)
        })
    }
}
