//! The CRDs of an operator: checked, printed and installed.

use kube::core::crd::merge_crds;
use operator_core::{resource::ResourceId, schema::add_kstatus};
use serde_json::{Value, json};

use crate::{
    Error,
    config::{Config, CrdSource, versions_by_name},
};

pub(crate) struct Crd {
    pub(crate) name: String,
    pub(crate) id: ResourceId,
    pub(crate) value: Value,
}

/// The CRDs by name, or an error that names the type whose schema the server would refuse.
pub(crate) fn crds(config: &Config) -> Result<Vec<Crd>, Error> {
    if config.crds.is_empty() {
        return Err(Error::setup("this operator has no CRD; add one with `.crd::<YourType>()`"));
    }
    let merge = |(name, versions): (String, Vec<&CrdSource>)| {
        let stored = versions[0];
        let has_twin =
            |id: &ResourceId| versions.iter().filter(|other| other.id == *id).count() > 1;
        if let Some(twin) = versions.iter().find(|version| has_twin(&version.id)) {
            let why =
                format!("another type is also {name} {}; register one of them", twin.id.version);
            return Err(twin.refuse(why));
        }
        let definitions =
            versions.iter().map(|version| version.definition()).collect::<Result<_, _>>()?;
        let mut value =
            json!(merge_crds(definitions, &stored.id.version).map_err(|why| stored.refuse(why))?);
        if config.has_kstatus(&stored.id) {
            let mut versions = value["spec"]["versions"].as_array_mut().into_iter().flatten();
            versions.try_for_each(add_kstatus).map_err(|why| stored.refuse(why))?;
        }
        if versions.len() > 1 {
            value["spec"]["conversion"] =
                config.webhooks.unclaimed_conversion(&config.name, config.printed_namespace())?;
        }
        value.sort_all_objects();
        Ok(Crd { name, id: stored.id.clone(), value })
    };
    versions_by_name(&config.crds).into_iter().map(merge).collect()
}

/// The CRDs as JSON. Unlike [`crds`], it accepts an operator that has none.
pub(crate) fn crd_values(config: &Config) -> Result<Vec<Value>, Error> {
    let crds = if config.crds.is_empty() { Vec::new() } else { crds(config)? };
    Ok(crds.into_iter().map(|crd| crd.value).collect())
}
