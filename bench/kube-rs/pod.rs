//! A Pod as a ReplicaSet makes it and a kubelet reports on it: an application and a sidecar, about 5 KB in all.

use serde_json::{Value, json};

const CONTAINERS: [&str; 2] = ["app", "proxy"];
const STARTED: &str = "2026-01-01T00:00:00Z";

fn container(name: &str) -> Value {
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}});
    let variables = ["LOG_LEVEL", "REGION", "DATABASE_URL", "CACHE_URL"]
        .map(|name| json!({"name": name, "value": "some-ordinary-value"}));
    json!({
        "name": name, "image": format!("example.com/team/{name}:1.2.3"), "env": variables,
        "ports": [{"name": name, "containerPort": 8080}], "readinessProbe": probe, "livenessProbe": probe,
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "volumeMounts": [{"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true}],
    })
}

pub fn new(n: usize) -> Value {
    let app = format!("app-{}", n / 10);
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": format!("{:036}", n / 10), "controller": true});
    let sources = json!([
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]);
    json!({
        "metadata": {
            "name": format!("t{n}"), "ownerReferences": [owner],
            "labels": {"app": app, "team": "shop", "pod-template-hash": "5d8f7c9b64"},
            "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "8080"},
        },
        "spec": {
            "nodeName": format!("node-{}", n / 50), "serviceAccountName": "default", "containers": CONTAINERS.map(container),
            "volumes": [{"name": "token", "projected": {"sources": sources}}],
        },
    })
}

pub fn status(n: usize, restarts: usize) -> Value {
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let of_container = |name| {
        json!({
            "name": name, "ready": true, "started": true, "restartCount": restarts, "state": {"running": {"startedAt": STARTED}},
            "image": format!("example.com/team/{name}:1.2.3"), "imageID": format!("example.com/team/{name}@sha256:{n:064}"),
            "containerID": format!("containerd://{n:064}"),
        })
    };
    json!({"status": {
        "phase": "Running", "hostIP": "10.0.0.1", "podIP": "10.1.0.1", "startTime": STARTED,
        "conditions": conditions.map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": STARTED})),
        "containerStatuses": CONTAINERS.map(of_container),
    }})
}
