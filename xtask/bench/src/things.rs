//! Thing, the custom resource of the benchmark. Most of the *contenders*, which are the operators
//! that are measured, copy a Thing's `spec.size` to its `status.size`.

use std::time::SystemTime;

use anyhow::{Context, Result};
use operator_testkit::{Audited, ControlPlane, Objects};
use serde_json::{Value, json};

/// The usual length of a Thing's `spec.payload`, in bytes.
pub const PAYLOAD_BYTES: usize = 200;

/// `spec.payload` only gives a Thing its bulk. `status.foreign` is for a client other than the
/// operator to write, so as to cause conflicts.
pub async fn install_crd(plane: &ControlPlane) -> Result<()> {
    let any_object = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({
        "type": "object",
        "properties": {
            "spec": {
                "type": "object",
                "properties": {"size": {"type": "integer"}, "payload": {"type": "string"}},
            },
            "status": {
                "type": "object",
                "properties": {
                    "size": {"type": "integer"},
                    "foreign": {"type": "integer"},
                    "conditions": {"type": "array", "items": any_object},
                },
            },
        },
    });
    let crd = json!({
        "metadata": {"name": "things.bench.example.com"},
        "spec": {
            "group": "bench.example.com",
            "scope": "Namespaced",
            "names": {"kind": "Thing", "plural": "things"},
            "versions": [{
                "name": "v1",
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    });
    let crds =
        Objects::new(plane.client()?, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
    crds.create(crd).await?;
    Ok(())
}

pub fn in_namespace(plane: &ControlPlane, namespace: &str) -> Result<Objects> {
    let path = format!("/apis/bench.example.com/v1/namespaces/{namespace}/things");
    Ok(Objects::new(plane.client()?, path))
}

pub fn manifest(name: &str, size: usize, payload_bytes: usize) -> Value {
    json!({
        "apiVersion": "bench.example.com/v1",
        "kind": "Thing",
        "metadata": {"name": name},
        "spec": {"size": size, "payload": "x".repeat(payload_bytes)},
    })
}

/// A Thing that is created while a contender runs, to time how soon it gets its status.
pub struct Sample {
    name: String,
    /// When the timing starts. That is when the request to create the Thing was sent, unless the
    /// caller sets an earlier time.
    pub began: SystemTime,
}

impl Sample {
    pub async fn create(things: &Objects, name: String) -> Result<Self> {
        let thing = manifest(&name, 1, PAYLOAD_BYTES);
        let began = SystemTime::now();
        things.create(thing).await?;
        Ok(Self { name, began })
    }

    pub async fn until_it_has_a_status(&self, things: &Objects) -> Result<()> {
        things.until(&self.name, |thing| thing["status"].is_object()).await?;
        Ok(())
    }

    /// The time until the server accepted a write of the status, among the contender's `requests`.
    pub fn seconds_to_status(&self, requests: &[Audited]) -> Result<f64> {
        let write = requests.iter().find(|request| {
            request.name == self.name && request.resource == "things/status" && request.code == 200
        });
        let write = write.with_context(|| format!("{} got no status", self.name))?;
        Ok(write.time.duration_since(self.began)?.as_secs_f64())
    }
}

/// [`Sample::seconds_to_status`] for each sample, from the shortest to the longest.
pub fn sorted_waits(samples: &[Sample], requests: &[Audited]) -> Result<Vec<f64>> {
    let mut waits = Vec::new();
    for sample in samples {
        waits.push(sample.seconds_to_status(requests)?);
    }
    waits.sort_by(f64::total_cmp);
    Ok(waits)
}
