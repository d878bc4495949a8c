//! A write of the operator or the scenario, and the object that it is for.
//!
//! A crash test plays the test's function, the *scenario*, in many *runs*. It notes the writes of
//! two *clean runs*, which have no fault, and then injects a fault at one of those writes in each
//! further run. So a write needs a name that is the same in each run, though namespaces and
//! generated names are not.

use std::{collections::BTreeSet, fmt};

use http::{Method, StatusCode, request::Parts};
use operator_core::plan::{Target, Treatment};
use serde_json::Value;

/// Stands for the namespace of a run, which has a new name each time.
pub(super) const NAMESPACE: &str = "NAMESPACE";
/// Stands for a name that is generated or not known.
const ANY_NAME: &str = "*";

/// The resources whose writes are not noted. The SDK writes CRDs and webhook configurations for
/// itself, and posts Events whenever it has time.
const IGNORED_RESOURCES: [&str; 5] = [
    "customresourcedefinitions.apiextensions.k8s.io",
    "events",
    "events.events.k8s.io",
    "mutatingwebhookconfigurations.admissionregistration.k8s.io",
    "validatingwebhookconfigurations.admissionregistration.k8s.io",
];

/// Identifies an object, with [`NAMESPACE`] wherever the name of the run's namespace would be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ObjectKey {
    /// Such as `secrets` or `deployments.apps`.
    pub(super) resource: String,
    /// Empty for a cluster-scoped object.
    pub(super) namespace: String,
    pub(super) name: String,
}

/// The objects that have the same name in both clean runs. Any other object gets a new name in each
/// run, as with `generateName`.
pub(super) type StableNames = BTreeSet<ObjectKey>;

impl ObjectKey {
    /// The key of the object `name` in the collection of `target`.
    pub(super) fn new(target: &Target, name: &str, own_namespace: &str) -> Self {
        let namespace = target.namespace.as_deref().unwrap_or_default();
        Self {
            resource: target.id.to_string(),
            namespace: namespace.replace(own_namespace, NAMESPACE),
            name: name.replace(own_namespace, NAMESPACE),
        }
    }

    /// The *general key*, which the object has in every run. A name that is not in `stable` is
    /// replaced by `*`, so several objects can share a general key.
    pub(super) fn general(&self, stable: &StableNames) -> Self {
        if stable.contains(self) {
            return self.clone();
        }
        Self { name: ANY_NAME.into(), ..self.clone() }
    }

    pub(super) fn is_secret(&self) -> bool {
        self.resource == "secrets"
    }

    /// Whether the field at `path` of this object is a value of a Secret.
    pub(super) fn has_secret_value_at(&self, path: &str) -> bool {
        self.is_secret() && path.starts_with("data")
    }

    /// The name, with its namespace if that is not the run's own.
    fn qualified_name(&self) -> String {
        match self.namespace.as_str() {
            "" | NAMESPACE => self.name.clone(),
            other => format!("{other}/{}", self.name),
        }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.resource, self.qualified_name())
    }
}

/// Who has made a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Author {
    Operator,
    Scenario,
}

impl fmt::Display for Author {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Operator => "operator",
            Self::Scenario => "scenario",
        })
    }
}

/// A request that changes a stored object.
#[derive(Clone, Debug)]
pub(super) struct Write {
    pub(super) author: Author,
    method: Method,
    pub(super) object: ObjectKey,
    /// What the request's URL names, with the real namespace.
    pub(super) target: Target,
    /// Whether the write has made a new object. A server-side apply can do that too.
    pub(super) has_created: bool,
    /// The object as the server sent it back, or a `Status`. `Null` until the reply has come.
    reply: Value,
}

