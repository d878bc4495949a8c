//! Finds the verbs that an operator lacks in order to write roles and bindings.
//!
//! Kubernetes lets nobody hand out a permission that they lack themselves. So any write of a
//! binding, even of an annotation, takes every permission of its role, or else the verb `bind`. A
//! write of a role takes `escalate` likewise. With either verb on every role the operator could make
//! itself the cluster's administrator, so the SDK never grants them. The user declares them.

use std::collections::BTreeSet;

use operator_core::resource::rbac::Permission;

use super::set::Permissions;
use crate::{config::Namespaces, registry::Registry};

const GROUP: &str = "rbac.authorization.k8s.io";

/// What it takes to write the objects of one resource.
struct Guard {
    plural: &'static str,
    is_namespaced: bool,
    verb: &'static str,
    /// The resources on which the verb can help. The first is the one that is suggested.
    roles: &'static [&'static str],
    /// The Rust type of the first of `roles`.
    role_type: &'static str,
}

const GUARDS: [Guard; 4] = [
    Guard {
        plural: "rolebindings",
        is_namespaced: true,
        verb: "bind",
        roles: &["clusterroles", "roles"],
        role_type: "ClusterRole",
    },
    Guard {
        plural: "clusterrolebindings",
        is_namespaced: false,
        verb: "bind",
        roles: &["clusterroles"],
        role_type: "ClusterRole",
    },
    Guard {
        plural: "roles",
        is_namespaced: true,
        verb: "escalate",
        roles: &["roles"],
        role_type: "Role",
    },
    Guard {
        plural: "clusterroles",
        is_namespaced: false,
        verb: "escalate",
        roles: &["clusterroles"],
        role_type: "ClusterRole",
    },
];

/// Says which verbs the user has yet to declare. Call it once all permissions are collected.
pub(super) fn check(permissions: &mut Permissions, registry: &Registry, namespaces: &Namespaces) {
    for Guard { plural, is_namespaced, verb, roles, role_type } in GUARDS {
        if needed(permissions, &["create", "patch", "update"], &[plural]).is_empty() {
            continue;
        }
        // An operator may well have each permission that it hands out itself. But the objects that
        // it handles are other people's, and can be for any role.
        let is_handled = registry
            .specs()
            .any(|spec| spec.id.group == GROUP && spec.id.plural == plural && spec.is_handled());
        let declared = needed(permissions, &[verb], roles);
        if !declared.is_empty() {
            if is_handled && let Some(names) = only_names(&declared) {
                permissions.warnings.insert(format!(
                    "the operator handles {plural}, and has `{verb}` only on {names}, so a write \
                     for another role is refused unless it has every permission of that role; \
                     have its handlers select only the {plural} for those roles"
                ));
            }
            continue;
        }
        let advice = format!(
            "the operator writes {plural}, which is refused unless it has every permission of that \
             role or the verb `{verb}`; add `#[rbac({role_type}, {verb}, names = [\"the-role\"])]` \
             or the like"
        );
        if !is_handled {
            permissions.warnings.insert(advice);
            continue;
        }
        for namespace in namespaces.to_list(is_namespaced) {
            let permission = Permission {
                namespace: namespace.map(str::to_owned),
                group: GROUP.into(),
                resource: roles[0].into(),
                name: None,
                verb: verb.into(),
            };
            permissions.undeclared.insert(permission, advice.clone());
        }
    }
}

/// The needed permissions that have one of `verbs` on one of `resources`.
fn needed<'a>(
    permissions: &'a Permissions,
    verbs: &[&str],
    resources: &[&str],
) -> Vec<&'a Permission> {
    let is_wanted = |known: &&Permission| {
        known.group == GROUP
            && verbs.contains(&known.verb.as_str())
            && resources.contains(&known.resource.as_str())
    };
    permissions.needed.keys().filter(is_wanted).collect()
}

/// The names that `permissions` are limited to. `None` if one of them is for any name.
fn only_names(permissions: &[&Permission]) -> Option<String> {
    let mut names = BTreeSet::new();
    for permission in permissions {
        names.insert(permission.name.as_deref()?);
    }
    Some(Vec::from_iter(names).join(", "))
}
