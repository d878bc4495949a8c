//! One watched resource: why it is watched, and its objects.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use operator_core::{
    children::ParentLink,
    object::Object,
    plan::{Filter, Kind, Related, Rules},
    raw::RawObject,
    resource::{ResourceId, Served},
    selector::Selector,
};
use parking_lot::RwLock;
use serde_json::Value;

use crate::{
    client::{Api, Discovered, discover},
    clock::LocalSeq,
    ownership::Ownership,
    store::{ChildMeta, Limiter, ResourceIndex, Store, StoreOptions},
};

/// What the handlers need from a resource. It does not depend on the cluster.
#[derive(Clone)]
pub(crate) struct ResourceSpec {
    pub(crate) index: ResourceIndex,
    pub(crate) id: ResourceId,
    pub(crate) rules: Rules,
    /// The filters of its `on::index` functions.
    pub(crate) index_filters: Vec<Filter>,
    /// Resources that must have synced before a handler of this one runs.
    pub(crate) depends_on: Vec<ResourceIndex>,
    /// Resources that its handlers make children of.
    pub(crate) child_kinds: Vec<ResourceIndex>,
    /// Every object is needed, for a `Cache` or a `watches(..)`.
    pub(crate) cached: bool,
    /// The resources whose handlers make children of this kind.
    pub(crate) parents: Vec<ResourceId>,
    /// Objects that such a parent controls are children even without marks.
    pub(crate) adopts_children: bool,
    /// The operator works without it.
    pub(crate) optional: bool,
}

pub(crate) struct Resource {
    spec: ResourceSpec,
    /// The label selector that is sent to the server.
    selector: Selector,
    pub(crate) store: Store,
    /// By `HandlerIndex`.
    pub(crate) limiters: Vec<Option<Arc<Limiter>>>,
    served: RwLock<Option<Arc<Served>>>,
    /// When the last list of all its namespaces was requested, or its CRD was found missing.
    listed: RwLock<Option<LocalSeq>>,
    /// Discovery has stopped naming it, or never has, and it has not been listed since.
    is_missing: AtomicBool,
    /// The server has refused `blockOwnerDeletion` on references to its objects.
    pub(crate) cannot_block_deletion: AtomicBool,
}

impl Deref for Resource {
    type Target = ResourceSpec;

    fn deref(&self) -> &ResourceSpec {
        &self.spec
    }
}

impl ResourceSpec {
    fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.rules.filters().chain(&self.index_filters)
    }

    /// The narrowest label selector that hides no object that we need.
    pub(crate) fn server_selector(&self) -> Selector {
        if self.cached || self.rules.follows_unmatched_objects() {
            Selector::default()
        } else if !self.is_child_kind() {
            Selector::common(self.filters().map(|filter| &filter.labels))
        } else if self.filters().next().is_none() && !self.adopts_children {
            self.rules.operator.parent_label().parse().unwrap_or_default()
        } else {
            Selector::default()
        }
    }

    pub(crate) fn is_child_kind(&self) -> bool {
        !self.parents.is_empty()
    }

    /// Whether an object has our label or our mark, or could be adopted.
    pub(crate) fn may_be_child(&self, object: &RawObject<'_>) -> bool {
        let operator = &self.rules.operator;
        let is_parent = |owner: &Value| {
            let group = owner["apiVersion"]
                .as_str()
                .and_then(|whole| whole.split_once('/'))
                .map_or("", |(group, _)| group);
            owner["controller"] == true && self.parents.iter().any(|parents| parents.group == group)
        };
        let owners =
            || object.meta_json("ownerReferences").and_then(operator_core::json::parse).unwrap_or_default();
        self.is_child_kind()
            && (object.strings("labels").get(operator.parent_label()).is_some()
                || object.strings("annotations").get(operator.mark()).is_some()
                || (self.adopts_children
                    && owners().as_array().is_some_and(|owners| owners.iter().any(is_parent))))
    }

    /// `raw` is `child` as the server sent it.
    pub(crate) fn child_meta(&self, child: &Object, raw: &RawObject<'_>) -> Option<ChildMeta> {
        let operator = &self.rules.operator;
        let parent = ParentLink::of(child, operator)?;
        Some(ChildMeta { parent, other_managers: raw.other_managers(operator.as_str()).map(Into::into) })
    }

    pub(crate) fn has_handler(&self, is_kind: impl Fn(&Kind) -> bool) -> bool {
        self.rules.handlers.iter().any(|handler| is_kind(&handler.kind))
    }

    pub(crate) fn is_handled(&self) -> bool {
        !self.rules.handlers.is_empty()
    }

    /// Whether a replica that takes a Lease must relist it, to see everything the previous holder wrote.
    pub(crate) fn relists_on_takeover(&self) -> bool {
        self.is_handled() || self.is_child_kind()
    }

    /// Whether this replica needs an object, given its shard and that of its parent.
    pub(crate) fn is_needed(&self, ownership: &Ownership, uid: &str, parent: Option<&ParentLink>) -> bool {
        // A child with no controller may be taken back by a new parent, which can be in any shard.
        self.cached
            || !self.index_filters.is_empty()
            || (self.is_handled() && ownership.covers(uid))
            || parent.is_some_and(|parent| parent.name.is_some() || ownership.covers(&parent.uid))
    }

    /// Whether an object needs to be stored, judged by its labels, annotations and finalizers.
    pub(crate) fn is_relevant(&self, object: &RawObject<'_>) -> bool {
        let matches_all = |filter: &Filter| filter.labels.is_empty() && filter.annotations.is_empty();
        if self.cached || self.filters().any(matches_all) {
            return true;
        }
        let (labels, annotations) = (object.strings("labels"), object.strings("annotations"));
        let operator = &self.rules.operator;
        let matches = |filter: &Filter| {
            filter.labels.matches(|key| labels.get(key))
                && filter.annotations.matches(|key| annotations.get(key))
        };

        let is_marked =
            || object.has_finalizer(operator.finalizer()) || annotations.get(operator.record()).is_some();
        self.filters().any(matches) || self.may_be_child(object) || (self.is_handled() && is_marked())
    }
}

