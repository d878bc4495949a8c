//! Reads a Lease, and builds the writes that take, renew and release it.
//!
//! Two releases of an operator share the Leases during a rolling update, so what is written here is
//! a stored format. Every patch carries the `resourceVersion` that was read: if two replicas claim
//! a Lease at once, the server refuses one of them. docs/replicas.md names the objects.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::coordination::v1::LeaseSpec,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Mode, Timing};
use crate::{name::OperatorName, resource::ResourceId, time::Time};

/// The label on each of the operator's Leases. Its key is `<operator name>/lease`, and the keys of
/// the annotations below have the same prefix.
const LABEL: &str = "lease";
/// The annotation with the number of shards, the groups into which the replicas split the objects.
/// The Lease of a plain leader election lacks it.
const SHARDS: &str = "shards";
/// The annotation that says which namespaces the holder watches. Earlier releases do not write it.
const SCOPE: &str = "scope";
/// The annotation with a digest of the selectors that the holder's handlers were configured with.
const SELECTORS: &str = "selectors";
/// The annotation that names the holder who wrote [`SCOPE`] and [`SELECTORS`]. After a rollback, an
/// earlier release takes the Lease and leaves all three annotations as they are. So the scope
/// counts only if this annotation names the present holder.
const SCOPE_OF: &str = "scope-of";
/// The annotation by which the holder says that it will stand by for a developer's `--take-over`
/// run. This release never reads it, but a `--take-over` run of the previous release starts only if
/// this annotation names the holder.
const YIELDS: &str = "yields";
/// The duration of a Lease that states none. It is client-go's default.
const DEFAULT_SECONDS: u64 = 15;

/// The path of the Leases of one namespace, or of all namespaces.
pub fn collection_path(namespace: Option<&str>) -> String {
    ResourceId::new("coordination.k8s.io", "v1", "leases").collection_path(namespace)
}

/// The label selector for an operator's Leases.
pub fn selector(operator: &OperatorName) -> String {
    operator.key(LABEL)
}

/// The name of the Lease with which a developer's process, started with `--take-over`, asks the
/// deployed replicas to stand by.
pub fn take_over_name(operator: &OperatorName) -> String {
    format!("{}-take-over", operator.as_str())
}

/// Which objects a replica handles. The texts are never parsed: they are only compared with those
/// of other replicas, and shown to people.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    /// The namespaces that it watches.
    pub namespaces: String,
    /// A digest of the selectors that its handlers were configured with; empty if there are none.
    pub selectors: String,
}

/// The fields of a Lease that the election uses.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// The Lease's name.
    pub name: String,
    /// The Lease's namespace; empty if the Lease was never seen.
    pub namespace: String,
    /// The Lease's `resourceVersion`; empty if the Lease does not exist.
    pub version: String,
    /// The `holderIdentity`; empty for nobody.
    pub holder: String,
    /// How the holder divides the work.
    pub mode: Mode,
    /// Which objects the holder handles; `None` if the holder is of an earlier release.
    pub scope: Option<Scope>,
    /// How long the Lease lasts without a renewal, as its holder has stated.
    pub seconds: u64,
    /// Whether [`selector`] finds the Lease.
    pub labelled: bool,
    /// How often the holder has changed. It is never negative.
    pub(crate) transitions: i32,
}

/// A request that takes, renews or gives up a Lease.
#[derive(Debug)]
pub struct LeaseWrite {
    /// The Lease's name.
    pub name: String,
    /// The request creates the Lease. Otherwise it is a conditional merge patch.
    pub creates: bool,
    /// The body to send.
    pub body: Value,
}

