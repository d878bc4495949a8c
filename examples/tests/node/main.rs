//! The examples as pods on a real node. `cargo xtask test --node` starts the node, and runs them.

mod admission;
mod database;
mod rollout;
mod valkey;
