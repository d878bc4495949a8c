//! Whether an object has reached the state that its spec asks for. Handlers use this to wait for
//! the objects that they have made, such as a Deployment.
//!
//! The rules are those of kstatus, the library by which Flux and Helm answer the same question.
//! `check_object` applies the rules for all kinds, and then calls the function for the object's own
//! kind. The first rule that the object fails gives the answer.

use std::time::Duration;

use serde_json::Value;

use crate::{resource::rbac::BuiltIn, time::Time};

/// How long a pod may be unschedulable before it counts as failed.
const SCHEDULING_TIME: Duration = Duration::from_secs(15);

/// Why an object has not reached the state that its spec asks for.
#[derive(Debug)]
pub enum NotReady {
    /// The object has not reached that state yet, for this reason.
    InProgress(String),
    /// The object will not reach that state unless something is changed, for this reason.
    Failed(String),
}

/// The outcome of one rule: `Ok` if the object passes, and otherwise why the object is not ready.
/// So `?` stops at the first rule that the object fails.
type Verdict = Result<(), NotReady>;

/// Judges an object of any kind by its `apiVersion`, `kind` and status. `now` is the time on the
/// wall clock.
pub fn check_object(object: &Value, now: Time) -> Result<(), NotReady> {
    let spec = &object["spec"];
    let status = &object["status"];
    require(object["metadata"]["deletionTimestamp"].is_null(), "it is being deleted")?;
    require(is_current(status, object), "its controller has not seen its latest change")?;
    if let Some(reconciling) = condition(status, "Reconciling", "True") {
        return Err(NotReady::InProgress(reason_and_message(reconciling)));
    }
    fail_if_present(condition(status, "Stalled", "True"))?;
    // The core group's `apiVersion` is only `v1`.
    let group = text(&object["apiVersion"]).split_once('/').map_or("", |(group, _)| group);
    match (group, text(&object["kind"])) {
        ("apps", "Deployment") => deployment(spec, status),
        ("apps", "StatefulSet") => stateful_set(spec, status),
        ("apps", "DaemonSet") => daemon_set(status),
        ("apps", "ReplicaSet") => replica_set(spec, status),
        ("batch", "Job") => job(status),
        ("", "Pod") => pod(object, now),
        ("", "PersistentVolumeClaim") => volume_claim(object),
        ("", "Service") => require(
            spec["type"] != "LoadBalancer" || !text(&spec["clusterIP"]).is_empty(),
            "it has no cluster IP",
        ),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => crd(status),
        _ => {
            // The group alone decides whether a resource is built in, so no plural is needed.
            let is_built_in = object["kind"].is_string() && BuiltIn::of(group, "").is_some();
            ready_condition(object, is_built_in)
        }
    }
}

fn deployment(spec: &Value, status: &Value) -> Verdict {
    let progressing = conditions(status).find(|found| found["type"] == "Progressing");
    if let Some(progressing) = progressing
        && progressing["reason"] == "ProgressDeadlineExceeded"
    {
        return Err(failed(progressing));
    }
    replicas(
        spec,
        status,
        &[
            ("replicas", "exist"),
            ("updatedReplicas", "are updated"),
            ("availableReplicas", "are available"),
            ("readyReplicas", "are ready"),
        ],
    )?;
    // `i32::MAX` means that there is no deadline. The controller then sets no `Progressing`
    // condition, so do not wait for that condition.
    let has_deadline = spec["progressDeadlineSeconds"]
        .as_i64()
        .is_some_and(|seconds| seconds != i64::from(i32::MAX));
    let is_rolled_out = progressing.is_some_and(|found| {
        found["status"] == "True" && found["reason"] == "NewReplicaSetAvailable"
    });
    require(is_rolled_out || !has_deadline, "its new ReplicaSet is not available")?;
    require(condition(status, "Available", "True").is_some(), "it is not available")
}

