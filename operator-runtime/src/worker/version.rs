//! Reads an object in the API version of its record, after a release has moved its handlers to
//! another.

use operator_core::{
    failure::{Cause, Failure, Policy},
    object::{Object, managed_fields},
    planner::{Earlier, RecordedIn},
    resource::ResourceId,
    syntax::selector::is_dns_label,
    time::Time,
};

use super::Pass;

/// About a minute. Some objects cannot be converted back, and must not wait for ever.
const TRIES: u8 = 14;

impl Pass<'_> {
    /// The error is the time at which to retry.
    pub(super) async fn move_to_version(&mut self, recorded: RecordedIn) -> Result<(), Time> {
        let earlier = match self.read_earlier(recorded).await {
            Ok(earlier) => earlier,
            Err(failure)
                if matches!(failure.policy(), Policy::Retry | Policy::Login)
                    && self.worker_state.version_reads < TRIES =>
            {
                self.worker_state.version_reads += 1;
                return Err(
                    self.planner(|planner, object| planner.read_failed(object.uid(), &failure))
                );
            }
            Err(_) => Earlier::Same,
        };
        self.worker_state.version_reads = 0;
        self.planner(|planner, object| planner.move_to_version(object, &earlier));
        Ok(())
    }

    async fn read_earlier(&self, recorded: RecordedIn) -> Result<Earlier, Failure> {
        let (api, own) = (&self.cluster.api, &self.resource.id);
        let path = |id: &ResourceId| id.object_path(self.entry.namespace(), self.entry.name());
        let version = match recorded {
            RecordedIn::Version(version) => Some(version.to_string()),
            RecordedIn::Unknown => {
                let whole = api.get_optional(&path(own)).await?.unwrap_or_default();
                managed_fields::version_of_annotation(&whole, self.cluster.name.record())
                    .map(str::to_owned)
            }
        };
        // Anybody who may edit the object can write the record, and the version becomes part of a
        // URL.
        let Some(version) =
            version.filter(|version| *version != own.version && is_dns_label(version))
        else {
            return Ok(Earlier::Same);
        };
        match api
            .get(&path(&ResourceId { version, ..own.clone() }))
            .await
            .map(|json| Object::parse(&json))
        {
            Ok(earlier) if earlier.uid() == &*self.uid => Ok(Earlier::Read(earlier.into())),
            Ok(_) => Ok(Earlier::Same),
            Err(failure) if *failure.cause() == Cause::NotServed => Ok(Earlier::NotServed),
            Err(failure) => Err(failure),
        }
    }
}
