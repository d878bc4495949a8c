//! Why an operator does not start, or stops.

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
    /// A watch kept failing for as long as [`give_up_after`](crate::Operator::give_up_after) allows.
    #[error("{0}")]
    GaveUp(String),
}

impl Error {
    pub(crate) fn setup(cause: impl ToString) -> Self {
        Self::Setup(cause.to_string())
    }
}
