//! Checks that each Volume has exactly its children, and that no ConfigMap outlives its Volume.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;

use super::{
    offence::{Finding, Offence},
    volume::{Volume, password_in},
};

pub const PARENT_UID_LABEL: &str = "soak.example.com/parent-uid";

/// `forced` has the UIDs of the Volumes whose finalizer a user removed. The operator had no chance
/// to delete their ConfigMaps.
pub fn judge(
    volumes: &[Volume],
    maps: &[ConfigMap],
    secrets: &[Secret],
    forced: &HashSet<String>,
) -> Result<Vec<Finding>> {
    let mut sizes_by_parent = sizes_by_parent(maps);
    let mut findings = Vec::new();
    for volume in volumes {
        let sizes = sizes_by_parent.remove(volume.require_uid()?).unwrap_or_default();
        if volume.is_being_deleted() {
            continue;
        }
        let name = volume.name_any();
        let size = volume.spec.size.to_string();
        let has_secret = secrets.iter().any(|secret| is_secret_of(volume, secret));
        if !sizes.contains(&size) || !has_secret {
            findings.push(Offence::LostChild.because(format!(
                "{name} of size {size} has ConfigMaps for {sizes:?}; its Secret is right: \
                 {has_secret}"
            )));
        }
        if sizes.len() > 1 {
            let evidence = format!("{name} has ConfigMaps for {sizes:?}");
            findings.push(Offence::DoubledChild.because(evidence));
        }
    }
    // The loop above has removed the parents that exist.
    for parent in sizes_by_parent.keys() {
        if !forced.contains(parent) {
            let evidence = format!("{parent} is gone, and its ConfigMap is not");
            findings.push(Offence::OrphanedChild.because(evidence));
        }
    }
    Ok(findings)
}

/// The size in each ConfigMap's data, by the UID of the ConfigMap's parent.
fn sizes_by_parent(maps: &[ConfigMap]) -> BTreeMap<String, Vec<String>> {
    let mut sizes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for map in maps {
        // A child is named `PARENT_UID.SIZE`. The API server's own ConfigMaps have no dot.
        let name = map.name_any();
        let Some((parent, _)) = name.split_once('.') else { continue };
        let size = map.data.as_ref().and_then(|data| data.get("size"));
        let size = size.map_or("no size", String::as_str);
        sizes.entry(parent.to_owned()).or_default().push(size.to_owned());
    }
    sizes
}

fn is_secret_of(volume: &Volume, secret: &Secret) -> bool {
    secret.metadata.name == volume.metadata.name
        && secret.labels().get(PARENT_UID_LABEL) == volume.metadata.uid.as_ref()
        && password_in(secret) == volume.status_or_empty().password
}
