//! Starts the operator of one run, crashes it when the interceptor says so, and starts it again.
//!
//! This is the supervisor's half of the state machine that [`Phase`] describes.

use std::{convert::Infallible, future::pending};

use super::{
    intercept::Interceptor,
    phase::Phase,
    point::{FaultPoint, Mishap},
};
use crate::{Error, Harness, harness::runner::Ending};

/// Runs beside the scenario, and returns only if the operator cannot be started or ended.
pub(super) async fn supervise(
    harness: &Harness,
    interceptor: &Interceptor,
    point: Option<&FaultPoint>,
) -> Result<Infallible, Error> {
    // `Starting` and `Up`. The crash may come before the start is over, and then ends the start.
    tokio::select! {
        Err(error) = start_and_leave_running(harness, interceptor) => return Err(error),
        () = interceptor.until(|phase| phase == Phase::Crashing) => {}
    }

    // `Crashing`. A write that is under way must be noted before the next operator can see it.
    let blocked_writes = interceptor.block_writes().await;
    harness.end(Ending::Crash).await?;
    drop(blocked_writes);

    if point.is_some_and(|point| point.mishap == Mishap::Downtime) {
        // The interceptor moves on once it has sent the scenario's write.
        interceptor.enter(Phase::Down);
        interceptor.until(|phase| phase == Phase::Restarting).await;
    } else {
        interceptor.enter(Phase::Restarting);
    }

    harness.launch().await?;
    interceptor.enter(Phase::UpAgain);
    pending().await
}

/// Starts the first operator, and returns only if that fails.
async fn start_and_leave_running(
    harness: &Harness,
    interceptor: &Interceptor,
) -> Result<Infallible, Error> {
    harness.launch().await?;
    interceptor.finish_starting();
    pending().await
}
