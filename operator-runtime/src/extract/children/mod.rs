//! Objects that a handler makes for its own object.

mod client;
pub(crate) mod sweep;

use std::{collections::HashSet, marker::PhantomData, sync::Arc};

use anyhow::{Context as _, Result};
use futures::{StreamExt, stream};
use kube::{Resource, ResourceExt};
use operator_core::{object::Object, resource::ResourceId};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use self::client::ChildClient;
use super::{Context, Extract, Needs};
use crate::{
    Permanent,
    decode::Decodable,
    handler::{ObjectExtractor, undeclared},
};

const AT_ONCE: usize = 8;

/// The objects of one kind that belong to the handler's object.
///
/// A child gets an owner reference, a namespace and a label filled in, and its change or deletion
/// wakes the parent's `on::reconcile`. A child in another namespace cannot have an owner reference,
/// so it is deleted behind the finalizer instead.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::{ConfigMap, Service};
/// #[on::reconcile(labels = "publish")]
/// async fn publish(service: &Service, maps: Children<ConfigMap>) -> Result<()> {
///     let data = json!({"address": service.spec.as_ref().and_then(|spec| spec.cluster_ip.as_ref())});
///     maps.sync([serde_json::from_value(json!({"metadata": {"name": service.name_any()}, "data": data}))?]).await?;
///     Ok(())
/// }
/// ```
///
/// For a unit test, `Children::default()` keeps its objects in memory.
pub struct Children<K> {
    backend: Backend,
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone)]
enum Backend {
    Cluster(ChildClient),
    Memory(Arc<Mutex<Vec<Object>>>),
}

fn identity(child: &Object) -> (Option<String>, String) {
    (child.namespace().map(str::to_owned), child.name().to_owned())
}

impl<K: Resource<DynamicType = ()> + Serialize + Decodable> Children<K> {
    /// The children, by namespace and name, whichever handler made them. Our own writes show at
    /// once. Those that are being deleted are left out.
    pub fn list(&self) -> Vec<K> {
        let mut children = match &self.backend {
            Backend::Cluster(client) => client.list(),
            Backend::Memory(children) => children.lock().clone(),
        };
        children.sort_by_cached_key(identity);
        children.iter().filter_map(|child| K::deserialize(child.value()).ok()).collect()
    }

    /// Makes a child as `wanted` says, by server-side apply, unless it is so already. One with a
    /// `generateName` and no name is created anew each time.
    ///
    /// # Errors
    /// If the server refuses, or an object of that name exists that is not this parent's.
    pub async fn apply(&self, wanted: K) -> Result<K> {
        let applied = self.apply_json(serde_json::to_value(wanted)?).await?;
        K::deserialize(applied.value()).ok().context("the child that the server returned does not decode")
    }

    /// Deletes a child. One that is gone already is no error.
    ///
    /// # Errors
    /// If the server refuses, or the object is not this parent's.
    pub async fn delete(&self, child: &K) -> Result<()> {
        match &self.backend {
            Backend::Cluster(client) => client.delete_named(child.namespace(), &child.name_any()).await,
            Backend::Memory(children) => {
                children.lock().retain(|known| identity(known) != (child.namespace(), child.name_any()));
                Ok(())
            }
        }
    }

    /// Applies each of `wanted`, and deletes the other children that this handler made for this
    /// parent. It goes on past one that fails. Returns the children as they now are, in order.
    ///
    /// # Errors
    /// The first failure, with a count of the others.
    pub async fn sync(&self, wanted: impl IntoIterator<Item = K>) -> Result<Vec<K>> {
        let mut all = Vec::new();
        let mut kept = HashSet::new();
        for child in wanted {
            let Some(name) = child.meta().name.clone() else {
                return Err(Permanent::new(
                    "`sync` needs a name on each child; use `apply` for a generated one",
                )
                .into());
            };
            let namespace = match &self.backend {
                Backend::Cluster(client) => client.namespace_for(child.namespace()).unwrap_or_default(),
                Backend::Memory(_) => child.namespace(),
            };
            if !kept.insert((namespace, name.clone())) {
                return Err(Permanent::new(format!("`sync` was given the child {name} twice")).into());
            }
            all.push(child);
        }
        let applied: Vec<_> =
            stream::iter(all).map(|child| self.apply(child)).buffered(AT_ONCE).collect().await;
        let pruned = match &self.backend {
            Backend::Cluster(client) => client.prune(|child| kept.contains(&identity(child))).await,
            Backend::Memory(children) => {
                children.lock().retain(|child| kept.contains(&identity(child)));
                Vec::new()
            }
        };
        let mut errors = Vec::new();
        let children =
            applied.into_iter().filter_map(|child| child.map_err(|error| errors.push(error)).ok()).collect();
        errors.extend(pruned);
        client::first_of(errors).map(|()| children)
    }

    async fn apply_json(&self, wanted: Value) -> Result<Object> {
        match &self.backend {
            Backend::Cluster(client) => client.apply(wanted).await,
            Backend::Memory(children) => {
                let (mut wanted, mut children) = (wanted, children.lock());
                if let (None, Some(prefix)) =
                    (wanted["metadata"]["name"].as_str(), wanted["metadata"]["generateName"].as_str())
                {
                    wanted["metadata"]["name"] = format!("{prefix}{:05x}", fastrand::u32(..1 << 20)).into();
                }
                let child = Object::from(wanted);
                children.retain(|known| identity(known) != identity(&child));
                children.push(child.clone());
                Ok(child)
            }
        }
    }
}

impl<K> Clone for Children<K> {
    fn clone(&self) -> Self {
        Self { backend: self.backend.clone(), kind: PhantomData }
    }
}

impl<K> Default for Children<K> {
    fn default() -> Self {
        Self { backend: Backend::Memory(Arc::default()), kind: PhantomData }
    }
}

impl<K: Resource<DynamicType = ()> + 'static> Extract for Children<K> {
    fn declare(needs: &mut Needs) {
        let id = needs.resource::<K>(&());
        needs.children.push(id);
        needs.bound_to_object.push(ObjectExtractor::Children);
    }

    fn extract(context: &Context) -> Result<Self> {
        let resource = context.cluster()?.resource(&ResourceId::of::<K>()).map(|resource| resource.index);
        let resource = resource
            .filter(|index| context.scope().is_ok_and(|(_, parents)| parents.child_kinds.contains(index)));
        let client = ChildClient::new(context, resource.ok_or_else(|| undeclared("Children"))?)?;
        Ok(Self { backend: Backend::Cluster(client), kind: PhantomData })
    }
}
