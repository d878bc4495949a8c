//! Reads and writes one parent's children of one kind, and keeps the store in step with the
//! replies.

use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail};
use bytes::Bytes;
use operator_core::{
    children::{self, Parent, fields},
    client::{Verb, garbled},
    events::{Note, Subject},
    failure::{Cause, Failure},
    json::{self, raw::RawObject},
    object::Object,
    planner::HandlerKind,
    redact::one_line,
    stored::mark::{self, Mark},
};
use serde_json::Value;

use crate::{
    Permanent,
    clock::LocalSeq,
    cluster::{Cluster, Resource},
    handler::{Checkpoint, Context, ObjectScope},
    object_name::ObjectName,
    store::{
        self, ChildChange, ChildState, NewChildren, Observation, Priority, ResourceIndex,
        StoreEntry, Via,
    },
};

#[derive(Clone)]
pub(super) struct ChildClient {
    context: Context,
    pub(super) cluster: Arc<Cluster>,
    pub(super) scope: ObjectScope,
    resource: ResourceIndex,
}

/// An object of the children's kind, whoever's it is.
pub(super) struct ExistingObject {
    pub(super) object: Object,
    /// As JSON, since they are long and seldom read.
    managers: Option<Box<str>>,
    /// It comes from the server, not from the store.
    pub(super) is_fresh: bool,
}

impl ExistingObject {
    /// Its `managedFields`. From the store, these are only those of other managers.
    pub(super) fn managers(&self) -> Vec<Value> {
        if let Some(Value::Array(entries)) = self.managers.as_deref().and_then(json::parse) {
            entries
        } else {
            Vec::new()
        }
    }
}

pub(super) fn name_of(child: &Object) -> ObjectName {
    ObjectName { namespace: child.namespace().map(str::to_owned), name: child.name().into() }
}

impl ChildClient {
    pub(super) fn new(context: &Context, resource: ResourceIndex) -> Result<Self> {
        let (cluster, scope) = (context.cluster()?.clone(), context.scope()?.0.clone());
        Ok(Self { context: context.clone(), cluster, scope, resource })
    }

    pub(super) fn kind(&self) -> &Resource {
        &self.cluster.resources[self.resource]
    }

    pub(super) fn parents(&self) -> &Resource {
        &self.cluster.resources[self.scope.entry.resource]
    }

    pub(super) fn handler(&self) -> &str {
        &self.parents().rules.handlers[self.context.0.run.handler].name
    }

    /// Whether the parent has a handler of this name and of such a kind.
    pub(super) fn has_handler(&self, name: &str, is_kind: fn(&HandlerKind) -> bool) -> bool {
        self.parents()
            .rules
            .handlers
            .iter()
            .any(|handler| *handler.name == *name && is_kind(&handler.kind))
    }

