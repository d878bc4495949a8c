//! How the handlers that share a condition stand, each by itself and all together.

use super::{FAILED, NOT_STORED, RETRYING, WAITING};
use crate::{
    planner::{
        Handler, HandlerIndex, HandlerKind, Matcher, Planner,
        due::DueHandlers,
        input::FilterResult,
        memory::{Hold, Lane, LastOutcome, Problem, Said, Unstored},
        outcome::ERROR_LIMIT,
    },
    redact::truncated,
    status::OBSERVED_GENERATION,
};

/// If the object or its children change all the time, some handler is always due. A handler then
/// counts as finished once it has succeeded this often for one generation.
const FINISHES_UNDER_CHURN: usize = 3;

/// An edit that has failed to be written this often in a row is no longer a passing failure.
const LASTING_FAILURES: u32 = 3;

/// The handlers behind one condition, or behind kstatus, that apply to the object.
#[derive(Default)]
pub(super) struct Group<'m> {
    /// The holds and the unstored results, which no run of a handler would end.
    obstacles: Vec<Problem>,
    /// The error of each handler that has one, in the handlers' order.
    errors: Vec<Problem>,
    /// The handlers that have yet to run, or to run again.
    pub(super) due: Vec<HandlerIndex>,
    /// One of those has not succeeded for this generation, so the group's success is not known.
    is_blocked: bool,
    /// What the newest outcome has said, if the memory still has an outcome.
    pub(super) newest_outcome: Option<&'m Said>,
    /// The newest generation among those outcomes.
    pub(super) seen_generation: Option<i64>,
    /// Some handler has succeeded, in this process or by the record.
    pub(super) has_succeeded: bool,
    /// A timer has not finished a tick in this process.
    pub(super) has_timer_yet_to_tick: bool,
    /// Some handler applies at all.
    applies: bool,
    /// Some handler other than a timer applies. A timer speaks only for the generation that it saw.
    pub(super) has_more_than_timers: bool,
    /// An update handler, a field handler or a reconciler applies.
    handles_edits: bool,
}

pub(super) enum Verdict<'g> {
    /// No handler applies, or one is due. The condition stays as it is.
    Unknown,
    Problem(&'g Problem),
    /// No handler has a problem, and none is due.
    Finished,
}

impl Group<'_> {
    /// Obstacles come before errors. Of several problems, the first that is `preferred` counts, or
    /// else the first.
    pub(super) fn verdict(&self, preferred: impl Fn(&Problem) -> bool) -> Verdict<'_> {
        // After an edit or a restart, handlers are due and none has had its say. Until one has, the
        // problems are not all known, and so a restart alone changes no condition.
        let has_no_outcome_yet = !self.due.is_empty() && self.newest_outcome.is_none();
        if !self.applies || (has_no_outcome_yet && !self.has_obstacle()) {
            return Verdict::Unknown;
        }
        let mut problems = self.obstacles.iter().chain(&self.errors);
        match problems.clone().find(|problem| preferred(problem)).or(problems.next()) {
            Some(problem) => Verdict::Problem(problem),
            None if self.is_blocked => Verdict::Unknown,
            None => Verdict::Finished,
        }
    }

    /// Whether the verdict holds for the object's present generation, whichever the handlers saw.
    pub(super) fn speaks_for_the_present(&self) -> bool {
        self.has_more_than_timers && self.due.is_empty()
    }

    pub(super) fn applies(&self) -> bool {
        self.applies
    }

    pub(super) fn has_obstacle(&self) -> bool {
        !self.obstacles.is_empty()
    }
}

