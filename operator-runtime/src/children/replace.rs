//! Deletes a child whose immutable field must change, and makes it again.
//!
//! The two writes may be far apart: the old child can take a while to go, and the process can end
//! in between. The handler's next run then finds the child missing, and creates it. What the new
//! child takes over from the old one waits in the parent's record meanwhile.

use anyhow::{Context as _, Result, bail};
use operator_core::{
    children::{LiveChild, Propagation, Reason, fields, replacement},
    failure::{Cause, Failure},
    json::patch,
    stored::child_record::ChildRecordChange,
};
use serde_json::Value;

use super::{
    apply::Step,
    brake::Redo,
    client::{ChildClient, TRIES, is_stale},
    request::Request,
};
use crate::object_name::ObjectName;

impl ChildClient {
    pub(super) async fn replace(
        &self,
        request: &Request<'_>,
        live: &LiveChild,
        propagation: Propagation,
    ) -> Result<Step> {
        let mut carried = replacement::carried(&request.desired.to_value(), live, propagation);
        let mut body = self.new_body(request);
        if let Some(carried) = &carried {
            patch::merge(&mut body, carried);
        }
        if let Some(precondition) = &request.policy.precondition {
            patch::merge(carried.get_or_insert_default(), &precondition.carried);
        }
        self.check_successor(request, live, body)
            .await
            .context("it stays as it is, since its replacement would be refused")?;
        if self.parent_is_deleting().await? {
            bail!("it is not replaced, since its parent is being deleted");
        }
        if let Some(carried) = carried {
            self.carry(&request.name, carried).await?;
        }
        match self.delete(&live.object, propagation).await {
            Err(failure) if is_stale(&failure) => return Ok(Step::Stale),
            deleted => deleted.context("cannot delete it, to replace it")?,
        }
        let name = self.describe(&request.name);
        tracing::info!("replacing {name}, since an immutable field must change");
        self.count("replaced");
        if let Some(old) = self.read(&request.name).await?
            && old.object.is_deleting()
        {
            return Err(self.wait_for_deletion(&old.object));
        }
        self.create(request, &Redo::Applied(Reason::Changed)).await
    }

    /// Whether the server will create `body` once `live` is gone.
    async fn check_successor(
        &self,
        request: &Request<'_>,
        live: &LiveChild,
        body: Value,
    ) -> Result<(), Failure> {
        let Err(refusal) = self.dry_create(request, live, body).await else { return Ok(()) };
        if *refusal.cause() != Cause::Quota {
            return Err(refusal);
        }
        let old = self.dry_create(request, live, replacement::as_new(&live.object)).await.err();
        if replacement::fits_quota(&refusal, old.as_ref(), &live.object) {
            Ok(())
        } else {
            Err(refusal)
        }
    }

    async fn carry(&self, name: &ObjectName, fields: Value) -> Result<()> {
        let child = self.name_in_record(name);
        let bytes = child.len() + fields.to_string().len();
        if !self.parent_state.lock().record.has_room_for(bytes) {
            bail!(
                "it is not replaced, since the parent's record has no room for the labels and \
                 annotations that others have put on its pod template; remove those"
            );
        }
        self.change_record(ChildRecordChange::Carry(child, fields)).await
    }

    /// What the child of this name has yet to take over from its predecessor.
    pub(crate) fn carried_for(&self, name: &ObjectName) -> Option<Value> {
        let state = self.parent_state.lock();
        let carried = &state.record.notes().carried;
        if carried.is_empty() { None } else { carried.get(&self.name_in_record(name)).cloned() }
    }

    /// An earlier run may have stopped before it deleted the old child, or after it made the new
    /// one. Either way the child that exists has the fields, and the note must not be used again.
    pub(super) async fn settle_earlier_carrying(&self, request: &Request<'_>) -> Result<()> {
        if self.carried_for(&request.name).is_some()
            && let Some(child) = self.read(&request.name).await?
            && !child.object.is_deleting()
            && self.parent(|parent| parent.has(&child))
        {
            self.finish_carrying(request, child).await?;
        }
        Ok(())
    }

    /// If `child` was written with what it takes over, lets go of those fields and of the note.
    pub(super) async fn finish_carrying(
        &self,
        request: &Request<'_>,
        mut child: LiveChild,
    ) -> Result<LiveChild> {
        let Some(carried) = self.carried_for(&request.name) else { return Ok(child) };
        let desired = request.desired.to_value();
        for _ in 0..TRIES {
            if child.is_fresh() {
                let entries =
                    fields::after_carrying(&child, &carried, &desired, &self.cluster.name);
                let amended = match entries {
                    Some(entries) => self.set_managed_fields(&child.object, entries).await,
                    None => Ok(child.clone()),
                };
                if !amended.as_ref().is_err_and(is_stale) {
                    let child = amended?;
                    let name = self.name_in_record(&request.name);
                    self.change_record(ChildRecordChange::CarriedOver(name)).await?;
                    return Ok(child);
                }
            }
            child = self.read_again(&child.object).await?.context("it has been deleted")?;
        }
        bail!("it keeps changing")
    }
}
