//! Leads the broken operator into the offences that random edits might not bring about.

use anyhow::Result;
use kube::Api;
use operator_testkit::Objects;
use serde_json::json;

use super::{
    journal::Handler,
    subject::{CHILDLESS, DECOY, ORPHANING, SKIPPED, SKIPPED_SIZE},
    users::manifest,
    volume::Volume,
    witness::Witness,
};

/// Leaves each offence but repeats and overlaps, on names that no user touches.
pub async fn stage_offences(
    volumes: &Objects,
    watched: &Api<Volume>,
    witness: &mut Witness,
) -> Result<()> {
    for name in [DECOY, SKIPPED, CHILDLESS, ORPHANING] {
        let volume = volumes.create(manifest(name, SKIPPED_SIZE + 1)).await?;
        let creation =
            (volume["metadata"]["uid"].as_str().unwrap_or_default().into(), Handler::Create, None);
        witness
            .must_see(watched, &format!("the record of {name}"), |seen| {
                seen.recorded.contains_key(&creation) && seen.passwords.contains_key(name)
            })
            .await?;
    }
    volumes.patch(SKIPPED, json!({"spec": {"size": SKIPPED_SIZE}})).await?;
    witness
        .must_see(watched, "the write to a wrong UID", |seen| !seen.mislabelled.is_empty())
        .await?;
    witness.must_see(watched, "an early Ready", |seen| !seen.ready_early.is_empty()).await?;
    volumes.delete(ORPHANING).await?;
    volumes.until_gone(ORPHANING).await?;
    Ok(volumes.delete(DECOY).await?)
}
