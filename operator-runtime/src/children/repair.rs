//! The ways round a refused apply that destroy nothing. Each ends in another apply.

use anyhow::Result;
use operator_core::{
    children::{LiveChild, Repair, admitted, fields, refusal, replacement},
    client::{DryRun, Verb},
    failure::{Cause, Failure},
};
use serde_json::Value;

use super::{
    apply::{CREATE_ONLY, Step},
    client::{ChildClient, is_outage},
    request::Request,
};
use crate::plan_mode;

impl ChildClient {
    /// `failure` is the server's refusal of the last apply over `live`.
    pub(super) async fn repair(
        &self,
        repair: Repair,
        request: &Request<'_>,
        live: &mut LiveChild,
        failure: &Failure,
    ) -> Result<Step> {
        let source = match repair {
            Repair::MergePatch => return self.merge_patch(request, live, failure).await,
            Repair::AsStored => live.clone(),
            Repair::AsAdmitted => match self.as_admitted(request, live).await? {
                Some(admitted) => admitted,
                None => return Ok(Step::Again),
            },
        };
        let desired = request.desired.to_value();
        let mut substituted = desired.clone();
        admitted::substitute(&mut substituted, &source, failure);
        if substituted == desired {
            return Ok(Step::Again);
        }
        let substitute = |body: &mut Value| admitted::substitute(body, &source, failure);
        let step = self.apply_over(request, live, substitute).await?;
        let Step::Done(child) = &step else { return Ok(step) };
        match fields::after_substituting(child, &source, &self.cluster.name) {
            Some(entries) => Ok(self.set_managed_fields(&child.object, entries).await.into()),
            None => Ok(step),
        }
    }

    async fn merge_patch(
        &self,
        request: &Request<'_>,
        live: &mut LiveChild,
        failure: &Failure,
    ) -> Result<Step> {
        let body = self.new_body(request);
        if let Err(create) = self.dry_create(request, live, body.clone()).await
            && (refusal::at_fault(failure, &create) || is_outage(&create))
        {
            return Err(create.into());
        }
        let path = self.path(&request.name);
        let patch = refusal::merge_patch(&body, &live.object, failure);
        match self.write(Verb::AMEND, &path, &patch, Some(&live.object)).await {
            // The server has not stored the patch, and would refuse the apply again.
            Ok(patched) if plan_mode::is_on() => {
                DryRun::cannot_predict(format!("the second of the two writes that {path} needs"));
                Ok(Step::Done(patched))
            }
            Ok(patched) => {
                *live = patched;
                self.apply_over(request, live, |_| {}).await
            }
            refused => Ok(refused.into()),
        }
    }

    /// The child as the server would create it now; `None` if it would not.
    async fn as_admitted(
        &self,
        request: &Request<'_>,
        live: &LiveChild,
    ) -> Result<Option<LiveChild>, Failure> {
        let mut name = request.name.clone();
        name.name = admitted::probe_name(name.name());
        let mut body = self.new_body(request);
        replacement::drop_allocations_of(&live.object, &mut body);
        body["metadata"]["name"] = name.name().into();
        body["metadata"]["resourceVersion"] = CREATE_ONLY.into();
        match self.send(Verb::APPLY.dry_run(), &self.path(&name), &body).await {
            Ok(reply) => self.parse(&reply).map(Some),
            Err(failure) if is_outage(&failure) => Err(failure),
            Err(_) => Ok(None),
        }
    }

    /// Whether the server would create `body` in place of `live`. It validates and admits a create
    /// before it finds the name taken.
    pub(super) async fn dry_create(
        &self,
        request: &Request<'_>,
        live: &LiveChild,
        mut body: Value,
    ) -> Result<(), Failure> {
        replacement::drop_allocations_of(&live.object, &mut body);
        let collection = self.kind().id.collection_path(request.name.namespace());
        match self.send(Verb::CREATE.dry_run(), &collection, &body).await {
            Err(failure) if *failure.cause() != Cause::AlreadyExists => Err(failure),
            _ => Ok(()),
        }
    }
}
