//! Waits for a condition by polling, so that a test need not sleep for a fixed time.

use std::time::{Duration, Instant};

use crate::Error;

const DEFAULT_LIMIT: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Calls `check` until it returns `Some`, for up to a minute.
///
/// # Errors
/// When the time is up; the message names `what`.
pub async fn until<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> Result<T, Error> {
    until_within(DEFAULT_LIMIT, what, check).await
}

/// Like [`until`], with another limit.
///
/// # Errors
/// When the time is up.
pub async fn until_within<T>(
    limit: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> Result<T, Error> {
    let started = Instant::now();
    loop {
        if let Some(found) = check().await {
            return Ok(found);
        }
        if started.elapsed() > limit {
            return Err(Error::Other(format!("waited {}s in vain for {what}", limit.as_secs())));
        }
        // Pause for a tenth of the time so far. A short wait then ends promptly, and a long wait
        // puts little load on the API server.
        let pause = (started.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        tokio::time::sleep(pause).await;
    }
}
