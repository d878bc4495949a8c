//! `apply` of a Job that has `ttlSecondsAfterFinished`.
//!
//! A reconciler would make such a Job again each time that Kubernetes has cleaned it up. So the Job's
//! outcome is noted under the digest of its spec, which is its key. Once the Job is gone, `apply`
//! returns a *stand-in*: the desired Job, with a status that says how the real one has ended.

use anyhow::{Context as _, Result};
use k8s_openapi::api::batch::v1::Job;
use operator_core::{
    children::{Desired, jobs::JobEnd},
    json::digest::{Digest, DigestKey},
    object::Object,
    planner::Cause,
    stored::{job_note::JobNote, mark::Mark},
};
use serde_json::{Value, json};

use super::split_off_ttl;
use crate::{
    children::{
        ChildPolicy,
        client::{ChildClient, name_of},
        request,
    },
    object_name::ObjectName,
};

impl ChildClient {
    pub(in crate::children) async fn apply_job_with_ttl(
        &self,
        desired: Desired<'_>,
        policy: &ChildPolicy,
    ) -> Result<Object> {
        let (job, ttl) = split_off_ttl(&desired);
        let json = serde_json::to_vec(&job)?;
        let mut request = self.request(request::parse(&json, &self.kind().id)?, "Job", policy)?;
        let name = request.name.clone();
        let note = self.job_note(&name);
        let [key, key_without_secret] = self.keys_of(&job);
        let end = noted_end(&note, key).or(noted_end(&note, key_without_secret));
        match (self.get(&name), end) {
            (None, Some(end)) => return Ok(stand_in(job, &name, &end)),
            // An earlier release has applied this very Job, with its TTL.
            (Some(live), _) if self.was_applied_from(&live.object, &desired)? => {
                request = self.request(desired, "Job", policy)?;
            }
            // The Job has ended and may be cleaned up at any moment. An apply might make it anew.
            (Some(live), Some(end)) if JobEnd::of(&live.object).as_ref() == Some(&end) => {
                self.set_ttl(&live.object, &name, &ttl).await?;
                return Ok(live.object);
            }
            _ => {}
        }

        let applied = self.apply(&request).await?;
        match JobEnd::of(&applied) {
            Some(end) => self.finish_job(&applied, end, key, &ttl).await?,
            None => self.finish_job_after_success(&applied, key, ttl),
        }
        Ok(applied)
    }

    /// The Job's key under the operator's digest key, and under none. A release that turns the digest
    /// key on must not run the Job again.
    ///
    /// A nightly timer applies the same spec each night, and means a new run. So does an update
    /// handler at each change. Only a reconciler or a daemon repeats itself for no new reason.
    pub(super) fn keys_of(&self, job: &Value) -> [Digest; 2] {
        let (rules, uid) = (&self.parents().rules, self.scope.object.uid());
        let run = &self.context.call.run;
        let occasion =
            if self.looks_again() { None } else { Some(run.idempotency_key(rules, uid)) };
        let key = json!([job["spec"], occasion]);
        [&rules.key, &DigestKey::default()].map(|secret| secret.salted(uid).of(Some(&key)))
    }

    /// Whether the handler will see its Job end even if it succeeds now.
    fn looks_again(&self) -> bool {
        matches!(self.context.call.run.cause, Cause::Reconcile | Cause::Daemon)
    }

    /// Whether the last `apply` of `job` was given this desired object.
    pub(super) fn was_applied_from(&self, job: &Object, desired: &Desired<'_>) -> Result<bool> {
        let policy = ChildPolicy::default();
        let request = self.request(desired.clone(), "Job", &policy)?;
        let Some(mark) = Mark::on(job, &self.cluster.name) else { return Ok(false) };
        let digests = [&self.parents().rules.key, &DigestKey::default()]
            .map(|key| request.desired.digest(key.salted(self.scope.object.uid())));
        Ok(digests.contains(&mark.applied))
    }

    async fn finish_job(&self, job: &Object, end: JobEnd, key: Digest, ttl: &Value) -> Result<()> {
        let note = self.job_note(&name_of(job));
        let noted = JobNote { applied: true, ..end.added_to(&note, key, job.uid()) };
        if noted != note {
            self.store_job_note(noted).await?;
        }
        self.set_ttl(job, &name_of(job), ttl).await
    }

    /// A reconciler runs again when its Job ends. Any other handler that succeeds without waiting for
    /// its Job may never look again, so that Job counts as run and gets its TTL then.
    fn finish_job_after_success(&self, job: &Object, key: Digest, ttl: Value) {
        if let Some(after_success) = &self.scope.after_success
            && !self.looks_again()
        {
            let job = job.clone();
            after_success.lock().push(Box::new(move |context| {
                Box::pin(async move {
                    let client = Self::of::<Job>(&context)?;
                    let finished = client.finish_job(&job, JobEnd::Completed, key, &ttl).await;
                    finished.with_context(|| format!("cannot leave Job {} to run", job.name()))
                })
            }));
        }
    }
}

/// How the run for `key` has ended, unless somebody has asked to retry it.
fn noted_end(note: &JobNote, key: Digest) -> Option<JobEnd> {
    match &note.failed {
        Some(failed) if failed.key == key && failed.retry => None,
        Some(failed) if failed.key == key => Some(JobEnd::Failed(failed.message.clone())),
        _ if note.completed == Some(key) => Some(JobEnd::Completed),
        _ => None,
    }
}

fn stand_in(mut job: Value, name: &ObjectName, end: &JobEnd) -> Object {
    job["metadata"]["namespace"] = name.namespace().into();
    job["status"] = match end {
        JobEnd::Completed => {
            json!({"succeeded": 1, "conditions": [{"type": "Complete", "status": "True"}]})
        }
        JobEnd::Failed(message) => {
            let failed = json!({"type": "Failed", "status": "True", "message": message});
            json!({"failed": 1, "conditions": [failed]})
        }
    };
    job.into()
}
