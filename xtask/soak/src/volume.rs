//! The resource that the operator under test handles.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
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
    pub size: Option<u32>,
    /// The object that the handler was called for.
    pub uid: Option<String>,
    /// The size that its child has been given.
    pub published: Option<u32>,
    pub password: Option<String>,
    /// Another controller's.
    pub foreign: Option<u64>,
    pub conditions: Option<Vec<Condition>>,
}
