//! Which resource is meant, where it is served, and what discovery says about it.

pub mod rbac;

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResourceList};

use crate::{
    backoff::fingerprint,
    syntax::nearest::{likely, nearest},
};

/// The path of the collection of CRDs.
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
/// Room for most paths, so that one is built in one allocation.
const USUAL_PATH: usize = 160;

/// A resource as a URL names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceId {
    /// The API group; empty for the core group.
    pub group: String,
    /// The API version within the group.
    pub version: String,
    /// The lower-case plural.
    pub plural: String,
}

/// What discovery says about a resource that is served.
#[derive(Clone, Debug, PartialEq)]
pub struct Served {
    /// The objects' `apiVersion`.
    pub api_version: String,
    /// The objects' `kind`.
    pub kind: String,
    /// What kubectl also accepts for it.
    pub short_names: Vec<String>,
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
    /// Whether status is written through `/status`.
    pub status_subresource: bool,
    /// Whether it can be listed and watched at all.
    pub watchable: bool,
}

impl ResourceId {
    /// The core group may be given as `""` or `"core"`.
    pub fn new(group: &str, version: &str, plural: &str) -> Self {
        let group = if group == "core" { "" } else { group };
        Self { group: group.into(), version: version.into(), plural: plural.into() }
    }

    /// The resource that a Rust type stands for.
    pub fn of<K: kube::Resource<DynamicType = ()>>() -> Self {
        Self::new(&K::group(&()), &K::version(&()), &K::plural(&()))
    }

    /// Namespaces.
    pub fn namespaces() -> Self {
        Self::new("", "v1", "namespaces")
    }

    /// The objects' `apiVersion`.
    pub fn api_version(&self) -> String {
        if self.group.is_empty() {
            self.version.clone()
        } else {
            format!("{}/{}", self.group, self.version)
        }
    }

    /// Where discovery lists this resource.
    pub fn discovery_path(&self) -> String {
        let mut path = String::with_capacity(USUAL_PATH);
        path.extend([
            if self.group.is_empty() { "/api" } else { "/apis/" },
            &self.group,
            "/",
            &self.version,
        ]);
        path
    }

    /// The path of the collection, in one namespace or across all.
    pub fn collection_path(&self, namespace: Option<&str>) -> String {
        let mut path = self.discovery_path();
        if let Some(namespace) = namespace {
            path.push_str("/namespaces/");
            push_escaped(&mut path, namespace);
        }
        path.extend(["/", &self.plural]);
        path
    }

    /// The path of one object.
    pub fn object_path(&self, namespace: Option<&str>, name: &str) -> String {
        let mut path = self.collection_path(namespace);
        path.push('/');
        push_escaped(&mut path, name);
        path
    }

    /// Whether these are Secrets.
    pub fn is_secret(&self) -> bool {
        self.group.is_empty() && self.plural == "secrets"
    }

    /// Whether a CRD could bring this resource later. A CRD's group must hold a dot.
    pub fn could_be_custom(&self) -> bool {
        self.group.contains('.')
    }

    /// Finds this resource in its group's discovery document, or names the nearest that is there.
    pub fn find_in(&self, listed: &APIResourceList) -> Result<Served, String> {
        let Some(found) = listed.resources.iter().find(|resource| resource.name == self.plural)
        else {
            let plurals = listed.resources.iter().map(|resource| resource.name.as_str());
            let closest = nearest(&self.plural, plurals.filter(|name| !name.contains('/')));
            let hint = closest.map(|plural| format!("; the nearest that it serves is {plural:?}"));
            let hint = hint.unwrap_or_default();
            return Err(format!("{} has no {:?}{hint}", self.api_version(), self.plural));
        };
        let status = format!("{}/status", self.plural);
        Ok(Served {
            api_version: self.api_version(),
            kind: found.kind.clone(),
            short_names: found
                .short_names
                .iter()
                .flatten()
                .chain([&found.singular_name])
                .cloned()
                .collect(),
            namespaced: found.namespaced,
            status_subresource: listed.resources.iter().any(|resource| resource.name == status),
            watchable: found.verbs.iter().any(|verb| verb == "watch"),
        })
    }

    /// Says why this resource's group and version are not among `groups`.
    pub fn missing_from(&self, groups: &APIGroupList) -> String {
        let names = groups.groups.iter().map(|group| group.name.as_str());
        let hint = match groups.groups.iter().find(|group| group.name == self.group) {
            Some(group) => {
                let versions = group.versions.iter().map(|version| version.version.as_str());
                format!("; the group has {}", versions.collect::<Vec<_>>().join(", "))
            }
            None if self.group.is_empty() => "; the core group has v1".into(),
            None => likely(&self.group, names)
                .map(|name| format!("; the nearest group is {name:?}"))
                .unwrap_or_default(),
        };
        format!("{} is not served{hint}", self.api_version())
    }
}

/// As kubectl names it: `backups.velero.io`.
impl fmt::Display for ResourceId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() { "" } else { "." };
        write!(out, "{}{dot}{}", self.plural, self.group)
    }
}

/// Some kinds, Roles among them, allow spaces and `?` in names.
fn push_escaped(path: &mut String, segment: &str) {
    for byte in segment.bytes() {
        match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'.' | b'_' | b':' => {
                path.push(byte.into())
            }
            _ => path.push_str(&format!("%{byte:02X}")),
        }
    }
}

/// A `resourceVersion`. kube-apiserver's are increasing numbers; an aggregated server's may be
/// anything, and are kept as a hash with the top bit set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version(u64);

const OPAQUE: u64 = 1 << 63;

impl Version {
    /// Reads a `resourceVersion`.
    pub fn parse(text: &str) -> Self {
        let number = text.parse().ok().filter(|number| *number < OPAQUE);
        Self(number.unwrap_or_else(|| fingerprint(text) | OPAQUE))
    }

    /// Whether both are numbers, and this one is the greater.
    pub fn is_after(self, other: Self) -> bool {
        self.0 < OPAQUE && self.0 > other.0
    }

    /// Whether a state with this version may replace one with `known`.
    pub fn supersedes(self, known: Self) -> bool {
        self != known && !known.is_after(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_core_group_is_served_under_api() {
        for group in ["", "core"] {
            assert_eq!(
                ResourceId::new(group, "v1", "namespaces").collection_path(None),
                "/api/v1/namespaces"
            );
        }
        let roles = ResourceId::new("rbac.authorization.k8s.io", "v1", "roles");
        assert_eq!(
            roles.object_path(Some("a"), "x y?"),
            "/apis/rbac.authorization.k8s.io/v1/namespaces/a/roles/x%20y%3F"
        );
    }

    #[test]
    fn versions_compare_as_numbers_when_they_are_numbers() {
        assert!(Version::parse("10").supersedes(Version::parse("9")));
        assert!(!Version::parse("9").supersedes(Version::parse("10")));
        assert!(Version::parse("a").supersedes(Version::parse("b")));
        assert!(!Version::parse("a").supersedes(Version::parse("a")));
    }
}
