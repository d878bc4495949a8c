//! Counts what happens, for `/metrics`. No label of the SDK's own series names an object.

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
    /// Empty for a handler that has no object, such as `on::startup`.
    pub(crate) resource: String,
    pub(crate) handler: String,
}
