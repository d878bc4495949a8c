//! Generates the manifests that install an operator, for the commands `crds`, `rbac`, `manifests`
//! and `chart`. Nothing here needs a cluster.
//!
//! [`Installation`] lists all the objects, and is the place to start reading. Users commit the
//! output, so the same operator with the same flags must always give the same text.

pub(crate) mod admission;
mod cert_manager;
pub(crate) mod chart;
mod crd;
mod deployment;
mod installation;
mod manifest;
mod monitoring;
pub(crate) mod permissions;
mod roles;
mod rollback;
mod webhooks;

use std::collections::BTreeMap;

pub(crate) use cert_manager::CERT_DIR;
#[cfg(feature = "testkit")]
pub(crate) use crd::crd_values;
pub(crate) use crd::{Crd, crds, crds_if_any};
pub(crate) use deployment::Rollout;
pub(crate) use installation::Installation;
pub(crate) use roles::access;
use serde_json::{Value, json};

use crate::Error;

/// The text of each file, by its path in a folder.
pub(crate) type Files = BTreeMap<String, String>;

/// Writes an object as one document of a YAML stream. The keys are sorted, so that the text does
/// not depend on the order in which the object was built.
pub(crate) fn yaml(object: &Value) -> Result<String, Error> {
    let mut sorted = object.clone();
    sorted.sort_all_objects();
    let document = serde_saphyr::to_string(&sorted).map_err(Error::setup)?;
    Ok(format!("---\n{document}"))
}

/// The folder that `manifests --dir` writes: a file for each object, and a `kustomization.yaml`
/// that lists those files.
pub(crate) fn kustomization(installation: &Installation) -> Result<Files, Error> {
    let mut files = Files::new();
    for (_, manifest) in &installation.manifests {
        files.insert(manifest.file_name(), yaml(&manifest.json)?);
    }
    let file_names: Vec<_> = files.keys().collect();
    let kustomization = json!({
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "resources": file_names,
    });
    files.insert("kustomization.yaml".into(), yaml(&kustomization)?);
    Ok(files)
}
