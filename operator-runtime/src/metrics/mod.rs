//! Counts what happens, for `/metrics`. No label names an object.

#[cfg_attr(not(feature = "metrics"), path = "absent.rs")]
mod counters;

pub(crate) use counters::Metrics;

/// What tells one handler's series from another's.
#[derive(Debug)]
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct HandlerLabels {
    /// Empty for a handler of the process.
    pub(crate) resource: String,
    pub(crate) handler: String,
}
