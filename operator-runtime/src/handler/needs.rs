//! The `Extract` trait, and what extractors declare at start-up.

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
///         let label = context.object().and_then(|object| object["metadata"]["labels"]["region"].as_str());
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
    /// Says at start-up what it needs. Call `declare` of each extractor that it is built from.
    fn declare(_needs: &mut Needs) {}

    /// Builds it for one call. An error counts as the handler's own.
    fn extract(context: &Context) -> anyhow::Result<Self>;
}

/// What a handler's extractors need, so that the runtime provides that and no more.
#[derive(Debug, Default)]
pub struct Needs {
    pub(crate) states: Vec<(TypeId, String)>,
    pub(crate) indexes: Vec<(TypeId, String)>,
    pub(crate) caches: Vec<CacheKey>,
    pub(crate) children: Vec<ResourceId>,
    pub(crate) references: Vec<ResourceId>,
    pub(crate) woken: Vec<ResourceId>,
    /// Types that must equal the type of the handler's first parameter.
    pub(crate) own_types: Vec<(TypeId, String)>,
    pub(crate) previous: Previous,
    /// The extractors that make sense only for an object.
    pub(crate) bound_to_object: Vec<ObjectExtractor>,
    /// Each without its namespace.
    pub(crate) rbac: Vec<Permission>,
    /// Whether each typed resource is namespaced.
    pub(crate) scopes: Vec<(ResourceId, bool)>,
    pub(crate) client: bool,
    pub(crate) events: bool,
    pub(crate) steps: bool,
    pub(crate) memo: bool,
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

    /// The same for only the objects with these names. With none, it is for all.
    pub fn rbac_named(&mut self, resource: &str, verbs: &[&str], names: &[&str]) {
        let (group, resource) = operator_core::resource::rbac::split_group(resource);
        for name in names
            .iter()
            .map(|name| Some((*name).to_owned()))
            .chain(names.is_empty().then_some(None))
        {
            self.rbac.extend(verbs.iter().map(|verb| Permission {
                namespace: None,
                group: group.clone(),
                resource: resource.clone(),
                name: name.clone(),
                verb: (*verb).into(),
            }));
        }
    }

    pub(crate) fn resource<K: kube::Resource + 'static>(
        &mut self,
        known: &K::DynamicType,
    ) -> ResourceId {
        let id = ResourceId::new(&K::group(known), &K::version(known), &K::plural(known));
        self.scopes.push((id.clone(), is_namespaced::<K>()));
        id
    }

    pub(crate) fn own_type<K: 'static>(&mut self) {
        self.own_types.push((TypeId::of::<K>(), short_name::<K>()));
    }
}
