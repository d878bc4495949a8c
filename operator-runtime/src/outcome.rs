//! What a handler can say about its own outcome.
//!
//! An ordinary error is retried as the handler's options say. [`Permanent`], [`Temporary`] and
//! [`Waiting`] override that for one error, and [`Requeue`] schedules a reconciler that has
//! succeeded.

use std::time::Duration;

/// An error that is not retried: the handler is parked, which means that it is not called again
/// until something changes, such as its input or a child, or somebody runs `retry`. "Parked
/// handlers" in docs/errors.md has the whole list.
///
/// It takes effect anywhere in an error's chain of sources, and as an `anyhow` context.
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

    /// The reason that the handler's conditions show instead of `Failed`: one word, like
    /// `QuotaExceeded`.
    #[must_use]
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }
}

/// An error that is retried whatever the handler's `errors` option says. It counts against
/// `retries`.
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

    /// The reason that the handler's conditions show instead of `Retrying`: one word, like
    /// `ProviderDown`.
    #[must_use]
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Retries after `delay`, and not after the usual back-off.
    #[must_use]
    pub fn after(self, delay: Duration) -> Self {
        Self { after: Some(delay), ..self }
    }
}

/// Says that the handler waits for something, such as a child that is not ready, and is to be
/// called again later. It is returned as an error, but it is no failure: it does not count against
/// `retries`, and raises no warning.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Waiting {
    message: String,
    pub(crate) after: Option<Duration>,
    pub(crate) reason: Option<String>,
}

impl Waiting {
    /// Asks for another call of the handler in ten seconds. `message` says what it waits for.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), after: None, reason: None }
    }

    /// The reason that the handler's conditions show instead of `Waiting`: one word, like
    /// `Migrating`.
    #[must_use]
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Calls the handler again after `delay`, and not after ten seconds.
    #[must_use]
    pub fn after(self, delay: Duration) -> Self {
        Self { after: Some(delay), ..self }
    }
}

/// When an `on::reconcile` handler runs again if nothing changes. Return it alone, or as
/// `(status, Requeue)`. It can be in an `Option`, whose `None` is [`never`](Self::never).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requeue(pub(crate) Option<Duration>);

impl Requeue {
    /// Runs the reconciler again after this long.
    pub fn after(delay: Duration) -> Self {
        Self(Some(delay))
    }

    /// Runs the reconciler again only when something changes.
    pub fn never() -> Self {
        Self(None)
    }
}
