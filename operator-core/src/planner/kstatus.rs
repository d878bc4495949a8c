//! `observedGeneration`, `Reconciling` and `Stalled`, which Flux, Helm and kpt read through
//! kstatus.

use super::{
    HandlerKind, Planner,
    condition::Standing,
    state::{Derived, Outdated, Problem},
};
use crate::{
    object::Object,
    status::{Condition, OBSERVED_GENERATION, StatusPatch, conditions},
};

const READY: &str = "Ready";
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";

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
fn abnormal(problem: Option<Problem>, generation: Option<i64>) -> [StatusPatch; 2] {
    [(RECONCILING, false), (STALLED, true)].map(|(kind, is_final)| match &problem {
        Some(problem) if problem.is_final == is_final => {
            set(kind, true, problem.clone(), generation)
        }
        _ => StatusPatch::RemoveCondition(kind.into()),
    })
}

fn is_observed(object: &Object) -> bool {
    object.part("status").and_then(|status| status[OBSERVED_GENERATION].as_i64())
        == object.generation()
}

impl Planner<'_> {
    pub(super) fn kstatus_conditions(&self) -> &'static [&'static str] {
        if self.rules.kstatus { &[RECONCILING, STALLED] } else { &[] }
    }

    /// Whether the condition says `Deleting`, whatever its handlers do.
    pub(super) fn is_reserved_for_deletion(&self, kind: &str, object: &Object) -> bool {
        self.rules.kstatus && kind == READY && object.is_deleting()
    }

    /// Notes a status that is out of date although no handler has finished, as after an edit or a
    /// crash.
    pub(super) fn outdate_kstatus(&mut self, object: &Object) {
        if !self.rules.kstatus {
            return;
        }
        let is_abnormal = [RECONCILING, STALLED]
            .iter()
            .any(|kind| conditions::find(object.part("status"), kind).is_some());
        // An object that no handler selects may be another installation's.
        let has_finalizer =
            self.rules.has_finalizer(object) && !self.keeps_finalizer_for_a_peer(object);
        let is_ours = has_finalizer || self.rules.filters().any(|filter| filter.selects(object));
        let may_differ = match object.is_deleting() {
            true => object.finalizers().next().is_some(),
            false => is_abnormal || !is_observed(object) || self.obstacle(object).is_some(),
        };
        if is_ours && may_differ {
            let outdated = &mut self.memory.in_flight().outdated;
            if outdated.iter().all(|outdated| outdated.part != Derived::Kstatus) {
                outdated.push(Outdated::new(Derived::Kstatus, object));
            }
        }
    }

    pub(super) fn kstatus(
        &self,
        standing: Standing,
        outdated: &Outdated,
        object: &Object,
    ) -> Vec<StatusPatch> {
        let current = object.generation();
        let (problem, generation) = match (standing, self.obstacle(object)) {
            _ if object.is_deleting() => return self.deleting(object),
            (_, Some(obstacle)) => (Some(obstacle), current),
            (Standing::Problem(problem), _) => (Some(problem), outdated.generation),
            (Standing::Finished(generation), _) => (None, generation),
            // Handlers are due at each start too, and that alone must change nothing.
            (Standing::Due, _) if is_observed(object) => return Vec::new(),
            (Standing::Due, _) => {
                let begun = Problem {
                    reason: "Progressing".into(),
                    message: "handlers are running".into(),
                    is_final: false,
                };
                return abnormal(Some(begun), current).into();
            }
        };
        abnormal(problem, generation)
            .into_iter()
            .chain([StatusPatch::Observe(generation)])
            .collect()
    }

    /// What keeps the object from converging, other than a handler's error.
    fn obstacle(&self, object: &Object) -> Option<Problem> {
        let in_flight = self.memory.in_flight.as_ref()?;
        let rejected = in_flight
            .status_rejected_at
            .filter(|at| Some(*at) == object.generation())
            .map(|_| "ResultRejected");
        let reason = in_flight.holds.first().map(|hold| hold.reason()).or(rejected)?;
        Some(Problem {
            reason: reason.into(),
            message: format!("see the object's {reason} Event"),
            is_final: true,
        })
    }

    fn deleting(&self, object: &Object) -> Vec<StatusPatch> {
        let mut deletes = self.rules.of_kind(|kind| matches!(kind, HandlerKind::Delete { .. }));
        let problem = deletes.find_map(|handler| self.problem_of(handler));
        let message = problem.as_ref().map(|problem| problem.message.clone()).unwrap_or_default();
        let ready = set(
            READY,
            false,
            Problem { reason: "Deleting".into(), message, is_final: false },
            object.generation(),
        );
        let rest = [ready, StatusPatch::Observe(object.generation())];
        abnormal(problem, object.generation()).into_iter().chain(rest).collect()
    }
}
