//! Stores a Job's outcome in its parent's record, and then lets the Job be cleaned up.

use anyhow::{Context as _, Result, ensure};
use operator_core::{
    client::Verb,
    object::Object,
    stored::{child_record::ChildRecordChange, job_note::JobNote},
};
use serde_json::{Value, json};

use super::TTL;
use crate::{
    Permanent,
    children::client::{ChildClient, is_stale, name_of},
    object_name::ObjectName,
};

/// The most bytes that a note takes in the record, beside the Job's name.
const NOTE_BYTES: usize = 512;

impl ChildClient {
    /// The record's note on the Jobs of this name, which is empty if the record has none.
    pub(super) fn job_note(&self, name: &ObjectName) -> JobNote {
        let name = self.name_in_record(name);
        let record = self.parent_state.lock().record.clone();
        let stored = record.notes().jobs.iter().find(|note| note.name == name).cloned();
        stored.unwrap_or(JobNote { name, ..JobNote::default() })
    }

    /// A Job whose outcome could not be stored would run again and again, so it must not begin.
    pub(super) fn require_room_for(&self, note: &JobNote) -> Result<()> {
        let record = self.parent_state.lock().record.clone();
        let is_stored = record.notes().jobs.iter().any(|stored| stored.name == note.name);
        ensure!(
            is_stored || record.has_room_for(note.name.len() + NOTE_BYTES),
            Permanent::new(
                "the parent's record has no room for the outcome of one more Job; use few names, \
                 and tell the runs apart by the key of `once`"
            )
        );
        Ok(())
    }

    /// Returns once the note is stored. A parent that is about to go may have no record any more.
    pub(super) async fn store_job_note(&self, mut note: JobNote) -> Result<()> {
        let tick = self.context.call.run.tick.as_ref().and_then(|tick| tick.as_ref().ok());
        note.tick = tick.map(|tick| tick.scheduled);
        note.timer = tick.map(|_| self.handler().to_owned());
        if self.can_change_record() {
            self.change_record(ChildRecordChange::JobEnded(note.into())).await?;
        }
        Ok(())
    }

    /// After a write that has failed, a note is only in memory. Its Job must not go before the note
    /// is stored. If it is stored already, this sends no request.
    pub(super) async fn require_note_stored(&self, name: &ObjectName) -> Result<()> {
        let note = self.job_note(name);
        if (note.completed.is_some() || note.failed.is_some()) && self.can_change_record() {
            self.change_record(ChildRecordChange::JobEnded(note.into())).await?;
        }
        Ok(())
    }

    /// Gives a Job its TTL. The patch has a field manager of its own, so a later apply of the Job
    /// without a TTL leaves the TTL alone. `noted_as` is the name in the Job's note.
    pub(super) async fn set_ttl(
        &self,
        job: &Object,
        noted_as: &ObjectName,
        ttl: &Value,
    ) -> Result<()> {
        let name = name_of(job);
        // The Job is about to be deleted, and that is no rival's doing.
        self.release_brake(&name);
        if ttl.is_null() || job.value()["spec"][TTL] == *ttl || !self.can_change_record() {
            return Ok(());
        }
        self.require_note_stored(noted_as).await?;
        let patch = json!({"metadata": {"uid": job.uid()}, "spec": {TTL: ttl}});
        match self.write(Verb::AMEND, &self.path(&name), &patch, Some(job)).await {
            Err(failure) if !is_stale(&failure) => Err(failure)
                .with_context(|| format!("cannot give {} its TTL", self.describe(&name))),
            _ => Ok(()),
        }
    }
}
