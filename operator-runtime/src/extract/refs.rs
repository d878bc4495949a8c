//! The [`Refs`] extractor: reads other objects by name, and wakes the handler when they change.
//!
//! The first read of an object is a request. The reply stays in memory while a handler depends on
//! the object, and a watch of the kind's metadata says when the reply is out of date. A handler is
//! registered as a reader before it reads, so each change is either in what it reads or wakes it
//! afterwards. The readers that want an object at the same time share one request.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use kube::Resource;
use operator_core::{
    client::garbled,
    failure::{self, Failure},
    json::raw::RawObject,
    object::Object,
    planner::Related,
    resource::{ResourceId, Version},
};
use serde::Serialize;

use super::{Cause, Context, Extract, Needs, ObjectName, fixture::encode_for_test};
use crate::{
    Permanent, Waiting,
    clock::LocalSeq,
    cluster::{self, Cluster, View},
    decode::{BadStatus, Decodable, decode_with},
    handler::{is_namespaced, undeclared},
    store::{Dependency, Found, Lookup, Reply, Seen, StoredObject},
};

/// The most objects that one run of a handler may read.
const MOST_IN_ONE_RUN: usize = 10_000;
/// How often a reconciler is retried while an object that it requires is missing. The watch wakes
/// the reconciler when the object appears, so this is only a safety net.
const RECONCILER_POLL_INTERVAL: Duration = Duration::from_secs(600);

/// Reads single objects of a kind by name, and wakes the handler when one of them changes, appears
/// or goes.
///
/// After such a change, a reconciler runs again. Any other handler is tried again at once if it is
/// waiting or has failed. Only the objects that handlers refer to stay in memory.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::{ConfigMap, Secret};
/// #[on::reconcile(labels = "needs-token")]
/// async fn connect(map: &ConfigMap, secrets: Refs<Secret>, edit: Edit) -> Result<()> {
///     let token = secrets.require(map.name_any()).await?;
///     edit.annotation("example.com/token-version", token.resource_version().unwrap_or_default());
///     Ok(())
/// }
///
/// // In a unit test:
/// let secrets: Refs<Secret> = [Secret::default()].into_iter().collect();
/// ```
pub struct Refs<K> {
    source: Source,
    kind: PhantomData<fn() -> K>,
}

/// Where the objects come from.
#[derive(Clone)]
enum Source {
    Cluster(Context),
    /// The name and the JSON of each object that a unit test has given.
    Fixed(Arc<[(ObjectName, Vec<u8>)]>),
}

impl<K: Resource<DynamicType = ()> + Decodable> Refs<K> {
    /// The object of this name. If its kind is namespaced, it is looked up in the namespace of the
    /// handler's object.
    ///
    /// # Errors
    /// If the server refuses, the name is not valid, or the object does not decode.
    pub async fn get(&self, name: impl AsRef<str>) -> Result<Option<K>> {
        let name = self.resolve(ObjectName::new(name.as_ref()))?;
        self.find(&name).await
    }

    /// The object of this name in a namespace.
    ///
    /// Do not use it with an unchecked namespace from a spec: whoever writes the spec could then
    /// make the operator read any object that its RBAC allows.
    ///
    /// # Errors
    /// As [`get`](Self::get), and if the operator does not watch that namespace.
    pub async fn get_in(
        &self,
        namespace: impl AsRef<str>,
        name: impl AsRef<str>,
    ) -> Result<Option<K>> {
        let name = self.resolve(ObjectName::new(name.as_ref()).within(namespace.as_ref()))?;
        self.find(&name).await
    }

    /// Like [`get`](Self::get), for an object that must exist.
    ///
    /// # Errors
    /// [`Waiting`] while the object does not exist.
    pub async fn require(&self, name: impl AsRef<str>) -> Result<K> {
        self.require_named(ObjectName::new(name.as_ref())).await
    }

    /// Like [`get_in`](Self::get_in), for an object that must exist.
    ///
    /// # Errors
    /// [`Waiting`] while the object does not exist.
    pub async fn require_in(&self, namespace: impl AsRef<str>, name: impl AsRef<str>) -> Result<K> {
        self.require_named(ObjectName::new(name.as_ref()).within(namespace.as_ref())).await
    }

    /// Reads the object, and returns the error [`Waiting`] if it does not exist.
    async fn require_named(&self, name: ObjectName) -> Result<K> {
        let name = self.resolve(name)?;
        if let Some(object) = self.find(&name).await? {
            return Ok(object);
        }
        let problem = format!("{} does not exist", Self::describe(&name));
        let mut waiting = Waiting::new(problem.clone());
        if let Source::Cluster(context) = &self.source {
            match context.call.run.cause {
                Cause::Reconcile => waiting = waiting.after(RECONCILER_POLL_INTERVAL),
                Cause::Delete => warn_of_blocked_deletion(context, &problem),
                _ => {}
            }
        }
        Err(waiting.into())
    }

