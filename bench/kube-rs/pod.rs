//! A Pod as a ReplicaSet makes it and a kubelet reports on it: an application and a sidecar, about
//! 5 KB in all.

use serde_json::{Value, json};

use crate::noise;

const CONTAINERS: [&str; 2] = ["app", "proxy"];
fn image(name: &str, n: usize) -> String {
    format!("example.com/{}/{name}:1.{}.3", noise(("team", n / 10), 12), n / 10)
}

/// Ten Pods in a row are of one application.
fn container(name: &str, n: usize) -> Value {
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}});
    let variables = ["LOG_LEVEL", "REGION", "DATABASE_URL", "CACHE_URL"]
        .map(|name| json!({"name": name, "value": noise((name, n / 10), 24)}));
    json!({
        "name": name, "image": image(name, n), "env": variables,
        "ports": [{"name": name, "containerPort": 8080}], "readinessProbe": probe, "livenessProbe": probe,
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "volumeMounts": [{"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true}],
    })
}

pub fn new(n: usize) -> Value {
    let app = format!("app-{}", n / 10);
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": noise(&app, 36), "controller": true});
    let sources = json!([
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]);
    json!({
        "metadata": {
            "name": format!("t{n}"), "ownerReferences": [owner],
            "labels": {"app": app, "team": "shop", "pod-template-hash": noise(n / 10, 10)},
            "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "8080"},
        },
        "spec": {
            "nodeName": format!("node-{}", n / 50), "serviceAccountName": "default", "containers": CONTAINERS.map(|name| container(name, n)),
            "volumes": [{"name": "token", "projected": {"sources": sources}}],
        },
    })
}

pub fn status(n: usize, restarts: usize) -> Value {
    let conditions =
        ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let started = format!("2026-01-{:02}T{:02}:{:02}:00Z", 1 + n % 28, n % 24, n % 59);
    let of_container = |name| {
        json!({
            "name": name, "ready": true, "started": true, "restartCount": restarts, "state": {"running": {"startedAt": started}},
            "image": image(name, n), "imageID": format!("{}@sha256:{}", image(name, n), noise((name, "image", n / 10), 64)),
            "containerID": format!("containerd://{}", noise((name, n, restarts), 64)),
        })
    };
    json!({"status": {
        "phase": "Running", "hostIP": "10.0.0.1", "podIP": "10.1.0.1", "startTime": started,
        "conditions": conditions.map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": started})),
        "containerStatuses": CONTAINERS.map(of_container),
    }})
}
