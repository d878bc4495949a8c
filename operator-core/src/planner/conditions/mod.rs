//! The conditions that the SDK keeps: those that handlers name with `condition`, and kstatus.
//!
//! They are a function of the present: of the object, of what is due, and of each handler's last
//! outcome. [`Planner::derive_conditions`] works them out anew for each state, and they are written
//! whenever the object says otherwise. So no order of events can leave a condition behind.
//!
//! | The condition's handlers | The condition |
//! |---|---|
//! | One waits, has failed, is held, or has a result that is not stored | `False`, with that cause |
//! | Otherwise, one is due | Stays as it is |
//! | Otherwise, one has succeeded | `True` |

mod kstatus;
mod standing;

use serde_json::Value;

use self::standing::{Group, Verdict};
use super::{
    Errors, FaultKind, Handler, HandlerIndex, HandlerKind, Matcher, Outcome, Planner, Reason, Tick,
    due::DueHandlers,
    memory::{Hold, Problem, Said},
    outcome::ERROR_LIMIT,
    write::Derived,
};
use crate::{
    backoff::fingerprint,
    json::patch,
    object::Object,
    redact::truncated,
    status::{CONDITIONS, Condition, OBSERVED_GENERATION, StatusPatch, conditions},
};

pub(super) const SUCCEEDED: &str = "Succeeded";
pub(super) const FAILED: &str = "Failed";
pub(super) const RETRYING: &str = "Retrying";
pub(super) const WAITING: &str = "Waiting";
const NOT_STORED: &str = "ResultNotStored";

/// What the conditions should say, and how that relates to what they say.
#[derive(Default)]
pub(super) struct Derivation {
    pub(super) wanted: Derived,
    /// The object says otherwise.
    pub(super) is_news: bool,
    /// The only news is that work has begun, or that the generation has moved on. A quick handler
    /// makes such a write needless, and under constant edits it would starve all other work.
    pub(super) can_wait: bool,
    /// The handlers that are due. Their last outcomes are needed even once the object says the same.
    due: Vec<HandlerIndex>,
    /// Some condition waits for more handlers to finish, so every outcome is still needed.
    is_undecided: bool,
}

/// What one condition should say.
enum Wanted {
    True,
    False(Problem),
    Unchanged,
    Removed,
}

fn reports_a_hold(stored: &Value) -> bool {
    let holds = [Hold::Undecodable, Hold::HandlerRenamed];
    holds.iter().any(|hold| stored["reason"] == hold.reason().as_str())
}

fn reports_an_invalid_schedule(stored: &Value) -> bool {
    stored["reason"] == Tick::INVALID_SCHEDULE
}

impl<'p> Planner<'p> {
    /// Remembers what an attempt says about the object, if any condition depends on its handler.
    pub(super) fn note_outcome_for_conditions(
        &mut self,
        index: HandlerIndex,
        seen: &Object,
        outcome: &Outcome,
    ) {
        let handler = &self.rules.handlers[index];
        if handler.condition.is_none() && !(self.rules.kstatus && handler.kind.converges()) {
            return;
        }
        let said = match (&outcome.fault, self.problem_in_progress(handler)) {
            _ if outcome.interrupted => Said::Nothing,
            (None, _) => Said::Success,
            (Some(_), Some(problem)) => Said::Problem(problem),
            (Some(fault), None) => Said::IgnoredError(Problem {
                reason: fault.reason.as_deref().unwrap_or(FAILED).into(),
                message: truncated(&fault.message, ERROR_LIMIT),
                is_final: !matches!(fault.kind, FaultKind::Waiting(_)),
            }),
        };
        self.memory.conditions.note(index, seen.generation(), said);
    }

