//! A set of RBAC permissions in which no permission covers another.
//!
//! For example, once the set has `get secrets` in all namespaces, it does not also take
//! `get secrets` in one namespace. This keeps the printed roles short.

use std::collections::{BTreeMap, BTreeSet};

use operator_core::resource::rbac::Permission;

/// The permissions of one operator.
#[derive(Default)]
pub(crate) struct Permissions {
    /// Each permission, with its reason. `doctor` prints a reason after "it is needed for".
    pub(crate) needed: BTreeMap<Permission, String>,
    /// The resources, as group and resource, that the operator can work without. If a permission
    /// for such a resource is missing, `doctor` only warns.
    pub(crate) dispensable: BTreeSet<(String, String)>,
    /// The permissions for a feature that the handlers may or may not use. `doctor` only warns of
    /// these too.
    pub(crate) maybe_unused: BTreeSet<Permission>,
    /// The permissions that the operator needs and that only the user can declare, each with advice
    /// on how. `rbac` does not grant them, and `doctor` fails without them.
    pub(crate) undeclared: BTreeMap<Permission, String>,
    /// The name of the ClusterRole that owns the webhook configurations, if the operator has one.
    pub(crate) webhook_role: Option<String>,
    /// What could not be worked out, and the user must check.
    pub(crate) warnings: BTreeSet<String>,
}

/// The objects that a permission is for.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub(super) group: &'a str,
    /// The plural, perhaps with a subresource: `pods/exec`.
    pub(super) resource: &'a str,
    /// `None` for the whole cluster.
    pub(super) namespace: Option<&'a str>,
    /// `None` for objects of any name.
    pub(super) name: Option<&'a str>,
}

impl<'a> Target<'a> {
    /// Every object of a resource, in the whole cluster.
    pub(super) fn all(group: &'a str, resource: &'a str) -> Self {
        Self { group, resource, namespace: None, name: None }
    }

    /// The CustomResourceDefinition of this name.
    pub(super) fn crd(name: &'a str) -> Self {
        Self::all("apiextensions.k8s.io", "customresourcedefinitions").named(name)
    }

    pub(super) fn in_namespace(self, namespace: &'a str) -> Self {
        Self { namespace: Some(namespace), ..self }
    }

    pub(super) fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }
}

impl Permissions {
    /// The warnings, and the advice on each undeclared permission, without duplicates.
    pub(crate) fn into_warnings(mut self) -> Vec<String> {
        self.warnings.extend(self.undeclared.into_values());
        self.warnings.into_iter().collect()
    }

    /// Adds a permission for each verb, unless the set already covers it. A new permission replaces
    /// the narrower permissions that it covers.
    pub(super) fn add(&mut self, target: Target<'_>, verbs: &[&str], why: &str) {
        for verb in verbs {
            let permission = Permission {
                namespace: target.namespace.map(str::to_owned),
                group: target.group.into(),
                resource: target.resource.into(),
                name: target.name.map(str::to_owned),
                verb: (*verb).into(),
            };
            let is_covered = self.needed.keys().any(|known| known.covers(&permission));
            if !is_covered {
                self.needed.retain(|known, _| !permission.covers(known));
                self.needed.insert(permission, why.into());
            }
        }
    }
}
