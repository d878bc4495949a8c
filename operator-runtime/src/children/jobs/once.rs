//! `once`: asks core for the next step of one key, carries that out, and asks again.

use anyhow::{Context as _, Result, bail};
use operator_core::{
    children::{
        Desired,
        jobs::{self, JobRun, SeriesJob, Step},
    },
    client::Verb,
    json::{digest::Digest, patch},
    object::Object,
    stored::job_note::JobNote,
    workloads::names::plain_prefix,
};
use serde_json::{Value, json};

use super::{TTL, has_failed, not_ready, split_off_ttl};
use crate::{
    Waiting,
    children::{
        ChildPolicy,
        client::{ChildClient, TRIES, is_stale, name_of},
        is_outage, request,
    },
    object_name::ObjectName,
};

/// A Job's name is the value of a label on its pods, and so has at most this many characters.
const LONGEST_NAME: usize = 63;
/// How many hex digits of the key's digest end the name of a Job in a history.
const HASH_DIGITS: usize = 10;

/// One call of `once`.
struct Once<'a> {
    client: &'a ChildClient,
    policy: &'a ChildPolicy,
    key: Digest,
    desired: Desired<'a>,
    /// The name that the handler has given the Job, which names the series.
    series_name: ObjectName,
    /// The name of this key's Job.
    name: ObjectName,
}

impl ChildClient {
    pub(super) async fn run_once(
        &self,
        key: Digest,
        desired: Desired<'_>,
        policy: &ChildPolicy,
    ) -> Result<()> {
        let namespace = desired.meta("namespace").map(Into::into);
        let name = desired.meta("name").unwrap_or_default().into();
        let series_name = self.locate(ObjectName { namespace, name })?;
        let mut name = series_name.clone();
        if policy.history.is_some() {
            let start = plain_prefix(name.name(), LONGEST_NAME - HASH_DIGITS - 1);
            name.name = format!("{start}-{}", &key.to_hex()[..HASH_DIGITS]);
        }
        Once { client: self, policy, key, desired, series_name, name }.run().await
    }
}

