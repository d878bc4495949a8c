//! Stands in for the Job controller, and for the controller that deletes a Job after its TTL.
//!
//! A Job is in one of these states:
//!
//! | State | Sign | Next |
//! |---|---|---|
//! | Suspended | `spec.suspend` | Its pods are deleted. |
//! | Running | | Pods are made until enough have succeeded, or too many have failed. |
//! | Failing | `FailureTarget` | Its pods are deleted, and then it has failed. |
//! | Ended | `Complete` or `Failed` | It is deleted after its TTL. |

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};

use super::{
    job_tally::{EndedPod, INDEX, JobTally, index_of},
    replica_set::MAX_NEW_PODS,
};
use crate::workloads::{
    clock::Now,
    conditions::Conditions,
    kind::Kind,
    object::{Ending, Object, count, text},
    revision::new_pod,
    snapshot::Snapshot,
    write::Write,
};

/// Up to this many failed pods of a Job are replaced at once. It is the default `backoffLimit`.
const QUICK_RETRIES: usize = 6;
/// The wait before each later replacement. Without it, a Job with a high `backoffLimit` would keep
/// making pods, and `Harness::settle` would time out.
const BACK_OFF: Duration = Duration::from_secs(600);

/// A Job with its pods.
struct JobWithPods<'a, 't> {
    snapshot: &'a Snapshot,
    job: &'a Object,
    pods: Vec<&'a Object>,
    /// The pods that have neither ended nor begun to terminate.
    active: Vec<&'a Object>,
    /// The pods that have succeeded or failed, including those that have since been deleted.
    ended: Vec<&'t EndedPod>,
}

/// The next writes for one Job. `failure` is the message of `Workloads::fail`, if the test has
/// asked for the Job to fail.
pub(in crate::workloads) fn sync<'a>(
    snapshot: &'a Snapshot,
    job: &'a Object,
    tally: &JobTally,
    failure: Option<&str>,
) -> Vec<Write<'a>> {
    if let Some(ending) = job.ending() {
        let condition = job.condition(if ending == Ending::Failed { "Failed" } else { "Complete" });
        let ttl = &job["spec"]["ttlSecondsAfterFinished"];
        let has_expired = snapshot.now.is_past_seconds(&condition["lastTransitionTime"], ttl);
        return if has_expired { vec![Write::Delete(job)] } else { Vec::new() };
    }
    // A Job that names another controller, such as Kueue, is left to that controller.
    if job["spec"]["managedBy"].as_str().is_some_and(|name| name != "kubernetes.io/job-controller")
    {
        return Vec::new();
    }
    let pods = snapshot.controlled_by(job, Kind::Pod);
    let active = pods.iter().copied().filter(|pod| pod.is_active()).collect();
    let with_pods = JobWithPods { snapshot, job, pods, active, ended: tally.ended_pods(job) };

    if job.has_true_condition("FailureTarget") {
        return with_pods.finish_failing();
    }
    if let Some((reason, message)) = with_pods.why_failed(failure) {
        return with_pods.begin_failing(reason, message);
    }
    if with_pods.has_succeeded() {
        return with_pods.complete();
    }
    Write::or_status(with_pods.scale(), job, with_pods.status(with_pods.conditions()))
}

