//! Stands in for the controllers of kube-controller-manager.
//!
//! Each controller is a function that takes a snapshot of the namespace and one object, and returns
//! the next writes for that object. It does no I/O: `round.rs` calls the controllers and sends
//! their writes.

pub(super) mod claim;
pub(super) mod daemon_set;
pub(super) mod deployment;
pub(super) mod garbage;
mod history;
pub(super) mod job;
pub(super) mod job_tally;
mod ownership;
pub(super) mod replica_set;
mod stateful_pod;
pub(super) mod stateful_set;
