//! The operator's settings.
//!
//! The methods of `Operator` fill in a [`Config`], and under `Operator::cli` the flags then
//! override it. Neither step can fail. [`Config::check`] refuses wrong values afterwards, so a
//! value gets the same message wherever it came from.

mod cache;
mod crd;
mod handler_options;
mod namespaces;
pub(crate) mod schema;
mod structural;
pub(crate) mod webhooks;

use std::{net::SocketAddr, ops::RangeInclusive, time::Duration};

use operator_core::{
    object::kopf::Kopf, resource::ResourceId, stored::lease::Mode, syntax::selector::is_dns_label,
    workloads::pacing,
};

use crate::Error;

pub(crate) use self::{
    cache::CacheKey,
    crd::{CrdSource, is_same_in_any_version, versions_by_name},
    namespaces::{NamespaceFilter, Namespaces},
};
pub use self::{cache::CacheOptions, handler_options::HandlerOptions};

/// A digest key of fewer bytes than this could be guessed.
const SHORTEST_DIGEST_KEY: usize = 16;

/// The highest `--shards`. Each shard is a Lease that is renewed every two seconds, so more shards
/// would mean too many requests.
const MOST_SHARDS: u32 = 64;

/// The allowed values of `--lease-duration`. A shorter Lease would be lost to one slow request, and
/// a longer one would stall a failover.
const LEASE_DURATIONS: RangeInclusive<Duration> =
    Duration::from_secs(2)..=Duration::from_secs(3600);

/// The highest `restarts_at_once`. It leaves room in the Lease for turns that have halted, and for
/// those from `rollout release`.
pub(crate) const MOST_RESTARTS_AT_ONCE: usize = pacing::MOST_TURNS / 2;

/// The highest `concurrency`.
const MOST_WORKERS: usize = 10_000;

/// All settings of one operator. Most fields are set by the `Operator` method of the same name,
/// which documents them.
pub(crate) struct Config {
    pub(crate) name: String,
    /// The modules whose handlers the operator takes. If there is none, it takes all handlers.
    pub(crate) modules: Vec<String>,
    /// Each call of `Operator::configure`: a handler's name or key, and the options for it.
    pub(crate) configured: Vec<(String, HandlerOptions)>,
    /// The caches that `Operator::cache` has narrowed, each of them once.
    pub(crate) caches: Vec<(CacheKey, CacheOptions)>,
    pub(crate) default_backoff: Option<Duration>,
    /// The names and keys of handlers that were removed on purpose.
    pub(crate) retired: Vec<String>,
    pub(crate) inherited_finalizers: Vec<String>,
    pub(crate) digest_key: Option<Vec<u8>>,
    pub(crate) crds: Vec<CrdSource>,
    pub(crate) namespaces: NamespaceFilter,
    pub(crate) concurrency: usize,
    pub(crate) grace_period: Duration,
    /// How long a watch may keep failing. `None` means forever.
    pub(crate) give_up_after: Option<Duration>,
    pub(crate) events: EventPolicy,
    pub(crate) install_crds: bool,
    /// Where the health server listens, from `Operator::health_addr`.
    pub(crate) health: Address,
    pub(crate) webhooks: webhooks::Settings,
    /// How the replicas share the objects: by a leader, or by shards. `None` if this replica
    /// handles every object without taking a Lease.
    pub(crate) election: Option<Mode>,
    /// Whether both the program and the flags have left the election unset. An operator in a pod
    /// then elects a leader; see `assume_a_pod`.
    pub(crate) election_is_default: bool,
    /// Whether a local run takes the work from the deployed replicas. Only `--take-over` sets it.
    pub(crate) take_over: bool,
    pub(crate) lease_duration: Duration,
    pub(crate) restarts_at_once: usize,
    pub(crate) restart_timeout: Duration,
    /// The operator's own namespace, which has its Leases. `None` for the namespace of the pod or
    /// of the kubeconfig's context.
    pub(crate) own_namespace: Option<String>,
    /// The names that the kopf operator of `Operator::adopt_kopf` used.
    pub(crate) kopf: Option<Kopf>,
    pub(crate) adopt_children: bool,
    /// The resources that the operator can work without.
    pub(crate) optional: Vec<ResourceId>,
    /// The resources that `Operator::kstatus` names. `KstatusKinds` adds the resources that get
    /// kstatus by default.
    pub(crate) kstatus: Vec<ResourceId>,
    #[cfg(feature = "metrics")]
    pub(crate) metrics: crate::metrics::user::UserMetrics,
}

