//! `Children`: the objects that a handler makes for its own object, the *parent*.
//!
//! `operator_core::children` decides what is to be done for a child, and has the rules. The files
//! here carry that out: `apply`, `repair` and `replace` for a desired object, `ensure` for a child
//! that is made once, `jobs` for a Job that runs once, `remove` and `sweep` for one that is to go, and `claim` for one that lacks
//! its marks.

mod apply;
mod backend;
mod brake;
pub(crate) mod claim;
mod client;
mod conditional;
mod ensure;
mod jobs;
mod memory;
pub(crate) mod places;
mod remove;
mod repair;
mod replace;
mod report;
mod request;
pub(crate) mod sweep;

use std::{collections::HashSet, marker::PhantomData, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow};
use futures::{StreamExt, stream};
use kube::Resource;
use operator_core::{children::Desired, object::Object, resource::ResourceId};
use serde::Serialize;

pub use self::report::SyncReport;
use self::{
    backend::{Backend, Given},
    client::name_of,
    conditional::Precondition,
    memory::InMemory,
};
pub(crate) use self::{
    client::{ChildClient, is_outage},
    conditional::Applier,
};
use crate::{
    Permanent,
    decode::{BadStatus, Decodable, Decoded, decode_with},
    handler::{Context, Extract, Needs, ObjectExtractor},
    object_name::ObjectName,
};

/// How many children one call writes at a time.
const AT_ONCE: usize = 8;

/// How often a handler that waits for a child to go looks again.
const DELETION_POLL: Duration = Duration::from_secs(2);

/// The children that could not be applied or removed, each with its error.
type Failures = Vec<(ObjectName, anyhow::Error)>;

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
///     let address = service.spec.as_ref().and_then(|spec| spec.cluster_ip.as_ref());
///     let map = json!({"metadata": {"name": service.name_any()}, "data": {"address": address}});
///     maps.sync([serde_json::from_value(map)?]).await?;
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
    policy: ChildPolicy,
    kind: PhantomData<fn() -> K>,
}

type Predicate = Arc<dyn Fn(&Object) -> bool + Send + Sync>;

/// What `adopting`, `keeping`, `recreating` and the like have asked for.
#[derive(Clone, Default)]
pub(crate) struct ChildPolicy {
    adopt: Option<Predicate>,
    keep: bool,
    recreate: bool,
    /// How many finished Jobs `once` keeps, if `history` has said so.
    history: Option<usize>,
    /// Set by `ChildClient::apply_if_unchanged`.
    precondition: Option<Precondition>,
    /// Set by `paced`. It applies each desired object in place of the plain `apply`.
    pub(crate) applier: Option<Arc<dyn Applier>>,
}

impl ChildPolicy {
    /// The policy of [`Children::recreating`].
    pub(crate) fn recreating() -> Self {
        Self { recreate: true, ..Self::default() }
    }

    /// The error for an object that has a child's name, is nobody's, and is not adopted.
    fn refusal_to_adopt(&self) -> anyhow::Error {
        match self.adopt {
            Some(_) => anyhow!(
                "an object of that name exists, and `adopting_if` does not accept it; choose \
                 another name"
            ),
            None => anyhow!(
                "an object of that name exists and does not belong to this parent; take it with \
                 `adopting()`, or choose another name"
            ),
        }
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

fn serialize<K: Resource<DynamicType = ()> + Serialize>(object: &K) -> Result<Given, Permanent> {
    match Desired::serialize(object) {
        Ok(json) => Ok(Given { json, resource: ResourceId::of::<K>(), kind: K::kind(&()).into() }),
        Err(error) => Err(Permanent::new(format!("the child does not serialize: {error}"))),
    }
}

impl<K: Resource<DynamicType = ()> + Serialize + Decodable> Children<K> {
    /// The children, by namespace and name, whichever handler made them. Our own writes show at
    /// once. Those that are being deleted are left out.
    pub fn list(&self) -> Vec<K> {
        let mut children = self.backend.list();
        children.sort_by_cached_key(name_of);
        self.read_all(&children)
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
        self.read_all(self.backend.get(name).as_slice()).pop()
    }

    /// Leaves out the children that do not decode, and notes that, so that `sync` prunes nothing.
    fn read_all(&self, children: &[Object]) -> Vec<K> {
        let mut decoded = Vec::new();
        let mut left_out = None;
        for child in children {
            match self.decode_child(child) {
                Ok(Decoded { object, is_partial, .. }) => {
                    decoded.push(object);
                    if is_partial {
                        left_out = Some(name_of(child));
                    }
                }
                Err(_) => left_out = Some(name_of(child)),
            }
        }
        if let Backend::Cluster(client) = &self.backend
            && let Some(omissions) = &client.scope.omissions
        {
            let left_out =
                left_out.map(|name| format!("{} does not decode", client.describe(&name)));
            omissions.note_read::<Self>(client.kind().omission_if_missing().or(left_out));
        }
        decoded
    }

    /// A child that the handler has just applied or ensured.
    fn hand_out(&self, child: &Object) -> Result<K> {
        Ok(self.decode_child(child)?.object)
    }

    /// Every child passes through here on its way to the handler.
    fn decode_child(&self, child: &Object) -> Result<Decoded<K>> {
        let json = child.json();
        if let Backend::Cluster(client) = &self.backend {
            client.note_secrets(&json);
        }
        let decoded = decode_with(&json, BadStatus::LeaveOut).map_err(anyhow::Error::msg);
        decoded.context("the child that the server returned does not decode")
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
            policy.adopt = Some(Arc::new(move |object| {
                serde_json::from_slice(&object.json()).is_ok_and(|object| accepts(&object))
            }))
        })
    }

