//! What `doctor` warns of in a deployed operator. What it may not read, it says nothing about.

use crate::commands::admin::{CommandContext, progress};
use crate::{
    commands::manifests::admission::hooks, config::webhooks::WebhookMode,
    election::deployed::Deployed, registry::registration::Attribute,
};
use operator_core::stored::lease::{self, Lease};

/// Each with the name of its check.
pub(super) async fn warnings(context: &CommandContext) -> Vec<(&'static str, String)> {
    let CommandContext { api, config, registry, .. } = context;
    let mut warnings = Vec::new();
    for (attribute, kind) in [(Attribute::Mutate, "mutating"), (Attribute::Validate, "validating")]
    {
        let (wanted, name) =
            (hooks(registry, attribute), format!("{kind}webhookconfigurations/{}", config.name));
        if config.webhooks.mode != WebhookMode::Static || wanted.is_empty() {
            continue;
        }
        let Ok(found) =
            api.get_optional(&format!("/apis/admissionregistration.k8s.io/v1/{name}")).await
        else {
            continue;
        };
        let found = found.unwrap_or_default();
        let entries = || found["webhooks"].as_array().into_iter().flatten();
        if let Some(hook) =
            wanted.iter().find(|hook| entries().all(|entry| entry["name"] != hook.name))
        {
            warnings.push((
                "webhooks",
                format!("{name} lacks {}; apply this release's manifests", hook.name),
            ));
        } else if entries().any(|entry| entry["clientConfig"]["caBundle"].is_null()) {
            warnings.push((
                "webhooks",
                format!("{name} has no caBundle; check that cert-manager is running"),
            ));
        }
    }
    if config.election.is_some() {
        let deployed =
            Deployed { api, operator: &registry.name, namespace: Some(context.own_namespace()) };
        let is_take_over = |lease: &Lease| lease.name == lease::take_over_name(&registry.name);
        let waits =
            |seconds| progress(format!("watching the Lease of a --take-over for up to {seconds}s"));
        if let Ok(Some(Lease { holder, .. })) = deployed.renewed(is_take_over, waits).await {
            warnings.push((
                "election",
                format!("the replicas stand by for {holder}, which runs with --take-over"),
            ));
        }
    }
    warnings
}
