//! The ServiceAccount, its roles, the Deployment and the webhooks' Service.

use operator_core::{name::OperatorName, patch, rbac};
use serde_json::{Value, json};

use super::rbac::Permissions;
use crate::{
    Error,
    config::{Address, Config, DEFAULT_PORT},
    registry::Registry,
};

const RBAC: &str = "rbac.authorization.k8s.io";
/// Time after the grace period for releasing Leases, cleanup handlers, final Events and draining webhooks.
const SHUTDOWN_SECONDS: u64 = 20;
/// The `nonroot` UID of distroless images. With it, an image with a named user or none passes `runAsNonRoot`.
const USER: u32 = 65532;

/// The options of `manifests`, in addition to the operator's own flags.
pub(crate) struct Rollout {
    pub(crate) image: String,
    pub(crate) replicas: u16,
    pub(crate) arguments: Vec<String>,
}

fn labels(operator: &OperatorName) -> Value {
    json!({"app.kubernetes.io/name": operator.as_str()})
}

fn object(api_version: &str, kind: &str, metadata: Value, operator: &OperatorName, mut rest: Value) -> Value {
    patch::merge(&mut rest, &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}));
    rest["metadata"]["labels"] = labels(operator);
    patch::drop_nulls(&mut rest);
    rest
}

/// The ServiceAccount, and the roles and bindings that give it `permissions`.
pub(crate) fn access(operator: &OperatorName, own_namespace: &str, permissions: &Permissions) -> Vec<Value> {
    let account = json!({"name": operator.dashed(), "namespace": own_namespace});
    let subjects = json!([{"kind": "ServiceAccount", "name": operator.dashed(), "namespace": own_namespace}]);
    let mut objects = vec![object("v1", "ServiceAccount", account, operator, json!({}))];
    // Two installations in different namespaces must not replace each other's bindings.
    let (name, api_version) = (format!("{}:{own_namespace}", operator.as_str()), format!("{RBAC}/v1"));
    for (namespace, rules) in rbac::rules(permissions.needed.keys()) {
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let metadata = json!({"name": name, "namespace": namespace});
        let binding =
            json!({"roleRef": {"apiGroup": RBAC, "kind": kind, "name": name}, "subjects": subjects});
        objects.push(object(&api_version, kind, metadata.clone(), operator, json!({"rules": rules})));
        objects.push(object(&api_version, &format!("{kind}Binding"), metadata, operator, binding));
    }
    objects
}

/// The Service, if there are webhooks, and the Deployment.
pub(crate) fn workload(registry: &Registry, config: &Config, rollout: &Rollout) -> Result<Vec<Value>, Error> {
    let (operator, namespace) = (&registry.name, config.printed_namespace());
    let health_port = match config.health {
        Address::Default => DEFAULT_PORT,
        Address::Given(address) if address.ip().is_unspecified() && address.port() != 0 => address.port(),
        _ => {
            let why =
                "the kubelet could not reach this --health-addr; leave it out, or give a port like :8080";
            return Err(Error::setup(why));
        }
    };
    let service = config.webhooks.service_in_a_pod(registry, namespace)?;
    let probe = |path: &str| json!({"httpGet": {"path": path, "port": "health"}, "periodSeconds": 5, "timeoutSeconds": 3});
    let ports =
        [("health", health_port)].into_iter().chain(service.as_ref().map(|(_, port)| ("webhooks", *port)));
    let container = json!({
        "name": "operator",
        "image": rollout.image,
        // Escape `$`, or the kubelet would expand `$(NAME)`.
        "args": rollout.arguments.iter().map(|argument| argument.replace('$', "$$")).collect::<Value>(),
        "ports": ports.map(|(name, port)| json!({"name": name, "containerPort": port})).collect::<Value>(),
        "livenessProbe": probe("/healthz"),
        // A watch may need our conversion webhook, so the pod must join the Service before its watches sync.
        "readinessProbe": probe(if service.is_some() { "/readyz/webhooks" } else { "/readyz" }),
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    let selector = json!({"matchLabels": labels(operator)});
    let pod = json!({
        "serviceAccountName": operator.dashed(),
        "securityContext": {"runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "seccompProfile": {"type": "RuntimeDefault"}},
        // A Service named `operator` would inject `OPERATOR_*` variables, which are read as flags.
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": config.grace_period.as_secs().saturating_add(SHUTDOWN_SECONDS),
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector}],
        "containers": [container],
    });
    let scraping = cfg!(feature = "metrics")
        .then(|| json!({"prometheus.io/scrape": "true", "prometheus.io/port": health_port.to_string()}));
    let template = json!({"metadata": {"labels": labels(operator), "annotations": scraping}, "spec": pod});
    let deployment =
        json!({"spec": {"replicas": rollout.replicas, "selector": selector, "template": template}});
    let metadata = |name: String| json!({"name": name, "namespace": namespace});
    let mut objects = Vec::new();
    if let Some((name, _)) = service {
        let spec = json!({"selector": labels(operator), "ports": [{"name": "webhooks", "port": 443, "targetPort": "webhooks"}]});
        objects.push(object("v1", "Service", metadata(name), operator, json!({"spec": spec})));
    }
    objects.push(object("apps/v1", "Deployment", metadata(operator.dashed()), operator, deployment));
    Ok(objects)
}
