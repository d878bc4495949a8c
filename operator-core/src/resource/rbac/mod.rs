//! The permissions that an operator needs, and the RBAC rules that grant exactly those.
//!
//! A [`Permission`] is the smallest unit: one verb on one resource. The SDK collects permissions
//! from the operator's handlers, and [`rules`] turns them into Roles that grant nothing more.

mod built_in;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde_json::{Value, json};

pub use self::built_in::BuiltIn;

/// One verb on one resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    /// The namespace in which it applies; `None` for the whole cluster.
    pub namespace: Option<String>,
    /// The API group; empty for the core group.
    pub group: String,
    /// The plural, perhaps with a subresource: `pods` or `pods/exec`.
    pub resource: String,
    /// The name of the one object that it is for; `None` for all objects.
    pub name: Option<String>,
    /// Such as `get` or `patch`.
    pub verb: String,
}

impl Permission {
    /// Whether this permission grants all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.group == other.group
            && self.resource == other.resource
            && self.verb == other.verb
            && (self.namespace.is_none() || self.namespace == other.namespace)
            && (self.name.is_none() || self.name == other.name)
    }

    /// The plural, and the subresource if there is one.
    pub fn parts(&self) -> (&str, Option<&str>) {
        match self.resource.split_once('/') {
            Some((plural, subresource)) => (plural, Some(subresource)),
            None => (&self.resource, None),
        }
    }
}

/// Such as `patch databases.example.com/status in shop`.
impl fmt::Display for Permission {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plural, subresource) = self.parts();
        write!(out, "{} {plural}", self.verb)?;
        if !self.group.is_empty() {
            write!(out, ".{}", self.group)?;
        }
        if let Some(subresource) = subresource {
            write!(out, "/{subresource}")?;
        }
        if let Some(name) = &self.name {
            write!(out, " {name}")?;
        }
        if let Some(namespace) = &self.namespace {
            write!(out, " in {namespace}")?;
        }
        Ok(())
    }
}

/// Splits `deployments.apps/scale` into the group `apps` and the resource `deployments/scale`, in
/// that order.
pub fn split_group(target: &str) -> (String, String) {
    let slash = target.find('/').unwrap_or(target.len());
    let (plural_and_group, slash_and_subresource) = target.split_at(slash);
    let (plural, group) = plural_and_group.split_once('.').unwrap_or((plural_and_group, ""));
    (group.into(), format!("{plural}{slash_and_subresource}"))
}

/// The `rules` of the Role for each namespace, and under `None` those of the ClusterRole.
/// Permissions that differ only in their verb share a rule.
pub fn rules<'a>(
    permissions: impl IntoIterator<Item = &'a Permission>,
) -> BTreeMap<Option<String>, Vec<Value>> {
    let mut verbs_by_target: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for Permission { namespace, group, resource, name, verb } in permissions {
        verbs_by_target.entry((namespace, group, resource, name)).or_default().insert(verb);
    }
    let mut rules_by_namespace: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ((namespace, group, resource, name), verbs) in verbs_by_target {
        let mut rule = json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
        if let Some(name) = name {
            rule["resourceNames"] = json!([name]);
        }
        rules_by_namespace.entry(namespace.clone()).or_default().push(rule);
    }
    rules_by_namespace
}
