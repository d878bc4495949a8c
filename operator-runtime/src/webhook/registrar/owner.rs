//! Gives a webhook configuration an owner reference, so that the configuration is deleted when the
//! operator no longer has webhooks.
//!
//! The operator writes its configurations itself, so Helm and the GitOps tools do not know them. If
//! a configuration outlived the last release that answers it, it would block every write that it
//! covers. The owner is a ClusterRole that the manifests have only while the operator has admission
//! webhooks. When that role is deleted, the garbage collector deletes the configurations, and the
//! replicas that still run have lost the permission to create them again.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;
use tokio::time::Instant;

use super::OwnWebhooks;
use crate::config::webhooks::role_name;

const KIND: &str = "ClusterRole";
const API_VERSION: &str = "rbac.authorization.k8s.io/v1";
/// How long to wait before looking for the role again. An installation with hand-written RBAC has
/// no such role, and would otherwise ask for the role every few seconds.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(60);

/// Finds the owner for one configuration.
#[derive(Default)]
pub(super) struct OwnerLookup {
    /// When a read of the role last failed.
    last_miss: Option<Instant>,
}

#[derive(Deserialize)]
struct Role {
    metadata: ObjectMeta,
}

impl OwnerLookup {
    /// The owner references to write, or `None` to leave them as they are. `stored` is the
    /// configuration's metadata, which is empty if the configuration is about to be created.
    pub(super) async fn references(
        &mut self,
        own: &OwnWebhooks,
        stored: &ObjectMeta,
    ) -> Option<Vec<OwnerReference>> {
        let name = role_name(own.cluster.name.as_str(), own.cluster.own_namespace());
        let mut references = stored.owner_references.clone().unwrap_or_default();
        let is_owned = references.iter().any(|owner| owner.kind == KIND && owner.name == name);
        let is_new = stored.uid.is_none();
        let has_just_missed = self.last_miss.is_some_and(|miss| miss.elapsed() < LOOKUP_INTERVAL);
        // A local run deletes its configurations itself. For a new configuration, the role is
        // looked for even after a recent miss.
        if own.is_local_run() || is_owned || (has_just_missed && !is_new) {
            return None;
        }

        // The webhooks must be registered even if the role cannot be read.
        let path = format!("/apis/{API_VERSION}/clusterroles/{name}");
        let Ok(Role { metadata }) = own.cluster.api.get_as(&path).await else {
            self.last_miss = Some(Instant::now());
            return None;
        };
        // If another ClusterRole is an owner, this installation has taken the configuration over
        // from an earlier installation. Replace that owner.
        references.retain(|owner| owner.kind != KIND);
        references.push(OwnerReference {
            api_version: API_VERSION.into(),
            kind: KIND.into(),
            name,
            uid: metadata.uid?,
            ..Default::default()
        });
        Some(references)
    }
}
