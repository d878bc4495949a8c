//! Works out a Deployment's status: its counts of pods, and its conditions `Available` and
//! `Progressing`.

use serde_json::{Value, json};

use super::{Limits, PodCounts, Rollout, number};
use crate::workloads::{conditions::Conditions, object::text, revision, write::contains};

// Reasons of the condition `Progressing`.
const COMPLETE: &str = "NewReplicaSetAvailable";
const UNDER_WAY: &str = "ReplicaSetUpdated";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";

impl Rollout<'_> {
    /// The status to write before a new rollout begins, or `None` if none is about to begin. After
    /// a change of the template, `Progressing` still says that the previous rollout is complete.
    /// This status resets the condition, or else the new rollout could count as complete too early.
    pub(super) fn status_at_its_start(&self) -> Option<Value> {
        let is_newest = |new| self.old.last().is_none_or(|old| number(old) < number(new));
        let has_ended = self.deployment.condition("Progressing")["reason"] == COMPLETE;
        if !has_ended
            || self.new.is_some_and(is_newest)
            || self.deployment["spec"]["paused"] == true
        {
            return None;
        }
        let mut conditions = Conditions::of(self.deployment, self.snapshot.now);
        conditions.set("Progressing", "True", "NewReplicaSetCreated", "");
        Some(json!({"conditions": conditions.into_json()}))
    }

    /// The Deployment's status now. `failure` is the message of `Workloads::fail`, if the test has
    /// asked for the Deployment to fail.
    pub(super) fn status(&self, failure: Option<&str>) -> Value {
        let mut all = PodCounts::default();
        for set in self.sets() {
            all.add(self.snapshot, set);
        }
        let updated = self.new.map_or(0, |new| PodCounts::of(self.snapshot, new).active);
        let mut status = json!({
            "observedGeneration": self.deployment["metadata"]["generation"],
            "replicas": all.active,
            "updatedReplicas": updated,
            "readyReplicas": all.ready,
            "availableReplicas": all.available,
            "unavailableReplicas": self.total_replicas().saturating_sub(all.available),
        });

        let mut conditions = Conditions::of(self.deployment, self.snapshot.now);
        if all.available >= Limits::of(self.deployment).min_available {
            conditions.set("Available", "True", "MinimumReplicasAvailable", "");
        } else {
            conditions.set("Available", "False", "MinimumReplicasUnavailable", "");
        }
        let progress = Progress {
            has_only_new_pods: updated == all.active,
            is_available: updated == self.deployment.replicas() && all.available == updated,
            has_advanced: !contains(&self.deployment["status"], &status),
        };
        self.set_progressing(&mut conditions, &progress, failure);
        status["conditions"] = conditions.into_json();
        status
    }

    /// Sets the condition `Progressing`, which says whether the rollout is under way, paused,
    /// complete or past its deadline.
    fn set_progressing(
        &self,
        conditions: &mut Conditions,
        progress: &Progress,
        failure: Option<&str>,
    ) {
        let now = self.snapshot.now;
        let spec = &self.deployment["spec"];
        let before = self.deployment.condition("Progressing");
        let name = revision::latest_name(self.deployment);
        // A rollout that has ended stays so, even if a pod later fails or the Deployment is scaled.
        let had_ended = before["reason"] == COMPLETE;

        if let Some(message) = failure {
            conditions.set("Progressing", "False", TIMED_OUT, message);
        } else if spec["paused"] == true {
            if before["reason"] != TIMED_OUT {
                conditions.set("Progressing", "Unknown", "DeploymentPaused", "");
            }
        } else if progress.has_only_new_pods && (progress.is_available || had_ended) {
            conditions.set(
                "Progressing",
                "True",
                COMPLETE,
                &format!("ReplicaSet {name} is rolled out"),
            );
        } else if progress.has_advanced
            || ![UNDER_WAY, TIMED_OUT].contains(&text(&before["reason"]))
        {
            // The rollout has just begun or advanced, so the progress deadline counts from now.
            let message = format!("ReplicaSet {name} is being rolled out");
            conditions.set("Progressing", "True", UNDER_WAY, &message)["lastUpdateTime"] =
                now.to_json();
        } else if now.is_past_seconds(&before["lastUpdateTime"], &spec["progressDeadlineSeconds"]) {
            let message = format!("ReplicaSet {name} has made no progress in time");
            conditions.set("Progressing", "False", TIMED_OUT, &message);
        }
    }
}

/// How far a rollout has come.
struct Progress {
    has_only_new_pods: bool,
    /// Whether the new ReplicaSet has all the replicas, and each is available.
    is_available: bool,
    /// Whether a count or the generation has changed since the last status.
    has_advanced: bool,
}
