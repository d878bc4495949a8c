//! Generates the manifests that install an operator. It needs no cluster.

pub(crate) mod admission;
mod crd;
mod deployment;
pub(crate) mod permissions;
mod rbac;
mod webhooks;

pub(crate) use crd::{Crd, crd_values, crds};
pub(crate) use deployment::{Rollout, access, workload};
use serde_json::Value;

use crate::Error;

/// One document of a YAML stream.
pub(crate) fn yaml(object: &Value) -> Result<String, Error> {
    let mut object = object.clone();
    object.sort_all_objects();
    serde_saphyr::to_string(&object).map(|yaml| format!("---\n{yaml}")).map_err(Error::setup)
}
