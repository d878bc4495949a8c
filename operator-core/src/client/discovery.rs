//! Discovers one API group at a time, so that another group's failure does not affect us.

use serde_json::Value;

use super::Api;
use crate::{
    failure::{Failure, Policy},
    resource::{ResourceId, Served},
};

/// What discovery says about a resource.
pub enum Discovered {
    /// The server has the resource.
    Served(Served),
    /// The text says what is served instead.
    Missing(String),
}

/// Asks the server whether it has the resource, and how it serves it.
pub async fn discover(api: &Api, id: &ResourceId) -> Result<Discovered, Failure> {
    match api.get_as(&id.discovery_path()).await {
        Ok(listed) => Ok(id.find_in(&listed).map_or_else(Discovered::Missing, Discovered::Served)),
        Err(failure) if matches!(failure.policy(), Policy::Rediscover | Policy::Forget) => {
            Ok(Discovered::Missing(id.missing_from(&api.get_as("/apis").await?)))
        }
        Err(failure) => Err(failure),
    }
}

/// `false` also if the server cannot be asked.
pub async fn is_served(api: &Api, id: &ResourceId) -> bool {
    matches!(discover(api, id).await, Ok(Discovered::Served(_)))
}

/// Another version in which the server has this resource.
pub async fn other_version(api: &Api, id: &ResourceId) -> Result<Option<String>, Failure> {
    let group: Value = match api.get_as(&format!("/apis/{}", id.group)).await {
        Err(failure) if matches!(failure.policy(), Policy::Rediscover | Policy::Forget) => {
            return Ok(None);
        }
        group => group?,
    };
    let versions = group["versions"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|known| known["version"].as_str());
    for version in versions.filter(|version| *version != id.version) {
        if let Discovered::Served(_) =
            discover(api, &ResourceId::new(&id.group, version, &id.plural)).await?
        {
            return Ok(Some(version.into()));
        }
    }
    Ok(None)
}
