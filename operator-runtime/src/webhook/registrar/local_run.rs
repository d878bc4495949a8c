//! What the registrar does only for a local run, which is an operator started with `--webhook-url`.
//!
//! A local run has webhook configurations of its own, named `OPERATOR.local-HASH`. While nothing
//! answers at their URL, the API server rejects the writes that they cover. So a local run checks
//! its URL, points out the configurations of other runs, and deletes its own when it stops.

use std::time::Duration;

use operator_core::{client::Transport, failure::Cause};
use serde::Deserialize;
use tokio::time::timeout;

use super::{
    OwnWebhooks,
    configuration::{Configuration, Stored},
};
use crate::{config::webhooks::Endpoint, registry::conversions::Conversion};

const OWN_URL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct ConfigurationList {
    items: Vec<Stored>,
}

/// Logs the configurations of other local runs, which a crash may have left behind.
pub(super) async fn log_other_runs(own: &OwnWebhooks, configurations: &[Configuration]) {
    let prefix = format!("{}.local-", own.cluster.name.as_str());
    for configuration in configurations {
        if !configuration.is_used(&own.registry) {
            continue;
        }
        // The log line is only a hint, so a failed list is passed over. With only the RBAC that the
        // operator generates, this list is forbidden.
        let path = configuration.collection_path();
        let Ok(ConfigurationList { items }) = own.cluster.api.get_as(&path).await else { continue };
        for name in items.into_iter().filter_map(|item| item.metadata.name) {
            if name.starts_with(&prefix) && name != configuration.name {
                tracing::info!(
                    "another local run has webhooks here; if it is over: kubectl delete {}",
                    configuration.kubectl_name(&name)
                );
            }
        }
    }
}

/// Warns if `--webhook-url` does not lead back to this process. This is only a warning, because the
/// URL may work from the API server's network though it does not work from this machine.
pub(super) async fn check_own_url(own: &OwnWebhooks) {
    let Endpoint::Url { base, .. } = &own.endpoint else { return };
    let why = match timeout(OWN_URL_TIMEOUT, call(own, base)).await {
        Ok(Ok(())) => return,
        Ok(Err(why)) => why,
        Err(_) => "there is no answer".to_owned(),
    };
    tracing::warn!(
        "from here, --webhook-url {base} does not lead to this operator: {why}. Unless it does \
         from the API server, writes will fail; check it and --webhook-addr"
    );
}

/// Sends a request to `url`, trusting only our own CA. No other process has a certificate from that
/// CA, so any HTTP answer, even a 404, comes from this process.
async fn call(own: &OwnWebhooks, url: &str) -> Result<(), String> {
    let url = url.parse().map_err(|_| "it is not a URL")?;
    let authority = own.certificates.ca_bundle(None).into_bytes();
    let transport = Transport::to_host_of(&url, Some(authority), None, own.cluster.name.as_str())
        .map_err(|error| error.0)?;
    match transport.send(http::Request::new(Vec::new().into())).await {
        Ok(_) => Ok(()),
        Err(error) => Err(error.failure.to_string()),
    }
}

/// Deletes this run's configurations. The CRDs' conversion webhooks stay as they are: without a
/// conversion webhook, the API server would serve objects in other versions unconverted.
pub(super) async fn unregister(own: &OwnWebhooks, configurations: &[Configuration]) {
    for configuration in configurations {
        if !configuration.is_used(&own.registry) {
            continue;
        }
        let name = configuration.kubectl_name(&configuration.name);
        match configuration.delete(&own.cluster.api).await {
            Err(failure) if *failure.cause() != Cause::Gone => {
                tracing::warn!("cannot remove {name}: {failure}; delete it with kubectl");
            }
            _ => tracing::info!("removed {name}"),
        }
    }
    for Conversion { stored, .. } in &own.registry.conversions {
        tracing::info!("until the next run, {stored} can be used only as {}", stored.version);
    }
}
