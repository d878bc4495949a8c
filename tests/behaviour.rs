//! End-to-end tests against a real API server. Each inner module is one operator.

mod admission_denial;
mod alive_and_deaf;
mod bounds;
mod caches;
mod changes;
mod child_drift;
mod child_policies;
mod child_safety;
mod child_tampering;
mod child_upgrade;
mod children;
mod cluster_scoped_events;
mod command_line;
mod conditions;
mod contention;
mod core_resources;
mod daemons;
mod diagnosis;
mod embedding;
mod explore;
mod filters;
mod finalizers;
mod generated_files;
mod harness;
mod harness_client;
mod isolation;
mod kopf;
mod kstatus;
mod kubeconfig_files;
mod kubectl_parity;
mod kubelet;
mod lifecycle;
mod limits;
mod manual;
mod narrowing;
mod observability;
mod permissions;
mod plan;
mod platforms;
mod recipes;
mod records;
mod references;
mod refusals;
mod replicas;
mod results;
mod retries;
mod schemas;
mod scopes;
mod secrets;
mod shards;
mod shipping;
mod short_lived_credentials;
mod sources;
mod steps;
mod stopping;
mod take_over;
mod testkit;
mod timers;
mod unit_testing;
mod versions;
mod webhook_replicas;
mod webhooks;
mod workloads;
mod writes;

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
