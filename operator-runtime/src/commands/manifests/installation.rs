//! The list of all objects that install an operator.
//!
//! The command `manifests` prints the list, and `chart` turns it into Helm templates. An object
//! that is added here therefore appears in both.

use serde_json::Value;

use super::{
    cert_manager,
    crd::crds_if_any,
    deployment::{Rollout, workload},
    manifest::Manifest,
    monitoring, roles, rollback, webhooks,
};
use crate::{
    Error,
    config::{Config, webhooks::WebhookMode},
    registry::Registry,
};

/// What an object is for. A Helm chart uses this to let its user switch groups of objects off.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The CRDs, and the viewer and editor roles for their objects.
    Crds,
    /// The hook that checks the CRDs before a rollback. Only a chart has it.
    RollbackHook,
    /// The ServiceMonitor, and the Service that it scrapes.
    ServiceMonitor,
    /// The alerts.
    PrometheusRule,
    /// What the operator needs in order to run. It cannot be switched off.
    Operator,
}

/// The objects that install an operator.
pub(crate) struct Installation {
    /// In the order in which they must be applied, with the Deployment last.
    pub(super) manifests: Vec<(Purpose, Manifest)>,
    /// What the user must check or add by hand.
    pub(crate) warnings: Vec<String>,
}

impl Installation {
    pub(crate) fn new(
        config: &Config,
        registry: &Registry,
        rollout: &Rollout,
    ) -> Result<Self, Error> {
        let operator = &registry.name;
        let namespace = config.printed_namespace();
        let workload = workload(registry, config, rollout)?;
        let mut crds = crds_if_any(config)?;
        let access = roles::for_operator(config, registry)?;
        let mut warnings = access.warnings;

        let mut static_webhooks = Vec::new();
        if let Some(service) = webhooks::service(&config.webhooks, registry, namespace)? {
            if config.webhooks.mode == WebhookMode::Static {
                static_webhooks = cert_manager::manifests(config, registry, &service.name);
                cert_manager::request_ca_injection(&mut crds, config, &service.name);
            } else if let Some(folder) = &config.webhooks.webhook_cert_dir {
                warnings.push(format!(
                    "the Deployment has no volume at {}; add one with the certificates",
                    folder.display()
                ));
            }
        }
        let user_roles = roles::for_users(operator, &crds);

        let mut installation = Self { manifests: Vec::new(), warnings };
        installation.add(Purpose::Crds, crds.into_iter().map(Manifest::crd).collect());
        installation.add(Purpose::Crds, user_roles);
        installation.add(Purpose::Operator, access.manifests);
        installation.add(Purpose::Operator, static_webhooks);
        if rollout.service_monitor {
            let service_and_monitor = monitoring::service_monitor(operator, namespace);
            installation.add(Purpose::ServiceMonitor, service_and_monitor);
        }
        if rollout.prometheus_rule {
            let rule = monitoring::prometheus_rule(operator, namespace)?;
            installation.add(Purpose::PrometheusRule, vec![rule]);
        }
        installation.add(Purpose::Operator, workload);
        Ok(installation)
    }

    /// The objects of a Helm chart: those of `new`, followed by the rollback hook.
    pub(super) fn for_helm(
        config: &Config,
        registry: &Registry,
        rollout: &Rollout,
    ) -> Result<Self, Error> {
        let mut installation = Self::new(config, registry, rollout)?;
        let hook = rollback::hook(config, &registry.name, rollout, &crds_if_any(config)?);
        installation.add(Purpose::RollbackHook, hook);
        Ok(installation)
    }

    fn add(&mut self, purpose: Purpose, manifests: Vec<Manifest>) {
        for manifest in manifests {
            self.manifests.push((purpose, manifest));
        }
    }

    /// The objects as JSON, in the order in which they must be applied.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &Value> {
        self.manifests.iter().map(|(_, manifest)| &manifest.json)
    }
}
