//! One attempt of a handler: calls the user's function, and turns what it did into an [`Outcome`].
//!
//! An outcome has the handler's error, if any, and the patches that its result and its `Edit` ask
//! for. This file only builds the outcome, and a worker writes the patches later. `call.rs` uses it
//! for ordinary handlers, and `daemon.rs` for daemons.

use std::time::Duration;

use operator_core::{
    json::patch,
    planner::{Cause, Fault, FaultKind, Outcome, Reason, Run},
    redact::{holds_a_secret, remove_secrets},
    status::{OwnedResult, Patch, StatusPatch},
};
use serde_json::{Map, Value};
use tracing::Instrument;

use super::report;
use crate::{
    clock,
    cluster::{Cluster, Resource},
    extract::Context,
    handler::{
        Call, ObjectScope, callable::Returned, invoke, invoke_keeping_result, triggered_span,
    },
    plan_mode,
    registry::Function,
};

/// The time limit of an `on_failure` whose handler has no `timeout`.
const ON_FAILURE_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls the handler, and returns what it did. If the handler fails and will not be retried, this
/// also calls the function in its `on_failure` option.
pub(super) async fn attempt(
    cluster: &Cluster,
    resource: &Resource,
    function: &Function,
    context: &Context,
) -> Outcome {
    let Call { run, key, scope: Some(scope), .. } = &*context.call else {
        return Outcome::default();
    };
    let registration = &function.registration;
    let options = &registration.options;
    let span = triggered_span(&scope.object, key, Some(&run.trigger));
    span.in_scope(|| tracing::debug!("running"));
    // A run with the cause `Finally` calls the function in the handler's `finally` option.
    let finally = if run.cause == Cause::Finally { options.finally.as_ref() } else { None };
    let callable = finally.unwrap_or(&registration.call);
    // A *misuse* is bad input to an SDK method that cannot return an error. It fails the call even
    // if the handler returns `Ok`. The value that the handler returned is then put here.
    let mut despite_misuse = None;
    let returned = invoke_keeping_result(callable, context, &mut despite_misuse)
        .instrument(span.clone())
        .await;

    let mut outcome = Outcome { ended: clock::now(), ..Outcome::default() };
    let mut patches = Vec::new();
    match returned {
        Ok(returned) => {
            outcome.requeue = returned.requeue;
            if let Some(Ok(result)) = &returned.json
                && holds_a_secret(result)
            {
                let message = "its result holds a Secret, which is left out, since everybody who \
                               can read the status would see it; return only its name";
                let notice = report::about(key, Reason::ResultRejected, message.into());
                report::publish(cluster, resource, &scope.object, notice);
            }
            match status_patches(returned, function) {
                Ok(result) => patches.extend(result.into_iter().map(Patch::Status)),
                Err(why) => {
                    let message = context.secrets().scrub(&why);
                    let notice = report::about(key, Reason::ResultRejected, message);
                    report::publish(cluster, resource, &scope.object, notice);
                }
            }
        }
        Err(mut fault) => {
            // Despite a misuse, a create handler may have made something and returned its ID, so
            // its result is stored. A reconciler's or a timer's result is not: the bad input may
            // have made it incomplete, and each field that it lacks would be removed.
            if let Some(returned) = despite_misuse
                && !function.owns_its_result()
                && let Ok(result) = status_patches(returned, function)
            {
                patches.extend(result.into_iter().map(Patch::Status));
            }
            // The handler may have failed only because it was told to stop. So the error counts as
            // a wait, and uses up none of the handler's retries.
            if was_told_to_stop(cluster, scope, run) && fault.kind != FaultKind::Permanent {
                fault.kind = FaultKind::Waiting(None);
                outcome.interrupted = true;
            }
            if let Some(on_failure) = &options.on_failure
                && finally.is_none()
                && !plan_mode::is_on()
                && run.is_last(&resource.rules, &fault, outcome.ended)
            {
                let hook_context = on_failure_context(resource, context, &fault);
                if let Err(failed) = invoke(on_failure, &hook_context).instrument(span).await {
                    let message = format!("its `on_failure` failed too: {}", failed.message);
                    let notice = report::about(key, Reason::HandlerFailed, message);
                    report::publish(cluster, resource, &scope.object, notice);
                }
            }
            outcome.fault = Some(fault);
        }
    }
    if outcome.fault.is_none() && scope.parent_state.is_some() {
        patches.extend(cluster.remove_leftover_restart_condition(resource, &scope.object));
    }
    patches.extend(context.call.take_edits());
    outcome.changes = context.call.changes(patches);
    outcome
}

/// Whether the handler was told to stop because this replica is giving up its Lease, or because the
/// operator no longer works in the object's namespace. The second reason does not apply to a
/// `finally` function, which is meant to run in that case.
fn was_told_to_stop(cluster: &Cluster, scope: &ObjectScope, run: &Run) -> bool {
    scope.lease.stopping.is_cancelled()
        || (run.cause != Cause::Finally && !cluster.is_in_scope(scope.entry.namespace()))
}

/// The context for calling `on_failure`: a copy of the failed call's context, with the error as
/// `last_error` and with a new time limit.
fn on_failure_context(resource: &Resource, failed: &Context, fault: &Fault) -> Context {
    let mut call = Call::clone(&failed.call);
    // A misuse by the handler, or an invalid schedule, must not also fail its `on_failure`.
    call.misuse.take();
    call.run.tick.take_if(|tick| tick.is_err());
    let timeout = resource.rules.handlers[call.run.handler].retry.timeout;
    call.run.last_error = Some(fault.message.clone());
    call.run.time_limit = Some(timeout.unwrap_or(ON_FAILURE_TIMEOUT));
    Context::from(call)
}

/// The changes of the status that a handler's result asks for, or why the result cannot be used.
fn status_patches(returned: Returned, function: &Function) -> Result<Vec<StatusPatch>, String> {
    let options = &function.registration.options;
    let Some(result) = returned.json else { return Ok(Vec::new()) };
    let mut result = result.map_err(|error| format!("its result is not JSON: {error}"))?;
    remove_secrets(&mut result);
    let mut variants = returned.variants;
    // With `status = "key"`, the result goes under that key of the status.
    if let Some(key) = options.status {
        result = patch::under(key, result);
        variants = variants.into_iter().map(|variant| variant.under(key)).collect();
    }
    // A reconciler that returns `None` for its whole status is treated as returning `{}`, which
    // removes each status field that the reconciler had set before.
    if result.is_null() && !returned.is_unit && function.owns_its_result() {
        result = Value::Object(Map::new());
    }
    match result {
        Value::Null => Ok(Vec::new()),
        Value::Object(members) if options.replace == Some(true) => {
            Ok(StatusPatch::replacing_all(members).collect())
        }
        Value::Object(_) if function.owns_its_result() => {
            Ok(vec![StatusPatch::Own(OwnedResult::new(result, variants, options.status))])
        }
        Value::Object(_) => Ok(StatusPatch::merging(result, variants).collect()),
        _ => Err("its result is not a map, so it cannot be merged into the status; give it a \
                  place with `status = \"key\"`"
            .into()),
    }
}
