//! A standard status condition, derived from handlers' outcomes.

use serde_json::{Value, json};

use super::{Fault, Planner, Run, state::Condition};
use crate::{object::Object, patch, redact::truncated, time::Time};

const SUCCEEDED: &str = "Succeeded";
pub(super) const FAILED: &str = "Failed";
pub(super) const RETRYING: &str = "Retrying";
pub(super) const WAITING: &str = "Waiting";

impl Planner<'_> {
    /// The condition after `run`. It is `True` only if no handler that shares it is failing or waiting.
    pub(super) fn condition(&self, run: &Run, fault: Option<&Fault>, seen: &Object) -> Option<Condition> {
        let kind = self.rules.handlers[run.handler].condition.clone()?;
        let keepers = self.rules.handlers.iter().filter(|other| other.condition.as_ref() == Some(&kind));
        let mut troubles = keepers.filter_map(|keeper| {
            let open = self.memory.progress(keeper)?;
            let reason = match (open.parked, open.waiting) {
                (true, _) => FAILED,
                (_, true) => WAITING,
                _ => RETRYING,
            };
            Some((reason, open.error.clone()?))
        });
        let ignored = || fault.map(|fault| (FAILED, truncated(&fault.message, 512)));
        let (reason, message) = troubles.next().or_else(ignored).unwrap_or((SUCCEEDED, String::new()));
        Some(Condition { kind, reason, message, generation: seen.generation() })
    }
}

impl Condition {
    /// Sets the condition in `object`, and leaves the others as they are.
    pub(super) fn set_in(&self, object: &mut Value, before: &Object, now: Time) {
        let own = |condition: &&Value| condition["type"] == *self.kind;
        let status = if self.reason == SUCCEEDED { "True" } else { "False" };
        let stored = before.value()["status"]["conditions"].as_array().into_iter().flatten().find(own);
        let unchanged = stored.filter(|stored| stored["status"] == status);
        let unchanged_since = unchanged.and_then(|stored| stored["lastTransitionTime"].as_str());
        let mut condition = json!({
            "type": self.kind,
            "status": status,
            "reason": self.reason,
            "message": self.message,
            "observedGeneration": self.generation,
            "lastTransitionTime": unchanged_since.map_or_else(|| now.to_string(), str::to_owned),
        });
        patch::drop_nulls(&mut condition);
        let mut conditions = object["status"]["conditions"].as_array().cloned().unwrap_or_default();
        match conditions.iter().position(|condition| own(&condition)) {
            Some(place) => conditions[place] = condition,
            None => conditions.push(condition),
        }
        patch::merge(object, &json!({"status": {"conditions": conditions}}));
    }
}
