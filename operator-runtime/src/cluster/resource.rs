//! One watched resource in a running operator: its objects, and what the API server says about it.
//!
//! A CRD can be installed, changed or removed while the operator runs. So what discovery says
//! about a resource ([`Served`]) may be unknown at first, and may change.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use operator_core::{
    children::{Managers, ParentLink},
    client::{Api, Discovered, Selection, discover},
    json::raw::RawObject,
    object::{Object, writers},
    planner::{HandlerKind, Related},
    resource::Served,
};
use parking_lot::RwLock;

use super::{ResourceSpec, lists::Lists};
use crate::store::{
    ChildKindState, ChildMeta, EarlyWakes, Limiter, References, Store, StoreOptions, name_in,
    namespace_in,
};

/// One watch of a resource, and all that the watch has learned. It derefs to its [`ResourceSpec`],
/// which says why the resource is watched and never changes.
pub(crate) struct Resource {
    spec: ResourceSpec,
    /// What lists and watches ask the server for.
    pub(crate) selection: Selection,
    pub(crate) store: Store,
    /// The objects that handlers have read through `Refs`.
    pub(crate) references: Arc<References>,
    /// The changes that another watch of the same kind has seen before this watch.
    pub(crate) early_wakes: EarlyWakes,
    /// The limiter of each handler, by `HandlerIndex`; `None` for a handler with no `concurrency`
    /// and no `rate`.
    pub(crate) limiters: Vec<Option<Arc<Limiter>>>,
    served: RwLock<Option<Arc<Served>>>,
    /// When each namespace was last listed.
    pub(crate) lists: Lists,
    /// Discovery did not name the resource, and no list of it has succeeded since.
    is_missing: AtomicBool,
    /// What all children of this kind share. It is used only if handlers make such children.
    pub(crate) children: ChildKindState,
}

impl Deref for Resource {
    type Target = ResourceSpec;

    fn deref(&self) -> &ResourceSpec {
        &self.spec
    }
}

impl Resource {
    pub(crate) fn new(spec: ResourceSpec) -> Self {
        let selection = spec.server_selection();
        let options = StoreOptions {
            events: spec.has_handler(|kind| matches!(kind, HandlerKind::Event)),
            filtered: selection.is_filtered(),
            keeps_previous: spec.is_cached() || spec.is_child_kind(),
            compresses: !spec.is_handled(),
        };
        let handlers = spec.rules.handlers.iter();
        let limiters = handlers.map(|handler| Limiter::new(handler.limits)).collect();
        Self {
            store: Store::new(spec.index, options),
            spec,
            selection,
            references: Arc::default(),
            early_wakes: EarlyWakes::default(),
            limiters,
            served: RwLock::default(),
            lists: Lists::default(),
            is_missing: AtomicBool::new(false),
            children: ChildKindState::default(),
        }
    }

    /// Whether the watch has a selector.
    pub(crate) fn is_filtered(&self) -> bool {
        self.selection.is_filtered()
    }

    /// [`ResourceSpec::is_relevant`], with the kind that discovery gave.
    pub(crate) fn is_relevant(&self, object: &RawObject<'_>) -> bool {
        self.served().is_some_and(|served| self.spec.is_relevant(object, &served.kind))
    }

    /// How many objects are in memory.
    pub(crate) fn len(&self) -> usize {
        self.store.len() + self.references.len()
    }

    /// An object's JSON as the store keeps it: with `apiVersion` and `kind`, and without
    /// `managedFields`. If the resource has handlers, a short [summary](writers) takes the place of
    /// `managedFields`. If the watch is for metadata only, the spec and the status are left out
    /// too.
    pub(crate) fn compact(&self, object: &RawObject<'_>) -> Vec<u8> {
        let without_body;
        let object = if self.selection.metadata_only {
            without_body = object.without_body();
            &without_body
        } else {
            object
        };
        let summary = match object.meta_json("managedFields") {
            Some(entries) if self.is_handled() => writers::summarize(entries, &self.rules.operator),
            _ => None,
        };
        let extra = summary.as_deref().map(|summary| (writers::KEY, summary));
        match &*self.served.read() {
            Some(served) => object.compact_with(&served.api_version, &served.kind, extra),
            None => object.compact_with(&self.id.api_version(), "", extra),
        }
    }

    /// The objects' kind, or the resource's plural name until discovery has given the kind.
    pub(crate) fn kind(&self) -> String {
        match self.served() {
            Some(served) => served.kind.clone(),
            None => self.id.to_string(),
        }
    }

    /// The kind, namespace and name of the object with the store key `key`, for messages and for
    /// telling a handler what woke it.
    pub(crate) fn related(&self, key: &str) -> Related {
        Related::new(&self.kind(), namespace_in(key), name_in(key))
    }

    /// What discovery last said; `None` until the resource has been served.
    pub(crate) fn served(&self) -> Option<Arc<Served>> {
        self.served.read().clone()
    }

    pub(crate) fn set_served(&self, served: Served) -> Arc<Served> {
        let served = Arc::new(served);
        *self.served.write() = Some(served.clone());
        served
    }

    /// Asks discovery again. A failure is ignored, since the watch will report it.
    pub(crate) async fn rediscover(&self, api: &Api) {
        if let Ok(Discovered::Served(served)) = discover(api, &self.id).await {
            self.set_served(served);
        }
    }

    /// What `child` says about its parent and its field managers; `None` if it has no parent. `raw`
    /// is the same object as the server sent it, with its `managedFields`.
    pub(crate) fn child_meta(&self, child: &Object, raw: &RawObject<'_>) -> Option<ChildMeta> {
        let operator = &self.rules.operator;
        let parent = ParentLink::of(child, operator)?;
        let managed_fields = raw.meta_json("managedFields").unwrap_or("[]");
        let managers = Managers::read(managed_fields, operator, |fields| {
            self.children.share_field_set(fields, &parent.uid)
        });
        Some(ChildMeta { parent, managers })
    }

    /// Notes that discovery does not name the resource.
    pub(crate) fn mark_missing(&self) {
        self.is_missing.store(true, Ordering::SeqCst);
    }

    /// Notes that a list of the resource has succeeded. Returns whether it was missing before.
    pub(crate) fn clear_missing(&self) -> bool {
        self.is_missing.swap(false, Ordering::SeqCst)
    }

    /// Whether the API server serves the resource now, as far as we know.
    pub(crate) fn is_served(&self) -> bool {
        self.served.read().is_some() && !self.is_missing.load(Ordering::SeqCst)
    }

    /// Whether the resource's CRD is known not to be installed. A resource that is served in
    /// another version is also missing from discovery, but never counts as synced, so the answer
    /// for it is `false`.
    pub(crate) fn is_absent(&self) -> bool {
        self.is_missing.load(Ordering::SeqCst) && self.has_synced()
    }

    /// The reason why a read of this resource is incomplete, if its CRD is missing. A handler's
    /// read notes this *omission*, and `Children::sync` then deletes no children in that call.
    ///
    /// A missing CRD does not prove that there are no objects: a restore from a backup may install
    /// the CRD late, or the resource's plural may be mistyped. So the empty result counts as
    /// complete only if the operator has declared the resource optional.
    pub(crate) fn omission_if_missing(&self) -> Option<String> {
        if self.optional || !self.is_missing.load(Ordering::SeqCst) {
            return None;
        }
        Some(format!(
            "{} is not served; install its CRD, or declare the kind with `Operator::optional`",
            self.id
        ))
    }

    /// Whether the resource has been listed, or is known not to be installed.
    pub(crate) fn has_synced(&self) -> bool {
        self.lists.are_complete()
    }
}
