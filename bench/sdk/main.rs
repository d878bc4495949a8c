//! The job, on this SDK. `HANDLERS` names the module to run.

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
