//! [`Cluster`]: all that a running operator knows about its API server.
//!
//! The watches, the workers, the election and the handlers' extractors share one `Cluster`, and
//! reach each other only through it: a watch fills a store and queues an object, and a worker takes
//! that object. A `Cluster` holds no handler's code and starts no task, so all of those modules can
//! import it.

mod lists;
mod pacing;
mod recorder;
mod resource;
mod scope;
mod spec;
mod wake;

use std::{
    any::TypeId,
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
};

use operator_core::{
    children, client::Api, name::OperatorName, object::Object, resource::ResourceId,
    stored::mark::Mark,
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
    pacing::{Pacing, Waiter},
    recorder::EventRecorder,
    resource::Resource,
    spec::{ResourceSpec, View},
};

/// The tables of `on::index`, by the type that the attribute declares.
pub(crate) type Indexes = HashMap<TypeId, Arc<dyn AnyIndex>>;

pub(crate) struct Cluster {
    pub(crate) name: OperatorName,
    pub(crate) config: Config,
    pub(crate) api: Api,
    pub(crate) metrics: Arc<Metrics>,
    /// One `Resource` for each watch, by [`ResourceIndex`].
    pub(crate) resources: Vec<Resource>,
    /// The namespaces that the operator works in; `None` until they are known. See `scope.rs`.
    namespaces: watch::Sender<Option<Arc<Namespaces>>>,
    pub(crate) indexes: Indexes,
    pub(crate) queue: Queue,
    pub(crate) recorder: Arc<EventRecorder>,
    /// The shards whose Lease this replica holds.
    pub(crate) ownership: Ownership,
    /// The turns of paced restarts, and this replica's workloads that wait for one.
    pub(crate) pacing: Pacing,
    /// Whether each watch works.
    pub(crate) health: Arc<Health>,
    /// The user name under which the API server knows the operator, once the server has told us.
    pub(crate) known_as: watch::Sender<Option<String>>,
    /// Cancelled at shutdown: no new handler starts, and running handlers have their `Stop` set.
    pub(crate) stopping: CancellationToken,
    /// The operator has logged its one warning that objects carry the annotations of kopf, the
    /// Python framework.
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
            pacing: Pacing::new(&config, &resources),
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

    /// The main watch of a resource, which has whole objects and serves the resource's handlers and
    /// `Children`.
    pub(crate) fn resource(&self, id: &ResourceId) -> Option<&Resource> {
        self.view(id, View::Whole)
    }

    /// The resource's watch for the purpose `view`, if there is such a watch.
    pub(crate) fn view(&self, id: &ResourceId, view: View) -> Option<&Resource> {
        self.resources.iter().find(|resource| resource.view == view && resource.id == *id)
    }

    /// The namespace of the operator's Leases and of its webhooks' Service.
    pub(crate) fn own_namespace(&self) -> &str {
        self.config.own_namespace.as_deref().unwrap_or(self.api.client().default_namespace())
    }

    /// Whether any handler has children whose restarts it could pace.
    pub(crate) fn may_pace(&self) -> bool {
        self.resources.iter().any(|resource| resource.has_paceable_children())
    }

    /// Whether each of `resources` has been listed, or is known not to be installed.
    pub(crate) fn have_synced(&self, resources: &[ResourceIndex]) -> bool {
        resources.iter().all(|index| self.resources[*index].has_synced())
    }

    /// The entry of the parent of `child`, which is an object of the resource `kind`.
    ///
    /// The parent is the owner that has `controller: true`. A child in another namespace cannot
    /// have an owner reference, so for a child with no controller, the parent is named in the
    /// child's [`Mark`], an annotation that the operator writes.
    pub(crate) fn parent_of(&self, kind: &Resource, child: &Object) -> Option<Arc<StoreEntry>> {
        let mut parent_kinds = kind.parents.iter().filter_map(|id| self.resource(id));
        let Some(controller) = children::controller(child) else {
            let mark =
                Mark::on(child, &self.name).or_else(|| Mark::after_restore(child, &self.name))?;
            let parent_kind = parent_kinds.find(|kind| kind.id.to_string() == mark.resource)?;
            return parent_kind.store.get(&mark.key);
        };
        let name = controller["name"].as_str()?;
        let uid = controller["uid"].as_str()?;
        for parent_kind in parent_kinds {
            let is_namespaced = parent_kind.served().is_some_and(|served| served.namespaced);
            let namespace = if is_namespaced { child.namespace() } else { None };
            let Some(entry) = parent_kind.store.get(&store::key(namespace, name)) else { continue };
            let has_uid = entry.lock().tracked(uid).is_some();
            if has_uid {
                return Some(entry);
            }
        }
        None
    }
}
