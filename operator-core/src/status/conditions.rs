//! Changes `status.conditions` one type at a time.
//!
//! Handlers, the SDK and other controllers each have their own types of condition in the one list.
//! Setting a condition leaves those of other types alone, with any fields that they have. As
//! Kubernetes' conventions ask, `lastTransitionTime` moves only when the condition's status
//! changes.

use serde_json::{Value, json};

use super::{CONDITIONS, OBSERVED_GENERATION, Target, set_member};
use crate::{
    json::{
        digest::{Digest, DigestKey},
        patch,
    },
    redact::truncated,
    syntax::condition,
};

/// The longest message that the schema of Kubernetes' own `Condition` allows.
const MESSAGE_LIMIT: usize = 32_768;
/// The key of the time at which a condition's status last changed.
pub(crate) const TRANSITION_TIME: &str = "lastTransitionTime";

/// What a condition should say. Its time is added when it is written.
#[derive(Clone, Debug, PartialEq, Hash)]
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

    /// Whether `stored` has this status, reason and message. The generation is not compared.
    pub(crate) fn says_the_same_as(&self, stored: &Value) -> bool {
        // A built-in kind does not store an empty message.
        stored["status"] == self.status_text()
            && stored["reason"] == self.reason
            && stored["message"].as_str().unwrap_or("") == self.message
    }

    fn status_text(&self) -> &'static str {
        match self.status {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        }
    }

    /// The condition as an item of `status.conditions` that has changed just now.
    pub(super) fn to_json(&self, target: &Target<'_>) -> Value {
        let mut condition = json!({
            "type": self.kind,
            "status": self.status_text(),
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

/// The digest of a condition's status and reason. It is stored in the record, so that the operator
/// can later tell whether a condition is still the one that a handler set. The message is left out:
/// a message that changes in each run would cost a write of the record each time.
///
/// Since these digests are stored in clusters, their definition must not change.
pub(crate) fn digest_of(condition: &Value) -> Digest {
    let said = ["status", "reason"].map(|field| condition[field].as_str().unwrap_or(""));
    DigestKey::default().salted("").of(Some(&json!(said)))
}

/// Removes the condition of the type `kind` if its digest is among `digests`, which are those of
/// the values that the handler has set. If another writer has changed the condition, it stays.
pub(super) fn withdraw(status: &mut Value, kind: &str, digests: &[Digest]) {
    if find(Some(status), kind).is_some_and(|stored| digests.contains(&digest_of(stored))) {
        remove(status, kind);
    }
}

/// Sets each condition of a result's `list`.
pub(super) fn set_all(status: &mut Value, list: &[Value], target: &Target<'_>) {
    // Create the list even if the result has no conditions: a status type with a plain `Vec` of
    // conditions does not decode without the list.
    if status[CONDITIONS].is_null() {
        set_member(status, CONDITIONS, json!([]));
    }
    for condition in list {
        set(status, condition.clone(), target);
    }
}