    /// `due` is the evaluation of the present state. Without one, as for a paused object, a
    /// condition changes only for an outcome that it does not show yet.
    pub(super) fn derive_conditions(
        &self,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> Derivation {
        let mut derivation = Derivation::default();
        if !self.rules.has_conditions() || self.object.body_missing() {
            return derivation;
        }
        for kind in self.condition_types() {
            let has_it = |handler: &Handler| handler.condition.as_deref() == Some(kind);
            let group = self.group(&has_it, due, matcher);
            derivation.note_needed_outcomes(&group);
            if !self.is_reserved_for_deletion(kind) {
                derivation.wanted.patches.extend(self.condition(kind, &group, due, matcher));
            }
        }
        derivation.is_news = self.differs(&derivation.wanted.patches, self.object);
        if self.rules.kstatus {
            self.derive_kstatus(&mut derivation, due, matcher);
        }
        if derivation.is_news && !self.memory.conditions.has_new_outcome() {
            derivation.can_wait |=
                !self.differs_in_content(&derivation.wanted.patches, self.object);
        }
        derivation
    }

    /// The object says what `derivation` wants, so most outcomes need not be remembered any longer.
    pub(super) fn note_conditions_are_stored(&mut self, derivation: &Derivation) {
        if !derivation.is_undecided {
            self.memory.conditions.forget_outcomes_except(&derivation.due);
        }
    }

    /// Whether the SDK itself keeps the condition of this type.
    pub(super) fn keeps_condition(&self, kind: &str) -> bool {
        self.condition_types().contains(&kind)
            || (self.rules.kstatus && kstatus::TYPES.contains(&kind))
    }

    /// Each type that some handler names, once.
    fn condition_types(&self) -> Vec<&'p str> {
        let mut types = Vec::new();
        for kind in self.rules.handlers.iter().filter_map(|handler| handler.condition.as_deref()) {
            if !types.contains(&kind) {
                types.push(kind);
            }
        }
        types
    }

