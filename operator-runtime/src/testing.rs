//! What `operator-testkit` sees of the operators that run in a test's process.
//!
//! An operator under test logs in from a kubeconfig and sends its requests through the same session
//! as under `cli`. This module only adds hooks that read its state, and a clock that the test can
//! move forward.

use std::{
    collections::HashMap,
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use kube::Client;
use operator_core::{
    children::ParentLink,
    client::{Api, Pages, Session, auth::Environment},
    failure::Failure,
    object::Object,
    planner::Fault,
    resource::Version,
    time::Time,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use crate::{
    Error, Operator, clock,
    cluster::{Cluster, Resource},
    config::Address,
    extract::Context,
    manager::{Connection, Hooks},
    pacer,
    registry::Registry,
    store::{self, Presence, QueueState, StoreEntry},
};

/// The most handler calls that are recorded. Later calls are left out.
const MAX_CALLS: usize = 100_000;
const WATCH_IS_BEHIND: &str = "has changed, and the watch has yet to say so";

/// One call of a handler that has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HandlerCall {
    /// The handler's key, such as `provision/create`.
    pub handler: String,
    /// The object's name; empty for a handler that has no object, such as `on::startup`.
    pub object: String,
    /// Why the handler failed or waits. `None` if it succeeded.
    pub error: Option<String>,
}

/// One reason why an operator is not idle.
#[doc(hidden)]
pub struct PendingWork {
    pub reason: String,
    /// The object that the work is about, if the operator's store has that object.
    pub object: Option<Value>,
}

/// Which work keeps an operator from being idle.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitFor {
    /// Only the work that is due now.
    DueWork,
    /// Also the handlers that wait for a limit, such as `debounce`, unless their object is failing.
    DueWorkAndLimits,
    /// Also the work that waits for a back-off or a limit.
    DueWorkAndRetries,
}

/// What the operators of one test share: the list of their calls, and their clock.
#[doc(hidden)]
#[derive(Default)]
pub struct Observer {
    calls: Mutex<Vec<HandlerCall>>,
    operators: Mutex<Vec<Weak<ObservedOperator>>>,
    had_webhooks: AtomicBool,
    /// How far the test has moved the clock ahead.
    clock_offset: watch::Sender<Duration>,
}

/// One run of an operator. Only the future of [`run`](Self::run) owns this value, so a `Weak` to it
/// tells whether the operator still runs.
#[doc(hidden)]
pub struct ObservedOperator {
    observer: Arc<Observer>,
    /// The operator's live state. It is unset until the operator has logged in.
    cluster: OnceLock<Weak<Cluster>>,
    has_been_ready: AtomicBool,
}

#[doc(hidden)]
impl Observer {
    /// Makes `operator` a single replica that watches only `namespace`, installs its CRDs, and
    /// serves its webhooks at `webhook_address`.
    #[cfg_attr(not(feature = "webhooks"), allow(unused_variables))]
    pub fn confine(
        mut operator: Operator,
        namespace: &str,
        webhook_address: SocketAddr,
    ) -> Operator {
        let config = &mut operator.config;
        config.health = Address::Off;
        config.election = None;
        config.set_leader_elect(false);
        config.namespaces = Default::default();
        config.install_crds = !config.crds.is_empty();
        #[cfg(feature = "webhooks")]
        let operator = operator
            .webhook_addr(webhook_address)
            .webhook_url(format!("https://{webhook_address}"));
        operator.namespace(namespace).own_namespace(namespace)
    }

    pub fn crds(operator: &Operator) -> Result<Vec<Value>, Error> {
        crate::commands::manifests::crd_values(&operator.config)
    }

    pub fn name(operator: &Operator) -> &str {
        &operator.config.name
    }

    /// Registers an operator that is about to run.
    pub fn add_operator(self: &Arc<Self>) -> Arc<ObservedOperator> {
        let added = Arc::new(ObservedOperator {
            observer: self.clone(),
            cluster: OnceLock::new(),
            has_been_ready: AtomicBool::new(false),
        });
        let mut operators = self.operators.lock();
        operators.retain(|operator| operator.strong_count() > 0);
        operators.push(Arc::downgrade(&added));
        added
    }

