//! Decides what becomes of each request that the operator makes during the command `plan`, which
//! shows what a release would do.
//!
//! `plan` must change nothing in the cluster, although it runs handlers that may send any request.
//! So a request is sent as it is only if it is known to change nothing. A write is sent as a dry
//! run, and everything else is refused.

use std::fmt;

use serde_json::{Value, json};

use crate::{json, resource::ResourceId};

/// These subresources open a connection to a pod, a node or a service. Even a GET can change
/// something there, and they have no dry run.
const CONNECTING_SUBRESOURCES: [&str; 4] = ["attach", "exec", "portforward", "proxy"];
/// A POST to a resource of these groups, such as a TokenReview, only asks a question.
const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

/// What a request's path names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    /// The resource.
    pub id: ResourceId,
    /// The namespace. `None` for a cluster-scoped resource, and for a request across all
    /// namespaces.
    pub namespace: Option<String>,
    /// The object's name; `None` for the whole collection.
    pub name: Option<String>,
    /// The subresource, such as `status`.
    pub subresource: Option<String>,
}

impl Target {
    /// Reads a path such as `/apis/apps/v1/namespaces/shop/deployments/web/scale`. `None` if `path`
    /// names no resource.
    pub fn parse(path: &str) -> Option<Self> {
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (group, version, rest) = match &segments[..] {
            ["api", version, rest @ ..] => ("", version, rest),
            ["apis", group, version, rest @ ..] => (*group, version, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            // These are subresources of a Namespace, and not resources in the namespace.
            ["namespaces", _, "status" | "finalize"] if group.is_empty() => (None, rest),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => {
                (Some(namespace.to_string()), rest)
            }
            _ => (None, rest),
        };
        // What remains is `plural/name/subresource`, of which the last two are optional.
        Some(Self {
            id: ResourceId::new(group, version, rest.first()?),
            namespace,
            name: rest.get(1).map(ToString::to_string),
            subresource: rest.get(2).map(ToString::to_string),
        })
    }

    /// The path of the object or the collection, without the subresource.
    pub fn path(&self) -> String {
        match &self.name {
            Some(name) => self.id.object_path(self.namespace.as_deref(), name),
            None => self.id.collection_path(self.namespace.as_deref()),
        }
    }

    /// The resource with any subresource, such as `deployments.apps` or `pods/eviction`.
    pub fn resource(&self) -> String {
        match &self.subresource {
            Some(subresource) => format!("{}/{subresource}", self.id),
            None => self.id.to_string(),
        }
    }

    /// The namespace and the name, such as `shop/web`, or `shop/*` for a request that names no
    /// object.
    pub fn key(&self) -> String {
        let name = self.name.as_deref().unwrap_or("*");
        match &self.namespace {
            Some(namespace) => format!("{namespace}/{name}"),
            None => name.to_owned(),
        }
    }

    fn opens_connection(&self) -> bool {
        self.subresource.as_deref().is_some_and(|name| CONNECTING_SUBRESOURCES.contains(&name))
    }
}

/// Such as `deployments.apps shop/web`.
impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.resource(), self.key())
    }
}

/// What becomes of a request during `plan`.
#[derive(Debug, PartialEq)]
pub enum Treatment {
    /// The request changes nothing, and is sent as it is.
    Read,
    /// The request is a write to this target, and is sent as a dry run.
    DryRun(Target),
    /// The request may change something and has no dry run, so it is not sent.
    Refuse,
}

impl Treatment {
    /// The treatment of a request with this HTTP method and this path. `path` has no query.
    pub fn of(method: &str, path: &str) -> Self {
        // The API server decodes the path too: `%65xec` is `exec`.
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        // `pods/web/log/../exec` would look like a read here, and like an exec to the server.
        if path.split('/').any(|segment| segment == "." || segment == "..") {
            return Self::Refuse;
        }
        match (method, Target::parse(&path)) {
            (_, Some(target)) if target.opens_connection() => Self::Refuse,
            ("GET" | "HEAD", _) => Self::Read,
            ("POST", Some(target)) if REVIEW_GROUPS.contains(&target.id.group.as_str()) => {
                Self::Read
            }
            ("POST" | "PUT" | "PATCH" | "DELETE", Some(target)) => Self::DryRun(target),
            _ => Self::Refuse,
        }
    }
}

/// The path and query that make a request a dry run. The caller's own `dryRun` is dropped.
pub fn with_dry_run(path: &str, query: Option<&str>) -> String {
    let mut url = format!("{path}?dryRun=All");
    for parameter in query.unwrap_or_default().split('&') {
        if !parameter.is_empty() && !parameter.starts_with("dryRun=") {
            url.push('&');
            url.push_str(parameter);
        }
    }
    url
}

/// The body that makes a DELETE a dry run. [`with_dry_run`] is not enough, because the API server
/// ignores the query of a DELETE that has a body. `None` if `body` is neither empty nor a JSON map.
pub fn delete_options(body: &[u8]) -> Option<Value> {
    let mut options = if body.is_empty() { json!({}) } else { json::parse(body)? };
    options.as_object_mut()?.insert("dryRun".into(), json!(["All"]));
    Some(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_changes_nothing_is_sent_as_it_is() {
        for (method, path, expected) in [
            ("GET", "/api/v1/namespaces/a/pods/b/log", "Read"),
            ("GET", "/api/v1/namespaces/a/pods/exec", "Read"),
            ("GET", "/version", "Read"),
            ("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", "Read"),
            ("POST", "/apis/example.com/v1/namespaces/a/codereviews", "DryRun"),
            ("POST", "/api/v1/namespaces/a/pods/b/eviction", "DryRun"),
            ("DELETE", "/api/v1/namespaces/a", "DryRun"),
            ("PUT", "/api/v1/namespaces/a/finalize", "DryRun"),
            ("GET", "/api/v1/namespaces/a/pods/b/exec", "Refuse"),
            ("GET", "/api/v1/namespaces/a/pods/b/%65xec", "Refuse"),
            ("GET", "/api/v1/namespaces/a/pods/b/log/../exec", "Refuse"),
            ("GET", "/api/v1/nodes/a/proxy/metrics", "Refuse"),
            ("POST", "/api/v1/namespaces/a/services/b:80/proxy/reset", "Refuse"),
            ("PUT", "/debug/flags/v", "Refuse"),
            ("CONNECT", "/api/v1/pods", "Refuse"),
        ] {
            let treatment = format!("{:?}", Treatment::of(method, path));
            assert!(treatment.starts_with(expected), "{method} {path}: {treatment}");
        }
    }

    #[test]
    fn a_callers_own_dry_run_setting_is_overruled() {
        assert_eq!(with_dry_run("/a", Some("&dryRun=&force=true")), "/a?dryRun=All&force=true");
        assert_eq!(
            delete_options(br#"{"dryRun":[],"gracePeriodSeconds":0}"#),
            Some(json!({"dryRun": ["All"], "gracePeriodSeconds": 0}))
        );
        assert_eq!(delete_options(b""), Some(json!({"dryRun": ["All"]})));
        assert_eq!(delete_options(b"dryRun: []"), None);
    }
}
