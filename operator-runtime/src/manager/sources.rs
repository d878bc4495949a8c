//! Runs the `on::source` handlers.
//!
//! A source is a long-running function that listens to something outside the cluster, such as a
//! message queue, and wakes the objects that are affected. A replica that stands by has no object
//! to wake, so each source goes through these states:
//!
//! - **Standing by**, until this replica holds a Lease, and so handles some objects.
//! - **Running**, once the caches that the source reads are filled. A source that fails is
//!   restarted with back-off. A source that returns `Ok` is not restarted.
//! - **Stopping**, when the replica has lost its last Lease or shuts down. The source gets its
//!   grace period to return, and is then dropped. Unless the operator is shutting down, the source
//!   then stands by again.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use operator_core::{
    backoff::Backoff,
    planner::{Cause, Fault, FaultKind, Trigger},
    redact::one_line,
    time::rounded,
};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::process::call_handler;
use crate::{
    clock,
    cluster::Cluster,
    handler::{Call, Env},
    registry::{Function, Registry, registration::Attribute},
};

/// How often a source checks whether the caches that it reads are filled.
const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A source that ran this long counts as recovered, and its back-off starts afresh.
const STABLE_AFTER: Duration = Duration::from_secs(60);

/// Runs all sources side by side. Returns at shutdown, once all sources have ended.
pub(super) async fn run(env: Env, registry: Arc<Registry>) {
    let sources = registry.process_handlers(Attribute::Source);
    join_all(sources.map(|function| run_whenever_active(&env, &registry, function))).await;
}

/// Takes one source through its states, until the operator shuts down.
async fn run_whenever_active(env: &Env, registry: &Registry, function: &Function) {
    let cluster = &env.cluster;
    loop {
        let until_lease_is_held = cluster.ownership.until_holds_a_shard();
        if cluster.stopping.run_until_cancelled(until_lease_is_held).await.is_none() {
            return;
        }
        // This token is cancelled by the shutdown too. The source sees it as its `Stop` parameter.
        let stop = cluster.stopping.child_token();
        tokio::select! {
            () = run_until_stopped(env, registry, function, &stop) => {}
            () = stop_when_inactive(cluster, function, &stop) => {}
        }
    }
}

/// Waits until the caches that the source reads are filled, and then runs the source. Returns once
/// `stop` is cancelled and the source has ended.
async fn run_until_stopped(
    env: &Env,
    registry: &Registry,
    function: &Function,
    stop: &CancellationToken,
) {
    let cached_resources = registry.sources_of(function);
    while !env.cluster.have_synced(&cached_resources) && !stop.is_cancelled() {
        sleep(SYNC_POLL_INTERVAL).await;
    }
    restart_until_done(env, function, stop).await;
    // If the source has returned by itself, this wait keeps the caller from starting it again.
    stop.cancelled().await;
}

/// Cancels `stop` when this replica holds no Lease any more. Returns when the source's grace period
/// is over.
async fn stop_when_inactive(cluster: &Cluster, function: &Function, stop: &CancellationToken) {
    let until_no_lease_is_held = cluster.ownership.until_holds_no_shard();
    stop.run_until_cancelled(until_no_lease_is_held).await;
    stop.cancel();
    // A source with no `Stop` parameter cannot learn that it should return, so it gets no time.
    if function.registration.needs.stop {
        sleep(function.grace.min(cluster.config.grace_period)).await;
    }
}

/// Calls the source again after each failure, until it returns `Ok` or `stop` is cancelled.
async fn restart_until_done(env: &Env, function: &Function, stop: &CancellationToken) {
    let handler = &*function.handler.key;
    // `run` carries the count of failures and the last error from one call to the next.
    let mut run = function.call_in(env, None).run;
    run.cause = Cause::Source;
    while !stop.is_cancelled() {
        let began = Instant::now();
        let call = Call { run: run.clone(), stop: stop.clone(), ..function.call_in(env, None) };
        let result = call_handler(function, call).await;
        if stop.is_cancelled() {
            return;
        }
        let Err(fault) = result else {
            tracing::info!(handler, "has returned, and wakes nothing more");
            return;
        };

        if began.elapsed() >= STABLE_AFTER {
            run.failures = 0;
        }
        run.failures = run.failures.saturating_add(1);
        let wait = wait_before_restart(function, &fault, run.failures);
        let message = one_line(&fault.message);
        tracing::warn!(handler, "failed: {message} (restarting in {})", rounded(wait));
        run.trigger = Trigger::Retry;
        run.last_error = Some(fault.message);
        stop.run_until_cancelled(clock::sleep(wait)).await;
    }
}

/// The delay that the source's error asks for, or else the back-off after this many failures.
fn wait_before_restart(function: &Function, fault: &Fault, failures: u32) -> Duration {
    if let FaultKind::Temporary(Some(delay)) | FaultKind::Waiting(Some(delay)) = fault.kind {
        return delay;
    }
    let backoff = match function.handler.retry.backoff {
        Some(first_wait) => Backoff::HANDLER.starting_at(first_wait),
        None => Backoff::HANDLER,
    };
    let jitter_seed = fastrand::u64(..);
    backoff.delay(failures, jitter_seed)
}
