//! Follows the Lease of the turns with a watch, so that waiting for a turn takes no polling.

use std::time::Duration;

use http_body_util::BodyExt;
use operator_core::{
    client::{OBJECT_LIMIT, Selection, WatchOptions, garbled},
    failure::Failure,
    json::{self, raw::Lines},
    stored::lease,
    workloads::pacing::Turns,
};

use super::RETRY;
use crate::{Error, clock, cluster::Cluster};

/// The server is asked to end each watch request after this long.
const WATCH_TIME: Duration = Duration::from_secs(60);
/// A watch that has not ended this much later has lost its connection.
const TOLERANCE: Duration = Duration::from_secs(5);

/// Reads the Lease and watches it, again and again. If a watch is refused or ends early, the reads
/// alone keep the Lease known, every [`RETRY`].
pub(super) async fn follow(cluster: &Cluster) -> Error {
    loop {
        let next_read = clock::now() + RETRY;
        let read = cluster.access_turns().await.read().await;
        if read.is_ok()
            && let Ok(Err(failure)) =
                tokio::time::timeout(WATCH_TIME + TOLERANCE, watch(cluster)).await
        {
            tracing::debug!("cannot watch the Lease of paced restarts: {failure}");
        }
        clock::sleep_until(Some(next_read)).await;
    }
}

/// One watch request. It names no `resourceVersion`, so its first event has the present Lease.
async fn watch(cluster: &Cluster) -> Result<(), Failure> {
    let by_name = format!("metadata.name={}", Turns::lease_name(&cluster.name));
    let url = Selection::by_fields(by_name).url(
        &lease::collection_path(Some(cluster.own_namespace())),
        &[("watch", "true"), ("timeoutSeconds", &WATCH_TIME.as_secs().to_string())],
    );
    let options = WatchOptions { metadata_only: false, shares_connection: false };
    let mut body = cluster.api.stream(&url, options).await?;
    let mut lines = Lines::default();
    while let Some(Ok(frame)) = body.frame().await {
        let Ok(chunk) = frame.into_data() else { continue };
        for line in lines.split(&chunk) {
            let event = json::parse(&line).ok_or_else(garbled)?;
            let access = cluster.access_turns().await;
            match event["type"].as_str() {
                Some("ADDED" | "MODIFIED") => access.observe(&event["object"]),
                // This replica may have made the Lease anew since, so it asks the server.
                Some("DELETED") => access.read().await?,
                _ => return Ok(()),
            }
        }
        if lines.pending() > OBJECT_LIMIT {
            return Err(garbled());
        }
    }
    Ok(())
}
