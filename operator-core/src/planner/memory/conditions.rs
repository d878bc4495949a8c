//! The handlers' outcomes that the conditions may not show yet.
//!
//! A condition is worked out from the present state, and mostly the handlers' entries tell all of
//! that. But if the object changes during each attempt, the handler is always due and its entry
//! shows no outcome. So a handler's last outcome is kept here from when the handler returns until
//! the conditions on the object are up to date and the handler is no longer due.

use super::lean::{Lean, idle};
use crate::planner::HandlerIndex;

/// Why a handler has not succeeded.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Problem {
    pub(crate) reason: String,
    pub(crate) message: String,
    /// The problem does not go away by itself.
    pub(crate) is_final: bool,
}

/// What an attempt says about the object.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Said {
    Success,
    /// The handler waits, is retried or is parked.
    Problem(Problem),
    /// The handler has failed, and counts as finished because of `errors = "ignore"`.
    IgnoredError(Problem),
    /// The operator told the handler to stop, so its error says nothing about the object.
    Nothing,
}

#[derive(Debug)]
pub(crate) struct LastOutcome {
    pub(crate) handler: HandlerIndex,
    /// The generation that the handler saw.
    pub(crate) generation: Option<i64>,
    pub(crate) said: Said,
    /// How many attempts in a row have ended without a problem on this generation.
    pub(crate) finishes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Conditions {
    /// From the oldest to the newest, and at most one for each handler.
    outcomes: Lean<Vec<LastOutcome>>,
    /// An outcome has come since the conditions were last written, or seen to be up to date.
    has_new_outcome: bool,
    /// A handler has had a problem in this process. So a stored `False` is not from before the start.
    has_seen_problem: bool,
    /// For a kind with no status subresource: the fingerprint of the content that the stored
    /// conditions describe. There, a write of the status raises the generation too.
    described_content: u32,
}
idle!(Vec<LastOutcome>);

impl Conditions {
    pub(crate) fn note(&mut self, handler: HandlerIndex, generation: Option<i64>, said: Said) {
        let earlier_finishes = match self.outcome_of(handler) {
            Some(earlier) if earlier.generation == generation => earlier.finishes,
            _ => 0,
        };
        let finishes = match said {
            Said::Success | Said::IgnoredError(_) => earlier_finishes.saturating_add(1),
            Said::Problem(_) | Said::Nothing => 0,
        };
        self.has_new_outcome = true;
        self.has_seen_problem |= matches!(said, Said::Problem(_));
        self.outcomes.retain(|outcome| outcome.handler != handler);
        self.outcomes.push(LastOutcome { handler, generation, said, finishes });
    }

    pub(crate) fn outcomes(&self) -> &[LastOutcome] {
        &self.outcomes
    }

    pub(crate) fn outcome_of(&self, handler: HandlerIndex) -> Option<&LastOutcome> {
        self.outcomes.iter().find(|outcome| outcome.handler == handler)
    }

    pub(crate) fn has_new_outcome(&self) -> bool {
        self.has_new_outcome
    }

    pub(crate) fn note_written(&mut self) {
        self.has_new_outcome = false;
    }

    /// The conditions on the object are up to date. Only the outcomes of `due` are still needed.
    pub(crate) fn forget_outcomes_except(&mut self, due: &[HandlerIndex]) {
        self.has_new_outcome = false;
        if let Some(outcomes) = self.outcomes.if_any() {
            outcomes.retain(|outcome| due.contains(&outcome.handler));
        }
    }

    pub(crate) fn has_seen_problem(&self) -> bool {
        self.has_seen_problem
    }

    pub(crate) fn describe(&mut self, content: u64) {
        self.described_content = content as u32;
    }

    pub(crate) fn describes(&self, content: u64) -> bool {
        self.described_content == content as u32
    }

    pub(super) fn rest(&mut self) {
        self.outcomes.free_if(Vec::is_empty);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: HandlerIndex = HandlerIndex(0);
    const B: HandlerIndex = HandlerIndex(1);

    #[test]
    fn finishes_are_counted_for_each_handler_and_each_generation() {
        let mut conditions = Conditions::default();
        for (handler, generation) in [(A, 1), (A, 2), (B, 2), (A, 2)] {
            conditions.note(handler, Some(generation), Said::Success);
        }
        let counts: Vec<_> = conditions
            .outcomes()
            .iter()
            .map(|outcome| (outcome.handler, outcome.finishes))
            .collect();
        assert_eq!(counts, [(B, 1), (A, 2)]);
        conditions.forget_outcomes_except(&[A]);
        assert!(conditions.outcome_of(A).is_some() && conditions.outcome_of(B).is_none());
    }
}