    /// Gives `name` the namespace in which it is looked up, and checks that the name is valid.
    fn resolve(&self, mut name: ObjectName) -> Result<ObjectName> {
        let id = ResourceId::of::<K>();
        if !is_namespaced::<K>() {
            name.namespace = None;
        } else if name.namespace().is_none()
            && let Source::Cluster(context) = &self.source
        {
            let Some(namespace) = context.subject().and_then(Object::namespace) else {
                bail!(Permanent::new(format!(
                    "{id} are namespaced, and this handler has no namespace; use `get_in` or \
                     `require_in`"
                )));
            };
            name = name.within(namespace);
        }
        name.check(&id)?;
        Ok(name)
    }

    /// Reads the object. `name` must come from [`resolve`](Self::resolve).
    async fn find(&self, name: &ObjectName) -> Result<Option<K>> {
        self.read_and_decode(name)
            .await
            .with_context(|| format!("cannot read {}", Self::describe(name)))
    }

    async fn read_and_decode(&self, name: &ObjectName) -> Result<Option<K>> {
        let decoded = match &self.source {
            Source::Cluster(context) => {
                let id = ResourceId::of::<K>();
                let json = Box::pin(read(context, &id, name)).await?;
                // If the object is absent because its CRD is missing, `Children::sync` must not
                // prune.
                if json.is_none()
                    && let Some(omissions) = context.omissions().upgrade()
                    && let Some(watch) = context.cluster()?.view(&id, View::References)
                {
                    omissions.note_read::<Self>(watch.omission_if_missing());
                }
                json.map(|json| decode_with(&json, BadStatus::LeaveOut))
            }
            Source::Fixed(objects) => objects
                .iter()
                .find(|(given, _)| given.name() == name.name() && given.is_in(name.namespace()))
                .map(|(_, json)| decode_with(json, BadStatus::LeaveOut)),
        };
        let Some(decoded) = decoded else { return Ok(None) };
        let decoded = decoded.map_err(anyhow::Error::msg)?;
        // If part of the object's status did not decode, `Children::sync` must not prune.
        if let Source::Cluster(context) = &self.source
            && let Some(omissions) = context.omissions().upgrade()
        {
            let left_out = if decoded.is_partial { Some(Self::describe(name)) } else { None };
            omissions.note_read::<Self>(left_out.map(|name| format!("{name} does not decode")));
        }
        Ok(Some(decoded.object))
    }

    /// The object as messages name it. A type that does not know its kind is named by its resource.
    fn describe(name: &ObjectName) -> Related {
        let mut kind = K::kind(&());
        if kind.is_empty() {
            kind = ResourceId::of::<K>().to_string().into();
        }
        Related::new(&kind, name.namespace(), name.name())
    }
}

/// Warns that a delete handler waits for a missing object, which `problem` names.
///
/// When a namespace is deleted, a Secret can go before the object whose delete handler needs it.
/// Nothing can be created in a terminating namespace, so that wait would never end by itself.
fn warn_of_blocked_deletion(context: &Context, problem: &str) {
    let Some(object) = context.subject() else { return };
    // The previous attempt has given this warning, if it waited for the same object.
    let has_warned =
        context.call.run.last_error.as_ref().is_some_and(|last| last.contains(problem));
    if has_warned || !object.is_deleting() {
        return;
    }
    let kind = object.kind().unwrap_or_default().to_lowercase();
    let mut target = format!("{kind}/{}", object.name());
    if let Some(namespace) = object.namespace() {
        target += &format!(" -n {namespace}");
    }
    let message = format!(
        "the deletion waits, since {problem}. Create that object again, unless its namespace is \
         being deleted; or run `uninstall {target}` to skip the delete handlers; or have the \
         handler use `get`, and go on without that object"
    );
    context.warn("DeletionBlocked", &message);
}

