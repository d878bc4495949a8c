//! A Pod as a ReplicaSet makes it and as a kubelet reports on it. It has an application and a
//! sidecar, and is about 5 KB in all.
//!
//! The Pods are numbered by an `index`. Pods of one application share their images and settings.

use serde_json::{Value, json};

use crate::noise::noise;

const CONTAINERS: [&str; 2] = ["app", "proxy"];
const PODS_PER_APPLICATION: usize = 10;
const PODS_PER_NODE: usize = 50;

pub fn new(index: usize) -> Value {
    let application = index / PODS_PER_APPLICATION;
    let app = format!("app-{application}");
    json!({
        "metadata": {
            "name": format!("t{index}"),
            "ownerReferences": [{
                "apiVersion": "apps/v1",
                "kind": "ReplicaSet",
                "name": app,
                "uid": noise(&app, 36),
                "controller": true,
            }],
            "labels": {"app": app, "team": "shop", "pod-template-hash": noise(application, 10)},
            "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "8080"},
        },
        "spec": {
            "nodeName": format!("node-{}", index / PODS_PER_NODE),
            "serviceAccountName": "default",
            "containers": CONTAINERS.map(|name| container(name, application)),
            "volumes": [token_volume()],
        },
    })
}

fn token_volume() -> Value {
    let ca = json!({"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]});
    json!({
        "name": "token",
        "projected": {"sources": [
            {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
            {"configMap": ca},
        ]},
    })
}

fn container(name: &str, application: usize) -> Value {
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}});
    let variables = ["LOG_LEVEL", "REGION", "DATABASE_URL", "CACHE_URL"]
        .map(|variable| json!({"name": variable, "value": noise((variable, application), 24)}));
    json!({
        "name": name,
        "image": image(name, application),
        "env": variables,
        "ports": [{"name": name, "containerPort": 8080}],
        "readinessProbe": probe,
        "livenessProbe": probe,
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi"},
            "limits": {"memory": "256Mi"},
        },
        "volumeMounts": [{
            "name": "token",
            "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount",
            "readOnly": true,
        }],
    })
}

fn image(container: &str, application: usize) -> String {
    let team = noise(("team", application), 12);
    format!("example.com/{team}/{container}:1.{application}.3")
}

/// A merge patch that makes the Pod look running and ready.
pub fn status(index: usize, restarts: usize) -> Value {
    // Any time will do, as long as it differs from Pod to Pod.
    let started = format!("2026-01-{:02}T{:02}:{:02}:00Z", 1 + index % 28, index % 24, index % 59);
    let conditions =
        ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
            .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": started}));
    let containers = CONTAINERS.map(|name| container_status(name, index, restarts, &started));
    json!({"status": {
        "phase": "Running",
        "hostIP": "10.0.0.1",
        "podIP": "10.1.0.1",
        "startTime": started,
        "conditions": conditions,
        "containerStatuses": containers,
    }})
}

fn container_status(name: &str, index: usize, restarts: usize, started: &str) -> Value {
    let application = index / PODS_PER_APPLICATION;
    let image = image(name, application);
    json!({
        "name": name,
        "ready": true,
        "started": true,
        "restartCount": restarts,
        "state": {"running": {"startedAt": started}},
        "image": image,
        "imageID": format!("{image}@sha256:{}", noise((name, "image", application), 64)),
        "containerID": format!("containerd://{}", noise((name, index, restarts), 64)),
    })
}
