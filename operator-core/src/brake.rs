//! Slows the operator down when somebody keeps undoing its work.
//!
//! Say another controller deletes a child as fast as the operator makes it. The two would send
//! hundreds of writes a second, for ever. A *brake* counts how often one piece of work is redone.
//! The first few redos happen at once. Then the brake *engages*, and each redo waits longer than
//! the last. The work is never given up.
//!
//! Brakes also slow handlers that keep waking each other, and writes to the handled object that
//! another writer undoes or that the API server does not store as they were sent.

use std::{hash::Hash, time::Duration};

use crate::{backoff::Backoff, time::Time};

/// How often in a row work is redone with no wait. A person who deletes a child a few times, to see
/// it come back, stays below this.
const FREE_REDOS: u32 = 8;

/// If no redo is needed for this long after the last wait has ended, the count of redos starts
/// again from zero.
const RESET_AFTER: Duration = Duration::from_secs(60);

/// The brake for one piece of work that has been done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Brake {
    /// How often in a row the work has been redone.
    redos: u32,
    /// The work is not redone before this time.
    next: Time,
}

impl Brake {
    /// A brake for work that has just been done for the first time.
    pub fn new(now: Time) -> Self {
        Self { redos: 0, next: now }
    }

    /// How long to wait before the work is redone; `None` if it may be redone now.
    pub fn wait(&self, now: Time) -> Option<Duration> {
        if now < self.next { Some(self.next.since(now)) } else { None }
    }

    /// When the work may be redone; `None` if that is now.
    pub fn until(&self, now: Time) -> Option<Time> {
        if now < self.next { Some(self.next) } else { None }
    }

    /// Whether the work has been redone so often that each further redo must wait.
    pub fn is_engaged(&self) -> bool {
        self.redos >= FREE_REDOS
    }

    /// Counts that the API server did not store the work as it was sent. Another writer may stop
    /// undoing the work, but the server would treat an immediate redo in the same way. So even the
    /// first redo waits, by `backoff`.
    pub fn count_refusal(&mut self, now: Time, backoff: Backoff, seed: impl Hash) {
        self.redos = self.redos.saturating_add(1);
        self.next = now + backoff.delay(self.redos, seed);
    }

    /// Whether the work has stayed done for so long that the brake can be forgotten.
    pub fn is_at_rest(&self, now: Time) -> bool {
        now >= self.next + RESET_AFTER
    }

    /// Counts that the work had to be redone. `seed` spreads the waits of different objects.
    ///
    /// Returns whether this redo has engaged the brake, so that the caller can warn the user once,
    /// and not at each redo.
    pub fn count_redo(&mut self, now: Time, seed: impl Hash) -> bool {
        if self.is_at_rest(now) {
            self.redos = 0;
        }
        self.redos = self.redos.saturating_add(1);
        self.next = match self.redos.checked_sub(FREE_REDOS) {
            Some(excess) => now + Backoff::HANDLER.delay(excess.saturating_add(1), seed),
            None => now,
        };
        self.redos == FREE_REDOS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rival_that_never_stops_gets_few_redos_and_one_warning() {
        let mut now = Time(0);
        let mut brake = Brake::new(now);
        let mut redos = 0;
        let mut warnings = 0;
        while now < Time(0) + Duration::from_secs(3600) {
            warnings += u32::from(brake.count_redo(now, "seed"));
            redos += 1;
            now = now + brake.wait(now).unwrap_or_default();
        }
        assert!((20..30).contains(&redos), "{redos} redos in an hour");
        assert_eq!(warnings, 1);
    }

    #[test]
    fn work_that_the_server_refuses_waits_from_the_first_redo_and_longer_each_time() {
        let mut brake = Brake::default();
        brake.count_refusal(Time(0), Backoff::HANDLER, "seed");
        let first = brake.wait(Time(0)).unwrap();
        brake.count_refusal(Time(0), Backoff::HANDLER, "seed");
        assert!(brake.wait(Time(0)).unwrap() > first);
    }

    #[test]
    fn work_that_is_undone_now_and_then_never_waits() {
        let mut now = Time(0);
        let mut brake = Brake::new(now);
        for _ in 0..100 {
            now = now + RESET_AFTER;
            assert!(!brake.count_redo(now, "seed"));
            assert_eq!(brake.wait(now), None);
        }
    }
}
