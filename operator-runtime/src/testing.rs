//! What `operator-testkit` sees of an operator that runs in a test's process.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Weak},
};

use kube::Client;
use operator_core::{failure::Failure, plan::Fault, resource::Version};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    Error, Operator,
    client::{Api, Pages},
    cluster::{Cluster, Resource},
    config::Address,
    extract::Context,
    manager::Hooks,
    registry::Registry,
    store::{self, Presence, Slot, Standing},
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
        let (for_calls, for_start) = (self.clone(), self.clone());
        operator.hooks = Hooks {
            on_call: Some(Arc::new(move |context, fault| for_calls.called(context, fault))),
            on_start: Some(Box::new(move |cluster, registry| for_start.attach(cluster, registry))),
        };
        let config = &mut operator.config;
        config.health = Address::Off;
        // One replica, and in no namespace but the test's.
        config.election = None;
        config.namespaces.clear();
        config.install_crds = !config.crds.is_empty();
        #[cfg(feature = "webhooks")]
        let operator = operator.webhook_addr(webhooks).webhook_url(format!("https://{webhooks}"));
        let _ = webhooks;
        operator.namespace(namespace).own_namespace(namespace)
    }

    pub fn crds(operator: &Operator) -> Result<Vec<Value>, Error> {
        let crds = if operator.config.crds.is_empty() {
            Vec::new()
        } else {
            crate::manifests::crds(&operator.config)?
        };
        Ok(crds.into_iter().map(|crd| crd.value).collect())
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
        let (ready, report) = self.cluster.lock().upgrade().ok_or("it is not running")?.health.readiness();
        if ready { Ok(()) } else { Err(report.to_string()) }
    }

    /// Why the operator is not at rest, each with the object that it is about. `client` must work.
    pub async fn unrest(&self, client: Client) -> Result<Vec<(String, Value)>, Error> {
        let Some(cluster) = self.cluster.lock().upgrade() else {
            return Ok(vec![("the operator is not running".into(), Value::Null)]);
        };
        let (api, calls) = (Api::new(client, None, ""), self.calls.lock().len());
        let mut unrest = Vec::new();
        for watched in &cluster.resources {
            unrest.extend(compare(&cluster, watched, &api).await.map_err(Error::setup)?);
        }
        // After the lists: what they found may have woken an object of another resource.
        for watched in &cluster.resources {
            unrest.extend(
                watched.store.slots(None).iter().filter_map(|slot| Some(about(watched, slot, busy(slot)?))),
            );
        }
        if !cluster.poster.is_idle() || (unrest.is_empty() && self.calls.lock().len() != calls) {
            unrest.push(("handlers have only just ended".into(), Value::Null));
        }
        Ok(unrest)
    }

    fn attach(&self, cluster: &Arc<Cluster>, registry: &Registry) {
        *self.cluster.lock() = Arc::downgrade(cluster);
        *self.had_webhooks.lock() = !registry.webhooks.is_empty();
    }

    fn called(&self, context: &Context, fault: Option<&Fault>) {
        let mut calls = self.calls.lock();
        if calls.len() < MOST_CALLS {
            let object = context.subject().map_or("", |object| object.name()).into();
            calls.push(HandlerCall {
                handler: context.handler().into(),
                object,
                error: fault.map(|fault| fault.message.clone()),
            });
        }
    }
}

fn about(watched: &Resource, slot: &Slot, why: &str) -> (String, Value) {
    let object = slot.present().and_then(|stored| serde_json::from_slice(&stored.json).ok());
    (format!("{} {} {why}", watched.id, slot.name()), object.unwrap_or_default())
}

fn busy(slot: &Slot) -> Option<&'static str> {
    let state = slot.lock();
    match &state.current {
        _ if state.standing != Standing::Idle => Some("is being handled"),
        Some(life) if life.trouble.failing => Some("is failing"),
        Some(life) if life.term.is_some() && (!life.visited || life.inbox.is_some()) => {
            Some("has yet to be handled")
        }
        _ => None,
    }
}

/// Where the store differs from the server.
async fn compare(cluster: &Cluster, watched: &Resource, api: &Api) -> Result<Vec<(String, Value)>, Failure> {
    let Some(served) = watched.served() else { return Ok(Vec::new()) };
    let mut unseen = HashMap::new();
    for namespace in cluster.config.scopes(served.namespaced) {
        let mut pages = Pages::new(watched.id.collection_path(namespace), watched.label_selector());
        while let Some(body) = pages.fetch(api).await? {
            for object in pages.read(&body)? {
                let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
                let is_wanted = watched.concerns(&object)
                    && watched.is_needed(&cluster.tenure, &object.meta("uid"), Some(&object.meta("uid")));
                unseen.insert(key, (Version::parse(&object.meta("resourceVersion")), is_wanted));
            }
        }
    }
    let mut unrest = Vec::new();
    for slot in watched.store.slots(None) {
        let heard = slot
            .lock()
            .current
            .as_ref()
            .filter(|life| life.presence != Presence::OutOfSight)
            .map(|life| life.heard.as_ref().map(|heard| heard.version));
        if heard != unseen.remove(&*slot.key).map(|(version, _)| Some(version)) {
            unrest.push(about(watched, &slot, "has changed, and the watch has yet to say so"));
        }
    }
    let missed = unseen.into_iter().filter(|(_, (_, is_wanted))| *is_wanted);
    unrest
        .extend(missed.map(|(key, _)| (format!("{} {key} has not been seen yet", watched.id), Value::Null)));
    Ok(unrest)
}
