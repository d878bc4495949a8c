//! Workloads for the tests of the testkit's `Workloads`, and of the real node.

use operator_core::json::patch::merge;
use serde_json::{Value, json};

/// A workload named `w` with the image `app:1`, and with `spec` merged into its spec.
pub fn workload(kind: &str, spec: Value) -> Value {
    let labels = json!({"app": "w"});
    let pod = json!({"containers": containers("app:1"), "terminationGracePeriodSeconds": 1});
    let mut workload = json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": "w"},
        "spec": {"template": {"metadata": {"labels": labels}, "spec": pod}},
    });
    if kind == "Job" {
        workload["apiVersion"] = "batch/v1".into();
        workload["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
    } else {
        workload["spec"]["selector"] = json!({"matchLabels": labels});
    }
    if kind == "StatefulSet" {
        workload["spec"]["serviceName"] = "members".into();
    }
    merge(&mut workload["spec"], &spec);
    workload
}

/// The part of a workload's spec that gives its pods this image.
pub fn with_image(image: &str) -> Value {
    json!({"template": {"spec": {"containers": containers(image)}}})
}

fn containers(image: &str) -> Value {
    let mut container = json!({"name": "main", "image": image, "imagePullPolicy": "Never"});
    // With no probe, a real container that crashes would count as ready for a moment.
    if image.starts_with("crash") || image.starts_with("unready") {
        container["readinessProbe"] = json!({"tcpSocket": {"port": 1}});
    }
    json!([container])
}

/// A claim template named `data`, with `rest` merged into it.
pub fn claim_template(rest: Value) -> Value {
    let mut template = json!({
        "metadata": {"name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    });
    merge(&mut template, &rest);
    template
}
