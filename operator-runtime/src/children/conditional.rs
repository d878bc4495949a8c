//! `apply` for a desired object that was worked out from the live child, as that of `Members` and
//! that of a paced workload are.
//!
//! The plain `apply` sends the same desired object again if the child has changed meanwhile. That
//! would be wrong here: a count of replicas from an old state could remove members.

use anyhow::{Result, bail};
use futures::future::BoxFuture;
use operator_core::{
    children::{Claim, LiveChild, fields},
    object::Object,
};
use serde_json::Value;

use super::{
    ChildPolicy,
    backend::{Backend, Given},
    client::ChildClient,
    request,
};
use crate::{Permanent, object_name::ObjectName};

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

/// Applies desired objects for a layer above children, which first works out from the live child
/// what may be applied.
pub(crate) trait Applier: Send + Sync {
    /// `json` is the desired object.
    fn apply<'a>(
        &'a self,
        client: &'a ChildClient,
        json: &'a [u8],
        policy: &'a ChildPolicy,
    ) -> BoxFuture<'a, Result<Object>>;
}

impl ChildClient {
    /// Checks the JSON of a desired object as `apply` does. Returns the object's name, and the
    /// object in the form that `apply` would send.
    pub(crate) fn check_desired(&self, json: &[u8]) -> Result<(ObjectName, Value)> {
        let resource = &self.kind().id;
        let desired = request::parse(json, resource)?;
        self.note_secrets(json);
        request::check_workload(&desired, json, resource)?;
        let Some(name) = desired.meta("name") else {
            bail!(Permanent::new(format!("the {} needs a metadata.name", self.kind().kind())));
        };
        let namespace = desired.meta("namespace").map(Into::into);
        Ok((self.locate(ObjectName { namespace, name: name.into() })?, desired.to_value()))
    }

    /// Applies `desired`. Returns `None`, and writes nothing, if the child's spec is no longer that
    /// of `judged`.
    pub(crate) async fn apply_if_unchanged(
        &self,
        desired: &Value,
        judged: Option<&Object>,
        carried: Value,
        policy: &ChildPolicy,
    ) -> Result<Option<Object>> {
        let precondition = Some(Precondition { judged: judged.map(spec_version), carried });
        let policy = ChildPolicy { precondition, applier: None, ..policy.clone() };
        let json = serde_json::to_vec(desired)?;
        let given = Given { json, resource: self.kind().id.clone(), kind: self.kind().kind() };
        match Backend::Cluster(self.clone()).apply(&given, &policy).await {
            Ok(child) => Ok(Some(child)),
            Err(error) if error.is::<ChangedMeanwhile>() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The object of that name on the server. Fails if it is somebody else's, or if it is nobody's
    /// and `policy` does not adopt it.
    pub(crate) async fn read_unless_foreign(
        &self,
        name: &ObjectName,
        policy: &ChildPolicy,
    ) -> Result<Option<LiveChild>> {
        let Some(live) = self.read(name).await? else { return Ok(None) };
        match self.parent(|parent| parent.claim(&live)) {
            // Its name comes free soon.
            _ if live.object.is_deleting() => Ok(Some(live)),
            Claim::Foreign(whose) => bail!(whose),
            Claim::Unowned if !self.adopts(&live, policy) => Err(policy.refusal_to_adopt()),
            _ => Ok(Some(live)),
        }
    }

    /// This parent's child of that name, from memory. One that is being deleted is left out.
    pub(crate) fn remembered(&self, name: &ObjectName) -> Option<LiveChild> {
        self.get(name)
    }

    /// Whether the next apply takes over the fields that others have in the pod template of `live`,
    /// as it does when it adopts a workload.
    pub(crate) fn takes_over_template(&self, live: &LiveChild) -> bool {
        self.parent(|parent| parent.claim(live)) == Claim::Unowned
            || fields::takes_over_template(live, &self.cluster.name)
    }
}
