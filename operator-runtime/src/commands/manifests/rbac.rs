//! A set of permissions in which none covers another.

use std::collections::{BTreeMap, BTreeSet};

use operator_core::resource::rbac::Permission;

pub(crate) struct Permissions {
    /// Each permission, with the reason for it.
    pub(crate) needed: BTreeMap<Permission, String>,
    /// The groups and resources that the operator can do without. `doctor` only warns about them.
    pub(crate) dispensable: BTreeSet<(String, String)>,
    /// What could not be worked out.
    pub(crate) warnings: BTreeSet<String>,
}

/// Some verbs on one resource.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rule<'a> {
    pub(crate) namespace: Option<&'a str>,
    pub(crate) group: &'a str,
    pub(crate) resource: &'a str,
    pub(crate) name: Option<&'a str>,
}

impl Permissions {
    pub(crate) fn add(&mut self, rule: Rule<'_>, verbs: &[&str], why: &str) {
        for verb in verbs {
            let permission = Permission {
                namespace: rule.namespace.map(str::to_owned),
                group: rule.group.into(),
                resource: rule.resource.into(),
                name: rule.name.map(str::to_owned),
                verb: (*verb).into(),
            };
            if !self.needed.keys().any(|known| known.covers(&permission)) {
                self.needed.retain(|known, _| !permission.covers(known));
                self.needed.insert(permission, why.into());
            }
        }
    }
}

pub(crate) const CRDS: Rule<'static> = Rule {
    namespace: None,
    group: "apiextensions.k8s.io",
    resource: "customresourcedefinitions",
    name: None,
};
