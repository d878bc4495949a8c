//! Takes the place of `counters.rs` when the `metrics` feature is off.
//!
//! Each method has the signature that it has there, and does nothing. So the code that counts needs
//! no `cfg` of its own.

use std::{sync::Arc, time::Duration};

use operator_core::{client::RequestObserver, failure::Failure};

use super::HandlerLabels;

#[derive(Default)]
pub(crate) struct Metrics {}

impl Metrics {
    pub(crate) fn register(&self, _handler: &Arc<HandlerLabels>) {}

    pub(crate) fn count_run(
        &self,
        _handler: &Arc<HandlerLabels>,
        _outcome: &'static str,
        _took: Duration,
    ) {
    }

    pub(crate) fn client_requested(&self, _method: &http::Method, _code: Option<http::StatusCode>) {
    }

    pub(crate) fn register_wakes(&self, _resource: &str) {}

    pub(crate) fn woke(&self, _resource: &str, _has_queued_object: bool) {}

    pub(crate) fn register_children(&self, _resource: &str) {}

    pub(crate) fn count_child(&self, _resource: &str, _action: &'static str) {}

    pub(crate) fn register_members(&self) {}

    pub(crate) fn count_member(&self, _action: &'static str) {}

    pub(crate) fn lost_a_lease(&self) {}
}

impl RequestObserver for Metrics {
    fn requested(&self, _verb: &'static str, _failure: Option<&Failure>) {}
}
