//! The decisions behind the command `plan`, which shows what a release would do to a cluster.
//!
//! `plan` runs the operator's handlers against the real API server, but sends each write as a dry
//! run. This module does no I/O. It answers these questions:
//!
//! - May this request be sent, and must it be a dry run? See [`Treatment`].
//! - Would the real write be refused too? See [`is_plain_answer`] and [`is_for_lack_of`].
//! - Which fields would the write change? See [`changes()`].
//! - What would a deleted object be replaced with? See `successor.rs`.
//! - How many pods would restart? See [`AffectedPods`].
//! - How would a CRD change? See [`CrdChange`].
//! - What would the new CRD drop or refuse in a stored object? See [`misfits()`].

mod breaking;
mod changes;
mod checksums;
mod crd;
mod misfits;
mod pods;
mod refusal;
mod request;
mod successor;

pub use self::{
    breaking::{lost_values, possible_misfits},
    changes::{FieldChange, bookkeeping_changes, changes, set_changes, without_bookkeeping},
    checksums::without_checksums,
    crd::CrdChange,
    misfits::{Misfit, lost_fields, misfits},
    pods::{AffectedPods, PacedRestart},
    refusal::{is_for_lack_of, is_plain_answer},
    request::{Target, Treatment, delete_options, with_dry_run},
    successor::successor,
};