    fn running_operators(&self) -> Vec<Arc<ObservedOperator>> {
        self.operators.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn has_running_operator(&self) -> bool {
        !self.running_operators().is_empty()
    }

    /// Moves the clock of all the test's operators ahead.
    pub fn advance(&self, by: Duration) {
        self.clock_offset.send_modify(|offset| *offset = offset.saturating_add(by));
    }

    /// Whether an object is queued or has a worker.
    pub fn is_working(&self) -> bool {
        let operators = self.running_operators();
        let mut clusters = operators.iter().filter_map(|operator| operator.cluster());
        clusters.any(|cluster| has_queued_object(&cluster))
    }

    /// Whether a handler now waits, is failing or is parked for some object of this name.
    pub fn has_unfinished_handler(&self, name: &str) -> bool {
        let operators = self.running_operators();
        let is_unfinished = |entry: &StoreEntry| {
            let trouble = entry.lock().current.as_ref().map(|tracked| tracked.trouble);
            entry.name() == name && trouble.is_some_and(|it| it.waiting || it.failing || it.parked)
        };
        operators.iter().filter_map(|operator| operator.cluster()).any(|cluster| {
            let mut entries = cluster.resources.iter().flat_map(|it| it.store.entries(None));
            entries.any(|entry| is_unfinished(&entry))
        })
    }

    /// Whether any operator so far has had webhooks.
    pub fn had_webhooks(&self) -> bool {
        self.had_webhooks.load(Ordering::Relaxed)
    }

    pub fn calls(&self) -> Vec<HandlerCall> {
        self.calls.lock().clone()
    }

    /// The reasons why the operators are not idle. The objects are listed through `client`, which
    /// must not be subject to the test's injected faults.
    pub async fn pending_work(
        &self,
        client: Client,
        wait_for: WaitFor,
    ) -> Result<Vec<PendingWork>, Error> {
        let operators = self.running_operators();
        if operators.is_empty() {
            return Ok(vec![PendingWork::new("the operator is not running")]);
        }
        // An operator that is still starting has an empty store and queue, and would look idle.
        if !operators.iter().all(|operator| operator.has_started()) {
            return Ok(vec![PendingWork::new("the operator has yet to become ready")]);
        }
        let clusters: Vec<_> =
            operators.into_iter().filter_map(|operator| operator.cluster()).collect();
        let api = Api::new(Session::from_client(client), "");
        let calls_before = self.calls.lock().len();

        let mut pending = Vec::new();
        for cluster in &clusters {
            for resource in &cluster.resources {
                let unseen = unseen_changes(cluster, resource, &api).await;
                let doing = format!("list {}", resource.id);
                pending.extend(unseen.map_err(|failure| Error::request(doing, failure))?);
            }
        }

        for cluster in &clusters {
            if !pacer::has_caught_up(cluster, &api).await {
                pending.push(PendingWork::new("the turns of paced restarts are changing"));
            }
        }

        // The queues are checked after the lists. A change that arrived during the lists may have
        // queued an object of another resource.
        let now = clock::steady() + *self.clock_offset.borrow();
        for resource in clusters.iter().flat_map(|cluster| &cluster.resources) {
            for entry in resource.store.entries(None) {
                if let Some(reason) = why_busy(&entry, now, wait_for) {
                    pending.push(PendingWork::about(resource, &entry, reason));
                }
            }
        }

        // A handler that ended during the lists may have written something that the lists missed.
        let has_new_calls = self.calls.lock().len() != calls_before;
        let has_unposted_events = clusters.iter().any(|cluster| !cluster.recorder.is_idle());
        if has_unposted_events || (pending.is_empty() && has_new_calls) {
            pending.push(PendingWork::new("handlers have only just ended"));
        }
        Ok(pending)
    }

    fn record_call(&self, context: &Context, fault: Option<&Fault>) {
        let mut calls = self.calls.lock();
        if calls.len() >= MAX_CALLS {
            return;
        }
        calls.push(HandlerCall {
            handler: context.handler().into(),
            object: context.subject().map_or("", |object| object.name()).into(),
            error: fault.map(|fault| fault.message.clone()),
        });
    }
}

#[doc(hidden)]
impl ObservedOperator {
    /// Runs `operator` until `stop` completes. The calling thread must run nothing else, because
    /// the test's clock is installed for the whole thread.
    pub async fn run(
        self: Arc<Self>,
        mut operator: Operator,
        kubeconfig: PathBuf,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        clock::follow_on_this_thread(self.observer.clock_offset.subscribe());
        let observer = self.observer.clone();
        let observed = self.clone();
        operator.hooks = Hooks {
            on_call: Some(Arc::new(move |context, fault| observer.record_call(context, fault))),
            on_start: Some(Box::new(move |cluster, registry| observed.attach(cluster, registry))),
        };
        let environment = Environment { kubeconfig: Some(kubeconfig), ..Environment::default() };
        operator.start(Connection::Test(environment), stop).await
    }

    /// Returns `Ok` if the operator is ready. Otherwise the error holds the report of `/readyz`.
    pub fn readiness(&self) -> Result<(), String> {
        let cluster = self.cluster().ok_or("it has not logged in")?;
        let (is_ready, report) = cluster.health.readiness();
        if !is_ready {
            return Err(report.to_string());
        }
        self.has_been_ready.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Whether the operator is ready now, or was ready at an earlier check.
    fn has_started(&self) -> bool {
        self.has_been_ready.load(Ordering::Relaxed) || self.readiness().is_ok()
    }

    fn cluster(&self) -> Option<Arc<Cluster>> {
        self.cluster.get()?.upgrade()
    }

    fn attach(&self, cluster: &Arc<Cluster>, registry: &Registry) {
        if !registry.webhooks.is_empty() {
            self.observer.had_webhooks.store(true, Ordering::Relaxed);
        }
        self.cluster.get_or_init(|| Arc::downgrade(cluster));
    }
}

#[doc(hidden)]
impl PendingWork {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), object: None }
    }

    fn about(resource: &Resource, entry: &StoreEntry, reason: &str) -> Self {
        let stored = entry.present();
        Self {
            reason: format!("{} {} {reason}", resource.id, entry.name()),
            object: stored.and_then(|stored| serde_json::from_slice(&stored.json.text()).ok()),
        }
    }
}

