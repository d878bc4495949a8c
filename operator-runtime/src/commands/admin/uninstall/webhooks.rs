//! Deletes the operator's admission webhook configurations, for `uninstall`.
//!
//! A deployed operator names its configurations after itself, and a local run adds `.local-` and a
//! suffix to that name. Both sorts are deleted. A configuration that calls a Service outside
//! `--own-namespace` belongs to another installation of the same operator, and is left alone.

use operator_core::{client::Verb, failure::Cause};
use serde_json::json;

use super::{
    Options,
    change::{Change, Removed},
};
use crate::{
    Error,
    commands::admin::{
        CommandContext, progress,
        webhook_configuration::{
            ADMISSION_REGISTRATION, WebhookConfiguration, WebhookConfigurationList,
        },
    },
};

const KINDS: [&str; 2] = ["mutatingwebhookconfiguration", "validatingwebhookconfiguration"];

/// Deletes this installation's configurations, and returns a row of the report for each. A dry run
/// only returns the rows.
pub(super) async fn remove(
    context: &CommandContext,
    options: &Options<'_>,
) -> Result<Vec<Change>, Error> {
    let mut changes = Vec::new();
    for kind in KINDS {
        for configuration in list(context, kind).await? {
            let name = configuration.name();
            if !is_named_after(name, context.registry.name.as_str()) {
                continue;
            }
            if let Some(own_namespace) = context.config.own_namespace.as_deref()
                && let Some(namespace) = configuration.service_namespace()
                && namespace != own_namespace
            {
                progress(format!(
                    "leaving {kind}/{name}, which is for --own-namespace {namespace}"
                ));
                continue;
            }
            changes.push(delete(context, kind, name, options).await);
        }
    }
    Ok(changes)
}

async fn list(context: &CommandContext, kind: &str) -> Result<Vec<WebhookConfiguration>, Error> {
    let path = format!("{ADMISSION_REGISTRATION}/{kind}s");
    let has_webhooks = !context.registry.webhooks.is_empty();
    match context.api.list_as::<WebhookConfigurationList>(&path).await {
        Ok(list) => Ok(list.items),
        // A release without webhooks has no permission to list their configurations. The list was
        // only tried in case an earlier release has left some.
        Err(failure) if *failure.cause() == Cause::Rbac && !has_webhooks => Ok(Vec::new()),
        Err(failure) => Err(Error::request(format!("list {kind}s"), failure)),
    }
}

fn is_named_after(configuration: &str, operator: &str) -> bool {
    match configuration.strip_prefix(operator) {
        Some(suffix) => suffix.is_empty() || suffix.starts_with(".local-"),
        None => false,
    }
}

async fn delete(context: &CommandContext, kind: &str, name: &str, options: &Options<'_>) -> Change {
    let mut change = Change {
        namespace: None,
        object: format!("{kind}/{name}"),
        removes: vec![Removed::Webhooks],
        skips_delete_handlers: false,
        error: None,
    };
    if options.dry_run {
        return change;
    }
    let path = format!("{ADMISSION_REGISTRATION}/{kind}s/{name}");
    if let Err(failure) = context.api.write(Verb::DELETE, &path, &json!({})).await
        && *failure.cause() != Cause::Gone
    {
        change.error = Some(failure.to_string());
    }
    change
}
