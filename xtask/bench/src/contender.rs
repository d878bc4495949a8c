//! The commands that start the *contenders*: the programs in bench/ that the benchmark measures.
//! Asking for a command builds its program if need be.

use std::{path::Path, process::Command};

use anyhow::Result;
use xtask::{cargo, python};

use super::builds;

/// A contender in the race.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Contender {
    /// This SDK, with an on::reconcile handler
    Reconcile,
    /// A controller on kube-rs
    KubeRs,
    /// The same controller, which drops managedFields from its cache
    KubeRsStripped,
    /// This SDK, with an on::create handler
    Create,
    /// kopf, with a create handler
    Kopf,
    /// A client that only sends the writes, to show how fast the server can be
    Plain,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::Reconcile => "on::reconcile",
            Self::KubeRs => "kube-rs",
            Self::KubeRsStripped => "kube-rs, stripped",
            Self::Create => "on::create",
            Self::Kopf => "kopf",
            Self::Plain => "plain client",
        }
    }

    /// The plain client watches nothing, so it must be told how many `objects` there are.
    pub fn command(self, objects: usize) -> Result<Command> {
        match self {
            Self::Reconcile => sdk("reconcile"),
            Self::Create => sdk("create"),
            Self::KubeRs => kube_rs("bench-kube-rs"),
            Self::KubeRsStripped => {
                let mut command = kube_rs("bench-kube-rs")?;
                command.env("STRIP", "1");
                Ok(command)
            }
            Self::Kopf => {
                let mut command = without_environment(&python::find_or_install()?.join("kopf"));
                command.args(["run", "--standalone", "--all-namespaces"]);
                command.arg(cargo::root().join("bench/kopf_peer.py"));
                command.env("PYTHONDONTWRITEBYTECODE", "1");
                Ok(command)
            }
            Self::Plain => {
                let mut command = kube_rs("plain")?;
                command.args(["patch", &objects.to_string()]);
                Ok(command)
            }
        }
    }
}

/// A command that inherits no environment variable. A variable such as `RUST_LOG` or `KUBECONFIG`
/// could change a contender's figures, or lead it to another cluster.
pub fn without_environment(executable: &Path) -> Command {
    let mut command = Command::new(executable);
    command.env_clear();
    command
}

/// An operator on this SDK, with the handlers in one `module` of bench/sdk/main.rs.
pub fn sdk(module: &str) -> Result<Command> {
    let mut command = without_environment(&builds::SDK.executable("bench-sdk")?);
    command.env("HANDLERS", module).env("OPERATOR_HEALTH_ADDR", "127.0.0.1:0");
    Ok(command)
}

fn kube_rs(program: &str) -> Result<Command> {
    Ok(without_environment(&builds::KUBE_RS.executable(program)?))
}

/// One of the two contenders that a part compares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Sdk,
    KubeRs,
}

/// The same job on this SDK and on kube-rs.
pub struct Pair {
    pub sdk: Command,
    kube_rs: Command,
}

impl Pair {
    /// `job`, such as `application`, names both a module of bench/sdk/main.rs and the matching
    /// controller in bench/kube-rs/peers.rs.
    pub fn new(job: &str) -> Result<Self> {
        let mut peer = kube_rs("peers")?;
        peer.env("JOB", job);
        Ok(Self { sdk: sdk(job)?, kube_rs: peer })
    }

    /// In the order in which they run in each round.
    pub fn sides(&mut self) -> [(Side, &mut Command); 2] {
        [(Side::Sdk, &mut self.sdk), (Side::KubeRs, &mut self.kube_rs)]
    }
}
