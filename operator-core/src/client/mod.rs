//! Talks to the API server. It is the only part of this crate that does I/O.
//!
//! A request passes through these layers:
//!
//! 1. [`Api`] gives the operator's own requests their limits, and classifies their failures. A
//!    handler's kube client skips this layer.
//! 2. [`Session`] is the connection to one server as one user. Under the command `plan`, it turns
//!    writes into a [`DryRun`].
//! 3. `renewal.rs` adds the credentials, and renews them from a [`Provider`]. The provider finds
//!    them with [`auth`], and may run an exec plugin (`plugin.rs`) or ask an issuer (`oidc.rs`).
//! 4. [`Transport`] picks a connection, which `route.rs`, `proxy.rs` and `tls.rs` have set up.

mod api;
pub mod auth;
mod batching;
mod body;
mod credentials;
mod discovery;
mod dry_run;
mod identity;
mod loopback;
mod oidc;
mod pages;
mod plugin;
mod provider;
mod proxy;
mod renewal;
mod retries;
mod route;
mod session;
mod tls;
mod transport;
mod verb;

pub use self::{
    api::{Api, LARGE_OBJECT, PAGE_LIMIT, RequestObserver, WatchOptions},
    body::{OBJECT_LIMIT, ReplyBody, garbled},
    credentials::Credentials,
    discovery::{Discovered, discover, is_served, other_version},
    dry_run::{DryRun, DryRunSwitch, DryWrite, Effect, Lister, Trace},
    identity::{announce, who_am_i},
    loopback::is_loopback,
    pages::{Pages, Selection},
    provider::{CredentialSource, Provider},
    retries::{Retried, retry},
    session::Session,
    tls::tls_provider,
    transport::{SendError, Transport},
    verb::{MIGRATOR, Verb},
};

/// Users select the SDK's log lines with `RUST_LOG=operator_runtime=..`, so this module logs
/// under that name.
const LOG_TARGET: &str = "operator_runtime::client";
