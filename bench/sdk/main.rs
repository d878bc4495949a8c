//! The job, on this SDK. `HANDLERS` names the module to run.

#[path = "../application.rs"]
mod children;
#[path = "../thing.rs"]
mod thing;

use operator_runtime::prelude::*;
use thing::{Thing, ThingStatus};

mod reconcile {
    use super::*;

    #[on::reconcile]
    async fn copy(thing: &Thing) -> ThingStatus {
        ThingStatus { size: thing.spec.size }
    }
}

mod create {
    use super::*;

    #[on::create]
    async fn copy(thing: &Thing) -> ThingStatus {
        ThingStatus { size: thing.spec.size }
    }
}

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
        Ok(children::status(thing, &deployments.apply(children::deployment(thing)).await?))
    }
}

/// As many children as the size says.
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

mod pods {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    #[on::index]
    async fn by_node(pod: &Pod) -> Option<(String, String)> {
        print_mark(pod);
        Some((pod.spec.as_ref()?.node_name.clone()?, pod.name_any()))
    }

    #[on::probe]
    async fn nodes(_pods: Cache<Pod>, index: Index<by_node>) -> usize {
        index.len()
    }
}

mod pod_metadata {
    use super::*;

    type Pod = kube::api::PartialObjectMeta<k8s_openapi::api::core::v1::Pod>;

    #[on::index]
    async fn by_app(pod: &Pod) -> Option<(String, String)> {
        print_mark(pod);
        Some((pod.labels().get("app")?.clone(), pod.name_any()))
    }

    #[on::probe]
    async fn apps(_pods: Cache<Pod>, index: Index<by_app>) -> usize {
        index.len()
    }
}

/// The server filters for this one.
mod secrets {
    use super::*;

    #[on::create(labels = "wanted")]
    async fn greet(_secret: &k8s_openapi::api::core::v1::Secret) {}
}

/// A delete handler must see objects stop matching, so this one filters on the client.
mod guarded_secrets {
    use super::*;

    #[on::delete(labels = "wanted")]
    async fn part(_secret: &k8s_openapi::api::core::v1::Secret) {}
}

#[tokio::main]
async fn main() -> ExitCode {
    let module = std::env::var("HANDLERS").unwrap_or_default();
    Operator::new("bench.example.com").module(format!("bench_sdk::{module}")).cli().await
}
