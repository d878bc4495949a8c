//! Names a Kubernetes resource, and builds the paths of the requests for it.
//!
//! A *resource* is a collection such as `apps/v1` `deployments`, and never a single object. A
//! [`ResourceId`] is what the program asks for, and is known without a cluster. [`Served`] is what
//! a cluster's discovery then says about it.

mod discovery;
pub mod rbac;
mod version;

use std::fmt;

pub use self::{discovery::Served, version::Version};

/// The path of the collection of CRDs.
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
/// Room for most paths, so that building a path takes one allocation.
const USUAL_PATH_BYTES: usize = 160;

/// A resource as a URL names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceId {
    /// The API group; empty for the core group.
    pub group: String,
    /// The API version within the group, such as `v1`.
    pub version: String,
    /// The lower-case plural, such as `deployments`.
    pub plural: String,
}

impl ResourceId {
    /// Names a resource. The core group may be given as `""` or as `"core"`.
    pub fn new(group: &str, version: &str, plural: &str) -> Self {
        let group = if group == "core" { "" } else { group };
        Self { group: group.into(), version: version.into(), plural: plural.into() }
    }

    /// The resource that a Rust type stands for.
    pub fn of<K: kube::Resource<DynamicType = ()>>() -> Self {
        Self::new(&K::group(&()), &K::version(&()), &K::plural(&()))
    }

    /// The resource `namespaces`.
    pub fn namespaces() -> Self {
        Self::new("", "v1", "namespaces")
    }

    /// Whether this is the resource `secrets`.
    pub fn is_secret(&self) -> bool {
        self.group.is_empty() && self.plural == "secrets"
    }

    /// Whether this is `secrets` or `persistentvolumeclaims`. Deleting such an object loses data,
    /// such as a generated password, that a handler cannot make again.
    pub fn holds_data(&self) -> bool {
        self.is_secret() || (self.group.is_empty() && self.plural == "persistentvolumeclaims")
    }

    /// Whether this is the resource of Deployments, StatefulSets or DaemonSets, whose pods restart
    /// when their pod template changes.
    pub fn is_workload(&self) -> bool {
        self.group == "apps"
            && ["daemonsets", "deployments", "statefulsets"].contains(&self.plural.as_str())
    }

    /// Whether this is the resource `jobs.batch`.
    pub fn is_job(&self) -> bool {
        self.group == "batch" && self.plural == "jobs"
    }

    /// Whether a CRD could define this resource. A CRD's group must contain a dot.
    pub fn could_be_custom(&self) -> bool {
        self.group.contains('.')
    }

    /// The `apiVersion` of its objects, such as `apps/v1`.
    pub fn api_version(&self) -> String {
        if self.group.is_empty() {
            self.version.clone()
        } else {
            format!("{}/{}", self.group, self.version)
        }
    }

    /// The path at which discovery lists this resource: `/apis/apps/v1`, or `/api/v1`.
    pub fn discovery_path(&self) -> String {
        let mut path = String::with_capacity(USUAL_PATH_BYTES);
        if self.group.is_empty() {
            path.extend(["/api/", &self.version]);
        } else {
            path.extend(["/apis/", &self.group, "/", &self.version]);
        }
        path
    }

    /// The path of the collection. `namespace` is `None` for all namespaces, and for a
    /// cluster-scoped resource.
    pub fn collection_path(&self, namespace: Option<&str>) -> String {
        let mut path = self.discovery_path();
        if let Some(namespace) = namespace {
            path.push_str("/namespaces/");
            push_escaped(&mut path, namespace);
        }
        path.extend(["/", &self.plural]);
        path
    }

    /// The path of one object. `namespace` is `None` for a cluster-scoped resource.
    pub fn object_path(&self, namespace: Option<&str>, name: &str) -> String {
        let mut path = self.collection_path(namespace);
        path.push('/');
        push_escaped(&mut path, name);
        path
    }
}

/// As kubectl names a resource: `backups.velero.io`, or `pods`.
impl fmt::Display for ResourceId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.plural)?;
        if !self.group.is_empty() {
            write!(out, ".{}", self.group)?;
        }
        Ok(())
    }
}

/// Appends `segment` with percent-encoding. Some kinds, Roles among them, allow spaces and `?` in
/// their names.
fn push_escaped(path: &mut String, segment: &str) {
    for byte in segment.bytes() {
        if byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b':') {
            path.push(char::from(byte));
        } else {
            path.push_str(&format!("%{byte:02X}"));
        }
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
}
