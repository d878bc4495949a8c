//! `operator-testkit`, as users' tests use it.

mod applying;
mod control_plane;
mod explore;
mod harness;
mod harness_client;
mod unit_testing;
mod workloads;
