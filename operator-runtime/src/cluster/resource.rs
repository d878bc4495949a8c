//! One watched resource: why it is watched, and its objects.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use operator_core::{
    client::{Api, Discovered, Selection, discover},
    failure::{Cause, Failure},
    json::raw::RawObject,
    object::Object,
    planner::{Filter, HandlerKind, Related, Rules},
    resource::{ResourceId, Served},
    stored::mark::ParentLink,
    syntax::{field_selector::FieldSelector, selector::Selector},
};
use parking_lot::RwLock;
use serde_json::Value;

use super::lists::Lists;
use crate::{
    config::CacheKey,
    ownership::Ownership,
    store::{ChildMeta, Limiter, References, ResourceIndex, Store, StoreOptions, namespace_in},
};

/// What a watch of a resource is for. A resource can have one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum View {
    /// Handlers, children, and the caches and indexes of whole objects.
    Whole,
    /// Caches and indexes of `PartialObjectMeta`.
    Metadata,
    /// A cache that `Operator::cache` has narrowed.
    Narrowed { metadata_only: bool },
    /// The objects that handlers read through `Refs`. Its store stays empty.
    References,
    /// The namespaces that may be in the scope.
    Scope,
}

impl View {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Metadata => "metadata",
            Self::Narrowed { metadata_only: false } => "cache",
            Self::Narrowed { metadata_only: true } => "metadata cache",
            Self::References => "references",
            Self::Scope => "scope",
        }
    }
}

/// What the handlers need from a resource. It does not depend on the cluster.
#[derive(Clone)]
pub(crate) struct ResourceSpec {
    pub(crate) index: ResourceIndex,
    pub(crate) id: ResourceId,
    pub(crate) view: View,
    /// Its name in the log, on `/readyz` and in metrics. A second watch of a resource has its view
    /// in it.
    pub(crate) label: String,
    /// What the server is asked for, whatever the handlers' selectors.
    pub(crate) given: Selection,
    pub(crate) rules: Rules,
    /// The filters of its `on::index` functions.
    pub(crate) index_filters: Vec<Filter>,
    /// Resources that its handlers can read in every namespace.
    pub(crate) read: Vec<ResourceIndex>,
    /// Resources that its reconcilers have a `watches(..)` on.
    pub(crate) watched: Vec<ResourceIndex>,
    /// Resources that its handlers make children of.
    pub(crate) child_kinds: Vec<ResourceIndex>,
    /// The `Cache`s and `watches(..)` that it serves. They need every object that the server sends.
    pub(crate) caches: Vec<CacheKey>,
    /// The resources whose handlers make children of this kind.
    pub(crate) parents: Vec<ResourceId>,
    /// Objects that such a parent controls are children even without marks.
    pub(crate) adopts_children: bool,
    /// The operator works without it.
    pub(crate) optional: bool,
}

pub(crate) struct Resource {
    spec: ResourceSpec,
    /// What the server is asked for.
    pub(crate) selection: Selection,
    pub(crate) store: Store,
    pub(crate) references: Arc<References>,
    /// By `HandlerIndex`.
    pub(crate) limiters: Vec<Option<Arc<Limiter>>>,
    served: RwLock<Option<Arc<Served>>>,
    pub(crate) lists: Lists,
    /// Discovery has stopped naming it, or never has, and it has not been listed since.
    is_missing: AtomicBool,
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

    /// The narrowest selectors that hide no object that we need.
    pub(crate) fn server_selection(&self) -> Selection {
        let mut selection = self.given.clone();
        if self.is_cached() || self.rules.follows_unmatched_objects() {
            return selection;
        }
        if !self.is_child_kind() {
            selection.labels =
                Selector::common(self.filters().map(|filter| &filter.labels)).to_string();
            selection.fields =
                FieldSelector::common(self.filters().map(|filter| &filter.field_selector))
                    .to_string();
        } else if self.filters().next().is_none() && !self.adopts_children {
            selection.labels = self.rules.operator.parent_label().into();
        }
        selection
    }

    /// Says which field selector the server does not support, if any. Those that it is not sent are
    /// asked about too, or removing one handler could break another.
    pub(crate) async fn unsupported_fields(
        &self,
        api: &Api,
        namespace: Option<&str>,
    ) -> Result<Option<String>, Failure> {
        let all = self.filters().map(|filter| filter.field_selector.to_string());
        let all: BTreeSet<_> =
            all.chain([self.server_selection().fields]).filter(|it| !it.is_empty()).collect();
        for fields in all {
            // With a name, the server looks up one object and scans nothing.
            let probe = Selection::by_fields(format!("metadata.name=none,{fields}"));
            match api.page(&probe.url(&self.id.collection_path(namespace), &[("limit", "1")])).await
            {
                Err(failure) if *failure.cause() == Cause::Invalid => {
                    let place = if self.given.fields == fields {
                        "`.cache()`"
                    } else {
                        "a handler's `fields`"
                    };
                    let remedy = if self.rules.is_custom {
                        ", or list it in the CRD's `selectableFields`"
                    } else {
                        ""
                    };
                    let advice = format!("take that field out of {place}{remedy}");
                    return Ok(Some(format!(
                        "{} cannot be selected by \"{fields}\": {}; {advice}",
                        self.id,
                        failure.message()
                    )));
                }
                reply => drop(reply?),
            }
        }
        Ok(None)
    }

