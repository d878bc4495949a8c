//! Sorts requests into those that change nothing, those that have a dry run, and the rest.

use serde_json::{Value, json};

use crate::{json, resource::ResourceId};

/// These open a connection to a pod, a node or a service, whatever the method.
const CONNECTIONS: [&str; 4] = ["attach", "exec", "portforward", "proxy"];
/// A POST to one of their resources only asks a question.
const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

/// What a request's path names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    /// The resource.
    pub id: ResourceId,
    /// `None` for a cluster-scoped resource, and across namespaces.
    pub namespace: Option<String>,
    /// `None` for the collection.
    pub name: Option<String>,
    /// Such as `status`.
    pub subresource: Option<String>,
}

/// What becomes of a request during a plan.
#[derive(Debug, PartialEq)]
pub enum Treatment {
    /// It changes nothing, and is sent as it is.
    Read,
    /// It is sent as a dry run.
    DryRun(Target),
    /// It has no dry run, and is not sent.
    Refuse,
}

impl Target {
    /// `None` if `path` names no resource.
    pub fn parse(path: &str) -> Option<Self> {
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (group, version, rest) = match &segments[..] {
            ["api", version, rest @ ..] => ("", version, rest),
            ["apis", group, version, rest @ ..] => (*group, version, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", _, "status" | "finalize"] if group.is_empty() => (None, rest),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => {
                (Some(namespace.to_string()), rest)
            }
            _ => (None, rest),
        };
        let part = |index: usize| rest.get(index).map(ToString::to_string);
        Some(Self {
            id: ResourceId::new(group, version, rest.first()?),
            namespace,
            name: part(1),
            subresource: part(2),
        })
    }

    /// The path of the object or the collection, without the subresource.
    pub fn path(&self) -> String {
        match &self.name {
            Some(name) => self.id.object_path(self.namespace.as_deref(), name),
            None => self.id.collection_path(self.namespace.as_deref()),
        }
    }
}

impl Treatment {
    /// `path` is without the query.
    pub fn of(method: &str, path: &str) -> Self {
        // The server would take these for another path than we do.
        let is_unclear = |segment: &str| [".", ".."].contains(&segment);
        let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        if decoded.split('/').any(is_unclear) {
            return Self::Refuse;
        }
        match (method, Target::parse(&decoded)) {
            (_, Some(Target { subresource: Some(name), .. })) if CONNECTIONS.contains(&&*name) => {
                Self::Refuse
            }
            ("GET" | "HEAD", _) => Self::Read,
            ("POST", Some(target)) if REVIEW_GROUPS.contains(&&*target.id.group) => Self::Read,
            ("POST" | "PUT" | "PATCH" | "DELETE", Some(target)) => Self::DryRun(target),
            _ => Self::Refuse,
        }
    }
}

/// The path and query of a dry run.
pub fn with_dry_run(path: &str, query: Option<&str>) -> String {
    let others = query
        .unwrap_or_default()
        .split('&')
        .filter(|pair| !pair.is_empty() && !pair.starts_with("dryRun="));
    others.fold(format!("{path}?dryRun=All"), |url, pair| format!("{url}&{pair}"))
}

/// The body of a DELETE as a dry run. The server ignores the query if there is a body. `None` if it
/// is not a map.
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
