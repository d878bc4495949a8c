//! Tests an operator against a real Kubernetes control plane. Linux and macOS.
//!
//! Start at [`Harness`]. It is built from parts that can be used alone: [`ControlPlane`], [`User`],
//! [`FaultProxy`], [`Process`] and [`Workloads`].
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
pub use harness::{Harness, HarnessBuilder};
pub use objects::Objects;
pub use operator_runtime::__private::HandlerCall;
pub use plane::{ControlPlane, ControlPlaneBuilder};
pub use process::Process;
pub use proxy::FaultProxy;
pub use user::User;
pub use wait::{until, until_within};
pub use workloads::{RunningWorkloads, Workloads};
