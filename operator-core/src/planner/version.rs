//! Carries a record over to handlers that use another API version.
//!
//! A digest is of the object in one version. So the caller reads the object in the record's
//! version, and a handler whose input is unchanged there takes a new baseline without running.

use std::sync::Arc;

use super::{Handler, HandlerKind, Planner, Severity};
use crate::{json::digest::Digest, object::Object};

/// The API version of a record's digests.
pub enum RecordedIn {
    /// The record says so.
    Version(Arc<str>),
    /// An earlier release wrote it. The object's `managedFields` tell in which version.
    Unknown,
}

/// The object in the API version of its record.
pub enum Earlier {
    /// That is the handlers' own version, or it cannot be read. A digest that differs counts as a
    /// change.
    Same,
    /// The version is no longer served, so there is nothing to compare. All handlers take a new
    /// baseline.
    NotServed,
    /// The object as the server converts it.
    Read(Box<Object>),
}

impl Planner<'_> {
    /// `Some` if [`move_to_version`](Self::move_to_version) must be called before the next plan.
    pub fn version_to_compare(&mut self, object: &Object) -> Option<RecordedIn> {
        let is_leaving = object.is_deleting() || self.memory.gone;
        if !self.observe(object) || !self.memory.must_check_version || is_leaving {
            return None;
        }
        if let Some(version) = &self.memory.record.version {
            return Some(RecordedIn::Version(version.clone()));
        }
        let differs = |handler: &Handler| {
            let Some(entry) = self.memory.known(handler) else {
                return self.as_it_was(handler).is_some();
            };
            let mut digests =
                entry.digest.into_iter().chain(entry.open.as_ref().and_then(|open| open.input));
            digests.any(|digest| digest != self.rules.input(handler, object))
        };
        self.memory.must_check_version = self.rules.of_kind(HandlerKind::is_recorded).any(differs);
        // After `migrate`, the `managedFields` no longer tell.
        if !self.memory.must_check_version && self.rules.is_other_version_stored && self.memory.kept
        {
            self.save_version(object);
        }
        self.memory.must_check_version.then_some(RecordedIn::Unknown)
    }

    /// Makes the record's digests those of the handlers' version.
    pub fn move_to_version(&mut self, object: &Object, earlier: &Earlier) {
        self.memory.must_check_version = false;
        if let Earlier::Same = earlier {
            return;
        }
        let rules = self.rules;
        for handler in rules.of_kind(HandlerKind::is_recorded) {
            let input = rules.input(handler, object);
            let is_unchanged = |by: &Handler, digest: Digest| match earlier {
                Earlier::Read(earlier) => digest == input || digest == rules.input(by, earlier),
                _ => true,
            };
            if let Some((before, entry)) = self.as_it_was(handler)
                && entry.open.is_none()
                && entry.digest.is_some_and(|digest| is_unchanged(&before, digest))
            {
                self.memory.record.entries.remove(&before.key);
                self.memory.entry(handler).digest = Some(input);
            }
            let Some(entry) = self.memory.record.entries.get_mut(&handler.key) else { continue };
            // A previous state in the other version would not decode, and would differ in every
            // renamed field.
            entry.old = None;
            if entry.digest.is_some_and(|digest| is_unchanged(handler, digest)) {
                rules.set_baseline(handler, entry, object);
            }
            if let Some(open) = entry
                .open
                .as_mut()
                .filter(|open| open.input.is_some_and(|digest| is_unchanged(handler, digest)))
            {
                open.input = Some(input);
            }
        }
        if let Earlier::NotServed = earlier {
            let message = "its record is of an API version that is no longer served, so an edit \
                           that was not yet handled is passed over";
            self.notify(Severity::Warning, "VersionNotServed", None, message.into());
        }
        self.save_version(object);
    }

    fn save_version(&mut self, object: &Object) {
        self.stamp_version();
        // Overlapping releases must not keep rewriting each other's record.
        if self.memory.agreed == 0 {
            self.memory.unsaved = true;
        } else {
            self.agree(object);
        }
    }

    pub(super) fn stamp_version(&mut self) {
        self.memory.record.version.clone_from(&self.rules.version);
    }
}
