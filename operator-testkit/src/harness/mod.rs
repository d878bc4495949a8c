//! One test's operator, namespace and cluster.

mod builder;
mod checks;
mod cluster;
mod explore;
mod objects;
mod runner;
mod webhooks;

use std::{
    fmt::{Display, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Namespace;
use kube::Client;
use operator_runtime::{__private::Observer, Operator};
use parking_lot::Mutex;
use serde_json::Value;

pub use self::builder::HarnessBuilder;
use self::{
    cluster::Cluster,
    explore::Interceptor,
    runner::{Log, Runner},
};
use crate::{
    ControlPlane, Error, Fault, FaultProxy, HandlerCall, Injected, RunningWorkloads, Workloads,
    error::Doing, plane, until_within,
};

type Build = Arc<dyn Fn() -> Operator + Send + Sync>;

const LOG_LINES_SHOWN: usize = 40;
const OBJECTS_SHOWN: usize = 3;
const START_TIMEOUT: Duration = Duration::from_secs(60);
const CRD_TIMEOUT: Duration = Duration::from_secs(15);

/// Runs an operator in the test's process, in a namespace of its own, on a real control plane.
///
/// The operator's CRDs are installed and its webhooks are served. It runs as one replica, with no
/// election.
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
    runner: Mutex<Option<Runner>>,
    running_workloads: Option<RunningWorkloads>,
    workloads: Workloads,
    proxy: FaultProxy,
    cluster: Cluster,
    /// The test's. In an exploration it goes through the interceptor, and `admin` does not.
    client: Client,
    admin: Client,
    token: String,
    namespace: String,
    operator: Build,
    observer: Arc<Observer>,
    interceptor: Option<Arc<Interceptor>>,
    webhook_port: u16,
    log: Log,
    patience: Duration,
}

/// Removes the webhook configurations, which would otherwise reject other tests' writes.
impl Drop for Harness {
    fn drop(&mut self) {
        *self.runner.get_mut() = None;
        if self.observer.had_webhooks() {
            self.cluster.remove_webhooks(&format!("https://127.0.0.1:{}/", self.webhook_port));
        }
    }
}

impl Harness {
    /// Starts one with default settings.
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

    /// Waits until the operator has seen every change and has nothing to do. A handler that is
    /// being retried counts as something to do; one that is parked, `Waiting` or due later does
    /// not.
    ///
    /// # Errors
    /// When the time is up. The text shows the objects, their records and the end of the operator's
    /// log.
    pub async fn settle(&self) -> Result<(), Error> {
        self.rest(false).await
    }

    /// Moves the operator's clock forward, and waits for the work that is then due. It first waits
    /// for the work that is due now. The clock stays ahead through restarts.
    ///
    /// Timers, back-offs, requeues, `deadline`, `debounce` and `Stop::sleep` follow it. `timeout`,
    /// `rate`, the API server and a handler's own sleeps do not. A timer that is due many times
    /// over runs once. A daemon or a source is woken but not waited for, and its sleep counts only
    /// what passes after it has begun.
    ///
    /// # Errors
    /// As [`settle`](Self::settle), except that a handler may be failing.
    pub async fn advance(&self, by: Duration) -> Result<(), Error> {
        let rest = async || if self.is_running() { self.rest(true).await } else { Ok(()) };
        rest().await?;
        self.observer.advance(by);
        rest().await
    }

    async fn rest(&self, only_now: bool) -> Result<(), Error> {
        let (mut last, began) = (Vec::new(), Instant::now());
        let at_rest = async || {
            // The lists below are the costly part, and at first they can wait.
            if self.observer.is_working() && began.elapsed() < self.patience / 2 {
                return None;
            }
            let (writes, phase) = (self.workloads.writes(), self.phase());
            let pending_work = self.observer.pending_work(self.admin.clone(), only_now).await;
            last = pending_work.unwrap_or_else(|error| vec![(error.to_string(), Value::Null)]);
            if !phase.is_up() || phase != self.phase() {
                last = vec![("the operator is being restarted".into(), Value::Null)];
            }
            if last.is_empty() && self.running_workloads.is_some() {
                match self.workloads.step().await {
                    Ok(_) if self.workloads.writes() == writes => {}
                    Ok(_) => last.push(("workloads are still changing".into(), Value::Null)),
                    Err(error) => {
                        last.push((format!("a workload cannot advance: {error}"), Value::Null))
                    }
                }
            }
            (last.is_empty() || !self.is_running()).then_some(())
        };
        let waited = until_within(self.patience, "the operator to settle", at_rest).await;
        let (reasons, objects): (Vec<_>, Vec<_>) = last.into_iter().take(OBJECTS_SHOWN).unzip();
        match waited {
            Ok(()) if self.is_running() => Ok(()),
            Ok(()) => Err(self.failure("the operator is not running", &[])),
            Err(error) => {
                let failed = self
                    .calls()
                    .into_iter()
                    .rev()
                    .find_map(|call| Some((call.handler, call.error?)));
                let cause = failed
                    .map(|(handler, error)| format!("; the last error was of {handler}: {error}"));
                Err(self.failure(
                    format!("{error}: {}{}", reasons.join("; "), cause.unwrap_or_default()),
                    &objects,
                ))
            }
        }
    }

    fn phase(&self) -> explore::Phase {
        self.interceptor.as_ref().map_or(explore::Phase::Up, |interceptor| interceptor.phase())
    }

    /// One that an exploration is restarting counts as running.
    fn is_running(&self) -> bool {
        !self.phase().is_up() || self.has_runner()
    }

    fn has_runner(&self) -> bool {
        self.runner.lock().as_ref().is_some_and(|runner| !runner.has_ended())
    }

    /// Stops the operator as SIGTERM would.
    ///
    /// # Errors
    /// If it had ended with an error.
    pub async fn stop(&mut self) -> Result<(), Error> {
        self.end(true).await
    }

    /// Ends the operator as kill -9 would: running handlers are dropped, and nothing more is
    /// written.
    ///
    /// # Errors
    /// If it had ended with an error.
    pub async fn crash(&mut self) -> Result<(), Error> {
        self.end(false).await
    }

    async fn end(&self, gracefully: bool) -> Result<(), Error> {
        let Some(runner) = self.runner.lock().take() else { return Ok(()) };
        runner.end(gracefully).await.map_err(|error| self.failure(error, &[]))
    }

    /// Stops the operator if it runs, builds it anew, and waits until its watches are live.
    ///
    /// # Errors
    /// If it does not start.
    pub async fn restart(&mut self) -> Result<(), Error> {
        self.stop().await?;
        self.launch().await
    }

    async fn launch(&self) -> Result<(), Error> {
        if self.observer.had_webhooks() {
            webhooks::until_closed(self.webhook_port).await?;
        }
        let address = ([127, 0, 0, 1], self.webhook_port).into();
        let operator = self.observer.observe((self.operator)(), &self.namespace, address);
        let (kubeconfig, interceptor) = (self.proxy.config(&self.token), self.interceptor.clone());
        let connect = move || {
            let client = plane::client(kubeconfig)?;
            Ok(interceptor
                .into_iter()
                .fold(client, |client, interceptor| interceptor.for_operator(client)))
        };
        *self.runner.lock() = Some(Runner::spawn(operator, connect, self.log.clone())?);
        let started =
            async || (!self.has_runner() || self.observer.readiness().is_ok()).then_some(());
        let limit = self.patience.max(START_TIMEOUT);
        if let Err(error) = until_within(limit, "the operator to start", started).await {
            let report = self.observer.readiness().err().unwrap_or_default();
            return Err(self.failure(format!("{error}: {report}"), &[]));
        }
        if !self.has_runner() {
            return self.end(true).await;
        }
        // A user's cluster may have several API servers, so one answer would prove nothing.
        if self.observer.had_webhooks() && self.control_plane().is_some() {
            webhooks::until_in_effect(&self.admin, self.webhook_port).await?;
        }
        Ok(())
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

    /// Deletes the namespace while the operator can still release its finalizers, and then stops
    /// the operator. A control plane of the testkit's needs none of that.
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
                serde_saphyr::to_string(value)
                    .doing("show it")
                    .unwrap_or_else(|error| error.to_string())
            };
            let record: String = if records.is_empty() {
                "none\n".into()
            } else {
                records.iter().map(yaml).collect()
            };
            let _ = write!(text, "\n\n--- the object\n{}\n--- its record\n{record}", yaml(&object));
        }
        Error::Other(format!(
            "{text}\n--- the end of the operator's log\n{}",
            self.log.last(LOG_LINES_SHOWN)
        ))
    }
}