impl Lease {
    /// Reads a Lease. A malformed field counts as absent, and the other fields are still read: a
    /// Lease with a bad `renewTime` must not look free, or hide the rest of its list.
    pub fn read(lease: &Value, operator: &OperatorName) -> Self {
        let metadata: ObjectMeta = decode_valid_fields(&lease["metadata"]);
        let spec: LeaseSpec = decode_valid_fields(&lease["spec"]);
        let labels = metadata.labels.unwrap_or_default();
        let annotations = metadata.annotations.unwrap_or_default();
        let shards = annotations.get(&operator.key(SHARDS)).and_then(|count| count.parse().ok());
        let seconds = spec.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
        let holder = spec.holder_identity.unwrap_or_default();
        let mut scope = None;
        if annotations.get(&operator.key(SCOPE_OF)) == Some(&holder)
            && let Some(namespaces) = annotations.get(&operator.key(SCOPE)).cloned()
        {
            let selectors = annotations.get(&operator.key(SELECTORS)).cloned().unwrap_or_default();
            scope = Some(Scope { namespaces, selectors });
        }
        Self {
            name: metadata.name.unwrap_or_default(),
            namespace: metadata.namespace.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            holder,
            mode: shards.map_or(Mode::Leader, Mode::Shards),
            scope,
            seconds: seconds.unwrap_or(DEFAULT_SECONDS),
            labelled: labels.contains_key(&operator.key(LABEL)),
            transitions: spec.lease_transitions.unwrap_or(0).max(0),
        }
    }

    /// Stands for a Lease that has yet to be created.
    pub(crate) fn absent(name: String, mode: Mode) -> Self {
        Self {
            name,
            namespace: String::new(),
            version: String::new(),
            holder: String::new(),
            mode,
            scope: None,
            seconds: 0,
            labelled: true,
            transitions: 0,
        }
    }

    /// Whether the Lease names a holder. The Lease may have expired all the same.
    pub fn has_holder(&self) -> bool {
        !self.holder.is_empty()
    }

    pub(crate) fn exists(&self) -> bool {
        !self.version.is_empty()
    }

    /// The write that makes `holder` the holder from `now` on, or that renews its Lease.
    pub(crate) fn claim(
        &self,
        operator: &OperatorName,
        holder: &str,
        mode: Mode,
        scope: &Scope,
        timing: Timing,
        now: Time,
    ) -> LeaseWrite {
        let mut annotations = BTreeMap::from([
            (operator.key(YIELDS), holder.to_owned()),
            (operator.key(SCOPE), scope.namespaces.clone()),
            (operator.key(SELECTORS), scope.selectors.clone()),
            (operator.key(SCOPE_OF), holder.to_owned()),
        ]);
        if let Mode::Shards(count) = mode {
            annotations.insert(operator.key(SHARDS), count.to_string());
        }
        let mut metadata = ObjectMeta {
            name: Some(self.name.clone()),
            labels: Some(BTreeMap::from([(operator.key(LABEL), "true".to_owned())])),
            annotations: Some(annotations),
            ..ObjectMeta::default()
        };
        let seconds = i32::try_from(timing.0.as_millis().div_ceil(1000)).unwrap_or(i32::MAX);
        let mut spec = LeaseSpec {
            holder_identity: Some(holder.to_owned()),
            lease_duration_seconds: Some(seconds),
            renew_time: Some(micro_time(now)),
            ..LeaseSpec::default()
        };

        if !self.exists() {
            spec.acquire_time = Some(micro_time(now));
            spec.lease_transitions = Some(self.transitions);
            let body = body_of(&metadata, &spec);
            return LeaseWrite { name: self.name.clone(), creates: true, body };
        }

        metadata.resource_version = Some(self.version.clone());
        if self.holder != holder {
            spec.acquire_time = Some(micro_time(now));
            // On overflow the count starts again at zero, since the server refuses a negative
            // count.
            spec.lease_transitions = Some(self.transitions.checked_add(1).unwrap_or(0));
        }
        let mut body = body_of(&metadata, &spec);
        if mode == Mode::Leader {
            // A replica with shards may have left the annotation. In a merge patch a null removes
            // it, and `ObjectMeta` cannot express a null.
            body["metadata"]["annotations"][operator.key(SHARDS)] = Value::Null;
        }
        LeaseWrite { name: self.name.clone(), creates: false, body }
    }

