//! Finds the verbs that an operator lacks in order to write roles and bindings.
//!
//! Kubernetes lets nobody hand out a permission that they lack themselves. So to write a binding,
//! even just an annotation on it, the operator needs every permission of the bound role, or else
//! the verb `bind` on that role. To write a role, it needs every permission in that role, or else
//! the verb `escalate`. With either verb on every role the operator could make itself the cluster's
//! administrator, so the SDK never grants these verbs by itself. The user declares them with
//! `#[rbac]`.

use std::collections::BTreeSet;

use operator_core::resource::rbac::Permission;

use super::set::Permissions;
use crate::{config::Namespaces, registry::Registry};

const GROUP: &str = "rbac.authorization.k8s.io";

/// The extra verb that Kubernetes demands for writing one kind of role or binding.
struct Guard {
    /// The resource that is written.
    plural: &'static str,
    is_namespaced: bool,
    /// `bind` or `escalate`.
    verb: &'static str,
    /// The resources on which `verb` can be granted to allow the write. The advice to the user
    /// suggests the first.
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

/// Adds a warning or an undeclared permission for each verb that the user has yet to declare. Call
/// it once all other permissions are collected.
pub(super) fn check(permissions: &mut Permissions, registry: &Registry, namespaces: &Namespaces) {
    for Guard { plural, is_namespaced, verb, roles, role_type } in GUARDS {
        if needed(permissions, &["create", "patch", "update"], &[plural]).is_empty() {
            continue;
        }
        // If the operator only creates its own roles and bindings, it may well have every
        // permission that they hand out, so a missing verb is only a warning. If it has handlers
        // for this resource, it writes other people's objects, which can be for any role. The verb
        // is then required.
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

/// The names that `permissions` are limited to, joined with commas. `None` if one of the
/// permissions is for objects of any name.
fn only_names(permissions: &[&Permission]) -> Option<String> {
    let mut names = BTreeSet::new();
    for permission in permissions {
        names.insert(permission.name.as_deref()?);
    }
    Some(Vec::from_iter(names).join(", "))
}