impl Resource {
    pub(crate) fn new(spec: ResourceSpec) -> Self {
        let selector = spec.server_selector();
        let events = spec.has_handler(|kind| matches!(kind, Kind::Event));
        let store = Store::new(spec.index, StoreOptions { events, filtered: !selector.is_empty() });
        Self {
            limiters: spec.rules.handlers.iter().map(|handler| Limiter::new(handler.limits)).collect(),
            spec,
            selector,
            store,
            served: RwLock::default(),
            listed: RwLock::default(),
            is_missing: AtomicBool::new(false),
            cannot_block_deletion: AtomicBool::new(false),
        }
    }

    pub(crate) fn is_filtered(&self) -> bool {
        !self.selector.is_empty()
    }

    pub(crate) fn is_served(&self) -> bool {
        self.served.read().is_some() && !self.is_missing.load(Ordering::SeqCst)
    }

    /// Returns whether it was missing before.
    pub(crate) fn set_missing(&self, is_missing: bool) -> bool {
        self.is_missing.swap(is_missing, Ordering::SeqCst)
    }

    /// Makes the handlers that read it wait for the next list.
    pub(crate) fn mark_unsynced(&self) {
        *self.listed.write() = None;
    }

    pub(crate) fn label_selector(&self) -> Option<(&'static str, String)> {
        (!self.selector.is_empty()).then(|| ("labelSelector", self.selector.to_string()))
    }

    /// An object as the store keeps it.
    pub(crate) fn compact(&self, object: &RawObject<'_>) -> Vec<u8> {
        match &*self.served.read() {
            Some(served) => object.compact(&served.api_version, &served.kind),
            None => object.compact(&self.id.api_version(), ""),
        }
    }

    /// What discovery last said; `None` until the resource has been served.
    pub(crate) fn served(&self) -> Option<Arc<Served>> {
        self.served.read().clone()
    }

    /// Its objects' kind, or its plural while that is not known.
    pub(crate) fn kind(&self) -> String {
        self.served().map_or_else(|| self.id.to_string(), |served| served.kind.clone())
    }

    /// The object with this key in the store, as a trigger names it.
    pub(crate) fn related(&self, key: &str) -> Related {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        Related::new(&self.kind(), Some(namespace).filter(|namespace| !namespace.is_empty()), name)
    }

    pub(crate) fn set_served(&self, served: Served) -> Arc<Served> {
        self.served.write().insert(Arc::new(served)).clone()
    }

    /// Whether it has been listed, or is known not to be installed.
    pub(crate) fn has_synced(&self) -> bool {
        self.listed.read().is_some()
    }

    pub(crate) fn is_listed_since(&self, seq: LocalSeq) -> bool {
        *self.listed.read() > Some(seq)
    }

    /// Returns the `LocalSeq` of the previous list.
    pub(crate) fn mark_listed(&self, asked: LocalSeq) -> Option<LocalSeq> {
        self.listed.write().replace(asked)
    }

    /// Asks discovery again. A failure is ignored, since the watch will report it.
    pub(crate) async fn rediscover(&self, api: &Api) {
        if let Ok(Discovered::Served(served)) = discover(api, &self.id).await {
            self.set_served(served);
        }
    }
}
