//! Leads the broken operator into the offences that random edits might not bring about.
//!
//! It uses four Volumes whose names the users never touch; subject.rs says what the broken operator
//! does with each. Repeats and overlaps need no staging, since the broken replicas hold no
//! election.

use anyhow::Result;
use kube::Api;
use operator_testkit::Objects;
use serde_json::json;

use super::{
    journal::Change,
    subject::{CHILDLESS, DECOY, ORPHANING, SKIPPED, SKIPPED_SIZE},
    users::manifest,
    volume::Volume,
    witness::Witness,
};

pub async fn stage_offences(
    volumes: &Objects,
    api: &Api<Volume>,
    witness: &mut Witness,
) -> Result<()> {
    // CHILDLESS gets no ConfigMap, which is a lost child. SKIPPED gets new passwords for ever.
    for name in [DECOY, SKIPPED, CHILDLESS, ORPHANING] {
        let created = volumes.create(manifest(name, SKIPPED_SIZE + 1)).await?;
        let volume: Volume = serde_json::from_value(created)?;
        let creation = Change::Creation { uid: volume.require_uid()?.to_owned() };
        witness
            .must_see(api, &format!("the record of {name}"), |seen| {
                seen.recorded.contains_key(&creation) && seen.passwords.contains_key(name)
            })
            .await?;
    }

    // The update handler skips this size and writes to DECOY, and the old ConfigMap stays.
    volumes.patch(SKIPPED, json!({"spec": {"size": SKIPPED_SIZE}})).await?;
    witness.must_see(api, "the write to a wrong UID", |seen| !seen.wrong_uids.is_empty()).await?;
    witness.must_see(api, "an early Ready", |seen| !seen.ready_early.is_empty()).await?;

    // The delete handler gets a wrong id for this Volume, and its ConfigMap stays behind.
    volumes.delete(ORPHANING).await?;
    volumes.until_gone(ORPHANING).await?;

    // The delete handler fails for good for this Volume, which strands its finalizer.
    Ok(volumes.delete(DECOY).await?)
}
