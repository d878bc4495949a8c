//! The objects that run the operator's pods: the Deployment, its PodDisruptionBudget, and the
//! Service that leads to the webhooks.
//!
//! The pods meet the `restricted` Pod Security Standard.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy},
        core::v1::{
            Capabilities, Container, ContainerPort, HTTPGetAction, PodSecurityContext, PodSpec,
            PodTemplateSpec, Probe, ResourceRequirements, SeccompProfile, SecretVolumeSource,
            SecurityContext, Service, ServicePort, ServiceSpec, TopologySpreadConstraint, Volume,
            VolumeMount,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{
        api::resource::Quantity, apis::meta::v1::ObjectMeta, util::intstr::IntOrString,
    },
};
use operator_core::name::OperatorName;

use super::{
    cert_manager,
    manifest::{Manifest, labels, metadata_in, pod_selector},
    webhooks::{self, SERVICE_PORT, WebhookService},
};
use crate::{
    Error,
    config::{Address, Config, DEFAULT_PORT, webhooks::WebhookMode},
    registry::Registry,
};

/// How long a pod gets after the handlers' grace period, to release its Leases, run cleanup
/// handlers, post its last Events and answer its last webhook requests.
const SHUTDOWN_SECONDS: u64 = 20;
/// The `nonroot` UID of distroless images. Under `runAsNonRoot`, the kubelet refuses an image whose
/// user is a name or is not set, unless the pod gives a numeric UID.
const NONROOT_UID: i64 = 65532;

/// The name of the container port for the probes and the metrics.
pub(super) const HEALTH_PORT_NAME: &str = "health";
const WEBHOOK_PORT_NAME: &str = "webhooks";
const CERTIFICATE_VOLUME: &str = "webhook-cert";

/// How the operator is deployed: the options of `manifests` and `chart`, other than the operator's
/// own flags.
#[derive(Clone)]
pub(crate) struct Rollout {
    pub(crate) image: String,
    pub(crate) replicas: u16,
    /// The flags that the container is started with.
    pub(crate) arguments: Vec<String>,
    /// Lets the platform choose the pod's user, as OpenShift demands.
    pub(crate) no_run_as_user: bool,
    /// Adds a ServiceMonitor for the Prometheus Operator.
    pub(crate) service_monitor: bool,
    /// Adds the alerts, as a PrometheusRule.
    pub(crate) prometheus_rule: bool,
}

impl Rollout {
    /// The pod's user and group ID. `None` lets the platform choose them.
    pub(super) fn run_as_user(&self) -> Option<i64> {
        if self.no_run_as_user { None } else { Some(NONROOT_UID) }
    }
}

/// The webhooks' Service if there is one, the PodDisruptionBudget, and last the Deployment.
pub(super) fn workload(
    registry: &Registry,
    config: &Config,
    rollout: &Rollout,
) -> Result<Vec<Manifest>, Error> {
    let operator = &registry.name;
    let namespace = config.printed_namespace();
    let pod = OperatorPod {
        operator,
        config,
        rollout,
        health_port: health_port(config)?,
        webhook_service: webhooks::service(&config.webhooks, registry, namespace)?,
    };

    let mut manifests = Vec::new();
    if let Some(service) = &pod.webhook_service {
        manifests.push(Manifest::built_in(&webhook_service(operator, namespace, &service.name)));
    }
    manifests.push(Manifest::built_in(&disruption_budget(operator, namespace)));
    manifests.push(Manifest::built_in(&deployment(&pod, namespace)));
    Ok(manifests)
}

/// The port of `--health-addr`. It fails if the kubelet could not reach that address.
pub(super) fn health_port(config: &Config) -> Result<u16, Error> {
    match config.health {
        Address::Default => Ok(DEFAULT_PORT),
        Address::Given(address) if address.ip().is_unspecified() && address.port() != 0 => {
            Ok(address.port())
        }
        _ => Err(Error::setup(
            "the kubelet could not reach this --health-addr; leave it out, or give a port like \
             :8080",
        )),
    }
}