impl Write {
    /// The write that a request makes. `None` for a read, a dry run, or a write to one of the
    /// [`IGNORED_RESOURCES`].
    pub(super) fn of(
        author: Author,
        head: &Parts,
        body: &[u8],
        own_namespace: &str,
    ) -> Option<Self> {
        // `Treatment::DryRun` means that the command `plan` would turn this request into a dry run.
        // So the request stores something, unlike a read or a review.
        let Treatment::DryRun(target) = Treatment::of(head.method.as_str(), head.uri.path()) else {
            return None;
        };
        // A body need not be JSON: that of a deletion may be empty, and that of an apply YAML.
        let body = serde_json::from_slice(body).unwrap_or(Value::Null);
        if is_dry_run(head, &body) || IGNORED_RESOURCES.contains(&target.id.to_string().as_str()) {
            return None;
        }
        // The URL of a creation has no name, so look in the body. With `generateName` the body has
        // no name either, and `set_reply` fills the name in later.
        let name = target.name.as_deref().or(body["metadata"]["name"].as_str()).unwrap_or(ANY_NAME);
        Some(Self {
            author,
            method: head.method.clone(),
            object: ObjectKey::new(&target, name, own_namespace),
            target,
            has_created: false,
            reply: Value::Null,
        })
    }

    /// Stores the reply with which the server has accepted the write.
    pub(super) fn set_reply(&mut self, status: StatusCode, body: &[u8], own_namespace: &str) {
        // If the client has asked for another format than JSON, the write has no known state.
        self.reply = serde_json::from_slice(body).unwrap_or(Value::Null);
        // A subresource, such as a pod's eviction, answers 201 without making an object.
        self.has_created = status == StatusCode::CREATED && self.target.subresource.is_none();
        // Only the reply has the name that the server has generated.
        if self.has_created
            && let Some(name) = self.reply["metadata"]["name"].as_str()
        {
            self.object = ObjectKey::new(&self.target, name, own_namespace);
        }
    }

    pub(super) fn is_by_operator(&self) -> bool {
        self.author == Author::Operator
    }

    pub(super) fn is_deletion(&self) -> bool {
        self.method == Method::DELETE || self.target.subresource.as_deref() == Some("eviction")
    }

    /// The whole object after the write, if the server sent it.
    pub(super) fn state(&self) -> Option<&Value> {
        // Other subresources, such as `scale`, answer with an object of another kind.
        let answers_with_object =
            matches!(self.target.subresource.as_deref(), None | Some("status"));
        let is_whole = self.reply["metadata"]["uid"].is_string()
            && self.reply["kind"] != "PartialObjectMetadata";
        if answers_with_object && is_whole && !self.is_deletion() {
            Some(&self.reply)
        } else {
            None
        }
    }

    /// The UID of the object. The reply to a deletion may be a `Status`, with the UID in `details`.
    pub(super) fn uid(&self) -> Option<&str> {
        self.reply["metadata"]["uid"].as_str().or(self.reply["details"]["uid"].as_str())
    }

    /// The name of the write in a fault point, such as `patch buckets.example.com/status logs #2`
    /// for the second such write of its author.
    ///
    /// `earlier` are the run's accepted writes before this write. Refused writes do not count,
    /// since the number of conflicts is a matter of timing.
    pub(super) fn name(&self, earlier: &[Self], stable: &StableNames) -> String {
        let label = self.label(stable);
        let repeats = earlier
            .iter()
            .filter(|other| other.author == self.author && other.label(stable) == label)
            .count();
        format!("{label} #{}", repeats + 1)
    }

    /// The name of the write, without its number.
    fn label(&self, stable: &StableNames) -> String {
        let verb = match self.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::DELETE => "delete",
            _ => "patch",
        };
        let resource = &self.object.resource;
        let name = self.object.general(stable).qualified_name();
        match &self.target.subresource {
            Some(subresource) => format!("{verb} {resource}/{subresource} {name}"),
            None => format!("{verb} {resource} {name}"),
        }
    }
}

/// Whether the request is a dry run. Any request can say so in its query, and a deletion also in
/// its body.
fn is_dry_run(head: &Parts, body: &Value) -> bool {
    head.uri.query().is_some_and(|query| query.contains("dryRun=All"))
        || (head.method == Method::DELETE && body["dryRun"][0] == "All")
}
