use std::{marker::PhantomData, sync::Arc};

use kube::Resource;
use operator_core::{
    planner::{HandlerKind, Trigger},
    resource::ResourceId,
};
use parking_lot::Mutex;

use super::{Context, Extract, Needs, ObjectName};
use crate::{
    cluster::Cluster,
    handler::undeclared,
    store::{ResourceIndex, StoreEntry},
};

/// Makes the reconcilers of a kind run, for something that happened outside the cluster. See
/// [`on::source`](crate::on::source).
///
/// A wake never blocks, and wakes of one object merge until it runs. One for an object that does
/// not exist, or that another replica handles, is dropped.
pub struct Wake<K> {
    sink: Sink,
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone)]
enum Sink {
    /// With the name of the function that wakes.
    Cluster(Arc<Cluster>, ResourceIndex, Arc<str>),
    /// `None` stands for all.
    Kept(Arc<Mutex<Vec<Option<ObjectName>>>>),
}

/// A name as [`Wake::object`] takes it: an [`ObjectName`], or a text like `name` or
/// `namespace/name`.
pub trait IntoObjectName {
    /// The name.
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
        self.wake(Some(name.into_object_name()));
    }

    /// Wakes every object, as after a connection was lost and events may have been missed.
    pub fn all(&self) {
        self.wake(None);
    }

    /// For a unit test: the names that a `Wake::default()` was given, in order.
    pub fn woken(&self) -> Vec<ObjectName> {
        if let Sink::Kept(names) = &self.sink {
            names.lock().iter().flatten().cloned().collect()
        } else {
            Vec::new()
        }
    }

    /// For a unit test: whether [`all`](Self::all) was called on a `Wake::default()`.
    pub fn woke_all(&self) -> bool {
        matches!(&self.sink, Sink::Kept(names) if names.lock().contains(&None))
    }

    fn wake(&self, name: Option<ObjectName>) {
        match &self.sink {
            Sink::Cluster(cluster, index, source) => wake(cluster, *index, source, name),
            Sink::Kept(names) => names.lock().push(name),
        }
    }
}

fn wake(cluster: &Cluster, index: ResourceIndex, source: &str, name: Option<ObjectName>) {
    let resource = &cluster.resources[index];
    let is_namespaced = resource.served().is_some_and(|served| served.namespaced);
    let mut entries: Vec<_> = match &name {
        Some(name) if !is_namespaced => {
            resource.store.get(&ObjectName::new(name.name()).key()).into_iter().collect()
        }
        Some(name) if name.namespace().is_some() => {
            resource.store.get(&name.key()).into_iter().collect()
        }
        _ => resource.store.entries(None),
    };
    let is_named =
        |entry: &StoreEntry| name.as_ref().is_none_or(|name| name.name() == entry.name());
    entries.retain(|entry| {
        is_named(entry) && entry.lock().current.as_ref().is_some_and(|tracked| tracked.is_ours())
    });
    cluster.metrics.woke(&resource.label, !entries.is_empty());
    for (handler, _) in resource
        .rules
        .indexed()
        .filter(|(_, handler)| matches!(handler.kind, HandlerKind::Reconcile))
    {
        let readers: Vec<_> = entries.iter().map(|entry| (entry.clone(), handler)).collect();
        cluster.trigger(&readers, Trigger::Source(source.into()));
    }
}

impl<K> Clone for Wake<K> {
    fn clone(&self) -> Self {
        Self { sink: self.sink.clone(), kind: PhantomData }
    }
}

/// For a unit test.
impl<K> Default for Wake<K> {
    fn default() -> Self {
        Self { sink: Sink::Kept(Arc::default()), kind: PhantomData }
    }
}

impl<K: Resource<DynamicType = ()> + 'static> Extract for Wake<K> {
    fn declare(needs: &mut Needs) {
        let id = needs.resource::<K>(&());
        needs.woken.push(id);
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let cluster = context.cluster()?;
        let index =
            cluster.resource(&ResourceId::of::<K>()).ok_or_else(|| undeclared("Wake"))?.index;
        let source = context.handler().split('/').next().unwrap_or_default().into();
        Ok(Self { sink: Sink::Cluster(cluster.clone(), index, source), kind: PhantomData })
    }
}