impl<'a> JobWithPods<'a, '_> {
    fn is_suspended(&self) -> bool {
        self.job["spec"]["suspend"] == true
    }

    fn ended_pods(&self, ending: Ending) -> impl Iterator<Item = &EndedPod> {
        self.ended.iter().copied().filter(move |pod| pod.ending == ending)
    }

    fn succeeded_indexes(&self) -> BTreeSet<usize> {
        self.ended_pods(Ending::Succeeded).filter_map(|pod| pod.index).collect()
    }

    /// Whether the Job has used up its quick retries, and must still wait before it makes a pod.
    fn is_backing_off(&self) -> bool {
        let last = self.ended_pods(Ending::Failed).map(|pod| pod.time).max();
        self.failed_count() > QUICK_RETRIES
            && last.is_some_and(|failed_at| !self.snapshot.now.is_past(failed_at, BACK_OFF))
    }

    /// How many pods have succeeded. The count never falls below that in the Job's status.
    fn succeeded_count(&self) -> usize {
        self.ended_pods(Ending::Succeeded).count().max(count(&self.job["status"]["succeeded"]))
    }

    /// How many pods have failed. The Job's status may count more than `ended` does, since it
    /// includes the active pods that were deleted when the Job failed.
    fn failed_count(&self) -> usize {
        self.ended_pods(Ending::Failed).count().max(count(&self.job["status"]["failed"]))
    }

    fn terminating_count(&self) -> usize {
        self.pods.iter().filter(|pod| pod.is_deleting() && pod.ending().is_none()).count()
    }

    /// How many more pods must succeed. A Job with no `completions` has no bound until its first
    /// pod succeeds. After that it only waits for the pods that are still active.
    fn successes_needed(&self) -> usize {
        match &self.job["spec"]["completions"] {
            Value::Null if self.succeeded_count() > 0 => self.active.len(),
            Value::Null => usize::MAX,
            completions => count(completions).saturating_sub(self.succeeded_count()),
        }
    }

    fn has_succeeded(&self) -> bool {
        self.successes_needed() == 0 && self.active.is_empty() && self.terminating_count() == 0
    }

    /// The reason and the message, if the Job has failed.
    fn why_failed<'m>(&self, failure: Option<&'m str>) -> Option<(&'static str, &'m str)> {
        let spec = &self.job["spec"];
        // If the test has asked for a failure, the first failed pod fails the Job. So does a
        // crashing pod: under `restartPolicy: OnFailure`, its restarts would use up any
        // `backoffLimit`.
        let limit = if failure.is_some() { 0 } else { count(&spec["backoffLimit"]) };
        if self.failed_count() > limit || self.active.iter().any(|pod| pod.is_crashing()) {
            return Some(("BackoffLimitExceeded", failure.unwrap_or("its pods keep failing")));
        }
        let started = &self.job["status"]["startTime"];
        // One `Harness::advance` may jump past both the end of the last pod and the deadline. So if
        // the Job has succeeded, compare the deadline with the time of its last success.
        let last_success = self.ended_pods(Ending::Succeeded).map(|pod| pod.time).max();
        let end = match last_success {
            Some(time) if self.has_succeeded() => Now(time),
            _ => self.snapshot.now,
        };
        let is_overdue = end.is_past_seconds(started, &spec["activeDeadlineSeconds"]);
        if is_overdue && !self.is_suspended() {
            return Some(("DeadlineExceeded", "it has been active for too long"));
        }
        None
    }

    /// Sets the condition `FailureTarget`, which moves the Job to the state Failing.
    fn begin_failing(&self, reason: &str, message: &str) -> Vec<Write<'a>> {
        let mut conditions = self.conditions();
        conditions.set("FailureTarget", "True", reason, message);
        let mut status = self.status(conditions);
        // The pods that are about to be deleted count as failed.
        status["failed"] = (self.failed_count() + self.active.len()).into();
        Write::status(self.job, status)
    }

    /// Deletes the active pods of a failing Job, and sets `Failed` once they are gone.
    fn finish_failing(&self) -> Vec<Write<'a>> {
        if !self.active.is_empty() {
            return self.active.iter().copied().map(Write::Delete).collect();
        }
        let mut conditions = self.conditions();
        if self.terminating_count() == 0 {
            let target = self.job.condition("FailureTarget");
            conditions.set("Failed", "True", text(&target["reason"]), text(&target["message"]));
        }
        Write::status(self.job, self.status(conditions))
    }

    /// Marks the Job as complete. The server accepts `Complete` only together with
    /// `SuccessCriteriaMet`.
    fn complete(&self) -> Vec<Write<'a>> {
        let mut conditions = self.conditions();
        conditions.set("SuccessCriteriaMet", "True", "CompletionsReached", "");
        conditions.set("Complete", "True", "CompletionsReached", "");
        let mut status = self.status(conditions);
        status["startTime"] = self.start_time();
        status["completionTime"] = self.snapshot.now.to_json();
        Write::status(self.job, status)
    }

    /// Makes or deletes pods, until as many are active as the Job allows.
    fn scale(&self) -> Vec<Write<'a>> {
        let parallelism =
            if self.is_suspended() { 0 } else { count(&self.job["spec"]["parallelism"]) };
        let wanted = parallelism.min(self.successes_needed());
        if wanted <= self.active.len() {
            return self.active[wanted..].iter().copied().map(Write::Delete).collect();
        }
        if self.is_backing_off() {
            return Vec::new();
        }
        let missing = MAX_NEW_PODS.min(wanted - self.active.len());
        let mut taken = self.succeeded_indexes();
        taken.extend(self.active.iter().filter_map(|pod| index_of(pod)));
        let free_indexes = (0..).filter(|index| !taken.contains(index));
        free_indexes
            .take(missing)
            .map(|index| Write::Create(Kind::Pod, self.new_pod(index)))
            .collect()
    }

    fn is_indexed(&self) -> bool {
        self.job["spec"]["completionMode"] == "Indexed"
    }

    /// A new pod for the Job. `index` is used only if the Job is `Indexed`.
    fn new_pod(&self, index: usize) -> Value {
        let mut identity = json!({});
        if self.is_indexed() {
            let name = format!("{}-{index}", self.job.name());
            let entry = json!({INDEX: index.to_string()});
            identity = json!({
                "metadata": {"generateName": format!("{name}-"), "labels": entry, "annotations": entry},
                "spec": {"hostname": name},
            });
        }
        new_pod(self.job, &self.job["spec"]["template"], identity)
    }

    /// The Job's conditions, with `Suspended` brought up to date.
    fn conditions(&self) -> Conditions {
        let mut conditions = Conditions::of(self.job, self.snapshot.now);
        if self.is_suspended() {
            conditions.set("Suspended", "True", "JobSuspended", "");
        } else if self.job.has_true_condition("Suspended") {
            conditions.set("Suspended", "False", "JobResumed", "");
        }
        conditions
    }

    fn start_time(&self) -> Value {
        match &self.job["status"]["startTime"] {
            Value::Null => self.snapshot.now.to_json(),
            earlier => earlier.clone(),
        }
    }

    fn status(&self, conditions: Conditions) -> Value {
        // A suspended Job has no `startTime`, so that its deadline counts from when it is resumed.
        let is_waiting = self.is_suspended() && !self.job.has_true_condition("FailureTarget");
        json!({
            "startTime": if is_waiting { Value::Null } else { self.start_time() },
            "active": self.active.len(),
            "ready": self.active.iter().filter(|pod| pod.is_ready()).count(),
            "terminating": self.terminating_count(),
            "succeeded": self.succeeded_count(),
            "failed": self.failed_count(),
            "completedIndexes": as_ranges(&self.succeeded_indexes()),
            "conditions": conditions.into_json(),
        })
    }
}

/// Formats indexes as in a Job's `completedIndexes`, such as `0-2,4,5`.
fn as_ranges(indexes: &BTreeSet<usize>) -> String {
    let indexes = Vec::from_iter(indexes.iter().copied());
    let mut parts = Vec::new();
    for consecutive in indexes.chunk_by(|low, high| low + 1 == *high) {
        match consecutive {
            [first, _, .., last] => parts.push(format!("{first}-{last}")),
            short => parts.extend(short.iter().map(usize::to_string)),
        }
    }
    parts.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_or_more_indexes_in_a_row_are_a_range() {
        assert_eq!(as_ranges(&[0, 1, 2, 4, 5, 7].into()), "0-2,4,5,7");
        assert_eq!(as_ranges(&[].into()), "");
    }
}
