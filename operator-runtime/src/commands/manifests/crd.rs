//! Builds an operator's CRDs from the Rust types that it registered with `.crd::<T>()`.
//!
//! Each type is one version of a kind, and the versions of a kind are merged into one CRD. The
//! commands print these CRDs, and `--install-crds` applies them.

use kube::core::crd::merge_crds;
use operator_core::{resource::ResourceId, schema::add_kstatus};
use serde_json::{Value, json};

use crate::{
    Error,
    config::{Config, CrdSource, versions_by_name},
    registry::KstatusKinds,
};

/// Deleting a CRD deletes all of its objects. With these annotations, Argo CD and Flux leave the CRD
/// when its file or the whole application is removed.
const AGAINST_PRUNING: [(&str, &str); 2] = [
    ("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"),
    ("kustomize.toolkit.fluxcd.io/prune", "disabled"),
];

/// A CustomResourceDefinition with all of its versions.
pub(crate) struct Crd {
    /// Such as `databases.example.com`.
    pub(crate) name: String,
    /// The resource that the CRD defines, in its stored version.
    pub(crate) id: ResourceId,
    /// The whole object. It is JSON because `operator_core::schema` edits and compares schemas as
    /// JSON.
    pub(crate) value: Value,
}

impl Crd {
    /// Whether the API server calls a webhook to convert between the CRD's versions.
    pub(crate) fn has_conversion(&self) -> bool {
        self.value["spec"]["conversion"].is_object()
    }

    /// Whether any version has the `scale` subresource.
    pub(super) fn has_scale(&self) -> bool {
        let Some(versions) = self.value["spec"]["versions"].as_array() else { return false };
        versions.iter().any(|version| version["subresources"]["scale"].is_object())
    }
}

/// The CRDs, sorted by name. It fails if the operator has no CRD, or if the API server would refuse
/// the schema of a type.
pub(crate) fn crds(config: &Config) -> Result<Vec<Crd>, Error> {
    if config.crds.is_empty() {
        return Err(Error::setup("this operator has no CRD; add one with `.crd::<YourType>()`"));
    }
    crds_if_any(config)
}

/// Like [`crds`], but it accepts an operator that has no CRD.
pub(crate) fn crds_if_any(config: &Config) -> Result<Vec<Crd>, Error> {
    let kstatus = KstatusKinds::new(config);
    let mut crds = Vec::new();
    for (name, versions) in versions_by_name(&config.crds) {
        crds.push(merge_versions(config, &kstatus, name, &versions)?);
    }
    Ok(crds)
}

/// The CRDs as JSON, for the testkit to install. The operator may have none.
#[cfg(feature = "testkit")]
pub(crate) fn crd_values(config: &Config) -> Result<Vec<Value>, Error> {
    Ok(crds_if_any(config)?.into_iter().map(|crd| crd.value).collect())
}

/// Builds the CRD of one kind. The first of `versions` is the version that is stored.
fn merge_versions(
    config: &Config,
    kstatus: &KstatusKinds,
    name: String,
    versions: &[&CrdSource],
) -> Result<Crd, Error> {
    check_one_type_per_version(&name, versions)?;
    let stored = versions[0];
    let definitions =
        versions.iter().map(|version| version.definition()).collect::<Result<_, _>>()?;
    let mut merged =
        merge_crds(definitions, &stored.id.version).map_err(|why| stored.refuse(why))?;
    let annotations = merged.metadata.annotations.get_or_insert_default();
    for (key, value) in AGAINST_PRUNING {
        // A value from the type's own `#[kube(annotation(..))]` stays.
        annotations.entry(key.into()).or_insert_with(|| value.into());
    }
    let mut value = json!(merged);

    // kstatus is the convention by which tools such as Flux tell whether an object is ready. For
    // kstatus the SDK writes status fields that the user's type need not declare, so the schema
    // must get those fields.
    if kstatus.contains(&stored.id)
        && let Some(merged_versions) = value["spec"]["versions"].as_array_mut()
    {
        for version in merged_versions {
            add_kstatus(version).map_err(|why| stored.refuse(why))?;
        }
    }
    // Several versions need a conversion webhook. It is "unclaimed": it names the operator's
    // Service, and lacks the `caBundle` until a running operator writes that.
    if versions.len() > 1 {
        value["spec"]["conversion"] =
            config.webhooks.unclaimed_conversion(&config.name, config.printed_namespace())?;
    }
    value.sort_all_objects();
    Ok(Crd { name, id: stored.id.clone(), value })
}

/// Fails if two Rust types claim the same version of the CRD `name`.
fn check_one_type_per_version(name: &str, versions: &[&CrdSource]) -> Result<(), Error> {
    for source in versions {
        let types = versions.iter().filter(|other| other.id == source.id).count();
        if types > 1 {
            let version = &source.id.version;
            let why = format!("another type is also {name} {version}; register one of them");
            return Err(source.refuse(why));
        }
    }
    Ok(())
}
