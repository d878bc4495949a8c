//! Compares each CRD that `crds --dir` is about to write with the file that is there.
//!
//! That file is the committed CRD of the last release. So a change that would lose stored data is
//! caught when a developer makes it, or in review, and no cluster is needed.

use std::{fs, io::ErrorKind, path::Path};

use operator_core::plan::CrdChange;
use serde_json::Value;

use crate::{Error, commands::manifests::Crd};

/// What the comparison has found. Each line begins with the name of its CRD.
#[derive(Default)]
pub(super) struct Comparison {
    /// The changes that would lose or invalidate stored data.
    pub(super) breaking: Vec<String>,
    /// The changes that lose no data but need care: a new storage version, or a dropped version.
    pub(super) warnings: Vec<String>,
}

pub(super) fn file_name(crd: &Crd) -> String {
    format!("{}.yaml", crd.name)
}

/// Compares each of `crds` with its file in `folder`. A CRD that has no file yet is skipped.
pub(super) fn compare(folder: &Path, crds: &[Crd]) -> Result<Comparison, Error> {
    let mut comparison = Comparison::default();
    for crd in crds {
        let path = folder.join(file_name(crd));
        let text = match fs::read(&path) {
            Ok(text) => text,
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => return Err(Error::io(format!("read {}", path.display()), error)),
        };
        match serde_saphyr::from_slice::<Value>(&text) {
            Ok(committed) if committed["spec"]["versions"].is_array() => {
                comparison.add(&committed, crd);
            }
            // The file may have the markers of a merge conflict.
            _ => comparison.breaking.push(format!(
                "{}: {} is not a valid CRD, so it cannot be compared",
                crd.name,
                path.display()
            )),
        }
    }
    Ok(comparison)
}

impl Comparison {
    fn add(&mut self, committed: &Value, crd: &Crd) {
        let name = &crd.name;
        let breaking = CrdChange::breaking(committed, &crd.value);
        let stored = &crd.id.version;
        if breaking.is_empty() && CrdChange::schema(committed, stored).is_none() {
            self.warnings.push(format!(
                "{name}: a release that stores the new version {stored} cannot be rolled back to \
                 one that lacks {stored}; to keep a way back, first release {stored} as the last \
                 `.crd`"
            ));
        }
        for version in committed["spec"]["versions"].as_array().into_iter().flatten() {
            if let Some(version) = version["name"].as_str()
                && breaking.is_empty()
                && CrdChange::schema(&crd.value, version).is_none()
            {
                self.warnings.push(format!(
                    "{name}: {version} is dropped; in each cluster, first run `migrate` under a \
                     release that has both versions"
                ));
            }
        }
        self.breaking.extend(breaking.iter().map(|change| format!("{name}: {change}")));
    }
}
