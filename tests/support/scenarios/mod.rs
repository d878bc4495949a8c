//! One table of scenarios, which runs both on the testkit's `Workloads` and on the real node.
//!
//! `states.txt` has the pods, claims and statuses that each step must come to rest at. Both are held
//! to that file, and so to each other. After a change of the table, write the file anew with
//! `WRITE_STATES=1 cargo xtask test scenarios`, and check it with `cargo xtask test --node scenario`.

mod state;
mod table;

use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, json};

pub use self::{state::Observer, table::table};

const STATES: &str = include_str!("states.txt");
/// A storage class that binds a claim at once, and one that waits for the claim's first pod.
pub const EARLY_CLASS: &str = "scenarios-early";
pub const LATE_CLASS: &str = "scenarios-late";

pub struct Scenario {
    pub name: &'static str,
    pub steps: Vec<Step>,
}

pub enum Step {
    Create(Value),
    /// Merges this into the spec of the workload `w` of this kind.
    Edit(&'static str, Value),
    /// Deletes the object of this kind and name, and leaves its dependents to the collector.
    Delete(&'static str, &'static str),
    /// Deletes the workload `w` of this kind with these options.
    DeleteWith(&'static str, DeleteParams),
    DeleteAllPods,
}

impl Scenario {
    /// The heading under which `states.txt` has the state after the step with this index.
    pub fn heading(&self, step: usize) -> String {
        format!("== {}, step {}\n", self.name, step + 1)
    }

    pub fn expected_state(&self, step: usize) -> &'static str {
        let heading = self.heading(step);
        let (_, rest) = STATES.split_once(&heading).unwrap_or_else(|| panic!("no {heading}"));
        rest.split("== ").next().unwrap()
    }
}

impl Step {
    pub async fn take(&self, client: &Client, namespace: &str) {
        let api = |kind: &str| api(client, namespace, kind);
        match self {
            Self::Create(object) => {
                let kind = object["kind"].as_str().unwrap();
                let object = serde_json::from_value(object.clone()).unwrap();
                api(kind).create(&Default::default(), &object).await.unwrap();
            }
            Self::Edit(kind, spec) => {
                let patch = Patch::Merge(json!({"spec": spec}));
                api(kind).patch("w", &Default::default(), &patch).await.unwrap();
            }
            Self::Delete(kind, name) => {
                api(kind).delete(name, &DeleteParams::background()).await.unwrap();
            }
            Self::DeleteWith(kind, options) => {
                api(kind).delete("w", options).await.unwrap();
            }
            Self::DeleteAllPods => {
                let pods = api("Pod");
                pods.delete_collection(&Default::default(), &Default::default()).await.unwrap();
            }
        }
    }
}

fn api(client: &Client, namespace: &str, kind: &str) -> Api<DynamicObject> {
    let group = match kind {
        "Pod" | "PersistentVolumeClaim" => "",
        "Job" => "batch",
        _ => "apps",
    };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
    Api::namespaced_with(client.clone(), namespace, &resource)
}

/// The two storage classes that the scenarios name.
pub fn storage_classes() -> [Value; 2] {
    [(EARLY_CLASS, "Immediate"), (LATE_CLASS, "WaitForFirstConsumer")].map(|(name, mode)| {
        json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": name},
            "provisioner": "example.com/tests",
            "volumeBindingMode": mode,
        })
    })
}
