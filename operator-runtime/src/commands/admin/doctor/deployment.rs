//! The warnings of `doctor` about an operator that is already deployed: its webhook configurations
//! are incomplete or left over, or its replicas stand by for a developer's local run.
//!
//! The user of `doctor` may not be allowed to read these objects. A failed read gives no warning.

use operator_core::{
    failure::Cause,
    stored::lease::{self, Lease},
};

use super::check::Check;
use crate::{
    commands::{
        admin::{
            CommandContext, progress,
            webhook_configuration::{ADMISSION_REGISTRATION, WebhookConfiguration, left_over},
        },
        manifests::admission::admission_webhooks,
    },
    config::webhooks::WebhookMode,
    election::deployed::Deployed,
    registry::registration::Attribute,
};

/// Each attribute of an admission handler, and the resource that registers such handlers.
const CONFIGURATIONS: [(Attribute, &str); 2] = [
    (Attribute::Mutate, "mutatingwebhookconfigurations"),
    (Attribute::Validate, "validatingwebhookconfigurations"),
];

/// A check for each warning. The list is empty if nothing is wrong.
pub(super) async fn warnings(context: &CommandContext) -> Vec<Check> {
    let mut checks = Vec::new();
    // Only with `--webhooks static` do the configurations come from manifests, which a person may
    // forget to apply. Otherwise the operator writes the configurations itself, or has its webhooks
    // turned off.
    if context.config.webhooks.mode == WebhookMode::Static {
        for (attribute, plural) in CONFIGURATIONS {
            if let Some(warning) = webhook_warning(context, attribute, plural).await {
                checks.push(Check::warning("webhooks", warning));
            }
        }
    }
    for resource in left_over(context).await {
        let warning = format!(
            "{resource}/{} exists, but this release has no admission webhook. Once the earlier \
             release has stopped, it blocks the writes that it covers until it is deleted",
            context.config.name
        );
        checks.push(Check::warning("webhooks", warning));
    }
    if context.config.election.is_some()
        && let Some(Lease { holder, .. }) = take_over_lease(context).await
    {
        let warning = format!("the replicas stand by for {holder}, which runs with --take-over");
        checks.push(Check::warning("election", warning));
    }
    checks
}

/// What is wrong with the configuration that should register the handlers with `attribute`.
async fn webhook_warning(
    context: &CommandContext,
    attribute: Attribute,
    plural: &str,
) -> Option<String> {
    let wanted = admission_webhooks(&context.registry, attribute);
    if wanted.is_empty() {
        return None;
    }
    let name = format!("{plural}/{}", context.config.name);
    let path = format!("{ADMISSION_REGISTRATION}/{name}");
    let installed = match context.api.get_as::<WebhookConfiguration>(&path).await {
        Ok(configuration) => Some(configuration),
        // 404: the configuration was never applied.
        Err(failure) if *failure.cause() == Cause::Gone => None,
        Err(_) => return None,
    };
    for webhook in &wanted {
        if !installed.as_ref().is_some_and(|installed| installed.has_webhook(&webhook.name)) {
            return Some(format!("{name} lacks {}; apply this release's manifests", webhook.name));
        }
    }
    if installed.is_some_and(|installed| installed.lacks_ca_bundle()) {
        return Some(format!("{name} has no caBundle; check that cert-manager is running"));
    }
    None
}

/// The Lease by which a local run with `--take-over` makes the deployed replicas stand by, if that
/// run is still renewing the Lease. Finding out can take as long as the Lease's duration.
async fn take_over_lease(context: &CommandContext) -> Option<Lease> {
    let operator = &context.registry.name;
    let deployed =
        Deployed { api: &context.api, operator, namespace: Some(context.own_namespace()) };
    let name = lease::take_over_name(operator);
    let renewed = deployed.wait_for_renewal(|lease| lease.name == name, announce_wait).await;
    // A user who may not read Leases gets no warning.
    renewed.unwrap_or(None)
}

fn announce_wait(seconds: u64) {
    progress(format!("watching the Lease of a --take-over for up to {seconds}s"));
}
