//! Copies a Secret into each namespace that has certain labels, and keeps the copies right.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::ObjectMeta;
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

#[on::reconcile(watches(Namespace), watches(Secret, map = replicas_of), condition = "Ready", replace)]
async fn replicate(
    replica: &SecretReplica,
    secrets: Cache<Secret>,
    namespaces: Cache<Namespace>,
    copies: Children<Secret>,
) -> Result<ReplicaStatus> {
    let ReplicaSpec { source_namespace, source_name, match_labels } = &replica.spec;
    let missing = Waiting::new("the source Secret does not exist").after(Duration::from_secs(600));
    let source = secrets.get_in(source_namespace, source_name).ok_or(missing)?;
    let targets = namespaces.list().into_iter().filter(|namespace| {
        let matches = match_labels.iter().all(|(key, value)| namespace.labels().get(key) == Some(value));
        matches
            && namespace.name_any() != *source_namespace
            && namespace.metadata.deletion_timestamp.is_none()
    });
    // The source's annotations stay behind: they may hold its values, or another tool's marks.
    let wanted = targets.map(|target| Secret {
        metadata: ObjectMeta {
            name: Some(source_name.clone()),
            namespace: target.metadata.name,
            ..Default::default()
        },
        data: source.data.clone(),
        type_: source.type_.clone(),
        ..Default::default()
    });
    let copies = copies.sync(wanted).await?.len().try_into().ok();
    Ok(ReplicaStatus { copies, conditions: None })
}

fn replicas_of(secret: &Secret, replicas: Cache<SecretReplica>) -> Vec<SecretReplica> {
    let is_source = |spec: &ReplicaSpec| {
        secret.name_any() == spec.source_name && secret.namespace().as_ref() == Some(&spec.source_namespace)
    };
    replicas.list().into_iter().filter(|replica| is_source(&replica.spec)).collect()
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("replicator.example.com").crd::<SecretReplica>().cli().await
}
