//! `operator-testkit`, as users' tests use it.

mod applying;
mod control_plane;
mod controllers;
mod explore;
mod failing_pods;
mod harness;
mod harness_client;
mod scenarios;
mod unit_testing;
mod workloads;
