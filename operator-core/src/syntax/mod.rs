//! What people write in attributes and flags: selectors, paths, schedules and conditions.
//!
//! The macros check literals with these parsers at compile time, and build no other part of this
//! crate. So nothing here may depend on kube or k8s-openapi.

pub mod condition;
pub mod field_selector;
pub mod nearest;
pub mod path;
pub mod schedule;
pub mod selector;