/// The JSON of an object, or `None` if there is no such object. The JSON comes from memory if the
/// object was read before, and a working watch has reported no change since. Otherwise it comes
/// from the server.
async fn read(context: &Context, id: &ResourceId, name: &ObjectName) -> Result<Option<Arc<[u8]>>> {
    let cluster = context.cluster()?;
    // There is no watch if none of the handlers that read this kind can be woken.
    let watch = cluster.view(id, View::References);
    // Register the reader before checking that the operator works in that namespace. If the
    // namespace is added later, the handler is then woken.
    let dependency = match watch {
        Some(watch) => register_reader(context, watch, name)?,
        None => None,
    };
    cluster.require_in_scope(name.namespace())?;

    let was_read_before =
        dependency.as_ref().is_some_and(|dependency| dependency.known().is_some());
    let is_watch_live =
        watch.is_some_and(|watch| cluster.health.is_live(&watch.label, name.namespace()));
    let path = id.object_path(name.namespace(), name.name());
    let request = get(cluster.clone(), path);
    // Other readers can join a request only while some reader holds its future. This variable holds
    // the future until `keep` below has saved the answer. Otherwise a reader that came in between
    // would send a second request.
    let shared_request;
    let reply = match &dependency {
        Some(dependency) if is_watch_live => match dependency.look_up(request) {
            Lookup::Known(found) => return Ok(json_for_handler(context, id, found)),
            Lookup::Requested(request) => {
                shared_request = request;
                shared_request.clone().await
            }
        },
        _ => request.await,
    };
    let mut found = match reply.object {
        Ok(object) => Some(object),
        Err(failure) => match failure.cause() {
            failure::Cause::Gone => None,
            // A kind whose CRD is not installed shows no objects.
            failure::Cause::NotServed if watch.is_some_and(cluster::Resource::is_absent) => {
                return Ok(None);
            }
            failure::Cause::NotServed => {
                bail!(Waiting::new(format!("{id} is not served as {}", id.version)))
            }
            _ => return Err(failure.into()),
        },
    };
    // Wake the object's other readers if this reply shows a change. While the watch is down, they
    // have no other way to learn of the change.
    if was_read_before && let Some(watch) = watch {
        let seen = found.as_ref().map_or(Seen::NotListed, |object| Seen::Listed(object.version));
        cluster.tell_readers(watch, &name.key(), seen);
    }
    if let Some(dependency) = dependency {
        found = dependency.keep(found, reply.asked);
    }
    Ok(json_for_handler(context, id, found))
}

/// Gets one object from the server. Nothing is sent until the future is polled.
async fn get(cluster: Arc<Cluster>, path: String) -> Reply {
    let asked = LocalSeq::now();
    let object = cluster.api.get(&path).await.and_then(|body| to_stored(&body));
    Reply { asked, object }
}

/// The JSON of the object that a read has found. The object's secret values are noted before the
/// handler gets them.
fn json_for_handler(context: &Context, id: &ResourceId, found: Found) -> Option<Arc<[u8]>> {
    let json = found?.json.text();
    let secrecy = context.call.readable.secret_kinds.of(id);
    if !secrecy.is_empty() {
        context.secrets().note_reference(&secrecy, &json);
    }
    Some(json)
}

/// Registers the handler as a reader of the object `name`. Returns `None` if a change of that
/// object could not make the handler run again, as for a webhook.
fn register_reader(
    context: &Context,
    watch: &cluster::Resource,
    name: &ObjectName,
) -> Result<Option<Arc<Dependency>>> {
    let Some(scope) = &context.call.scope else { return Ok(None) };
    let Some(dependencies) = &scope.dependencies else { return Ok(None) };
    let key = (watch.index, name.key());
    let mut read_so_far = dependencies.current.lock();
    ensure!(
        read_so_far.len() < MOST_IN_ONE_RUN || read_so_far.contains_key(&key),
        "one run cannot refer to more than {MOST_IN_ONE_RUN} objects; use a `Cache`"
    );
    let dependency = read_so_far.entry(key).or_insert_with_key(|(_, object_key)| {
        Arc::new(watch.references.depend(object_key, &scope.entry, context.call.run.handler))
    });
    Ok(Some(dependency.clone()))
}

/// The reply to a get, in the form in which it stays in memory.
fn to_stored(reply: &[u8]) -> Result<StoredObject, Failure> {
    let raw = RawObject::parse(reply).ok_or_else(garbled)?;
    let json = raw.compact(&raw.text("apiVersion"), &raw.text("kind")).into();
    Ok(StoredObject { json, version: Version::parse(&raw.meta("resourceVersion")) })
}

impl<K> Clone for Refs<K> {
    fn clone(&self) -> Self {
        Self { source: self.source.clone(), kind: PhantomData }
    }
}

impl<K> Default for Refs<K> {
    fn default() -> Self {
        Self { source: Source::Fixed(Arc::default()), kind: PhantomData }
    }
}

/// For a unit test: a `Refs` that has the given objects. `get` and `require` find these objects in
/// any namespace.
impl<K: Resource + Serialize> FromIterator<K> for Refs<K> {
    fn from_iter<I: IntoIterator<Item = K>>(objects: I) -> Self {
        let objects = objects.into_iter().filter_map(encode_for_test).collect();
        Self { source: Source::Fixed(objects), kind: PhantomData }
    }
}

impl<K: Resource<DynamicType = ()> + 'static> Extract for Refs<K> {
    fn declare(needs: &mut Needs) {
        let id = needs.resource::<K>(&());
        needs.references.push(id);
    }

    fn extract(context: &Context) -> Result<Self> {
        let id = ResourceId::of::<K>();
        ensure!(context.call.readable.references.contains(&id), undeclared("Refs"));
        Ok(Self { source: Source::Cluster(context.clone()), kind: PhantomData })
    }
}
