use std::{marker::PhantomData, sync::Arc};

use kube::Resource;
use operator_core::object::Object;
use serde::Serialize;

use super::{Context, Extract, Needs};
use crate::{
    cluster::{self, Cluster},
    config::CacheKey,
    decode::{Decodable, decode},
    handler::{Secrets, undeclared},
    object_name::ObjectName,
    store::{self, ResourceIndex, StoreEntry},
};

/// Every object of a kind, read from memory. It is complete before the handler runs, and shares its
/// watch with all who need that kind. Objects that do not decode as `K` are left out, with a
/// warning.
///
/// [`Operator::cache`](crate::Operator::cache) narrows it, and `Cache<PartialObjectMeta<K>>` holds
/// only metadata.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// #[on::create]
/// async fn copy_zone(pod: &Pod, nodes: Cache<Node>, edit: Edit) {
///     let node = pod.spec.as_ref().and_then(|spec| nodes.get(spec.node_name.as_ref()?));
///     if let Some(zone) = node.as_ref().and_then(|node| node.labels().get("topology.kubernetes.io/zone")) {
///         edit.label("zone", zone);
///     }
/// }
///
/// // In a unit test:
/// let nodes: Cache<Node> = [Node::default()].into_iter().collect();
/// ```
pub struct Cache<K> {
    source: Source,
    /// That of the handler's object, in which `get` looks.
    namespace: Option<Arc<str>>,
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone)]
enum Source {
    /// With the call's secrets, if the kind has secret fields.
    Cluster(Arc<Cluster>, ResourceIndex, Option<Arc<Secrets>>),
    Fixed(Arc<[(ObjectName, Vec<u8>)]>),
}

impl<K: Decodable> Cache<K> {
    /// The object of this name: in the namespace of the handler's own, if its kind is namespaced.
    pub fn get(&self, name: &str) -> Option<K> {
        let is_namespaced = match &self.source {
            Source::Cluster(cluster, index, _) => {
                cluster.resources[*index].served().is_some_and(|served| served.namespaced)
            }
            Source::Fixed(_) => false,
        };
        let namespace = if is_namespaced { self.namespace.as_deref() } else { None };
        self.find(namespace, name)
    }

    /// The object of this name in a namespace.
    pub fn get_in(&self, namespace: &str, name: &str) -> Option<K> {
        self.find(Some(namespace), name)
    }

    /// Every object, ordered by namespace and name. Each call decodes them anew.
    pub fn list(&self) -> Vec<K> {
        self.select(None)
    }

    /// The objects in one namespace, ordered by name.
    pub fn list_in(&self, namespace: &str) -> Vec<K> {
        self.select(Some(namespace))
    }

    /// Whether the cluster has this kind. Ask it for a kind that is
    /// [optional](crate::Operator::optional).
    pub fn is_served(&self) -> bool {
        match &self.source {
            Source::Cluster(cluster, index, _) => cluster.resources[*index].is_served(),
            Source::Fixed(_) => true,
        }
    }

    fn find(&self, namespace: Option<&str>, name: &str) -> Option<K> {
        match &self.source {
            Source::Cluster(cluster, index, secrets) => {
                let resource = &cluster.resources[*index];
                read(
                    resource,
                    &*resource.store.get(&store::key(namespace, name))?,
                    secrets.as_deref(),
                )
            }
            Source::Fixed(objects) => {
                let (_, json) = objects.iter().find(|(own, _)| {
                    own.name == name && (namespace.is_none() || own.namespace() == namespace)
                })?;
                decode(json).ok()
            }
        }
    }

    fn select(&self, namespace: Option<&str>) -> Vec<K> {
        match &self.source {
            Source::Cluster(cluster, index, secrets) => {
                let mut entries = cluster.resources[*index].store.entries(namespace);
                entries.sort_unstable_by(|a, b| {
                    (a.namespace(), a.name()).cmp(&(b.namespace(), b.name()))
                });
                entries
                    .iter()
                    .filter_map(|entry| read(&cluster.resources[*index], entry, secrets.as_deref()))
                    .collect()
            }
            Source::Fixed(objects) => {
                let within = objects
                    .iter()
                    .filter(|(own, _)| namespace.is_none() || own.namespace() == namespace);
                within.filter_map(|(_, json)| decode(json).ok()).collect()
            }
        }
    }
}

fn read<K: Decodable>(
    resource: &cluster::Resource,
    entry: &StoreEntry,
    secrets: Option<&Secrets>,
) -> Option<K> {
    let json = entry.present()?.json.text();
    if let Some(secrets) = secrets {
        secrets.note(&resource.rules.secrecy, &json);
    }
    let warn = |why: &String| {
        if !std::mem::replace(&mut entry.lock().reported, true) {
            let why = operator_core::redact::one_line(why);
            tracing::warn!(
                namespace = entry.namespace(),
                name = entry.name(),
                "left out of a cache: {why}"
            );
        }
    };
    decode(&json).inspect_err(warn).ok()
}

impl<K> Clone for Cache<K> {
    fn clone(&self) -> Self {
        Self { source: self.source.clone(), namespace: self.namespace.clone(), kind: PhantomData }
    }
}

impl<K> Default for Cache<K> {
    fn default() -> Self {
        Self { source: Source::Fixed(Arc::default()), namespace: None, kind: PhantomData }
    }
}

/// For a unit test. `get` finds these in any namespace.
impl<K: Resource + Serialize> FromIterator<K> for Cache<K> {
    fn from_iter<I: IntoIterator<Item = K>>(objects: I) -> Self {
        let encode =
            |object: K| (ObjectName::of(&object), serde_json::to_vec(&object).unwrap_or_default());
        let mut objects: Vec<_> = objects.into_iter().map(encode).collect();
        objects.sort();
        Self { source: Source::Fixed(objects.into()), namespace: None, kind: PhantomData }
    }
}

impl<K: Resource<DynamicType = ()> + Decodable> Extract for Cache<K> {
    fn declare(needs: &mut Needs) {
        needs.resource::<K>(&());
        needs.caches.push(CacheKey::of::<K>());
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let cluster = context.cluster()?;
        let key = CacheKey::of::<K>();
        let cached = cluster.resources.iter().find(|resource| resource.caches.contains(&key));
        let index = cached.ok_or_else(|| undeclared("Cache"))?.index;
        let has_secrets = !cluster.resources[index].rules.secrecy.is_empty();
        let secrets = if has_secrets { Some(context.secrets().clone()) } else { None };
        let namespace = context.subject().and_then(Object::namespace).map(Arc::from);
        Ok(Self {
            source: Source::Cluster(cluster.clone(), index, secrets),
            namespace,
            kind: PhantomData,
        })
    }
}
