//! Why an operator does not start, or stops.
//!
//! These errors end the process or a command. The error of an object's handler concerns only that
//! object, and is not among them.

use std::{any::type_name, io};

use operator_core::failure::Failure;
use tokio::task::JoinError;

/// Why an operator does not start, or stops. The text names the cause and the fix. Where another
/// error was the cause, [`source`](std::error::Error::source) returns it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The handlers, the settings or a CRD are wrong. Trying again does not help.
    #[error("{0}")]
    Setup(String),
    /// There are no credentials that the API server accepts.
    #[error("no usable credentials: {0}")]
    Credentials(String),
    /// The server for health checks or for webhooks could not listen on its address.
    #[error("cannot serve {what}: {source}; choose another {flag}")]
    #[non_exhaustive]
    Listen {
        /// What was to be served, such as `webhooks`.
        what: String,
        /// The flag that sets the address.
        flag: &'static str,
        /// What the operating system answered.
        source: io::Error,
    },
    /// `--take-over` could not take the work from the deployed replicas.
    #[error("cannot take over: {0}")]
    TakeOver(String),
    /// The webhooks could not be given a Service or a certificate.
    #[error("cannot set up the webhooks: {0}")]
    PrepareWebhooks(#[source] Failure),
    /// The API server did not accept one of the operator's CRDs.
    #[error("cannot install the CRD {name}: {source}{}", crd_advice(.source))]
    #[non_exhaustive]
    InstallCrd {
        /// The CRD's name.
        name: String,
        /// What the API server answered.
        source: Failure,
    },
    /// An `on::startup` handler failed for good.
    #[error("{0}")]
    Startup(String),
    /// A watch kept failing for as long as [`give_up_after`](crate::Operator::give_up_after)
    /// allows.
    #[error("{0}")]
    GaveUp(String),
    /// One of the SDK's own tasks panicked. Without that task, the operator would silently miss
    /// changes, so it stops.
    #[error("giving up after a bug in operator-runtime: {0}")]
    Panicked(#[source] JoinError),
    /// A request that a command or `--take-over` depends on failed.
    #[error("cannot {action}: {source}")]
    #[non_exhaustive]
    Request {
        /// What the request was for, such as `list namespaces`.
        action: String,
        /// What the API server answered.
        source: Failure,
    },
    /// A file, a socket or a thread could not be used.
    #[error("cannot {action}: {source}")]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `write crds/backups.yaml`.
        action: String,
        /// What the operating system answered.
        source: io::Error,
    },
}

impl Error {
    /// `action` completes "cannot ..", as in `list namespaces`.
    pub(crate) fn request(action: impl ToString, source: Failure) -> Self {
        Self::Request { action: action.to_string(), source }
    }

    /// `action` completes "cannot ..", as in `write crds/backups.yaml`.
    pub(crate) fn io(action: impl ToString, source: io::Error) -> Self {
        Self::Io { action: action.to_string(), source }
    }

    /// An [`Error::Setup`] with the text of `cause`.
    pub(crate) fn setup(cause: impl ToString) -> Self {
        Self::Setup(cause.to_string())
    }
}

/// The advice that follows the server's message when it refuses a CRD; empty if there is none.
///
/// The server refuses a CRD that drops a version which is still in `status.storedVersions`. It has
/// no reason code for that case, so the message is searched.
fn crd_advice(failure: &Failure) -> &'static str {
    if failure.message().contains("storedVersions") {
        "; objects may still be stored in a version that this release drops. While a release that \
         has both versions is running, run the command `migrate`, then deploy this one"
    } else {
        ""
    }
}

/// A type's name without its modules, for a message to the user: `Vec<Pod>` for
/// `alloc::vec::Vec<k8s_openapi::..::Pod>`.
pub(crate) fn short_name<T>() -> String {
    // Each part is one path and the punctuation after it, such as `alloc::vec::Vec<`.
    let parts = type_name::<T>().split_inclusive(['<', '>', ',', ' ', '(', ')']);
    parts.map(|part| part.rsplit("::").next().unwrap_or(part)).collect()
}
