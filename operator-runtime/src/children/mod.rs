//! Objects that a handler makes for its own object.

mod apply;
pub(crate) mod claim;
mod client;
mod memory;
mod no_op;
mod remove;
mod report;
pub(crate) mod sweep;

use std::{collections::HashSet, marker::PhantomData, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use futures::{StreamExt, stream};
use kube::Resource;
use operator_core::{object::Object, resource::ResourceId};
use serde::Serialize;

use self::{
    client::{ChildClient, name_of},
    memory::InMemory,
};
use crate::{
    Permanent,
    decode::Decodable,
    handler::{Context, Extract, Needs, ObjectExtractor, undeclared},
    object_name::ObjectName,
};

pub use self::report::SyncReport;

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
/// [`adopting`](Self::adopting), [`keeping`](Self::keeping) and [`recreating`](Self::recreating)
/// return the same children with a policy for the writes through them. They chain:
/// `sets.adopting().recreating().apply(set)`.
///
/// For a unit test, `Children::default()` keeps its objects in memory, and `collect()` starts with
/// some.
pub struct Children<K> {
    backend: Backend,
    policy: WriteOptions,
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone)]
enum Backend {
    Cluster(ChildClient),
    Memory(InMemory),
}

type Predicate = Arc<dyn Fn(&Object) -> bool + Send + Sync>;

/// What a write may do besides the usual.
#[derive(Clone, Default)]
struct WriteOptions {
    adopt: Option<Predicate>,
    keep: bool,
    recreate: bool,
}

impl WriteOptions {
    fn adopts(&self, object: &Object) -> bool {
        self.adopt.as_ref().is_some_and(|accepts| accepts(object))
    }
}

/// A name often comes from a spec, whose author must not be able to choose the namespace with it.
fn bare_name(name: &str, method: &str) -> Result<ObjectName, Permanent> {
    if name.contains('/') {
        return Err(Permanent::new(format!(
            "`{method}` was given the name {name:?}, and a name may not contain `/`; for a child \
             in another namespace, use `{method}_in`"
        )));
    }
    Ok(ObjectName::new(name))
}

fn decode<K: Decodable>(child: &Object) -> Result<K> {
    from_json(&child.json())
}

fn from_json<K: Decodable>(json: &[u8]) -> Result<K> {
    serde_json::from_slice(json).ok().context("the child that the server returned does not decode")
}

impl<K: Resource<DynamicType = ()> + Serialize + Decodable> Children<K> {
    /// The children, by namespace and name, whichever handler made them. Our own writes show at
    /// once. Those that are being deleted are left out.
    pub fn list(&self) -> Vec<K> {
        let mut children = match &self.backend {
            Backend::Cluster(client) => client.list(),
            Backend::Memory(memory) => memory.list(),
        };
        children.sort_by_cached_key(name_of);
        children.iter().filter_map(|child| self.hand_out(&child.json()).ok()).collect()
    }

    /// The one of [`list`](Self::list) with this name in the parent's namespace, from memory. A `/`
    /// in the name fails the attempt.
    pub fn get(&self, name: impl AsRef<str>) -> Option<K> {
        match bare_name(name.as_ref(), "get") {
            Ok(name) => self.find(name),
            Err(misuse) => {
                if let Backend::Cluster(client) = &self.backend {
                    client.note_misuse(&misuse);
                }
                None
            }
        }
    }

    /// Like [`get`](Self::get), for a child in this namespace.
    pub fn get_in(&self, namespace: impl AsRef<str>, name: impl AsRef<str>) -> Option<K> {
        self.find(ObjectName::new(name.as_ref()).within(namespace.as_ref()))
    }

    fn find(&self, name: ObjectName) -> Option<K> {
        let child = match &self.backend {
            Backend::Cluster(client) => client.get(&client.locate(name).ok()?)?.object,
            Backend::Memory(memory) => {
                memory.list().into_iter().find(|child| name.matches(child))?
            }
        };
        self.hand_out(&child.json()).ok()
    }

    /// Every child passes through here on its way to the handler.
    fn hand_out(&self, json: &[u8]) -> Result<K> {
        if let Backend::Cluster(client) = &self.backend {
            client.note_secrets(json);
        }
        from_json(json)
    }

    /// Whether the cluster has this kind. Ask it for a kind that is
    /// [optional](crate::Operator::optional).
    pub fn is_served(&self) -> bool {
        match &self.backend {
            Backend::Cluster(client) => client.kind().is_served(),
            Backend::Memory(_) => true,
        }
    }

    /// Lets `apply`, `sync` and `ensure` take an existing object that has no controller and is no
    /// other parent's child.
    ///
    /// Do not use it with an unchecked name from a spec: whoever writes the spec could then take,
    /// change and delete any object of this kind that the operator can. See
    /// [`adopting_if`](Self::adopting_if).
    #[must_use]
    pub fn adopting(&self) -> Self {
        self.with(|policy| policy.adopt = Some(Arc::new(|_| true)))
    }

