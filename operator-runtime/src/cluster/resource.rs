//! One watched resource: why it is watched, and its objects.

use std::{ops::Deref, sync::Arc};

use operator_core::{
    plan::{Filter, Kind, Rules},
    raw::RawObject,
    resource::{ResourceId, Served},
    selector::Selector,
};
use parking_lot::RwLock;

use crate::{
    client::{Api, Discovered, discover},
    clock::LocalSeq,
    ownership::Ownership,
    store::{ResourceIndex, Store, StoreOptions},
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
    /// The label that marks our children, if some handler makes children of this kind.
    pub(crate) child_label: Option<String>,
}

pub(crate) struct Resource {
    spec: ResourceSpec,
    /// The label selector that is sent to the server.
    selector: Selector,
    pub(crate) store: Store,
    served: RwLock<Option<Arc<Served>>>,
    /// When the last list of all its namespaces was requested, or its CRD was found missing.
    listed: RwLock<Option<LocalSeq>>,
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
        match &self.child_label {
            _ if self.cached || self.rules.follows_unmatched_objects() => Selector::default(),
            Some(label) if self.filters().next().is_none() => label.parse().unwrap_or_default(),
            Some(_) => Selector::default(),
            None => Selector::common(self.filters().map(|filter| &filter.labels)),
        }
    }

    pub(crate) fn has_handler(&self, is_kind: impl Fn(&Kind) -> bool) -> bool {
        self.rules.handlers.iter().any(|handler| is_kind(&handler.kind))
    }

    pub(crate) fn is_handled(&self) -> bool {
        !self.rules.handlers.is_empty()
    }

    /// Whether a replica that takes a Lease must relist it, to see everything the previous holder wrote.
    pub(crate) fn relists_on_takeover(&self) -> bool {
        self.is_handled() || self.child_label.is_some()
    }

    /// Whether this replica needs an object, given its shard and that of its parent.
    pub(crate) fn is_needed(&self, ownership: &Ownership, uid: &str, parent_uid: Option<&str>) -> bool {
        self.cached
            || !self.index_filters.is_empty()
            || (self.is_handled() && ownership.covers(uid))
            || parent_uid.is_some_and(|parent| ownership.covers(parent))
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
        let is_child = || self.child_label.as_ref().is_some_and(|label| labels.get(label).is_some());
        let is_marked =
            || object.has_finalizer(operator.finalizer()) || annotations.get(operator.record()).is_some();
        self.filters().any(matches) || is_child() || (self.is_handled() && is_marked())
    }
}

impl Resource {
    pub(crate) fn new(spec: ResourceSpec) -> Self {
        let selector = spec.server_selector();
        let events = spec.has_handler(|kind| matches!(kind, Kind::Event));
        let store = Store::new(spec.index, StoreOptions { events, filtered: !selector.is_empty() });
        Self { spec, selector, store, served: RwLock::default(), listed: RwLock::default() }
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