fn has_queued_object(cluster: &Cluster) -> bool {
    let mut entries = cluster.resources.iter().flat_map(|resource| resource.store.entries(None));
    entries.any(|entry| entry.lock().queue_state != QueueState::Idle)
}

/// Why the operator still has work to do for this object, if it has.
fn why_busy(entry: &StoreEntry, now: Time, wait_for: WaitFor) -> Option<&'static str> {
    let state = entry.lock();
    if state.queue_state != QueueState::Idle {
        return Some("is being handled");
    }
    if state.requeue_at.is_some_and(|time| time <= now) {
        return Some("is due");
    }

    let current = state.current.as_ref();
    let is_failing = current.is_some_and(|tracked| tracked.trouble.failing);
    let is_limited = current.is_some_and(|tracked| tracked.trouble.limited);
    if wait_for == WaitFor::DueWorkAndRetries {
        if is_failing {
            return Some("is failing");
        }
        if is_limited || state.tombstones.iter().any(|tracked| tracked.trouble.limited) {
            return Some("waits for a limit");
        }
    } else if wait_for == WaitFor::DueWorkAndLimits && is_limited && !is_failing {
        return Some("waits for a limit");
    } else if is_failing || is_limited {
        // The object waits for a back-off or a limit, and the test does not wait for those.
        return None;
    }

    let tracked = current?;
    // An object in this replica's shards is still to be handled if no worker has visited it yet, or
    // if something has arrived in its inbox since the last visit.
    let is_ours = tracked.lease.is_some();
    if is_ours && (!tracked.visited || tracked.inbox.is_some()) {
        return Some("has yet to be handled");
    }
    None
}

/// An object as the API server lists it.
struct Listed {
    version: Version,
    /// Whether the operator stores this object once the watch delivers it.
    belongs_in_store: bool,
}

/// Lists the resource with the selectors of the operator's own watch. The result has the same keys
/// as the operator's store.
async fn list(
    cluster: &Cluster,
    resource: &Resource,
    api: &Api,
    is_namespaced: bool,
) -> Result<HashMap<String, Listed>, Failure> {
    let mut listed = HashMap::new();
    for namespace in cluster.namespaces().to_list(is_namespaced) {
        let path = resource.id.collection_path(namespace);
        let mut pages = Pages::new(path, resource.selection.clone());
        while let Some(body) = pages.fetch(api).await? {
            for object in pages.read(&body)? {
                let parent = if resource.may_be_child(&object) {
                    ParentLink::of(&Object::parse(&resource.compact(&object)), &cluster.name)
                } else {
                    None
                };
                let belongs_in_store = resource.is_relevant(&object)
                    && resource.is_needed(&cluster.ownership, &object.meta("uid"), parent.as_ref());
                let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
                let version = Version::parse(&object.meta("resourceVersion"));
                listed.insert(key, Listed { version, belongs_in_store });
            }
        }
    }
    Ok(listed)
}

/// The objects of `resource` for which the operator's store differs from the API server.
async fn unseen_changes(
    cluster: &Cluster,
    resource: &Resource,
    api: &Api,
) -> Result<Vec<PendingWork>, Failure> {
    let Some(served) = resource.served() else { return Ok(Vec::new()) };
    let mut listed = list(cluster, resource, api, served.namespaced).await?;
    let mut pending = Vec::new();

    // The objects that handlers have read through `Refs`. `None` stands for a missing object.
    for key in resource.references.keys(None) {
        let Some(known) = resource.references.known(&key) else { continue };
        let known_version = known.map(|object| object.version);
        let listed_version = listed.get(&*key).map(|object| object.version);
        if known_version != listed_version {
            pending.push(PendingWork::new(format!("{} {key} {WATCH_IS_BEHIND}", resource.id)));
        }
    }

    for entry in resource.store.entries(None) {
        let listed_version = listed.remove(&*entry.key).map(|object| object.version);
        if !watch_has_delivered(&entry, listed_version) {
            pending.push(PendingWork::about(resource, &entry, WATCH_IS_BEHIND));
        }
    }

    // The objects that are left have no entry in the store.
    for (key, object) in listed {
        if object.belongs_in_store {
            pending.push(PendingWork::new(format!("{} {key} has not been seen yet", resource.id)));
        }
    }
    Ok(pending)
}

/// Whether the watch has delivered the state that the server lists. `None` means that the server
/// does not list the object.
fn watch_has_delivered(entry: &StoreEntry, listed_version: Option<Version>) -> bool {
    let state = entry.lock();
    let Some(tracked) = &state.current else { return listed_version.is_none() };
    // The object has stopped matching the watch's selectors, so the list must lack it too.
    if tracked.presence == Presence::FilteredOut {
        return listed_version.is_none();
    }
    let watched_version = tracked.last_watched.as_ref().map(|watched| watched.version);
    listed_version.is_some() && watched_version == listed_version
}
