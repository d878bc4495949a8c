//! The series that are counted as things happen: handler runs, requests, calls of `Wake`, changes
//! to children, and lost Leases.
//!
//! The rest of the runtime calls the methods of [`Metrics`], and `server/scrape.rs` serves its
//! fields. A series whose labels are known at start begins at zero. If the series first appeared
//! with the value 1, Prometheus would see no increase, and an alert would miss the first error.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use operator_core::{
    client::RequestObserver,
    failure::{Cause, Failure},
};
use prometheus_client::{
    encoding::{EncodeLabelSet, LabelSetEncoder},
    metrics::{counter::Counter, family::Family, histogram::Histogram},
};

use super::HandlerLabels;

/// The upper bounds of the buckets for a handler's duration, in seconds.
const DURATION_BUCKETS: [f64; 12] =
    [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0];

/// The values of the label `outcome` of a handler's run.
const RUN_OUTCOMES: [&str; 4] = ["success", "waiting", "error", "permanent"];

/// The values of the label `action`: what happened to a *child*, which is an object that a handler
/// makes. A child is `pruned` when it is deleted because its handler no longer asks for it, and
/// `contested` when another writer keeps changing it.
const CHILD_ACTIONS: [&str; 5] = ["created", "applied", "replaced", "pruned", "contested"];

/// The values of the label `action` for the `Members` extractor, whose *members* are the pods of a
/// stateful application. A member was `restarted` or `removed` by its handler, a pod that could not
/// start was `replaced`, or a PersistentVolumeClaim was `grown`.
const MEMBER_ACTIONS: [&str; 4] = ["restarted", "removed", "replaced", "grown"];

/// The outcome of a call of `Wake` that found an object, and queued it.
const WAKE_QUEUED: &str = "queued";
/// The outcome of a call of `Wake` that found no object to queue.
const WAKE_DROPPED: &str = "dropped";

/// A label's name, and a value that is one of a few constants.
type Label = (&'static str, &'static str);
/// A label's name, and a value that is only known at run time.
type OwnedLabel = (&'static str, String);

/// The labels `resource` and `handler`, as the key of a series.
///
/// Each handler has exactly one `HandlerLabels`, so keys are compared and hashed by address.
/// Counting a run then neither copies nor hashes the two strings.
#[derive(Clone, Debug)]
pub(crate) struct OfHandler(pub(crate) Arc<HandlerLabels>);

impl PartialEq for OfHandler {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for OfHandler {}

impl Hash for OfHandler {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}

impl EncodeLabelSet for OfHandler {
    fn encode(&self, encoder: &mut LabelSetEncoder<'_>) -> fmt::Result {
        [("resource", &*self.0.resource), ("handler", &*self.0.handler)].encode(encoder)
    }
}

/// The counters of one operator.
pub(crate) struct Metrics {
    /// The handler runs that have ended, by handler and `outcome`.
    pub(crate) runs: Family<(OfHandler, [Label; 1]), Counter>,
    /// How long those runs took, by handler.
    pub(crate) durations: Family<OfHandler, Histogram>,
    /// The SDK's own requests to the API server, by `verb` and `class` of reply.
    pub(crate) requests: Family<[Label; 2], Counter>,
    /// The requests that the *program*, the user's own code, sends through `Client`, by `method`
    /// and `code`.
    pub(crate) client_requests: Family<[OwnedLabel; 2], Counter>,
    /// The program's calls of `Wake`, by `resource` and `outcome`.
    pub(crate) wakes: Family<[OwnedLabel; 2], Counter>,
    /// What was done to children, by their `resource` and the `action`.
    pub(crate) children: Family<[OwnedLabel; 2], Counter>,
    /// What was done to members, by the `action`.
    pub(crate) members: Family<[Label; 1], Counter>,
    /// The Leases that expired, or that another replica took.
    pub(crate) leases_lost: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            runs: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS)),
            requests: Family::default(),
            client_requests: Family::default(),
            wakes: Family::default(),
            children: Family::default(),
            members: Family::default(),
            leases_lost: Counter::default(),
        }
    }
}

impl Metrics {
    /// Starts the series of each outcome of a handler at zero.
    pub(crate) fn register(&self, handler: &Arc<HandlerLabels>) {
        for outcome in RUN_OUTCOMES {
            let labels = (OfHandler(handler.clone()), [("outcome", outcome)]);
            self.runs.get_or_create(&labels).inc_by(0);
        }
    }

