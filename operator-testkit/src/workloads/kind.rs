//! The kinds of workload whose controllers [`Workloads`](super::Workloads) stands in for.

use std::fmt;

use kube::Resource;

use crate::Error;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    Pod,
}

impl Kind {
    /// In the order in which `Workloads::step` updates them.
    pub(super) const ALL: [Self; 5] =
        [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::Job, Self::Pod];

    /// The kind of `K`, or an error if `K` is not a workload.
    pub(super) fn of<K: Resource<DynamicType = ()>>() -> Result<Self, Error> {
        let name = K::kind(&());
        Self::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            let workloads = Self::ALL.map(Self::name).join(", ");
            Error::Other(format!("a {name} is no workload; use one of {workloads}"))
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Deployment => "Deployment",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
            Self::Job => "Job",
            Self::Pod => "Pod",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
