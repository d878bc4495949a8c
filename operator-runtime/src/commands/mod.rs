//! The commands of an operator's binary. `cli` reads the command line, `admin` has the commands
//! that talk to a cluster, and `manifests` generates the YAML that installs the operator.

pub(crate) mod admin;
pub(crate) mod cli;
pub(crate) mod manifests;
