//! The [`Wake`] extractor: runs reconcilers for something that happened outside the cluster.
//!
//! A wake only queues the object, with a note of which reconcilers to run and why. It makes no
//! request and is kept only in memory, so a restart loses it.

use std::{marker::PhantomData, sync::Arc};

use kube::Resource;
use operator_core::{
    planner::{HandlerKind, Trigger},
    resource::ResourceId,
};
use parking_lot::Mutex;

use super::{Context, Extract, Needs, ObjectName};
use crate::{
    cluster::{self, Cluster},
    handler::undeclared,
    store::{self, ResourceIndex, StoreEntry},
};

/// Makes the reconcilers of a kind run, for something that happened outside the cluster. See
/// [`on::source`](crate::on::source).
///
/// A wake never blocks, and several wakes of one object before its reconciler starts lead to one
/// run. A wake of an object that does not exist, or that another replica handles, is dropped.
pub struct Wake<K> {
    sink: Sink,
    kind: PhantomData<fn() -> K>,
}

/// Where the wakes go.
#[derive(Clone)]
enum Sink {
    Cluster(Reconcilers),
    /// A list that a unit test reads.
    Test(Arc<Mutex<Vec<Target>>>),
}

/// The objects that one wake is for.
#[derive(PartialEq)]
enum Target {
    All,
    Named(ObjectName),
}

/// The reconcilers of one resource in a running operator.
#[derive(Clone)]
struct Reconcilers {
    cluster: Arc<Cluster>,
    resource: ResourceIndex,
    /// The name of the function that has the `Wake`. The reconcilers see it in `Attempt::trigger`.
    woken_by: Arc<str>,
}

/// A name as [`Wake::object`] takes it: an [`ObjectName`], or a text like `name` or
/// `namespace/name`.
pub trait IntoObjectName {
    /// Converts the value into an `ObjectName`.
    fn into_object_name(self) -> ObjectName;
}

impl<T: AsRef<str>> IntoObjectName for T {
    fn into_object_name(self) -> ObjectName {
        ObjectName::parse(self.as_ref())
    }
}

impl IntoObjectName for ObjectName {
    fn into_object_name(self) -> ObjectName {
        self
    }
}

impl<K> Wake<K> {
    /// Wakes one object. With no namespace, it wakes the objects of that name in every namespace.
    pub fn object(&self, name: impl IntoObjectName) {
        self.wake(Target::Named(name.into_object_name()));
    }

    /// Wakes every object, as after a connection was lost and events may have been missed.
    pub fn all(&self) {
        self.wake(Target::All);
    }

    /// For a unit test: the names that a `Wake::default()` was given, in order.
    pub fn woken(&self) -> Vec<ObjectName> {
        let Sink::Test(targets) = &self.sink else { return Vec::new() };
        let mut names = Vec::new();
        for target in targets.lock().iter() {
            if let Target::Named(name) = target {
                names.push(name.clone());
            }
        }
        names
    }

    /// For a unit test: whether [`all`](Self::all) was called on a `Wake::default()`.
    pub fn woke_all(&self) -> bool {
        matches!(&self.sink, Sink::Test(targets) if targets.lock().contains(&Target::All))
    }

    fn wake(&self, target: Target) {
        match &self.sink {
            Sink::Cluster(reconcilers) => reconcilers.wake(&target),
            Sink::Test(targets) => targets.lock().push(target),
        }
    }
}

impl Reconcilers {
    fn wake(&self, target: &Target) {
        let resource = &self.cluster.resources[self.resource];
        let mut entries = match target {
            Target::All => resource.store.entries(None),
            Target::Named(name) => entries_named(resource, name),
        };
        // Leave out the objects that another replica handles.
        entries
            .retain(|entry| entry.lock().current.as_ref().is_some_and(|object| object.is_ours()));
        let has_found_object = !entries.is_empty();
        self.cluster.metrics.woke(&resource.label, has_found_object);
        for (index, handler) in resource.rules.indexed() {
            if matches!(handler.kind, HandlerKind::Reconcile) {
                let to_wake: Vec<_> = entries.iter().map(|entry| (entry.clone(), index)).collect();
                self.cluster.trigger(&to_wake, Trigger::Source((*self.woken_by).into()));
            }
        }
    }
}

/// The stored objects that `name` stands for. For a cluster-scoped kind, its namespace is ignored.
fn entries_named(resource: &cluster::Resource, name: &ObjectName) -> Vec<Arc<StoreEntry>> {
    let is_namespaced = resource.served().is_some_and(|served| served.namespaced);
    let namespace = if is_namespaced { name.namespace() } else { None };
    if is_namespaced && namespace.is_none() {
        let mut entries = resource.store.entries(None);
        entries.retain(|entry| entry.name() == name.name());
        return entries;
    }
    resource.store.get(&store::key(namespace, name.name())).into_iter().collect()
}

impl<K> Clone for Wake<K> {
    fn clone(&self) -> Self {
        Self { sink: self.sink.clone(), kind: PhantomData }
    }
}

/// For a unit test: a `Wake` that only notes its calls, for `woken` and `woke_all`.
impl<K> Default for Wake<K> {
    fn default() -> Self {
        Self { sink: Sink::Test(Arc::default()), kind: PhantomData }
    }
}

impl<K: Resource<DynamicType = ()> + 'static> Extract for Wake<K> {
    fn declare(needs: &mut Needs) {
        let id = needs.resource::<K>(&());
        needs.woken.push(id);
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let cluster = context.cluster()?;
        let resource =
            cluster.resource(&ResourceId::of::<K>()).ok_or_else(|| undeclared("Wake"))?;
        // A handler's key is the function's name, perhaps followed by `/` and the attribute.
        let key = context.handler();
        let function = key.split_once('/').map_or(key, |(function, _)| function);
        let reconcilers = Reconcilers {
            cluster: cluster.clone(),
            resource: resource.index,
            woken_by: function.into(),
        };
        Ok(Self { sink: Sink::Cluster(reconcilers), kind: PhantomData })
    }
}
