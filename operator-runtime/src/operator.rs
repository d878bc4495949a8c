//! [`Operator`], the builder that a program starts from.
//!
//! Its methods only note settings in a `Config`, and never fail. The settings and the handlers are
//! checked when the operator starts, in `run` or `cli`.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use kube::{Client, CustomResourceExt};
use operator_core::{client::auth::Environment, object::kopf::Kopf, resource::ResourceId};
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::{
    CacheOptions, Error, EventPolicy, HandlerOptions,
    config::{Address, CacheKey, Config, CrdSource},
    handler::States,
    login,
    manager::{self, Connection, Hooks},
    registry::Registry,
};

/// An operator: the handlers in this binary, and how they are run.
///
/// ```no_run
/// # use operator_runtime::prelude::*;
/// # use std::time::Duration;
/// # async fn embedded(client: Client, shutdown: impl Future<Output = ()>) -> Result<()> {
/// Operator::new("db.example.com")
///     .namespace("databases")
///     .configure("provision", |handler| handler.retries(5).timeout(Duration::from_secs(60)))
///     .run(client, shutdown)
///     .await?;
/// # Ok(()) }
/// ```
///
/// Under [`cli`](Self::cli), a flag overrides the method of the same name.
#[must_use]
pub struct Operator {
    pub(crate) config: Config,
    /// The values that were given to `state`.
    pub(crate) states: States,
    /// Callbacks through which the testkit observes the running operator.
    pub(crate) hooks: Hooks,
}

