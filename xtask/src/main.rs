//! The project's chores: `cargo xtask --help`.

mod cargo;
mod crds;
mod demo;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the database example on a real control plane, and show an object's life
    Demo {
        /// Stay up afterwards, and print the KUBECONFIG
        #[arg(long)]
        keep: bool,
    },
    /// Set up a control plane and run every test
    Test {
        /// Passed on to `cargo test`, such as a test's name
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Write the examples' CRDs to examples/crds
    Crds {
        /// Write nothing, and fail if the files are stale
        #[arg(long)]
        check: bool,
    },
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let done = match Task::parse() {
        Task::Demo { keep } => demo::run(keep).await,
        Task::Test { arguments } => test(&arguments).await,
        Task::Crds { check } => crds::run(check),
    };
    done.inspect_err(|error| eprintln!("error: {error:#}")).map_or(1, |()| 0).into()
}

async fn test(arguments: &[String]) -> Result<()> {
    // A plane that cannot be had is then one clear error, not a hundred failed tests.
    drop(operator_testkit::ControlPlane::start().await?);
    cargo::run(cargo::command().args(["test", "--workspace", "--no-fail-fast"]).args(arguments))
}
