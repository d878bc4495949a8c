//! The conditions that the SDK derives from handlers' outcomes.
//!
//! A problem is reported at once. Success is reported only when no other handler that shares the
//! condition is due or has a problem.

use super::{
    Fault, Handler, HandlerIndex, HandlerKind, Matcher, Planner, Run,
    evaluation::DueHandlers,
    input::FilterResult,
    outcome::ERROR_LIMIT,
    state::{Derived, Outdated, Pending, Problem},
};
use crate::{
    object::Object,
    redact::truncated,
    status::{Condition, StatusPatch, conditions},
};

pub(super) const SUCCEEDED: &str = "Succeeded";
pub(super) const FAILED: &str = "Failed";
pub(super) const RETRYING: &str = "Retrying";
pub(super) const WAITING: &str = "Waiting";
/// Under constant changes some reconciler is always due. Success is then reported after this many
/// runs of each.
const RUNS_UNDER_CHURN: usize = 3;

/// How the handlers behind a [`Derived`] part stand.
pub(super) enum Standing {
    Problem(Problem),
    /// One is due, so nothing is known yet.
    Due,
    /// All have finished with this generation.
    Finished(Option<i64>),
}

impl Derived {
    fn depends_on(&self, handler: &Handler) -> bool {
        match self {
            Self::Condition(kind) => handler.condition.as_ref() == Some(kind),
            Self::Kstatus => handler.kind.converges(),
        }
    }
}

impl Outdated {
    pub(super) fn new(part: Derived, object: &Object) -> Self {
        let generation = object.generation();
        Self {
            part,
            author: None,
            generation,
            problem: None,
            ignored: None,
            runs: 0,
            is_decided: false,
        }
    }
}

impl<'p> Planner<'p> {
    /// Notes what `run` has made out of date. Returns whether there is anything.
    pub(super) fn outdate_conditions(
        &mut self,
        run: &Run,
        fault: Option<&Fault>,
        seen: &Object,
    ) -> bool {
        let handler = &self.rules.handlers[run.handler];
        let kstatus = (self.rules.kstatus && handler.kind.converges()).then_some(Derived::Kstatus);
        let mut any = false;
        for part in handler.condition.clone().map(Derived::Condition).into_iter().chain(kstatus) {
            let problem = self.problem(&part, seen);
            self.memory.reported_problem |= problem.is_some();
            let ignored = fault.map(|fault| Problem {
                reason: fault.reason.as_deref().unwrap_or(FAILED).into(),
                message: truncated(&fault.message, ERROR_LIMIT),
                is_final: true,
            });
            let outdated = &mut self.memory.in_flight().outdated;
            let earlier = outdated.extract_if(.., |earlier| earlier.part == part).next();
            let earlier = earlier.filter(|earlier| earlier.generation == seen.generation());
            let runs = earlier.map_or(0, |earlier| earlier.runs) + 1;
            outdated.push(Outdated {
                author: Some(run.handler),
                problem,
                ignored,
                runs,
                ..Outdated::new(part, seen)
            });
            any = true;
        }
        any
    }

    /// An edit that was taken back unseen raises the generation and makes no handler due. kubectl
    /// would wait for ever, so a success is carried over to that generation.
    pub(super) fn outdate_reverted_conditions(
        &mut self,
        object: &Object,
        matcher: &mut dyn Matcher,
    ) {
        let is_derived = |it: &Outdated| it.part != Derived::Kstatus;
        let is_busy = self.memory.pending().next().is_some()
            || self.memory.in_flight.as_ref().is_some_and(|it| it.outdated.iter().any(is_derived));
        // Without the subresource, the write would itself raise the generation.
        if is_busy || !self.status_subresource || object.is_deleting() {
            return;
        }
        let generation = object.generation().unwrap_or_default();
        if self.memory.carried_over_to == generation as u32 {
            return;
        }
        for (_, handler) in self.rules.indexed() {
            let Some(kind) = &handler.condition else { continue };
            let is_behind = conditions::find(object.part("status"), kind).is_some_and(|stored| {
                stored["reason"] == SUCCEEDED
                    && stored["observedGeneration"].as_i64().is_some_and(|seen| seen < generation)
            });
            let has_handled_it = is_behind
                && matches!(handler.kind, HandlerKind::Update | HandlerKind::Reconcile)
                && handler.filter.fields.is_empty()
                && self.memory.known(handler).is_some_and(|entry| {
                    entry.open.is_none() && entry.digest == Some(self.rules.input(handler, object))
                })
                && self.rules.filter_result(handler, object, matcher) == FilterResult::Matches;
            if has_handled_it {
                self.memory.carried_over_to = generation as u32;
                let (part, outdated) =
                    (Derived::Condition(kind.clone()), &mut self.memory.in_flight().outdated);
                if outdated.iter().all(|it| it.part != part) {
                    outdated.push(Outdated::new(part, object));
                }
            }
        }
    }

