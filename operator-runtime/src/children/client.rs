//! Reads and writes one parent's children of one kind, and keeps the store in step with the
//! replies, so that a handler sees its own writes at once.

use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail};
use bytes::Bytes;
use operator_core::{
    backoff::fingerprint,
    children::{self, LiveChild, Parent},
    client::{Pages, Selection, Verb, garbled},
    failure::{BlockOwnerDeletionRefusal, Cause, Failure},
    json::{patch, raw::RawObject},
    object::Object,
    planner::{self, HandlerKind},
    resource::ResourceId,
    stored::{
        child_record::ChildRecord,
        mark::{self, Mark},
    },
};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    Permanent,
    clock::LocalSeq,
    cluster::{Cluster, Resource},
    handler::{Context, ObjectScope, undeclared},
    object_name::ObjectName,
    store::{
        self, ChildChange, Observation, ParentState, Priority, ResourceIndex, StoreEntry, Via,
    },
};

/// How often a write is worked out anew, from a fresh read, because the child had changed.
pub(super) const TRIES: usize = 8;

/// The children of one kind, as one call of a handler sees them.
#[derive(Clone)]
pub(crate) struct ChildClient {
    pub(crate) context: Context,
    pub(crate) cluster: Arc<Cluster>,
    /// The parent, as the handler was called with it.
    pub(crate) scope: ObjectScope,
    pub(super) parent_state: Arc<Mutex<ParentState>>,
    /// The parent's record as it was when the handler was called. `None` for a daemon, whose call
    /// goes on for good.
    pub(super) record_at_call: Option<ChildRecord>,
    /// The parent's resource, as a mark names it.
    parent_resource: Arc<str>,
    resource: ResourceIndex,
}

pub(super) fn name_of(child: &Object) -> ObjectName {
    ObjectName { namespace: child.namespace().map(str::to_owned), name: child.name().into() }
}

/// Whether a write failed because the child was not as we knew it.
pub(super) fn is_stale(failure: &Failure) -> bool {
    matches!(failure.cause(), Cause::Conflict | Cause::Gone)
}

/// Whether the server could not be asked.
pub(crate) fn is_outage(failure: &Failure) -> bool {
    matches!(
        failure.cause(),
        Cause::Unavailable | Cause::Throttled | Cause::Expired | Cause::Anonymous
    )
}

impl ChildClient {
    pub(super) fn new(context: &Context, resource: ResourceIndex) -> Result<Self> {
        let (scope, parents) = context.scope()?;
        let parent_state = scope.parent_state.clone().context("`Children` was not declared")?;
        let is_daemon = context.call.run.cause == planner::Cause::Daemon;
        let record_at_call =
            if is_daemon { None } else { Some(parent_state.lock().record.clone()) };
        Ok(Self {
            context: context.clone(),
            cluster: context.cluster()?.clone(),
            scope: scope.clone(),
            parent_state,
            record_at_call,
            parent_resource: parents.id.to_string().into(),
            resource,
        })
    }

    /// The client for the children of the type `K`, which the handler must have declared.
    pub(crate) fn of<K: kube::Resource<DynamicType = ()>>(context: &Context) -> Result<Self> {
        let (_, parents) = context.scope().map_err(|_| undeclared("Children"))?;
        match context.cluster()?.resource(&ResourceId::of::<K>()) {
            Some(kind) if parents.child_kinds.contains(&kind.index) => {
                Self::new(context, kind.index)
            }
            _ => Err(undeclared("Children")),
        }
    }

    /// A client for each kind of children that the call's object can have.
    pub(super) fn for_each_kind(context: &Context) -> Result<Vec<Self>> {
        let (_, parents) = context.scope()?;
        parents.child_kinds.iter().map(|kind| Self::new(context, *kind)).collect()
    }

    /// The children's resource.
    pub(crate) fn kind(&self) -> &Resource {
        &self.cluster.resources[self.resource]
    }

    /// The parent's resource.
    pub(crate) fn parents(&self) -> &Resource {
        &self.cluster.resources[self.scope.entry.resource]
    }

    /// The name of the handler that is running.
    pub(super) fn handler(&self) -> &str {
        &self.parents().rules.handlers[self.context.call.run.handler].name
    }

    /// Whether the parent has a handler of this name and of such a kind.
    pub(super) fn has_handler(&self, name: &str, is_kind: fn(&HandlerKind) -> bool) -> bool {
        let handlers = &self.parents().rules.handlers;
        handlers.iter().any(|handler| *handler.name == *name && is_kind(&handler.kind))
    }

