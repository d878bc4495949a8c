//! What the operator stores in a cluster:
//!
//! - The *record* is an annotation on each handled object, with the progress of its handlers.
//!   [`child_record`] and [`diff`] are parts of the record.
//! - The *mark* is an annotation on each object that a handler has made, which names its parent.
//! - The Leases say which replica handles which objects.
//!
//! Two releases of an operator overlap in a rolling update, so each must be able to read what the
//! other writes.

pub mod child_record;
pub mod diff;
pub mod job_note;
pub mod lease;
pub mod mark;
pub mod record;
pub mod ticks;