    /// An interrupted run says nothing, and the next process decides what depends on it.
    pub(super) fn leave_conditions(&mut self, handler: &Handler) {
        self.memory.in_flight().outdated.retain(|it| it.is_decided || !it.part.depends_on(handler));
    }

    /// Works out what to write for all that is out of date, on the newest state. `due` is the
    /// evaluation of that state, if there is one yet.
    pub(super) fn derive_conditions(
        &mut self,
        object: &Object,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) {
        let Some(in_flight) = &mut self.memory.in_flight else { return };
        let mut outdated = std::mem::take(&mut in_flight.outdated);
        let needs_evaluation = due.is_none()
            && outdated.iter().any(|it| it.problem.is_none() && self.is_shared(&it.part));
        let evaluated =
            (needs_evaluation && self.can_evaluate(object)).then(|| self.evaluate(object, matcher));
        let (mut derived, mut author) = (Vec::new(), None);
        for outdated in &mut outdated {
            let standing = self.standing(outdated, object, due.or(evaluated.as_ref()), matcher);
            outdated.is_decided = !matches!(standing, Standing::Due);
            match &outdated.part {
                Derived::Kstatus => derived.extend(self.kstatus(standing, outdated, object)),
                Derived::Condition(kind) if self.is_reserved_for_deletion(kind, object) => {
                    outdated.is_decided = true
                }
                Derived::Condition(kind) => derived.extend(condition(kind, standing, outdated)),
            }
            // A recorded handler counts as unfinished while a write of its own is pending. kstatus
            // needs no such guard against a crash, since the status itself shows when it is out of
            // date.
            let is_own = |author: &HandlerIndex| {
                outdated.part != Derived::Kstatus
                    || !self.rules.handlers[*author].kind.is_recorded()
            };
            author =
                author.or(outdated.author.filter(|author| outdated.is_decided && is_own(author)));
        }
        let in_flight = self.memory.in_flight();
        if in_flight.pending.is_empty()
            && (!derived.is_empty() || outdated.iter().any(|it| it.is_decided))
        {
            in_flight.pending.push_back(Pending { author, ..Pending::default() });
        }
        in_flight.outdated = outdated;
        in_flight.derived = derived;
    }

    /// The types of the conditions that no result may erase.
    pub(super) fn kept_conditions(&self) -> Vec<&str> {
        let of_handlers = self.rules.handlers.iter().flat_map(|handler| {
            handler
                .condition
                .as_deref()
                .into_iter()
                .chain(handler.edited_conditions.iter().copied())
        });
        let edited =
            self.memory.in_flight.iter().flat_map(|in_flight| &in_flight.edited_conditions);
        of_handlers
            .chain(edited.map(String::as_str))
            .chain(self.kstatus_conditions().iter().copied())
            .collect()
    }