fn stateful_set(spec: &Value, status: &Value) -> Verdict {
    let strategy = &spec["updateStrategy"];
    replicas(spec, status, &[("replicas", "exist"), ("readyReplicas", "are ready")])?;
    // With `OnDelete` the controller replaces no pod by itself, so there is no rollout to wait for.
    if strategy["type"] == "OnDelete" {
        return Ok(());
    }
    let wanted = spec["replicas"].as_i64().unwrap_or(1);
    // With a partition, the pods whose ordinals are below the partition stay on the old revision.
    if let Some(partition) = strategy["rollingUpdate"]["partition"].as_i64() {
        return at_least(
            status,
            "updatedReplicas",
            wanted.saturating_sub(partition),
            "are updated",
        );
    }
    at_least(status, "currentReplicas", wanted, "are current")?;
    require(
        text(&status["currentRevision"]) == text(&status["updateRevision"]),
        "its update is not finished",
    )
}

fn daemon_set(status: &Value) -> Verdict {
    let is_seen = status["observedGeneration"].is_i64();
    require(
        is_seen && status["desiredNumberScheduled"].is_i64(),
        "its controller has not seen it",
    )?;
    let wanted = status["desiredNumberScheduled"].as_i64().unwrap_or(0);
    at_least(status, "currentNumberScheduled", wanted, "are scheduled")?;
    at_least(status, "updatedNumberScheduled", wanted, "are updated")?;
    at_least(status, "numberAvailable", wanted, "are available")?;
    at_least(status, "numberReady", wanted, "are ready")
}

fn replica_set(spec: &Value, status: &Value) -> Verdict {
    if let Some(failure) = condition(status, "ReplicaFailure", "True") {
        return Err(NotReady::InProgress(reason_and_message(failure)));
    }
    replicas(
        spec,
        status,
        &[
            ("fullyLabeledReplicas", "are labelled"),
            ("availableReplicas", "are available"),
            ("readyReplicas", "are ready"),
        ],
    )
}

fn job(status: &Value) -> Verdict {
    fail_if_present(condition(status, "Failed", "True"))?;
    require(condition(status, "Suspended", "True").is_none(), "it is suspended")?;
    require(condition(status, "Complete", "True").is_some(), "it has not completed")
}

fn pod(object: &Value, now: Time) -> Verdict {
    let status = &object["status"];
    match text(&status["phase"]) {
        "Succeeded" => Ok(()),
        "Failed" => Err(NotReady::Failed(format!("it has ended: {}", reason_and_message(status)))),
        "Running" if condition(status, "Ready", "True").is_some() => Ok(()),
        "Running" => Err(unready_running_pod(status)),
        _ => {
            // A young pod may be waiting for a node that an autoscaler is adding.
            if age(object, now).is_some_and(|age| age > SCHEDULING_TIME)
                && let Some(unscheduled) = condition(status, "PodScheduled", "False")
                && unscheduled["reason"] == "Unschedulable"
            {
                return Err(failed(unscheduled));
            }
            Err(NotReady::InProgress("it is pending".into()))
        }
    }
}

fn unready_running_pod(status: &Value) -> NotReady {
    for container in status["containerStatuses"].as_array().into_iter().flatten() {
        if container["state"]["waiting"]["reason"] == "CrashLoopBackOff" {
            let name = text(&container["name"]);
            return NotReady::Failed(format!("its container {name} is in CrashLoopBackOff"));
        }
    }
    NotReady::InProgress("it is running, but not ready".into())
}

/// The time since the object was created; `None` if it has no creation time.
fn age(object: &Value, now: Time) -> Option<Duration> {
    Some(now.since(Time::parse(&object["metadata"]["creationTimestamp"])?))
}

fn volume_claim(object: &Value) -> Verdict {
    let status = &object["status"];
    // The controller adds this annotation when it asks for a volume. Without the annotation, the
    // claim may be waiting for its first pod, and a handler that waits for the claim before it
    // makes that pod would wait for ever.
    let provisioner =
        &object["metadata"]["annotations"]["volume.kubernetes.io/storage-provisioner"];
    let why = if status["phase"] == "Lost" || provisioner.is_string() {
        "it is not bound"
    } else {
        "it is not bound; if its StorageClass has WaitForFirstConsumer, it is bound only once a \
         pod uses it, so make that pod before waiting for the claim"
    };
    require(status["phase"] == "Bound", why)
}

