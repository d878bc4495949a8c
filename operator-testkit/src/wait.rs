use std::time::{Duration, Instant};

use crate::Error;

/// Asks `check` until it returns something, for up to a minute.
///
/// # Errors
/// When the time is up; the text names `what`.
pub async fn until<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> Result<T, Error> {
    until_within(Duration::from_secs(60), what, check).await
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
        let pause =
            (started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500));
        tokio::time::sleep(pause).await;
    }
}