impl Operator {
    /// `name` is a DNS name that you own, such as `db.example.com`. It prefixes the finalizer and
    /// the *record*, the annotation in which the operator stores its handlers' progress on each
    /// object. If you change the name, the operator treats every object as new.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            config: Config::new(name.into()),
            states: States::default(),
            hooks: Hooks::default(),
        }
    }

    /// Adds a CRD to those that the `crds` command prints and [`install_crds`](Self::install_crds)
    /// applies.
    ///
    /// Several versions of one kind become one CRD, and the API server stores the version that
    /// was added first.
    pub fn crd<K: CustomResourceExt + DeserializeOwned + 'static>(mut self) -> Self {
        self.config.crds.push(CrdSource::of::<K>());
        self
    }

    /// Makes `value` available as [`State<T>`](crate::extract::State). It replaces an earlier
    /// value of the same type.
    pub fn state<T: Send + Sync + 'static>(self, value: T) -> Self {
        self.states.insert(Arc::new(value));
        self
    }

    /// Takes only the handlers in this module and below it, such as `module_path!()`. It can be
    /// repeated; without it, every handler in the binary is taken.
    pub fn module(mut self, path: impl Into<String>) -> Self {
        self.config.modules.push(path.into());
        self
    }

    /// Overrides the options of a handler's attribute.
    ///
    /// `id` is a handler's name, such as `resize`, which covers all attributes on that function. To
    /// cover only one attribute, give its whole key, such as `resize/update/spec.size`. The
    /// operator does not start if none of those attributes takes an option that is set here.
    pub fn configure(
        mut self,
        id: impl Into<String>,
        change: impl FnOnce(HandlerOptions) -> HandlerOptions,
    ) -> Self {
        self.config.configured.push((id.into(), change(HandlerOptions::default())));
        self
    }

    /// Narrows `Cache<K>` and `watches(K)` with selectors that the API server applies. An object
    /// that does not match the selectors looks absent there. Handlers, indexes, `Children` and
    /// `Refs` of that kind are not affected.
    ///
    /// ```
    /// use k8s_openapi::api::core::v1::Pod;
    /// use operator_runtime::Operator;
    ///
    /// let operator = Operator::new("db.example.com")
    ///     .cache::<Pod>(|pods| pods.labels("app=db").fields("status.phase=Running"));
    /// ```
    pub fn cache<K: kube::Resource<DynamicType = ()>>(
        mut self,
        narrow: impl FnOnce(CacheOptions) -> CacheOptions,
    ) -> Self {
        let key = CacheKey::of::<K>();
        let caches = &mut self.config.caches;
        // A second call for the same type goes on from the options of the first call.
        let options = match caches.iter().position(|(known, _)| *known == key) {
            Some(position) => caches.remove(position).1,
            None => CacheOptions::default(),
        };
        caches.push((key, narrow(options)));
        self
    }

    /// The first wait between attempts, for handlers that set no `backoff`. The default is one
    /// second.
    pub fn default_backoff(mut self, first: Duration) -> Self {
        self.config.default_backoff = Some(first);
        self
    }

    /// Says that the handler with this name or key was removed, not renamed. Its entries are
    /// then removed from the records.
    pub fn retired(mut self, id: impl Into<String>) -> Self {
        self.config.retired.push(id.into());
        self
    }

    /// Takes over the finalizer of an earlier operator, which must no longer run. On each object
    /// that a handler selects, one write replaces that finalizer with this operator's, or removes it
    /// if no handler needs a finalizer. An object that is being deleted gets its delete handlers.
    pub fn inherit_finalizer(mut self, finalizer: impl Into<String>) -> Self {
        self.config.inherited_finalizers.push(finalizer.into());
        self
    }

    /// Sets a secret key of at least 16 bytes for the digests in each object's record. Without a
    /// key, a weak password in a spec could be guessed from its digest.
    ///
    /// Setting the first key runs no handler. After a change to another key, or to no key, the old
    /// digests cannot be compared, so update and field handlers run once.
    pub fn digest_key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.config.digest_key = Some(key.as_ref().to_vec());
        self
    }

    /// Watches namespaced resources only in this namespace, or in those that match a pattern like
    /// `team-*`. It can be repeated; the default is all.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.config.namespaces.names.push(namespace.into());
        self
    }

    /// Watches namespaced resources only in the namespaces that match this label selector, as they
    /// come and go.
    pub fn namespace_selector(mut self, selector: impl Into<String>) -> Self {
        self.config.namespaces.selector = selector.into();
        self
    }

    /// How many objects are handled at once. The default is 32.
    pub fn concurrency(mut self, objects: usize) -> Self {
        self.config.concurrency = objects;
        self
    }

    /// How long running handlers get at shutdown. The default is 25 seconds.
    pub fn grace_period(mut self, period: Duration) -> Self {
        self.config.grace_period = period;
        self
    }

    /// How long a watch may keep failing before the operator stops with [`Error::GaveUp`]. The
    /// default is five minutes; `None` is never.
    pub fn give_up_after(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.config.give_up_after = limit.into();
        self
    }

    /// Which Events are posted.
    pub fn events(mut self, policy: EventPolicy) -> Self {
        self.config.events = policy;
        self
    }

    /// Applies the CRDs at start.
    pub fn install_crds(mut self) -> Self {
        self.config.install_crds = true;
        self
    }

    /// Handles objects only while this replica holds a Lease. The others stand by. This is the
    /// default in a pod.
    pub fn leader_elect(mut self) -> Self {
        self.config.set_leader_elect(true);
        self
    }

    /// Takes no Lease, even in a pod. That is safe only if no two processes of this operator ever
    /// run at once, as when the program has an election of its own.
    pub fn no_leader_elect(mut self) -> Self {
        self.config.set_leader_elect(false);
        self
    }

    /// Splits the objects into this many shards, from 1 to 64, which the replicas share evenly.
    /// It takes the place of [`leader_elect`](Self::leader_elect).
    pub fn shards(mut self, count: u32) -> Self {
        self.config.set_shards(count);
        self
    }

    /// How long the other replicas wait before they take over a Lease that is not being renewed.
    /// The default is 15 seconds. A replica that cannot renew its Lease stops its handlers after
    /// two thirds of that time.
    pub fn lease_duration(mut self, duration: Duration) -> Self {
        self.config.lease_duration = duration;
        self
    }

    /// How many workloads may restart at once without anybody having asked for it, as after a new
    /// release. The default is 3. It counts for all replicas together, and applies to `Members` and
    /// to [`Children::paced`](crate::extract::Children::paced).
    pub fn restarts_at_once(mut self, count: usize) -> Self {
        self.config.restarts_at_once = count;
        self
    }

    /// How long such a restart may go without progress. If the workload is not ready then, no
    /// further restart begins until it is. The default is 10 minutes.
    pub fn restart_timeout(mut self, timeout: Duration) -> Self {
        self.config.restart_timeout = timeout;
        self
    }

    /// The namespace of the operator's Leases and of its webhooks' Service. The default is the
    /// namespace of its pod or of the kubeconfig's context.
    pub fn own_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.config.own_namespace = Some(namespace.into());
        self
    }

    /// Takes objects over from a kopf operator that has been stopped. No create handler runs for
    /// an object that the kopf operator has handled.
    ///
    /// ```
    /// use operator_runtime::{Kopf, Operator};
    ///
    /// let names = Kopf::default().prefix("db.example.com").finalizer("db.example.com/kopf");
    /// let operator = Operator::new("db.example.com").adopt_kopf(names);
    /// ```
    pub fn adopt_kopf(mut self, names: Kopf) -> Self {
        self.config.kopf = Some(names);
        self
    }

    /// Adopts existing objects as children, such as those that a kopf operator made. An object is
    /// adopted if its controller is a handled object, and no operator has marked it as a child.
    pub fn adopt_children(mut self) -> Self {
        self.config.adopt_children = true;
        self
    }

    /// Says that the operator works without this kind. While its CRD is missing, no probe, alert or
    /// `doctor` check fails, and `is_served()` is false on its `Children` and `Cache`. The kind
    /// then counts as empty. So `Children::sync` still prunes in a handler that has read the kind,
    /// which it does not do for a missing kind that is not optional.
    pub fn optional<K: kube::Resource<DynamicType = ()>>(mut self) -> Self {
        self.config.optional.push(ResourceId::of::<K>());
        self
    }

    /// Maintains this kind's `status.observedGeneration` and its conditions `Reconciling` and
    /// `Stalled`, so that Flux, Helm and kpt do not call a new or changed object ready early.
    /// `Ready` is `False` once deletion begins. The CRD from [`crd`](Self::crd) gains the fields
    /// that this needs.
    ///
    /// This is on by default for a kind that is given to `crd`, if one of its handlers has
    /// `condition = "Ready"`.
    pub fn kstatus<K: kube::Resource<DynamicType = ()>>(mut self) -> Self {
        self.config.kstatus.push(ResourceId::of::<K>());
        self
    }

    /// Serves `/healthz`, `/readyz` and `/metrics` at this address. [`run`](Self::run) serves them
    /// only if this is set.
    pub fn health_addr(mut self, address: SocketAddr) -> Self {
        self.config.health = Address::Given(address);
        self
    }

    /// Logs in as [`cli`](Self::cli) does, `on::login` included, and returns a client whose
    /// credentials stay fresh. kube's own client does not renew them after a 401.
    ///
    /// # Errors
    /// If the handlers are wrong, or there are no credentials.
    pub async fn connect(&self) -> Result<Client, Error> {
        let registry = Registry::new(&self.config)?;
        Ok(login::log_in(&registry, &self.states, Environment::of_process()).await?.client())
    }

    /// Runs inside your program until `stop` completes. It touches no global state: logs go to your
    /// `tracing` subscriber.
    ///
    /// # Errors
    /// If the operator cannot start, or gives up on a watch.
    pub async fn run(self, client: Client, stop: impl Future<Output = ()>) -> Result<(), Error> {
        self.start(Connection::Given(client), stop).await
    }

    /// Runs the operator. Once `stop` completes, it asks the operator to shut down, and waits until
    /// the shutdown has finished.
    pub(crate) async fn start(
        self,
        connection: Connection,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let stopped = CancellationToken::new();
        let mut running =
            manager::run(self.config, self.states, self.hooks, connection, stopped.clone());
        tokio::select! {
            result = &mut running => return result,
            () = stop => stopped.cancel(),
        }
        running.await
    }
}

