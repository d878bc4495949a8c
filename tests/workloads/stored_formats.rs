//! `child_name` and `restart_on`, whose results must never change.

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::{ConfigMap, PodTemplateSpec, Secret, Service},
};
use operator_runtime::workloads::{child_name, restart_on};
use operator_tests::{workloads::workload, *};

const FIXTURE: &str = include_str!("../fixtures/workloads.json");

fn cases(list: &str) -> Vec<Value> {
    let mut fixture: Value = serde_json::from_str(FIXTURE).unwrap();
    serde_json::from_value(fixture[list].take()).unwrap()
}

fn name_for(case: &Value) -> String {
    let mut parent = ConfigMap::default();
    parent.metadata.name = case["parent"].as_str().map(str::to_owned);
    let suffix = case["suffix"].as_str().unwrap();
    match case["kind"].as_str().unwrap() {
        "StatefulSet" => child_name::<StatefulSet>(&parent, suffix),
        "Service" => child_name::<Service>(&parent, suffix),
        "Job" => child_name::<Job>(&parent, suffix),
        "CronJob" => child_name::<CronJob>(&parent, suffix),
        _ => child_name::<Secret>(&parent, suffix),
    }
}

fn annotations_for(object: &Value) -> Value {
    let mut template = PodTemplateSpec::default();
    if object["kind"] == "Secret" {
        restart_on(&mut template, &Secret::deserialize(object).unwrap());
    } else {
        restart_on(&mut template, &ConfigMap::deserialize(object).unwrap());
    }
    json!(template)["metadata"]["annotations"].take()
}

#[test]
fn names_and_digests_are_those_of_the_fixture() {
    for case in cases("names") {
        assert_eq!(name_for(&case), case["name"], "{case}");
    }
    for case in cases("digests") {
        assert_eq!(annotations_for(&case["object"]), case["annotations"], "{case}");
    }
}

#[tokio::test]
async fn the_server_takes_each_name_and_annotation_and_a_set_gets_its_pods() {
    let harness = harness!();
    for case in cases("names") {
        let mut object = match case["kind"].as_str().unwrap() {
            "Service" => {
                json!({"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "None"}})
            }
            "Secret" => json!({"apiVersion": "v1", "kind": "Secret"}),
            "CronJob" => {
                let spec = json!({"schedule": "@daily", "jobTemplate": {"spec": workload("Job", json!({}))["spec"]}});
                json!({"apiVersion": "batch/v1", "kind": "CronJob", "spec": spec})
            }
            kind => workload(kind, json!({})),
        };
        object["metadata"] = json!({"name": case["name"]});
        harness.apply(&object.to_string()).await.unwrap();
    }
    for case in cases("digests") {
        let template = json!({"template": {"metadata": {"annotations": case["annotations"]}}});
        harness.apply(&workload("Deployment", template).to_string()).await.unwrap();
    }
    // A pod that the server refuses is an error.
    harness.workloads().step().await.unwrap();
}

#[on::reconcile(labels = "refused")]
async fn refused(
    map: &ConfigMap,
    sets: Children<StatefulSet>,
    deployments: Children<Deployment>,
) -> Result<()> {
    if map.name_any() == "long" {
        let mut set: StatefulSet = serde_json::from_value(workload("StatefulSet", json!({})))?;
        set.metadata.name = Some("a".repeat(53));
        sets.apply(set).await?;
    }
    let mut deployment = workload("Deployment", json!({}));
    let secret =
        json!({"kind": "Secret", "metadata": {"name": "db"}, "stringData": {"password": "weak"}});
    deployment["spec"]["template"]["metadata"]["annotations"] = annotations_for(&secret);
    deployments.apply(serde_json::from_value(deployment)?).await?;
    Ok(())
}

#[tokio::test]
async fn apply_refuses_a_name_that_gets_no_pods_and_a_digest_that_gives_a_password_away() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    for (name, says) in
        [("long", "name it with `child_name`"), ("unsalted", "a Secret that has no UID")]
    {
        let map = json!({"metadata": {"name": name, "labels": {"refused": ""}}});
        harness.objects::<ConfigMap>().create(map).await.unwrap();
        harness.settle().await.unwrap();
        assert_says!(harness.calls().pop().unwrap().error.unwrap(), says);
    }
    assert_eq!(
        harness.writes().await.iter().filter(|write| !write.contains("configmaps")).count(),
        0
    );
}
