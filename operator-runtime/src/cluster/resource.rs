//! One watched resource: its handlers, who else needs it, and its objects.

use std::sync::Arc;

use operator_core::{
    plan::{Filter, Kind, Rules},
    resource::{ResourceId, Served},
    selector::Selector,
    wire::Wire,
};
use parking_lot::RwLock;

use crate::{
    client::{Api, Discovered, discover},
    clock::Stamp,
    ownership::Tenure,
    registry::Function,
    store::{Duties, Store},
};

/// A reconciler that a change of this resource may wake.
pub(crate) struct Follower {
    pub(crate) resource: usize,
    pub(crate) handler: usize,
    /// Which of its `watches(..)`.
    pub(crate) watch: usize,
}

pub(crate) struct Watched {
    pub(crate) id: ResourceId,
    pub(crate) rules: Rules,
    /// By [`Handler::tag`].
    pub(crate) functions: Vec<Function>,
    pub(crate) indexers: Vec<Function>,
    pub(crate) followers: Vec<Follower>,
    /// Resources that must have been listed before a handler of this one runs.
    pub(crate) depends_on: Vec<usize>,
    /// Resources that its handlers make children of.
    pub(crate) child_kinds: Vec<usize>,
    /// Every object is needed, for a `Cache` or a `watches(..)`.
    pub(crate) cached: bool,
    /// The label that marks our children, if some handler makes children of this kind.
    pub(crate) child_label: Option<String>,
    pub(crate) has_delete_handler: bool,
    /// The label selector that is sent to the server.
    pub(crate) selector: Selector,
    pub(crate) store: Store,
    pub(crate) served: RwLock<Option<Arc<Served>>>,
    /// When it was last listed in every namespace, or found not to be installed.
    pub(crate) listed: RwLock<Option<Stamp>>,
}

impl Watched {
    pub(crate) fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.rules.filters().chain(self.indexers.iter().map(|indexer| &indexer.handler.filter))
    }

    /// Lets the server filter wherever nothing is lost by that.
    pub(crate) fn choose_selector(&mut self, index: usize) {
        self.selector = match &self.child_label {
            _ if self.cached || self.rules.follows_unmatched_objects() => Selector::default(),
            Some(label) if self.filters().next().is_none() => label.parse().unwrap_or_default(),
            Some(_) => Selector::default(),
            None => Selector::common(self.filters().map(|filter| &filter.labels)),
        };
        let events = self.rules.handlers.iter().any(|handler| matches!(handler.kind, Kind::Event));
        self.store = Store::new(index, Duties { events, filtered: !self.selector.is_empty() });
    }

    pub(crate) fn is_handled(&self) -> bool {
        !self.rules.handlers.is_empty()
    }

    /// Whether a replica that takes over must list it afresh, to see all that the last holder wrote.
    pub(crate) fn follows_terms(&self) -> bool {
        self.is_handled() || self.child_label.is_some()
    }

    /// Whether this replica needs an object, given its shard and that of its parent.
    pub(crate) fn is_needed(&self, tenure: &Tenure, uid: &str, parent_uid: Option<&str>) -> bool {
        self.cached
            || !self.indexers.is_empty()
            || (self.is_handled() && tenure.covers(uid))
            || parent_uid.is_some_and(|parent| tenure.covers(parent))
    }

    /// Whether an object is worth its memory, by its labels and annotations.
    pub(crate) fn concerns(&self, object: &Wire<'_>) -> bool {
        if self.cached
            || self.filters().any(|filter| filter.labels.is_empty() && filter.annotations.is_empty())
        {
            return true;
        }
        let (labels, annotations) = (object.strings("labels"), object.strings("annotations"));
        let operator = &self.rules.operator;
        self.filters().any(|filter| {
            filter.labels.matches(|key| labels.get(key))
                && filter.annotations.matches(|key| annotations.get(key))
        }) || self.child_label.as_ref().is_some_and(|label| labels.get(label).is_some())
            || (self.is_handled()
                && (object.has_finalizer(operator.finalizer())
                    || annotations.get(operator.record()).is_some()))
    }

    pub(crate) fn label_selector(&self) -> Option<(&'static str, String)> {
        (!self.selector.is_empty()).then(|| ("labelSelector", self.selector.to_string()))
    }

    /// An object as the store keeps it.
    pub(crate) fn compact(&self, object: &Wire<'_>) -> Vec<u8> {
        match &*self.served.read() {
            Some(served) => object.compact(&served.api_version, &served.kind),
            None => object.compact(&self.id.api_version(), ""),
        }
    }

    pub(crate) fn function(&self, handler: usize) -> &Function {
        &self.functions[self.rules.handlers[handler].tag]
    }

    /// What discovery last said; `None` until the resource has been served.
    pub(crate) fn served(&self) -> Option<Arc<Served>> {
        self.served.read().clone()
    }

    pub(crate) fn set_served(&self, served: Served) -> Arc<Served> {
        self.served.write().insert(Arc::new(served)).clone()
    }

    /// Whether it has been listed, or is known not to be installed.
    pub(crate) fn is_complete(&self) -> bool {
        self.listed.read().is_some()
    }

    pub(crate) fn is_listed_since(&self, stamp: Stamp) -> bool {
        *self.listed.read() > Some(stamp)
    }

    /// Returns when it was listed before.
    pub(crate) fn mark_listed(&self, asked: Stamp) -> Option<Stamp> {
        self.listed.write().replace(asked)
    }
}

/// Refreshes what is known about a resource. A failure shows soon enough in its watch.
pub(crate) async fn rediscover(api: &Api, watched: &Watched) {
    if let Ok(Discovered::Served(served)) = discover(api, &watched.id).await {
        watched.set_served(served);
    }
}
