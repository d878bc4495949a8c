//! The writes with which [`Workloads`] stands in for the kubelet and the workload controllers.
//!
//! Each write is counted. `Workloads::step` compares the count before and after its work, to learn
//! whether it has changed anything. Each patch carries the `resourceVersion` that it was worked out
//! from, so it never overwrites what the operator or the test has written since.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};

use super::{
    Workloads,
    object::{has_finalizer, items, name},
    status,
};
use crate::{Error, Objects};

impl Workloads {
    /// How many writes have been made so far.
    pub(crate) fn writes(&self) -> usize {
        self.0.writes.load(Ordering::SeqCst)
    }

    /// Merges `status` into the object's status, unless the object has it already.
    pub(super) async fn set_status(
        &self,
        objects: &Objects,
        object: &Value,
        status: Value,
    ) -> Result<(), Error> {
        if status::contains(&object["status"], &status) {
            return Ok(());
        }
        let patch = only_if_unchanged(object, json!({"status": status}));
        self.count_write(objects.patch(&format!("{}/status", name(object)), patch).await)
    }

    /// Removes a finalizer, if the object has it.
    pub(super) async fn remove_finalizer(
        &self,
        objects: &Objects,
        object: &Value,
        finalizer: &str,
    ) -> Result<(), Error> {
        if !has_finalizer(object, finalizer) {
            return Ok(());
        }
        let others: Vec<_> =
            items(&object["metadata"]["finalizers"]).filter(|found| *found != finalizer).collect();
        self.patch(objects, object, json!({"metadata": {"finalizers": others}})).await
    }

    /// Sends a merge patch for the object's metadata or spec.
    pub(super) async fn patch(
        &self,
        objects: &Objects,
        object: &Value,
        patch: Value,
    ) -> Result<(), Error> {
        self.count_write(objects.patch(name(object), only_if_unchanged(object, patch)).await)
    }

    /// Counts the write that got this reply, or returns the server's refusal.
    pub(super) fn count_write(&self, reply: Result<Value, Error>) -> Result<(), Error> {
        match reply {
            Ok(_) => {}
            // Someone else has created, changed or deleted the object since it was read. That
            // counts as a change too, so that the caller reads the object again.
            Err(Error::Api(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => {}
            Err(error) => return Err(error),
        }
        self.0.writes.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }
}

/// Makes `patch` fail with a conflict if `object` has changed since it was read.
fn only_if_unchanged(object: &Value, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
    patch
}
