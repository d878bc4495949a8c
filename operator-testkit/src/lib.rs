//! Tests an operator against a real Kubernetes control plane. Linux and macOS.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use operator_runtime::prelude::*;
//! use operator_testkit::Harness;
//!
//! // A `#[tokio::test]`.
//! async fn it_greets() -> Result<()> {
//!     let harness = Harness::start(|| Operator::new("greeter.example.com")).await?;
//!     harness.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: world}}").await?;
//!     // Your `#[on::create]` handler sets this annotation.
//!     harness.until("world", |map: &ConfigMap| map.annotations().contains_key("greeting")).await?;
//!     Ok(())
//! }
//! ```
//!
//! The first test installs etcd and kube-apiserver, unless `KUBEBUILDER_ASSETS` names a folder that
//! has them.
//!
//! Start at [`Harness`], and at [`Harness::explore`] for crash tests.
//! [`HarnessBuilder::vary`] tests the fields of a CRD. The harness is built from
//! parts that can be used alone:
//!
//! - [`ControlPlane`] runs etcd and kube-apiserver.
//! - [`User`] is a ServiceAccount whose permissions the test controls.
//! - [`FaultProxy`] makes requests fail on their way to the API server.
//! - [`Process`] runs a program that cannot outlive the test.
//! - [`Workloads`] makes Deployments, Jobs and the like become ready, or fail.
#![deny(missing_docs)]

mod audit;
mod binaries;
mod certificates;
mod error;
mod fault;
mod harness;
mod objects;
mod plane;
mod process;
mod progress;
mod proxy;
mod user;
mod wait;
mod workloads;

pub use audit::Audited;
pub use error::Error;
pub use fault::{Fault, Injected, Proxied};
pub use harness::{Harness, HarnessBuilder, RunningOperator};
pub use objects::Objects;
pub use operator_runtime::__private::HandlerCall;
pub use plane::{ControlPlane, ControlPlaneBuilder};
pub use process::Process;
pub use proxy::FaultProxy;
pub use user::User;
pub use wait::{until, until_within};
pub use workloads::{PodBehavior, RunningWorkloads, Workloads};
