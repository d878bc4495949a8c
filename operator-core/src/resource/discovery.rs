//! Looks a resource up in the API server's discovery documents.
//!
//! A resource that is not served is often a typo or a wrong version. So each message that says so
//! also names the nearest thing that the server does have.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResourceList};

use super::ResourceId;
use crate::syntax::nearest::{nearest, nearest_if_close};

/// What discovery says about a resource that the API server serves.
#[derive(Clone, Debug, PartialEq)]
pub struct Served {
    /// The `apiVersion` of its objects.
    pub api_version: String,
    /// The `kind` of its objects.
    pub kind: String,
    /// The other names that kubectl accepts for it: its short names and its singular.
    pub short_names: Vec<String>,
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
    /// Whether the status is written through `/status`.
    pub status_subresource: bool,
    /// Whether it has the verb `watch`.
    pub watchable: bool,
}

impl ResourceId {
    /// Finds this resource in `listed`, the discovery document of its group and version. An error
    /// names the nearest resource that is there.
    pub fn find_in(&self, listed: &APIResourceList) -> Result<Served, String> {
        let resources = &listed.resources;
        let Some(found) = resources.iter().find(|resource| resource.name == self.plural) else {
            return Err(self.missing_plural_message(listed));
        };
        let mut short_names = found.short_names.clone().unwrap_or_default();
        short_names.push(found.singular_name.clone());
        // Discovery lists a subresource as a resource of its own.
        let status = format!("{}/status", self.plural);
        Ok(Served {
            api_version: self.api_version(),
            kind: found.kind.clone(),
            short_names,
            namespaced: found.namespaced,
            status_subresource: resources.iter().any(|resource| resource.name == status),
            watchable: found.verbs.iter().any(|verb| verb == "watch"),
        })
    }

    /// The message for a server that has this resource's group and version, but not its plural.
    fn missing_plural_message(&self, listed: &APIResourceList) -> String {
        let problem = format!("{} has no {:?}", self.api_version(), self.plural);
        let names = listed.resources.iter().map(|resource| resource.name.as_str());
        let plurals = names.filter(|name| !name.contains('/'));
        match nearest(&self.plural, plurals) {
            Some(plural) => format!("{problem}; the nearest that it serves is {plural:?}"),
            None => problem,
        }
    }

    /// The message for a server that lacks this resource's group or version. `groups` are the
    /// groups that the server does have.
    pub fn missing_group_or_version_message(&self, groups: &APIGroupList) -> String {
        let problem = format!("{} is not served", self.api_version());
        if let Some(group) = groups.groups.iter().find(|group| group.name == self.group) {
            let versions: Vec<_> =
                group.versions.iter().map(|version| version.version.as_str()).collect();
            return format!("{problem}; the group has {}", versions.join(", "));
        }
        // The list of groups never includes the core group.
        if self.group.is_empty() {
            return format!("{problem}; the core group has v1");
        }
        match nearest_if_close(&self.group, groups.groups.iter().map(|group| group.name.as_str())) {
            Some(name) => format!("{problem}; the nearest group is {name:?}"),
            None => problem,
        }
    }
}