    /// Gives children no owner reference, so that they outlive the parent. They are restored and
    /// listed like others, and `sync` releases one that is no longer wanted instead of deleting it.
    /// A later parent of the same name takes back those beside it. Any other, and one
    /// that was released, needs [`adopting`](Self::adopting).
    ///
    /// If a kept child from [`ensure`](Self::ensure) is deleted, it is not made anew until somebody
    /// runs `retry`.
    #[must_use]
    pub fn keeping(&self) -> Self {
        self.with(|policy| policy.keep = true)
    }

    /// Replaces a child when the desired object changes in an immutable field, once a dry run has
    /// shown the replacement to be valid. A StatefulSet leaves its pods. A PersistentVolumeClaim, a
    /// PersistentVolume, a Namespace or a CRD is never replaced.
    #[must_use]
    pub fn recreating(&self) -> Self {
        self.with(|policy| policy.recreate = true)
    }

    pub(crate) fn with(&self, change: impl FnOnce(&mut ChildPolicy)) -> Self {
        let mut changed = self.clone();
        change(&mut changed.policy);
        changed
    }

    /// Makes a child as `desired` says, by server-side apply, unless it is right already. One with
    /// a `generateName` and no name is created anew each time.
    ///
    /// A Job with `ttlSecondsAfterFinished` is not made again for the same spec once it has been
    /// cleaned up. The result is then a stand-in, whose status says how the Job has ended.
    ///
    /// # Errors
    /// If the server refuses, or an object of that name exists that is not this parent's. The error
    /// for an invalid child is [`Permanent`].
    pub async fn apply(&self, desired: K) -> Result<K> {
        let given = serialize(&desired)?;
        drop(desired);
        self.hand_out(&self.backend.apply(&given, &self.policy).await?)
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
    ///     let new = || {
    ///         let data = [("password".into(), random_password())];
    ///         Ok(Secret { string_data: Some(data.into()), ..Default::default() })
    ///     };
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
        self.ensure_async(name, || std::future::ready(make())).await
    }

    /// Like [`ensure`](Self::ensure), for content that comes from outside, such as a key from a
    /// vault. `make` may be called again if the operator stops before the child is stored.
    ///
    /// # Errors
    /// As [`ensure`](Self::ensure).
    pub async fn ensure_async<F: Future<Output = Result<K>>>(
        &self,
        name: impl AsRef<str>,
        make: impl FnOnce() -> F,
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
        let name = ObjectName::new(name.as_ref()).within(namespace.as_ref());
        self.ensure_named(name, || std::future::ready(make())).await
    }

    async fn ensure_named<F: Future<Output = Result<K>>>(
        &self,
        name: ObjectName,
        make: impl FnOnce() -> F,
    ) -> Result<K> {
        if let Some(child) = self.backend.find_ensured(&name, &self.policy).await? {
            return self.hand_out(&child);
        }
        let given = serialize(&make().await?)?;
        self.hand_out(&self.backend.create_ensured(&name, &given, &self.policy).await?)
    }

