//! Describes a namespace's workloads, pods and claims as text, without what differs by chance: times,
//! UIDs, generated names and hashes. A revision is named after its image.

use std::collections::HashMap;

use kube::Client;
use serde_json::{Value, json};

use super::api;
use crate::condition;

const WORKLOADS: [&str; 5] = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job"];
const LABELS_BY_CHANCE: [&str; 3] =
    ["pod-template-hash", "controller-revision-hash", "controller-uid"];

pub struct Observer {
    client: Client,
    namespace: String,
    /// For each UID, the step in which that object was first seen. It shows what has been replaced.
    first_seen: HashMap<String, usize>,
}

impl Observer {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self { client, namespace: namespace.into(), first_seen: HashMap::new() }
    }

    /// One line for each object. `step` is the index of the last step taken.
    pub async fn state(&mut self, step: usize) -> String {
        let mut images = HashMap::new();
        for revision in self.list("ControllerRevision").await {
            let name = text(&revision["metadata"]["name"]).to_owned();
            images.insert(name, image(&revision["data"]["spec"]["template"]).to_owned());
        }
        let mut lines = Vec::new();
        for kind in WORKLOADS {
            let workloads = self.list(kind).await;
            lines.extend(
                workloads.iter().map(|workload| describe_workload(kind, workload, &images)),
            );
        }
        for pod in self.list("Pod").await {
            lines.push(format!("{}; {}", describe_pod(&pod), self.origin(&pod, step)));
        }
        for claim in self.list("PersistentVolumeClaim").await {
            lines.push(format!("{}; {}", describe_claim(&claim), self.origin(&claim, step)));
        }
        lines.sort();
        lines.iter().map(|line| format!("{line}\n")).collect()
    }

    async fn list(&self, kind: &str) -> Vec<Value> {
        let list =
            api(&self.client, &self.namespace, kind).list(&Default::default()).await.unwrap();
        list.iter().map(|object| json!(object)).collect()
    }

    fn origin(&mut self, object: &Value, step: usize) -> String {
        let metadata = &object["metadata"];
        let since = self.first_seen.entry(text(&metadata["uid"]).into()).or_insert(step);
        let owner = metadata["ownerReferences"][0]["kind"].as_str().unwrap_or("nobody");
        let deleting = if metadata["deletionTimestamp"].is_null() { "" } else { "; terminating" };
        format!("of {owner} since step {}{deleting}", *since + 1)
    }
}

fn describe_workload(kind: &str, workload: &Value, images: &HashMap<String, String>) -> String {
    let status = &workload["status"];
    let mut words = Vec::new();
    if kind != "Job" && status["observedGeneration"] != workload["metadata"]["generation"] {
        words.push("unobserved".to_owned());
    }
    for (field, value) in status.as_object().into_iter().flatten() {
        match value {
            Value::Number(_) if value != 0 && field != "observedGeneration" => {
                words.push(format!("{field}={value}"));
            }
            Value::String(name) if field.ends_with("Revision") => {
                words.push(format!("{field}={}", images.get(name).unwrap_or(name)));
            }
            Value::String(indexes) if field == "completedIndexes" => {
                words.push(format!("{field}={indexes}"));
            }
            _ => {}
        }
    }
    for it in status["conditions"].as_array().into_iter().flatten() {
        words.push(format!(
            "{}={}({})",
            text(&it["type"]),
            text(&it["status"]),
            text(&it["reason"])
        ));
    }
    words.sort();
    format!("{kind} {} [{}]", image(&workload["spec"]["template"]), words.join(" "))
}

fn describe_pod(pod: &Value) -> String {
    let spec = &pod["spec"];
    let is_member = pod["metadata"]["labels"].get("statefulset.kubernetes.io/pod-name").is_some();
    let name = match pod["metadata"]["generateName"].is_null() || is_member {
        true => text(&pod["metadata"]["name"]),
        false => "*",
    };
    let mut line = format!("Pod {name} {} {}; {}", image(pod), health(pod), labels(pod));
    if let Some(hostname) = spec["hostname"].as_str() {
        line += &format!("; host {hostname}.{}", text(&spec["subdomain"]));
    }
    for volume in spec["volumes"].as_array().into_iter().flatten() {
        // Only the node's API server adds the volume with a ServiceAccount's token.
        if volume["projected"].is_null() {
            let claim = volume["persistentVolumeClaim"]["claimName"].as_str().unwrap_or("no claim");
            line += &format!("; {}: {claim}", text(&volume["name"]));
        }
    }
    line
}

fn health(pod: &Value) -> String {
    let phase = text(&pod["status"]["phase"]);
    let ready = condition(pod, "Ready");
    if condition(pod, "PodScheduled")["reason"] == "Unschedulable" {
        format!("{phase} unschedulable")
    } else if ready["status"] == "True" && ready["lastTransitionTime"].is_string() {
        format!("{phase} ready")
    } else if pod["status"]["containerStatuses"][0]["restartCount"].as_u64() > Some(0) {
        // A real container that crashes goes round between running, terminated and waiting.
        format!("{phase} crashing")
    } else {
        format!("{phase} {}", text(&ready["reason"]))
    }
}

fn describe_claim(claim: &Value) -> String {
    let status = &claim["status"];
    let capacity = status["capacity"]["storage"].as_str().unwrap_or("no capacity");
    let name = text(&claim["metadata"]["name"]);
    format!("Claim {name} {} {capacity}; {}", text(&status["phase"]), labels(claim))
}

/// A key loses its prefix, to keep the lines short.
fn labels(object: &Value) -> String {
    let mut words = Vec::new();
    for (key, value) in object["metadata"]["labels"].as_object().into_iter().flatten() {
        let key = key.rsplit('/').next().unwrap();
        let is_by_chance = LABELS_BY_CHANCE.contains(&key);
        words.push(if is_by_chance { key.to_owned() } else { format!("{key}={}", text(value)) });
    }
    words.sort();
    words.join(" ")
}

/// The image of a pod or a pod template.
fn image(pod: &Value) -> &str {
    text(&pod["spec"]["containers"][0]["image"])
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
