//! Whose the finalizer is, and how long it has waited to come off.
//!
//! A *peer* is another release or installation of this operator. Peers share the finalizer's name,
//! so a process must not take off a finalizer that a peer has put on for its own handlers.

use super::lean::{Lean, idle};
use crate::time::Time;

/// Who put the operator's finalizer on, as far as this process has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum FinalizerOwner {
    /// The finalizer was there before this process looked, or the process has not looked yet.
    #[default]
    Unknown,
    /// The object has no finalizer of ours. If one appears that we did not ask for, it is a peer's.
    Nobody,
    /// One of this process's handlers has needed the finalizer.
    Us,
    /// The finalizer appeared while this process did not need it.
    Peer,
}

#[derive(Debug, Default)]
pub(crate) struct Finalizer {
    owner: FinalizerOwner,
    /// This process has taken the object over from kopf.
    is_adopted: bool,
    waits: Lean<Waits>,
}

#[derive(Debug, Default, PartialEq)]
struct Waits {
    /// Since when a deletion has waited for a sign of a peer's delete handler.
    for_peer_since: Option<Time>,
    /// Since when only writes and `finally` functions have kept an object that is out of scope.
    out_of_scope_since: Option<Time>,
}
idle!(Waits);

impl Finalizer {
    pub(crate) fn owner(&self) -> FinalizerOwner {
        self.owner
    }

    /// Notes whether the object has the finalizer. `is_new` says that the object was made while
    /// this process was running, so that no earlier process can have put the finalizer on.
    pub(crate) fn see(&mut self, is_present: bool, is_new: bool) {
        self.owner = match self.owner {
            _ if !is_present => FinalizerOwner::Nobody,
            FinalizerOwner::Nobody => FinalizerOwner::Peer,
            FinalizerOwner::Unknown if is_new => FinalizerOwner::Peer,
            known => known,
        };
    }

    pub(crate) fn claim(&mut self) {
        self.owner = FinalizerOwner::Us;
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.is_adopted
    }

    pub(crate) fn note_adopted(&mut self) {
        self.is_adopted = true;
    }

    /// Begins the wait for a peer, if it has not begun. Returns when it began.
    pub(crate) fn wait_for_peer(&mut self, now: Time) -> Time {
        *self.waits.for_peer_since.get_or_insert(now)
    }

    pub(crate) fn waits_for_peer_since(&self) -> Option<Time> {
        self.waits.for_peer_since
    }

    /// A peer has updated the record, so it is still running: the wait for it begins afresh.
    pub(crate) fn note_peer_is_alive(&mut self) {
        if let Some(waits) = self.waits.if_any() {
            waits.for_peer_since = None;
        }
    }

    /// Begins the time in which the operator lets go of the object. Returns when it began.
    pub(crate) fn out_of_scope_since(&mut self, now: Time) -> Time {
        *self.waits.out_of_scope_since.get_or_insert(now)
    }

    pub(crate) fn stay_in_scope(&mut self) {
        if let Some(waits) = self.waits.if_any() {
            waits.out_of_scope_since = None;
        }
    }

    pub(super) fn rest(&mut self) {
        self.waits.free_if(|waits| *waits == Waits::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finalizer_that_appears_is_a_peers_unless_we_asked_for_it() {
        for (has_asked, owner) in [(false, FinalizerOwner::Peer), (true, FinalizerOwner::Us)] {
            let mut finalizer = Finalizer::default();
            finalizer.see(false, true);
            if has_asked {
                finalizer.claim();
            }
            finalizer.see(true, true);
            assert_eq!(finalizer.owner(), owner);
        }
    }

    #[test]
    fn a_finalizer_from_before_the_start_is_nobodys_in_particular() {
        let mut finalizer = Finalizer::default();
        finalizer.see(true, false);
        assert_eq!(finalizer.owner(), FinalizerOwner::Unknown);
    }

    #[test]
    fn a_sign_of_the_peer_restarts_the_wait() {
        let mut finalizer = Finalizer::default();
        finalizer.wait_for_peer(Time(1));
        assert_eq!(finalizer.wait_for_peer(Time(2)), Time(1));
        finalizer.note_peer_is_alive();
        assert_eq!(finalizer.wait_for_peer(Time(3)), Time(3));
    }
}
