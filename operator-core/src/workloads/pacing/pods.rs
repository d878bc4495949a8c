//! How far a workload's pods have come, as its controller reports in the workload's status.

use serde_json::Value;

use crate::{object::Object, workloads::members::spec_of};

/// The pods of a Deployment, a StatefulSet or a DaemonSet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PodCounts {
    /// The controller has seen the workload's present spec. Otherwise `updated` may count the pods
    /// of an earlier template.
    pub is_observed: bool,
    /// How many pods the workload should have.
    pub wanted: u64,
    /// How many pods it has.
    pub existing: u64,
    /// How many pods have the present template.
    pub updated: u64,
    /// How many pods have been ready for `minReadySeconds`.
    pub available: u64,
    /// How many pods a StatefulSet's `partition` leaves on their old template.
    pub partition: u64,
    /// Its controller does not replace outdated pods: it is `OnDelete`, or a paused Deployment.
    pub is_held: bool,
}

impl PodCounts {
    /// Reads the status of a workload.
    pub fn of(workload: &Object) -> Self {
        let spec = spec_of(workload);
        let status = workload.part("status").unwrap_or(&Value::Null);
        // The server leaves out a count that is zero.
        let count = |field: &str| status[field].as_u64().unwrap_or(0);
        let is_observed = status["observedGeneration"].as_i64() == workload.generation();
        let is_held = spec["updateStrategy"]["type"] == "OnDelete" || spec["paused"] == true;
        if workload.kind() == Some("DaemonSet") {
            return Self {
                is_observed,
                wanted: count("desiredNumberScheduled"),
                existing: count("currentNumberScheduled"),
                updated: count("updatedNumberScheduled"),
                available: count("numberAvailable"),
                partition: 0,
                is_held,
            };
        }
        Self {
            is_observed,
            wanted: spec["replicas"].as_u64().unwrap_or(1),
            existing: count("replicas"),
            updated: count("updatedReplicas"),
            available: count("availableReplicas"),
            partition: spec["updateStrategy"]["rollingUpdate"]["partition"].as_u64().unwrap_or(0),
            is_held,
        }
    }

    /// Whether no pod is missing or unready. A Deployment whose new pod crashes is not healthy,
    /// although its old pods still serve.
    pub fn is_healthy(&self) -> bool {
        self.available >= self.wanted.max(self.existing)
    }

    /// Whether every pod is current and ready.
    pub fn is_rolled_out(&self) -> bool {
        self.is_observed
            && self.is_healthy()
            && self.existing <= self.wanted
            && self.updated >= self.wanted.saturating_sub(self.partition)
    }

    /// A number that rises by one when a pod is updated, and by one more when that pod is ready.
    /// The status does not say which pods are ready, so each unready pod is taken to be updated.
    pub(super) fn progress(&self) -> u64 {
        if !self.is_observed {
            return 0;
        }
        let unready = self.existing.saturating_sub(self.available);
        self.updated.saturating_add(self.updated.saturating_sub(unready))
    }
}
