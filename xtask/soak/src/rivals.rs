//! Another controller that keeps writing statuses, and somebody who tampers with children.

use std::time::{Duration, Instant};

use operator_testkit::Objects;
use serde_json::json;
use tokio::time::{MissedTickBehavior, timeout};

use super::subject::{ORPHANING, SKIPPED};

/// While the server is away, nothing gets done.
const PATIENCE: Duration = Duration::from_secs(10);

/// Writes to the status of one of the busiest names 30 times a second. Returns how often it did.
pub async fn write_statuses(volumes: &Objects, end: Instant) -> usize {
    let (mut ticks, mut written) = (tokio::time::interval(Duration::from_secs(1) / 30), 0);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    while Instant::now() < end {
        ticks.tick().await;
        let write = volumes.patch("v0/status", json!({"status": {"foreign": written}}));
        written += usize::from(matches!(timeout(PATIENCE, write).await, Ok(Ok(_))));
    }
    written
}

/// Deletes and edits ConfigMaps, and takes the label off Secrets. Returns how often it did.
pub async fn tamper(maps: &Objects, secrets: &Objects, seed: u64, end: Instant) -> usize {
    let (mut rng, mut done) = (fastrand::Rng::with_seed(seed.rotate_left(32)), 0);
    while Instant::now() < end {
        tokio::time::sleep(Duration::from_millis(rng.u64(..1000))).await;
        let (choice, place) = (rng.u8(..3), rng.usize(..));
        let deed = async {
            let mut all = if choice == 0 { secrets } else { maps }.list().await.ok()?;
            // Their children are the evidence of staged offences.
            let is_staged =
                |marks: String| [ORPHANING, SKIPPED].iter().any(|parent| marks.contains(parent));
            all.retain(|child| !is_staged(child["metadata"]["annotations"].to_string()));
            let name = all.get(place.checked_rem(all.len())?)?["metadata"]["name"].as_str()?;
            match choice {
                0 => {
                    secrets.patch(name, json!({"metadata": {"labels": null}})).await.map(drop).ok()
                }
                1 => maps.patch(name, json!({"data": {"size": "tampered"}})).await.map(drop).ok(),
                _ => maps.delete(name).await.ok(),
            }
        };
        done += usize::from(timeout(PATIENCE, deed).await == Ok(Some(())));
    }
    done
}
