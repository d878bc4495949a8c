//! The kinds of object that [`Workloads`](super::Workloads) reads and writes.

use std::fmt;

use kube::Resource;
use serde_json::Value;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    PersistentVolumeClaim,
    Pod,
    ReplicaSet,
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    ControllerRevision,
}

impl Kind {
    /// Every kind, in the order in which a snapshot lists them. Dependents come before their
    /// owners, such as Pods before ReplicaSets. Otherwise an owner that is created between the two
    /// lists would seem to be gone, and its dependent would be garbage-collected.
    /// ControllerRevisions are the exception: only the simulated controllers make them, and never
    /// during a listing.
    pub(super) const ALL: [Self; 8] = [
        Self::PersistentVolumeClaim,
        Self::Pod,
        Self::ReplicaSet,
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::Job,
        Self::ControllerRevision,
    ];
    /// The kinds that a test can make succeed or fail.
    const WORKLOADS: [Self; 5] =
        [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::Job, Self::Pod];

    /// The kind of `K`, or an error if `K` is not a workload.
    pub(super) fn of_workload<K: Resource<DynamicType = ()>>() -> Result<Self, Error> {
        let name = K::kind(&());
        Self::WORKLOADS.into_iter().find(|kind| kind.to_string() == name).ok_or_else(|| {
            let workloads = Self::WORKLOADS.map(|kind| kind.to_string()).join(", ");
            Error::Other(format!("a {name} is no workload; use one of {workloads}"))
        })
    }

    /// The kind that an owner reference names. `None` for any other kind, such as a custom resource.
    pub(super) fn of_reference(reference: &Value) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| {
            reference["apiVersion"] == kind.api_version() && reference["kind"] == kind.to_string()
        })
    }

    /// Whether a snapshot lists this kind before `other`.
    pub(super) fn is_listed_before(self, other: Self) -> bool {
        Self::ALL.into_iter().take_while(|kind| *kind != other).any(|kind| kind == self)
    }

    pub(super) fn api_version(self) -> &'static str {
        match self {
            Self::PersistentVolumeClaim | Self::Pod => "v1",
            Self::Job => "batch/v1",
            _ => "apps/v1",
        }
    }

    /// The URL path of this kind's objects in `namespace`.
    pub(super) fn path(self, namespace: &str) -> String {
        let root = if self.api_version() == "v1" { "api" } else { "apis" };
        let plural = format!("{self}s").to_lowercase();
        format!("/{root}/{}/namespaces/{namespace}/{plural}", self.api_version())
    }
}

/// Each variant is named like its kind.
impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}
