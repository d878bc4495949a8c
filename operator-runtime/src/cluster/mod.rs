//! The live state for one API server. It holds no handler and starts no task.

mod lists;
mod recorder;
mod resource;
mod scope;
mod wake;

use std::{
    any::TypeId,
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
};

use operator_core::{
    client::Api,
    name::OperatorName,
    object::Object,
    resource::ResourceId,
    stored::mark::{self, Mark},
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    config::{Config, Namespaces},
    health::Health,
    metrics::Metrics,
    ownership::Ownership,
    store::{self, AnyIndex, Queue, ResourceIndex, StoreEntry},
};

pub(crate) use self::{
    recorder::EventRecorder,
    resource::{Resource, ResourceSpec, View},
};

/// The tables of `on::index`, by the type that the attribute declares.
pub(crate) type Indexes = HashMap<TypeId, Arc<dyn AnyIndex>>;

pub(crate) struct Cluster {
    pub(crate) name: OperatorName,
    pub(crate) config: Config,
    pub(crate) api: Api,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) resources: Vec<Resource>,
    namespaces: watch::Sender<Option<Arc<Namespaces>>>,
    pub(crate) indexes: Indexes,
    pub(crate) queue: Queue,
    pub(crate) recorder: Arc<EventRecorder>,
    pub(crate) ownership: Ownership,
    pub(crate) health: Arc<Health>,
    /// Our user name, once the server has told us.
    pub(crate) known_as: watch::Sender<Option<String>>,
    /// Cancelled at shutdown: no new handler starts, and running ones have their `Stop` set.
    pub(crate) stopping: CancellationToken,
    /// We have warned that objects carry kopf's annotations.
    pub(crate) kopf_noticed: AtomicBool,
}

impl Cluster {
    pub(crate) fn new(
        name: OperatorName,
        config: Config,
        api: Api,
        metrics: Arc<Metrics>,
        resources: Vec<Resource>,
        indexes: Indexes,
        health: Arc<Health>,
    ) -> Self {
        Self {
            namespaces: watch::Sender::new(config.namespaces.fixed().map(Arc::new)),
            queue: Queue::default(),
            recorder: Arc::new(EventRecorder::new(config.events)),
            ownership: Ownership::new(config.election),
            known_as: Default::default(),
            stopping: CancellationToken::new(),
            kopf_noticed: AtomicBool::new(false),
            name,
            config,
            api,
            metrics,
            resources,
            indexes,
            health,
        }
    }

    /// The watch that serves a resource's handlers and its `Children`.
    pub(crate) fn resource(&self, id: &ResourceId) -> Option<&Resource> {
        self.view(id, View::Whole)
    }

    pub(crate) fn view(&self, id: &ResourceId, view: View) -> Option<&Resource> {
        self.resources.iter().find(|resource| resource.view == view && resource.id == *id)
    }

    /// Where the operator's Leases and its webhooks' Service are.
    pub(crate) fn own_namespace(&self) -> &str {
        self.config.own_namespace.as_deref().unwrap_or(self.api.client().default_namespace())
    }

    pub(crate) fn have_synced(&self, resources: &[ResourceIndex]) -> bool {
        resources.iter().all(|index| self.resources[*index].has_synced())
    }

    /// The entry of the object that controls `child`, or that has the name in its mark.
    pub(crate) fn parent_of(&self, kind: &Resource, child: &Object) -> Option<Arc<StoreEntry>> {
        let mut parents = kind.parents.iter().filter_map(|id| self.resource(id));
        let Some(owner) = mark::controller(child) else {
            let mark = Mark::on(child, &self.name)?;
            return parents
                .find(|parents| parents.id.to_string() == mark.resource)?
                .store
                .get(&mark.key);
        };
        parents.find_map(|parents| {
            let namespace = child
                .namespace()
                .filter(|_| parents.served().is_some_and(|served| served.namespaced));
            let entry = parents.store.get(&store::key(namespace, owner["name"].as_str()?))?;
            entry.with_tracked(owner["uid"].as_str()?, |_| ()).map(|()| entry)
        })
    }
}
