//! Talks to the API server: credentials, connections, and requests with limits and classified failures.

mod api;
pub(crate) mod auth;
mod batching;
mod body;
mod credentials;
mod discovery;
mod identity;
mod oidc;
pub(crate) mod pages;
mod plugin;
mod provider;
mod proxy;
mod session;
mod tls;
mod transport;

pub use self::credentials::Credentials;
pub(crate) use self::{
    api::{Api, MIGRATOR, OBJECT_LIMIT, Verb},
    body::garbled,
    discovery::{Discovered, discover, is_served, other_version},
    identity::{announce, who_am_i},
    pages::Pages,
    provider::{CredentialSource, Provider},
    session::Session,
    tls::tls_provider,
    transport::Transport,
};
