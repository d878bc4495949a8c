//! Reads an object in the API version that its record was written for.
//!
//! The *record* is the operator's annotation on the object, and has digests of what the handlers
//! last saw. Say a release moves its handlers from `v1alpha1` to `v1`. Every object now looks
//! different, and every update handler would run. So the worker reads the object once in the old
//! version, and the planner compares the digests with the object in that version.

use operator_core::{
    failure::{Cause, Failure, Policy},
    object::{Object, managed_fields},
    planner::{Earlier, RecordedIn},
    resource::ResourceId,
    syntax::selector::is_dns_label,
    time::Time,
};

use super::Pass;

/// How often a failed read in the old version is retried, which takes about a minute with the
/// back-off. There is a limit because the server may be unable to convert some object to the old
/// version, and that object's handlers must not wait for ever.
const RETRIES: u8 = 14;

impl Pass<'_> {
    /// Lets the planner move the record to the handlers' API version. The error is the time at
    /// which to retry.
    pub(super) async fn move_to_version(&mut self, recorded: RecordedIn) -> Result<(), Time> {
        let earlier = match self.read_earlier(recorded).await {
            Ok(earlier) => earlier,
            Err(failure) => {
                let is_temporary = matches!(failure.policy(), Policy::Retry | Policy::Login);
                if is_temporary && self.worker_state.version_reads < RETRIES {
                    self.worker_state.version_reads += 1;
                    return Err(self.read_failed(&failure));
                }
                tracing::warn!(
                    "cannot read the object in the API version that its handlers last saw, so \
                     its update and field handlers may run again: {failure}"
                );
                Earlier::NoComparison
            }
        };
        self.worker_state.version_reads = 0;
        self.planner(|planner| planner.move_to_version(&earlier));
        Ok(())
    }

    /// Gets the object in the record's API version. Returns `NoComparison` if that version is
    /// unknown or is the present version, or if the object has been replaced.
    async fn read_earlier(&self, recorded: RecordedIn) -> Result<Earlier, Failure> {
        let Some(version) = self.recorded_version(recorded).await? else {
            return Ok(Earlier::NoComparison);
        };
        // Anybody who may edit the object can write the record, and the version becomes part of a
        // URL. So it must be a plain name.
        if version == self.resource.id.version || !is_dns_label(&version) {
            return Ok(Earlier::NoComparison);
        }
        let earlier_id = ResourceId { version, ..self.resource.id.clone() };
        let path = earlier_id.object_path(self.entry.namespace(), self.entry.name());
        let earlier = match self.cluster.api.get(&path).await {
            Ok(json) => Object::parse(&json),
            Err(failure) if *failure.cause() == Cause::NotServed => return Ok(Earlier::NotServed),
            Err(failure) => return Err(failure),
        };
        if earlier.uid() != &*self.uid {
            // The name now belongs to another object.
            return Ok(Earlier::NoComparison);
        }
        Ok(Earlier::Read(earlier.into()))
    }

    /// The API version of the record. An old record does not name its version, but `managedFields`
    /// has the version in which the annotation was written. The store keeps no `managedFields`, so
    /// in that case this gets the object from the server.
    async fn recorded_version(&self, recorded: RecordedIn) -> Result<Option<String>, Failure> {
        match recorded {
            RecordedIn::Version(version) => Ok(Some(version.to_string())),
            RecordedIn::Unknown => {
                let Some(object) = self.cluster.api.get_optional(&self.object_path()).await? else {
                    return Ok(None);
                };
                let annotation = self.cluster.name.record();
                Ok(managed_fields::version_of_annotation(&object, annotation).map(str::to_owned))
            }
        }
    }
}