    /// The write that frees the Lease as client-go does, so that nobody waits for it to expire.
    pub(crate) fn release(&self) -> LeaseWrite {
        let metadata =
            ObjectMeta { resource_version: Some(self.version.clone()), ..ObjectMeta::default() };
        let spec = LeaseSpec {
            holder_identity: Some(String::new()),
            lease_duration_seconds: Some(1),
            ..LeaseSpec::default()
        };
        LeaseWrite { name: self.name.clone(), creates: false, body: body_of(&metadata, &spec) }
    }
}

/// The body of a write. It has no `apiVersion` or `kind`, since the server takes them from the
/// request's path.
fn body_of(metadata: &ObjectMeta, spec: &LeaseSpec) -> Value {
    json!({"metadata": metadata, "spec": spec})
}

fn micro_time(time: Time) -> MicroTime {
    let milliseconds = i64::try_from(time.0).unwrap_or(i64::MAX);
    MicroTime(Timestamp::from_millisecond(milliseconds).unwrap_or(Timestamp::MAX))
}

/// Decodes a type whose fields are all optional, and leaves out each field that does not decode.
/// In a map such as the labels, only the malformed entries are left out.
fn decode_valid_fields<T: DeserializeOwned + Default>(part: &Value) -> T {
    if let Ok(whole) = T::deserialize(part) {
        return whole;
    }
    let mut fields = part.as_object().cloned().unwrap_or_default();
    for (name, field) in &mut fields {
        if let Value::Object(entries) = field {
            entries.retain(|key, entry| T::deserialize(&json!({name: {key: entry}})).is_ok());
        }
    }
    fields.retain(|name, field| T::deserialize(&json!({name: field})).is_ok());
    T::deserialize(&Value::Object(fields)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const TIMING: Timing = Timing(Duration::from_millis(14_500));

    fn operator() -> OperatorName {
        OperatorName::new("op.example.com").unwrap()
    }

    #[test]
    fn a_malformed_field_does_not_hide_the_other_fields() {
        let operator = operator();
        let stored = json!({
            "metadata": {"name": "a", "uid": 1, "labels": {operator.key(LABEL): "true", "x": 1}},
            "spec": {"holderIdentity": "b", "renewTime": "soon", "leaseDurationSeconds": -1},
        });
        let expected = Lease {
            holder: "b".into(),
            seconds: DEFAULT_SECONDS,
            ..Lease::absent("a".into(), Mode::Leader)
        };
        assert_eq!(Lease::read(&stored, &operator), expected);
        assert!(!Lease::read(&json!("no object"), &operator).has_holder());
    }

    #[test]
    fn a_claim_of_another_replicas_lease_has_the_stored_format() {
        let operator = operator();
        let stored = json!({
            "metadata": {"name": "a", "resourceVersion": "7"},
            "spec": {"holderIdentity": "b", "leaseTransitions": i32::MAX},
        });
        let lease = Lease::read(&stored, &operator);
        let scope = Scope { namespaces: "--namespace=shop".into(), selectors: "1f".into() };
        let write = lease.claim(&operator, "c", Mode::Leader, &scope, TIMING, Time(1_020));
        let expected = json!({
            "metadata": {
                "name": "a",
                "resourceVersion": "7",
                "labels": {operator.key(LABEL): "true"},
                "annotations": {
                    operator.key(SHARDS): null,
                    operator.key(SCOPE): "--namespace=shop",
                    operator.key(SELECTORS): "1f",
                    operator.key(SCOPE_OF): "c",
                    operator.key(YIELDS): "c",
                },
            },
            "spec": {
                "holderIdentity": "c",
                "leaseDurationSeconds": 15,
                "leaseTransitions": 0,
                "acquireTime": "1970-01-01T00:00:01.020000Z",
                "renewTime": "1970-01-01T00:00:01.020000Z",
            },
        });
        assert_eq!(write.body, expected);

        let mut stored = expected;
        assert_eq!(Lease::read(&stored, &operator).scope, Some(scope));
        stored["spec"]["holderIdentity"] = json!("of-an-earlier-release");
        assert_eq!(Lease::read(&stored, &operator).scope, None);
    }
}
