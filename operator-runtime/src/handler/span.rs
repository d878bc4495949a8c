//! The log span of a call, which says which object and handler a line is about.

use operator_core::{object::Object, planner::Trigger};

/// Adds the object and the handler to each log line. The span's level is ERROR, so that no setting
/// of `RUST_LOG` leaves the span out.
pub(crate) fn span(object: &Object, handler: &str) -> tracing::Span {
    triggered_span(object, handler, None)
}

/// Like [`span`], and also adds what led to the call. The trigger is logged as a quoted string,
/// since it may name any object. An empty `handler` is left out.
pub(crate) fn triggered_span(
    object: &Object,
    handler: &str,
    trigger: Option<&Trigger>,
) -> tracing::Span {
    let handler = if handler.is_empty() { None } else { Some(handler) };
    let trigger = trigger.map(Trigger::to_string);
    tracing::error_span!(
        "object",
        kind = object.kind(),
        namespace = object.namespace(),
        name = object.name(),
        handler,
        trigger
    )
}
