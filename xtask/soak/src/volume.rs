//! Volume, the resource that the operator under test handles.

use anyhow::Context as _;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Condition};
use operator_runtime::prelude::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "soak.example.com",
    version = "v1",
    kind = "Volume",
    namespaced,
    status = "VolumeStatus"
)]
pub struct VolumeSpec {
    pub size: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct VolumeStatus {
    /// The id that the provider chose. Only the create handler returns it.
    pub id: Option<String>,
    /// The size that the create handler or the update handler has finished with.
    pub size: Option<u32>,
    /// The UID of the Volume that the handler was called for.
    pub uid: Option<String>,
    /// The size that the reconciler has put into the Volume's ConfigMap.
    pub published: Option<u32>,
    /// The password in the Volume's Secret, in base64.
    pub password: Option<String>,
    /// Another controller keeps writing this field.
    pub foreign: Option<u64>,
    pub conditions: Option<Vec<Condition>>,
}

impl Volume {
    /// The UID, which every Volume from the API server has.
    pub fn require_uid(&self) -> anyhow::Result<&str> {
        self.metadata.uid.as_deref().with_context(|| format!("{} has no UID", self.name_any()))
    }

    /// A Volume that no handler has written to yet has an empty status.
    pub fn status_or_empty(&self) -> VolumeStatus {
        self.status.clone().unwrap_or_default()
    }

    pub fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether `Ready`, the only condition, is true for the current generation.
    pub fn is_ready(&self) -> bool {
        let Some(VolumeStatus { conditions: Some(conditions), .. }) = &self.status else {
            return false;
        };
        conditions.first().is_some_and(|ready| {
            ready.status == "True" && ready.observed_generation == self.metadata.generation
        })
    }
}

/// The password in a Volume's Secret, as [`VolumeStatus::password`] holds it.
pub fn password_in(secret: &Secret) -> Option<String> {
    let bytes = secret.data.as_ref()?.get("password")?;
    // A Secret's value is serialized as base64.
    Some(json!(bytes).as_str()?.to_owned())
}
