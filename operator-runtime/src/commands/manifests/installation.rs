//! All that installs an operator. `manifests` prints it, and `chart` makes templates of it.

use serde_json::Value;

use super::{
    cert_manager,
    crd::crd_values,
    deployment::{Rollout, workload},
    monitoring, roles,
};
use crate::{
    Error,
    config::{Config, webhooks::WebhookMode},
    registry::Registry,
};

/// What an object is for. A chart has a switch for each but the last.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Crds,
    ServiceMonitor,
    PrometheusRule,
    Operator,
}

pub(crate) struct Installation {
    /// In the order in which they are applied.
    pub(super) objects: Vec<(Purpose, Value)>,
    pub(crate) warnings: Vec<String>,
}

impl Installation {
    pub(crate) fn new(
        config: &Config,
        registry: &Registry,
        rollout: &Rollout,
    ) -> Result<Self, Error> {
        let (operator, namespace, webhooks) =
            (&registry.name, config.printed_namespace(), &config.webhooks);
        let workload = workload(registry, config, rollout)?;
        let (mut crds, (access, mut warnings)) =
            (crd_values(config)?, roles::access(config, registry)?);
        let mut certificates = Vec::new();
        match (webhooks.service_in_a_pod(registry, namespace)?, &webhooks.webhook_cert_dir) {
            (Some((service, _)), _) if webhooks.mode == WebhookMode::Static => {
                certificates = cert_manager::objects(config, registry, &service);
                for crd in crds.iter_mut().filter(|crd| crd["spec"]["conversion"].is_object()) {
                    operator_core::json::patch::merge(
                        &mut crd["metadata"]["annotations"],
                        &cert_manager::injection(config, &service),
                    );
                }
            }
            (Some(_), Some(folder)) => warnings.push(format!(
                "the Deployment has no volume at {}; add one with the certificates",
                folder.display()
            )),
            _ => {}
        }
        let for_users = roles::for_users(operator, &crds);
        let mut objects = Vec::new();
        let mut add = |purpose, more: Vec<Value>| {
            objects.extend(more.into_iter().map(|object| (purpose, object)))
        };
        add(Purpose::Crds, [crds, for_users].concat());
        add(Purpose::Operator, [access, certificates].concat());
        if rollout.service_monitor {
            add(Purpose::ServiceMonitor, monitoring::service_monitor(operator, namespace).into());
        }
        if rollout.prometheus_rule {
            add(Purpose::PrometheusRule, vec![monitoring::prometheus_rule(operator, namespace)?]);
        }
        add(Purpose::Operator, workload);
        Ok(Self { objects, warnings })
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().map(|(_, object)| object)
    }
}

/// A name that no other object of an installation has, and that any file system takes.
pub(super) fn file_name(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_lowercase();
    let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
    // The operator has one role and binding in each namespace.
    let name = if matches!(&*kind, "role" | "rolebinding") {
        &metadata["namespace"]
    } else {
        &metadata["name"]
    };
    format!("{kind}-{}.yaml", text(name).replace(':', "_"))
}
