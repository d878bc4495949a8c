// Copies a Secret into each namespace that has certain labels, and keeps the copies right.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::PartialObjectMeta;
use operator_runtime::prelude::*;

/// Which Secret goes to which namespaces.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "SecretReplica", status = "ReplicaStatus")]
#[serde(rename_all = "camelCase")]
struct ReplicaSpec {
    source_namespace: String,
    source_name: String,
    /// The labels that a namespace must have to get a copy.
    match_labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
struct ReplicaStatus {
    copies: Option<u32>,
    conditions: Option<Vec<k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition>>,
}

type Target = PartialObjectMeta<Namespace>;
/// A label and its value. Every namespace also has `None`.
type Label = Option<(String, String)>;

#[on::reconcile(watches(Target, map = replicas_for), condition = "Ready", replace, plannable)]
async fn replicate(
    replica: &SecretReplica,
    secrets: Refs<Secret>,
    namespaces: Index<by_label>,
    copies: Children<Secret>,
    edit: Edit,
) -> Result<ReplicaStatus> {
    let ReplicaSpec { source_namespace, source_name, match_labels } = &replica.spec;
    // A read that fails returns here, and leaves the copies alone.
    let Some(source) = secrets.get_in(source_namespace, source_name).await? else {
        copies.sync([]).await?;
        edit.status(json!({"copies": 0}));
        // The handler runs again as soon as the source appears, so it rarely needs to poll.
        let missing = format!("Secret {source_namespace}/{source_name} does not exist");
        bail!(Waiting::new(missing).after(Duration::from_secs(600)));
    };
    let mut wanted = Vec::new();
    for (namespace, labels) in namespaces.get(&match_labels.clone().pop_first()) {
        if namespace != *source_namespace
            && match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
        {
            // The source's annotations stay behind: they may hold its values, or another tool's
            // marks.
            let metadata = json!({"name": source_name, "namespace": namespace});
            wanted.push(serde_json::from_value(
                json!({"metadata": metadata, "data": source.data, "type": source.type_}),
            )?);
        }
    }
    // A Secret's type is immutable, so a source that comes back with another type needs new copies.
    let copied = copies.recreating().sync(wanted).await?;
    Ok(ReplicaStatus { copies: copied.len().try_into().ok(), conditions: None })
}

fn labels_of(namespace: &Target) -> impl Iterator<Item = Label> {
    namespace.labels().clone().into_iter().map(Some).chain([None])
}

#[on::index(when = is_active)]
async fn by_label(namespace: &Target) -> Vec<(Label, (String, BTreeMap<String, String>))> {
    labels_of(namespace)
        .map(|label| (label, (namespace.name_any(), namespace.labels().clone())))
        .collect()
}

fn is_active(namespace: &Target) -> bool {
    namespace.metadata.deletion_timestamp.is_none()
}

#[on::index]
async fn by_first_label(replica: &SecretReplica) -> (Label, ObjectName) {
    (replica.spec.match_labels.clone().pop_first(), ObjectName::of(replica))
}

fn replicas_for(namespace: &Target, replicas: Index<by_first_label>) -> Vec<ObjectName> {
    labels_of(namespace).flat_map(|label| replicas.get(&label)).collect()
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("replicator.example.com").crd::<SecretReplica>().cli().await
}
