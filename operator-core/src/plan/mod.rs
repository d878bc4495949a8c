//! The decisions behind the command `plan`, which shows what a release would do to a cluster.
//!
//! `plan` runs the operator's handlers against the real API server, but sends each write as a dry
//! run. This module does no I/O. It answers four questions:
//!
//! - May this request be sent, and must it be a dry run? See [`Treatment`].
//! - Which fields would the write change? See [`changes()`].
//! - How would a CRD change? See [`CrdChange`].
//! - What would the new CRD drop or refuse in a stored object? See [`misfits()`].

mod changes;
mod crd;
mod misfits;
mod request;

pub use self::{
    changes::{FieldChange, changes, has_pod_restart, set_changes, without_bookkeeping},
    crd::CrdChange,
    misfits::{Misfit, lost_fields, misfits},
    request::{Target, Treatment, delete_options, with_dry_run},
};