impl Once<'_> {
    async fn run(&self) -> Result<()> {
        let mut note = self.client.job_note(&self.series_name);
        let mut series = self.series_in_store();
        for _ in 0..TRIES {
            if let Some(keyed) = self.key_an_earlier_job(&note, &series).await? {
                self.put(&mut series, keyed);
            }
            if note.applied {
                note = self.note_after_apply(note);
                self.client.store_job_note(note.clone()).await?;
            }
            match jobs::next_step(self.key, self.name.name(), &note, &series) {
                Step::Completed => return self.clean_up(&series).await,
                Step::Failed(message) => {
                    self.clean_up(&series).await?;
                    bail!(has_failed(
                        self.own_job(&series).map_or(self.name.name(), Object::name),
                        message
                    ));
                }
                Step::Wait(other) => return Err(self.wait_for(other)),
                Step::Note(next) => {
                    self.client.store_job_note(next.clone()).await?;
                    note = next;
                }
                Step::Delete(ended) => {
                    let ended = ended.job.clone();
                    series.retain(|it| it.job.uid() != ended.uid());
                    if let Some(changed) = self.delete(&ended).await? {
                        self.put(&mut series, changed);
                    }
                }
                Step::Create => {
                    let job = self.find_or_create(&note, &series).await?;
                    self.put(&mut series, job);
                }
            }
        }
        bail!("cannot run {}: it keeps changing", self.client.describe(&self.name))
    }

    /// This parent's Jobs of the series, including those that are being deleted.
    fn series_in_store(&self) -> Vec<SeriesJob> {
        let client = self.client;
        let mut series = Vec::new();
        for entry in client.entries() {
            if entry.namespace() == self.series_name.namespace()
                && let Some(child) = client.stored_in(&entry)
                && client.parent(|parent| parent.has(&child))
            {
                let run = JobRun::on(&child.object, &client.cluster.name);
                let name = run.as_ref().map_or(child.object.name(), |run| &run.name);
                if name == self.series_name.name() {
                    series.push(SeriesJob { job: child.object, run });
                }
            }
        }
        series
    }

    /// Adds a Job to `series`, in place of an earlier state of it.
    fn put(&self, series: &mut Vec<SeriesJob>, job: Object) {
        series.retain(|known| known.job.name() != job.name());
        series.push(SeriesJob { run: JobRun::on(&job, &self.client.cluster.name), job });
    }

    fn own_job<'s>(&self, series: &'s [SeriesJob]) -> Option<&'s Object> {
        let own = series.iter().find(|it| it.run.as_ref().is_some_and(|run| run.key == self.key));
        own.map(|own| &own.job)
    }

    fn annotation(&self, series: &[SeriesJob]) -> Value {
        let highest = series.iter().filter_map(|it| Some(it.run.as_ref()?.number)).max();
        let number = highest.map_or(0, |highest| highest.saturating_add(1));
        let run = JobRun { name: self.series_name.name().into(), key: self.key, number };
        run.to_patch(&self.client.cluster.name)
    }

    /// An earlier release has made the same Job with `apply`. That Job is the run for the first key,
    /// so that an upgrade repeats no migration. Returns the Job once it has that key.
    async fn key_an_earlier_job(
        &self,
        note: &JobNote,
        series: &[SeriesJob],
    ) -> Result<Option<Object>> {
        let client = self.client;
        let [SeriesJob { job, run: None }] = series else { return Ok(None) };
        let has_run_once = !note.applied && (note.completed.is_some() || note.failed.is_some());
        if has_run_once || job.is_deleting() || !self.is_as_desired(job).await? {
            return Ok(None);
        }
        let mut metadata = self.annotation(series);
        metadata["uid"] = job.uid().into();
        let patch = patch::under("metadata", metadata);
        let path = client.path(&name_of(job));
        let keyed = client.write(Verb::AMEND, &path, &patch, Some(job)).await;
        Ok(Some(keyed.with_context(|| format!("cannot give Job {} its key", job.name()))?.object))
    }

    /// A digest cannot tell after a restore, which gives the parent another UID. A Job's template is
    /// immutable, so the server refuses the dry run of any other.
    async fn is_as_desired(&self, job: &Object) -> Result<bool> {
        let client = self.client;
        if client.was_applied_from(job, &self.desired)? {
            return Ok(true);
        }
        let (mut body, _) = split_off_ttl(&self.desired);
        patch::drop_nulls(&mut body);
        patch::merge(&mut body, &json!({"apiVersion": "batch/v1", "kind": "Job"}));
        match client.send(Verb::APPLY.dry_run(), &client.path(&self.series_name), &body).await {
            Err(failure) if is_outage(&failure) => {
                Err(failure).with_context(|| format!("cannot examine Job {}", job.name()))
            }
            reply => Ok(reply.is_ok()),
        }
    }

    /// An earlier release has run a Job of this name with `apply` and a TTL. If that was the same Job
    /// and it has completed, so has this key.
    fn note_after_apply(&self, note: JobNote) -> JobNote {
        let keys = self.client.keys_of(&split_off_ttl(&self.desired).0);
        let completed = note.completed.filter(|key| keys.contains(key)).map(|_| self.key);
        JobNote { name: note.name, completed, ..JobNote::default() }
    }

    fn wait_for(&self, other: &SeriesJob) -> anyhow::Error {
        let name = other.job.name();
        if other.job.is_deleting() {
            self.client.wait_for_deletion(&other.job).context(format!("cannot run Job {name}"))
        } else if other.run.as_ref().is_some_and(|run| run.key == self.key) {
            not_ready(name).into()
        } else {
            Waiting::new(format!("Job {name} is still running for an earlier key")).into()
        }
    }

    /// Deletes a Job that has ended. If it has changed meanwhile, returns its present state instead.
    async fn delete(&self, job: &Object) -> Result<Option<Object>> {
        let client = self.client;
        client.require_note_stored(&self.series_name).await?;
        let deleted = match client.delete(job, jobs::propagation(job)).await {
            Err(failure) if is_stale(&failure) => client.read_again(job).await,
            deleted => deleted.map(|()| None),
        };
        client.release_brake(&name_of(job));
        let changed = deleted.with_context(|| format!("cannot delete Job {}", job.name()))?;
        Ok(changed.map(|live| live.object))
    }

    /// The server may have the Job although the store lacks it, as after a reply that was lost.
    async fn find_or_create(&self, note: &JobNote, series: &[SeriesJob]) -> Result<Object> {
        let client = self.client;
        if let Some(found) = client.find_ensured(&self.name, self.policy).await? {
            return Ok(found);
        }
        client.require_room_for(note)?;
        let (mut job, _) = split_off_ttl(&self.desired);
        patch::merge(&mut job["metadata"], &self.annotation(series));
        job["metadata"]["name"] = self.name.name().into();
        let json = serde_json::to_vec(&job)?;
        let job = request::parse(&json, &client.kind().id)?;
        client.create_ensured(&self.name, job, "Job", self.policy).await
    }

    /// The key's outcome is stored, so its Job gets its TTL, and older Jobs go.
    async fn clean_up(&self, series: &[SeriesJob]) -> Result<()> {
        for ended in jobs::surplus(series, self.key, self.policy.history.unwrap_or(1)) {
            // A Job that has changed meanwhile goes at the next call.
            self.delete(&ended.job).await?;
        }
        match self.own_job(series) {
            Some(job) if self.desired.has_in_spec(TTL) => {
                self.client.set_ttl(job, &self.series_name, &split_off_ttl(&self.desired).1).await
            }
            _ => Ok(()),
        }
    }
}
