//! A write of the operator or the scenario, and the object that it is for.
//!
//! A crash test plays the test's function, the *scenario*, in many *runs*. It notes the writes of
//! two *clean runs*, which have no fault, and then injects a fault at one of those writes in each
//! further run. So a write needs a name that is the same in each run, though namespaces and
//! generated names are not.

use std::{collections::BTreeSet, fmt};

use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};
use operator_core::plan::{Target, Treatment};
use serde_json::Value;

/// Stands for the namespace of a run, which has a new name each time.
pub(super) const NAMESPACE: &str = "NAMESPACE";
/// Stands for the resource in a call to an outside system.
pub(super) const OUTSIDE: &str = "outside";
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

/// A call through `Harness::outside`.
#[derive(Clone, Debug)]
pub(super) struct OutsideCall {
    /// Its method, its URI and its body.
    pub(super) text: String,
    /// Its header `Idempotency-Key`.
    key: Option<HeaderValue>,
    /// What it has made: as a rule the `id` or the `Location` in its reply.
    made: Option<String>,
}

/// A request that changes a stored object, or something in an outside system.
#[derive(Clone, Debug)]
pub(super) struct Write {
    pub(super) author: Author,
    method: Method,
    pub(super) object: ObjectKey,
    /// What the request's URL names, with the real namespace. `None` for a call to an outside system.
    pub(super) target: Option<Target>,
    /// `None` for a write to the API server.
    pub(super) call: Option<OutsideCall>,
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
            target: Some(target),
            call: None,
            has_created: false,
            reply: Value::Null,
        })
    }

    /// The write that a call to an outside system makes. Its object is the path that it calls.
    pub(super) fn outside(head: &Parts, body: &[u8], own_namespace: &str) -> Self {
        let name = head.uri.path().replace(own_namespace, NAMESPACE);
        let text = format!("{} {} {}", head.method, head.uri, String::from_utf8_lossy(body));
        let key = head.headers.get("idempotency-key").cloned();
        Self {
            author: Author::Operator,
            method: head.method.clone(),
            object: ObjectKey { resource: OUTSIDE.into(), namespace: NAMESPACE.into(), name },
            target: None,
            call: Some(OutsideCall { text, key, made: None }),
            has_created: false,
            reply: Value::Null,
        }
    }

    /// Notes whether this call to an outside system has made something that no `earlier` call to its
    /// path has made.
    pub(super) fn set_outside_reply(&mut self, reply: &Response<Bytes>, earlier: &[Self]) {
        let Some(call) = &mut self.call else { return };
        let is_created = reply.status() == StatusCode::CREATED;
        if !is_created && self.method != Method::POST {
            return;
        }
        let body: Value = serde_json::from_slice(reply.body()).unwrap_or(Value::Null);
        let location = reply.headers().get(header::LOCATION).map(|it| format!("{it:?}"));
        // An answer that names nothing is told from another by its idempotency key, or else its text.
        let unnamed = match &call.key {
            Some(key) => format!("{key:?}"),
            None => String::from_utf8_lossy(reply.body()).into(),
        };
        call.made = body.get("id").map(Value::to_string);
        if is_created && call.made.is_none() {
            call.made = Some(location.unwrap_or(unnamed));
        }
        let to_same_path = earlier.iter().filter(|write| write.object == self.object);
        let is_repeat =
            to_same_path.filter_map(|it| it.call.as_ref()).any(|it| it.made == call.made);
        self.has_created = call.made.is_some() && !is_repeat;
    }

    pub(super) fn subresource(&self) -> Option<&str> {
        self.target.as_ref()?.subresource.as_deref()
    }

    /// The `resourceVersion` that the write has given its object, if the reply has it.
    pub(super) fn version(&self) -> Option<u64> {
        self.reply["metadata"]["resourceVersion"].as_str()?.parse().ok()
    }

    /// Stores the reply with which the API server has accepted the write.
    pub(super) fn set_reply(&mut self, status: StatusCode, body: &[u8], own_namespace: &str) {
        let Some(target) = &self.target else { return };
        // If the client has asked for another format than JSON, the write has no known state.
        self.reply = serde_json::from_slice(body).unwrap_or(Value::Null);
        // A subresource, such as a pod's eviction, answers 201 without making an object.
        self.has_created = status == StatusCode::CREATED && target.subresource.is_none();
        // Only the reply has the name that the server has generated.
        if self.has_created
            && let Some(name) = self.reply["metadata"]["name"].as_str()
        {
            self.object = ObjectKey::new(target, name, own_namespace);
        }
    }

    pub(super) fn is_by_operator(&self) -> bool {
        self.author == Author::Operator
    }

    pub(super) fn is_deletion(&self) -> bool {
        // An outside system may answer a second deletion as it did the first.
        (self.method == Method::DELETE && self.call.is_none())
            || self.subresource() == Some("eviction")
    }

    /// The whole object after the write, if the server sent it.
    pub(super) fn state(&self) -> Option<&Value> {
        // Other subresources, such as `scale`, answer with an object of another kind.
        let answers_with_object = matches!(self.subresource(), None | Some("status"));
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
        match self.subresource() {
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