    /// Counts a run of a handler that has ended. `outcome` is one of [`RUN_OUTCOMES`].
    pub(crate) fn count_run(
        &self,
        handler: &Arc<HandlerLabels>,
        outcome: &'static str,
        took: Duration,
    ) {
        let handler = OfHandler(handler.clone());
        self.durations.get_or_create(&handler).observe(took.as_secs_f64());
        self.runs.get_or_create(&(handler, [("outcome", outcome)])).inc();
    }

    /// Counts a request that the program has sent through `Client`. `code` is `None` if there was
    /// no reply.
    pub(crate) fn client_requested(&self, method: &http::Method, code: Option<http::StatusCode>) {
        let code = match code {
            Some(code) => code.as_str().to_owned(),
            None => "none".to_owned(),
        };
        let labels = [("method", method.as_str().to_owned()), ("code", code)];
        self.client_requests.get_or_create(&labels).inc();
    }

    /// Starts the series of both outcomes of a resource's wakes at zero.
    pub(crate) fn register_wakes(&self, resource: &str) {
        for outcome in [WAKE_QUEUED, WAKE_DROPPED] {
            self.wakes.get_or_create(&wake_labels(resource, outcome)).inc_by(0);
        }
    }

    /// Counts a call of `Wake`, by which a program asks for an object's reconcilers to run again.
    pub(crate) fn woke(&self, resource: &str, has_queued_object: bool) {
        let outcome = if has_queued_object { WAKE_QUEUED } else { WAKE_DROPPED };
        self.wakes.get_or_create(&wake_labels(resource, outcome)).inc();
    }

    /// Starts the series of each action on the children of a resource at zero.
    pub(crate) fn register_children(&self, resource: &str) {
        for action in CHILD_ACTIONS {
            self.children.get_or_create(&child_labels(resource, action)).inc_by(0);
        }
    }

    /// Counts an action on a child. `action` is one of [`CHILD_ACTIONS`].
    pub(crate) fn count_child(&self, resource: &str, action: &'static str) {
        self.children.get_or_create(&child_labels(resource, action)).inc();
    }

    /// Starts the series of each action on members at zero.
    pub(crate) fn register_members(&self) {
        for action in MEMBER_ACTIONS {
            self.members.get_or_create(&[("action", action)]).inc_by(0);
        }
    }

    /// Counts an action on a member. `action` is one of [`MEMBER_ACTIONS`].
    pub(crate) fn count_member(&self, action: &'static str) {
        self.members.get_or_create(&[("action", action)]).inc();
    }

    pub(crate) fn lost_a_lease(&self) {
        self.leases_lost.inc();
    }
}

impl RequestObserver for Metrics {
    fn requested(&self, verb: &'static str, failure: Option<&Failure>) {
        let class = match failure {
            Some(failure) => class_of(failure),
            None => "ok",
        };
        self.requests.get_or_create(&[("verb", verb), ("class", class)]).inc();
    }
}

fn child_labels(resource: &str, action: &str) -> [OwnedLabel; 2] {
    [("resource", resource.to_owned()), ("action", action.to_owned())]
}

fn wake_labels(resource: &str, outcome: &str) -> [OwnedLabel; 2] {
    [("resource", resource.to_owned()), ("outcome", outcome.to_owned())]
}

/// The label `class` of a failed request. Causes that call for the same remedy share a class.
fn class_of(failure: &Failure) -> &'static str {
    match failure.cause() {
        Cause::Anonymous | Cause::Expired => "unauthenticated",
        Cause::Rbac | Cause::Forbidden | Cause::Quota | Cause::NamespaceTerminating => "forbidden",
        Cause::Denied(_) => "denied",
        Cause::Conflict | Cause::AlreadyExists => "conflict",
        Cause::Gone | Cause::NotServed | Cause::OutOfHistory => "gone",
        Cause::Invalid | Cause::TooLarge => "invalid",
        Cause::Throttled => "throttled",
        _ => "unavailable",
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::{encoding::text::encode, registry::Registry};

    use super::*;

    #[test]
    fn a_quote_in_a_handlers_key_is_escaped() {
        let metrics = Metrics::default();
        let mut registry = Registry::default();
        let mut text = String::new();
        metrics.register(&Arc::new(HandlerLabels {
            resource: "pods".into(),
            handler: "a\"b/create".into(),
        }));
        registry.register("runs", "", metrics.runs);
        encode(&mut text, &registry).unwrap();
        assert!(
            text.contains(r#"{resource="pods",handler="a\"b/create",outcome="error"} 0"#),
            "{text}"
        );
    }
}
