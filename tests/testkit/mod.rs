//! `operator-testkit`, as users' tests use it.

mod always;
mod applying;
mod control_plane;
mod controllers;
mod explore;
mod failing_pods;
mod harness;
mod harness_client;
mod outside;
mod planted;
mod scenarios;
mod scripted_pods;
mod unit_testing;
mod vary;
mod workloads;