fn crd(status: &Value) -> Verdict {
    fail_if_present(condition(status, "NamesAccepted", "False"))?;
    // A new CRD is `Installing` for a moment, which is no failure.
    if let Some(unestablished) = condition(status, "Established", "False")
        && unestablished["reason"] != "Installing"
    {
        return Err(failed(unestablished));
    }
    require(condition(status, "Established", "True").is_some(), "it is not established")
}

/// The rule for all other kinds: the `Ready` condition must be true. Most built-in kinds have no
/// such condition, and are ready as soon as they exist. A custom resource without that condition is
/// ready once its controller says that it has seen the current generation.
fn ready_condition(object: &Value, is_built_in: bool) -> Verdict {
    let Some(ready) = conditions(&object["status"]).find(|found| found["type"] == "Ready") else {
        let is_observed = object["status"]["observedGeneration"].is_i64();
        return require(is_built_in || is_observed, "it has no Ready condition");
    };
    require(is_current(ready, object), "its Ready condition is about an earlier generation")?;
    require(ready["status"] == "True", &reason_and_message(ready))
}

/// Each of `counts` must reach `spec.replicas`, and no pod may be left over. A count is given as
/// its field in `status` and its words for the message, such as `("readyReplicas", "are ready")`.
fn replicas(spec: &Value, status: &Value, counts: &[(&str, &str)]) -> Verdict {
    let wanted = spec["replicas"].as_i64().unwrap_or(1);
    for (field, state) in counts {
        at_least(status, field, wanted, state)?;
    }
    let existing = status["replicas"].as_i64().unwrap_or(0);
    require(existing <= wanted, "old pods are still terminating")
}

/// The number in `field` must reach `wanted`. `state` ends the message: "1 of 3 pods are ready".
fn at_least(status: &Value, field: &str, wanted: i64, state: &str) -> Verdict {
    let count = status[field].as_i64().unwrap_or(0);
    require(count >= wanted, &format!("{count} of {wanted} pods {state}"))
}

/// Whether the `observedGeneration` in `part`, which is the status or a condition, is the object's
/// generation. It counts as current if either number is missing.
fn is_current(part: &Value, object: &Value) -> bool {
    match (part["observedGeneration"].as_i64(), object["metadata"]["generation"].as_i64()) {
        (Some(observed), Some(current)) => observed == current,
        _ => true,
    }
}

/// Passes if `holds` is true. Otherwise the object is in progress, with `otherwise` as the reason.
fn require(holds: bool, otherwise: &str) -> Verdict {
    if holds { Ok(()) } else { Err(NotReady::InProgress(otherwise.into())) }
}

/// Reports the object as failed if `condition` is `Some`, with that condition's reason and message.
fn fail_if_present(condition: Option<&Value>) -> Verdict {
    match condition {
        Some(condition) => Err(failed(condition)),
        None => Ok(()),
    }
}

fn failed(condition: &Value) -> NotReady {
    NotReady::Failed(reason_and_message(condition))
}

fn conditions(status: &Value) -> impl Iterator<Item = &Value> {
    status["conditions"].as_array().into_iter().flatten()
}

/// The condition whose `type` is `kind`, if its `status` is `value`.
fn condition<'a>(status: &'a Value, kind: &str, value: &str) -> Option<&'a Value> {
    conditions(status).find(|found| found["type"] == kind && found["status"] == value)
}

