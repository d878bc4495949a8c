//! The children and the status that each Thing gets in the benchmark's application. Both contenders
//! compile this file, so they build the same objects.

use std::sync::LazyLock;

use k8s_openapi::{
    ByteString,
    api::{
        apps::v1::{Deployment, DeploymentSpec},
        core::v1::{
            Container, ContainerPort, EnvFromSource, EnvVar, HTTPGetAction, PodSpec,
            PodTemplateSpec, Probe, ResourceRequirements, Secret, SecretEnvSource, Service,
            ServicePort, ServiceSpec,
        },
    },
    apimachinery::pkg::{
        api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString,
    },
};
use kube::{ResourceExt, api::ObjectMeta};

use crate::thing::{Thing, ThingStatus};

/// The parts `plan` and `waiting` set the variable `IMAGE`, to stand for a new release.
static IMAGE: LazyLock<String> =
    LazyLock::new(|| std::env::var("IMAGE").unwrap_or_else(|_| "example.com/app:1.2.3".into()));

fn metadata(thing: &Thing) -> ObjectMeta {
    let labels = [
        ("app.kubernetes.io/name", thing.name_any()),
        ("app.kubernetes.io/managed-by", "bench".into()),
    ];
    let labels = Some(labels.map(|(key, value)| (key.into(), value)).into());
    ObjectMeta { name: Some(thing.name_any()), labels, ..Default::default() }
}

fn variable(name: &str, value: String) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value), ..Default::default() }
}

pub fn deployment(thing: &Thing) -> Deployment {
    let amounts = [("cpu", "100m"), ("memory", "128Mi")]
        .map(|(key, amount)| (key.into(), Quantity(amount.into())));
    let health = HTTPGetAction {
        path: Some("/healthz".into()),
        port: IntOrString::Int(8080),
        ..Default::default()
    };
    let container = Container {
        name: "app".into(),
        image: Some(IMAGE.clone()),
        env: Some(vec![
            variable("NAME", thing.name_any()),
            variable("SIZE", thing.spec.size.to_string()),
        ]),
        env_from: Some(vec![EnvFromSource {
            secret_ref: Some(SecretEnvSource { name: thing.name_any(), optional: None }),
            ..Default::default()
        }]),
        ports: Some(vec![ContainerPort {
            name: Some("http".into()),
            container_port: 8080,
            ..Default::default()
        }]),
        readiness_probe: Some(Probe { http_get: Some(health), ..Default::default() }),
        resources: Some(ResourceRequirements {
            requests: Some(amounts.into()),
            ..Default::default()
        }),
        ..Default::default()
    };
    let labels = metadata(thing).labels;
    let spec = DeploymentSpec {
        replicas: Some(3),
        selector: LabelSelector { match_labels: labels.clone(), ..Default::default() },
        template: PodTemplateSpec {
            metadata: Some(ObjectMeta { labels, ..Default::default() }),
            spec: Some(PodSpec { containers: vec![container], ..Default::default() }),
        },
        ..Default::default()
    };
    Deployment { metadata: metadata(thing), spec: Some(spec), status: None }
}

/// The Service is headless, since the control plane has too few cluster IPs for all Things.
pub fn service(thing: &Thing) -> Service {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        selector: metadata(thing).labels,
        ports: Some(vec![ServicePort {
            name: Some("http".into()),
            port: 8080,
            ..Default::default()
        }]),
        ..Default::default()
    };
    Service { metadata: metadata(thing), spec: Some(spec), status: None }
}

pub fn secret(thing: &Thing) -> Secret {
    let data = [("token".into(), ByteString(thing.spec.payload.clone().into()))];
    Secret { metadata: metadata(thing), data: Some(data.into()), ..Default::default() }
}

/// The Thing's size plus its Deployment's ready replicas, so that a rollout changes the status.
pub fn status(thing: &Thing, deployment: &Deployment) -> ThingStatus {
    let ready = deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0);
    ThingStatus { size: thing.spec.size.saturating_add_signed(ready) }
}