fn webhook_service(operator: &OperatorName, namespace: &str, name: &str) -> Service {
    let port = ServicePort {
        name: Some(WEBHOOK_PORT_NAME.into()),
        port: SERVICE_PORT.into(),
        target_port: Some(IntOrString::String(WEBHOOK_PORT_NAME.into())),
        ..Default::default()
    };
    Service {
        metadata: metadata_in(operator, namespace, name),
        spec: Some(ServiceSpec {
            selector: Some(labels(operator)),
            ports: Some(vec![port]),
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// Lets a drain evict one replica at a time, and never blocks a drain for good. With `minAvailable`
/// instead of `maxUnavailable`, an operator's only replica could not be evicted. `AlwaysAllow` lets
/// a drain evict a replica that is not ready.
fn disruption_budget(operator: &OperatorName, namespace: &str) -> PodDisruptionBudget {
    PodDisruptionBudget {
        metadata: metadata_in(operator, namespace, &operator.dashed()),
        spec: Some(PodDisruptionBudgetSpec {
            selector: Some(pod_selector(operator)),
            max_unavailable: Some(IntOrString::Int(1)),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
            ..Default::default()
        }),
        ..Default::default()
    }
}

#[allow(clippy::useless_conversion, reason = "`spec` is an `Option` only before Kubernetes 1.37")]
fn deployment(pod: &OperatorPod<'_>, namespace: &str) -> Deployment {
    // In a rolling update without an election, the old and the new pod would both run handlers.
    let recreate = DeploymentStrategy { type_: Some("Recreate".into()), rolling_update: None };
    let spec = DeploymentSpec {
        strategy: if pod.config.election.is_some() { None } else { Some(recreate) },
        replicas: Some(pod.rollout.replicas.into()),
        selector: pod_selector(pod.operator),
        template: pod.template(),
        ..Default::default()
    };
    Deployment {
        metadata: metadata_in(pod.operator, namespace, &pod.operator.dashed()),
        spec: spec.into(),
        ..Default::default()
    }
}

/// What the Deployment's pod template is built from.
struct OperatorPod<'a> {
    operator: &'a OperatorName,
    config: &'a Config,
    rollout: &'a Rollout,
    health_port: u16,
    /// `None` if the pod serves no webhooks.
    webhook_service: Option<WebhookService>,
}

/// The Secret in which cert-manager stores the webhooks' certificate, and where the pod mounts it.
struct CertificateVolume {
    volume: Volume,
    mount: VolumeMount,
}

impl OperatorPod<'_> {
    fn template(&self) -> PodTemplateSpec {
        let mut container = self.container();
        let mut volumes = None;
        if let Some(certificate) = self.certificate_volume() {
            container.volume_mounts = Some(vec![certificate.mount]);
            volumes = Some(vec![certificate.volume]);
        }
        let spec = PodSpec {
            volumes,
            termination_grace_period_seconds: Some(self.termination_grace_seconds()),
            topology_spread_constraints: Some(vec![self.spread_over_nodes()]),
            ..pod(self.rollout, container, &self.operator.dashed())
        };
        let metadata = ObjectMeta {
            labels: Some(labels(self.operator)),
            annotations: pod_annotations(self.health_port),
            ..Default::default()
        };
        PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
    }

    fn container(&self) -> Container {
        let mut ports = vec![container_port(HEALTH_PORT_NAME, self.health_port)];
        let mut readiness_path = "/readyz";
        if let Some(service) = &self.webhook_service {
            ports.push(container_port(WEBHOOK_PORT_NAME, service.target_port));
            // `/readyz` waits for the watches, and a watch may need the operator's own conversion
            // webhook. The API server reaches that webhook only in a ready pod, so with `/readyz`
            // the pod might never become ready. It must be ready as soon as it serves webhooks.
            readiness_path = "/readyz/webhooks";
        }
        Container {
            ports: Some(ports),
            liveness_probe: Some(probe("/healthz")),
            readiness_probe: Some(probe(readiness_path)),
            ..container(self.rollout)
        }
    }

    /// The volume with the webhooks' certificate. `None` unless the pod serves webhooks with
    /// `--webhooks static`.
    fn certificate_volume(&self) -> Option<CertificateVolume> {
        if self.config.webhooks.mode != WebhookMode::Static {
            return None;
        }
        let service = self.webhook_service.as_ref()?;
        let folder = self.config.webhooks.webhook_cert_dir.as_ref()?;
        let volume = Volume {
            name: CERTIFICATE_VOLUME.into(),
            secret: Some(SecretVolumeSource {
                secret_name: Some(cert_manager::secret_name(&service.name)),
                ..Default::default()
            }),
            ..Default::default()
        };
        let mount = VolumeMount {
            name: CERTIFICATE_VOLUME.into(),
            mount_path: folder.to_string_lossy().into_owned(),
            read_only: Some(true),
            ..Default::default()
        };
        Some(CertificateVolume { volume, mount })
    }

    fn termination_grace_seconds(&self) -> i64 {
        let seconds = self.config.grace_period.as_secs().saturating_add(SHUTDOWN_SECONDS);
        i64::try_from(seconds).unwrap_or(i64::MAX)
    }

    /// Prefers different nodes for the replicas. If there is only one node, they all run there.
    fn spread_over_nodes(&self) -> TopologySpreadConstraint {
        TopologySpreadConstraint {
            max_skew: 1,
            topology_key: "kubernetes.io/hostname".into(),
            when_unsatisfiable: "ScheduleAnyway".into(),
            label_selector: Some(pod_selector(self.operator)),
            ..Default::default()
        }
    }
}

/// A pod that carries out one of the operator's commands, with the flags of the Deployment.
pub(super) fn command_pod(rollout: &Rollout, command: &str, account: &str) -> PodSpec {
    let mut container = container(rollout);
    container.args.get_or_insert_default().insert(0, command.into());
    PodSpec { restart_policy: Some("Never".into()), ..pod(rollout, container, account) }
}

/// The part of a pod's spec that the Deployment and the Job of the rollback hook share.
fn pod(rollout: &Rollout, container: Container, account: &str) -> PodSpec {
    let security_context = PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: rollout.run_as_user(),
        run_as_group: rollout.run_as_user(),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    PodSpec {
        containers: vec![container],
        service_account_name: Some(account.into()),
        security_context: Some(security_context),
        // A Service named `operator` would inject `OPERATOR_*` variables into the pod, and the
        // operator would read them as flags.
        enable_service_links: Some(false),
        ..Default::default()
    }
}

/// The part of a container that the Deployment and the Job of the rollback hook share.
fn container(rollout: &Rollout) -> Container {
    // `$` is escaped, or the kubelet would expand `$(NAME)`.
    let arguments = rollout.arguments.iter().map(|argument| argument.replace('$', "$$"));
    Container {
        name: "operator".into(),
        image: Some(rollout.image.clone()),
        args: Some(arguments.collect()),
        resources: Some(resources()),
        security_context: Some(container_security_context()),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Default::default()
    }
}

/// The annotations by which a Prometheus without the Prometheus Operator finds the metrics. `None`
/// in a build without the feature `metrics`.
pub(super) fn pod_annotations(health_port: u16) -> Option<BTreeMap<String, String>> {
    if !cfg!(feature = "metrics") {
        return None;
    }
    Some(BTreeMap::from([
        ("prometheus.io/scrape".into(), "true".into()),
        ("prometheus.io/port".into(), health_port.to_string()),
    ]))
}

/// The container's requests. It has no limits.
pub(super) fn resources() -> ResourceRequirements {
    let requests = BTreeMap::from([
        ("cpu".into(), Quantity("10m".into())),
        ("memory".into(), Quantity("64Mi".into())),
    ]);
    ResourceRequirements { requests: Some(requests), ..Default::default() }
}

fn container_security_context() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), ..Default::default() }),
        ..Default::default()
    }
}

fn container_port(name: &str, port: u16) -> ContainerPort {
    ContainerPort { name: Some(name.into()), container_port: port.into(), ..Default::default() }
}

fn probe(path: &str) -> Probe {
    Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String(HEALTH_PORT_NAME.into()),
            ..Default::default()
        }),
        period_seconds: Some(5),
        timeout_seconds: Some(3),
        ..Default::default()
    }
}
