//! Builds `status.conditions` for the simulated controllers and the simulated kubelet.

use serde_json::{Value, json};

use super::{
    clock::Now,
    object::{Object, items},
};

/// A copy of an object's conditions, to be edited and put into its next status. A condition that is
/// not set here, such as one that the operator wrote, stays as it is.
pub(super) struct Conditions {
    list: Vec<Value>,
    now: Now,
}

impl Conditions {
    pub(super) fn of(object: &Object, now: Now) -> Self {
        Self { list: items(&object["status"]["conditions"]).cloned().collect(), now }
    }

    /// Adds or replaces a condition, and returns it so that the caller can set further fields. Its
    /// `lastTransitionTime` moves only if its status changes. The server drops an empty `reason` or
    /// `message`.
    pub(super) fn set(
        &mut self,
        condition_type: &str,
        status: &str,
        reason: &str,
        message: &str,
    ) -> &mut Value {
        let found = self.list.iter().position(|condition| condition["type"] == condition_type);
        let index = found.unwrap_or_else(|| {
            self.list.push(json!({"type": condition_type}));
            self.list.len() - 1
        });
        let condition = &mut self.list[index];
        if condition["status"] != status {
            condition["lastTransitionTime"] = self.now.to_json();
        }
        condition["status"] = status.into();
        condition["reason"] = reason.into();
        condition["message"] = message.into();
        condition
    }

    pub(super) fn into_json(self) -> Value {
        self.list.into()
    }
}