    /// Whether every object that the server sends is needed.
    pub(crate) fn is_cached(&self) -> bool {
        !self.caches.is_empty() || self.view == View::Scope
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
        let owners = || {
            object
                .meta_json("ownerReferences")
                .and_then(operator_core::json::parse)
                .unwrap_or_default()
        };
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
        Some(ChildMeta {
            parent,
            other_managers: raw.other_managers(operator.as_str()).map(Into::into),
        })
    }

    pub(crate) fn has_handler(&self, is_kind: impl Fn(&HandlerKind) -> bool) -> bool {
        self.rules.handlers.iter().any(|handler| is_kind(&handler.kind))
    }

    pub(crate) fn is_handled(&self) -> bool {
        !self.rules.handlers.is_empty()
    }

    /// Whether a replica that takes a Lease must relist it, to see everything the previous holder
    /// wrote.
    pub(crate) fn relists_on_takeover(&self) -> bool {
        self.is_handled() || self.is_child_kind()
    }

    /// Whether this replica needs an object, given its shard and that of its parent.
    pub(crate) fn is_needed(
        &self,
        ownership: &Ownership,
        uid: &str,
        parent: Option<&ParentLink>,
    ) -> bool {
        // A child with no controller may be taken back by a new parent, which can be in any shard.
        self.is_cached()
            || !self.index_filters.is_empty()
            || (self.is_handled() && ownership.covers(uid))
            || parent.is_some_and(|parent| parent.name.is_some() || ownership.covers(&parent.uid))
    }

    /// Whether an object needs to be stored, judged by the selectors and by our marks.
    pub(crate) fn is_relevant(&self, object: &RawObject<'_>, kind: &str) -> bool {
        if self.is_cached() || self.filters().any(Filter::selects_all) {
            return true;
        }
        let (labels, annotations) = (object.strings("labels"), object.strings("annotations"));
        let operator = &self.rules.operator;
        let parsed = LazyCell::new(|| Object::parse(&object.compact(&self.id.api_version(), kind)));
        let matches = |filter: &Filter| {
            filter.labels.matches(|key| labels.get(key))
                && filter.annotations.matches(|key| annotations.get(key))
                && filter.field_selector.matches(|key| parsed.part(key))
        };

        let is_marked = || {
            object.has_finalizer(operator.finalizer())
                || annotations.get(operator.record()).is_some()
        };
        self.filters().any(matches)
            || self.may_be_child(object)
            || (self.is_handled() && is_marked())
    }
}

impl Resource {
    pub(crate) fn new(spec: ResourceSpec) -> Self {
        let selection = spec.server_selection();
        let events = spec.has_handler(|kind| matches!(kind, HandlerKind::Event));
        let store = Store::new(
            spec.index,
            StoreOptions {
                events,
                filtered: selection.is_filtered(),
                keeps_previous: spec.is_cached() || spec.is_child_kind(),
                compresses: !spec.is_handled(),
            },
        );
        Self {
            limiters: spec
                .rules
                .handlers
                .iter()
                .map(|handler| Limiter::new(handler.limits))
                .collect(),
            spec,
            selection,
            store,
            references: Arc::default(),
            served: RwLock::default(),
            lists: Lists::default(),
            is_missing: AtomicBool::new(false),
        }
    }

    pub(crate) fn is_filtered(&self) -> bool {
        self.selection.is_filtered()
    }

    pub(crate) fn is_relevant(&self, object: &RawObject<'_>) -> bool {
        self.served().is_some_and(|served| self.spec.is_relevant(object, &served.kind))
    }

    pub(crate) fn is_served(&self) -> bool {
        self.served.read().is_some() && !self.is_missing.load(Ordering::SeqCst)
    }

    /// Whether its CRD is known not to be installed.
    pub(crate) fn is_absent(&self) -> bool {
        self.is_missing.load(Ordering::SeqCst) && self.has_synced()
    }

    /// How many objects are in memory.
    pub(crate) fn len(&self) -> usize {
        self.store.len() + self.references.len()
    }

    /// Returns whether it was missing before.
    pub(crate) fn set_missing(&self, is_missing: bool) -> bool {
        self.is_missing.swap(is_missing, Ordering::SeqCst)
    }

    /// An object as the store keeps it.
    pub(crate) fn compact(&self, object: &RawObject<'_>) -> Vec<u8> {
        let metadata = self.selection.metadata_only.then(|| object.without_body());
        let object = metadata.as_ref().unwrap_or(object);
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
        Related::new(&self.kind(), namespace_in(key), key.split_once('/').unwrap_or_default().1)
    }

    pub(crate) fn set_served(&self, served: Served) -> Arc<Served> {
        self.served.write().insert(Arc::new(served)).clone()
    }

    /// Whether it has been listed, or is known not to be installed.
    pub(crate) fn has_synced(&self) -> bool {
        self.lists.are_complete()
    }

    /// Asks discovery again. A failure is ignored, since the watch will report it.
    pub(crate) async fn rediscover(&self, api: &Api) {
        if let Ok(Discovered::Served(served)) = discover(api, &self.id).await {
            self.set_served(served);
        }
    }
}
