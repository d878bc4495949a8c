//! End-to-end tests against a real API server. Each inner module is one operator.

mod auth;
mod children;
mod commands;
mod handlers;
mod manual;
mod recipes;
mod replicas;
mod status;
mod testkit;
mod watches;
mod webhooks;
mod workloads;

use std::process::Command;

use operator_tests::{ClusterExt, Harness, Program};

/// The fixture binary, with these of its modules.
fn fixture(modules: &str) -> Command {
    let mut command = Program::command(env!("CARGO_BIN_EXE_fixture"));
    command.env("FIXTURE", modules);
    command
}

/// The same, as the harness's user and for its namespace.
fn fixture_in(harness: &Harness, modules: &str) -> Command {
    let mut command = fixture(modules);
    command
        .env("KUBECONFIG", harness.user().kubeconfig())
        .env("OPERATOR_NAMESPACE", harness.namespace());
    command
}

/// Runs a command to its end: its exit code, and its output with stderr last.
fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}
