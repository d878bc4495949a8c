//! The operator's ServiceAccount and roles, and the roles for the users of its CRDs.

use std::collections::HashMap;

use operator_core::{name::OperatorName, resource::rbac};
use serde_json::{Value, json};

use super::{object::object, permissions};
use crate::{
    Error,
    config::{Config, Namespaces},
    registry::Registry,
};

const RBAC: &str = "rbac.authorization.k8s.io";

/// The ServiceAccount, and the roles and bindings that give it the least that it needs. Also what
/// could not be worked out.
pub(crate) fn access(
    config: &Config,
    registry: &Registry,
) -> Result<(Vec<Value>, Vec<String>), Error> {
    let (operator, own_namespace) = (&registry.name, config.printed_namespace());
    // Roles cannot be printed for namespaces that are yet to come.
    let scope = config.namespaces.fixed().unwrap_or(Namespaces::All);
    let permissions =
        permissions::needed(config, registry, own_namespace, &scope, &HashMap::new())?;
    let account = json!({"name": operator.dashed(), "namespace": own_namespace});
    let subjects =
        json!([{"kind": "ServiceAccount", "name": operator.dashed(), "namespace": own_namespace}]);
    let mut objects = vec![object("v1", "ServiceAccount", account, operator, json!({}))];
    // Two installations in different namespaces must not replace each other's bindings.
    let (name, api_version) =
        (format!("{}:{own_namespace}", operator.as_str()), format!("{RBAC}/v1"));
    for (namespace, rules) in rbac::rules(permissions.needed.keys()) {
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let metadata = json!({"name": name, "namespace": namespace});
        let binding = json!({"roleRef": {"apiGroup": RBAC, "kind": kind, "name": name}, "subjects": subjects});
        objects.push(object(
            &api_version,
            kind,
            metadata.clone(),
            operator,
            json!({"rules": rules}),
        ));
        objects.push(object(&api_version, &format!("{kind}Binding"), metadata, operator, binding));
    }
    Ok((objects, permissions.warnings.into_iter().collect()))
}

/// A viewer and an editor of the CRDs' objects. They are neither bound nor aggregated, since an
/// editor commands all that the operator may do.
pub(super) fn for_users(operator: &OperatorName, crds: &[Value]) -> Vec<Value> {
    const READ: [&str; 3] = ["get", "list", "watch"];
    const WRITE: [&str; 5] = ["create", "delete", "deletecollection", "patch", "update"];
    let role = |(name, verbs): (&str, Vec<&str>)| {
        let rules = crds.iter().map(|crd| {
            let plural = crd["spec"]["names"]["plural"].as_str().unwrap_or_default();
            let mut versions = crd["spec"]["versions"].as_array().into_iter().flatten();
            let scale = versions
                .any(|it| it["subresources"]["scale"].is_object())
                .then(|| format!("{plural}/scale"));
            let resources: Vec<_> = [plural.to_owned()].into_iter().chain(scale).collect();
            json!({"apiGroups": [crd["spec"]["group"]], "resources": resources, "verbs": verbs})
        });
        // With a dot, no namespace's name gives one of the operator's own roles this name.
        let metadata = json!({"name": format!("{}.{name}", operator.as_str())});
        object(
            &format!("{RBAC}/v1"),
            "ClusterRole",
            metadata,
            operator,
            json!({"rules": rules.collect::<Value>()}),
        )
    };
    let roles = [("viewer", READ.to_vec()), ("editor", [&READ[..], &WRITE].concat())];
    roles.into_iter().filter(|_| !crds.is_empty()).map(role).collect()
}
