//! Calls a user's function. An error, a panic and a timeout all become a [`Fault`].
//!
//! Nothing that the function does takes the operator down, and a fault's text holds no secret
//! value. Core's planner decides from the fault's [`FaultKind`] whether and when to try again.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use operator_core::{
    failure::{Cause, Failure, Policy},
    planner::{self, Fault, FaultKind},
    redact::truncated,
    time::rounded,
};

use super::{
    Context,
    callable::{Callable, Returned},
};
use crate::{
    Permanent, Temporary, Waiting,
    panic::{self, Isolated},
};

/// The most bytes of a fault's message.
const MESSAGE_LIMIT: usize = 4096;
/// When the first warning about a call that has not ended is logged. Each later warning comes when
/// the call has run four times as long: after 2 minutes, after 8 minutes, and so on.
const FIRST_SLOW_WARNING: Duration = Duration::from_secs(30);

/// Calls `function` within the time limit of the call, and counts the call in the metrics.
pub(crate) async fn invoke(function: &Callable, context: &Context) -> Result<Returned, Fault> {
    invoke_keeping_result(function, context, &mut None).await
}

/// Like [`invoke`], but does not lose the function's result after a *misuse*.
///
/// A misuse is bad input to a method that cannot return an error, such as a malformed path for
/// `Diff::get`. It fails the call even if the function returns `Ok`. A create handler may still
/// have returned the id of something that it made, so that value is put into `despite_misuse`.
pub(crate) async fn invoke_keeping_result(
    function: &Callable,
    context: &Context,
    despite_misuse: &mut Option<Returned>,
) -> Result<Returned, Fault> {
    let began = Instant::now();
    let is_meant_to_end =
        !matches!(context.call.run.cause, planner::Cause::Daemon | planner::Cause::Source);
    let result = tokio::select! {
        biased;
        result = call(function, context, despite_misuse) => result,
        never = warn_while_slow(context), if is_meant_to_end => match never {},
    };
    let result = result.map_err(|fault| without_secrets(fault, context));
    if let Some(cluster) = &context.call.cluster {
        let fault = result.as_ref().err();
        cluster.metrics.count_run(&context.call.labels, outcome_label(fault), began.elapsed());
        if let Some(on_call) = &context.call.on_call {
            on_call(context, fault);
        }
    }
    result
}

/// Does the work that the handler's extractors have left for now. A failure is only a warning, since
/// the handler has succeeded and a create handler must not run again.
async fn finish_after_success(context: &Context) {
    let scope = context.call.scope.as_ref();
    let Some(work) = scope.and_then(|scope| scope.after_success.as_ref()) else { return };
    let work = std::mem::take(&mut *work.lock());
    for finish in work {
        if let Err(error) = finish(context.clone()).await {
            context.warn("JobNotCleanedUp", &format!("{error:#}; delete it once it has ended"));
        }
    }
}

/// The `outcome` label of a call in the metrics.
fn outcome_label(fault: Option<&Fault>) -> &'static str {
    match fault.map(|fault| fault.kind) {
        None => "success",
        Some(FaultKind::Waiting(_)) => "waiting",
        Some(FaultKind::Permanent) => "permanent",
        Some(_) => "error",
    }
}

/// Logs a warning after [`FIRST_SLOW_WARNING`], and again at growing intervals, until the future is
/// dropped.
async fn warn_while_slow(context: &Context) -> Infallible {
    let began = tokio::time::Instant::now();
    let mut running_for = FIRST_SLOW_WARNING;
    loop {
        tokio::time::sleep_until(began + running_for).await;
        tracing::warn!(
            "{} is still running after {}; if it can hang, give it a `timeout`",
            context.handler(),
            rounded(running_for)
        );
        running_for *= 4;
    }
}

