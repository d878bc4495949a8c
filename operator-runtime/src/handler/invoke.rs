//! The boundary to user code: panics, time limits and errors all become a [`Fault`].

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use operator_core::{
    failure::{Cause, Failure, Policy},
    object::Object,
    planner::{self, Fault, FaultKind, Trigger},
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

const MESSAGE_LIMIT: usize = 4096;
/// The first warning about a call that has not ended. Each later one comes after four times as
/// long.
const SLOW: Duration = Duration::from_secs(30);

pub(crate) async fn invoke(function: &Callable, context: &Context) -> Result<Returned, Fault> {
    let began = Instant::now();
    let result = tokio::select! {
        biased;
        result = call(function, context) => result,
        never = warn_while_slow(context), if !matches!(context.0.run.cause, planner::Cause::Daemon | planner::Cause::Source) => match never {},
    };
    if let Some(cluster) = &context.0.cluster {
        let outcome = match result.as_ref().map_err(|fault| fault.kind) {
            Ok(_) => "success",
            Err(FaultKind::Waiting(_)) => "waiting",
            Err(FaultKind::Permanent) => "permanent",
            Err(_) => "error",
        };
        cluster.metrics.ran(&context.0.labels, outcome, began.elapsed());
        if let Some(on_call) = &context.0.on_call {
            on_call(context, result.as_ref().err());
        }
    }
    result
}

async fn warn_while_slow(context: &Context) -> Infallible {
    let (began, mut next) = (tokio::time::Instant::now(), SLOW);
    loop {
        tokio::time::sleep_until(began + next).await;
        let (handler, so_far) = (context.handler(), rounded(next));
        tracing::warn!(
            "{handler} is still running after {so_far}; if it can hang, give it a `timeout`"
        );
        next *= 4;
    }
}

async fn call(function: &Callable, context: &Context) -> Result<Returned, Fault> {
    let run = &context.0.run;
    let call = panic::catch_async((function.call)(context.clone()));
    let ended = match run.time_limit {
        None => call.await,
        Some(Duration::ZERO) => {
            let before = run.last_error.as_deref().unwrap_or("nothing");
            Err(format!("its deadline has passed; before that: {before}"))
        }
        Some(limit) => tokio::time::timeout(limit, call)
            .await
            .unwrap_or_else(|_| Err(format!("timed out after {}", rounded(limit)))),
    };
    let ended = match context.0.misuse.get() {
        Some(misuse) => Ok(Err(Permanent::new(misuse).into())),
        None => ended,
    };
    let ((kind, reason), message) = match ended {
        Ok(Ok(returned)) => return Ok(returned),
        Ok(Err(error)) => {
            // The error's `Display` and `Drop` are user code too.
            let error = Isolated::new(error);
            panic::catch(|| (kind(&error), describe(&error))).unwrap_or_else(|panic| {
                ((FaultKind::Plain, None), format!("its error's `Display` {panic}"))
            })
        }
        Err(message) => ((FaultKind::Plain, None), message),
    };
    Err(Fault {
        kind,
        reason,
        message: truncated(&context.secrets().scrub(&message), MESSAGE_LIMIT),
    })
}

/// Finds an `E` among the error's anyhow contexts or its sources.
fn find<E: std::error::Error + Send + Sync + 'static>(error: &anyhow::Error) -> Option<&E> {
    error.downcast_ref().or_else(|| error.chain().find_map(|cause| cause.downcast_ref()))
}

fn api_failure(cause: &(dyn std::error::Error + 'static)) -> Option<Failure> {
    cause.downcast_ref::<Failure>().cloned().or_else(|| Failure::of(cause.downcast_ref()?))
}

/// What the error says about trying again, and the reason that it gives for conditions.
fn kind(error: &anyhow::Error) -> (FaultKind, Option<String>) {
    if let Some(permanent) = find::<Permanent>(error) {
        (FaultKind::Permanent, permanent.reason.clone())
    } else if let Some(waiting) = find::<Waiting>(error) {
        (FaultKind::Waiting(waiting.after), waiting.reason.clone())
    } else if let Some(temporary) = find::<Temporary>(error) {
        (FaultKind::Temporary(temporary.after), temporary.reason.clone())
    } else {
        (
            error.chain().find_map(api_failure).as_ref().map_or(FaultKind::Plain, kind_of_failure),
            None,
        )
    }
}

fn kind_of_failure(failure: &Failure) -> FaultKind {
    match failure.cause() {
        _ if failure.policy() == Policy::Hold => FaultKind::Refused,
        Cause::Rbac | Cause::Expired | Cause::Anonymous | Cause::Throttled | Cause::Unavailable => {
            FaultKind::Outage(failure.retry_after())
        }
        _ => FaultKind::Plain,
    }
}

/// The error chain on one line. An API error uses our text, since kube's quotes the whole reply
/// twice.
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

/// Adds the object and the handler to each log line. The span's level is ERROR, so that no filter
/// drops it.
pub(crate) fn span(object: &Object, handler: &str) -> tracing::Span {
    triggered_span(object, handler, None)
}

/// The same with what led to the call. It is quoted, since it may name any object.
pub(crate) fn triggered_span(
    object: &Object,
    handler: &str,
    trigger: Option<&Trigger>,
) -> tracing::Span {
    let (kind, handler) = (object.kind(), Some(handler).filter(|key| !key.is_empty()));
    let trigger = trigger.map(Trigger::to_string);
    tracing::error_span!(
        "object",
        kind,
        namespace = object.namespace(),
        name = object.name(),
        handler,
        trigger
    )
}
