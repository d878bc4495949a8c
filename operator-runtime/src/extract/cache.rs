//! The [`Cache`] extractor: reads the objects of a kind from the store that its watch fills.
//!
//! The store holds JSON, so each read decodes the object anew, and no request is made.

use std::{
    marker::PhantomData,
    sync::{Arc, Weak},
};

use kube::Resource;
use operator_core::{object::Object, redact::one_line};
use serde::Serialize;

use super::{Context, Extract, Needs, fixture::encode_for_test};
use crate::{
    cluster::{self, Cluster},
    config::CacheKey,
    decode::{BadStatus, Decodable, decode, decode_with},
    handler::{Omissions, Secrets, undeclared},
    object_name::ObjectName,
    plan_mode,
    store::{self, ResourceIndex, Store, StoreEntry},
};

/// Every object of a kind, read from memory. The cache is filled before the handler runs, and
/// shares its watch with every other handler that needs that kind. Objects that do not decode as
/// `K` are left out, with a warning, and a `Children::sync` after such a read prunes nothing.
/// `sync` also prunes nothing after a read of a kind whose CRD is missing, unless the kind is
/// [optional](crate::Operator::optional).
///
/// [`Operator::cache`](crate::Operator::cache) narrows the cache with selectors, and
/// `Cache<PartialObjectMeta<K>>` holds only metadata.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// #[on::create]
/// async fn copy_zone(pod: &Pod, nodes: Cache<Node>, edit: Edit) {
///     let node = pod.spec.as_ref().and_then(|spec| nodes.get(spec.node_name.as_ref()?));
///     let Some(node) = node else { return };
///     if let Some(zone) = node.labels().get("topology.kubernetes.io/zone") {
///         edit.label("zone", zone);
///     }
/// }
///
/// // In a unit test:
/// let nodes: Cache<Node> = [Node::default()].into_iter().collect();
/// ```
pub struct Cache<K> {
    source: Source,
    /// The namespace of the handler's object, in which `get` looks.
    namespace: Option<Arc<str>>,
    kind: PhantomData<fn() -> K>,
}

/// Where the objects come from.
#[derive(Clone)]
enum Source {
    Watched(Watched),
    /// The name and the JSON of each object that a unit test has given, ordered by name.
    Fixed(Arc<[(ObjectName, Vec<u8>)]>),
}

/// A resource that the running operator watches.
#[derive(Clone)]
struct Watched {
    cluster: Arc<Cluster>,
    index: ResourceIndex,
    /// Each object that is read is noted here, so that its secret values are removed from the
    /// call's messages. The pointer is weak: a cache that is stored in a `State` outlives its call,
    /// and must not go on collecting Secrets.
    secrets: Weak<Secrets>,
    /// Each object that a read leaves out is noted here, so that `Children::sync` does not prune.
    omissions: Weak<Omissions>,
}

impl Watched {
    fn resource(&self) -> &cluster::Resource {
        &self.cluster.resources[self.index]
    }

    /// Decodes the objects that `select` takes from the store. Leaves out those that are gone, and
    /// those that do not decode.
    fn read<K: Decodable, E>(&self, select: impl FnOnce(&Store) -> E) -> Vec<K>
    where
        E: IntoIterator<Item = Arc<StoreEntry>>,
    {
        // Check for a missing CRD before reading. Otherwise a CRD that is installed just now could
        // be listed between the read and the check, and an empty read would count as complete.
        let missing = self.resource().omission_if_missing();
        let mut objects = Vec::new();
        let mut left_out = None;
        for entry in select(&self.resource().store) {
            let Some(stored) = entry.present() else { continue };
            let json = stored.json.text();
            let secrecy = &self.resource().rules.secrecy;
            match self.secrets.upgrade() {
                Some(secrets) => secrets.note(secrecy, &json),
                // The call has ended, but the command `plan` must still hide the values in its
                // output.
                None => plan_mode::note_secrets(secrecy, &json),
            }
            match decode_with(&json, BadStatus::LeaveOut) {
                Ok(decoded) => {
                    objects.push(decoded.object);
                    if decoded.is_partial {
                        left_out = Some(entry);
                    }
                }
                Err(why) => {
                    warn_once(&entry, &why);
                    left_out = Some(entry);
                }
            }
        }
        if let Some(omissions) = self.omissions.upgrade() {
            let name = left_out.map(|entry| self.resource().related(&entry.key));
            let undecodable = name.map(|name| format!("{name} does not decode"));
            omissions.note_read::<Cache<K>>(missing.or(undecodable));
        }
        objects
    }
}

/// Warns that an object does not decode, unless that has been reported for the object already.
fn warn_once(entry: &StoreEntry, why: &str) {
    let was_reported = std::mem::replace(&mut entry.lock().has_decode_warning, true);
    if !was_reported {
        tracing::warn!(
            namespace = entry.namespace(),
            name = entry.name(),
            "left out of a cache: {}",
            one_line(why)
        );
    }
}

impl<K: Decodable> Cache<K> {
    /// The object of this name. If its kind is namespaced, it is looked up in the namespace of the
    /// handler's object.
    pub fn get(&self, name: &str) -> Option<K> {
        let is_namespaced = match &self.source {
            Source::Watched(watched) => {
                watched.resource().served().is_some_and(|served| served.namespaced)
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

    /// Whether the cluster has this kind. This is useful for a kind that is
    /// [optional](crate::Operator::optional).
    pub fn is_served(&self) -> bool {
        match &self.source {
            Source::Watched(watched) => watched.resource().is_served(),
            Source::Fixed(_) => true,
        }
    }

    fn find(&self, namespace: Option<&str>, name: &str) -> Option<K> {
        match &self.source {
            Source::Watched(watched) => {
                watched.read(|store| store.get(&store::key(namespace, name))).pop()
            }
            Source::Fixed(objects) => {
                let (_, json) = objects
                    .iter()
                    .find(|(given, _)| given.name() == name && given.is_in(namespace))?;
                decode(json).ok()
            }
        }
    }

    /// The objects in `namespace`, or with `None` in all namespaces.
    fn select(&self, namespace: Option<&str>) -> Vec<K> {
        match &self.source {
            Source::Watched(watched) => watched.read(|store| {
                let mut entries = store.entries(namespace);
                entries.sort_unstable_by(|one, other| {
                    (one.namespace(), one.name()).cmp(&(other.namespace(), other.name()))
                });
                entries
            }),
            Source::Fixed(objects) => objects
                .iter()
                .filter(|(given, _)| given.is_in(namespace))
                .filter_map(|(_, json)| decode(json).ok())
                .collect(),
        }
    }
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

/// For a unit test: a cache of the given objects. `get` finds these objects in any namespace.
impl<K: Resource + Serialize> FromIterator<K> for Cache<K> {
    fn from_iter<I: IntoIterator<Item = K>>(objects: I) -> Self {
        let mut objects: Vec<_> = objects.into_iter().filter_map(encode_for_test).collect();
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
        let secrets = if has_secrets { Arc::downgrade(context.secrets()) } else { Weak::new() };
        let namespace = context.subject().and_then(Object::namespace).map(Arc::from);
        Ok(Self {
            source: Source::Watched(Watched {
                cluster: cluster.clone(),
                index,
                secrets,
                omissions: context.omissions(),
            }),
            namespace,
            kind: PhantomData,
        })
    }
}
