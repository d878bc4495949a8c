//! Deletes the webhook configurations of an earlier release, in a release that has no webhook.
//!
//! With nothing to answer it, such a configuration blocks every write that it covers. Its owner is
//! the *webhooks' role*, a ClusterRole that only a release with admission webhooks has. Helm and
//! the GitOps tools delete that role, and the garbage collector then deletes the configuration.
//!
//! A plain `kubectl apply` prunes nothing. The role then stays bound to the operator, and so gives
//! this release the permission to delete the configuration itself.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use operator_core::{
    client::{Api, Verb},
    failure::{Cause, Failure, Policy},
    json,
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    cluster::Cluster,
    config::webhooks::{CONFIGURATIONS, WebhookMode, role_name},
    net::in_a_pod,
    registry::Registry,
};

/// The wait between two *rounds*. A round looks for the configurations once, and deletes them.
const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// The earlier release's replicas recreate the configuration until they are gone. So the work ends
/// only after this many rounds in a row have deleted nothing.
const QUIET_ROUNDS: u32 = 24;
/// If the configuration still comes back after this many rounds, the rollout is stuck, or this
/// replica belongs to the older release and was restarted while a newer release adds webhooks. This
/// replica then gives up, and the other release keeps its webhooks.
const MOST_ROUNDS: u32 = 120;

/// Deletes the leftover configurations, round after round, until they no longer come back. It does
/// nothing if this release has a webhook.
pub(super) async fn remove(cluster: &Cluster, registry: &Registry) {
    // A developer's local run must not take the webhooks from a deployed operator.
    let manages_webhooks = cluster.config.webhooks.mode == WebhookMode::Managed && in_a_pod();
    if !manages_webhooks || !registry.webhooks.is_empty() {
        return;
    }
    let role = role_name(cluster.name.as_str(), cluster.own_namespace());
    let mut quiet_rounds = 0;
    for _ in 0..MOST_ROUNDS {
        if quiet_rounds == QUIET_ROUNDS {
            return;
        }
        quiet_rounds += 1;
        match round(cluster, &role).await {
            Ok(Round::NoRole) => return,
            Ok(Round::Deleted) => quiet_rounds = 0,
            Ok(Round::Quiet) => {}
            // A failed round counts as quiet. Only a failure of the last round is worth a warning.
            Err(failure) if quiet_rounds == QUIET_ROUNDS => {
                tracing::warn!("cannot look for an earlier release's webhooks: {failure}");
            }
            Err(_) => {}
        }
        tokio::time::sleep(ROUND_INTERVAL).await;
    }
}

/// What one round has found.
enum Round {
    /// The usual case: the operator has never had a webhook, or the role has been pruned.
    NoRole,
    /// A configuration was deleted.
    Deleted,
    /// There was nothing to delete.
    Quiet,
}

/// Deletes the operator's mutating and validating configurations, if `role` owns them.
async fn round(cluster: &Cluster, role: &str) -> Result<Round, Failure> {
    if !may_read_role(&cluster.api, role).await? {
        return Ok(Round::NoRole);
    }
    let mut round = Round::Quiet;
    for resource in CONFIGURATIONS {
        let name = format!("{resource}/{}", cluster.name.as_str());
        let path = format!("/apis/admissionregistration.k8s.io/v1/{name}");
        match delete_if_owned_by(&cluster.api, &path, role).await {
            Ok(false) => {}
            Ok(true) => {
                tracing::info!("removed {name}, since this release has no webhook");
                round = Round::Deleted;
            }
            // The operator may not touch the configurations, so it does not have the webhooks'
            // role. `may_read_role` said yes only because another rule lets it read ClusterRoles.
            Err(failure) if *failure.cause() == Cause::Rbac => return Ok(Round::NoRole),
            // The configuration does not exist, or another replica was faster.
            Err(failure) if matches!(failure.policy(), Policy::Forget | Policy::Reread) => {}
            Err(failure) => return Err(failure),
        }
    }
    Ok(round)
}

/// Asks the server whether the operator may read the ClusterRole `role`. That role allows reading
/// itself, so "no" means that the operator does not have the role. Without this question, every
/// operator without webhooks would leave a refused request in the audit log at each start.
async fn may_read_role(api: &Api, role: &str) -> Result<bool, Failure> {
    let review = json!({"spec": {"resourceAttributes": {
        "verb": "get",
        "group": "rbac.authorization.k8s.io",
        "resource": "clusterroles",
        "name": role,
    }}});
    let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
    let reply = api.write(Verb::CREATE, path, &review).await?;
    Ok(json::find(&reply, &["status", "allowed"]) == Some("true"))
}

/// A mutating or a validating webhook configuration, of which only the metadata is read.
#[derive(Deserialize)]
struct Configuration {
    metadata: ObjectMeta,
}

/// Deletes the configuration at `path` if `role` owns it, and returns whether it was deleted. A
/// configuration with another owner belongs to another installation, and stays.
async fn delete_if_owned_by(api: &Api, path: &str, role: &str) -> Result<bool, Failure> {
    let Configuration { metadata } = api.get_as(path).await?;
    if !metadata.owner_references.iter().flatten().any(|owner| owner.name == role) {
        return Ok(false);
    }
    let options = json!({"preconditions": {"resourceVersion": metadata.resource_version}});
    api.write(Verb::DELETE, path, &options).await?;
    Ok(true)
}
