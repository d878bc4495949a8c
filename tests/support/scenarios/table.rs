//! The scenarios. What a pod does depends on its image: `app` runs until it is stopped, `crash` exits
//! with an error, `unready` never passes its probe, and `done` exits with success. A pod with a
//! `nodeSelector` fits no node.

use kube::api::DeleteParams;
use operator_core::json::patch::merge;
use serde_json::{Value, json};

use super::{
    EARLY_CLASS, LATE_CLASS, Scenario,
    Step::{self, Create, Delete, DeleteAllPods, DeleteWith, Edit},
};
use crate::workloads::{claim_template, with_image, workload};

const SET: &str = "StatefulSet";
const DEPLOYMENT: &str = "Deployment";
const DAEMONS: &str = "DaemonSet";
const JOB: &str = "Job";
const CLAIM: &str = "PersistentVolumeClaim";

pub fn table() -> Vec<Scenario> {
    let groups = [set_rollouts(), set_scaling(), claims(), deployments(), daemon_sets(), jobs()];
    groups.into_iter().flatten().collect()
}

fn scenario(name: &'static str, steps: impl Into<Vec<Step>>) -> Scenario {
    Scenario { name, steps: steps.into() }
}

fn create(kind: &str, image: &str, mut spec: Value) -> Step {
    merge(&mut spec, &with_image(image));
    Create(workload(kind, spec))
}

fn image(kind: &'static str, image: &str) -> Step {
    Edit(kind, with_image(image))
}

fn replicas(kind: &'static str, count: u32) -> Step {
    Edit(kind, json!({"replicas": count}))
}

fn partition(ordinal: u32) -> Value {
    json!({"rollingUpdate": {"partition": ordinal}})
}

fn nowhere() -> Value {
    json!({"spec": {"nodeSelector": {"disk": "none"}}})
}

fn claim(class: &str) -> Value {
    claim_template(json!({"spec": {"storageClassName": class}}))
}

/// A StatefulSet whose members have a claim each.
fn set_with_claims(mut spec: Value) -> Step {
    spec["volumeClaimTemplates"] = json!([claim(EARLY_CLASS)]);
    create(SET, "app:1", spec)
}

fn set_rollouts() -> Vec<Scenario> {
    let on_delete = json!({"replicas": 2, "updateStrategy": {"type": "OnDelete"}});
    let parallel = json!({"replicas": 2, "podManagementPolicy": "Parallel"});
    let no_partition = json!({"replicas": 3, "updateStrategy": {"type": "RollingUpdate"}});
    vec![
        scenario(
            "a set rolls out",
            [create(SET, "app:1", json!({"replicas": 2})), image(SET, "app:2")],
        ),
        scenario(
            "a partition holds a rollout, also for a pod that is deleted",
            [
                create(SET, "app:1", json!({"replicas": 2, "updateStrategy": partition(1)})),
                image(SET, "app:2"),
                Delete("Pod", "w-0"),
                Edit(SET, json!({"updateStrategy": partition(0)})),
            ],
        ),
        scenario(
            "under OnDelete only a deleted pod is updated",
            [
                create(SET, "app:1", on_delete),
                image(SET, "app:2"),
                Delete("Pod", "w-0"),
                Delete("Pod", "w-1"),
            ],
        ),
        scenario(
            "an ordered set stays broken after a rollback, until its pod is deleted",
            [
                create(SET, "app:1", json!({"replicas": 2})),
                image(SET, "crash:1"),
                image(SET, "app:1"),
                Delete("Pod", "w-1"),
            ],
        ),
        scenario(
            "a parallel set is healed by a rollback",
            [create(SET, "app:1", parallel), image(SET, "crash:1"), image(SET, "app:1")],
        ),
        scenario(
            "a pod that is deleted in a stuck rollout comes back on the new revision",
            [
                create(SET, "app:1", json!({"replicas": 2})),
                image(SET, "unready:1"),
                Delete("Pod", "w-0"),
            ],
        ),
        scenario(
            "with no partition field, that pod comes back on the old revision",
            [create(SET, "app:1", no_partition), image(SET, "unready:1"), Delete("Pod", "w-0")],
        ),
        scenario(
            "a set that is replaced adopts its pods",
            [
                set_with_claims(json!({})),
                DeleteWith(SET, DeleteParams::orphan()),
                set_with_claims(json!({})),
            ],
        ),
    ]
}

