//! The project's own commands. `cargo xtask --help` lists them.
//!
//! This crate builds in seconds, so it can say what is missing before a long build. The tasks that
//! need the SDK are crates of their own, which it builds and runs.

mod api;
// Finds or installs etcd and kube-apiserver. The file is included by its path, since depending on
// the testkit would build the whole SDK.
#[path = "../../operator-testkit/src/binaries.rs"]
mod binaries;
mod crds;
mod failures;
mod layers;
mod rustdoc;
mod suite;
mod task;

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use xtask::{
    cargo::{self, Profile},
    exit_code, heading, new, node, progress, python,
};

use self::task::{Task, USAGE};

fn main() -> ExitCode {
    match Task::parse(lexopt::Parser::from_env()) {
        Ok(task) => exit_code(run(task)),
        Err(error) => {
            eprintln!("error: {error}\n\n{USAGE}");
            // By convention, 2 is the exit code for a wrong command line.
            ExitCode::from(2)
        }
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { keep } => demo(keep),
        Task::New(options) => new::run(options),
        Task::Test { suite, arguments } => suite::run(suite, &arguments),
        Task::Node(command) => node::enter(&node::prepare(binaries::find_or_install)?, &command),
        Task::ServeNode(command) => node::serve(&command),
        Task::Soak(arguments) => soak(&arguments),
        Task::Bench(arguments) => bench(&arguments),
        Task::Crds { check, allow_breaking } => crds::run(check, allow_breaking),
        Task::Api { check } => api::run(check),
        Task::Layers => layers::run(),
        Task::LintPython => python::lint(),
        Task::Help => {
            println!("{USAGE}");
            Ok(())
        }
    }
}

/// With `keep`, the control plane and the operator stay up after the demo.
fn demo(keep: bool) -> Result<()> {
    println!(
        "The demo runs examples/database.rs on a real control plane, and shows one object's life."
    );
    heading("Finding etcd and kube-apiserver");
    println!("They are in {}", binaries::find_or_install()?.display());
    heading("Building the SDK and the example, which takes a few minutes the first time");
    let arguments = if keep { vec!["--keep".into()] } else { Vec::new() };
    build_and_exec(Profile::Quick, "demo", &arguments)
}

fn soak(arguments: &[OsString]) -> Result<()> {
    binaries::find_or_install()?;
    build_and_exec(Profile::Dev, "soak", arguments)
}

fn bench(arguments: &[OsString]) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it needs Linux");
    python::find_or_install()?;
    binaries::find_or_install()?;
    build_and_exec(Profile::Dev, "bench", arguments)
}

/// Builds a task's program, and replaces this process with it. The program then gets Ctrl-C
/// directly, and the shell gets the program's exit code.
fn build_and_exec(profile: Profile, program: &str, arguments: &[OsString]) -> Result<()> {
    let folder = cargo::build(profile, &format!("xtask-{program}"))?;
    // `exec` returns only if it has failed.
    let error = Command::new(folder.join(program)).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {program}"))
}