/// `reason: message` of a condition, or of a pod's status, which has the same two fields.
fn reason_and_message(condition: &Value) -> String {
    let parts: Vec<_> = ["reason", "message"]
        .iter()
        .map(|key| text(&condition[key]))
        .filter(|part| !part.is_empty())
        .collect();
    if parts.is_empty() { "no reason is given".into() } else { parts.join(": ") }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;
    use serde_json::json;

    use super::*;
    use crate::json::patch;

    /// A minute after the epoch.
    const NOW: Time = Time(60_000);

    fn is(kind: &str, value: &str, reason: &str) -> Value {
        json!({"type": kind, "status": value, "reason": reason})
    }

    /// `ready` must be ready, and each change must make it as its letter says: Ready, In progress
    /// or Failed.
    fn check(api_version: &str, kind: &str, mut ready: Value, changes: &[(char, Value)]) {
        patch::merge(
            &mut ready,
            &json!({"apiVersion": api_version, "kind": kind, "metadata": {"generation": 2}}),
        );
        let for_all = [
            ('R', json!({})),
            ('I', json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})),
            ('I', json!({"status": {"observedGeneration": 1}})),
            ('I', json!({"status": {"conditions": [is("Reconciling", "True", "")]}})),
            ('F', json!({"status": {"conditions": [is("Stalled", "True", "")]}})),
        ];
        for (expected, change) in for_all.iter().chain(changes) {
            let mut object = ready.clone();
            patch::merge(&mut object, change);
            let found = match check_object(&object, NOW) {
                Ok(()) => "Ready".to_owned(),
                Err(not_ready) => format!("{not_ready:?}"),
            };
            assert!(found.starts_with(*expected), "{kind} with {change}: {found}");
        }
    }

    fn short_of(fields: &[&str]) -> Vec<(char, Value)> {
        fields.iter().map(|field| ('I', json!({"status": {*field: 1}}))).collect()
    }

    fn with_conditions(conditions: &[Value]) -> Value {
        json!({"status": {"conditions": conditions}})
    }

    #[test]
    fn deployments_and_replica_sets() {
        let (available, rolled_out) =
            (is("Available", "True", ""), is("Progressing", "True", "NewReplicaSetAvailable"));
        let status = json!({
            "replicas": 2,
            "updatedReplicas": 2,
            "availableReplicas": 2,
            "readyReplicas": 2,
            "fullyLabeledReplicas": 2,
            "conditions": [available, rolled_out],
        });
        let ready =
            json!({"spec": {"replicas": 2, "progressDeadlineSeconds": 600}, "status": status});
        let mut changes =
            short_of(&["replicas", "updatedReplicas", "availableReplicas", "readyReplicas"]);
        changes.extend([
            ('I', json!({"status": {"replicas": 3}})),
            ('I', json!({"status": {"conditions": [rolled_out]}})),
            ('I', json!({"status": {"conditions": [available]}})),
            (
                'R',
                json!({
                    "spec": {"progressDeadlineSeconds": i32::MAX},
                    "status": {"conditions": [available]},
                }),
            ),
            ('F', with_conditions(&[is("Progressing", "False", "ProgressDeadlineExceeded")])),
        ]);
        check("apps/v1", "Deployment", ready.clone(), &changes);
        let mut changes = short_of(&["fullyLabeledReplicas", "availableReplicas", "readyReplicas"]);
        changes.extend([
            ('I', json!({"status": {"replicas": 3}})),
            ('I', with_conditions(&[is("ReplicaFailure", "True", "")])),
        ]);
        check("apps/v1", "ReplicaSet", ready, &changes);
    }

    #[test]
    fn stateful_sets_and_daemon_sets() {
        let status = json!({
            "replicas": 2,
            "readyReplicas": 2,
            "currentReplicas": 2,
            "updatedReplicas": 1,
            "currentRevision": "a",
            "updateRevision": "a",
        });
        let partition = |at| {
            json!({
                "spec": {"updateStrategy": {"rollingUpdate": {"partition": at}}},
                "status": {"updateRevision": "b"},
            })
        };
        let on_delete = json!({"updateStrategy": {"type": "OnDelete"}});
        let mut changes = short_of(&["replicas", "readyReplicas", "currentReplicas"]);
        changes.extend([
            ('I', json!({"status": {"replicas": 3}})),
            ('I', json!({"status": {"updateRevision": "b"}})),
            ('I', partition(0)),
            ('R', partition(1)),
            ('I', json!({"spec": {"updateStrategy": {"type": "OnDelete"}}, "status": null})),
            ('R', json!({"spec": on_delete, "status": {"updateRevision": "b"}})),
        ]);
        check(
            "apps/v1",
            "StatefulSet",
            json!({"spec": {"replicas": 2}, "status": status}),
            &changes,
        );

        let counts =
            ["currentNumberScheduled", "updatedNumberScheduled", "numberAvailable", "numberReady"];
        let status: Value = counts
            .iter()
            .chain(&["desiredNumberScheduled", "observedGeneration"])
            .map(|field| (*field, 2))
            .collect();
        let mut changes = short_of(&counts);
        changes.extend(
            ["observedGeneration", "desiredNumberScheduled"]
                .map(|field| ('I', json!({"status": {field: null}}))),
        );
        check("apps/v1", "DaemonSet", json!({"status": status}), &changes);
    }

    #[test]
    fn jobs_and_pods() {
        let changes = [
            (
                'I',
                json!({
                    "status": {
                        "conditions": null,
                        "startTime": "2026-01-01T00:00:00Z",
                        "active": 1,
                    },
                }),
            ),
            ('I', with_conditions(&[is("Suspended", "True", "")])),
            ('F', with_conditions(&[is("Failed", "True", "BackoffLimitExceeded")])),
        ];
        check("batch/v1", "Job", with_conditions(&[is("Complete", "True", "")]), &changes);

        let unschedulable = |created: Timestamp| {
            json!({
                "metadata": {"creationTimestamp": created.to_string()},
                "status": {
                    "phase": "Pending",
                    "conditions": [is("PodScheduled", "False", "Unschedulable")],
                },
            })
        };
        let changes = [
            ('R', json!({"status": {"phase": "Succeeded", "conditions": null}})),
            ('F', json!({"status": {"phase": "Failed"}})),
            ('I', json!({"status": {"conditions": null}})),
            (
                'F',
                json!({
                    "status": {
                        "conditions": null,
                        "containerStatuses": [
                            {"state": {"waiting": {"reason": "CrashLoopBackOff"}}},
                        ],
                    },
                }),
            ),
            ('I', unschedulable(Timestamp::MAX)),
            ('I', unschedulable(Timestamp::from_second(45).unwrap())),
            ('F', unschedulable(Timestamp::from_second(44).unwrap())),
            ('I', json!({"status": null})),
        ];
        check(
            "v1",
            "Pod",
            json!({"status": {"phase": "Running", "conditions": [is("Ready", "True", "")]}}),
            &changes,
        );
    }

    #[test]
    fn other_built_in_kinds() {
        check(
            "v1",
            "PersistentVolumeClaim",
            json!({"status": {"phase": "Bound"}}),
            &[('I', json!({"status": {"phase": "Pending"}}))],
        );
        let balanced = json!({"spec": {"type": "LoadBalancer", "clusterIP": "10.0.0.1"}});
        check("v1", "Service", balanced, &[('I', json!({"spec": {"clusterIP": null}}))]);
        let changes = [
            ('I', with_conditions(&[is("Established", "False", "Installing")])),
            ('F', with_conditions(&[is("Established", "False", "NotAccepted")])),
            ('F', with_conditions(&[is("NamesAccepted", "False", "")])),
        ];
        check(
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
            with_conditions(&[is("Established", "True", "")]),
            &changes,
        );
        check("v1", "Node", json!({}), &[('I', with_conditions(&[is("Ready", "Unknown", "")]))]);
        for (api_version, kind) in [
            ("v1", "Secret"),
            ("v1", "ConfigMap"),
            ("batch/v1", "CronJob"),
            ("policy/v1", "PodDisruptionBudget"),
            ("networking.k8s.io/v1", "Ingress"),
        ] {
            check(api_version, kind, json!({}), &[]);
        }
    }

    #[test]
    fn a_custom_resource_needs_ready_for_its_current_generation() {
        let ready = |generation| {
            with_conditions(&[
                json!({"type": "Ready", "status": "True", "observedGeneration": generation}),
            ])
        };
        let changes = [
            ('I', ready(1)),
            ('I', json!({"status": null})),
            ('I', with_conditions(&[is("Ready", "False", "")])),
        ];
        check("example.com/v1", "Deployment", ready(2), &changes);
        check("gateway.networking.k8s.io/v1", "Gateway", ready(2), &changes);
    }
}