    /// Like [`adopting`](Self::adopting), for the objects that `accepts` accepts. Use a `move`
    /// closure.
    #[must_use]
    pub fn adopting_if(&self, accepts: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.with(|policy| {
            policy.adopt =
                Some(Arc::new(move |object| decode(object).is_ok_and(|object| accepts(&object))))
        })
    }

    /// Gives children no owner reference, so that they outlive the parent. They are restored and
    /// listed like others, and `sync` releases one that is no longer wanted instead of deleting it.
    /// A later parent of the same name takes back those in its own namespace. Any other, and one
    /// that was released, needs [`adopting`](Self::adopting).
    #[must_use]
    pub fn keeping(&self) -> Self {
        self.with(|policy| policy.keep = true)
    }

    /// Replaces a child whose immutable field must change, once a dry run has shown the replacement
    /// to be valid. A StatefulSet leaves its pods. A PersistentVolumeClaim, a PersistentVolume, a
    /// Namespace or a CRD is never replaced.
    #[must_use]
    pub fn recreating(&self) -> Self {
        self.with(|policy| policy.recreate = true)
    }

    fn with(&self, change: impl FnOnce(&mut WriteOptions)) -> Self {
        let mut changed = self.clone();
        change(&mut changed.policy);
        changed
    }

    /// Makes a child as `wanted` says, by server-side apply, unless it is so already. One with a
    /// `generateName` and no name is created anew each time.
    ///
    /// # Errors
    /// If the server refuses, or an object of that name exists that is not this parent's. The error
    /// for an invalid child is [`Permanent`].
    pub async fn apply(&self, wanted: K) -> Result<K> {
        let client = match &self.backend {
            Backend::Cluster(client) => client,
            Backend::Memory(memory) => return decode(&memory.apply(serde_json::to_value(wanted)?)),
        };
        let json = serde_json::to_vec(&wanted)?;
        client.note_secrets(&json);
        let call = client.call_fingerprint(&json, &self.policy);
        if let Some(json) = client.if_no_op(ObjectName::of(&wanted), call) {
            return self.hand_out(&json);
        }
        let value = serde_json::to_value(wanted)?;
        self.hand_out(&Box::pin(client.apply(value, call, &self.policy)).await?.json())
    }

    /// Returns the child of this name, and calls `make` only if the server says that there is none.
    /// It fills in the name and never overwrites the child, and `sync` never prunes it.
    ///
    /// ```
    /// # use operator_runtime::prelude::*;
    /// # use k8s_openapi::api::core::v1::{ConfigMap, Secret};
    /// # fn random_password() -> String { String::new() }
    /// #[on::reconcile(labels = "needs-password")]
    /// async fn protect(map: &ConfigMap, secrets: Children<Secret>) -> Result<()> {
    ///     let new = || Ok(Secret { string_data: Some([("password".into(), random_password())].into()), ..Default::default() });
    ///     secrets.keeping().ensure(map.name_any(), new).await?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    /// As [`apply`](Self::apply), that of `make`, and if the name has a `/`.
    pub async fn ensure(
        &self,
        name: impl AsRef<str>,
        make: impl FnOnce() -> Result<K>,
    ) -> Result<K> {
        self.ensure_named(bare_name(name.as_ref(), "ensure")?, make).await
    }

    /// Like [`ensure`](Self::ensure), for a child in this namespace.
    ///
    /// Do not use it with an unchecked namespace from a spec: whoever writes the spec could then
    /// have an object made wherever the operator can make one.
    ///
    /// # Errors
    /// As [`ensure`](Self::ensure), and if the operator does not watch that namespace.
    pub async fn ensure_in(
        &self,
        namespace: impl AsRef<str>,
        name: impl AsRef<str>,
        make: impl FnOnce() -> Result<K>,
    ) -> Result<K> {
        self.ensure_named(ObjectName::new(name.as_ref()).within(namespace.as_ref()), make).await
    }

    async fn ensure_named(&self, name: ObjectName, make: impl FnOnce() -> Result<K>) -> Result<K> {
        let make = || Ok(serde_json::to_value(make()?)?);
        ensure!(!name.name().is_empty(), Permanent::new("`ensure` needs a name"));
        let child = match &self.backend {
            Backend::Cluster(client) => Box::pin(client.ensure(name, make, &self.policy)).await?,
            Backend::Memory(memory) => memory.ensure(name, make)?,
        };
        self.hand_out(&child.json())
    }

    /// Deletes a child. One that is gone already is no error.
    ///
    /// # Errors
    /// If the server refuses, or the object is not this parent's.
    pub async fn delete(&self, child: &K) -> Result<()> {
        match &self.backend {
            Backend::Cluster(client) => client.delete_named(ObjectName::of(child)).await?,
            Backend::Memory(memory) => memory.remove(&ObjectName::of(child)),
        }
        Ok(())
    }

