use std::{marker::PhantomData, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use kube::Resource;
use operator_core::{
    client::garbled,
    failure::{self, Failure},
    json::raw::RawObject,
    planner::Related,
    resource::{ResourceId, Version},
};
use serde::Serialize;

use super::{Cause, Context, Extract, Needs, ObjectName};
use crate::{
    Permanent, Waiting,
    clock::LocalSeq,
    cluster::{self, View},
    decode::{Decodable, decode},
    handler::{is_namespaced, undeclared},
    store::{Dependency, Found, Seen, StoredObject},
};

const MOST_IN_ONE_RUN: usize = 10_000;
/// A reconciler is woken, and runs at start too, so it hardly needs to poll.
const RECONCILERS_POLL: Duration = Duration::from_secs(600);

/// Reads single objects of a kind by name, and wakes the handler when one of them changes, appears
/// or goes.
///
/// A reconciler runs again. Any other handler is tried again at once if it is waiting or has
/// failed. Only the objects that handlers refer to are held in memory.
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

#[derive(Clone)]
enum Source {
    Cluster(Context),
    Fixed(Arc<[(ObjectName, Arc<[u8]>)]>),
}

impl<K: Resource<DynamicType = ()> + Decodable> Refs<K> {
    /// The object of this name: beside the handler's own, if its kind is namespaced.
    ///
    /// # Errors
    /// If the server refuses, the name is not valid, or the object does not decode.
    pub async fn get(&self, name: impl AsRef<str>) -> Result<Option<K>> {
        self.find(ObjectName::new(name.as_ref())).await.map(|(found, _)| found)
    }

    /// The object of this name in a namespace.
    ///
    /// Do not use it with an unchecked namespace from a spec: whoever writes the spec could then
    /// have any object read that the operator can.
    ///
    /// # Errors
    /// As [`get`](Self::get), and if the operator does not watch that namespace.
    pub async fn get_in(
        &self,
        namespace: impl AsRef<str>,
        name: impl AsRef<str>,
    ) -> Result<Option<K>> {
        self.find(ObjectName::new(name.as_ref()).within(namespace.as_ref()))
            .await
            .map(|(found, _)| found)
    }

    /// Like [`get`](Self::get), for an object that must exist.
    ///
    /// # Errors
    /// [`Waiting`] while it does not.
    pub async fn require(&self, name: impl AsRef<str>) -> Result<K> {
        self.wait_for(ObjectName::new(name.as_ref())).await
    }

    /// Like [`get_in`](Self::get_in), for an object that must exist.
    ///
    /// # Errors
    /// [`Waiting`] while it does not.
    pub async fn require_in(&self, namespace: impl AsRef<str>, name: impl AsRef<str>) -> Result<K> {
        self.wait_for(ObjectName::new(name.as_ref()).within(namespace.as_ref())).await
    }

    async fn wait_for(&self, name: ObjectName) -> Result<K> {
        let (found, name) = self.find(name).await?;
        found.ok_or_else(|| {
            let waiting = Waiting::new(format!("{name} does not exist"));
            let is_reconciler =
                matches!(&self.source, Source::Cluster(call) if call.0.run.cause == Cause::Reconcile);
            if is_reconciler { waiting.after(RECONCILERS_POLL) } else { waiting }.into()
        })
    }

    async fn find(&self, mut name: ObjectName) -> Result<(Option<K>, Related)> {
        let id = ResourceId::of::<K>();
        let kind = Some(K::kind(&()))
            .filter(|kind| !kind.is_empty())
            .map_or_else(|| id.to_string(), Into::into);
        if !is_namespaced::<K>() {
            name.namespace = None;
        } else if let (None, Source::Cluster(context)) = (name.namespace(), &self.source) {
            let advice = || {
                Permanent::new(format!(
                    "{id} are namespaced, and this handler has no namespace; use `get_in` or \
                     `require_in`"
                ))
            };
            name =
                name.within(context.subject().and_then(|own| own.namespace()).ok_or_else(advice)?);
        }
        name.check(&id)?;
        let related = Related::new(&kind, name.namespace(), name.name());
        let json = match &self.source {
            Source::Cluster(context) => Box::pin(read(context, &id, &name)).await,
            Source::Fixed(objects) => {
                let is_it = |own: &ObjectName| {
                    own.name == name.name
                        && (name.namespace.is_none() || own.namespace == name.namespace)
                };
                Ok(objects.iter().find(|(own, _)| is_it(own)).map(|(_, json)| json.clone()))
            }
        };
        let decoded = json.and_then(|json| {
            json.map(|json| decode(&json).map_err(|why| anyhow!(why))).transpose()
        });
        Ok((decoded.with_context(|| format!("cannot read {related}"))?, related))
    }
}

async fn read(context: &Context, id: &ResourceId, name: &ObjectName) -> Result<Option<Arc<[u8]>>> {
    let cluster = context.cluster()?;
    let watch = cluster.view(id, View::References);
    // First, so that the handler is also woken if the namespace enters the scope.
    let dependency = watch.map(|watch| depend(context, watch, name)).transpose()?.flatten();
    cluster.require_in_scope(name.namespace())?;
    let known = dependency.as_ref().and_then(|dependency| dependency.known());
    let is_watched =
        watch.is_some_and(|watch| cluster.health.is_live(&watch.label, name.namespace()));
    let found = match known.clone().filter(|_| is_watched) {
        Some(found) => found,
        None => {
            let asked = LocalSeq::now();
            let found = match cluster.api.get(&id.object_path(name.namespace(), name.name())).await
            {
                Ok(reply) => stored(&reply)?,
                Err(failure) => match failure.cause() {
                    failure::Cause::Gone => None,
                    failure::Cause::NotServed
                        if watch.is_some_and(cluster::Resource::is_absent) =>
                    {
                        return Ok(None);
                    }
                    failure::Cause::NotServed => {
                        bail!(Waiting::new(format!("{id} is not served as {}", id.version)))
                    }
                    _ => return Err(failure.into()),
                },
            };
            // While the watch is down, a read is the only way to learn of a change.
            if let Some(watch) = watch.filter(|_| known.is_some()) {
                let seen =
                    found.as_ref().map_or(Seen::NotListed, |object| Seen::Listed(object.version));
                cluster.tell_readers(watch, &name.key(), seen);
            }
            dependency.map_or(found.clone(), |dependency| dependency.keep(found, asked))
        }
    };
    let json = found.map(|object| object.json.text());
    if let Some(json) = &json {
        context.note_secrets(&context.0.readable.secret_kinds.of(id), json);
    }
    Ok(json)
}

/// `None` for a call that has no object to wake.
fn depend(
    context: &Context,
    watch: &cluster::Resource,
    name: &ObjectName,
) -> Result<Option<Arc<Dependency>>> {
    let Some(scope) = &context.0.scope else { return Ok(None) };
    let Some(dependencies) = &scope.dependencies else { return Ok(None) };
    let (mut all, key) = (dependencies.current.lock(), (watch.index, name.key()));
    ensure!(
        all.len() < MOST_IN_ONE_RUN || all.contains_key(&key),
        "one run cannot refer to more than {MOST_IN_ONE_RUN} objects; use a `Cache`"
    );
    let new = |(_, key): &(_, String)| {
        watch.references.depend(key, &scope.entry, context.0.run.handler).into()
    };
    Ok(Some(all.entry(key).or_insert_with_key(new).clone()))
}

fn stored(reply: &[u8]) -> Result<Found, Failure> {
    let raw = RawObject::parse(reply).ok_or_else(garbled)?;
    let json = raw.compact(&raw.text("apiVersion"), &raw.text("kind")).into();
    Ok(Some(StoredObject { json, version: Version::parse(&raw.meta("resourceVersion")) }))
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

/// For a unit test. `get` and `require` find these in any namespace.
impl<K: Resource + Serialize> FromIterator<K> for Refs<K> {
    fn from_iter<I: IntoIterator<Item = K>>(objects: I) -> Self {
        let encode = |object: K| {
            (ObjectName::of(&object), serde_json::to_vec(&object).unwrap_or_default().into())
        };
        Self { source: Source::Fixed(objects.into_iter().map(encode).collect()), kind: PhantomData }
    }
}

impl<K: Resource<DynamicType = ()> + 'static> Extract for Refs<K> {
    fn declare(needs: &mut Needs) {
        let id = needs.resource::<K>(&());
        needs.references.push(id);
    }

    fn extract(context: &Context) -> Result<Self> {
        let id = ResourceId::of::<K>();
        ensure!(context.0.readable.references.contains(&id), undeclared("Refs"));
        Ok(Self { source: Source::Cluster(context.clone()), kind: PhantomData })
    }
}
