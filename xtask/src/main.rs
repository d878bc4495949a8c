//! The project's chores: `cargo xtask --help`.

mod api;
mod bench;
mod cargo;
mod crds;
mod demo;
mod layers;
mod new;
mod python;
mod soak;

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
    /// Measure this SDK beside kube-rs and kopf
    Bench(bench::Options),
    /// Start an operator of your own, outside this workspace
    New(new::Options),
    /// Run three replicas under random edits and faults, and judge what they did
    Soak(soak::Options),
    /// Build the rustdoc, and write the public surface to public-api.txt
    Api {
        /// Write nothing, and fail if the surface has changed
        #[arg(long)]
        check: bool,
    },
    /// Check that imports go down the layers, and that none form a circle
    Layers,
    /// Lint and type-check the Python operators that the tests and the benchmark run
    LintPython,
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    if let Some(journal) = std::env::var_os(soak::subject::JOURNAL) {
        return soak::subject::main(&journal).await;
    }
    let done = match Task::parse() {
        Task::Demo { keep } => demo::run(keep).await,
        Task::Test { arguments } => test(&arguments).await,
        Task::Crds { check } => crds::run(check),
        Task::Bench(options) => bench::run(options).await,
        Task::New(options) => new::run(options),
        Task::Soak(options) => soak::run(options).await,
        Task::Api { check } => api::run(check),
        Task::Layers => layers::run(),
        Task::LintPython => python::lint(),
    };
    done.inspect_err(|error| eprintln!("error: {error:#}")).map_or(1, |()| 0).into()
}

async fn test(arguments: &[String]) -> Result<()> {
    // A plane that cannot be had is then one clear error, not a hundred failed tests.
    drop(operator_testkit::ControlPlane::start().await?);
    python::programs()?;
    cargo::run(cargo::command().args(["test", "--workspace", "--no-fail-fast"]).args(arguments))
}
