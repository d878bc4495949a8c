//! Calls the handlers that are for the whole process rather than for an object: `on::startup`,
//! `on::cleanup` and `on::probe`.
//!
//! Every replica calls them, whether or not it holds a Lease. There is no object to store their
//! progress on, so their retries are counted in memory.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use operator_core::{
    planner::{Errors, Fault, FaultKind},
    redact::one_line,
    time::rounded,
};
use serde_json::{Value, json};
use tracing::Instrument;

use crate::{
    Error, clock,
    handler::{Call, Env, callable::Returned, invoke},
    registry::{Function, Registry, registration::Attribute},
};

/// The time limit of an `on::cleanup` handler that sets no `timeout`.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);
/// The time limit of an `on::probe` handler that sets no `timeout`.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Calls a handler once, in a span that adds the handler's key to each line that it logs.
pub(super) async fn call_handler(function: &Function, call: Call) -> Result<Returned, Fault> {
    // The span has the level ERROR so that no setting of `RUST_LOG` leaves it out.
    let span = tracing::error_span!("process", handler = &*function.handler.key);
    invoke(&function.registration.call, &call.into()).instrument(span).await
}

/// Runs the startup handlers one after another, since each may need the state that an earlier one
/// returns.
pub(super) async fn start_up(env: &Env, registry: &Registry) -> Result<(), Error> {
    for function in registry.process_handlers(Attribute::Startup) {
        run_startup_handler(env, function).await?;
    }
    Ok(())
}

/// Calls the handler until it succeeds, or until its retry options allow no further attempt.
async fn run_startup_handler(env: &Env, function: &Function) -> Result<(), Error> {
    let handler = &function.handler;
    let key = &*handler.key;
    let mut call = function.call_in(env, None);
    // `timeout` limits each attempt and `deadline` all attempts together, so the shorter of the two
    // limits the first attempt. `retry_in` prepares each later attempt.
    call.run.time_limit =
        [handler.retry.timeout, handler.retry.deadline].into_iter().flatten().min();
    loop {
        let fault = match call_handler(function, call.clone()).await {
            Ok(returned) => {
                if let Some(state) = returned.value {
                    env.states.insert(state.into());
                }
                return Ok(());
            }
            Err(fault) => fault,
        };
        let message = one_line(&fault.message);
        // `/readyz` shows this as the reason why the operator is not ready yet.
        env.cluster.health.set_not_ready(format!("{key}: {message}"));
        let Some(wait) = call.run.retry_in(handler, &fault, clock::now()) else {
            return give_up_on(function, &message);
        };
        if matches!(fault.kind, FaultKind::Waiting(_)) {
            tracing::info!(handler = key, "waiting: {message}");
        } else {
            tracing::warn!(handler = key, "failed: {message} (next attempt in {})", rounded(wait));
        }
        tokio::time::sleep(wait).await;
    }
}

/// Returns the error that stops the operator, after a startup handler has failed for good. If the
/// handler's option `errors` says to ignore the failure, this only logs a warning.
fn give_up_on(function: &Function, message: &str) -> Result<(), Error> {
    let key = &*function.handler.key;
    // A failure is never ignored if the handler returns a `State`, since other handlers may be
    // unable to run without that state.
    let returns_state = function.registration.call.provides.is_some();
    if function.handler.retry.errors == Errors::Ignore && !returns_state {
        tracing::warn!(handler = key, "failed, and is not tried again: {message}");
        return Ok(());
    }
    Err(Error::Startup(format!("{key} failed for good: {message}")))
}

/// Calls each cleanup handler once. The process is about to exit, so a failure is only logged.
pub(super) async fn clean_up(env: &Env, registry: &Registry) {
    for function in registry.process_handlers(Attribute::Cleanup) {
        let mut call = function.call_in(env, None);
        call.run.time_limit.get_or_insert(CLEANUP_TIMEOUT);
        if let Err(fault) = call_handler(function, call).await {
            let message = one_line(&fault.message);
            tracing::warn!(handler = &*function.handler.key, "failed: {message}");
        }
    }
}

/// Calls the `on::probe` handlers whenever the health server asks for their values, which it shows
/// in `/healthz`. That server has its own thread, and the handlers must run on the operator's
/// runtime. This never returns.
pub(super) async fn run_probe_handlers(env: Env, registry: Arc<Registry>) -> Error {
    let cluster = &env.cluster;
    loop {
        cluster.health.probes_wanted().await;
        let objects: usize = cluster.resources.iter().map(|resource| resource.len()).sum();
        let mut calls = Vec::new();
        for function in registry.process_handlers(Attribute::Probe) {
            // A probe that reads a cache would report wrong values before that cache is filled.
            if cluster.have_synced(&registry.sources_of(function)) {
                calls.push(call_probe(&env, function));
            }
        }
        let values_by_name: Value = join_all(calls).await.into_iter().collect();
        cluster.health.probed(objects, values_by_name);
    }
}

/// The probe's name, and the value that `/healthz` shows under that name.
async fn call_probe<'a>(env: &Env, function: &'a Function) -> (&'a str, Value) {
    let mut call = function.call_in(env, None);
    call.run.time_limit.get_or_insert(PROBE_TIMEOUT);
    let value = match call_handler(function, call).await {
        Ok(returned) => match returned.json {
            Some(Ok(value)) => value,
            Some(Err(error)) => json!({"error": format!("its result is not JSON: {error}")}),
            None => Value::Null,
        },
        Err(fault) => json!({"error": fault.message}),
    };
    (&function.handler.name, value)
}
