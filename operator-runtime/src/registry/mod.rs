//! The operator's handlers: collected from the attributes in the binary, checked, and sorted by the
//! watch that feeds them.
//!
//! Each attribute leaves a `Registration` in the binary. At start-up, `assemble` turns each
//! registration into a [`Function`], and builds the [`Registry`] from the functions. That needs no
//! cluster, so a mistake stops the operator before it sends a request, and commands such as `rbac`
//! work offline. The registry never changes afterwards.
//!
//! `registration`, `hooks`, `returns` and `rbac` are what the macros' generated code calls. They
//! are public through `__private`, and rustc quotes some of their signatures in the errors that
//! `tests/mistakes` has snapshots of.

mod assemble;
mod check;
mod configure;
pub(crate) mod conversions;
mod dependencies;
mod fields;
mod function;
#[doc(hidden)]
pub(crate) mod hooks;
mod kstatus;
mod matcher;
#[doc(hidden)]
pub(crate) mod rbac;
#[doc(hidden)]
pub(crate) mod registration;
#[doc(hidden)]
pub(crate) mod returns;
mod secrets;
mod stale_crds;
mod views;

use operator_core::{
    name::OperatorName, object::kopf::KopfKeys, planner::HandlerIndex, resource::ResourceId,
};

#[cfg(feature = "webhooks")]
pub(crate) use self::secrets::secrecy;
use self::{conversions::Conversion, registration::Attribute};
pub(crate) use self::{
    function::Function, kstatus::KstatusKinds, matcher::ObjectMatcher, stale_crds::stale_crd,
};
use crate::{
    cluster::{Indexes, Resource, ResourceSpec, View},
    store::ResourceIndex,
};

/// An operator's checked handlers.
pub(crate) struct Registry {
    pub(crate) name: OperatorName,
    /// One entry for each watch. A [`ResourceIndex`] is a position in this list. A resource has
    /// several entries if it is watched in several [`View`]s.
    pub(crate) by_resource: Vec<Functions>,
    /// The handlers that have no object, in source order: those of `on::startup`, `on::cleanup`,
    /// `on::login`, `on::probe` and `on::source`.
    pub(crate) process: Vec<Function>,
    /// The handlers of `on::validate`, `on::mutate` and `on::convert`, in source order.
    pub(crate) webhooks: Vec<Function>,
    /// One entry for each of the operator's CRDs that has several versions.
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub(crate) conversions: Vec<Conversion>,
    pub(crate) kstatus: KstatusKinds,
    /// The annotations and the finalizer of the kopf operator that `adopt_kopf` takes over from.
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub(crate) kopf: Option<KopfKeys>,
}

/// One watch of a resource, and the user's functions that the watch feeds. A resource that is only
/// read, such as a kind of children, has no functions.
pub(crate) struct Functions {
    pub(crate) spec: ResourceSpec,
    /// The handlers in source order. `spec.rules.handlers` has the same handlers in another order,
    /// and the `tag` of each is its position in this list.
    pub(crate) handlers: Vec<Function>,
    /// The `on::index` functions.
    pub(crate) indexers: Vec<Function>,
    /// The reconcilers that a change of this resource may wake.
    pub(crate) followers: Vec<Follower>,
    /// Other watches of the same kind that may lag behind this watch. A handler that this watch
    /// wakes reads a cache or an index that one of those watches fills. See `watch/catch_up.rs`.
    pub(crate) watches_that_may_lag: Vec<ResourceIndex>,
    /// The reverse: the watches that have this watch in their `watches_that_may_lag`.
    pub(crate) watches_that_may_lead: Vec<ResourceIndex>,
}

/// A reconciler that has a `watches(..)` on some resource.
pub(crate) struct Follower {
    /// The reconciler's own resource, and not the resource that it watches.
    pub(crate) resource: ResourceIndex,
    pub(crate) handler: HandlerIndex,
    /// The position of this `watches(..)` among those of the reconciler.
    pub(crate) watch: usize,
}

impl Registry {
    /// Every function: the handlers, the indexers and the webhooks.
    pub(crate) fn functions(&self) -> impl Iterator<Item = &Function> {
        let watched = self
            .by_resource
            .iter()
            .flat_map(|functions| functions.handlers.iter().chain(&functions.indexers));
        self.process.iter().chain(watched).chain(&self.webhooks)
    }

    /// The handlers of an attribute that has no object, such as `on::startup`, in source order.
    pub(crate) fn process_handlers(
        &self,
        attribute: Attribute,
    ) -> impl DoubleEndedIterator<Item = &Function> {
        self.process.iter().filter(move |function| function.registration.attribute == attribute)
    }

    /// The description of each watch.
    pub(crate) fn specs(&self) -> impl Iterator<Item = &ResourceSpec> {
        self.by_resource.iter().map(|functions| &functions.spec)
    }

    /// The watch of a resource's whole objects, which is the watch that has its handlers.
    pub(crate) fn find(&self, id: &ResourceId) -> Option<&Functions> {
        self.by_resource
            .iter()
            .find(|functions| functions.spec.id == *id && functions.spec.view == View::Whole)
    }

    /// Makes an empty store for each watch, for one cluster.
    pub(crate) fn resources(&self) -> Vec<Resource> {
        self.specs().cloned().map(Resource::new).collect()
    }

    /// Makes an empty table for each `on::index` function, for one cluster.
    pub(crate) fn indexes(&self) -> Indexes {
        let indexes = self.functions().filter_map(|function| function.registration.index);
        indexes.map(|(index_type, new_table)| (index_type, new_table())).collect()
    }
}

impl Functions {
    /// The user's function behind one of the planner's handlers.
    pub(crate) fn function(&self, handler: HandlerIndex) -> &Function {
        &self.handlers[self.spec.rules.handlers[handler].tag]
    }

    /// The handlers that take `Children` of this kind.
    pub(crate) fn makers_of<'a>(
        &'a self,
        kind: &'a ResourceId,
    ) -> impl Iterator<Item = &'a Function> {
        self.handlers
            .iter()
            .filter(move |function| function.registration.needs.children.contains(kind))
    }

    /// The name of the one function that makes children of this kind; `None` if there are none or
    /// several. A function with several attributes counts once.
    pub(crate) fn sole_maker_of<'a>(&'a self, kind: &'a ResourceId) -> Option<&'a str> {
        let mut names = self.makers_of(kind).map(|function| &*function.handler.name);
        let first = names.next()?;
        if names.all(|name| name == first) { Some(first) } else { None }
    }

    /// The name of the function whose `sync` may prune an adopted child of this kind, which is a
    /// child that no handler of this operator has made. That is the only function that makes this
    /// kind. If several functions make it, nothing says which of them the child belongs to.
    ///
    /// `None` for Secrets and PersistentVolumeClaims, whose data cannot be made again. A handler
    /// may call `sync` for its other Secrets before it calls `ensure` for the password, and a
    /// pruned password is lost.
    pub(crate) fn pruner_of_adopted<'a>(&'a self, kind: &'a ResourceId) -> Option<&'a str> {
        if kind.holds_data() { None } else { self.sole_maker_of(kind) }
    }
}
