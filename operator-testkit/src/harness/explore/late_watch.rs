//! Injects the fault *late watch* into one run of a crash test: each watch event of one resource
//! reaches the operator as late as it can.
//!
//! Say that an operator creates a child, and then looks for the child in its cache. If the watch is
//! late, the operator finds no child, and may create a second. To bring out such mistakes, each
//! event is delayed until the operator has done all that it can do without that event.

use std::{
    convert::Infallible,
    future::pending,
    time::{Duration, Instant},
};

use operator_core::plan::Target;
use tokio::time::sleep;

use super::{
    intercept::Interceptor,
    point::{FaultPoint, Mishap},
};
use crate::{Fault, Harness, Proxied};

/// An event is let through once the operator has had nothing to do for this long.
const QUIET_TIME: Duration = Duration::from_millis(200);
/// An event is let through after this long in any case, since a busy handler may be waiting for it.
const LONGEST_DELAY: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Delays each watch event of the resource that `point`, the run's fault, names. It does nothing if
/// that fault is not a late watch. It runs beside the test's scenario, and never returns.
pub(super) async fn delay_events(
    harness: &Harness,
    interceptor: &Interceptor,
    point: Option<&FaultPoint>,
) -> Infallible {
    let Some(FaultPoint { mishap: Mishap::LateWatch, at: resource }) = point else {
        return pending().await;
    };
    loop {
        let resource = resource.clone();
        let stall = harness.inject(Fault::stall().on(move |sent| is_watch_of(sent, &resource)));
        // Wait for an event to get stuck in the proxy.
        while stall.hits() == 0 {
            sleep(POLL_INTERVAL).await;
        }
        interceptor.note_late_event();
        until_operator_is_quiet(harness, interceptor).await;
        // Lift the stall, and give the proxy time to pass the event on before the next stall.
        drop(stall);
        sleep(POLL_INTERVAL).await;
    }
}

fn is_watch_of(request: &Proxied, resource: &str) -> bool {
    let path = match request.uri.split_once('?') {
        Some((path, _query)) => path,
        None => &request.uri,
    };
    let target = Target::parse(path);
    request.is_watch() && target.is_some_and(|target| target.id.to_string() == resource)
}

/// Waits until there has been no work and no write for [`QUIET_TIME`], or for [`LONGEST_DELAY`] at
/// most.
async fn until_operator_is_quiet(harness: &Harness, interceptor: &Interceptor) {
    let began = Instant::now();
    let mut last_busy = began;
    while last_busy.elapsed() < QUIET_TIME && began.elapsed() < LONGEST_DELAY {
        sleep(POLL_INTERVAL).await;
        if harness.observer.is_working() {
            last_busy = Instant::now();
        } else if let Some(last_write) = interceptor.last_write() {
            // The operator may have worked between two polls.
            last_busy = last_busy.max(last_write);
        }
    }
}
