//! The series that are counted as things happen.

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

const SECONDS: [f64; 12] =
    [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0];

type Label = (&'static str, &'static str);

/// Compared and hashed by address, since each handler has exactly one `HandlerLabels`.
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

pub(crate) struct Metrics {
    pub(crate) runs: Family<(OfHandler, [Label; 1]), Counter>,
    pub(crate) durations: Family<OfHandler, Histogram>,
    pub(crate) requests: Family<[Label; 2], Counter>,
    pub(crate) client_requests: Family<[(&'static str, String); 2], Counter>,
    pub(crate) wakes: Family<[(&'static str, String); 2], Counter>,
    pub(crate) leases_lost: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let (runs, requests, client_requests, wakes, leases_lost) = Default::default();
        let durations = Family::<_, _>::new_with_constructor(|| Histogram::new(SECONDS));
        Self { runs, durations, requests, client_requests, wakes, leases_lost }
    }
}

fn wake_labels(resource: &str, any: bool) -> [(&'static str, String); 2] {
    [("resource", resource.into()), ("outcome", if any { "queued" } else { "dropped" }.into())]
}

impl Metrics {
    /// Starts a handler's series at zero, since one that begins at one shows no increase.
    pub(crate) fn register(&self, handler: &Arc<HandlerLabels>) {
        for outcome in ["success", "waiting", "error", "permanent"] {
            drop(self.runs.get_or_create(&(OfHandler(handler.clone()), [("outcome", outcome)])));
        }
    }

    pub(crate) fn ran(&self, handler: &Arc<HandlerLabels>, outcome: &'static str, took: Duration) {
        let handler = OfHandler(handler.clone());
        self.durations.get_or_create(&handler).observe(took.as_secs_f64());
        self.runs.get_or_create(&(handler, [("outcome", outcome)])).inc();
    }

    /// `code` is `None` if there was no reply.
    pub(crate) fn client_requested(&self, method: &http::Method, code: Option<http::StatusCode>) {
        let code = code.map_or("none".into(), |code| code.as_str().into());
        self.client_requests
            .get_or_create(&[("method", method.as_str().into()), ("code", code)])
            .inc();
    }

    /// Starts both of a resource's series at zero.
    pub(crate) fn register_wakes(&self, resource: &str) {
        for any in [true, false] {
            drop(self.wakes.get_or_create(&wake_labels(resource, any)));
        }
    }

    pub(crate) fn woke(&self, resource: &str, any: bool) {
        self.wakes.get_or_create(&wake_labels(resource, any)).inc();
    }

    pub(crate) fn lost_a_lease(&self) {
        self.leases_lost.inc();
    }
}

impl RequestObserver for Metrics {
    fn requested(&self, verb: &'static str, failure: Option<&Failure>) {
        let class = failure.map_or("ok", |failure| match failure.cause() {
            Cause::Anonymous | Cause::Expired => "unauthenticated",
            Cause::Rbac | Cause::Forbidden | Cause::Quota | Cause::NamespaceTerminating => {
                "forbidden"
            }
            Cause::Denied(_) => "denied",
            Cause::Conflict | Cause::AlreadyExists => "conflict",
            Cause::Gone | Cause::NotServed | Cause::OutOfHistory => "gone",
            Cause::Invalid | Cause::TooLarge => "invalid",
            Cause::Throttled => "throttled",
            _ => "unavailable",
        });
        self.requests.get_or_create(&[("verb", verb), ("class", class)]).inc();
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::{encoding::text::encode, registry::Registry};

    use super::*;

    #[test]
    fn a_quote_in_a_handlers_key_is_escaped() {
        let (metrics, mut registry, mut text) =
            (Metrics::default(), Registry::default(), String::new());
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
