//! The commands of an operator's binary.
//!
//! - `cli` reads the command line, calls the command, and prints its result.
//! - `admin` has the commands that talk to a cluster, such as `doctor` and `plan`.
//! - `manifests` generates the YAML that installs the operator, and needs no cluster.

pub(crate) mod admin;
pub(crate) mod cli;
pub(crate) mod manifests;
