//! Leads the broken operator into the offences that random edits might not bring about.

use anyhow::Result;
use kube::Api;
use operator_testkit::Objects;
use serde_json::json;

use super::{
    journal::Handler,
    subject::{DECOY, SKIPPED_SIZE, Volume},
    users::manifest,
    witness::Witness,
};

const SKIPPED: &str = "skipped";

/// Leaves a lost change, a write to a wrong UID and a stranded finalizer, on names that no user touches.
pub async fn stage_offences(volumes: &Objects, watched: &Api<Volume>, witness: &mut Witness) -> Result<()> {
    for name in [DECOY, SKIPPED] {
        let volume = volumes.create(manifest(name, SKIPPED_SIZE + 1)).await?;
        let creation = (volume["metadata"]["uid"].as_str().unwrap_or_default().into(), Handler::Create, None);
        witness
            .must_see(watched, &format!("the record of {name}"), |seen| seen.recorded.contains_key(&creation))
            .await?;
    }
    volumes.patch(SKIPPED, json!({"spec": {"size": SKIPPED_SIZE}})).await?;
    witness.must_see(watched, "the write to a wrong UID", |seen| !seen.mislabelled.is_empty()).await?;
    Ok(volumes.delete(DECOY).await?)
}
