//! Generates the manifests that install an operator. It needs no cluster.

pub(crate) mod admission;
mod cert_manager;
pub(crate) mod chart;
mod crd;
mod deployment;
mod installation;
mod monitoring;
mod object;
pub(crate) mod permissions;
mod rbac;
mod roles;
mod webhooks;

use std::collections::BTreeMap;

pub(crate) use cert_manager::CERT_DIR;
#[cfg(feature = "testkit")]
pub(crate) use crd::crd_values;
pub(crate) use crd::{Crd, crds};
pub(crate) use deployment::Rollout;
pub(crate) use installation::Installation;
pub(crate) use roles::access;
use serde_json::{Value, json};

use crate::Error;

/// The text of each file, by its path in a folder.
pub(crate) type Files = BTreeMap<String, String>;

/// One document of a YAML stream.
pub(crate) fn yaml(object: &Value) -> Result<String, Error> {
    let mut object = object.clone();
    object.sort_all_objects();
    serde_saphyr::to_string(&object).map(|yaml| format!("---\n{yaml}")).map_err(Error::setup)
}

/// A file for each object, and a kustomization.
pub(crate) fn kustomization(installation: &Installation) -> Result<Files, Error> {
    let file = |object| Ok((installation::file_name(object), yaml(object)?));
    let mut files: Files = installation.objects().map(file).collect::<Result<_, Error>>()?;
    let resources: Vec<_> = files.keys().collect();
    let index = json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": resources});
    files.insert("kustomization.yaml".into(), yaml(&index)?);
    Ok(files)
}
