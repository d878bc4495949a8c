//! One test's operator, namespace and cluster.

mod cluster;
mod objects;
mod runner;

use std::{
    fmt::{Display, Write},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::Namespace;
use kube::Client;
use operator_runtime::{__private::Observer, Operator};
use serde_json::{Value, json};

use self::{
    cluster::{Cluster, ClusterChoice},
    runner::{Log, Runner},
};
use crate::{
    ControlPlane, Error, Fault, FaultProxy, HandlerCall, Injected, RunningWorkloads, Workloads, error::Doing,
    plane, until_within,
};

const LOG_LINES_SHOWN: usize = 40;
const OBJECTS_SHOWN: usize = 3;
const START_TIMEOUT: Duration = Duration::from_secs(60);
const CRD_TIMEOUT: Duration = Duration::from_secs(15);

/// Runs an operator in the test's process, in a namespace of its own, on a real control plane.
///
/// The operator's CRDs are installed and its webhooks are served. It runs as one replica, with no election.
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
/// let mut harness = Harness::start(|| Operator::new("greeter.example.com")).await?;
/// harness.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: world, labels: {greet: please}}}").await?;
/// harness.settle().await?;
/// assert_eq!(harness.get::<ConfigMap>("world").await?.annotations()["greeting"], "hello");
///
/// harness.restart().await?;
/// harness.settle().await?;
/// assert_eq!(harness.calls_of("greet").len(), 1);
/// # Ok(()) }
/// ```
pub struct Harness {
    // Fields are dropped in this order, which matters.
    runner: Option<Runner>,
    running_workloads: Option<RunningWorkloads>,
    workloads: Workloads,
    proxy: FaultProxy,
    cluster: Cluster,
    client: Client,
    token: String,
    namespace: String,
    operator: Box<dyn Fn() -> Operator + Send + Sync>,
    observer: Arc<Observer>,
    webhook_port: u16,
    log: Log,
    patience: Duration,
}

/// How a [`Harness`] is to be started.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HarnessBuilder {
    choice: ClusterChoice,
    given: Vec<String>,
    runs_workloads: bool,
    patience: Option<Duration>,
}

/// Removes the webhook configurations, which would otherwise reject other tests' writes.
impl Drop for Harness {
    fn drop(&mut self) {
        self.runner = None;
        if self.observer.had_webhooks() {
            self.cluster.remove_webhooks(&format!("https://127.0.0.1:{}/", self.webhook_port));
        }
    }
}

impl HarnessBuilder {
    /// Starts a control plane for this test alone. Tests otherwise share one, and with it their
    /// cluster-scoped objects, their CRDs and those CRDs' conversion.
    pub fn own_control_plane(self) -> Self {
        Self { choice: ClusterChoice::Own, ..self }
    }

    /// Uses the cluster of this context of your kubeconfig, as `OPERATOR_TESTKIT_CONTEXT` does.
    /// CRDs are installed there, and stay. End such a test with [`Harness::finish`].
    pub fn context(self, context: impl Into<String>) -> Self {
        Self { choice: ClusterChoice::Context(context.into()), ..self }
    }

    /// Applies this YAML before the operator starts: another project's CRD, or objects that are there already.
    pub fn given(mut self, yaml: impl Into<String>) -> Self {
        self.given.push(yaml.into());
        self
    }

    /// Lets [workloads](Workloads) become ready by themselves, and [`Harness::settle`] wait for that. A cluster of
    /// your own has nodes, so there it does nothing.
    pub fn run_workloads(self) -> Self {
        Self { runs_workloads: true, ..self }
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
        let cluster = Cluster::get(self.choice).await?;
        let namespace = format!("test-{:010x}", fastrand::u64(..1 << 40));
        let (client, proxy, token) = cluster.open(&namespace).await?;
        let workloads = Workloads::new(client.clone(), &namespace);
        let mut harness = Harness {
            runner: None,
            running_workloads: (self.runs_workloads && cluster.plane().is_some()).then(|| workloads.run()),
            workloads,
            proxy,
            cluster,
            client,
            token,
            namespace,
            operator: Box::new(operator),
            observer: Arc::default(),
            webhook_port: plane::free_port()?,
            log: Log::default(),
            patience: self.patience.unwrap_or(Duration::from_secs(60)),
        };
        harness.objects::<Namespace>().create(json!({"metadata": {"name": harness.namespace}})).await?;
        if !self.given.is_empty() {
            for crd in Observer::crds(&(harness.operator)()).doing("make the CRDs")? {
                harness.apply(&crd.to_string()).await?;
            }
        }
        for yaml in &self.given {
            harness.apply(yaml).await?;
        }
        harness.restart().await?;
        Ok(harness)
    }
}

