//! Runs each `on::source` for as long as this replica handles any object.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use operator_core::{
    backoff::Backoff,
    planner::{Cause, FaultKind, Trigger},
    redact::one_line,
    time::rounded,
};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::process::call;
use crate::{
    handler::{Call, Env},
    registry::{Function, Registry, registration::Attribute},
};

const SYNC_POLL: Duration = Duration::from_millis(100);
/// A source that ran this long counts as recovered, and its back-off starts afresh.
const STABLE: Duration = Duration::from_secs(60);

/// Returns at shutdown, once all have ended.
pub(super) async fn run(env: Env, registry: Arc<Registry>) {
    let sources = registry.process_handlers(Attribute::Source);
    join_all(sources.map(|function| while_handling(&env, &registry, function))).await;
}

async fn while_handling(env: &Env, registry: &Registry, function: &Function) {
    let (cluster, sources) = (&env.cluster, registry.sources_of(function));
    while cluster
        .stopping
        .run_until_cancelled(cluster.ownership.until_holds_any(true))
        .await
        .is_some()
    {
        let stop = cluster.stopping.child_token();
        let running = async {
            while !cluster.have_synced(&sources) && !stop.is_cancelled() {
                sleep(SYNC_POLL).await;
            }
            restart_until_done(env, function, &stop).await;
            stop.cancelled().await;
        };
        let overdue = async {
            stop.run_until_cancelled(cluster.ownership.until_holds_any(false)).await;
            stop.cancel();
            // One that cannot be told to stop has nothing to gain from waiting.
            if function.registration.needs.stop {
                sleep(function.grace.min(cluster.config.grace_period)).await;
            }
        };
        tokio::select! { () = running => {}, () = overdue => {} }
    }
}

async fn restart_until_done(env: &Env, function: &Function, stop: &CancellationToken) {
    let (handler, first_wait) = (&*function.handler.key, function.handler.retry.backoff);
    let backoff = first_wait.map_or(Backoff::HANDLER, |first| Backoff::HANDLER.starting_at(first));
    let mut run = function.call_in(env, None).run;
    run.cause = Cause::Source;
    while !stop.is_cancelled() {
        let began = Instant::now();
        let ended = call(
            function,
            Call { run: run.clone(), stop: stop.clone(), ..function.call_in(env, None) },
        )
        .await;
        let fault = match ended {
            _ if stop.is_cancelled() => return,
            Ok(_) => return tracing::info!(handler, "has returned, and wakes nothing more"),
            Err(fault) => fault,
        };
        run.failures = if began.elapsed() >= STABLE { 1 } else { run.failures.saturating_add(1) };
        let wait = match fault.kind {
            FaultKind::Temporary(Some(after)) | FaultKind::Waiting(Some(after)) => after,
            _ => backoff.delay(run.failures, fastrand::u64(..)),
        };
        tracing::warn!(
            handler,
            "failed: {} (restarting in {})",
            one_line(&fault.message),
            rounded(wait)
        );
        run.trigger = Trigger::Retry;
        run.last_error = Some(fault.message);
        stop.run_until_cancelled(crate::clock::sleep(wait)).await;
    }
}
