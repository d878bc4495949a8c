//! Detects handlers that keep triggering each other, through the object or through its children.

use std::time::Duration;

use super::{HandlerIndex, Planner, state::LoopDetector};
use crate::backoff::Backoff;

pub(super) const SLOWED: &str = "HandlersLooping";
const ROUNDS_BEFORE_SLOWING: u32 = 10;

impl LoopDetector {
    /// A round is over when a handler writes for the second time.
    pub(super) fn count(&mut self, author: HandlerIndex) {
        let bit = 1 << (author.0 % 64);
        if self.authors & bit != 0 {
            *self = Self { authors: 0, rounds: self.rounds.saturating_add(1) };
        }
        self.authors |= bit;
    }

    pub(super) fn is_slowed(self) -> bool {
        self.rounds >= ROUNDS_BEFORE_SLOWING
    }
}

impl Planner<'_> {
    /// How long the next round must wait, if there have been too many.
    pub(super) fn slowdown(&mut self, seed: &str) -> Option<Duration> {
        let excess = self.memory.loops.rounds.checked_sub(ROUNDS_BEFORE_SLOWING)?;
        let message = format!(
            "its handlers have woken each other for {ROUNDS_BEFORE_SLOWING} rounds with no change \
             from outside, so it is slowed; make what they write settle"
        );
        self.warn_once(SLOWED, None, message);
        Some(Backoff::HANDLER.delay(excess + 1, seed))
    }

    /// The reconciler with this index has changed some of the object's children.
    pub fn wrote_children(&mut self, index: HandlerIndex) {
        self.memory.loops.count(index);
    }
}
