//! One test's operator, namespace and cluster.
//!
//! The operator runs on a thread of its own, and reaches the API server through a fault proxy. The
//! test reaches the API server directly, so injected faults never affect the test's own requests.
//!
//! This file has the [`Harness`] and its accessors. Its other methods are in `lifecycle.rs` (start,
//! stop and crash), `objects.rs` (apply, get and wait), `settle.rs` (wait until idle, and move the
//! clock), `always.rs` (invariants), `outside.rs` (other systems) and `explore/` (many runs).

mod always;
mod builder;
mod checks;
mod cluster;
mod explore;
mod failure;
mod lifecycle;
mod log;
mod manifest;
mod objects;
mod outside;
mod runner;
mod settle;
mod webhooks;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::Client;
use operator_runtime::{__private::Observer, Operator};
use parking_lot::Mutex;

use self::{
    always::Monitors,
    checks::GiveUrl,
    cluster::{Cluster, OperatorLogin},
    explore::Interceptor,
    log::Log,
    outside::Proxies,
};
pub use self::{builder::HarnessBuilder, runner::RunningOperator};
use crate::{
    ControlPlane, Error, Fault, FaultProxy, HandlerCall, Injected, RunningWorkloads, User,
    Workloads,
};

/// Builds the operator anew for each start.
type BuildOperator = Arc<dyn Fn() -> Operator + Send + Sync>;

/// Runs an operator in the test's process, in a namespace of its own, on a real control plane.
///
/// The operator's CRDs are installed and its webhooks are served. It runs as one replica, with no
/// election. It uses the same client as under `Operator::cli`, but with the harness's credentials:
/// an `on::login` handler is not called.
///
/// ```no_run
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_runtime::prelude::*;
/// use operator_testkit::Harness;
///
/// #[on::create(labels = "greet")]
/// async fn greet(_map: &ConfigMap, edit: Edit) {
///     edit.annotation("greeting", "hello");
/// }
///
/// # async fn test() -> Result<()> {
/// let harness = Harness::start(|| Operator::new("greeter.example.com")).await?;
/// let map = "{apiVersion: v1, kind: ConfigMap, metadata: {name: world, labels: {greet: please}}}";
/// harness.apply(map).await?;
/// harness.settle().await?;
/// assert_eq!(harness.get::<ConfigMap>("world").await?.annotations()["greeting"], "hello");
///
/// harness.restart().await?;
/// harness.settle().await?;
/// assert_eq!(harness.calls_of("greet").len(), 1);
/// # Ok(()) }
/// ```
pub struct Harness {
    // Fields are dropped in this order: whatever sends requests goes before the proxy and the
    // cluster.
    /// The harness's own operator; `None` while it is stopped.
    running: Mutex<Option<RunningOperator>>,
    /// The task that advances the workloads in the background, if the test asked for it.
    running_workloads: Option<RunningWorkloads>,
    workloads: Workloads,
    monitors: Monitors,
    outside_proxies: Mutex<Proxies>,
    /// The outside systems whose URLs the operator gets at each start.
    outside_urls: Vec<(String, Arc<GiveUrl>)>,
    proxy: FaultProxy,
    cluster: Cluster,
    /// The namespaces that the operator watches beside the test's own.
    also_watched: Vec<String>,
    /// The test's client. In a crash test ([`Harness::explore`]) it goes through `interceptor`.
    client: Client,
    /// The harness's own client, which never goes through the interceptor.
    admin: Client,
    login: OperatorLogin,
    namespace: String,
    build_operator: BuildOperator,
    /// The runtime's hooks for tests: the handlers' calls, the pending work and the clock.
    observer: Arc<Observer>,
    /// The interceptor of a crash test, which notes each write and injects the fault at the chosen
    /// write. A test with an `always` has one too, for the writes in its report.
    interceptor: Option<Arc<Interceptor>>,
    /// The port at which the harness's own operator serves its webhooks, across restarts.
    webhook_port: u16,
    log: Log,
    /// How long a wait lasts before it fails.
    patience: Duration,
}

/// Removes the webhook configurations, which would otherwise reject other tests' writes. If the
/// test has panicked, it prints the end of the operator's log.
impl Drop for Harness {
    fn drop(&mut self) {
        *self.running.get_mut() = None;
        if self.observer.had_webhooks() {
            self.cluster.remove_webhooks(&format!("https://127.0.0.1:{}/", self.webhook_port));
        }
        if std::thread::panicking() {
            println!("{}", self.log.excerpt());
        } else {
            self.panic_if_always_is_broken();
        }
    }
}

impl Harness {
    /// Starts a harness with default settings.
    ///
    /// # Errors
    /// As [`HarnessBuilder::start`].
    pub async fn start(
        operator: impl Fn() -> Operator + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        Self::builder().start(operator).await
    }

    /// A builder, for other settings.
    pub fn builder() -> HarnessBuilder {
        HarnessBuilder::default()
    }

    /// The test's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// An administrator's client. Injected faults do not affect it.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The stand-in for the kubelet and the workload controllers in the test's namespace.
    pub fn workloads(&self) -> &Workloads {
        &self.workloads
    }

    /// The control plane; `None` in a cluster of your own.
    pub fn control_plane(&self) -> Option<&ControlPlane> {
        self.cluster.plane()
    }

    /// The ServiceAccount that the operator runs as, to change its permissions or to count its
    /// requests; `None` in a cluster of your own.
    pub fn operator_user(&self) -> Option<&User> {
        match &self.login {
            OperatorLogin::ServiceAccount(user) => Some(user),
            OperatorLogin::ProxyPassword(_) => None,
        }
    }

    /// Breaks the operator's requests until the returned value is dropped.
    pub fn inject(&self, fault: Fault) -> Injected {
        self.proxy.inject(fault)
    }

    /// Every handler call that has ended, in the order of their ends, across restarts.
    pub fn calls(&self) -> Vec<HandlerCall> {
        self.observer.calls()
    }

    /// The calls of the handlers with this name, such as `provision`, or of the one handler with
    /// this key, such as `provision/create`.
    pub fn calls_of(&self, id: &str) -> Vec<HandlerCall> {
        let mut calls = self.calls();
        calls.retain(|call| call.handler == id || call.handler.split('/').next() == Some(id));
        calls
    }

    /// A line for each handler whose last call for an object has returned an error or `Waiting`.
    fn unfinished_calls(&self) -> Vec<String> {
        let mut last_errors = BTreeMap::new();
        for call in self.calls() {
            last_errors.insert((call.handler, call.object), call.error);
        }
        // A handler that no longer matches its object is not called again, and has nothing to finish.
        last_errors.retain(|(_, object), error| {
            error.is_some() && self.observer.has_unfinished_handler(object)
        });
        let line = |((handler, object), error): (_, Option<String>)| {
            Some(format!("{handler} has not finished for {object}: {}", error?))
        };
        last_errors.into_iter().filter_map(line).collect()
    }

    /// The last 10,000 lines of the operator's log, across restarts. `RUST_LOG` sets the level.
    pub fn log(&self) -> String {
        self.log.text()
    }
}
