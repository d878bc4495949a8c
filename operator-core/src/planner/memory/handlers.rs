//! Each handler's progress, and how much of that the record on the object has.
//!
//! Create, update, field and delete handlers are *recorded*: their entries are in the record, which
//! outlasts the process. The entries of all other handlers are only here. A timer may have its
//! ticks in the record too.

use std::sync::Arc;

use super::lean::{Lean, idle};
use crate::{
    backoff::fingerprint,
    planner::Handler,
    stored::{
        record::{Entries, Entry, Progress, Record},
        ticks::Ticks,
    },
};

idle!(Record);

/// How the record in memory relates to the annotation on the object.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Storage {
    /// No state of the object has been read. The first leads to `Unneeded`, or to `Needed` if the
    /// object has a record.
    #[default]
    Unread,
    /// No recorded handler has matched the object, so no record is written. An object of another
    /// installation stays in this state. A handler that matches leads to `Needed`.
    Unneeded,
    /// The annotation should say what the memory says. It may lack an entry that can wait for the
    /// next write. A handler that finishes leads to `Behind`.
    Needed,
    /// The annotation lacks finished work, so it is written before the next handler starts. Once
    /// the annotation is seen to say the same, the state is `Needed` again.
    Behind,
}

#[derive(Debug, Default)]
pub(crate) struct Handlers {
    record: Lean<Record>,
    unrecorded: Entries,
    storage: Storage,
    /// The fingerprint of the annotation that was last decoded.
    stored_fingerprint: u64,
    /// The `seq` in that annotation.
    stored_seq: u64,
    /// The fingerprint of another process's record, as it reads once it is adapted to our handlers;
    /// zero if there is none. It counts as stored, or two releases would keep rewriting each other.
    peers_fingerprint: u64,
    /// The record's digests may be of another API version than the handlers'.
    may_be_of_another_version: bool,
}

impl Handlers {
    pub(crate) fn record(&self) -> &Record {
        &self.record
    }

    pub(crate) fn record_mut(&mut self) -> &mut Record {
        &mut self.record
    }

    pub(crate) fn get(&self, handler: &Handler) -> Option<&Entry> {
        let entries =
            if handler.kind.is_recorded() { &self.record.entries } else { &self.unrecorded };
        entries.get(&handler.key)
    }

    pub(crate) fn has(&self, handler: &Handler) -> bool {
        self.get(handler).is_some()
    }

    pub(crate) fn is_done(&self, handler: &Handler) -> bool {
        self.get(handler).is_some_and(|entry| entry.done)
    }

    /// The entries among which `handler` has its own, or would have.
    pub(crate) fn entries_for(&mut self, handler: &Handler) -> &mut Entries {
        if handler.kind.is_recorded() { &mut self.record.entries } else { &mut self.unrecorded }
    }

    /// The handler's entry, which is made if there is none.
    pub(crate) fn entry(&mut self, handler: &Handler) -> &mut Entry {
        self.entries_for(handler).entry(&handler.key)
    }

    pub(crate) fn remove(&mut self, handler: &Handler) {
        if self.has(handler) {
            self.entries_for(handler).remove(&handler.key);
        }
    }

    /// The handler's unfinished change, if it has one.
    pub(crate) fn progress(&self, handler: &Handler) -> Option<&Progress> {
        self.get(handler)?.open.as_deref()
    }

    /// The handler's unfinished change, which is opened if it has none.
    pub(crate) fn open(&mut self, handler: &Handler) -> &mut Progress {
        self.entry(handler).open.get_or_insert_default()
    }

    pub(crate) fn forget_unrecorded(&mut self) {
        self.unrecorded = Entries::default();
    }

    /// For the command `retry`: each handler that has failed or waits begins its attempts afresh.
    pub(crate) fn retry_all(&mut self) {
        for entry in self.record.entries.values_mut().chain(self.unrecorded.values_mut()) {
            if let Some(open) = &mut entry.open
                && open.error.is_some()
            {
                open.restart();
                // A timer's `wake` is the tick that is to be tried again.
                if entry.schedule.is_none() {
                    entry.wake = None;
                }
            }
        }
        if let Some(ticks) = &mut self.record.ticks {
            Arc::make_mut(ticks).values_mut().for_each(Ticks::retry);
        }
        // The request must be taken out of the annotation, whoever wrote the rest.
        self.peers_fingerprint = 0;
    }

