//! A write of the operator or the scenario, and the object that it is for.

use std::{collections::BTreeSet, fmt};

use http::{Method, request::Parts};
use operator_core::plan::{Target, Treatment};
use serde_json::Value;

/// Stands for the namespace of a run, which has a new name each time.
pub(super) const NAMESPACE: &str = "NAMESPACE";

/// The SDK writes these for itself, or whenever it has time.
const LEFT_OUT: [&str; 5] = [
    "customresourcedefinitions.apiextensions.k8s.io",
    "events",
    "events.events.k8s.io",
    "mutatingwebhookconfigurations.admissionregistration.k8s.io",
    "validatingwebhookconfigurations.admissionregistration.k8s.io",
];

/// An object, named the same way in each run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ObjectKey {
    pub(super) resource: String,
    /// Empty for a cluster-scoped object.
    pub(super) namespace: String,
    pub(super) name: String,
}

/// The objects that both clean runs have. The names of others vary by nature, as with
/// `generateName`.
pub(super) type StableNames = BTreeSet<ObjectKey>;

#[derive(Clone, Debug)]
pub(super) struct Write {
    pub(super) verb: &'static str,
    pub(super) object: ObjectKey,
    pub(super) target: Target,
    pub(super) is_scenarios: bool,
    pub(super) has_created: bool,
    /// The object as the server answered, or a `Status`.
    pub(super) reply: Value,
}

impl ObjectKey {
    pub(super) fn new(target: &Target, name: &str, own_namespace: &str) -> Self {
        let general = |text: &str| text.replace(own_namespace, NAMESPACE);
        let namespace = general(target.namespace.as_deref().unwrap_or_default());
        Self { resource: target.id.to_string(), namespace, name: general(name) }
    }

    /// With `*` for a name that varies.
    pub(super) fn general(&self, stable: &StableNames) -> Self {
        Self {
            name: if stable.contains(self) { self.name.clone() } else { "*".into() },
            ..self.clone()
        }
    }

    fn path(&self) -> String {
        match &*self.namespace {
            "" | NAMESPACE => self.name.clone(),
            other => format!("{other}/{}", self.name),
        }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.resource, self.path())
    }
}

impl Write {
    /// `None` for a request that stores nothing, or whose resource is left out.
    pub(super) fn of(head: &Parts, body: &[u8], own_namespace: &str) -> Option<Self> {
        let Treatment::DryRun(target) = Treatment::of(head.method.as_str(), head.uri.path()) else {
            return None;
        };
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let is_dry = head.uri.query().is_some_and(|query| query.contains("dryRun=All"))
            || (head.method == Method::DELETE && body["dryRun"][0] == "All");
        if is_dry || LEFT_OUT.contains(&&*target.id.to_string()) {
            return None;
        }
        let verb = match head.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::DELETE => "delete",
            _ => "patch",
        };
        let name = target.name.as_deref().or(body["metadata"]["name"].as_str()).unwrap_or("*");
        let object = ObjectKey::new(&target, name, own_namespace);
        Some(Self {
            verb,
            object,
            target,
            is_scenarios: false,
            has_created: false,
            reply: Value::Null,
        })
    }

    pub(super) fn is_deletion(&self) -> bool {
        self.verb == "delete" || self.target.subresource.as_deref() == Some("eviction")
    }

    /// The whole object after the write, if the server sent it.
    pub(super) fn state(&self) -> Option<&Value> {
        let is_whole = self.target.subresource.as_deref().is_none_or(|name| name == "status")
            && self.reply["metadata"]["uid"].is_string()
            && self.reply["kind"] != "PartialObjectMetadata";
        (is_whole && !self.is_deletion()).then_some(&self.reply)
    }

    pub(super) fn uid(&self) -> Option<&str> {
        self.reply["metadata"]["uid"].as_str().or(self.reply["details"]["uid"].as_str())
    }

    fn label(&self, stable: &StableNames) -> String {
        let subresource =
            self.target.subresource.as_ref().map_or(String::new(), |name| format!("/{name}"));
        format!(
            "{} {}{subresource} {}",
            self.verb,
            self.object.resource,
            self.object.general(stable).path()
        )
    }

    /// Its verb, resource and name, and which time that is. Refused writes are not among the
    /// `earlier`, since how many of those there are is a matter of timing.
    pub(super) fn name(&self, earlier: &[Self], stable: &StableNames) -> String {
        let label = self.label(stable);
        let is_same =
            |other: &&Self| other.is_scenarios == self.is_scenarios && other.label(stable) == label;
        format!("{label} #{}", earlier.iter().filter(is_same).count() + 1)
    }
}