    /// Asks core about the parent, as its record now stands.
    pub(super) fn parent<T>(&self, ask: impl FnOnce(Parent<'_>) -> T) -> T {
        let record = self
            .scope
            .child_record
            .as_ref()
            .map(|record| record.lock().clone())
            .unwrap_or_default();
        ask(Parent {
            object: &self.scope.object,
            resource: &self.parents().id.to_string(),
            key: &self.scope.entry.key,
            record: &record,
            operator: &self.cluster.name,
        })
    }

    /// Notes a child that the handler is handed, or hands over, so that its secret values are
    /// scrubbed.
    pub(super) fn note_secrets(&self, json: &[u8]) {
        self.context.note_secrets(&self.kind().rules.secrecy, json);
    }

    /// A mark for the child with this `namespace/name`.
    pub(super) fn new_mark(&self, handler: &str, child: String) -> Mark {
        let served = self.kind().served();
        let kind = served.map(|served| mark::qualified_kind(&served.api_version, &served.kind));
        Mark { kind, ..self.parent(|parent| parent.mark(handler, child)) }
    }

    /// Whether another controller has copied the mark of one of this parent's children to `child`.
    pub(super) fn has_copied_mark(&self, child: &ExistingObject) -> bool {
        self.mark_on(&child.object).is_some_and(|mark| {
            mark.uid == self.scope.object.uid()
                && mark::is_copied(&mark, &child.managers(), &self.cluster.name)
        })
    }

    pub(super) fn mark_on(&self, child: &Object) -> Option<Mark> {
        Mark::on(child, &self.cluster.name)
    }

    pub(super) fn describe(&self, name: &ObjectName) -> String {
        self.kind().related(&name.key()).to_string()
    }

    pub(super) fn path(&self, name: &ObjectName) -> String {
        self.kind().id.object_path(name.namespace(), name.name())
    }

    pub(super) fn list(&self) -> Vec<Object> {
        let entries = self.kind().store.children_of(self.scope.object.uid());
        let stored = entries.iter().filter_map(|entry| undeleted(entry));
        let stored = stored.filter(|child| {
            self.stored(&name_of(child)).is_some_and(|live| !self.has_copied_mark(&live))
        });
        self.parent(|parent| {
            stored.filter(|child| parent.has(child) && !child.is_deleting()).collect()
        })
    }

    /// The one of [`list`](Self::list) with this name.
    pub(super) fn get(&self, name: &ObjectName) -> Option<ExistingObject> {
        let is_listed = |child: &Object| {
            !child.is_deleting()
                && self.with_state(child, |_| ()).is_some()
                && self.parent(|parent| parent.has(child))
        };
        self.stored(name).filter(|child| is_listed(&child.object) && !self.has_copied_mark(child))
    }

    /// Fills in the parent's namespace, or takes the namespace out for a cluster-scoped kind.
    pub(super) fn locate(&self, mut name: ObjectName) -> Result<ObjectName> {
        let id = &self.kind().id;
        name.namespace.take_if(|namespace| namespace.is_empty());
        name.check(id)?;
        let served =
            self.kind().served().ok_or_else(|| anyhow!("{id} is not served; install its CRD"))?;
        if !served.namespaced {
            return Ok(ObjectName::new(name.name));
        }
        let Some(namespace) = name.namespace().or(self.scope.object.namespace()).map(str::to_owned)
        else {
            bail!(Permanent::new(format!(
                "{id} are namespaced and the parent is not; give the child a namespace"
            )));
        };
        self.cluster
            .require_in_scope(Some(&namespace))
            .with_context(|| format!("a child in {namespace} cannot be owned"))?;
        Ok(name.within(namespace))
    }

    /// Stores in the parent's record that it has children in these namespaces, before any is made
    /// there.
    pub(super) async fn record_namespaces(
        &self,
        namespaces: &[Option<&str>],
        keep: bool,
    ) -> Result<()> {
        let parent = &self.scope.object;
        let others: Vec<_> =
            namespaces.iter().filter(|namespace| **namespace != parent.namespace()).collect();
        if others.is_empty() {
            return Ok(());
        }
        let sweep = !keep && others.iter().any(|namespace| !children::can_own(parent, **namespace));
        let namespaces =
            others.iter().map(|namespace| namespace.unwrap_or_default().to_owned()).collect();
        let recorded =
            self.context.checkpoint(Checkpoint::Children(NewChildren { namespaces, sweep })).await;
        recorded.context("its namespace must first be in the parent's record")
    }

    /// Asks the server, since the parent's watch may lag behind the child's.
    pub(super) async fn parent_is_deleting(&self) -> Result<bool, Failure> {
        let parent = &self.scope.object;
        let live = self
            .cluster
            .api
            .get_optional(&self.parents().id.object_path(parent.namespace(), parent.name()))
            .await?;
        Ok(live
            .map(Object::from)
            .is_none_or(|live| live.is_deleting() || live.uid() != parent.uid()))
    }

    pub(super) fn stored(&self, name: &ObjectName) -> Option<ExistingObject> {
        let object = undeleted(&*self.kind().store.get(&name.key())?)?;
        let managers = self.with_state(&object, |state| state.meta.other_managers.clone());
        Some(ExistingObject { object, managers: managers.flatten(), is_fresh: false })
    }

    pub(super) fn with_state<T>(
        &self,
        child: &Object,
        change: impl FnOnce(&mut ChildState) -> T,
    ) -> Option<T> {
        let entry = self.kind().store.get(&store::key(child.namespace(), child.name()))?;
        entry.with_tracked(child.uid(), |tracked| tracked.child.as_deref_mut().map(change))?
    }

    pub(super) async fn read(&self, name: &ObjectName) -> Result<Option<ExistingObject>, Failure> {
        match self.cluster.api.get(&self.path(name)).await {
            Err(failure) if *failure.cause() == Cause::Gone => Ok(None),
            reply => Ok(Some(self.parse(&RawObject::parse(&reply?).ok_or_else(garbled)?))),
        }
    }

    pub(super) fn parse(&self, raw: &RawObject<'_>) -> ExistingObject {
        let object = Object::parse(&self.kind().compact(raw));
        ExistingObject {
            object,
            managers: raw.meta_json("managedFields").map(Into::into),
            is_fresh: true,
        }
    }

    /// The `managedFields` entries of those who may have changed what we apply.
    pub(super) fn other_managers(&self, child: &ExistingObject) -> Vec<Value> {
        let is_other = |entry: &&Value| {
            entry["subresource"] != "status" && !fields::is_our_apply(entry, &self.cluster.name)
        };
        child.managers().iter().filter(is_other).cloned().collect()
    }

    pub(super) async fn send(
        &self,
        verb: Verb,
        path: &str,
        body: &Value,
    ) -> Result<Bytes, Failure> {
        let sent = self.send_once(verb, path, body).await;
        let Some(lacks_permission) = sent.as_ref().err().and_then(Failure::refuses_blocking) else {
            return sent;
        };
        if lacks_permission {
            let parents = &self.parents().id;
            return Err(Failure::new(
                Cause::Rbac,
                format!(
                    "the owner reference has blockOwnerDeletion, for which this cluster asks \
                     `update` on {parents}/finalizers"
                ),
            ));
        }
        // For half a minute after a CRD is installed, admission does not know the parent's kind,
        // and refuses `blockOwnerDeletion` from anybody.
        let mut body = body.clone();
        if !children::unblock_owner_deletion(&mut body) {
            return sent;
        }
        self.send_once(verb, path, &body).await
    }

    /// Checks the Lease and the scope first: a handler may have blocked until one was lost, or
    /// moved its `Children` to another task.
    async fn send_once(&self, verb: Verb, path: &str, body: &Value) -> Result<Bytes, Failure> {
        if !self.scope.lease.is_held() || !self.cluster.is_in_scope(self.scope.entry.namespace()) {
            return Err(Failure::new(
                Cause::Unavailable,
                "this replica no longer handles the parent",
            ));
        }
        if let Some(misuse) = self.context.0.misuse.get() {
            return Err(Failure::new(Cause::Invalid, misuse));
        }
        self.cluster.api.write(verb, path, body).await
    }

    /// Fails the attempt, and stops its writes of children: the handler has been told that a child
    /// does not exist, and could otherwise make a second one.
    pub(super) fn note_misuse(&self, misuse: &Permanent) {
        self.context.0.misuse.get_or_init(|| misuse.to_string());
    }

    /// Writes, and puts the reply in the store, so that `list` need not wait for the watch.
    pub(super) async fn write(
        &self,
        verb: Verb,
        path: &str,
        body: &Value,
        before: Option<&Object>,
    ) -> Result<ExistingObject, Failure> {
        let (asked, kind) = (LocalSeq::now(), self.kind());
        let reply = self.send(verb, path, body).await?;
        let raw = RawObject::parse(&reply).ok_or_else(garbled)?;
        let live = self.parse(&raw);
        let child = &live.object;
        if before.map(Object::version) != Some(child.version()) {
            self.note_own(ChildChange::Written(child.version()));
        }
        let observation = Observation {
            key: &store::key(child.namespace(), child.name()),
            uid: child.uid(),
            version: child.version(),
            deleting: child.is_deleting(),
            cascade: None,
            child: kind.child_meta(child, &raw),
            via: Via::Reply { asked },
            lease: None,
        };
        let delta = kind.store.observe(&observation, || kind.compact(&raw).into());
        if let Some(delta) = delta.filter(|_| kind.is_handled()) {
            self.cluster.queue.wake(&delta.entry, Priority::Live);
        }
        Ok(live)
    }

    /// Patches the metadata of exactly this state of a child.
    pub(super) async fn amend(
        &self,
        child: &Object,
        mut metadata: Value,
    ) -> Result<ExistingObject, Failure> {
        metadata["uid"] = child.uid().into();
        metadata["resourceVersion"] = child.resource_version().into();
        let body = operator_core::json::patch::under("metadata", metadata);
        self.write(Verb::AMEND, &self.path(&name_of(child)), &body, Some(child)).await
    }

    /// Keeps the watch event for this change from triggering the reconciler that made it.
    pub(super) fn note_own(&self, change: ChildChange) {
        if let Some(own_writes) = &self.scope.own_writes {
            own_writes.note(change, &self.context.0.key);
        }
    }

    /// Logs a warning, and posts it as an Event on the parent.
    pub(super) fn warn(&self, reason: &str, message: &str) {
        let message = self.context.secrets().scrub(message);
        tracing::warn!("{}", one_line(&message));
        let (subject, message) =
            (Subject::of(&self.scope.object), format!("{}: {message}", self.context.handler()));
        self.cluster.recorder.post(Note { subject, warning: true, reason: reason.into(), message });
    }
}

fn undeleted(entry: &StoreEntry) -> Option<Object> {
    let deleted = entry.lock().current.as_ref()?.child.as_ref().is_some_and(|child| child.deleted);
    entry.present().filter(|_| !deleted).map(|stored| Object::shared(&stored.json.text()))
}

/// How often a write is worked out anew, from a fresh read, because the child had changed.
pub(super) const TRIES: usize = 5;

/// Whether the child was not as we knew it.
pub(super) fn is_stale(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<Failure>()
        .is_some_and(|failure| matches!(failure.cause(), Cause::Conflict | Cause::Gone))
}

/// Whether the server could not be asked.
pub(super) fn is_outage(failure: &Failure) -> bool {
    matches!(
        failure.cause(),
        Cause::Unavailable | Cause::Throttled | Cause::Expired | Cause::Anonymous
    )
}
