//! One parent's children of one kind, in the cluster.

use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail};
use futures::{StreamExt, stream};
use operator_core::{
    children::{self, Mark},
    failure::{Cause, Failure},
    object::Object,
    patch,
    raw::RawObject,
    resource::Version,
};
use serde_json::{Value, json};

use super::AT_ONCE;
use crate::{
    Permanent, Waiting,
    client::{Verb, garbled},
    clock::LocalSeq,
    cluster::{Cluster, Resource},
    extract::Context,
    handler::{Checkpoint, ObjectScope},
    store::{self, Observation, Priority, ResourceIndex, StoreEntry, Via},
};

/// No stored object has this version, and an apply that creates ignores it. So an apply with it
/// makes a new object or conflicts, and never takes over somebody else's.
const CREATE_ONLY: &str = "1";

#[derive(Clone)]
pub(super) struct ChildClient {
    context: Context,
    cluster: Arc<Cluster>,
    parent: ObjectScope,
    resource: ResourceIndex,
}

impl ChildClient {
    pub(super) fn new(context: &Context, resource: ResourceIndex) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            cluster: context.cluster()?.clone(),
            parent: context.scope()?.0.clone(),
            resource,
        })
    }

    fn kind(&self) -> &Resource {
        &self.cluster.resources[self.resource]
    }

    fn parents(&self) -> &Resource {
        &self.cluster.resources[self.parent.entry.resource]
    }

    fn handler(&self) -> &str {
        &self.parents().rules.handlers[self.context.0.run.handler].name
    }

    fn is_ours(&self, child: &Object) -> bool {
        children::belongs_to(child, self.parent.object.uid(), &self.cluster.name)
    }

    fn has_stale_owner(&self, child: &Object) -> bool {
        let names_our_parent = |mark: Mark| {
            *mark.key == *self.parent.entry.key && mark.resource == self.parents().id.to_string()
        };
        !self.is_ours(child) && Mark::on(child, &self.cluster.name).is_some_and(names_our_parent)
    }

    fn describe(&self, namespace: Option<&str>, name: &str) -> String {
        let kind =
            self.kind().served().map_or_else(|| self.kind().id.to_string(), |served| served.kind.clone());
        format!("{kind} {}", store::key(namespace, name).trim_start_matches('/'))
    }

    pub(super) fn list(&self) -> Vec<Object> {
        let entries = self.kind().store.children_of(self.parent.object.uid());
        let stored = entries.iter().filter_map(|entry| undeleted(entry));
        stored.filter(|child| self.is_ours(child) && !child.is_deleting()).collect()
    }

    /// The namespace to create a child in, given the one in its metadata.
    pub(super) fn namespace_for(&self, namespace: Option<String>) -> Result<Option<String>> {
        let id = &self.kind().id;
        let served = self.kind().served().ok_or_else(|| anyhow!("{id} is not served; install its CRD"))?;
        if !served.namespaced {
            return Ok(None);
        }
        let namespace = namespace
            .filter(|name| !name.is_empty())
            .or_else(|| self.parent.object.namespace().map(str::to_owned));
        let Some(namespace) = namespace else {
            bail!(Permanent::new(format!(
                "{id} are namespaced and the parent is not; set the child's metadata.namespace"
            )));
        };
        let watched = &self.cluster.config.namespaces;
        if !watched.is_empty() && !watched.contains(&namespace) {
            bail!(Permanent::new(format!(
                "a child in {namespace} cannot be owned, since that namespace is not watched; add it with --namespace"
            )));
        }
        Ok(Some(namespace))
    }

    pub(super) async fn apply(&self, mut wanted: Value) -> Result<Object> {
        children::strip_server_fields(&mut wanted, self.kind().id.is_secret());
        let text = |key: &str| wanted["metadata"][key].as_str().map(str::to_owned);
        let (name, prefix) = (text("name"), text("generateName"));
        let Some(label) = name.clone().or(prefix.map(|prefix| format!("{prefix}*"))) else {
            bail!(Permanent::new("a child needs a metadata.name or a metadata.generateName"));
        };
        let namespace = self.namespace_for(text("namespace"))?;
        patch::merge(&mut wanted, &json!({"metadata": {"namespace": namespace}}));
        let (namespace, parent) = (namespace.as_deref(), &*self.parent.object);
        let mark = Mark {
            resource: self.parents().id.to_string(),
            key: self.parent.entry.key.to_string(),
            uid: parent.uid().into(),
            handler: self.handler().into(),
            child: store::key(namespace, &label),
            applied: self.parents().rules.key.salted(parent.uid()).of(Some(&wanted)),
        };
        children::set_owner(&mut wanted, &mark, parent, &self.cluster.name);
        let written = async {
            if !children::can_own(parent, namespace) {
                self.context
                    .checkpoint(Checkpoint::Sweep)
                    .await
                    .context("it can have no owner reference, so the parent needs the finalizer")?;
            }
            match name {
                Some(name) => self.apply_named(namespace, &name, wanted, &mark).await,
                None => Ok(self
                    .write(Verb::Create, &self.kind().id.collection_path(namespace), &wanted, None)
                    .await?),
            }
        };
        written.await.with_context(|| format!("cannot apply {}", self.describe(namespace, &label)))
    }

    async fn apply_named(
        &self,
        namespace: Option<&str>,
        name: &str,
        mut wanted: Value,
        mark: &Mark,
    ) -> Result<Object> {
        let path = self.kind().id.object_path(namespace, name);
        let mut known = self.stored(&mark.child);
        if let Some(child) = known.take_if(|child| self.is_right(&wanted, child, mark)) {
            return Ok(child);
        }
        // Try with the cached child first. After a conflict or a 404, read it from the server and try again.
        for fresh in [false, true] {
            if fresh || known.as_ref().is_some_and(|child| !self.is_ours(child)) {
                known = self.read(&path).await?;
            }
            let precondition = match &known {
                Some(child) if self.has_stale_owner(child) => {
                    bail!(
                        "it belongs to an earlier parent of this name; if the garbage collector does not delete it, do so yourself"
                    )
                }
                Some(child) if !self.is_ours(child) => bail!(
                    "an object of that name exists and does not belong to this parent; delete it, or choose another name"
                ),
                Some(child) if child.is_deleting() => {
                    bail!(Waiting::new("its predecessor is still being deleted"))
                }
                Some(child) => json!({"uid": child.uid(), "resourceVersion": null}),
                None => json!({"uid": null, "resourceVersion": CREATE_ONLY}),
            };
            patch::merge(&mut wanted["metadata"], &precondition);
            // Restoring the owner reference of an orphaned child would make the garbage collector delete it.
            if known.as_ref().is_some_and(|child| children::is_orphaned(child, &self.parent.object))
                && self.parent_is_deleting().await?
            {
                children::remove_owner(&mut wanted, &self.parent.object);
            }
            match self.write(Verb::Apply, &path, &wanted, known.as_ref()).await {
                Err(failure) if !fresh && matches!(failure.cause(), Cause::Conflict | Cause::Gone) => {}
                Err(failure) => return Err(failure.into()),
                Ok(child) => {
                    self.remember(&child, mark);
                    return Ok(child);
                }
            }
        }
        bail!("it keeps changing")
    }

    /// Asks the server, since the parent's watch may lag behind the child's.
    async fn parent_is_deleting(&self) -> Result<bool, Failure> {
        let parent = &self.parent.object;
        let live = self
            .cluster
            .api
            .get_optional(&self.parents().id.object_path(parent.namespace(), parent.name()))
            .await?;
        Ok(live.map(Object::from).is_none_or(|live| live.is_deleting() || live.uid() != parent.uid()))
    }

    fn stored(&self, key: &str) -> Option<Object> {
        undeleted(&*self.kind().store.get(key)?)
    }

    async fn read(&self, path: &str) -> Result<Option<Object>, Failure> {
        match self.cluster.api.get(path).await {
            Err(failure) if *failure.cause() == Cause::Gone => Ok(None),
            reply => {
                Ok(Some(Object::parse(&self.kind().compact(&RawObject::parse(&reply?).ok_or_else(garbled)?))))
            }
        }
    }

    fn is_right(&self, wanted: &Value, child: &Object, mark: &Mark) -> bool {
        let applied = self
            .kind()
            .store
            .get(&mark.child)
            .and_then(|entry| entry.with_tracked(child.uid(), |tracked| tracked.child.as_ref()?.applied))
            .flatten();
        let body = applied.filter(|(digest, _)| *digest == mark.applied).map(|(_, body)| body);
        let right = self.is_ours(child) && !child.is_deleting() && children::is_right(wanted, child, body);
        if right && body.is_none() {
            self.remember(child, mark);
        }
        right
    }

    fn remember(&self, child: &Object, mark: &Mark) {
        let applied = Some((mark.applied, children::body_fingerprint(child)));
        if let Some(entry) = self.kind().store.get(&mark.child) {
            entry.with_tracked(child.uid(), |tracked| {
                tracked.child.iter_mut().for_each(|state| state.applied = applied)
            });
        }
    }

    /// Checks the Lease first: a handler may have blocked until it was lost, or moved its `Children` to
    /// another task.
    async fn send(&self, verb: Verb, path: &str, body: &Value) -> Result<bytes::Bytes, Failure> {
        if !self.parent.lease.is_held() {
            return Err(Failure::new(Cause::Unavailable, "this replica no longer handles the parent"));
        }
        self.cluster.api.write(verb, path, body).await
    }

    /// Writes, and puts the reply in the store, so that `list` need not wait for the watch.
    async fn write(
        &self,
        verb: Verb,
        path: &str,
        body: &Value,
        before: Option<&Object>,
    ) -> Result<Object, Failure> {
        let asked = LocalSeq::now();
        let reply = self.send(verb, path, body).await?;
        let json = self.kind().compact(&RawObject::parse(&reply).ok_or_else(garbled)?);
        let child = Object::parse(&json);
        if let Some(own_writes) =
            self.parent.own_writes.as_ref().filter(|_| before.map(Object::version) != Some(child.version()))
        {
            own_writes.note(child.version(), &self.context.0.key);
        }
        let observation = Observation {
            key: &store::key(child.namespace(), child.name()),
            uid: child.uid(),
            version: Version::parse(child.resource_version()),
            deleting: child.is_deleting(),
            orphaning: false,
            parent_uid: Some(self.parent.object.uid()),
            via: Via::Reply { asked },
            lease: None,
        };
        if let Some(delta) = self
            .kind()
            .store
            .observe(&observation, || json.into())
            .filter(|_| self.kind().is_handled() && self.cluster.is_ready_for(self.kind()))
        {
            self.cluster.queue.wake(&delta.entry, Priority::Live);
        }
        Ok(child)
    }

    pub(super) async fn delete_named(&self, namespace: Option<String>, name: &str) -> Result<()> {
        let namespace = self.namespace_for(namespace)?;
        let namespace = namespace.as_deref();
        let child = match self.stored(&store::key(namespace, name)) {
            Some(child) => Some(child),
            None => self.read(&self.kind().id.object_path(namespace, name)).await?,
        };
        match child {
            Some(child) if self.is_ours(&child) => self.delete(&child).await,
            Some(_) => {
                bail!("cannot delete {}: it does not belong to this parent", self.describe(namespace, name))
            }
            None => Ok(()),
        }
    }

    async fn delete(&self, child: &Object) -> Result<()> {
        // Jobs would otherwise leave their pods behind.
        let options = json!({"preconditions": {"uid": child.uid()}, "propagationPolicy": "Background"});
        match self
            .send(Verb::Delete, &self.kind().id.object_path(child.namespace(), child.name()), &options)
            .await
        {
            Err(failure) if *failure.cause() != Cause::Gone => {
                return Err(failure).with_context(|| {
                    format!("cannot delete {}", self.describe(child.namespace(), child.name()))
                });
            }
            _ => {}
        }
        if let Some(entry) = self.kind().store.get(&store::key(child.namespace(), child.name())) {
            entry.with_tracked(child.uid(), |tracked| {
                tracked.child.iter_mut().for_each(|state| state.deleted = true)
            });
        }
        Ok(())
    }

    /// Deletes what this handler made and no longer wants. Returns the failures.
    pub(super) async fn prune(&self, is_wanted: impl Fn(&Object) -> bool) -> Vec<anyhow::Error> {
        let made_here = |child: &Object| {
            Mark::on(child, &self.cluster.name).is_some_and(|mark| mark.handler == self.handler())
        };
        self.delete_all(|child| made_here(child) && !is_wanted(child)).await
    }

    pub(super) async fn delete_all(&self, is_unwanted: impl Fn(&Object) -> bool) -> Vec<anyhow::Error> {
        let unwanted: Vec<_> = self.list().into_iter().filter(is_unwanted).collect();
        let deletions = stream::iter(unwanted).map(|child| async move { self.delete(&child).await.err() });
        deletions.buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten().collect()
    }
}

fn undeleted(entry: &StoreEntry) -> Option<Object> {
    let deleted = entry.lock().current.as_ref()?.child.as_ref().is_some_and(|child| child.deleted);
    entry.present().filter(|_| !deleted).map(|stored| Object::parse(&stored.json))
}

/// Reports several errors as one: the error that can be retried soonest.
pub(super) fn first_of(errors: Vec<anyhow::Error>) -> Result<()> {
    let count = errors.len();
    let can_wait = |error: &anyhow::Error| {
        let held = error
            .downcast_ref::<Failure>()
            .is_some_and(|failure| failure.policy() == operator_core::failure::Policy::Hold);
        (error.is::<Permanent>(), held, error.is::<Waiting>())
    };
    match errors.into_iter().min_by_key(can_wait) {
        Some(error) if count > 1 => Err(error.context(format!("{count} children failed, among them"))),
        Some(error) => Err(error),
        None => Ok(()),
    }
}
