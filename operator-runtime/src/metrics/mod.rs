//! The Prometheus metrics that the operator serves at `/metrics`.
//!
//! - `counters.rs` has the series that are counted as things happen, such as handler runs. Without
//!   the `metrics` feature, `absent.rs` takes its place and counts nothing.
//! - `user.rs` has the metrics that a *program*, the user's own crate, adds.
//! - `names.rs` keeps a program's metrics from taking the name of a built-in metric.
//!
//! The gauges are not here: `server/scrape.rs` computes them from the store at each scrape.
//!
//! No label of a built-in series names an object, so the number of series does not grow with the
//! number of objects.

#[cfg_attr(not(feature = "metrics"), path = "absent.rs")]
mod counters;
#[cfg(feature = "metrics")]
pub(crate) mod names;
#[cfg(feature = "metrics")]
pub(crate) mod user;

pub(crate) use counters::Metrics;

/// The labels that identify a handler's series.
#[derive(Debug)]
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct HandlerLabels {
    /// The resource that the handler is for. Empty for a handler that has no object, such as
    /// `on::startup`.
    pub(crate) resource: String,
    /// The handler's key, such as `provision/create`.
    pub(crate) handler: String,
}
