//! The tests that run pods on a real node. `cargo xtask test --node` starts the node, and runs them.

mod dns;
mod jobs;
mod scenarios;
mod template;

/// A build would starve the pods of the other tests.
static BUILDING: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());
