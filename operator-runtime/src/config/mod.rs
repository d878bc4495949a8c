//! The operator's settings, from builder methods and flags.

mod cache;
mod crd;
mod handler_options;
mod namespaces;
pub(crate) mod schema;
pub(crate) mod webhooks;

use std::{net::SocketAddr, ops::RangeInclusive, time::Duration};

use operator_core::{
    object::kopf::Kopf, resource::ResourceId, stored::lease::Mode, syntax::selector::is_dns_label,
};

use crate::Error;

pub(crate) use self::{
    cache::CacheKey,
    crd::{CrdSource, versions_by_name},
    namespaces::{NamespaceFilter, Namespaces},
};
pub use self::{cache::CacheOptions, handler_options::HandlerOptions};

const SHORTEST_DIGEST_KEY: usize = 16;

/// Each shard is a Lease that is renewed every two seconds.
const MOST_SHARDS: u32 = 64;

const LEASE_DURATIONS: RangeInclusive<Duration> =
    Duration::from_secs(2)..=Duration::from_secs(3600);

const MOST_WORKERS: usize = 10_000;

/// Each field is set by the `Operator` method of the same name.
pub(crate) struct Config {
    pub(crate) name: String,
    pub(crate) modules: Vec<String>,
    pub(crate) configured: Vec<(String, HandlerOptions)>,
    pub(crate) caches: Vec<(CacheKey, CacheOptions)>,
    pub(crate) default_backoff: Option<Duration>,
    pub(crate) retired: Vec<String>,
    pub(crate) digest_key: Option<Vec<u8>>,
    pub(crate) crds: Vec<CrdSource>,
    pub(crate) namespaces: NamespaceFilter,
    pub(crate) concurrency: usize,
    pub(crate) grace_period: Duration,
    pub(crate) give_up_after: Option<Duration>,
    pub(crate) events: EventPolicy,
    pub(crate) install_crds: bool,
    pub(crate) health: Address,
    pub(crate) webhooks: webhooks::Settings,
    pub(crate) election: Option<Mode>,
    /// Only the flag sets it.
    pub(crate) take_over: bool,
    pub(crate) lease_duration: Duration,
    /// `None` for the namespace of the pod or of the kubeconfig's context.
    pub(crate) own_namespace: Option<String>,
    pub(crate) kopf: Option<Kopf>,
    pub(crate) adopt_children: bool,
    pub(crate) optional: Vec<ResourceId>,
    pub(crate) kstatus: Vec<ResourceId>,
    #[cfg(feature = "metrics")]
    pub(crate) metrics: crate::metrics::user::UserMetrics,
}

impl Config {
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            modules: Vec::new(),
            configured: Vec::new(),
            caches: Vec::new(),
            default_backoff: None,
            retired: Vec::new(),
            digest_key: None,
            crds: Vec::new(),
            namespaces: NamespaceFilter::default(),
            concurrency: 32,
            // Kubernetes kills a pod 30 seconds after SIGTERM.
            grace_period: Duration::from_secs(25),
            give_up_after: Some(Duration::from_secs(300)),
            events: EventPolicy::default(),
            install_crds: false,
            health: Address::Off,
            webhooks: Default::default(),
            election: None,
            take_over: false,
            lease_duration: Duration::from_secs(15),
            own_namespace: None,
            kopf: None,
            adopt_children: false,
            optional: Vec::new(),
            kstatus: Vec::new(),
            #[cfg(feature = "metrics")]
            metrics: Default::default(),
        }
    }

    /// Refuses values that are out of range, and removes repeated namespaces.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        let Self { namespaces, concurrency, election, lease_duration, own_namespace, .. } = self;
        namespaces.check()?;
        if let Some(wrong) = own_namespace.as_ref().filter(|name| !is_dns_label(name)) {
            let why = format!(
                "{wrong:?} is not a namespace's name; give --own-namespace one name in full"
            );
            return Err(Error::Setup(why));
        }
        if !(1..=MOST_WORKERS).contains(concurrency) {
            let why =
                format!("the concurrency is {concurrency}; it must be from 1 to {MOST_WORKERS}");
            return Err(Error::Setup(why));
        }
        if let Some(Mode::Shards(count)) =
            election.filter(|mode| !(1..=MOST_SHARDS).contains(&mode.shards()))
        {
            let why =
                format!("there cannot be {count} shards; --shards must be from 1 to {MOST_SHARDS}");
            return Err(Error::Setup(why));
        }
        if !LEASE_DURATIONS.contains(lease_duration) {
            return Err(Error::setup("--lease-duration must be from 2 seconds to an hour"));
        }
        let converts = versions_by_name(&self.crds).values().any(|versions| versions.len() > 1);
        if converts && self.install_crds && self.webhooks.mode != webhooks::WebhookMode::Managed {
            return Err(Error::setup(
                "--install-crds would break a CRD's conversion, which only `--webhooks managed` \
                 fills in; leave one of them out",
            ));
        }
        if self.default_backoff.is_some_and(|first| first.as_millis() == 0) {
            return Err(Error::setup("the default back-off must be at least 1ms"));
        }
        if self.digest_key.as_ref().is_some_and(|key| key.len() < SHORTEST_DIGEST_KEY) {
            return Err(Error::Setup(format!(
                "the digest key is too short to be a secret; give at least {SHORTEST_DIGEST_KEY} \
                 random bytes"
            )));
        }
        Ok(())
    }

    /// Whether the operator takes the handlers in the module at `path`.
    pub(crate) fn selects(&self, path: &str) -> bool {
        self.modules.is_empty() || self.modules.iter().any(|module| is_in_module(path, module))
    }

    /// Whether `kstatus` was asked for, in any version of the resource.
    pub(crate) fn has_kstatus(&self, id: &ResourceId) -> bool {
        self.kstatus.iter().any(|asked| (&asked.group, &asked.plural) == (&id.group, &id.plural))
    }

    /// The operator's namespace in printed YAML, where there is no cluster to ask.
    pub(crate) fn printed_namespace(&self) -> &str {
        self.own_namespace.as_deref().unwrap_or("default")
    }
}

pub(crate) fn is_in_module(path: &str, module: &str) -> bool {
    path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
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
