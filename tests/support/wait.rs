//! Waits for work that takes longer the busier the machine is, such as handling hundreds of
//! objects.

use std::time::{Duration, Instant};

use operator_testkit::until_within;

/// How long the work may stand still. It is the limit that `until` sets for a single step.
const STALL_LIMIT: Duration = Duration::from_secs(60);

/// Waits until `count_left` returns 0. The whole wait has no time limit, but the count must reach a
/// new low every minute.
pub async fn until_none_left(
    what: &str,
    mut count_left: impl AsyncFnMut() -> usize,
) -> Result<(), String> {
    let mut fewest = usize::MAX;
    let mut last_progress = Instant::now();
    let waited = until_within(Duration::MAX, what, async || {
        let left = count_left().await;
        if left < fewest {
            fewest = left;
            last_progress = Instant::now();
        }
        let is_over = left == 0 || last_progress.elapsed() > STALL_LIMIT;
        is_over.then_some(left)
    });
    match waited.await.unwrap() {
        0 => Ok(()),
        left => Err(format!("waited in vain for {what}: {left} left, no progress for a minute")),
    }
}