    /// Asks core about the parent, as its record now stands.
    pub(super) fn parent<T>(&self, ask: impl FnOnce(Parent<'_>) -> T) -> T {
        let record = self.parent_state.lock().record.clone();
        ask(Parent {
            object: &self.scope.object,
            resource: &self.parent_resource,
            key: &self.scope.entry.key,
            record: &record,
            operator: &self.cluster.name,
        })
    }

    /// A mark for the child of this name.
    pub(super) fn new_mark(&self, handler: &str, child: &ObjectName) -> Mark {
        Mark {
            kind: self.kind_in_marks(),
            ..self.parent(|parent| parent.mark(handler, child.key()))
        }
    }

    pub(super) fn kind_in_marks(&self) -> Option<String> {
        let served = self.kind().served()?;
        Some(mark::qualified_kind(&served.api_version, &served.kind))
    }

    /// Such as `Secret shop/orders`, for messages.
    pub(crate) fn describe(&self, name: &ObjectName) -> String {
        self.kind().related(&name.key()).to_string()
    }

    pub(crate) fn path(&self, name: &ObjectName) -> String {
        self.kind().id.object_path(name.namespace(), name.name())
    }

    /// Fills in the parent's namespace, or takes the namespace out for a cluster-scoped kind.
    pub(crate) fn locate(&self, mut name: ObjectName) -> Result<ObjectName> {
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

    /// The store's entries that are linked to this parent's UID. Not all need be its children.
    pub(super) fn entries(&self) -> Vec<Arc<StoreEntry>> {
        self.kind().store.children_of(self.scope.object.uid())
    }

    /// The object in an entry, if it is some parent's child and we have not deleted it.
    pub(super) fn stored_in(&self, entry: &StoreEntry) -> Option<LiveChild> {
        let (stored, managers) = entry.undeleted_child()?;
        let object = Object::shared(&stored.json.text());
        Some(LiveChild::stored(object, managers, &self.cluster.name))
    }

    pub(super) fn stored(&self, name: &ObjectName) -> Option<LiveChild> {
        self.stored_in(&*self.kind().store.get(&name.key())?)
    }

    /// This parent's children in the store, other than those that are being deleted.
    pub(super) fn list(&self) -> Vec<LiveChild> {
        let entries = self.entries();
        let stored = entries.iter().filter_map(|entry| self.stored_in(entry));
        stored.filter(|child| self.is_listed(child)).collect()
    }

    /// The one of [`list`](Self::list) with this name.
    pub(super) fn get(&self, name: &ObjectName) -> Option<LiveChild> {
        self.stored(name).filter(|child| self.is_listed(child))
    }

    fn is_listed(&self, child: &LiveChild) -> bool {
        !child.object.is_deleting() && self.parent(|parent| parent.has(child))
    }

    /// The object of this name on the server, whoever's it is.
    pub(super) async fn read(&self, name: &ObjectName) -> Result<Option<LiveChild>, Failure> {
        match self.cluster.api.get(&self.path(name)).await {
            Ok(reply) => self.parse(&reply).map(Some),
            Err(failure) if *failure.cause() == Cause::Gone => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// The newest state of `child`; `None` if it is gone, even if another object has its name.
    pub(crate) async fn read_again(&self, child: &Object) -> Result<Option<LiveChild>, Failure> {
        let fresh = self.read(&name_of(child)).await?;
        Ok(fresh.filter(|fresh| fresh.object.uid() == child.uid()))
    }

    /// The metadata of this parent's children on the server, those that are being deleted too, in
    /// one namespace or with `None` in all.
    pub(super) async fn list_on_server(
        &self,
        namespace: Option<&str>,
    ) -> Result<Vec<LiveChild>, Failure> {
        let labels = format!("{}={}", self.cluster.name.parent_label(), self.scope.object.uid());
        let selection = Selection { labels, metadata_only: true, ..Selection::default() };
        let mut pages = Pages::new(self.kind().id.collection_path(namespace), selection);
        let mut found = Vec::new();
        while let Some(page) = pages.fetch(&self.cluster.api).await? {
            found.extend(pages.read(&page)?.iter().map(|raw| self.fresh(raw)));
        }
        found.retain(|child| self.parent(|parent| parent.has(child)));
        Ok(found)
    }

    pub(super) fn parse(&self, reply: &[u8]) -> Result<LiveChild, Failure> {
        Ok(self.fresh(&RawObject::parse(reply).ok_or_else(garbled)?))
    }

    fn fresh(&self, raw: &RawObject<'_>) -> LiveChild {
        let object = Object::parse(&self.kind().compact(raw));
        LiveChild::fresh(object, raw.meta_json("managedFields"), &self.cluster.name)
    }

    pub(super) async fn parent_is_deleting(&self) -> Result<bool, Failure> {
        Ok(self.read_parent().await?.is_none_or(|live| live.is_deleting()))
    }

    /// Whether the parent's spec is no longer the one that the handler was called with.
    pub(crate) async fn has_parent_spec_changed(&self) -> Result<bool, Failure> {
        let spec = self.scope.object.part("spec");
        Ok(self.read_parent().await?.is_none_or(|live| live.part("spec") != spec))
    }

    /// Asks the server, since the parent's watch may lag behind the child's. `None` if it is gone.
    async fn read_parent(&self) -> Result<Option<Object>, Failure> {
        let parent = &self.scope.object;
        let path = self.parents().id.object_path(parent.namespace(), parent.name());
        let live = self.cluster.api.get_optional(&path).await?.map(Object::from);
        Ok(live.filter(|live| live.uid() == parent.uid()))
    }

    /// Sends a write whose reply is not for the store, such as a dry run.
    pub(crate) async fn send(
        &self,
        verb: Verb<'_>,
        path: &str,
        body: &Value,
    ) -> Result<Bytes, Failure> {
        let sent = self.send_once(verb, path, body).await;
        let Err(failure) = &sent else { return sent };
        let Some(refusal) = failure.block_owner_deletion_refusal() else { return sent };
        if refusal == BlockOwnerDeletionRefusal::LacksPermission {
            let message = format!(
                "the owner reference has blockOwnerDeletion, for which this cluster asks `update` \
                 on {}/finalizers",
                self.parent_resource
            );
            return Err(Failure::new(Cause::Rbac, message));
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
    async fn send_once(&self, verb: Verb<'_>, path: &str, body: &Value) -> Result<Bytes, Failure> {
        if !self.scope.lease.is_held() || !self.cluster.is_in_scope(self.scope.entry.namespace()) {
            let message = "this replica no longer handles the parent";
            return Err(Failure::new(Cause::Unavailable, message));
        }
        if let Some(misuse) = self.context.call.misuse.get() {
            return Err(Failure::new(Cause::Invalid, misuse));
        }
        self.cluster.api.write(verb, path, body).await
    }

    /// Writes a child, and puts the reply in the store. `before` is the state that is written over.
    pub(super) async fn write(
        &self,
        verb: Verb<'_>,
        path: &str,
        body: &Value,
        before: Option<&Object>,
    ) -> Result<LiveChild, Failure> {
        let kind = self.kind();
        let asked = LocalSeq::now();
        let reply = self.send(verb, path, body).await?;
        let raw = RawObject::parse(&reply).ok_or_else(garbled)?;
        let live = self.fresh(&raw);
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
        let delta = kind.store.observe(&observation, || child.json());
        if let Some(delta) = delta
            && kind.is_handled()
        {
            self.cluster.queue.wake(&delta.entry, Priority::Live);
        }
        Ok(live)
    }

    /// Patches the metadata of exactly this state of a child.
    pub(super) async fn amend(
        &self,
        child: &Object,
        mut metadata: Value,
    ) -> Result<LiveChild, Failure> {
        metadata["uid"] = child.uid().into();
        metadata["resourceVersion"] = child.resource_version().into();
        let body = patch::under("metadata", metadata);
        self.write(Verb::AMEND, &self.path(&name_of(child)), &body, Some(child)).await
    }

    pub(super) async fn set_managed_fields(
        &self,
        child: &Object,
        entries: Value,
    ) -> Result<LiveChild, Failure> {
        self.amend(child, patch::under("managedFields", entries)).await
    }

    /// Keeps the watch event for this change from triggering the reconciler that made it.
    pub(super) fn note_own(&self, change: ChildChange) {
        if let Some(own_writes) = &self.scope.own_writes {
            own_writes.note(change, &self.context.call.key);
        }
    }

    /// Notes a child that the handler is handed, or hands over, so that its secret values are
    /// scrubbed.
    pub(super) fn note_secrets(&self, json: &[u8]) {
        self.context.note_secrets(&self.kind().rules.secrecy, json);
    }

    /// Fails the attempt, and stops its writes of children: the handler has been told that a child
    /// does not exist, and could otherwise make a second one.
    pub(super) fn note_misuse(&self, misuse: &Permanent) {
        self.context.call.misuse.get_or_init(|| misuse.to_string());
    }

    /// Counts in `operator_children_total`.
    pub(super) fn count(&self, action: &'static str) {
        self.cluster.metrics.count_child(&self.kind().id.to_string(), action);
    }

    /// Logs a warning, and posts it as an Event on the parent.
    pub(super) fn warn(&self, reason: &'static str, message: &str) {
        self.context.warn(reason, message);
    }

    /// Like [`warn`](Self::warn), for what each run of the handler would find again.
    pub(crate) fn warn_once(&self, reason: &'static str, message: &str) {
        let is_new = self.parent_state.lock().note_warning(fingerprint((reason, message)));
        if is_new {
            self.warn(reason, message);
        }
    }
}
