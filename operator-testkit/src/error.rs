//! The testkit's error. A person reads it in the output of a failed test, so it is mostly text.

use std::fmt::Display;

/// Why a test's cluster or operator could not be set up, changed or waited for.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The API server refused a request.
    #[error(transparent)]
    Api(#[from] kube::Error),
    /// Any other failure, with a message that says what happened.
    #[error("{0}")]
    Other(String),
}

/// A test shows an error through `unwrap` or `?`, which print `Debug`. So `Debug` gives the same
/// readable text as `Display`.
impl std::fmt::Debug for Error {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Display::fmt(self, out)
    }
}

/// Adds to an error what the testkit was doing.
pub(crate) trait Doing<T> {
    /// Turns an error into "cannot `what`: the error". `what` begins with a verb, as in
    /// `.doing("open the log")`.
    fn doing(self, what: impl Display) -> Result<T, Error>;
}

impl<T, E: Display> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T, Error> {
        self.map_err(|error| Error::Other(format!("cannot {what}: {error}")))
    }
}