    /// Deletes a child. One that is gone already is no error.
    ///
    /// # Errors
    /// If the server refuses, or the object is not this parent's.
    pub async fn delete(&self, child: &K) -> Result<()> {
        match &self.backend {
            Backend::Cluster(client) => {
                Box::pin(client.delete_named(ObjectName::of(child))).await?
            }
            Backend::Memory(memory) => memory.remove(&ObjectName::of(child)),
        }
        Ok(())
    }

    /// Deletes this parent's children of the kind, whichever handler made them. Calls in a row give
    /// an ordered teardown. It spares the children from [`keeping`](Self::keeping), and does
    /// nothing for a parent that was deleted with `--cascade=orphan`.
    ///
    /// # Errors
    /// [`Waiting`](crate::Waiting) until they are gone, and if the server refuses.
    pub async fn delete_all(&self) -> Result<()> {
        match &self.backend {
            Backend::Cluster(client) => Box::pin(client.delete_all()).await?,
            Backend::Memory(memory) => memory.delete_all(),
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
            Backend::Cluster(client) => {
                Box::pin(client.release_named(ObjectName::of(child))).await?
            }
            Backend::Memory(memory) => memory.remove(&ObjectName::of(child)),
        }
        Ok(())
    }

    /// Applies each of `desired`, and deletes the other children that this handler made for this
    /// parent. It goes on past one that fails. Returns the children as they now are, in order.
    ///
    /// # Errors
    /// The first failure, with a count of the others. If a read of this call has left out an
    /// object, say one that does not decode, nothing is pruned and the error is
    /// [`Waiting`](crate::Waiting).
    pub async fn sync(&self, desired: impl IntoIterator<Item = K>) -> Result<Vec<K>> {
        let (named, rejected) = self.name_each(desired);
        match rejected.into_iter().next() {
            Some((_, error)) => Err(error),
            None => self.sync_named(named, Vec::new()).await.into_result(),
        }
    }

    /// Like [`sync`](Self::sync), but says how each child went, so that one bad child does not cost
    /// the status.
    pub async fn sync_each(&self, desired: impl IntoIterator<Item = K>) -> SyncReport<K> {
        let (named, rejected) = self.name_each(desired);
        let report = self.sync_named(named, rejected).await;
        if let Backend::Cluster(client) = &self.backend {
            report.note_for_plan(&client.context);
        }
        report
    }

    /// Sets aside the children that have no name, or an earlier one's.
    fn name_each(&self, desired: impl IntoIterator<Item = K>) -> (Vec<(ObjectName, K)>, Failures) {
        let (mut named, mut rejected, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for child in desired {
            let name = self.backend.locate(ObjectName::of(&child));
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

    async fn sync_named(&self, desired: Vec<(ObjectName, K)>, failed: Failures) -> SyncReport<K> {
        let names: HashSet<_> = desired.iter().map(|(name, _)| name.clone()).collect();
        Box::pin(self.backend.prepare_sync(&names, &self.policy)).await;
        let applies =
            stream::iter(desired).map(|(name, child)| async { (name, self.apply(child).await) });
        let mut report = SyncReport { applied: Vec::new(), failed };
        for (name, applied) in applies.buffered(AT_ONCE).collect::<Vec<_>>().await {
            match applied {
                Ok(child) => report.applied.push(child),
                Err(error) => report.failed.push((name, error)),
            }
        }
        report.failed.extend(self.backend.prune(&names, &self.policy).await);
        report
    }
}

impl<K> Clone for Children<K> {
    fn clone(&self) -> Self {
        Self { backend: self.backend.clone(), policy: self.policy.clone(), kind: PhantomData }
    }
}

impl<K> Default for Children<K> {
    fn default() -> Self {
        Self {
            backend: Backend::Memory(InMemory::default()),
            policy: ChildPolicy::default(),
            kind: PhantomData,
        }
    }
}

/// For a unit test: children that exist already. Their status outlasts an `apply`.
///
/// # Panics
/// If a child does not serialize.
impl<K: Resource<DynamicType = ()> + Serialize> FromIterator<K> for Children<K> {
    fn from_iter<I: IntoIterator<Item = K>>(children: I) -> Self {
        let memory = InMemory::default();
        for child in children {
            let given = serialize(&child).expect("a child for a unit test must serialize");
            let whole = Object::decode(&given.json);
            let desired = request::parse(&given.json, &given.resource);
            memory.seed(whole.value(), &desired.expect("a child for a unit test must be valid"));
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
        Ok(Self { backend: Backend::Cluster(ChildClient::of::<K>(context)?), ..Self::default() })
    }
}
