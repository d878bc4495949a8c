//! What the operator stores in a cluster: the record on each object, the mark on each child, and
//! the Leases.
//!
//! These are formats. Two releases overlap in a rolling update, so each must read what the other
//! writes.

pub mod child_record;
pub mod diff;
pub mod lease;
pub mod mark;
pub mod record;
