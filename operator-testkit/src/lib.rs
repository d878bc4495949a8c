//! A real Kubernetes control plane and a fault proxy, for testing operators. Linux and macOS.
//!
//! ```no_run
//! use operator_testkit::{ControlPlane, Fault, FaultProxy};
//!
//! # async fn test() -> Result<(), operator_testkit::Error> {
//! let plane = ControlPlane::shared()?;
//! let user = plane.user("my-operator").await?;
//! let proxy = FaultProxy::start(plane).await?;
//! let client = proxy.client(&user)?;
//!
//! let outage = proxy.inject(Fault::refuse());
//! assert!(client.apiserver_version().await.is_err());
//! drop(outage);
//! # Ok(()) }
//! ```
#![deny(missing_docs)]

mod audit;
mod binaries;
mod certificates;
mod error;
mod fault;
mod objects;
mod plane;
mod process;
mod proxy;
mod user;
mod wait;

pub use audit::Audited;
pub use error::Error;
pub use fault::{Fault, Injected, Proxied};
pub use objects::Objects;
pub use plane::{ControlPlane, ControlPlaneBuilder};
pub use process::Process;
pub use proxy::FaultProxy;
pub use user::User;
pub use wait::{until, until_within};