impl Config {
    /// The defaults.
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            modules: Vec::new(),
            configured: Vec::new(),
            caches: Vec::new(),
            default_backoff: None,
            retired: Vec::new(),
            inherited_finalizers: Vec::new(),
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
            election_is_default: true,
            take_over: false,
            lease_duration: Duration::from_secs(15),
            restarts_at_once: 3,
            restart_timeout: Duration::from_secs(600),
            own_namespace: None,
            kopf: None,
            adopt_children: false,
            optional: Vec::new(),
            kstatus: Vec::new(),
            #[cfg(feature = "metrics")]
            metrics: Default::default(),
        }
    }

    /// Turns leader election on or off. If shards are set, they stay set either way, since each
    /// shard always has an election.
    pub(crate) fn set_leader_elect(&mut self, is_on: bool) {
        self.election_is_default = false;
        if !matches!(self.election, Some(Mode::Shards(_))) {
            self.election = if is_on { Some(Mode::Leader) } else { None };
        }
    }

    pub(crate) fn set_shards(&mut self, count: u32) {
        self.election_is_default = false;
        self.election = Some(Mode::Shards(count));
    }

    /// Applies the defaults of an operator that runs in a pod. Even a single replica needs an
    /// election there, since the old and the new pod overlap in a rolling update.
    pub(crate) fn assume_a_pod(&mut self) {
        if self.election_is_default && !self.take_over {
            self.election = Some(Mode::Leader);
        }
    }

    /// Refuses values that are malformed or out of range. It also puts the namespaces into their
    /// standard form, which is why it takes `&mut self`.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        self.namespaces.check_and_normalize()?;
        if let Some(name) = &self.own_namespace
            && !is_dns_label(name)
        {
            return Err(Error::Setup(format!(
                "{name:?} is not a namespace's name; give --own-namespace one name in full"
            )));
        }
        if !(1..=MOST_WORKERS).contains(&self.concurrency) {
            return Err(Error::Setup(format!(
                "the concurrency is {}; it must be from 1 to {MOST_WORKERS}",
                self.concurrency
            )));
        }
        self.check_election()?;
        self.check_restarts()?;
        self.check_install_crds()?;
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

    fn check_election(&self) -> Result<(), Error> {
        if let Some(Mode::Shards(count)) = self.election
            && !(1..=MOST_SHARDS).contains(&count)
        {
            return Err(Error::Setup(format!(
                "there cannot be {count} shards; --shards must be from 1 to {MOST_SHARDS}"
            )));
        }
        if !LEASE_DURATIONS.contains(&self.lease_duration) {
            return Err(Error::setup("--lease-duration must be from 2 seconds to an hour"));
        }
        Ok(())
    }

    fn check_restarts(&self) -> Result<(), Error> {
        if !(1..=MOST_RESTARTS_AT_ONCE).contains(&self.restarts_at_once) {
            return Err(Error::Setup(format!(
                "--restarts-at-once is {}; it must be from 1 to {MOST_RESTARTS_AT_ONCE}. To let \
                 nothing restart, run `rollout pause`",
                self.restarts_at_once
            )));
        }
        if self.restart_timeout < Duration::from_secs(1) {
            return Err(Error::setup("--restart-timeout must be at least 1s"));
        }
        Ok(())
    }

    /// A CRD with several versions needs the address and the CA of the conversion webhook. An
    /// operator that does not manage its webhooks would install the CRD without them.
    fn check_install_crds(&self) -> Result<(), Error> {
        let converts = versions_by_name(&self.crds).values().any(|versions| versions.len() > 1);
        if converts && self.install_crds && self.webhooks.mode != webhooks::WebhookMode::Managed {
            return Err(Error::setup(
                "--install-crds would break a CRD's conversion, which only `--webhooks managed` \
                 fills in; leave one of them out",
            ));
        }
        Ok(())
    }

    /// Whether the status of this custom resource has conditions. If the operator does not have the
    /// resource's CRD, it is taken to.
    pub(crate) fn may_have_conditions(&self, id: &ResourceId) -> bool {
        let own_crd = self.crds.iter().find(|crd| crd.id == *id);
        own_crd.is_none_or(CrdSource::has_conditions_in_status)
    }

    /// Whether `Operator::cache` has given this cache selectors.
    pub(crate) fn narrows(&self, cache: &CacheKey) -> bool {
        self.caches.iter().any(|(narrowed, _)| narrowed == cache)
    }

    /// Whether the operator takes the handlers in the module at `path`.
    pub(crate) fn selects(&self, path: &str) -> bool {
        self.modules.is_empty() || self.modules.iter().any(|module| is_in_module(path, module))
    }

    /// The operator's namespace in printed YAML, where there is no cluster to ask.
    pub(crate) fn printed_namespace(&self) -> &str {
        self.own_namespace.as_deref().unwrap_or("default")
    }
}

/// Whether the module at `path` is `module` or lies below it. `a::bc` does not lie below `a::b`.
pub(crate) fn is_in_module(path: &str, module: &str) -> bool {
    path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

/// Which Events an operator posts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventPolicy {
    /// The warnings, and also an Event for each handler that succeeds or waits.
    All,
    /// The operator's warnings, and what handlers post.
    #[default]
    Warnings,
    /// None at all.
    None,
}

/// The port of [`Address::Default`].
pub(crate) const DEFAULT_PORT: u16 = 8080;

/// Where `/healthz`, `/readyz` and `/metrics` are served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Address {
    /// They are not served.
    Off,
    /// Port 8080: on every interface in a pod, and on loopback elsewhere.
    Default,
    Given(SocketAddr),
}
