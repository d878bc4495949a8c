//! The handlers that run for the process: `on::startup`, `on::cleanup` and `on::probe`.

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

const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn call(function: &Function, call: Call) -> Result<Returned, Fault> {
    let span = tracing::error_span!("process", handler = &*function.handler.key);
    invoke(&function.registration.call, &call.into()).instrument(span).await
}

/// Runs the startup handlers in order, each until it succeeds or fails for good.
pub(crate) async fn start_up(env: &Env, registry: &Registry) -> Result<(), Error> {
    for function in registry.process_handlers(Attribute::Startup) {
        let (key, retry) = (&*function.handler.key, &function.handler.retry);
        let mut next = function.call_in(env, None);
        next.run.time_limit = retry.timeout.into_iter().chain(retry.deadline).min();
        loop {
            let fault = match call(function, next.clone()).await {
                Ok(returned) => {
                    if let Some(state) = returned.value {
                        env.states.insert(state.into());
                    }
                    break;
                }
                Err(fault) => fault,
            };
            env.cluster.health.starting(format!("{key}: {}", one_line(&fault.message)));
            match next.run.retry_in(&function.handler, &fault, clock::now()) {
                Some(wait) => {
                    if matches!(fault.kind, FaultKind::Waiting(_)) {
                        tracing::info!(handler = key, "waiting: {}", one_line(&fault.message));
                    } else {
                        let wait = rounded(wait);
                        tracing::warn!(
                            handler = key,
                            "failed: {} (next attempt in {wait})",
                            one_line(&fault.message)
                        );
                    }
                    tokio::time::sleep(wait).await;
                }
                // A failure cannot be ignored if other handlers need the state that this one
                // returns.
                None if retry.errors == Errors::Ignore
                    && function.registration.call.provides.is_none() =>
                {
                    break tracing::warn!(
                        handler = key,
                        "failed, and is not tried again: {}",
                        one_line(&fault.message)
                    );
                }
                None => {
                    return Err(Error::Startup(format!(
                        "{key} failed for good: {}",
                        one_line(&fault.message)
                    )));
                }
            }
        }
    }
    Ok(())
}

pub(crate) async fn clean_up(env: &Env, registry: &Registry) {
    for function in registry.process_handlers(Attribute::Cleanup) {
        let mut once = function.call_in(env, None);
        once.run.time_limit.get_or_insert(CLEANUP_TIMEOUT);
        if let Err(fault) = call(function, once).await {
            tracing::warn!(
                handler = &*function.handler.key,
                "failed: {}",
                one_line(&fault.message)
            );
        }
    }
}

/// Calls the probes whenever `/healthz` is asked for.
pub(crate) async fn answer_probes(env: Env, registry: Arc<Registry>) -> Error {
    let cluster = &env.cluster;
    loop {
        cluster.health.probes_wanted().await;
        let ready = |function: &&Function| cluster.have_synced(&registry.sources_of(function));
        let probes =
            registry.process_handlers(Attribute::Probe).filter(ready).map(|function| async {
                let mut once = function.call_in(&env, None);
                once.run.time_limit.get_or_insert(PROBE_TIMEOUT);
                let value = match call(function, once).await {
                    Ok(returned) => returned.json.and_then(Result::ok).unwrap_or_default(),
                    Err(fault) => json!({"error": fault.message}),
                };
                (&*function.handler.name, value)
            });
        let objects: usize = cluster.resources.iter().map(|resource| resource.len()).sum();
        cluster.health.probed(objects, join_all(probes).await.into_iter().collect::<Value>());
    }
}
