// Webhooks for a `Queue`: a default, a validation, an immutable field, and an older version that
// is still served. On a laptop: `admission --install-crds --webhook-url https://127.0.0.1:9443`.

use operator_runtime::prelude::*;

mod v1alpha1 {
    use super::*;

    /// A message queue.
    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1alpha1", kind = "Queue", namespaced)]
    pub struct QueueSpec {
        pub backend: String,
        pub copies: Option<u32>,
    }
}

mod v1 {
    use super::*;

    /// A message queue.
    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1", kind = "Queue", namespaced)]
    pub struct QueueSpec {
        /// It cannot be changed.
        pub engine: String,
        /// An odd number; the default is 3.
        pub replicas: Option<u32>,
    }
}

use v1::Queue;

#[on::mutate]
async fn default_replicas(queue: &Queue, edit: Edit) {
    if queue.spec.replicas.is_none() {
        edit.merge(json!({"spec": {"replicas": 3}}));
    }
}

#[on::validate]
async fn check_replicas(queue: &Queue, review: Review) -> Result<()> {
    let replicas = queue.spec.replicas.unwrap_or_default();
    ensure!(replicas % 2 == 1, Permanent::new("spec.replicas must be odd, for a quorum"));
    if replicas == 1 {
        review.warn(format!(
            "one replica {} no failure",
            if review.dry_run() { "would survive" } else { "survives" }
        ));
    }
    Ok(())
}

#[on::validate(field = "spec.engine", operations = ["UPDATE"])]
async fn keep_engine(_queue: &Queue, old: Old<Queue>) -> Result<()> {
    let engine = old.get().map_or("as it is", |old| &old.spec.engine);
    bail!(Permanent::new(format!("spec.engine must stay {engine}")))
}

#[on::convert]
fn upgrade(old: v1alpha1::Queue) -> Queue {
    Queue::new(
        &old.name_any(),
        v1::QueueSpec { engine: old.spec.backend, replicas: old.spec.copies },
    )
}

#[on::convert]
fn downgrade(new: &Queue) -> v1alpha1::Queue {
    v1alpha1::Queue::new(
        &new.name_any(),
        v1alpha1::QueueSpec { backend: new.spec.engine.clone(), copies: new.spec.replicas },
    )
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("queues.example.com").crd::<Queue>().crd::<v1alpha1::Queue>().cli().await
}
