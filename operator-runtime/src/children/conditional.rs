//! `apply` for a desired object that was worked out from the live child, as that of `Members` is.
//!
//! The plain `apply` sends the same desired object again if the child has changed meanwhile. That
//! would be wrong here: a count of replicas from an old state could remove members.

use anyhow::{Result, bail};
use operator_core::{children::Claim, object::Object};
use serde_json::Value;

use super::{
    ChildPolicy,
    backend::{Backend, Given},
    client::ChildClient,
};
use crate::object_name::ObjectName;

/// The state of the child that the desired object is right for.
#[derive(Clone)]
pub(super) struct Precondition {
    /// The child's UID and generation; `None` if it must be missing.
    judged: Option<(String, Option<i64>)>,
    /// What the child's successor takes over, if the child is replaced.
    pub(super) carried: Value,
}

impl Precondition {
    pub(super) fn holds_for(&self, live: Option<&Object>) -> bool {
        live.map(spec_version) == self.judged
    }
}

fn spec_version(child: &Object) -> (String, Option<i64>) {
    (child.uid().into(), child.generation())
}

/// The [`Precondition`] does not hold.
#[derive(Debug, thiserror::Error)]
#[error("it has changed meanwhile")]
pub(super) struct ChangedMeanwhile;

impl ChildClient {
    /// Applies `desired`, and replaces the child if need be. Returns `None`, and writes nothing, if
    /// the child's spec is no longer that of `judged`.
    pub(crate) async fn apply_if_unchanged(
        &self,
        desired: &Value,
        judged: Option<&Object>,
        carried: Value,
    ) -> Result<Option<Object>> {
        let precondition = Some(Precondition { judged: judged.map(spec_version), carried });
        let policy = ChildPolicy { recreate: true, precondition, ..ChildPolicy::default() };
        let json = serde_json::to_vec(desired)?;
        let given = Given { json, resource: self.kind().id.clone(), kind: self.kind().kind() };
        match Backend::Cluster(self.clone()).apply(&given, &policy).await {
            Ok(child) => Ok(Some(child)),
            Err(error) if error.is::<ChangedMeanwhile>() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The object of that name on the server. Fails if it is somebody else's.
    pub(crate) async fn read_unless_foreign(&self, name: &ObjectName) -> Result<Option<Object>> {
        let Some(live) = self.read(name).await? else { return Ok(None) };
        match self.parent(|parent| parent.claim(&live)) {
            // Its name comes free soon.
            _ if live.object.is_deleting() => Ok(Some(live.object)),
            Claim::Foreign(whose) => bail!(whose),
            Claim::Unowned => Err(ChildPolicy::default().refusal_to_adopt()),
            _ => Ok(Some(live.object)),
        }
    }

    /// This parent's child of that name, from memory. One that is being deleted is left out.
    pub(crate) fn remembered(&self, name: &ObjectName) -> Option<Object> {
        Some(self.get(name)?.object)
    }
}
