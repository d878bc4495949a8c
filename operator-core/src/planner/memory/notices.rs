//! What people have been told about the object, so that a lasting problem is reported once.
//!
//! A notice is *given* when its problem is first seen, and is not given again while it is in that
//! state. When the problem ends, the notice is *resolved* and forgotten, so a relapse is reported.

use super::lean::{Lean, idle, push_bounded};
use crate::{backoff::fingerprint, planner::Reason};

/// Why handlers cannot run for an object until a person acts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hold {
    Undecodable,
    /// The record names a create handler that the operator no longer has.
    HandlerRenamed,
    RecordTooNew,
    KopfStateUnreadable,
}

impl Hold {
    /// The reason of the Event and of the conditions that report the hold.
    pub(crate) fn reason(self) -> Reason {
        match self {
            Self::Undecodable => Reason::Undecodable,
            Self::HandlerRenamed => Reason::HandlerHeld,
            Self::RecordTooNew => Reason::RecordTooNew,
            Self::KopfStateUnreadable => Reason::KopfStateUnreadable,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Notices {
    lists: Lean<Lists>,
}

#[derive(Debug, Default)]
struct Lists {
    /// The reason of each notice that has been given, and the fingerprint of its subject.
    given: Vec<(Reason, u64)>,
    /// Each hold that is in force, with what it says to people.
    holds: Vec<(Hold, String)>,
}
idle!(Lists);

impl Notices {
    /// Notes that a notice about `subject` is given. Returns `false` if it had been given already.
    pub(crate) fn is_first(&mut self, reason: Reason, subject: &str) -> bool {
        let notice = (reason, fingerprint(subject));
        if self.lists.given.contains(&notice) {
            return false;
        }
        push_bounded(&mut self.lists.given, notice);
        true
    }

    /// Resolves one notice. Returns whether it had been given.
    pub(crate) fn take(&mut self, reason: Reason, subject: &str) -> bool {
        let Some(lists) = self.lists.if_any() else { return false };
        let count = lists.given.len();
        lists.given.retain(|given| *given != (reason, fingerprint(subject)));
        lists.given.len() < count
    }

    /// Resolves every notice with this reason.
    pub(crate) fn resolve(&mut self, reason: Reason) {
        if let Some(lists) = self.lists.if_any() {
            lists.given.retain(|(given, _)| *given != reason);
        }
    }

    pub(crate) fn holds(&self) -> impl Iterator<Item = (Hold, &str)> {
        self.lists.holds.iter().map(|(hold, message)| (*hold, &**message))
    }

    pub(crate) fn has_hold(&self, wanted: Hold) -> bool {
        self.holds().any(|(hold, _)| hold == wanted)
    }

    pub(crate) fn set_hold(&mut self, hold: Hold, message: String) {
        match self.lists.holds.iter_mut().find(|(known, _)| *known == hold) {
            Some((_, known_message)) => *known_message = message,
            None => self.lists.holds.push((hold, message)),
        }
    }

    pub(crate) fn clear_hold(&mut self, hold: Hold) {
        if let Some(lists) = self.lists.if_any() {
            lists.holds.retain(|(known, _)| *known != hold);
        }
        self.resolve(hold.reason());
    }

    pub(super) fn rest(&mut self) {
        self.lists.free_if(|lists| lists.given.is_empty() && lists.holds.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_is_given_once_and_again_after_its_problem_has_ended() {
        let mut notices = Notices::default();
        assert!(notices.is_first(Reason::Undecodable, "a"));
        notices.set_hold(Hold::Undecodable, "a".into());
        notices.rest();
        assert!(!notices.is_first(Reason::Undecodable, "a"));
        assert!(notices.is_first(Reason::Undecodable, "b"));
        notices.clear_hold(Hold::Undecodable);
        assert!(notices.holds().next().is_none() && notices.is_first(Reason::Undecodable, "a"));
    }
}
