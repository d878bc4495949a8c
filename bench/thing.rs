//! The resource that the Rust contenders handle.

use kube::CustomResource;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "bench.example.com", version = "v1", kind = "Thing", namespaced)]
#[kube(status = "ThingStatus", schema = "disabled")]
pub struct ThingSpec {
    pub size: u32,
    /// Filler, which gives the object the length that a job needs.
    pub payload: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThingStatus {
    pub size: u32,
}