    pub(crate) fn is_unread(&self) -> bool {
        self.storage == Storage::Unread
    }

    pub(crate) fn is_record_needed(&self) -> bool {
        matches!(self.storage, Storage::Needed | Storage::Behind)
    }

    pub(crate) fn is_record_behind(&self) -> bool {
        self.storage == Storage::Behind
    }

    pub(crate) fn mark_read(&mut self) {
        if self.storage == Storage::Unread {
            self.storage = Storage::Unneeded;
        }
    }

    pub(crate) fn need_record(&mut self) {
        if !self.is_record_needed() {
            self.storage = Storage::Needed;
        }
    }

    /// The record that was converted from kopf's state counts only once it has been stored.
    pub(crate) fn forget_need_of_record(&mut self) {
        self.storage = Storage::Unneeded;
    }

    pub(crate) fn mark_record_behind(&mut self) {
        if self.storage == Storage::Needed {
            self.storage = Storage::Behind;
        }
    }

    pub(crate) fn mark_record_stored(&mut self) {
        if self.storage == Storage::Behind {
            self.storage = Storage::Needed;
        }
    }

    /// Whether this is the annotation that was last decoded.
    pub(crate) fn has_decoded(&self, annotation: &str) -> bool {
        fingerprint(annotation) == self.stored_fingerprint
    }

    pub(crate) fn note_decoded(&mut self, annotation: &str, seq: u64) {
        self.stored_fingerprint = fingerprint(annotation);
        self.stored_seq = seq;
    }

    pub(crate) fn stored_seq(&self) -> u64 {
        self.stored_seq
    }

    /// Takes a peer's annotation to say the same as the record `encoded`.
    pub(crate) fn accept_peers_record(&mut self, encoded: &str) {
        self.peers_fingerprint = fingerprint(encoded);
    }

    pub(crate) fn is_peers_record(&self, encoded: &str) -> bool {
        self.has_peer() && fingerprint(encoded) == self.peers_fingerprint
    }

    /// Whether another process has written the record while this process was running.
    pub(crate) fn has_peer(&self) -> bool {
        self.peers_fingerprint != 0
    }

    pub(crate) fn may_be_of_another_version(&self) -> bool {
        self.may_be_of_another_version
    }

    pub(crate) fn set_may_be_of_another_version(&mut self, may_be: bool) {
        self.may_be_of_another_version = may_be;
    }

    pub(super) fn rest(&mut self) {
        self.record.free_if(|record| *record == Record::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::HandlerKind;

    #[test]
    fn only_a_record_that_is_needed_can_be_behind() {
        let mut handlers = Handlers::default();
        handlers.mark_read();
        handlers.mark_record_behind();
        assert!(!handlers.is_unread() && !handlers.is_record_behind());
        handlers.need_record();
        handlers.mark_record_behind();
        handlers.need_record();
        assert!(handlers.is_record_behind());
        handlers.mark_record_stored();
        assert!(handlers.is_record_needed() && !handlers.is_record_behind());
    }

    #[test]
    fn a_reconcilers_entry_stays_out_of_the_record() {
        let mut handlers = Handlers::default();
        handlers.open(&Handler::new("f", HandlerKind::Reconcile, None));
        assert!(handlers.record().is_empty());
        handlers.open(&Handler::new("f", HandlerKind::Create, None));
        assert_eq!(handlers.record().entries.iter().count(), 1);
    }

    #[test]
    fn retry_unparks_a_handler_and_keeps_its_finished_steps() {
        let handler = Handler::new("f", HandlerKind::Create, None);
        let mut handlers = Handlers::default();
        let steps = [("one".to_owned(), 1.into())].into();
        *handlers.open(&handler) =
            Progress { parked: true, error: Some("no".into()), steps, ..Progress::default() };
        handlers.retry_all();
        let open = handlers.progress(&handler).unwrap();
        assert_eq!((open.parked, open.steps.len()), (false, 1));
    }
}
