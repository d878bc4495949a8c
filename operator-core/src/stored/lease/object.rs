//! A Lease as it is stored. docs/replicas.md names the objects.

use serde_json::{Value, json};

use super::{Mode, Timing};
use crate::{json::patch, name::OperatorName, time::Time};

const LABEL: &str = "lease";
const SHARDS: &str = "shards";
/// Part of the stored format, and never read here. A `--take-over` run of the previous release
/// starts only if this annotation names the holder.
const YIELDS: &str = "yields";

/// The Leases of one namespace, or of all.
pub fn collection_path(namespace: Option<&str>) -> String {
    crate::resource::ResourceId::new("coordination.k8s.io", "v1", "leases")
        .collection_path(namespace)
}

/// The label selector for an operator's Leases.
pub fn selector(operator: &OperatorName) -> String {
    operator.key(LABEL)
}

/// The Lease of a local run that has the deployed replicas stand by.
pub fn take_over_name(operator: &OperatorName) -> String {
    format!("{}-take-over", operator.as_str())
}

/// The fields of a Lease that the election uses.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// Its name.
    pub name: String,
    /// Its namespace; empty if it does not exist.
    pub namespace: String,
    /// Its `resourceVersion`; empty if it does not exist.
    pub version: String,
    /// Who holds it; empty for nobody.
    pub holder: String,
    /// How the holder divides the work.
    pub mode: Mode,
    /// How long the holder says that it lasts.
    pub seconds: u64,
    /// Whether [`selector`] finds it.
    pub labelled: bool,
    pub(crate) transitions: u64,
}

/// A request that takes, renews or gives up a Lease.
#[derive(Debug)]
pub struct LeaseWrite {
    /// The Lease's name.
    pub name: String,
    /// It is a creation; otherwise it is a conditional merge patch.
    pub creates: bool,
    /// The body to send.
    pub body: Value,
}

impl Lease {
    /// Reads a Lease. Missing or malformed fields get defaults.
    pub fn read(lease: &Value, operator: &OperatorName) -> Self {
        let (metadata, spec) = (&lease["metadata"], &lease["spec"]);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let shards = metadata["annotations"][operator.key(SHARDS)]
            .as_str()
            .and_then(|count| count.parse().ok());
        Self {
            name: text(&metadata["name"]),
            namespace: text(&metadata["namespace"]),
            version: text(&metadata["resourceVersion"]),
            holder: text(&spec["holderIdentity"]),
            mode: shards.map_or(Mode::Leader, Mode::Shards),
            seconds: spec["leaseDurationSeconds"].as_u64().unwrap_or(15),
            labelled: metadata["labels"][operator.key(LABEL)].is_string(),
            transitions: spec["leaseTransitions"].as_u64().unwrap_or_default(),
        }
    }

    pub(crate) fn absent(name: String, mode: Mode) -> Self {
        let (namespace, version, holder) = Default::default();
        Self { name, namespace, version, holder, mode, seconds: 0, labelled: true, transitions: 0 }
    }

    /// Makes the replica of `election` the holder from `now`.
    pub(crate) fn claim(
        &self,
        operator: &OperatorName,
        holder: &str,
        mode: Mode,
        timing: Timing,
        now: Time,
    ) -> LeaseWrite {
        let shards = (mode != Mode::Leader).then(|| mode.shards().to_string());
        let mut body = json!({
            "metadata": {
                "name": self.name,
                "labels": {operator.key(LABEL): "true"},
                "annotations": {operator.key(SHARDS): shards, operator.key(YIELDS): holder},
                "resourceVersion": Some(&self.version).filter(|version| !version.is_empty()),
            },
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": timing.0.as_millis().div_ceil(1000),
                "renewTime": micro_time(now),
            },
        });
        let creates = self.version.is_empty();
        if creates || self.holder != holder {
            body["spec"]["acquireTime"] = micro_time(now).into();
            body["spec"]["leaseTransitions"] =
                (self.transitions.saturating_add((!creates).into()) % (1 << 31)).into();
        }
        if creates {
            patch::drop_nulls(&mut body);
        }
        LeaseWrite { name: self.name.clone(), creates, body }
    }

    pub(crate) fn release(&self) -> LeaseWrite {
        let body = json!({"metadata": {"resourceVersion": self.version}, "spec": {"holderIdentity": "", "leaseDurationSeconds": 1}});
        LeaseWrite { name: self.name.clone(), creates: false, body }
    }
}

fn micro_time(time: Time) -> String {
    format!("{}.{:03}000Z", time.to_string().trim_end_matches('Z'), time.0 % 1000)
}