impl Harness {
    /// Starts one with default settings.
    ///
    /// # Errors
    /// As [`HarnessBuilder::start`].
    pub async fn start(operator: impl Fn() -> Operator + Send + Sync + 'static) -> Result<Self, Error> {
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

    /// Waits until the operator has seen every change and has nothing to do. A handler that is being
    /// retried counts as something to do; one that is parked, `Waiting` or due later does not.
    ///
    /// # Errors
    /// When the time is up. The text shows the objects, their records and the end of the operator's log.
    pub async fn settle(&self) -> Result<(), Error> {
        let mut last = Vec::new();
        let at_rest = async || {
            let writes = self.workloads.writes();
            let pending_work = self.observer.pending_work(self.client()).await;
            last = pending_work.unwrap_or_else(|error| vec![(error.to_string(), Value::Null)]);
            if last.is_empty() && self.running_workloads.is_some() {
                match self.workloads.step().await {
                    Ok(_) if self.workloads.writes() == writes => {}
                    Ok(_) => last.push(("workloads are still changing".into(), Value::Null)),
                    Err(error) => last.push((format!("a workload cannot advance: {error}"), Value::Null)),
                }
            }
            (last.is_empty() || !self.is_running()).then_some(())
        };
        let waited = until_within(self.patience, "the operator to settle", at_rest).await;
        let (reasons, objects): (Vec<_>, Vec<_>) = last.into_iter().take(OBJECTS_SHOWN).unzip();
        match waited {
            Ok(()) if self.is_running() => Ok(()),
            Ok(()) => Err(self.failure("the operator is not running", &[])),
            Err(error) => Err(self.failure(format!("{error}: {}", reasons.join("; ")), &objects)),
        }
    }

    fn is_running(&self) -> bool {
        self.runner.as_ref().is_some_and(|runner| !runner.has_ended())
    }

    /// Stops the operator as SIGTERM would.
    ///
    /// # Errors
    /// If it had ended with an error.
    pub async fn stop(&mut self) -> Result<(), Error> {
        self.end(true).await
    }

    /// Ends the operator as kill -9 would: running handlers are dropped, and nothing more is written.
    ///
    /// # Errors
    /// If it had ended with an error.
    pub async fn crash(&mut self) -> Result<(), Error> {
        self.end(false).await
    }

    async fn end(&mut self, gracefully: bool) -> Result<(), Error> {
        let Some(runner) = self.runner.take() else { return Ok(()) };
        runner.end(gracefully).await.map_err(|error| self.failure(error, &[]))
    }

    /// Stops the operator if it runs, builds it anew, and waits until its watches are live.
    ///
    /// # Errors
    /// If it does not start.
    pub async fn restart(&mut self) -> Result<(), Error> {
        self.stop().await?;
        let webhooks = ([127, 0, 0, 1], self.webhook_port).into();
        let operator = self.observer.observe((self.operator)(), &self.namespace, webhooks);
        self.runner = Some(Runner::spawn(operator, self.proxy.config(&self.token), self.log.clone())?);
        let started = async || (!self.is_running() || self.observer.readiness().is_ok()).then_some(());
        let limit = self.patience.max(START_TIMEOUT);
        if let Err(error) = until_within(limit, "the operator to start", started).await {
            let report = self.observer.readiness().err().unwrap_or_default();
            return Err(self.failure(format!("{error}: {report}"), &[]));
        }
        if self.is_running() { Ok(()) } else { self.stop().await }
    }

    /// Breaks the operator's requests until the returned value is dropped.
    pub fn inject(&self, fault: Fault) -> Injected {
        self.proxy.inject(fault)
    }

    /// Every handler call that has ended, in that order, across restarts.
    pub fn calls(&self) -> Vec<HandlerCall> {
        self.observer.calls()
    }

    /// The calls of the handlers with this name, or of the one with this whole key.
    pub fn calls_of(&self, id: &str) -> Vec<HandlerCall> {
        let mut calls = self.calls();
        calls.retain(|call| call.handler == id || call.handler.split('/').next() == Some(id));
        calls
    }

    /// The operator's log, across restarts. `RUST_LOG` sets the level.
    pub fn log(&self) -> String {
        self.log.last(usize::MAX)
    }

    /// Deletes the namespace while the operator can still release its finalizers, and then stops the
    /// operator. A control plane of the testkit's needs none of that.
    ///
    /// # Errors
    /// If the namespace does not go.
    pub async fn finish(mut self) -> Result<(), Error> {
        if self.control_plane().is_none() {
            if !self.is_running() {
                self.restart().await?;
            }
            self.objects::<Namespace>().delete(&self.namespace).await?;
            self.until_gone::<Namespace>(&self.namespace).await?;
        }
        self.stop().await
    }

    fn failure(&self, error: impl Display, objects: &[Value]) -> Error {
        let mut text = error.to_string();
        for mut object in objects.iter().filter(|object| object["metadata"].is_object()).cloned() {
            object["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
            if object["kind"] == "Secret"
                && let Some(data) = object["data"].as_object_mut()
            {
                data.values_mut().for_each(|value| *value = "(hidden)".into());
            }
            let mut records: Vec<Value> = Vec::new();
            if let Some(Value::Object(annotations)) = object["metadata"].get_mut("annotations") {
                annotations.retain(|key, value| {
                    let text = value.as_str().filter(|_| key.ends_with("/record"));
                    let Some(Ok(record)) = text.map(serde_json::from_str) else { return true };
                    records.push(record);
                    false
                });
            }
            let yaml = |value: &Value| {
                serde_saphyr::to_string(value).doing("show it").unwrap_or_else(|error| error.to_string())
            };
            let record: String =
                if records.is_empty() { "none\n".into() } else { records.iter().map(yaml).collect() };
            let _ = write!(text, "\n\n--- the object\n{}\n--- its record\n{record}", yaml(&object));
        }
        Error::Other(format!("{text}\n--- the end of the operator's log\n{}", self.log.last(LOG_LINES_SHOWN)))
    }
}