fn set_scaling() -> Vec<Scenario> {
    let from_five =
        json!({"replicas": 2, "ordinals": {"start": 5}, "updateStrategy": partition(1)});
    vec![
        scenario(
            "a set scales, and keeps its claims",
            [set_with_claims(json!({})), replicas(SET, 3), replicas(SET, 0), Delete(SET, "w")],
        ),
        scenario(
            "ordinals have a start, from which a partition counts",
            [
                create(SET, "app:1", from_five),
                image(SET, "app:2"),
                Edit(SET, json!({"ordinals": {"start": 6}})),
            ],
        ),
        scenario(
            "an unready pod holds up an ordered set",
            [create(SET, "unready:1", json!({"replicas": 2})), replicas(SET, 0)],
        ),
        scenario(
            "an unready pod does not hold up a parallel set",
            [create(SET, "unready:1", json!({"replicas": 2, "podManagementPolicy": "Parallel"}))],
        ),
        scenario(
            "a set waits for minReadySeconds",
            [create(SET, "app:1", json!({"replicas": 2, "minReadySeconds": 3000}))],
        ),
    ]
}

fn claims() -> Vec<Scenario> {
    let retention = |when: &str| json!({"replicas": 2, "persistentVolumeClaimRetentionPolicy": {when: "Delete"}});
    let labelled = claim_template(json!({
        "metadata": {"labels": {"backup": "daily", "app": "other"}},
        "spec": {"storageClassName": EARLY_CLASS},
    }));
    let volumes = json!([{"name": "data", "emptyDir": {}}, {"name": "cache", "emptyDir": {}}]);
    let with_volumes =
        json!({"volumeClaimTemplates": [labelled], "template": {"spec": {"volumes": volumes}}});
    let mut late_claim = claim(LATE_CLASS);
    merge(&mut late_claim, &json!({"apiVersion": "v1", "kind": CLAIM}));
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let consumer = json!({"template": {"spec": {"volumes": volumes}}});
    let unschedulable = json!({"volumeClaimTemplates": [claim(LATE_CLASS)], "template": nowhere()});
    vec![
        scenario(
            "whenScaled deletes the claim of a pod that is scaled away",
            [set_with_claims(retention("whenScaled")), replicas(SET, 1), Delete(SET, "w")],
        ),
        scenario(
            "whenDeleted deletes the claims with the set",
            [
                set_with_claims(retention("whenDeleted")),
                Delete("Pod", "w-0"),
                DeleteWith(SET, DeleteParams::foreground()),
            ],
        ),
        scenario(
            "whenDeleted deletes the claim of a pod that has never started",
            [
                set_with_claims(json!({
                    "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"},
                    "template": nowhere(),
                })),
                Delete(SET, "w"),
            ],
        ),
        scenario(
            "a claim template gives its labels, and replaces a volume of its name",
            [create(SET, "app:1", with_volumes)],
        ),
        scenario(
            "a claim stays for as long as its pod does",
            [set_with_claims(json!({})), Delete(CLAIM, "data-w-0"), replicas(SET, 0)],
        ),
        scenario(
            "a claim waits for its first consumer",
            [Create(late_claim), create(DEPLOYMENT, "app:1", consumer.clone())],
        ),
        scenario("an unschedulable pod is no consumer", [create(SET, "app:1", unschedulable)]),
        scenario(
            "a pod waits for a claim that is missing",
            [create(DEPLOYMENT, "app:1", consumer)],
        ),
    ]
}

