//! Why an operator does not start, or stops.

use std::any::type_name;

/// Why an operator does not start, or stops. The text names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The handlers, the settings or a CRD are wrong. Trying again does not help.
    #[error("{0}")]
    Setup(String),
    /// There are no credentials that the API server accepts.
    #[error("no usable credentials: {0}")]
    Credentials(String),
    /// An `on::startup` handler failed for good, or the CRDs could not be installed.
    #[error("{0}")]
    Startup(String),
    /// A watch kept failing for as long as [`give_up_after`](crate::Operator::give_up_after)
    /// allows.
    #[error("{0}")]
    GaveUp(String),
}

impl Error {
    pub(crate) fn setup(cause: impl ToString) -> Self {
        Self::Setup(cause.to_string())
    }
}

/// The error for a panic in one of our own tasks. Without it, the operator would silently miss
/// changes.
pub(crate) fn broken(panic: &tokio::task::JoinError) -> Error {
    Error::GaveUp(format!("giving up after a bug in operator-runtime: {panic}"))
}

/// A type's name without its modules.
pub(crate) fn short_name<T>() -> String {
    let parts = type_name::<T>().split_inclusive(['<', '>', ',', ' ', '(', ')']);
    parts.map(|part| part.rsplit("::").next().unwrap_or(part)).collect()
}
