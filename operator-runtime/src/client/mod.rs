//! Talks to the API server: credentials, connections, and requests with limits and classified
//! failures.

mod api;
pub(crate) mod auth;
mod batching;
mod body;
mod credentials;
mod discovery;
mod dry_run;
mod identity;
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
#[cfg(any(feature = "webhooks", feature = "otlp"))]
pub(crate) use self::transport::Transport;
pub(crate) use self::{
    api::{Api, LARGE_OBJECT, PAGE_LIMIT},
    body::{OBJECT_LIMIT, ReplyBody, garbled},
    discovery::{Discovered, discover, is_served, other_version},
    dry_run::{DryRun, DryRunSwitch, DryWrite, Effect, Lister, Trace},
    identity::{announce, who_am_i},
    pages::{Pages, Selection},
    provider::{CredentialSource, Provider},
    retries::{Retried, retry},
    session::Session,
    verb::Verb,
};
#[cfg(feature = "webhooks")]
pub(crate) use self::{tls::tls_provider, verb::MIGRATOR};