    fn handlers_of<'a>(
        &self,
        part: &'a Derived,
    ) -> impl Iterator<Item = (HandlerIndex, &'p Handler)> + use<'a, 'p> {
        self.rules.indexed().filter(|(_, handler)| part.depends_on(handler))
    }

    fn is_shared(&self, part: &Derived) -> bool {
        *part == Derived::Kstatus || self.handlers_of(part).count() > 1
    }

    /// A write with no answer may be in `object`, and would pass for somebody else's change.
    fn can_evaluate(&self, object: &Object) -> bool {
        !object.is_paused_for(&self.rules.operator)
            && self.memory.pending().all(|pending| pending.unconfirmed.is_none())
    }

    fn standing(
        &self,
        outdated: &Outdated,
        object: &Object,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> Standing {
        let part = &outdated.part;
        if let Some(problem) = outdated.problem.clone().or_else(|| self.problem(part, object)) {
            return Standing::Problem(problem);
        }
        if !self.is_shared(part) {
            return Standing::Finished(outdated.generation);
        }
        let Some(due) = due else { return Standing::Due };
        let mut is_ready = false;
        for (index, handler) in self.handlers_of(part) {
            if due.ready.iter().any(|(ready, _)| *ready == index)
                || self.is_about_to_be_woken(handler)
            {
                if !matches!(handler.kind, HandlerKind::Reconcile | HandlerKind::Timer(_)) {
                    return Standing::Due;
                }
                is_ready = true;
            } else if self.has_work(handler, object, matcher) {
                return Standing::Due;
            }
        }
        if !is_ready {
            Standing::Finished(if *part == Derived::Kstatus {
                object.generation()
            } else {
                outdated.generation
            })
        } else if outdated.runs >= RUNS_UNDER_CHURN * self.handlers_of(part).count() {
            Standing::Finished(outdated.generation)
        } else {
            Standing::Due
        }
    }

    /// The first problem among the handlers of `part`. For kstatus, one that is final comes first.
    pub(super) fn problem(&self, part: &Derived, object: &Object) -> Option<Problem> {
        let selecting =
            self.handlers_of(part).filter(|(_, handler)| handler.filter.selects(object));
        let problems = selecting.filter_map(|(_, handler)| self.problem_of(handler));
        problems.min_by_key(|problem| *part == Derived::Kstatus && !problem.is_final)
    }

    pub(super) fn problem_of(&self, handler: &Handler) -> Option<Problem> {
        let open = self.memory.progress(handler)?;
        let usual = match (open.parked, open.waiting) {
            (true, _) => FAILED,
            (_, true) => WAITING,
            _ => RETRYING,
        };
        let reason = open.reason.as_deref().unwrap_or(usual).into();
        Some(Problem { reason, message: open.error.clone()?, is_final: open.parked })
    }

    /// Whether another handler has changes to write that `handler` may follow.
    fn is_about_to_be_woken(&self, handler: &Handler) -> bool {
        let mut authors = self.memory.pending().flat_map(Pending::patch_authors);
        handler.kind.follows_field()
            && authors.any(|author| self.rules.handlers[author].name != handler.name)
    }

    /// Whether a handler that cannot start now has yet to run.
    fn has_work(&self, handler: &Handler, object: &Object, matcher: &mut dyn Matcher) -> bool {
        let entry = self.memory.known(handler);
        let is_unfinished = match handler.kind {
            HandlerKind::Delete { .. } => {
                object.is_deleting() && entry.is_none_or(|entry| !entry.done)
            }
            _ if object.is_deleting() => false,
            HandlerKind::Create => entry.is_none_or(|entry| !entry.done),
            HandlerKind::Timer(_) => {
                entry.is_some_and(|entry| !entry.done)
                    && self.may_have_failed_before(handler, object)
            }
            _ => self.memory.progress(handler).is_some(),
        };
        is_unfinished
            && matches!(
                self.rules.filter_result(handler, object, matcher),
                FilterResult::Matches | FilterResult::Unknown(_)
            )
    }

    /// A timer keeps no record, so until its first tick a `False` from before the start may be its
    /// own.
    fn may_have_failed_before(&self, timer: &Handler, object: &Object) -> bool {
        let stored =
            timer.condition.as_ref().and_then(|kind| conditions::find(object.part("status"), kind));
        let is_false = stored.is_some_and(|stored| {
            stored["status"] == "False"
                && stored["observedGeneration"].as_i64() == object.generation()
        });
        is_false && self.memory.existed_at_start && !self.memory.reported_problem
    }
}

fn condition(kind: &str, standing: Standing, outdated: &Outdated) -> Option<StatusPatch> {
    let problem = match standing {
        Standing::Due => return None,
        Standing::Problem(problem) => Some(problem),
        Standing::Finished(_) => outdated.ignored.clone(),
    };
    let status = Some(problem.is_none());
    let (reason, message) =
        problem.map_or((SUCCEEDED.into(), String::new()), |it| (it.reason, it.message));
    Some(StatusPatch::SetCondition(Condition {
        kind: kind.into(),
        status,
        reason,
        message,
        generation: outdated.generation,
    }))
}
