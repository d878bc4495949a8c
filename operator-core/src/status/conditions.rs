//! Changes `status.conditions` one type at a time.
//!
//! Handlers, the SDK and other controllers each have their own types of condition in the one list.
//! Setting a condition leaves those of other types alone, with any fields that they have. As
//! Kubernetes' conventions ask, `lastTransitionTime` moves only when the condition's status
//! changes.

use serde_json::{Value, json};

use super::{CONDITIONS, OBSERVED_GENERATION, Target, set_member};
use crate::{json::patch, redact::truncated, syntax::condition};

/// The longest message that the schema of Kubernetes' own `Condition` allows.
const MESSAGE_LIMIT: usize = 32_768;
const TRANSITION_TIME: &str = "lastTransitionTime";

/// What a condition should say. Its time is added when it is written.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// The condition's `type`, such as `Ready`.
    pub kind: String,
    /// `True` or `False`. `None` is `Unknown`.
    pub status: Option<bool>,
    /// One word in CamelCase, for programs.
    pub reason: String,
    /// A text for people. It is cut if it is too long.
    pub message: String,
    /// The object's generation that the condition describes. `None` stands for the generation at
    /// the time of the write.
    pub generation: Option<i64>,
}

impl Condition {
    /// Checks the type and the reason. An error says why Kubernetes would refuse them.
    pub fn check(&self) -> Result<(), String> {
        condition::check_type(&self.kind)?;
        condition::check_reason(&self.reason)
    }

    /// The condition as an item of `status.conditions` that has changed just now.
    pub(super) fn to_json(&self, target: &Target<'_>) -> Value {
        let status = match self.status {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let mut condition = json!({
            "type": self.kind,
            "status": status,
            "reason": self.reason,
            "message": truncated(&self.message, MESSAGE_LIMIT),
            OBSERVED_GENERATION: target.observed_generation(self.generation.or(target.generation)),
            TRANSITION_TIME: target.now.to_string(),
        });
        // Some kinds have no generation.
        patch::drop_nulls(&mut condition);
        condition
    }
}

fn conditions_in(status: &Value) -> &[Value] {
    patch::items(&status[CONDITIONS])
}

fn is_same_type(condition: &Value, other: &Value) -> bool {
    condition["type"] == other["type"]
}

/// The condition of the type `kind` in a status.
pub fn find<'a>(status: Option<&'a Value>, kind: &str) -> Option<&'a Value> {
    conditions_in(status?).iter().find(|condition| condition["type"] == kind)
}

/// Puts `condition` in the place of the condition of the same type, or else at the end of the list.
pub(super) fn set(status: &mut Value, mut condition: Value, target: &Target<'_>) {
    if let Some(time) = unchanged_since(&condition, target) {
        set_member(&mut condition, TRANSITION_TIME, time.into());
    }
    let mut list = conditions_in(status).to_vec();
    match list.iter_mut().find(|other| is_same_type(other, &condition)) {
        Some(place) => *place = condition,
        None => list.push(condition),
    }
    set_member(status, CONDITIONS, Value::Array(list));
}

/// The stored `lastTransitionTime`, if the API server already has `condition` with the same status.
fn unchanged_since<'a>(condition: &Value, target: &Target<'a>) -> Option<&'a str> {
    let stored = conditions_in(target.stored?).iter().find(|old| is_same_type(old, condition))?;
    if stored["status"] != condition["status"] {
        return None;
    }
    stored[TRANSITION_TIME].as_str()
}

/// Removes the condition of the type `kind`.
pub(super) fn remove(status: &mut Value, kind: &str) {
    if let Some(Value::Array(list)) = status.get_mut(CONDITIONS) {
        list.retain(|condition| condition["type"] != kind);
    }
}

/// Replaces the conditions with a handler's `list`. A condition that the SDK maintains stays,
/// unless `list` has one of the same type.
pub(super) fn replace_all(status: &mut Value, list: &[Value], target: &Target<'_>) {
    // If the SDK maintains conditions, the status type has a `conditions` field for them. A handler
    // that returns that field empty has only left it at its default, and means to erase nothing.
    if list.is_empty() && !target.kept.is_empty() {
        return;
    }
    let mut new_list = list.to_vec();
    for condition in conditions_in(status) {
        let is_the_sdks = target.kept.iter().any(|kind| condition["type"] == *kind);
        if is_the_sdks && !list.iter().any(|listed| is_same_type(listed, condition)) {
            new_list.push(condition.clone());
        }
    }
    set_member(status, CONDITIONS, Value::Array(new_list));
}

/// The merge patch `change` without the times of its conditions. Two tries of the same write differ
/// in those times, and compare equal without them.
pub(crate) fn without_times(change: &Value) -> Value {
    let mut change = change.clone();
    if let Some(Value::Array(list)) = change.pointer_mut("/status/conditions") {
        for condition in list {
            set_member(condition, TRANSITION_TIME, Value::Null);
        }
    }
    change
}