    /// Removes our marks and our owner reference from a child, which then stays as it is. An object
    /// that is gone or is not this parent's is no error, so this can be repeated.
    ///
    /// # Errors
    /// If the server refuses.
    pub async fn release(&self, child: &K) -> Result<()> {
        match &self.backend {
            Backend::Cluster(client) => client.release_named(ObjectName::of(child)).await?,
            Backend::Memory(memory) => memory.remove(&ObjectName::of(child)),
        }
        Ok(())
    }

    /// Applies each of `wanted`, and deletes the other children that this handler made for this
    /// parent. It goes on past one that fails. Returns the children as they now are, in order.
    ///
    /// # Errors
    /// The first failure, with a count of the others.
    pub async fn sync(&self, wanted: impl IntoIterator<Item = K>) -> Result<Vec<K>> {
        let (named, rejected) = self.name_each(wanted);
        match rejected.into_iter().next() {
            Some((_, error)) => Err(error),
            None => self.sync_named(named, Vec::new()).await.into_result(),
        }
    }

    /// Like [`sync`](Self::sync), but says how each child went, so that one bad child does not cost
    /// the status.
    pub async fn sync_each(&self, wanted: impl IntoIterator<Item = K>) -> SyncReport<K> {
        let (named, rejected) = self.name_each(wanted);
        self.sync_named(named, rejected).await
    }

    /// Sets aside the children that have no name, or an earlier one's.
    fn name_each(&self, wanted: impl IntoIterator<Item = K>) -> (Vec<(ObjectName, K)>, Failures) {
        let (mut named, mut rejected, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for child in wanted {
            let mut name = ObjectName::of(&child);
            if let Backend::Cluster(client) = &self.backend {
                // `apply` reports why it has no place.
                name = client.locate(name.clone()).unwrap_or(name);
            }
            let problem = if child.meta().name.is_none() {
                "`sync` needs a name on each child; use `apply` for a generated one".into()
            } else if !seen.insert(name.clone()) {
                format!("`sync` was given the child {} twice", name.name())
            } else {
                named.push((name, child));
                continue;
            };
            rejected.push((name, Permanent::new(problem).into()));
        }
        (named, rejected)
    }

    async fn sync_named(&self, wanted: Vec<(ObjectName, K)>, failed: Failures) -> SyncReport<K> {
        let names: HashSet<_> = wanted.iter().map(|(name, _)| name.clone()).collect();
        if let Backend::Cluster(client) = &self.backend {
            // One write of the record for all. If it fails, so does the one for each child.
            let located = names.iter().filter(|name| client.locate((*name).clone()).is_ok());
            let new: Vec<_> = client.parent(|parent| {
                located.map(ObjectName::namespace).filter(|at| !parent.trusts(*at)).collect()
            });
            let _ = client.record_namespaces(&new, self.policy.keep).await;
        }
        let applies =
            stream::iter(wanted).map(|(name, child)| async { (name, self.apply(child).await) });
        let mut report = SyncReport { applied: Vec::new(), failed };
        for (name, applied) in applies.buffered(AT_ONCE).collect::<Vec<_>>().await {
            match applied {
                Ok(child) => report.applied.push(child),
                Err(error) => report.failed.push((name, error)),
            }
        }
        match &self.backend {
            Backend::Cluster(client) => {
                report.failed.extend(client.prune(|name| names.contains(name), &self.policy).await)
            }
            Backend::Memory(memory) => memory.prune(|name| names.contains(name)),
        }
        report
    }
}

type Failures = Vec<(ObjectName, anyhow::Error)>;

impl<K> Clone for Children<K> {
    fn clone(&self) -> Self {
        Self { backend: self.backend.clone(), policy: self.policy.clone(), kind: PhantomData }
    }
}

impl<K> Default for Children<K> {
    fn default() -> Self {
        Self {
            backend: Backend::Memory(InMemory::default()),
            policy: WriteOptions::default(),
            kind: PhantomData,
        }
    }
}

/// For a unit test: children that exist already. Their status outlasts an `apply`.
impl<K: Serialize> FromIterator<K> for Children<K> {
    fn from_iter<I: IntoIterator<Item = K>>(children: I) -> Self {
        let memory = InMemory::default();
        for child in children {
            memory.apply(serde_json::to_value(child).unwrap_or_default());
        }
        Self { backend: Backend::Memory(memory), ..Self::default() }
    }
}

impl<K: Resource<DynamicType = ()> + 'static> Extract for Children<K> {
    fn declare(needs: &mut Needs) {
        let id = needs.resource::<K>(&());
        needs.children.push(id);
        needs.bound_to_object.push(ObjectExtractor::Children);
    }

    fn extract(context: &Context) -> Result<Self> {
        let resource =
            context.cluster()?.resource(&ResourceId::of::<K>()).map(|resource| resource.index);
        let resource = resource.filter(|index| {
            context.scope().is_ok_and(|(_, parents)| parents.child_kinds.contains(index))
        });
        let client = ChildClient::new(context, resource.ok_or_else(|| undeclared("Children"))?)?;
        Ok(Self { backend: Backend::Cluster(client), ..Self::default() })
    }
}
