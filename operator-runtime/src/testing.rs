//! What `operator-testkit` sees of an operator that runs in a test's process.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use kube::Client;
use operator_core::{
    client::{Api, Pages, Session},
    failure::Failure,
    object::Object,
    planner::Fault,
    resource::Version,
    stored::mark::ParentLink,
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
    manager::Hooks,
    registry::Registry,
    store::{self, Presence, QueueState, StoreEntry},
};

const MOST_CALLS: usize = 100_000;

/// One call of a handler that has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HandlerCall {
    /// The handler's key, such as `provision/create`.
    pub handler: String,
    /// The object's name; empty for a handler of the process.
    pub object: String,
    /// Why it failed or waits.
    pub error: Option<String>,
}

#[doc(hidden)]
#[derive(Default)]
pub struct Observer {
    calls: Mutex<Vec<HandlerCall>>,
    cluster: Mutex<Weak<Cluster>>,
    had_webhooks: Mutex<bool>,
    ahead: watch::Sender<Duration>,
}

#[doc(hidden)]
impl Observer {
    /// Sets `operator` up to run in `namespace`, with its webhooks, if it has any, at `webhooks`.
    pub fn observe(
        self: &Arc<Self>,
        mut operator: Operator,
        namespace: &str,
        webhooks: SocketAddr,
    ) -> Operator {
        // Somebody may still hold the previous one.
        *self.cluster.lock() = Weak::new();
        let (for_calls, for_start) = (self.clone(), self.clone());
        operator.hooks = Hooks {
            on_call: Some(Arc::new(move |context, fault| for_calls.called(context, fault))),
            on_start: Some(Box::new(move |cluster, registry| for_start.attach(cluster, registry))),
        };
        let config = &mut operator.config;
        config.health = Address::Off;
        // One replica, and in no namespace but the test's.
        config.election = None;
        config.namespaces = Default::default();
        config.install_crds = !config.crds.is_empty();
        #[cfg(feature = "webhooks")]
        let operator = operator.webhook_addr(webhooks).webhook_url(format!("https://{webhooks}"));
        let _ = webhooks;
        operator.namespace(namespace).own_namespace(namespace)
    }

    pub fn crds(operator: &Operator) -> Result<Vec<Value>, Error> {
        crate::commands::manifests::crd_values(&operator.config)
    }

    pub fn name(operator: &Operator) -> &str {
        &operator.config.name
    }

    pub fn advance(&self, by: Duration) {
        self.ahead.send_modify(|ahead| *ahead = ahead.saturating_add(by));
    }

    /// Whether an object is queued or has a worker.
    pub fn is_working(&self) -> bool {
        let Some(cluster) = self.cluster.lock().upgrade() else { return false };
        let mut entries =
            cluster.resources.iter().flat_map(|resource| resource.store.entries(None));
        entries.any(|entry| entry.lock().queue_state != QueueState::Idle)
    }

    /// Whether the operator that last ran had webhooks.
    pub fn had_webhooks(&self) -> bool {
        *self.had_webhooks.lock()
    }

    pub fn calls(&self) -> Vec<HandlerCall> {
        self.calls.lock().clone()
    }

    /// The error holds the report of `/readyz`.
    pub fn readiness(&self) -> Result<(), String> {
        let (ready, report) =
            self.cluster.lock().upgrade().ok_or("it is not running")?.health.readiness();
        if ready { Ok(()) } else { Err(report.to_string()) }
    }

    /// The reasons why the operator is not idle, each with its object. `client` must be free of
    /// injected faults. With `only_now`, what waits for a back-off or a limit does not count.
    pub async fn pending_work(
        &self,
        client: Client,
        only_now: bool,
    ) -> Result<Vec<(String, Value)>, Error> {
        let Some(cluster) = self.cluster.lock().upgrade() else {
            return Ok(vec![("the operator is not running".into(), Value::Null)]);
        };
        let (api, calls) = (Api::new(Session::from_client(client), ""), self.calls.lock().len());
        let mut pending_work = Vec::new();
        for resource in &cluster.resources {
            pending_work.extend(
                compare(&cluster, resource, &api)
                    .await
                    .map_err(|failure| Error::request(format!("list {}", resource.id), failure))?,
            );
        }
        // Check the queues after the lists, since a change they found may have queued an object of
        // another resource.
        let now = clock::real() + *self.ahead.borrow();
        for resource in &cluster.resources {
            for entry in resource.store.entries(None) {
                pending_work
                    .extend(busy(&entry, now, only_now).map(|why| about(resource, &entry, why)));
            }
        }
        if !cluster.recorder.is_idle()
            || (pending_work.is_empty() && self.calls.lock().len() != calls)
        {
            pending_work.push(("handlers have only just ended".into(), Value::Null));
        }
        Ok(pending_work)
    }