#[cfg(feature = "metrics")]
impl Operator {
    /// Serves this registry's metrics too, on `/metrics`. It can be repeated. Handlers get a clone
    /// of each metric through [`state`](Self::state). The operator does not start if one of the
    /// metrics has the name of a built-in metric.
    pub fn metrics(mut self, registry: prometheus_client::registry::Registry) -> Self {
        self.config.metrics.registries.push(registry);
        self
    }

    /// Serves a gauge with the labels `namespace` and `name`, for each `K` that this replica
    /// handles. `read` is called at each scrape, so a series goes when its object goes, or when
    /// `read` returns `None`.
    pub fn gauge<K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned>(
        mut self,
        name: impl Into<String>,
        help: impl Into<String>,
        read: impl Fn(&K) -> Option<f64> + Send + Sync + 'static,
    ) -> Self {
        self.config.metrics.gauges.push(crate::metrics::user::ObjectGauge {
            name: name.into(),
            help: help.into(),
            resource: ResourceId::of::<K>(),
            read: Box::new(move |json| {
                // An object that does not decode has no series.
                let object: K = crate::decode::decode(json).ok()?;
                read(&object)
            }),
        });
        self
    }
}

#[cfg(feature = "webhooks")]
impl Operator {
    /// Serves webhooks at this address. The default is port 9443, or that of
    /// [`webhook_url`](Self::webhook_url).
    pub fn webhook_addr(mut self, address: SocketAddr) -> Self {
        self.config.webhooks.webhook_addr = Some(address);
        self
    }

    /// Serves webhooks from outside the cluster: the API server calls `url` instead of a Service.
    /// The webhook configurations for `url` are removed on exit.
    pub fn webhook_url(mut self, url: impl Into<String>) -> Self {
        self.config.webhooks.webhook_url = Some(url.into());
        self
    }

    /// Names the Service that leads to the webhooks, as `NAME` or `NAMESPACE/NAME`. The default is
    /// the operator's name with dashes for dots, in its own namespace.
    pub fn webhook_service(mut self, service: impl Into<String>) -> Self {
        self.config.webhooks.webhook_service = Some(service.into());
        self
    }

    /// Reads `tls.crt`, `tls.key` and `ca.crt` from a folder, and again when they change.
    pub fn webhook_cert_dir(mut self, folder: impl Into<std::path::PathBuf>) -> Self {
        self.config.webhooks.webhook_cert_dir = Some(folder.into());
        self
    }

    /// How long a self-issued certificate lasts. The default is 90 days.
    pub fn webhook_cert_lifetime(mut self, lifetime: Duration) -> Self {
        self.config.webhooks.webhook_cert_lifetime = Some(lifetime);
        self
    }
}