fn deployments() -> Vec<Scenario> {
    let recreate = json!({"replicas": 2, "strategy": {"type": "Recreate"}});
    let no_surge = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    vec![
        scenario(
            "a deployment rolls out, scales and goes",
            [
                create(DEPLOYMENT, "app:1", json!({"replicas": 2})),
                image(DEPLOYMENT, "app:2"),
                replicas(DEPLOYMENT, 3),
                replicas(DEPLOYMENT, 0),
                Delete(DEPLOYMENT, "w"),
            ],
        ),
        scenario(
            "a deployment keeps its old pods through bad images and their rollback",
            [
                create(DEPLOYMENT, "app:1", json!({"replicas": 2})),
                image(DEPLOYMENT, "crash:1"),
                image(DEPLOYMENT, "unready:1"),
                image(DEPLOYMENT, "app:1"),
            ],
        ),
        scenario(
            "with no surge, a bad image costs one pod",
            [
                create(DEPLOYMENT, "app:1", json!({"replicas": 3, "strategy": no_surge})),
                image(DEPLOYMENT, "unready:1"),
            ],
        ),
        scenario(
            "Recreate takes all old pods away first",
            [create(DEPLOYMENT, "app:1", recreate), image(DEPLOYMENT, "unready:1")],
        ),
        scenario(
            "a paused deployment scales, and rolls out once it is resumed",
            [
                create(DEPLOYMENT, "app:1", json!({})),
                Edit(DEPLOYMENT, json!({"paused": true})),
                image(DEPLOYMENT, "app:2"),
                replicas(DEPLOYMENT, 2),
                Edit(DEPLOYMENT, json!({"paused": false})),
            ],
        ),
        scenario(
            "a deployment that begins paused has no pods",
            [create(DEPLOYMENT, "app:1", json!({"paused": true}))],
        ),
        scenario(
            "a deployment misses its progress deadline",
            [create(
                DEPLOYMENT,
                "app:1",
                json!({"progressDeadlineSeconds": 3, "template": nowhere()}),
            )],
        ),
        scenario(
            "a deployment replaces a deleted pod",
            [create(DEPLOYMENT, "app:1", json!({})), DeleteAllPods],
        ),
    ]
}

fn daemon_sets() -> Vec<Scenario> {
    vec![
        scenario(
            "a daemon set is healed by a rollback",
            [
                create(DAEMONS, "app:1", json!({})),
                image(DAEMONS, "crash:1"),
                image(DAEMONS, "app:1"),
            ],
        ),
        scenario(
            "a daemon set under OnDelete waits for its pod's deletion",
            [
                create(DAEMONS, "app:1", json!({"updateStrategy": {"type": "OnDelete"}})),
                image(DAEMONS, "app:2"),
                DeleteAllPods,
            ],
        ),
    ]
}

fn jobs() -> Vec<Scenario> {
    let suspend = |is_suspended: bool| Edit(JOB, json!({"suspend": is_suspended}));
    let restarting =
        json!({"backoffLimit": 1, "template": {"spec": {"restartPolicy": "OnFailure"}}});
    let indexed = json!({"completions": 3, "parallelism": 2, "completionMode": "Indexed"});
    vec![
        scenario(
            "a job completes, and its pods go with it",
            [create(JOB, "done:1", json!({"completions": 2})), Delete(JOB, "w")],
        ),
        scenario("an indexed job completes", [create(JOB, "done:1", indexed)]),
        scenario("a job uses up its retries", [create(JOB, "crash:1", json!({"backoffLimit": 1}))]),
        scenario("a job's container keeps crashing", [create(JOB, "crash:1", restarting)]),
        scenario(
            "a job misses its deadline",
            [create(JOB, "app:1", json!({})), Edit(JOB, json!({"activeDeadlineSeconds": 1}))],
        ),
        scenario(
            "a job begins suspended",
            [create(JOB, "done:1", json!({"suspend": true})), suspend(false)],
        ),
        scenario(
            "a running job is suspended and resumed",
            [create(JOB, "app:1", json!({"parallelism": 2})), suspend(true), suspend(false)],
        ),
        scenario(
            "a job stays for its TTL",
            [
                create(JOB, "done:1", json!({"ttlSecondsAfterFinished": 3000})),
                Edit(JOB, json!({"ttlSecondsAfterFinished": 2})),
            ],
        ),
        scenario(
            "a failed job with a TTL of zero goes at once",
            [create(JOB, "crash:1", json!({"backoffLimit": 0, "ttlSecondsAfterFinished": 0}))],
        ),
    ]
}
