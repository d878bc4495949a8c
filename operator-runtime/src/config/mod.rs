//! What the program and its flags asked for.

mod crd;
mod handler_options;
pub(crate) mod schema;
pub(crate) mod webhooks;

use std::{net::SocketAddr, ops::RangeInclusive, sync::Arc, time::Duration};

use operator_core::{kopf::Kopf, lease::Mode};

use crate::testing::Observer;

pub(crate) use self::crd::{CrdSource, versions_by_name};
pub use self::handler_options::HandlerOptions;

pub(crate) const SHORTEST_DIGEST_KEY: usize = 16;

/// Each is a Lease that is renewed every two seconds.
pub(crate) const MOST_SHARDS: u32 = 64;

pub(crate) const LEASE_DURATIONS: RangeInclusive<Duration> =
    Duration::from_secs(2)..=Duration::from_secs(3600);

pub(crate) const MOST_WORKERS: usize = 10_000;

#[derive(Clone)]
pub(crate) struct Settings {
    /// Empty for all.
    pub(crate) namespaces: Vec<String>,
    pub(crate) concurrency: usize,
    pub(crate) grace_period: Duration,
    pub(crate) give_up_after: Option<Duration>,
    pub(crate) events: EventPolicy,
    pub(crate) install_crds: bool,
    pub(crate) health: Address,
    pub(crate) webhooks: webhooks::Settings,
    pub(crate) election: Option<Mode>,
    pub(crate) lease_duration: Duration,
    /// `None` for that of the pod or the kubeconfig's context.
    pub(crate) own_namespace: Option<String>,
    pub(crate) kopf: Option<Kopf>,
    pub(crate) observer: Option<Arc<Observer>>,
}

impl Settings {
    /// The namespaces to list a resource in; `None` stands for all.
    pub(crate) fn scopes(&self, namespaced: bool) -> Vec<Option<&str>> {
        if namespaced && !self.namespaces.is_empty() {
            self.namespaces.iter().map(|name| Some(&**name)).collect()
        } else {
            vec![None]
        }
    }

    /// The operator's own namespace in YAML that is printed with no cluster.
    pub(crate) fn printed_namespace(&self) -> &str {
        self.own_namespace.as_deref().unwrap_or("default")
    }
}

/// Which Events an operator posts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventPolicy {
    /// Also one for each handler that succeeds or waits.
    All,
    /// The operator's warnings, and what handlers post.
    #[default]
    Warnings,
    /// None at all.
    None,
}

pub(crate) const DEFAULT_PORT: u16 = 8080;

/// Where health is served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Address {
    Off,
    /// Port 8080: on every interface in a pod, and on loopback elsewhere.
    Default,
    Given(SocketAddr),
}
