//! The benchmark's operators on this SDK. Each module has the handlers for one job, and the
//! variable `HANDLERS` names the module to run.

#[path = "../application.rs"]
mod children;
#[path = "../thing.rs"]
mod thing;

use operator_runtime::prelude::*;
use thing::{Thing, ThingStatus};

/// The race against kube-rs.
mod reconcile {
    use super::*;

    #[on::reconcile]
    async fn copy(thing: &Thing) -> ThingStatus {
        ThingStatus { size: thing.spec.size }
    }
}

/// The race against kopf.
mod create {
    use super::*;

    #[on::create]
    async fn copy(thing: &Thing) -> ThingStatus {
        ThingStatus { size: thing.spec.size }
    }
}

/// A handler for each stage of an object's life, for the contention benchmark.
mod lifecycle {
    use super::*;

    #[on::create]
    #[on::update(field = "spec.size")]
    async fn copy(thing: &Thing) -> ThingStatus {
        ThingStatus { size: thing.spec.size }
    }

    #[on::delete]
    async fn part(_thing: &Thing) {}
}

/// Gives each Thing a Secret, a Service and a Deployment.
mod application {
    use k8s_openapi::api::{
        apps::v1::Deployment,
        core::v1::{Secret, Service},
    };

    use super::*;

    #[on::reconcile(plannable)]
    async fn serve(
        thing: &Thing,
        secrets: Children<Secret>,
        services: Children<Service>,
        deployments: Children<Deployment>,
    ) -> Result<ThingStatus> {
        secrets.apply(children::secret(thing)).await?;
        services.apply(children::service(thing)).await?;
        let deployment = deployments.apply(children::deployment(thing)).await?;
        Ok(children::status(thing, &deployment))
    }
}

/// Gives each Thing a Deployment whose restarts are paced.
mod paced {
    use k8s_openapi::api::apps::v1::Deployment;

    use super::*;

    #[on::reconcile]
    async fn serve(thing: &Thing, deployments: Children<Deployment>) -> Result<ThingStatus> {
        let deployment = deployments.paced().apply(children::deployment(thing)).await?;
        Ok(children::status(thing, &deployment))
    }
}

/// Gives each Thing as many Secrets as its size says.
mod family {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[on::reconcile]
    async fn serve(thing: &Thing, secrets: Children<Secret>) -> Result<ThingStatus> {
        let wanted = (0..thing.spec.size).map(|n| {
            let mut secret = children::secret(thing);
            secret.metadata.name = Some(format!("{}-{n}", thing.name_any()));
            secret
        });
        Ok(ThingStatus { size: secrets.sync(wanted).await?.len().try_into()? })
    }
}

/// A Thing gets its status once there is a Secret of the same name.
mod references {
    use super::*;

    #[on::reconcile]
    async fn follow(
        thing: &Thing,
        secrets: Refs<k8s_openapi::api::core::v1::Secret>,
    ) -> Result<ThingStatus> {
        secrets.require(thing.name_any()).await?;
        Ok(ThingStatus { size: thing.spec.size })
    }
}

/// Shows the benchmark how far the watch has come.
fn print_mark(pod: &impl Resource) {
    if let Some(mark) = pod.labels().get("mark") {
        println!("mark {mark}");
    }
}

/// Caches and indexes whole Pods.
mod pods {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    #[on::index]
    async fn by_node(pod: &Pod) -> Option<(String, String)> {
        print_mark(pod);
        Some((pod.spec.as_ref()?.node_name.clone()?, pod.name_any()))
    }

    /// Asking for a `Cache` makes the operator keep the Pods, and not only the index.
    #[on::probe]
    async fn nodes(_pods: Cache<Pod>, index: Index<by_node>) -> usize {
        index.len()
    }
}

/// Caches and indexes only the metadata of Pods.
mod pod_metadata {
    use super::*;

    type Pod = kube::api::PartialObjectMeta<k8s_openapi::api::core::v1::Pod>;

    #[on::index]
    async fn by_app(pod: &Pod) -> Option<(String, String)> {
        print_mark(pod);
        Some((pod.labels().get("app")?.clone(), pod.name_any()))
    }

    /// Asking for a `Cache` makes the operator keep the Pods, and not only the index.
    #[on::probe]
    async fn apps(_pods: Cache<Pod>, index: Index<by_app>) -> usize {
        index.len()
    }
}

/// The API server applies this selector, so the operator never gets the other Secrets.
mod secrets {
    use super::*;

    #[on::create(labels = "wanted")]
    async fn greet(_secret: &k8s_openapi::api::core::v1::Secret) {}
}

/// A delete handler must notice when a Secret loses the label. So the operator gets all Secrets,
/// and applies the selector itself.
mod guarded_secrets {
    use super::*;

    #[on::delete(labels = "wanted")]
    async fn part(_secret: &k8s_openapi::api::core::v1::Secret) {}
}

#[tokio::main]
async fn main() -> ExitCode {
    let Ok(module) = std::env::var("HANDLERS") else {
        eprintln!("set HANDLERS to the name of a module in bench/sdk/main.rs");
        return ExitCode::FAILURE;
    };
    Operator::new("bench.example.com").module(format!("bench_sdk::{module}")).cli().await
}
