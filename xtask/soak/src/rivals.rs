//! Two clients that get in the operator's way: another controller that keeps writing a status, and
//! somebody who tampers with children.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kube::api::ObjectMeta;
use operator_testkit::Objects;
use serde_json::json;
use tokio::time::{MissedTickBehavior, timeout};

use super::subject::{ORPHANING, SKIPPED};

/// A request can hang while the API server restarts. It is then given up, and does not count.
const TIMEOUT: Duration = Duration::from_secs(10);
const WRITES_A_SECOND: u32 = 30;

/// Keeps writing the status of `v0`, which the users edit often. Returns how many writes succeeded.
pub async fn write_statuses(volumes: &Objects, end: Instant) -> usize {
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / WRITES_A_SECOND);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let mut written = 0;
    while Instant::now() < end {
        ticks.tick().await;
        let write = volumes.patch("v0/status", json!({"status": {"foreign": written}}));
        if let Ok(Ok(_)) = timeout(TIMEOUT, write).await {
            written += 1;
        }
    }
    written
}

#[derive(Clone, Copy)]
enum Tampering {
    RemoveLabels,
    EditData,
    Delete,
}

/// Removes the labels of Secrets, and edits and deletes ConfigMaps. Returns how often it succeeded.
pub async fn tamper(maps: &Objects, secrets: &Objects, seed: u64, end: Instant) -> usize {
    // The users and the faults each draw from another variation of the seed.
    let mut rng = fastrand::Rng::with_seed(seed.rotate_left(32));
    let mut succeeded = 0;
    while Instant::now() < end {
        tokio::time::sleep(Duration::from_millis(rng.u64(..1000))).await;
        let (children, tampering) = match rng.u8(..3) {
            0 => (secrets, Tampering::RemoveLabels),
            1 => (maps, Tampering::EditData),
            _ => (maps, Tampering::Delete),
        };
        let attempt = tamper_with_one(children, tampering, rng.usize(..));
        if let Ok(Ok(())) = timeout(TIMEOUT, attempt).await {
            succeeded += 1;
        }
    }
    succeeded
}

/// `random` picks the child.
async fn tamper_with_one(children: &Objects, tampering: Tampering, random: usize) -> Result<()> {
    let mut names = Vec::new();
    for mut child in children.list().await? {
        let metadata: ObjectMeta = serde_json::from_value(child["metadata"].take())?;
        if !is_staged_evidence(&metadata) {
            names.push(metadata.name.context("a child has no name")?);
        }
    }
    ensure!(!names.is_empty(), "there is no child yet");
    let name = &names[random % names.len()];
    match tampering {
        Tampering::RemoveLabels => {
            children.patch(name, json!({"metadata": {"labels": null}})).await?;
        }
        Tampering::EditData => {
            children.patch(name, json!({"data": {"size": "tampered"}})).await?;
        }
        Tampering::Delete => children.delete(name).await?,
    }
    Ok(())
}

/// With `--broken`, the judge must find the children of two Volumes as the operator left them. An
/// annotation on each child names its parent.
fn is_staged_evidence(child: &ObjectMeta) -> bool {
    let Some(annotations) = &child.annotations else { return false };
    annotations.values().any(|value| value.contains(ORPHANING) || value.contains(SKIPPED))
}
