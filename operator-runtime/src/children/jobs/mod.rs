//! Jobs that run once: `once` and `history` of `Children<Job>`, and `apply` of a Job with a TTL.
//!
//! `operator_core::children::jobs` decides, and explains the words. A Job is made without its
//! `ttlSecondsAfterFinished`, and gets that only once its outcome is in the parent's record.
//! Otherwise it could be cleaned up unseen, and would then look as if it had never run.

mod notes;
mod once;
mod ttl;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::batch::v1::Job;
use operator_core::{
    children::{
        Desired,
        jobs::{self, JobEnd, TTL},
    },
    json::patch,
};
use serde_json::{Value, json};

use super::{Children, backend::Backend, memory::InMemory, request, serialize};
use crate::{Permanent, Waiting, object_name::ObjectName};

/// In a unit test, the annotation that has a Job's key.
const KEY_IN_MEMORY: &str = "key";

impl Children<Job> {
    /// Runs `job` once for each `key`, such as a version or `attempt.idempotency_key()`.
    ///
    /// It returns `Ok` once the key's Job has completed, even if that Job has since been cleaned up.
    /// The parent's record keeps the last such key for each name. A Job with a new key waits until
    /// the running Job has ended, and then replaces it. A Job is never changed, so a new `job` with
    /// the same key does nothing.
    ///
    /// ```
    /// # use operator_runtime::prelude::*;
    /// # use k8s_openapi::api::{batch::v1::Job, core::v1::ConfigMap};
    /// # fn migration(_: &ConfigMap) -> Job { Job::default() }
    /// #[on::reconcile(labels = "schema")]
    /// async fn migrate(schema: &ConfigMap, jobs: Children<Job>) -> Result<()> {
    ///     let version = schema.labels().get("version").context("it has no version")?;
    ///     jobs.once(version, migration(schema)).await
    /// }
    /// ```
    ///
    /// In a unit test it waits until the Job's status says that it has ended.
    ///
    /// # Errors
    /// [`Waiting`] while a Job runs. [`Permanent`] if the key's Job has failed, until the key changes
    /// or somebody runs the command `retry`. Otherwise as [`apply`](Self::apply).
    pub async fn once(&self, key: impl AsRef<str>, job: Job) -> Result<()> {
        let refuse = |why: &str| Permanent::new(format!("cannot run a Job once: {why}"));
        let name = job.metadata.name.as_deref().unwrap_or_default();
        ensure!(
            !name.is_empty(),
            refuse("it needs a metadata.name, which is the same for each key")
        );
        ensure!(self.policy.history != Some(0), refuse("`history` must keep at least one Job"));
        ensure!(
            !self.policy.keep,
            refuse("its outcome goes with its parent; leave out `keeping()`")
        );
        let given = serialize(&job)?;
        let desired = request::parse(&given.json, &given.resource)?;
        let key = jobs::digest_of_key(key.as_ref());
        match &self.backend {
            Backend::Cluster(client) => {
                client.note_secrets(&given.json);
                request::check_workload(&desired, &given.json, &given.resource)?;
                Box::pin(client.run_once(key, desired, &self.policy)).await
            }
            Backend::Memory(memory) => {
                once_in_memory(memory, &key.to_hex(), ObjectName::of(&job), desired.to_value())
            }
        }
    }

    /// Has [`once`](Self::once) keep the last `count` Jobs that have ended, with their pods and logs.
    /// Each Job's name then ends in a hash of its key.
    #[must_use]
    pub fn history(&self, count: usize) -> Self {
        self.with(|policy| policy.history = Some(count))
    }
}

/// A Job with no key, as from `collect()`, counts as the Job of any key.
fn once_in_memory(memory: &InMemory, key: &str, name: ObjectName, mut job: Value) -> Result<()> {
    if let Some(live) = memory.get(&name) {
        match JobEnd::of(&live) {
            None => bail!(not_ready(name.name())),
            Some(_) if live.annotation(KEY_IN_MEMORY).is_some_and(|other| other != key) => {}
            Some(JobEnd::Completed) => return Ok(()),
            Some(JobEnd::Failed(message)) => bail!(has_failed(name.name(), &message)),
        }
    }
    memory.remove(&name);
    patch::merge(&mut job, &json!({"metadata": {"annotations": {KEY_IN_MEMORY: key}}}));
    memory.store(job, &Default::default());
    bail!(not_ready(name.name()))
}

fn not_ready(job: &str) -> Waiting {
    Waiting::new(format!("Job {job} is not ready: it has not completed"))
}

fn has_failed(job: &str, message: &str) -> Permanent {
    Permanent::new(format!("Job {job} has failed: {message}; `retry` runs it again"))
}

/// The Job without its TTL, and the TTL, which is null if it had none.
fn split_off_ttl(desired: &Desired<'_>) -> (Value, Value) {
    let mut job = desired.to_value();
    let spec = job.get_mut("spec").and_then(Value::as_object_mut);
    let ttl = spec.and_then(|spec| spec.remove(TTL)).unwrap_or_default();
    (job, ttl)
}