    fn attach(&self, cluster: &Arc<Cluster>, registry: &Registry) {
        clock::follow_on_this_thread(self.ahead.subscribe());
        *self.cluster.lock() = Arc::downgrade(cluster);
        *self.had_webhooks.lock() = !registry.webhooks.is_empty();
    }

    fn called(&self, context: &Context, fault: Option<&Fault>) {
        let mut calls = self.calls.lock();
        if calls.len() < MOST_CALLS {
            let object = context.subject().map_or("", |object| object.name()).into();
            let error = fault.map(|fault| fault.message.clone());
            calls.push(HandlerCall { handler: context.handler().into(), object, error });
        }
    }
}

fn about(resource: &Resource, entry: &StoreEntry, why: &str) -> (String, Value) {
    let object =
        entry.present().and_then(|stored| serde_json::from_slice(&stored.json.text()).ok());
    (format!("{} {} {why}", resource.id, entry.name()), object.unwrap_or_default())
}

fn busy(entry: &StoreEntry, now: Time, only_now: bool) -> Option<&'static str> {
    let state = entry.lock();
    match &state.current {
        _ if state.queue_state != QueueState::Idle => Some("is being handled"),
        _ if state.requeue_at.is_some_and(|time| time <= now) => Some("is due"),
        Some(tracked) if tracked.trouble.failing => (!only_now).then_some("is failing"),
        Some(tracked) if tracked.trouble.put_off => (!only_now).then_some("waits for a limit"),
        _ if !only_now && state.tombstones.iter().any(|tracked| tracked.trouble.put_off) => {
            Some("waits for a limit")
        }
        Some(tracked)
            if tracked.lease.is_some() && (!tracked.visited || tracked.inbox.is_some()) =>
        {
            Some("has yet to be handled")
        }
        _ => None,
    }
}

/// Lists the resource, and returns the objects for which the store differs from the API server.
async fn compare(
    cluster: &Cluster,
    resource: &Resource,
    api: &Api,
) -> Result<Vec<(String, Value)>, Failure> {
    let Some(served) = resource.served() else { return Ok(Vec::new()) };
    let mut unseen = HashMap::new();
    for namespace in cluster.namespaces().to_list(served.namespaced) {
        let mut pages =
            Pages::new(resource.id.collection_path(namespace), resource.selection.clone());
        while let Some(body) = pages.fetch(api).await? {
            for object in pages.read(&body)? {
                let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
                let parent =
                    || ParentLink::of(&Object::parse(&resource.compact(&object)), &cluster.name);
                let parent = resource.may_be_child(&object).then(parent).flatten();
                let is_wanted = resource.is_relevant(&object)
                    && resource.is_needed(&cluster.ownership, &object.meta("uid"), parent.as_ref());
                unseen.insert(key, (Version::parse(&object.meta("resourceVersion")), is_wanted));
            }
        }
    }
    let mut pending_work = Vec::new();
    for key in resource.references.keys(None) {
        let known = resource.references.known(&key).map(|found| found.map(|object| object.version));
        if known.is_some_and(|known| known != unseen.get(&*key).map(|(version, _)| *version)) {
            pending_work.push((
                format!("{} {key} has changed, and the watch has yet to say so", resource.id),
                Value::Null,
            ));
        }
    }
    for entry in resource.store.entries(None) {
        let last_watched = entry
            .lock()
            .current
            .as_ref()
            .filter(|tracked| tracked.presence != Presence::FilteredOut)
            .map(|tracked| tracked.last_watched.as_ref().map(|last_watched| last_watched.version));
        if last_watched != unseen.remove(&*entry.key).map(|(version, _)| Some(version)) {
            pending_work.push(about(
                resource,
                &entry,
                "has changed, and the watch has yet to say so",
            ));
        }
    }
    let missed = unseen.into_iter().filter(|(_, (_, is_wanted))| *is_wanted);
    pending_work.extend(
        missed
            .map(|(key, _)| (format!("{} {key} has not been seen yet", resource.id), Value::Null)),
    );
    Ok(pending_work)
}
