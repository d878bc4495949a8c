//! Asks the server whether and how it serves a resource.
//!
//! Only the resource's own API group is asked. Discovering all groups would fail whenever an
//! unrelated aggregated API, such as metrics-server, is down.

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
    /// The server lacks the resource. The text says what is served instead.
    Missing(String),
}

/// Asks the server whether it has the resource, and how it serves it.
pub async fn discover(api: &Api, id: &ResourceId) -> Result<Discovered, Failure> {
    match api.get_as(&id.discovery_path()).await {
        Ok(resources) => match id.find_in(&resources) {
            Ok(served) => Ok(Discovered::Served(served)),
            Err(why) => Ok(Discovered::Missing(why)),
        },
        Err(failure) if is_not_found(&failure) => {
            let groups = api.get_as("/apis").await?;
            Ok(Discovered::Missing(id.missing_group_or_version_message(&groups)))
        }
        Err(failure) => Err(failure),
    }
}

/// Whether the server has the resource; `false` also if the server cannot be asked.
pub async fn is_served(api: &Api, id: &ResourceId) -> bool {
    matches!(discover(api, id).await, Ok(Discovered::Served(_)))
}

/// A version other than `id.version` in which the server has this resource; `None` if there is no
/// such version.
pub async fn other_version(api: &Api, id: &ResourceId) -> Result<Option<String>, Failure> {
    let group: Value = match api.get_as(&format!("/apis/{}", id.group)).await {
        Ok(group) => group,
        Err(failure) if is_not_found(&failure) => return Ok(None),
        Err(failure) => return Err(failure),
    };
    for listed in group["versions"].as_array().into_iter().flatten() {
        let Some(version) = listed["version"].as_str() else { continue };
        if version == id.version {
            continue;
        }
        let candidate = ResourceId::new(&id.group, version, &id.plural);
        if let Discovered::Served(_) = discover(api, &candidate).await? {
            return Ok(Some(version.into()));
        }
    }
    Ok(None)
}

/// Whether the server answered 404. For a request to discovery, that means that the server lacks
/// the whole group or version.
fn is_not_found(failure: &Failure) -> bool {
    matches!(failure.policy(), Policy::Rediscover | Policy::Forget)
}
