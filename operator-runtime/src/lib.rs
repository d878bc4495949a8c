//! Write a Kubernetes operator as annotated async functions.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use operator_runtime::prelude::*;
//!
//! #[on::create(labels = "greet")]
//! async fn greet(map: &ConfigMap, events: Events) {
//!     events.normal("Greeted", format!("Hello, {}", map.name_any()));
//! }
//!
//! #[tokio::main]
//! async fn main() -> ExitCode {
//!     Operator::new("greeter.example.com").cli().await
//! }
//! ```
//!
//! Start at [`on`] for the attributes, [`extract`] for what a handler can take, and [`Operator`].
//! The crate `operator-testkit` tests an operator against a real API server. The manual, with a
//! tutorial and recipes, is in the repository's `docs` folder.
//!
//! # Dependencies
//!
//! Your crate picks the Kubernetes version, as a feature of `k8s-openapi`. The last four crates
//! below are for `#[derive(CustomResource)]`.
//!
//! ```toml
//! k8s-openapi = { version = "0.29", features = ["earliest", "schemars"] }
//! tokio = { version = "1", features = ["macros", "rt-multi-thread"] }
//! kube = { version = "5", default-features = false, features = ["derive"] }
//! schemars = "1"
//! serde = { version = "1", features = ["derive"] }
//! serde_json = "1"
//! ```
//!
//! # Cargo features
//!
//! `webhooks`, `metrics`, `cron` and `http2` are on by default. `otlp` adds traces, and `ws` adds
//! `exec`, `attach` and `portforward` to a handler's `Client`.
#![deny(missing_docs)]

mod binary;
mod children;
mod clock;
mod cluster;
mod commands;
mod config;
mod crd_losses;
mod decode;
mod election;
mod enums;
mod error;
pub mod extract;
mod handler;
mod health;
mod login;
mod manager;
mod metrics;
mod net;
mod object_name;
mod objects;
pub mod on;
mod operator;
mod outcome;
mod ownership;
mod pacer;
mod panic;
mod plan_mode;
mod registry;
mod server;
mod store;
#[cfg(feature = "testkit")]
mod testing;
mod untyped;
mod watch;
// Without the feature, a stub with the same interface takes the module's place.
#[cfg_attr(not(feature = "webhooks"), path = "webhook/absent.rs")]
mod webhook;
mod worker;
pub mod workloads;

pub use config::{CacheOptions, EventPolicy, HandlerOptions};
pub use enums::structural_enum;
pub use error::Error;
pub use extract::SyncReport;
pub use objects::{Readiness, require_ready, user_annotations, user_labels};
pub use operator::Operator;
pub use operator_core::{client::Credentials, object::kopf::Kopf, planner::Errors};
/// Declares what a function does through `Client`, for the commands `rbac`, `manifests` and
/// `doctor`.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// #[on::delete]
/// #[rbac(Pod, list)]
/// #[rbac("pods/eviction", create)]
/// async fn drain(node: &Node, client: Client) -> Result<()> {
///     let selector = format!("spec.nodeName={}", node.name_any());
///     let on_node = kube::api::ListParams::default().fields(&selector);
///     for pod in Api::<Pod>::all(client.clone()).list(&on_node).await? {
///         let namespace = pod.namespace().context("a Pod has a namespace")?;
///         let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
///         pods.evict(&pod.name_any(), &Default::default()).await?;
///     }
///     Ok(())
/// }
/// ```
pub use operator_macros::rbac;
pub use outcome::{Permanent, Requeue, Temporary, Waiting};
/// The version of `prometheus-client` whose `Registry` [`Operator::metrics`] takes.
#[cfg(feature = "metrics")]
pub use prometheus_client;

/// Why a request to the API server failed, and what the SDK does about that cause.
///
/// ```
/// use operator_runtime::failure::{Cause, Failure};
///
/// fn is_denied(error: &kube::Error) -> bool {
///     Failure::of(error).is_some_and(|failure| matches!(failure.cause(), Cause::Denied(_)))
/// }
/// ```
pub mod failure {
    pub use operator_core::failure::{Cause, Denier, Failure, Policy};
}

/// What most operators need: `use operator_runtime::prelude::*;`.
pub mod prelude {
    pub use std::process::ExitCode;

    pub use anyhow::{Context as _, Result, anyhow, bail, ensure};
    pub use kube::{Api, Client, CustomResource, Resource, ResourceExt, api::DynamicObject};
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};
    pub use serde_json::json;
    pub use tracing;

    pub use crate::{
        Credentials, Operator, Permanent, Requeue, Temporary, Waiting,
        extract::{
            Attempt, Cache, Cause, Children, Diff, Edit, Events, Index, Live, Memo, ObjectName,
            Old, Refs, Review, State, Steps, Stop, Wake,
        },
        on, rbac, require_ready, resource, user_annotations, user_labels,
        workloads::Members,
    };
}

/// What the code that the macros generate, and the testkit, use. It is not part of the API, and can
/// change in any release.
#[doc(hidden)]
pub mod __private {
    pub use operator_core::planner::{Errors, Expect, Missed};
    pub use {kube, linkme, serde, serde_json};

    #[cfg(feature = "testkit")]
    pub use crate::testing::{HandlerCall, ObservedOperator, Observer, PendingWork, WaitFor};
    #[cfg(feature = "webhooks")]
    pub use crate::webhook::{SERVER, SERVERS, Server};
    pub use crate::{
        decode::Decodable,
        extract::{
            Context,
            index::{Entries, IndexFn},
        },
        handler::callable::*,
        registry::{hooks::*, rbac::*, registration::*, returns::*},
        untyped::expansion as untyped,
    };
}
