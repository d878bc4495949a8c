//! The Deployment, its PodDisruptionBudget and the webhooks' Service.

use serde_json::{Value, json};

use super::{
    cert_manager,
    object::{labels, object},
};
use crate::{
    Error,
    config::{Address, Config, DEFAULT_PORT, webhooks::WebhookMode},
    registry::Registry,
};

/// Time after the grace period for releasing Leases, cleanup handlers, final Events and draining
/// webhooks.
const SHUTDOWN_SECONDS: u64 = 20;
/// The `nonroot` UID of distroless images. With it, an image with a named user or none passes
/// `runAsNonRoot`.
const USER: u32 = 65532;

/// The options of `manifests`, in addition to the operator's own flags.
#[derive(Clone)]
pub(crate) struct Rollout {
    pub(crate) image: String,
    pub(crate) replicas: u16,
    pub(crate) arguments: Vec<String>,
    /// Leaves the user to the platform, as OpenShift demands.
    pub(crate) no_run_as_user: bool,
    pub(crate) service_monitor: bool,
    pub(crate) prometheus_rule: bool,
}

/// The Deployment is last.
pub(super) fn workload(
    registry: &Registry,
    config: &Config,
    rollout: &Rollout,
) -> Result<Vec<Value>, Error> {
    let (operator, namespace) = (&registry.name, config.printed_namespace());
    let health_port = match config.health {
        Address::Default => DEFAULT_PORT,
        Address::Given(address) if address.ip().is_unspecified() && address.port() != 0 => {
            address.port()
        }
        _ => {
            let why = "the kubelet could not reach this --health-addr; leave it out, or give a \
                       port like :8080";
            return Err(Error::setup(why));
        }
    };
    let service = config.webhooks.service_in_a_pod(registry, namespace)?;
    let probe = |path: &str| json!({"httpGet": {"path": path, "port": "health"}, "periodSeconds": 5, "timeoutSeconds": 3});
    let ports = [("health", health_port)]
        .into_iter()
        .chain(service.as_ref().map(|(_, port)| ("webhooks", *port)));
    let is_static = config.webhooks.mode == WebhookMode::Static;
    let certificate =
        service.as_ref().zip(config.webhooks.webhook_cert_dir.as_ref()).filter(|_| is_static);
    let user = (!rollout.no_run_as_user).then_some(USER);
    let mut container = json!({
        "name": "operator",
        "image": rollout.image,
        // Escape `$`, or the kubelet would expand `$(NAME)`.
        "args": rollout.arguments.iter().map(|argument| argument.replace('$', "$$")).collect::<Value>(),
        "ports": ports.map(|(name, port)| json!({"name": name, "containerPort": port})).collect::<Value>(),
        "livenessProbe": probe("/healthz"),
        // A watch may need our conversion webhook, so the pod must join the Service before its
        // watches sync.
        "readinessProbe": probe(if service.is_some() { "/readyz/webhooks" } else { "/readyz" }),
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    if let Some((_, folder)) = certificate {
        container["volumeMounts"] = json!([{"name": "webhook-cert", "mountPath": folder.to_string_lossy(), "readOnly": true}]);
    }
    let volumes = certificate
        .map(|((name, _), _)| json!([{"name": "webhook-cert", "secret": {"secretName": cert_manager::secret_name(name)}}]));
    let selector = json!({"matchLabels": labels(operator)});
    let pod = json!({
        "volumes": volumes,
        "serviceAccountName": operator.dashed(),
        "securityContext": {"runAsNonRoot": true, "runAsUser": user, "runAsGroup": user, "seccompProfile": {"type": "RuntimeDefault"}},
        // A Service named `operator` would inject `OPERATOR_*` variables, which are read as flags.
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": config.grace_period.as_secs().saturating_add(SHUTDOWN_SECONDS),
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector}],
        "containers": [container],
    });
    let scraping = cfg!(feature = "metrics").then(
        || json!({"prometheus.io/scrape": "true", "prometheus.io/port": health_port.to_string()}),
    );
    let template =
        json!({"metadata": {"labels": labels(operator), "annotations": scraping}, "spec": pod});
    let deployment =
        json!({"spec": {"replicas": rollout.replicas, "selector": selector, "template": template}});
    let metadata = |name: String| json!({"name": name, "namespace": namespace});
    let mut objects = Vec::new();
    if let Some((name, _)) = service {
        let spec = json!({"selector": labels(operator), "ports": [{"name": "webhooks", "port": 443, "targetPort": "webhooks"}]});
        objects.push(object("v1", "Service", metadata(name), operator, json!({"spec": spec})));
    }
    // A single replica, or one that is broken, must not block the drain of its node.
    let budget = json!({"spec": {"selector": selector, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}});
    objects.push(object(
        "policy/v1",
        "PodDisruptionBudget",
        metadata(operator.dashed()),
        operator,
        budget,
    ));
    objects.push(object(
        "apps/v1",
        "Deployment",
        metadata(operator.dashed()),
        operator,
        deployment,
    ));
    Ok(objects)
}
