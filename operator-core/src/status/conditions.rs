//! `status.conditions`, changed one type at a time.

use serde_json::{Value, json};

use super::{CONDITIONS, Target, set_member};
use crate::{json::patch, redact::truncated, syntax::condition};

const MESSAGE_LIMIT: usize = 32_768;
const TRANSITION: &str = "lastTransitionTime";

/// What a condition should say.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// Its `type`.
    pub kind: String,
    /// `None` is `Unknown`.
    pub status: Option<bool>,
    /// One word in CamelCase.
    pub reason: String,
    /// For people. It is cut if it is too long.
    pub message: String,
    /// The generation that it is about; `None` for the one at the time of the write.
    pub generation: Option<i64>,
}

impl Condition {
    /// Says why Kubernetes would refuse it.
    pub fn check(&self) -> Result<(), String> {
        condition::check_type(&self.kind)?;
        condition::check_reason(&self.reason)
    }

    pub(super) fn to_json(&self, target: &Target<'_>) -> Value {
        let mut condition = json!({
            "type": self.kind,
            "status": self.status.map_or("Unknown", |holds| if holds { "True" } else { "False" }),
            "reason": self.reason,
            "message": truncated(&self.message, MESSAGE_LIMIT),
            "observedGeneration": target.observed(self.generation.or(target.generation)),
            TRANSITION: target.now.to_string(),
        });
        patch::drop_nulls(&mut condition);
        condition
    }
}

fn all(status: Option<&Value>) -> &[Value] {
    status.and_then(|status| status[CONDITIONS].as_array()).map_or(&[], Vec::as_slice)
}

/// The condition of this type in a status.
pub fn find<'a>(status: Option<&'a Value>, kind: &str) -> Option<&'a Value> {
    all(status).iter().find(|condition| condition["type"] == kind)
}

/// Sets `condition` in place of the one of its type. Its time moves only if its status does.
pub(super) fn set(status: &mut Value, mut condition: Value, target: &Target<'_>) {
    let same_type = |other: &Value, condition: &Value| other["type"] == condition["type"];
    let stored = all(target.stored).iter().find(|stored| same_type(stored, &condition));
    if let Some(stored) = stored
        .filter(|stored| stored["status"] == condition["status"] && stored[TRANSITION].is_string())
    {
        set_member(&mut condition, TRANSITION, stored[TRANSITION].clone());
    }
    let mut list = all(Some(status)).to_vec();
    match list.iter_mut().find(|other| same_type(other, &condition)) {
        Some(place) => *place = condition,
        None => list.push(condition),
    }
    set_member(status, CONDITIONS, list.into());
}

pub(super) fn remove(status: &mut Value, kind: &str) {
    if let Some(Value::Array(list)) = status.get_mut(CONDITIONS) {
        list.retain(|condition| condition["type"] != kind);
    }
}

pub(super) fn replace_all(status: &mut Value, list: &[Value], target: &Target<'_>) {
    if list.is_empty() && !target.kept.is_empty() {
        return;
    }
    let is_spared = |condition: &&Value| {
        target.kept.iter().any(|kind| condition["type"] == *kind)
            && list.iter().all(|listed| listed["type"] != condition["type"])
    };
    let list = list.iter().chain(all(Some(status)).iter().filter(is_spared)).cloned().collect();
    set_member(status, CONDITIONS, list);
}

/// A merge patch for an object without its conditions' times, which differ from one try to the
/// next.
pub(crate) fn without_times(change: &Value) -> Value {
    let mut change = change.clone();
    if let Some(Value::Array(list)) = change.pointer_mut("/status/conditions") {
        for condition in list {
            set_member(condition, TRANSITION, Value::Null);
        }
    }
    change
}
