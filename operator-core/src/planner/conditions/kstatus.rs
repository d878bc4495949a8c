//! `observedGeneration`, `Reconciling` and `Stalled`, which Flux, Helm and kpt read by the rules
//! that are known as kstatus. They sum up the create, update, field, resume and reconcile handlers.

use super::{Derivation, standing::Verdict};
use crate::{
    planner::{
        Handler, HandlerKind, Matcher, Planner,
        due::DueHandlers,
        memory::{Hold, Problem},
    },
    status::{Condition, OBSERVED_GENERATION, StatusPatch},
};

const READY: &str = "Ready";
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";
pub(super) const TYPES: [&str; 2] = [RECONCILING, STALLED];

fn set(kind: &str, status: bool, problem: Problem, generation: Option<i64>) -> StatusPatch {
    let Problem { reason, message, .. } = problem;
    StatusPatch::SetCondition(Condition {
        kind: kind.into(),
        status: Some(status),
        reason,
        message,
        generation,
    })
}

/// Sets `Stalled` or `Reconciling` for a problem, and removes what does not apply.
fn abnormal(problem: Option<Problem>, generation: Option<i64>) -> Vec<StatusPatch> {
    let remove = |kind: &str| StatusPatch::RemoveCondition(kind.into());
    match problem {
        Some(problem) if problem.is_final => {
            vec![remove(RECONCILING), set(STALLED, true, problem, generation)]
        }
        Some(problem) => vec![set(RECONCILING, true, problem, generation), remove(STALLED)],
        None => vec![remove(RECONCILING), remove(STALLED)],
    }
}

/// The patches for kstatus, and whether they say only that work has begun.
struct Kstatus {
    patches: Vec<StatusPatch>,
    can_wait: bool,
}

impl Planner<'_> {
    /// Whether the condition says `Deleting`, whatever its handlers do.
    pub(super) fn is_reserved_for_deletion(&self, kind: &str) -> bool {
        self.rules.kstatus && kind == READY && self.object.is_deleting()
    }

    pub(super) fn derive_kstatus(
        &self,
        derivation: &mut Derivation,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) {
        // An object that no handler selects may be another installation's.
        let is_ours = self.rules.filters().any(|filter| filter.selects(self.object))
            || (self.has_finalizer() && !self.keeps_finalizer_for_a_peer());
        if !is_ours {
            return;
        }
        let kstatus = if self.object.is_deleting() {
            self.kstatus_in_deletion()
        } else {
            self.kstatus_of_handlers(derivation, due, matcher)
        };
        let Some(Kstatus { patches, can_wait }) = kstatus else { return };
        if !derivation.is_news && self.differs(&patches, self.object) {
            derivation.is_news = true;
            derivation.can_wait = can_wait;
        }
        derivation.wanted.patches.extend(patches);
    }

    fn kstatus_of_handlers(
        &self,
        derivation: &mut Derivation,
        due: Option<&DueHandlers>,
        matcher: &mut dyn Matcher,
    ) -> Option<Kstatus> {
        let group = self.group(&|handler: &Handler| handler.kind.converges(), due, matcher);
        derivation.note_needed_outcomes(&group);
        let current = self.object.generation();
        let stored =
            self.object.part("status").and_then(|status| status[OBSERVED_GENERATION].as_i64());
        let problem = match group.verdict(|problem| problem.is_final) {
            Verdict::Problem(problem) => Some(problem.clone()),
            Verdict::Finished => None,
            // An object with only timers, say, is as it should be as soon as it has been seen.
            Verdict::Unknown if !group.applies() && due.is_some() => None,
            // Handlers are due at each start too, and that alone must change nothing.
            Verdict::Unknown if stored == current => return None,
            Verdict::Unknown => {
                let begun = Problem {
                    reason: "Progressing".into(),
                    message: "handlers are running".into(),
                    is_final: false,
                };
                return Some(Kstatus { patches: abnormal(Some(begun), current), can_wait: true });
            }
        };
        let generation =
            self.generation_for(&group, group.has_obstacle() || group.due.is_empty(), stored);
        let mut patches = abnormal(problem, generation);
        patches.push(StatusPatch::Observe(generation));
        Some(Kstatus { patches, can_wait: false })
    }

    fn kstatus_in_deletion(&self) -> Option<Kstatus> {
        // With no finalizer left, the object is about to go.
        self.object.finalizers().next()?;
        let generation = self.object.generation();
        let hold = self.memory.notices.holds().find(|(hold, _)| *hold == Hold::Undecodable);
        let mut ready =
            Problem { reason: "Deleting".into(), message: String::new(), is_final: false };
        let problem = match hold {
            Some((hold, message)) => {
                ready.reason = hold.reason().as_str().into();
                let message = self.rules.secrecy.values_of(self.object).scrub(message);
                Some(Problem { reason: ready.reason.clone(), message, is_final: true })
            }
            None => {
                let mut deletes =
                    self.rules.of_kind(|kind| matches!(kind, HandlerKind::Delete { .. }));
                deletes.find_map(|handler| self.problem_in_progress(handler))
            }
        };
        if let Some(problem) = &problem {
            ready.message.clone_from(&problem.message);
        }
        let can_wait = problem.is_none();
        let mut patches = abnormal(problem, generation);
        patches.extend([set(READY, false, ready, generation), StatusPatch::Observe(generation)]);
        Some(Kstatus { patches, can_wait })
    }
}
