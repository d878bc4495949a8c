//! Finds out whether a resource is namespaced, and whether it has a status subresource.
//!
//! Both facts change the permissions that an operator needs. `doctor` gets them from API discovery,
//! but `rbac` runs without a cluster and must rely on what the program itself knows.

use std::collections::HashMap;

use operator_core::resource::{ResourceId, Served, rbac::BuiltIn};

use super::RbacAttribute;
use crate::{config::Config, registry::Registry};

/// What is known about a resource. `None` means unknown.
pub(super) struct Shape {
    pub(super) namespaced: Option<bool>,
    pub(super) status_subresource: Option<bool>,
}

/// The places where the [`Shape`] of a resource can be looked up.
pub(super) struct Shapes<'a> {
    /// The results of API discovery. Empty when there is no cluster to ask.
    pub(super) discovered: &'a HashMap<ResourceId, Served>,
    pub(super) config: &'a Config,
    pub(super) registry: &'a Registry,
    pub(super) rbac_attributes: &'a [RbacAttribute],
}

impl Shapes<'_> {
    /// Looks up the shape of a resource. The most reliable source is asked first: the cluster, then
    /// the operator's own CRDs, then the Rust types in the program, and last the list of
    /// Kubernetes' built-in resources.
    pub(super) fn of(&self, group: &str, plural: &str) -> Shape {
        if let Some(shape) = self.in_discovery(group, plural) {
            return shape;
        }
        if let Some(shape) = self.in_own_crds(group, plural) {
            return shape;
        }
        let type_is_namespaced = self.rust_type_is_namespaced(group, plural);
        match BuiltIn::of(group, plural) {
            Some(built_in) => Shape {
                namespaced: Some(type_is_namespaced.unwrap_or(built_in.namespaced)),
                status_subresource: Some(built_in.may_have_status),
            },
            None => Shape { namespaced: type_is_namespaced, status_subresource: None },
        }
    }

    fn in_discovery(&self, group: &str, plural: &str) -> Option<Shape> {
        let (_, served) = self.discovered.iter().find(|(id, _)| is_resource(id, group, plural))?;
        Some(Shape {
            namespaced: Some(served.namespaced),
            status_subresource: Some(served.status_subresource),
        })
    }

    fn in_own_crds(&self, group: &str, plural: &str) -> Option<Shape> {
        let source = self.config.crds.iter().find(|crd| is_resource(&crd.id, group, plural))?;
        let spec = source.definition().ok()?.spec;
        let declares_status = spec
            .versions
            .iter()
            .filter_map(|version| version.subresources.as_ref())
            .any(|subresources| subresources.status.is_some());
        // If the SDK maintains a kind's status for tools such as Flux (the kstatus convention), the
        // SDK adds the status subresource to the CRD.
        let has_kstatus = self.registry.kstatus.contains(&source.id);
        Some(Shape {
            namespaced: Some(spec.scope == "Namespaced"),
            status_subresource: Some(declares_status || has_kstatus),
        })
    }

    /// Whether the resource is namespaced, according to its Rust type. `None` if no handler and no
    /// `#[rbac]` names the resource by a Rust type.
    fn rust_type_is_namespaced(&self, group: &str, plural: &str) -> Option<bool> {
        let of_handlers = self.registry.functions().map(|function| &function.registration.needs);
        let of_attributes = self.rbac_attributes.iter().map(|attribute| &attribute.needs);
        let (_, is_namespaced) = of_handlers
            .chain(of_attributes)
            .flat_map(|needs| &needs.scopes)
            .find(|(id, _)| is_resource(id, group, plural))?;
        Some(*is_namespaced)
    }
}

/// Whether `id` is any version of this resource.
fn is_resource(id: &ResourceId, group: &str, plural: &str) -> bool {
    id.group == group && id.plural == plural
}
