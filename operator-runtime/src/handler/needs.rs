//! The [`Extract`] trait, and what extractors declare at start-up. An *extractor* is a handler's
//! parameter after the object, such as `Events` or `Children<Secret>`.
//!
//! From the [`Needs`] of all handlers, the operator works out which resources to watch and which
//! RBAC rules to generate. It also refuses to start if a need cannot be met, so that a missing
//! `State` is not found only when the first object arrives.

use std::any::TypeId;

use operator_core::{
    planner::Previous,
    resource::{ResourceId, rbac::Permission},
};

use super::Context;
use crate::{config::CacheKey, error::short_name};

/// A value that a handler can take as a parameter.
///
/// ```
/// use operator_runtime::{extract::{Context, Extract, Needs}, prelude::*};
///
/// struct Settings { region: String }
/// struct Region(String);
///
/// impl Extract for Region {
///     fn declare(needs: &mut Needs) {
///         State::<Settings>::declare(needs);
///     }
///
///     fn extract(context: &Context) -> Result<Self> {
///         let labels = context.object().map(|object| &object["metadata"]["labels"]);
///         let label = labels.and_then(|labels| labels["region"].as_str());
///         let settings = State::<Settings>::extract(context)?;
///         Ok(Self(label.unwrap_or(&settings.region).to_owned()))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "a handler cannot take `{Self}`",
    label = "not an extractor",
    note = "for a value of your own, take `State<{Self}>` and give it to `Operator::state`; or \
            implement `Extract`"
)]
pub trait Extract: Sized {
    /// Says at start-up what the extractor needs. If it is built from other extractors, call the
    /// `declare` of each.
    fn declare(_needs: &mut Needs) {}

    /// Builds the extractor for one call. An error counts as an error of the handler.
    fn extract(context: &Context) -> anyhow::Result<Self>;
}

/// What a handler's extractors need, so that the runtime provides that and no more.
#[derive(Debug, Default)]
pub struct Needs {
    /// The `T` of each `State<T>`, with its name for messages.
    pub(crate) states: Vec<(TypeId, String)>,
    /// The `F` of each `Index<F>`, with its name for messages.
    pub(crate) indexes: Vec<(TypeId, String)>,
    /// The kind of each `Cache`.
    pub(crate) caches: Vec<CacheKey>,
    /// The kind of each `Children`.
    pub(crate) children: Vec<ResourceId>,
    /// The kinds that `Members` reads, Pods and PersistentVolumeClaims, if the handler takes it.
    pub(crate) member_kinds: Vec<ResourceId>,
    /// The kind of each `Refs`.
    pub(crate) references: Vec<ResourceId>,
    /// The kind of each `Wake`.
    pub(crate) woken: Vec<ResourceId>,
    /// Types that must equal the type of the handler's first parameter, such as the `K` of
    /// `Old<K>`.
    pub(crate) own_types: Vec<(TypeId, String)>,
    /// How much of the object, as the handler last saw it, must be saved in the operator's
    /// annotation for `Diff` and `Old`.
    pub(crate) previous: Previous,
    /// The extractors that make sense only in a call about an object.
    pub(crate) bound_to_object: Vec<ObjectExtractor>,
    /// The permissions that the handler needs for its requests through `Client`. Their namespaces
    /// are filled in later.
    pub(crate) rbac: Vec<Permission>,
    /// Each resource that an extractor names by type, and whether that type is namespaced.
    pub(crate) scopes: Vec<(ResourceId, bool)>,
    /// The handler takes `Client`.
    pub(crate) client: bool,
    /// The handler takes `Events`.
    pub(crate) events: bool,
    /// The handler takes `Steps`.
    pub(crate) steps: bool,
    /// The handler takes a `Memo`.
    pub(crate) memo: bool,
    /// The handler takes `Stop`.
    pub(crate) stop: bool,
}

/// The extractors that only some kinds of handler can take. Messages show a variant's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ObjectExtractor {
    Children,
    Diff,
    Edit,
    Live,
    Memo,
    Old,
    Review,
    Steps,
}

/// Whether `K` is namespaced. A type that does not say so at compile time, such as `DynamicObject`,
/// counts as namespaced.
pub(crate) fn is_namespaced<K: kube::Resource + 'static>() -> bool {
    TypeId::of::<K::Scope>() != TypeId::of::<kube::core::ClusterResourceScope>()
}

impl Needs {
    /// Declares what the extractor does through `Client`, as [`#[rbac]`](crate::rbac) does for a
    /// function. `resource` is a plural, with its group and subresource:
    /// `"deployments.apps/scale"`.
    pub fn rbac(&mut self, resource: &str, verbs: &[&str]) {
        self.rbac_named(resource, verbs, &[]);
    }

    /// Like [`rbac`](Self::rbac), for only the objects with these names. With no names, the verbs
    /// are allowed on all objects.
    pub fn rbac_named(&mut self, resource: &str, verbs: &[&str], names: &[&str]) {
        let (group, resource) = operator_core::resource::rbac::split_group(resource);
        let resource_names: Vec<Option<&str>> =
            if names.is_empty() { vec![None] } else { names.iter().copied().map(Some).collect() };
        for name in resource_names {
            for verb in verbs {
                self.rbac.push(Permission {
                    namespace: None,
                    group: group.clone(),
                    resource: resource.clone(),
                    name: name.map(str::to_owned),
                    verb: (*verb).into(),
                });
            }
        }
    }

    /// The resource that the type `K` stands for. This also notes whether `K` is namespaced.
    pub(crate) fn resource<K: kube::Resource + 'static>(
        &mut self,
        dynamic_type: &K::DynamicType,
    ) -> ResourceId {
        let id = ResourceId::new(
            &K::group(dynamic_type),
            &K::version(dynamic_type),
            &K::plural(dynamic_type),
        );
        self.scopes.push((id.clone(), is_namespaced::<K>()));
        id
    }

    /// Declares that `K` must be the type of the handler's first parameter.
    pub(crate) fn own_type<K: 'static>(&mut self) {
        self.own_types.push((TypeId::of::<K>(), short_name::<K>()));
    }
}
