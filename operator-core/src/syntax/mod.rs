//! What people write in attributes and flags: the attributes and their options, selectors, paths,
//! schedules and conditions.
//!
//! The macros check literals with these parsers at compile time, and the runtime reads the same
//! literals with them at start-up, so the two cannot disagree. The macros build no other part of
//! this crate, so nothing here may depend on kube or k8s-openapi.

pub mod attribute;
pub mod condition;
pub mod field_selector;
mod names;
pub mod nearest;
pub mod option;
pub mod path;
pub mod schedule;
pub mod selector;
mod terms;
