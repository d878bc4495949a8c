//! Collects the handler attributes in a binary, and validates them.

mod assemble;
mod check;
pub(crate) mod conversions;
mod fields;
mod function;
#[doc(hidden)]
pub(crate) mod hooks;
mod matcher;
#[doc(hidden)]
pub(crate) mod rbac;
#[doc(hidden)]
pub(crate) mod registration;
#[doc(hidden)]
pub(crate) mod returns;
mod views;

#[cfg(feature = "webhooks")]
pub(crate) use assemble::secrecy;
use operator_core::{
    name::OperatorName, object::kopf::Marks, planner::HandlerIndex, resource::ResourceId,
};

use self::conversions::Conversion;
use crate::{cluster::ResourceSpec, store::ResourceIndex};

pub(crate) use self::{function::Function, matcher::ObjectMatcher};

/// A reconciler with a `watches(..)` on some resource.
pub(crate) struct Follower {
    /// The reconciler's own resource.
    pub(crate) resource: ResourceIndex,
    pub(crate) handler: HandlerIndex,
    /// Which of its `watches(..)`.
    pub(crate) watch: usize,
}

/// The user's functions for one resource.
pub(crate) struct Functions {
    pub(crate) spec: ResourceSpec,
    /// Indexed by `Handler::tag`.
    pub(crate) handlers: Vec<Function>,
    pub(crate) indexers: Vec<Function>,
    /// The reconcilers that a change of this resource may wake.
    pub(crate) followers: Vec<Follower>,
}

impl Functions {
    /// The handlers that take `Children` of this kind.
    pub(crate) fn makers_of<'a>(
        &'a self,
        kind: &'a ResourceId,
    ) -> impl Iterator<Item = &'a Function> {
        self.handlers
            .iter()
            .filter(move |function| function.registration.needs.children.contains(kind))
    }

    /// Their name, if they have only one. That handler's `sync` may prune an adopted child.
    pub(crate) fn sole_maker_of<'a>(&'a self, kind: &'a ResourceId) -> Option<&'a str> {
        let mut names = self.makers_of(kind).map(|function| &*function.handler.name);
        names.next().filter(|first| names.all(|name| name == *first))
    }

    pub(crate) fn function(&self, handler: HandlerIndex) -> &Function {
        &self.handlers[self.spec.rules.handlers[handler].tag]
    }
}

/// An operator's validated handlers. Immutable once built.
pub(crate) struct Registry {
    pub(crate) name: OperatorName,
    pub(crate) by_resource: Vec<Functions>,
    /// The startup, cleanup, login and probe handlers and the sources, in order.
    pub(crate) process: Vec<Function>,
    pub(crate) webhooks: Vec<Function>,
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub(crate) conversions: Vec<Conversion>,
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub(crate) kopf: Option<Marks>,
}