impl Planner<'_> {
    pub(super) fn group(
        &self,
        is_member: &dyn Fn(&Handler) -> bool,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> Group<'_> {
        let mut group = Group::default();
        for LastOutcome { handler, generation, said, .. } in self.memory.conditions.outcomes() {
            if is_member(&self.rules.handlers[*handler]) && *said != Said::Nothing {
                group.newest_outcome = Some(said);
                group.seen_generation = group.seen_generation.max(*generation);
            }
        }
        // A handler with a condition to itself needs one success. Handlers that share a condition
        // may wake each other, so each needs more.
        let is_shared = self.rules.handlers.iter().filter(|handler| is_member(handler)).count() > 1;
        let finishes_needed = if is_shared { FINISHES_UNDER_CHURN } else { 1 };
        for (index, handler) in self.rules.indexed().filter(|(_, handler)| is_member(handler)) {
            let applies = self.applies_now(handler, matcher);
            if let Some(obstacle) = self.obstacle(index, applies, matcher) {
                group.obstacles.push(obstacle);
                group.applies = true;
                continue;
            }
            // An outcome counts even if the handler's own edit has ended its match.
            let outcome = self.memory.conditions.outcome_of(index);
            let said = outcome.map(|outcome| &outcome.said);
            if !applies && matches!(said, None | Some(Said::Nothing)) {
                continue;
            }
            self.note_member(&mut group, handler, applies);
            let is_due =
                applies && (said == Some(&Said::Nothing) || self.is_due(index, handler, due));
            match said {
                Some(Said::Nothing) => {}
                Some(Said::Problem(problem)) if is_due || !applies => {
                    group.errors.push(problem.clone())
                }
                _ => group.errors.extend(self.problem_in_progress(handler)),
            }
            if self.awaits_verdict_on_edit(index) {
                group.due.push(index);
                group.is_blocked = true;
            } else if is_due {
                let counts_as_finished = outcome.is_some_and(|outcome| {
                    outcome.finishes >= finishes_needed
                        && outcome.generation == group.seen_generation
                });
                group.due.push(index);
                group.is_blocked |= !counts_as_finished;
            }
        }
        group
    }

    fn note_member(&self, group: &mut Group, handler: &Handler, applies: bool) {
        let has_succeeded = self.has_succeeded(handler);
        group.applies = true;
        group.has_succeeded |= has_succeeded;
        if applies {
            let is_timer = matches!(handler.kind, HandlerKind::Timer(_));
            group.has_timer_yet_to_tick |= is_timer && !has_succeeded;
            group.has_more_than_timers |= !is_timer;
            group.handles_edits |= handler.kind.follows_field();
        }
    }

    /// Whether the handler can run for the object as it is, or could if the object decoded.
    fn applies_now(&self, handler: &Handler, matcher: &mut dyn Matcher) -> bool {
        let is_delete = matches!(handler.kind, HandlerKind::Delete { .. });
        if self.lifecycle.is_deleted() {
            (is_delete || handler.while_deleting) && self.may_match(handler, matcher)
        } else if is_delete {
            // A delete handler with `unmatched` runs for a living object that does not match it.
            self.memory.handlers.progress(handler).is_some()
        } else {
            self.may_match(handler, matcher)
        }
    }

    fn may_match(&self, handler: &Handler, matcher: &mut dyn Matcher) -> bool {
        match self.rules.filter_result(handler, self.object, matcher) {
            FilterResult::Matches | FilterResult::Unknown(_) => true,
            FilterResult::NotSelected => false,
            // What a create handler has done stays done when its `when` or its `field` moves on.
            FilterResult::NotMatched => {
                matches!(handler.kind, HandlerKind::Create) && self.memory.handlers.is_done(handler)
            }
        }
    }

    fn has_succeeded(&self, handler: &Handler) -> bool {
        self.memory.handlers.get(handler).is_some_and(|entry| match handler.kind {
            HandlerKind::Reconcile => entry.digest.is_some(),
            _ => entry.done,
        })
    }

    /// Whether a handler that applies has yet to run. A handler that only waits out a back-off is
    /// not due: its problem is what is known about the present state.
    fn is_due(&self, index: HandlerIndex, handler: &Handler, due: Option<&DueHandlers>) -> bool {
        let Some(due) = due else { return true };
        if due.is_ready(index)
            || self.is_about_to_be_woken(handler)
            || self.has_untried_result(index)
        {
            return true;
        }
        let handlers = &self.memory.handlers;
        if let Some(open) = handlers.progress(handler) {
            return open.error.is_none();
        }
        match handler.kind {
            HandlerKind::Create | HandlerKind::Delete { .. } => !handlers.is_done(handler),
            HandlerKind::Reconcile => !handlers.has(handler),
            HandlerKind::Timer(_) => {
                !handlers.is_done(handler) && self.may_have_failed_before(handler)
            }
            _ => false,
        }
    }

    /// Whether another handler has changes queued that `handler` may follow.
    fn is_about_to_be_woken(&self, handler: &Handler) -> bool {
        let outbox = &self.memory.outbox;
        let is_another = |author: HandlerIndex| self.rules.handlers[author].name != handler.name;
        let by_status = outbox.statuses().iter().any(|queued| is_another(queued.author));
        let by_edit = outbox.edits().iter().any(|queued| is_another(queued.author));
        (by_status && handler.follows_status()) || (by_edit && handler.kind.follows_field())
    }

    fn has_untried_result(&self, index: HandlerIndex) -> bool {
        let mut shelf = self.memory.outbox.shelf().iter();
        shelf.any(|shelved| shelved.author == Some(index) && shelved.cause == Unstored::Untried)
    }

    /// Unless its ticks are stored, a timer does not know how its last tick before the start has
    /// ended. So until its first tick, a `False` from before the start may be its own.
    fn may_have_failed_before(&self, timer: &Handler) -> bool {
        let stored = timer.condition.as_ref().and_then(|kind| self.stored_condition(kind));
        let is_false = stored.is_some_and(|stored| {
            stored["status"] == "False"
                && !super::reports_an_invalid_schedule(stored)
                && stored[OBSERVED_GENERATION].as_i64() == self.object.generation()
        });
        is_false
            && self.memory.handlers.record().ticks_of(&timer.key).is_none()
            && self.memory.sighting.existed_at_start()
            && !self.memory.conditions.has_seen_problem()
    }

    /// The error of the handler's last attempt, while its change is unfinished.
    pub(super) fn problem_in_progress(&self, handler: &Handler) -> Option<Problem> {
        let open = self.memory.handlers.progress(handler)?;
        let usual_reason = if open.parked {
            FAILED
        } else if open.waiting {
            WAITING
        } else {
            RETRYING
        };
        let reason = open.reason.as_deref().unwrap_or(usual_reason).into();
        Some(Problem { reason, message: open.error.clone()?, is_final: open.parked })
    }

    /// Whether a handler outside the group has yet to deal with the present state. Say `Ready` is on
    /// the create handler: after an edit, it moves on once the update handler has finished.
    pub(super) fn is_other_work_unfinished(
        &self,
        group: &Group,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> bool {
        self.rules.indexed().any(|(index, handler)| {
            // If the group handles edits itself, a handler with another condition speaks for itself.
            let counts =
                handler.kind.converges() && (handler.condition.is_none() || !group.handles_edits);
            counts
                && (self.memory.handlers.progress(handler).is_some()
                    || self.is_due(index, handler, due))
                && self.applies_now(handler, matcher)
        })
    }

    /// What stands between the handler and its success, other than its own error.
    fn obstacle(
        &self,
        index: HandlerIndex,
        applies: bool,
        matcher: &mut dyn Matcher,
    ) -> Option<Problem> {
        let handler = &self.rules.handlers[index];
        // A deletion that is held shows in every condition, since people look at `Ready` first.
        let can_be_held =
            applies || (self.lifecycle.is_deleted() && handler.filter.selects(self.object));
        let held = if can_be_held { self.hold_on(handler, matcher) } else { None };
        let mut problem = held.or_else(|| self.unstored_changes_of(index, handler))?;
        let scrubbed = self.rules.secrecy.values_of(self.object).scrub(&problem.message);
        problem.message = truncated(&scrubbed, ERROR_LIMIT);
        Some(problem)
    }

    fn hold_on(&self, handler: &Handler, matcher: &mut dyn Matcher) -> Option<Problem> {
        for (hold, message) in self.memory.notices.holds() {
            let is_held = match hold {
                // Another handler may take a type that does decode.
                Hold::Undecodable => {
                    self.lifecycle.is_deleted() || matcher.decodes(handler).is_err()
                }
                Hold::HandlerRenamed => !matches!(handler.kind, HandlerKind::Reconcile),
                // Such an object is not ours to write to.
                Hold::RecordTooNew | Hold::KopfStateUnreadable => false,
            };
            if is_held {
                let reason = hold.reason().as_str().into();
                return Some(Problem { reason, message: message.into(), is_final: true });
            }
        }
        None
    }

    fn unstored_changes_of(&self, index: HandlerIndex, handler: &Handler) -> Option<Problem> {
        let outbox = &self.memory.outbox;
        // A newer result is on its way, and says for itself whether it gets stored.
        let is_queued =
            outbox.statuses().iter().any(|queued| queued.author == index && queued.is_owned);
        let mut shelf = outbox.shelf().iter();
        let shelved =
            shelf.find(|shelved| shelved.author == Some(index) && !(shelved.is_owned && is_queued));
        let is_edit_refused = outbox
            .retry(Lane::Edit)
            .is_some_and(|retry| retry.is_refusal || retry.failures >= LASTING_FAILURES)
            && outbox.edits().iter().any(|queued| queued.author == index);
        let (why, is_final) = match shelved.map(|shelved| &shelved.cause) {
            Some(cause) if *cause != Unstored::Untried => {
                (cause.to_string(), matches!(cause, Unstored::Rejected(_)))
            }
            _ if is_edit_refused => ("its edit cannot be written".into(), false),
            _ => return None,
        };
        let message = format!("the result of {} is not stored: {why}", handler.key);
        Some(Problem { reason: NOT_STORED.into(), message, is_final })
    }
}