/// Runs the function until it returns, panics or reaches its time limit. The fault that this
/// returns may still hold secret values.
async fn call(
    function: &Callable,
    context: &Context,
    despite_misuse: &mut Option<Returned>,
) -> Result<Returned, Fault> {
    let run = &context.call.run;
    if let Some(Err(why)) = &run.tick {
        let reason = Some(planner::Tick::INVALID_SCHEDULE.into());
        return Err(Fault { kind: FaultKind::Permanent, reason, message: why.clone() });
    }
    let running = panic::catch_async((function.call)(context.clone()));
    // `Ok` holds what the function returned, and `Err` says why the function did not return.
    let ended = match run.time_limit {
        None => running.await,
        // The deadline passed before this attempt, so the function is not called.
        Some(Duration::ZERO) => {
            let last_error = run.last_error.as_deref().unwrap_or("nothing");
            Err(format!("its deadline has passed; before that: {last_error}"))
        }
        Some(limit) => tokio::time::timeout(limit, running)
            .await
            .unwrap_or_else(|_| Err(format!("timed out after {}", rounded(limit)))),
    };
    // Bad input to a method that cannot return an error fails the call, whatever it has returned.
    if let Some(misuse) = context.call.misuse.get() {
        if let Ok(Ok(returned)) = ended {
            *despite_misuse = Some(returned);
        }
        return Err(Fault { kind: FaultKind::Permanent, reason: None, message: misuse.clone() });
    }
    if let Ok(Ok(_)) = &ended {
        finish_after_success(context).await;
    }
    match ended {
        Ok(Ok(returned)) => Ok(returned),
        Ok(Err(error)) => {
            // The error's `Display` and `Drop` are user code too, and may panic.
            let error = Isolated::new(error);
            match panic::catch(|| fault_of(&error)) {
                Ok(fault) => Err(with_wait_note(fault, context)),
                // The text of `panic` begins with "panicked:", which completes the sentence.
                Err(panic) => Err(plain_fault(format!("its error's `Display` {panic}"))),
            }
        }
        Err(message) => Err(plain_fault(message)),
    }
}

/// Adds to the message of a `Waiting` fault which member the handler was offered. `Members` offers
/// a handler one pod to stop, and the handler may return `Waiting` until that is safe, without
/// naming the pod itself.
fn with_wait_note(mut fault: Fault, context: &Context) -> Fault {
    if matches!(fault.kind, FaultKind::Waiting(_))
        && let Some(slot) = context.call.scope.as_ref().and_then(|scope| scope.wait_note.as_ref())
        && let Some(note) = &*slot.lock()
        && !fault.message.contains(note)
    {
        fault.message += &format!("; {note}");
    }
    fault
}

fn plain_fault(message: String) -> Fault {
    Fault { kind: FaultKind::Plain, reason: None, message }
}

/// Removes secret values from the fault, and then shortens its message. In the other order, the cut
/// could leave half of a secret, which would not be recognised.
fn without_secrets(mut fault: Fault, context: &Context) -> Fault {
    let secrets = context.secrets();
    fault.message = truncated(&secrets.scrub(&fault.message), MESSAGE_LIMIT);
    if let Some(reason) = &mut fault.reason {
        secrets.scrub_reason(reason);
    }
    fault
}

/// Finds an `E` among the error's anyhow contexts or its sources.
fn find<E: std::error::Error + Send + Sync + 'static>(error: &anyhow::Error) -> Option<&E> {
    error.downcast_ref().or_else(|| error.chain().find_map(|cause| cause.downcast_ref()))
}

/// The failed request that `cause` stands for, if `cause` is the SDK's `Failure` or a
/// `kube::Error`.
fn api_failure(cause: &(dyn std::error::Error + 'static)) -> Option<Failure> {
    if let Some(failure) = cause.downcast_ref::<Failure>() {
        return Some(failure.clone());
    }
    Failure::of(cause.downcast_ref::<kube::Error>()?)
}

/// Turns a handler's error into a fault. A `Permanent`, `Waiting` or `Temporary` in the error's
/// chain says when to try again, and may give a reason for the handler's condition.
fn fault_of(error: &anyhow::Error) -> Fault {
    let (kind, reason) = if let Some(permanent) = find::<Permanent>(error) {
        (FaultKind::Permanent, permanent.reason.clone())
    } else if let Some(waiting) = find::<Waiting>(error) {
        (FaultKind::Waiting(waiting.after), waiting.reason.clone())
    } else if let Some(temporary) = find::<Temporary>(error) {
        (FaultKind::Temporary(temporary.after), temporary.reason.clone())
    } else if let Some(failure) = error.chain().find_map(api_failure) {
        (kind_of_failure(&failure), None)
    } else {
        (FaultKind::Plain, None)
    };
    Fault { kind, reason, message: describe(error) }
}

/// How to retry a handler whose error is a failed request to the API server.
fn kind_of_failure(failure: &Failure) -> FaultKind {
    // Admission has denied the request, or the namespace is terminating. The server would refuse
    // the same request again.
    if failure.policy() == Policy::Hold {
        return FaultKind::Refused;
    }
    match failure.cause() {
        Cause::Rbac | Cause::Expired | Cause::Anonymous | Cause::Throttled | Cause::Unavailable => {
            FaultKind::Outage(failure.retry_after())
        }
        _ => FaultKind::Plain,
    }
}

/// The error chain on one line. A failed request is described by the SDK's `Failure`, since the
/// text of a `kube::Error` quotes the whole reply twice.
fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        if let Some(failure) = api_failure(cause) {
            parts.push(failure.to_string());
            break;
        }
        parts.push(cause.to_string());
    }
    parts.join(": ")
}
