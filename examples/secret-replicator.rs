// Copies a Secret into each namespace that has certain labels, and keeps the copies right.

use k8s_openapi::api::core::v1::{Namespace, Secret};
use operator_runtime::prelude::*;

/// Which Secret goes to which namespaces.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "SecretReplica", status = "ReplicaStatus")]
#[serde(rename_all = "camelCase")]
struct ReplicaSpec {
    source_namespace: String,
    source_name: String,
    /// The labels that a namespace must have to get a copy.
    match_labels: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
struct ReplicaStatus {
    copies: Option<u32>,
    conditions: Option<Vec<k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition>>,
}

type Target = kube::api::PartialObjectMeta<Namespace>;
/// A label and its value. Every namespace also has `None`, which an empty `matchLabels` looks up.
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
    // Without a source, remove the copies, and then wait in `require_in` for the source to appear.
    if secrets.get_in(source_namespace, source_name).await?.is_none() {
        copies.sync([]).await?;
        edit.status(json!({"copies": 0}));
    }
    let source = secrets.require_in(source_namespace, source_name).await?;
    let mut wanted = Vec::new();
    for target in namespaces.get(&match_labels.clone().pop_first()) {
        let is_active = target.metadata.deletion_timestamp.is_none();
        let has_labels =
            match_labels.iter().all(|(key, value)| target.labels().get(key) == Some(value));
        if is_active && has_labels && target.name_any() != *source_namespace {
            // Annotations are not copied: they may hold the source's values, or a tool's marks.
            let metadata = json!({"name": source_name, "namespace": target.name_any()});
            let copy = json!({"metadata": metadata, "data": source.data, "type": source.type_});
            wanted.push(serde_json::from_value(copy)?);
        }
    }
    // A Secret's type is immutable, so a source that comes back with another type needs new copies.
    let copied = copies.recreating().sync(wanted).await?;
    Ok(ReplicaStatus { copies: copied.len().try_into().ok(), conditions: None })
}

fn labels_of(namespace: &Target) -> impl Iterator<Item = Label> {
    namespace.labels().clone().into_iter().map(Some).chain([None])
}

#[on::index]
async fn by_label(namespace: &Target) -> Vec<(Label, Target)> {
    labels_of(namespace).map(|label| (label, namespace.clone())).collect()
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
