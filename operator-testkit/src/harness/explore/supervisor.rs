//! Starts the operator of one run, crashes it when the interceptor says so, and starts it again.
//!
//! In a crash test, each *run* plays the test's scenario with at most one fault. The
//! [`Interceptor`] sees each request, and sets the phase `Crashing` when the write comes at which
//! the operator is to crash. This file is the other half of the state machine that [`Phase`]
//! describes.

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
    // The phases `Starting` and `Up`. If the crash comes while the operator is still starting, the
    // wait for that start is dropped.
    tokio::select! {
        Err(error) = start_and_leave_running(harness, interceptor) => return Err(error),
        () = interceptor.until(|phase| phase == Phase::Crashing) => {}
    }

    // The phase `Crashing`. The interceptor must note each write that is under way, before the next
    // operator can see the result of that write.
    let blocked_writes = interceptor.block_writes().await;
    let was_running = harness.running.lock().is_some();
    harness.end(Ending::Crash).await?;
    drop(blocked_writes);

    // With the fault `Downtime`, the operator stays down while the scenario makes one write.
    if point.is_some_and(|point| point.mishap == Mishap::Downtime) {
        // The interceptor moves on once it has sent the scenario's write.
        interceptor.enter(Phase::Down);
        interceptor.until(|phase| phase == Phase::Restarting).await;
    } else {
        interceptor.enter(Phase::Restarting);
    }

    // A scenario that has stopped the operator starts it again itself.
    if was_running {
        harness.launch().await?;
    }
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
