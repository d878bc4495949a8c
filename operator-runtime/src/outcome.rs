//! What a handler can say about its own outcome.

use std::time::Duration;

/// An error that is not retried: the handler is parked until its input changes.
///
/// It is found anywhere in an error's chain, and as its context.
///
/// ```
/// # use operator_runtime::prelude::*;
/// fn port(text: &str) -> Result<u16> {
///     text.parse().context(Permanent::new("spec.port is not a port"))
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Permanent {
    message: String,
    pub(crate) reason: Option<String>,
}

impl Permanent {
    /// An error with this text.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), reason: None }
    }

    /// The reason that its conditions show instead of `Failed`: one word, like `QuotaExceeded`.
    #[must_use]
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }
}

/// An error that is retried whatever the handler's `errors` option says. It spends a retry.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Temporary {
    message: String,
    pub(crate) after: Option<Duration>,
    pub(crate) reason: Option<String>,
}

impl Temporary {
    /// An error that is retried after the usual back-off.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), after: None, reason: None }
    }

    /// The reason that its conditions show instead of `Retrying`: one word, like `ProviderDown`.
    #[must_use]
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Retries after this long instead.
    #[must_use]
    pub fn after(self, delay: Duration) -> Self {
        Self { after: Some(delay), ..self }
    }
}

/// Not a failure: the handler is called again later. It spends no retry and raises no warning.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Waiting {
    message: String,
    pub(crate) after: Option<Duration>,
    pub(crate) reason: Option<String>,
}

impl Waiting {
    /// Looks again in ten seconds.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), after: None, reason: None }
    }

    /// The reason that its conditions show instead of `Waiting`: one word, like `Migrating`.
    #[must_use]
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Looks again after this long instead.
    #[must_use]
    pub fn after(self, delay: Duration) -> Self {
        Self { after: Some(delay), ..self }
    }
}

/// When an `on::reconcile` handler runs again if nothing changes. Return it alone, or as
/// `(status, Requeue)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requeue(pub(crate) Option<Duration>);

impl Requeue {
    /// After this long.
    pub fn after(delay: Duration) -> Self {
        Self(Some(delay))
    }

    /// Only when something changes.
    pub fn never() -> Self {
        Self(None)
    }
}
