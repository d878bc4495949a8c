//! The settings of a harness, and the making of a harness from them: its cluster, proxy and
//! namespace, and the objects that exist before the operator starts.

use std::{borrow::Borrow, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Pod};
use operator_runtime::{__private::Observer, Operator};
use parking_lot::Mutex;
use serde_json::json;

use super::{
    BuildOperator, Harness,
    checks::Checks,
    cluster::{Cluster, ClusterChoice, SharedPlane},
    log::Log,
};
use crate::{ControlPlane, Error, PodBehavior, Workloads, error::Doing, plane, workloads::Script};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);

/// How a [`Harness`] is to be started.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HarnessBuilder {
    pub(super) choice: ClusterChoice,
    /// The YAML texts to apply before the operator starts.
    given: Vec<String>,
    also_watched: Vec<String>,
    runs_workloads: bool,
    pod_script: Option<Script>,
    patience: Option<Duration>,
    pub(super) checks: Checks,
}

impl HarnessBuilder {
    /// Starts a control plane for this test alone. Tests otherwise share one, and with it their
    /// cluster-scoped objects, their CRDs and those CRDs' conversion.
    pub fn own_control_plane(self) -> Self {
        Self { choice: ClusterChoice::Own, ..self }
    }

    /// Uses a control plane that the test has started, such as one with flags of its own. Pass an
    /// `Arc` to give several harnesses the same control plane.
    pub fn control_plane(self, plane: impl Borrow<ControlPlane> + Send + Sync + 'static) -> Self {
        Self { choice: ClusterChoice::Given(SharedPlane::new(plane)), ..self }
    }

    /// Uses the cluster of this context of your kubeconfig, as `OPERATOR_TESTKIT_CONTEXT` does.
    /// CRDs are installed there, and stay. End such a test with [`Harness::finish`].
    pub fn context(self, context: impl Into<String>) -> Self {
        Self { choice: ClusterChoice::Context(context.into()), ..self }
    }

    /// Applies this YAML before the operator starts: another project's CRD, or objects that are
    /// there already.
    pub fn given(mut self, yaml: impl Into<String>) -> Self {
        self.given.push(yaml.into());
        self
    }

    /// Has the operator watch this namespace too, as for children that it makes there. Other tests
    /// may use that namespace, so give such a test its [own control plane](Self::own_control_plane).
    pub fn also_watch(mut self, namespace: impl Into<String>) -> Self {
        self.also_watched.push(namespace.into());
        self
    }

    /// Lets [workloads](Workloads) become ready by themselves, and makes [`Harness::settle`] wait
    /// for them. On a cluster of your own this setting does nothing, since real nodes run the
    /// workloads.
    pub fn run_workloads(self) -> Self {
        Self { runs_workloads: true, ..self }
    }

    /// Scripts the kubelet: `behavior` says what each pod does. It implies
    /// [`run_workloads`](Self::run_workloads).
    ///
    /// `behavior` is asked about each pod again and again, so a pod that was ready can begin to
    /// crash. Pods then take time: to become ready, for `minReadySeconds`, and to go, for which a
    /// running pod takes its whole grace period. [`Harness::advance`] makes that time pass.
    pub fn pods(self, behavior: impl Fn(&Pod) -> PodBehavior + Send + Sync + 'static) -> Self {
        Self { pod_script: Some(Script(Arc::new(behavior))), ..self.run_workloads() }
    }

    /// How long a wait lasts before it fails. The default is a minute.
    pub fn patience(self, limit: Duration) -> Self {
        Self { patience: Some(limit), ..self }
    }

    /// Starts the operator that `operator` builds, and waits until its watches are live.
    ///
    /// # Errors
    /// If there is no cluster to be had, or the operator does not start.
    pub async fn start(
        self,
        operator: impl Fn() -> Operator + Send + Sync + 'static,
    ) -> Result<Harness, Error> {
        let harness = self.prepare(operator).await?;
        harness.launch().await?;
        Ok(harness)
    }

    /// Like [`start`](Self::start), but the operator does not run yet. The test can first inject a
    /// fault or change permissions, and then call [`Harness::restart`] or [`Harness::spawn`].
    ///
    /// # Errors
    /// If there is no cluster to be had, or it refuses a [given](Self::given) object.
    pub async fn prepare(
        self,
        operator: impl Fn() -> Operator + Send + Sync + 'static,
    ) -> Result<Harness, Error> {
        let mut harness = self.prepare_with(Arc::new(operator)).await?;
        if !self.checks.always.is_empty() {
            harness.note_writes();
        }
        Ok(harness)
    }

    pub(super) fn scripts_pods(&self) -> bool {
        self.pod_script.is_some()
    }

    /// [`prepare`](Self::prepare) without using up the builder, since a crash test makes a harness
    /// for each of its runs.
    pub(super) async fn prepare_with(
        &self,
        build_operator: BuildOperator,
    ) -> Result<Harness, Error> {
        let cluster = Cluster::get(self.choice.clone()).await?;
        // Ten random hexadecimal digits keep apart the tests that share a cluster.
        let namespace = format!("test-{:010x}", fastrand::u64(..1 << 40));
        let client = cluster.admin_client()?;
        let (proxy, login) = cluster.start_proxy(&namespace).await?;
        let workloads = Workloads::of_harness(
            client.clone(),
            namespace.clone(),
            self.pod_script.clone(),
            cluster.plane(),
        );
        // Simulate the workloads only on a control plane of the testkit, which has no nodes. On the
        // user's own cluster, `plane()` is `None` and real nodes run the workloads.
        let running_workloads = if self.runs_workloads && cluster.plane().is_some() {
            Some(workloads.run())
        } else {
            None
        };
        let mut harness = Harness {
            running: Mutex::default(),
            running_workloads,
            workloads,
            monitors: Default::default(),
            outside_proxies: Mutex::default(),
            outside_urls: self.checks.outside.clone(),
            proxy,
            cluster,
            also_watched: self.also_watched.clone(),
            admin: client.clone(),
            client,
            login,
            namespace,
            build_operator,
            observer: Arc::default(),
            interceptor: None,
            webhook_port: plane::free_port()?,
            log: Log::default(),
            patience: self.patience.unwrap_or(DEFAULT_PATIENCE),
        };
        let namespace = json!({"metadata": {"name": harness.namespace}});
        harness.objects::<Namespace>().create(namespace).await?;
        self.apply_given(&harness).await?;
        harness.start_monitors(&self.checks.always).await?;
        Ok(harness)
    }

    /// Applies the YAML that the test passed to `given`, after the operator's CRDs.
    async fn apply_given(&self, harness: &Harness) -> Result<(), Error> {
        if self.given.is_empty() && self.checks.always.is_empty() {
            return Ok(());
        }
        // A given object or an `always` may be of the operator's own kind, and the operator installs its CRDs only
        // when it starts.
        for crd in Observer::crds(&harness.build_operator()).doing("make the CRDs")? {
            harness.apply(&crd.to_string()).await?;
        }
        for yaml in &self.given {
            harness.apply(yaml).await?;
        }
        Ok(())
    }
}
