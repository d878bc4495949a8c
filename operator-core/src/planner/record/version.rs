//! Carries a record over to handlers that use another API version.
//!
//! A digest is of the object in one version. So the caller reads the object in the record's
//! version, and a handler whose input is unchanged there takes a new baseline without running.

use std::sync::Arc;

use crate::{
    json::digest::Digest,
    object::Object,
    planner::{Handler, HandlerKind, Planner, Reason},
};

/// The API version of a record's digests.
pub enum RecordedIn {
    /// The record says so.
    Version(Arc<str>),
    /// An earlier release wrote it. The object's `managedFields` tell in which version.
    Unknown,
}

/// The object in the API version of its record.
pub enum Earlier {
    /// There is no other version to compare with: the record is for the handlers' own version, or
    /// the object cannot be read in the record's. A digest that differs counts as a change.
    NoComparison,
    /// The version is no longer served. A digest that fits the object as it is still proves that
    /// nothing has changed. Any other digest counts as a change.
    NotServed,
    /// The object as the server converts it.
    Read(Box<Object>),
}

impl Planner<'_> {
    /// `Some` if [`move_to_version`](Self::move_to_version) must be called before the next plan.
    pub fn version_to_compare(&mut self) -> Option<RecordedIn> {
        let is_readable = self.read_object();
        let handlers = &self.memory.handlers;
        if !is_readable || !handlers.may_be_of_another_version() {
            return None;
        }
        if self.object.is_deleting() || !self.lifecycle.exists() {
            return None;
        }
        if let Some(version) = &handlers.record().version {
            return Some(RecordedIn::Version(version.clone()));
        }
        // If every digest fits, the record is of our version, and no request is needed to find out.
        if self.rules.of_kind(HandlerKind::is_recorded).any(|handler| self.may_differ(handler)) {
            return Some(RecordedIn::Unknown);
        }
        // After `migrate`, the `managedFields` no longer tell the version, so it is stored now.
        if self.rules.is_other_version_stored && handlers.is_record_needed() {
            self.save_version();
        }
        self.memory.handlers.set_may_be_of_another_version(false);
        None
    }

    fn may_differ(&self, handler: &Handler) -> bool {
        let Some(entry) = self.memory.handlers.get(handler) else {
            return handler.kind.needs_intent() && self.vanished_handlers().next().is_some();
        };
        let attempted = entry.open.as_ref().and_then(|open| open.input);
        let mut digests = entry.digest.into_iter().chain(attempted);
        digests.any(|digest| digest != self.rules.input(handler, self.object))
    }

    /// Makes the record's digests those of the handlers' version.
    pub fn move_to_version(&mut self, earlier: &Earlier) {
        self.memory.handlers.set_may_be_of_another_version(false);
        if let Earlier::NoComparison = earlier {
            return;
        }
        let rules = self.rules;
        // A release that renames a field often changes a handler's `field` with it.
        for handler in &rules.handlers {
            self.move_to_new_field(handler, earlier);
        }
        let vanished: Vec<_> = self.vanished_handlers().map(|(handler, _)| handler).collect();
        for handler in rules.of_kind(HandlerKind::is_recorded).chain(&vanished) {
            self.move_entry(handler, earlier);
        }
        if let Earlier::NotServed = earlier
            && rules.of_kind(HandlerKind::needs_intent).any(|handler| self.may_differ(handler))
        {
            let message = "its record is of an API version that is no longer served, so each \
                           update or field handler whose input may have changed runs once";
            self.notify(Reason::VersionNotServed, None, message.into());
        }
        self.save_version();
    }

    fn move_to_new_field(&mut self, handler: &Handler, earlier: &Earlier) {
        let Some((before, entry)) = self.with_earlier_field(handler) else { return };
        let (Some(digest), None) = (entry.digest, &entry.open) else { return };
        let input = self.rules.input(handler, self.object);
        if let Earlier::NotServed = earlier {
            // The old field may be absent only because this version has renamed it. So only the
            // same value in the new field shows that nothing has changed.
            if digest != input {
                self.memory.handlers.open(&before);
                return;
            }
        } else if !self.is_unchanged(&before, digest, earlier) {
            return;
        }
        self.memory.handlers.record_mut().entries.remove(&before.key);
        self.memory.handlers.entry(handler).digest = Some(input);
    }

    fn move_entry(&mut self, handler: &Handler, earlier: &Earlier) {
        let Some(mut entry) = self.memory.handlers.get(handler).cloned() else { return };
        // A previous state in the other version would not decode, and would differ in every renamed
        // field.
        entry.old = None;
        if entry.digest.is_some_and(|digest| self.is_unchanged(handler, digest, earlier)) {
            self.rules.set_baseline(handler, &mut entry, self.object);
        }
        if let Some(open) = &mut entry.open
            && let Some(digest) = open.input
            // In doubt, a create handler that has done its work does not run again.
            && (self.is_unchanged(handler, digest, earlier)
                || (open.rejected && matches!(earlier, Earlier::NotServed)))
        {
            open.input = Some(self.rules.input(handler, self.object));
        }
        *self.memory.handlers.entry(handler) = entry;
    }

    /// Whether `digest` is that of the handler's present input, in either version.
    fn is_unchanged(&self, handler: &Handler, digest: Digest, earlier: &Earlier) -> bool {
        let fits = |state: &Object| digest == self.rules.input(handler, state);
        match earlier {
            Earlier::Read(earlier) => fits(self.object) || fits(earlier),
            Earlier::NoComparison | Earlier::NotServed => fits(self.object),
        }
    }

    fn save_version(&mut self) {
        self.stamp_version();
        // Overlapping releases must not keep rewriting each other's record.
        if self.memory.handlers.has_peer() {
            self.accept_stored_record();
        } else {
            self.memory.handlers.mark_record_behind();
        }
    }

    /// Notes in the record that its digests are of the handlers' version.
    pub(crate) fn stamp_version(&mut self) {
        self.memory.handlers.record_mut().version.clone_from(&self.rules.version);
    }
}