    fn stored_condition(&self, kind: &str) -> Option<&'p Value> {
        conditions::find(self.object.part("status"), kind)
    }

    /// The condition of the type `kind`; `None` if it stays as it is.
    fn condition(
        &self,
        kind: &str,
        group: &Group,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> Option<StatusPatch> {
        let stored = self.stored_condition(kind);
        let (status, reason, message) = match self.wanted(kind, group, stored) {
            Wanted::Unchanged => return None,
            Wanted::Removed => return Some(StatusPatch::RemoveCondition(kind.into())),
            Wanted::True => (true, SUCCEEDED.into(), String::new()),
            Wanted::False(problem) => (false, problem.reason, problem.message),
        };
        let is_current = group.has_obstacle()
            || (group.speaks_for_the_present()
                && !self.is_other_work_unfinished(group, due, matcher));
        let stored_generation = stored.and_then(|stored| stored[OBSERVED_GENERATION].as_i64());
        let generation = self.generation_for(group, is_current, stored_generation);
        Some(StatusPatch::SetCondition(Condition {
            kind: kind.into(),
            status: Some(status),
            reason,
            message,
            generation,
        }))
    }

    fn wanted(&self, kind: &str, group: &Group, stored: Option<&Value>) -> Wanted {
        // The schedule has been corrected or removed, and the next tick may be a day away.
        let has_corrected_schedule = stored.is_some_and(reports_an_invalid_schedule)
            && !group.has_more_than_timers
            && group.due.is_empty()
            && !matches!(group.newest_outcome, Some(Said::Success));
        // The schedule has been removed while a tick was unfinished, so no tick will end the `False`.
        if stored.is_some_and(|stored| stored["status"] == "False") && self.lacks_schedule_for(kind)
        {
            return Wanted::Removed;
        }
        match group.verdict(|_| true) {
            Verdict::Problem(problem) => return Wanted::False(problem.clone()),
            _ if has_corrected_schedule => return Wanted::Removed,
            // The hold is over, and no handler will ever say anything else about this object.
            Verdict::Unknown if !group.applies() && stored.is_some_and(reports_a_hold) => {
                return Wanted::Removed;
            }
            Verdict::Unknown => return Wanted::Unchanged,
            Verdict::Finished => {}
        }
        match (group.newest_outcome, stored) {
            (Some(Said::IgnoredError(problem)), _) => Wanted::False(problem.clone()),
            (Some(_), _) => Wanted::True,
            (None, None) if group.has_succeeded => Wanted::True,
            // Say an update handler has the condition, and the object has never been updated.
            (None, None) => Wanted::Unchanged,
            (None, Some(stored)) if stored["status"] == "True" => Wanted::True,
            (None, Some(stored)) if reports_an_invalid_schedule(stored) => Wanted::True,
            // What is stored may be the failure of a timer, whose next tick will tell.
            (None, Some(stored)) if group.has_timer_yet_to_tick && !reports_a_hold(stored) => {
                Wanted::Unchanged
            }
            (None, Some(stored)) => match self.ignored_error_in(kind, stored) {
                Some(problem) => Wanted::False(problem),
                None => Wanted::True,
            },
        }
    }

    /// Whether only timers have this condition, and the object has a schedule for none of them.
    fn lacks_schedule_for(&self, kind: &str) -> bool {
        let handlers = self.rules.handlers.iter();
        let mut members = handlers.filter(|it| it.condition.as_deref() == Some(kind)).peekable();
        members.peek().is_some()
            && members.all(|handler| match &handler.kind {
                HandlerKind::Timer(timer) => {
                    timer.lacks_schedule(self.object, &self.rules.operator)
                }
                _ => false,
            })
    }

    /// The generation that a group's verdict is about. It is the object's if `is_current`, and else
    /// the newest that one of the group's handlers has seen.
    fn generation_for(&self, group: &Group, is_current: bool, stored: Option<i64>) -> Option<i64> {
        let current = self.object.generation()?;
        let is_chasing =
            group.newest_outcome.is_none() && self.is_generation_from_a_status_writer();
        if is_current && !is_chasing {
            return Some(current);
        }
        let newest = group.seen_generation.into_iter().chain(stored).max();
        // A status that was restored from a backup may name a generation that is yet to come.
        Some(newest.map_or(current, |newest| newest.min(current)))
    }

    /// Without a status subresource, another operator raises the generation when it moves its own
    /// condition to the newest generation. If we then did the same, the two would never stop.
    fn is_generation_from_a_status_writer(&self) -> bool {
        if self.status_subresource {
            return false;
        }
        let own_types = self.condition_types();
        let status = self.object.part("status").unwrap_or(&Value::Null);
        let is_anothers_current =
            patch::items(&status[CONDITIONS]).iter().chain([status]).any(|stored| {
                stored[OBSERVED_GENERATION].as_i64() == self.object.generation()
                    && !own_types.iter().any(|kind| stored["type"] == *kind)
            });
        is_anothers_current
            && self.memory.conditions.describes(self.content_fingerprint(self.object))
    }

    /// An ignored error leaves no trace in its handler's entry. So a stored `False` stands until
    /// another outcome, unless its reason shows that it has another cause.
    fn ignored_error_in(&self, kind: &str, stored: &Value) -> Option<Problem> {
        let reason = stored["reason"].as_str()?;
        let has_another_cause =
            [RETRYING, WAITING, NOT_STORED].contains(&reason) || reports_a_hold(stored);
        let ignores_errors = self.rules.handlers.iter().any(|handler| {
            handler.retry.errors == Errors::Ignore && handler.condition.as_deref() == Some(kind)
        });
        if stored["status"] != "False" || has_another_cause || !ignores_errors {
            return None;
        }
        let message = stored["message"].as_str().unwrap_or("").into();
        Some(Problem { reason: reason.into(), message, is_final: true })
    }

    /// Whether any of the SDK's own `patches` would change the status of `object`.
    pub(super) fn differs(&self, patches: &[StatusPatch], object: &Object) -> bool {
        let status = object.part("status");
        patches.iter().any(|patch| match patch {
            StatusPatch::SetCondition(wanted) => {
                conditions::find(status, &wanted.kind).is_none_or(|stored| {
                    !wanted.says_the_same_as(stored)
                        || stored[OBSERVED_GENERATION].as_i64() != wanted.generation
                })
            }
            StatusPatch::RemoveCondition(kind) => conditions::find(status, kind).is_some(),
            StatusPatch::Observe(generation) => {
                status.and_then(|status| status[OBSERVED_GENERATION].as_i64()) != *generation
            }
            _ => false,
        })
    }

    /// Whether `patches` would change more than a generation.
    pub(super) fn differs_in_content(&self, patches: &[StatusPatch], object: &Object) -> bool {
        let status = object.part("status");
        patches.iter().any(|patch| match patch {
            StatusPatch::SetCondition(wanted) => conditions::find(status, &wanted.kind)
                .is_none_or(|stored| !wanted.says_the_same_as(stored)),
            StatusPatch::RemoveCondition(kind) => conditions::find(status, kind).is_some(),
            _ => false,
        })
    }

    /// Changes with each edit by a user, and with no write of the status.
    pub(super) fn content_fingerprint(&self, object: &Object) -> u64 {
        fingerprint(object.digest(self.rules.digester(object), &self.rules.operator, false))
    }

    pub(super) fn refuse_condition(&mut self, author: HandlerIndex, why: &str) {
        self.notify_once(Reason::InvalidCondition, Some(author), format!("not written: {why}"));
    }
}

impl Derivation {
    fn note_needed_outcomes(&mut self, group: &Group) {
        self.is_undecided |=
            group.newest_outcome.is_some() && matches!(group.verdict(|_| true), Verdict::Unknown);
        self.due.extend_from_slice(&group.due);
    }
}
