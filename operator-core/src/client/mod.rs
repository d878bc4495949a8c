//! Talks to the API server: credentials, connections, and requests with limits and classified
//! failures.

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
mod session;
mod tls;
mod transport;
mod verb;

pub use self::credentials::Credentials;
pub use self::{
    api::{Api, LARGE_OBJECT, PAGE_LIMIT, RequestObserver},
    body::{OBJECT_LIMIT, ReplyBody, garbled},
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

/// Users select the SDK's log lines with `RUST_LOG=operator_runtime=..`, and these are among them.
const LOG_TARGET: &str = "operator_runtime::client";
