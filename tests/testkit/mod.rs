//! `operator-testkit`, as users' tests use it.

mod applying;
mod control_plane;
mod controllers;
mod explore;
mod failing_pods;
mod harness;
mod harness_client;
mod scenarios;
mod scripted_pods;
mod unit_testing;
mod workloads;
