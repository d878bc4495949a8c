//! What people write in attributes and flags: the attributes and their options, selectors, paths,
//! schedules and conditions.
//!
//! The macros check literals with these parsers at compile time, and the runtime reads the same
//! literals with the same parsers at start-up, so the two cannot disagree. The macros use only this
//! module of the crate, and are built without kube and k8s-openapi. So nothing here may depend on
//! those two crates.

pub mod attribute;
pub mod condition;
pub mod cron;
pub mod field_selector;
mod names;
pub mod nearest;
pub mod option;
pub mod path;
pub mod schedule;
pub mod selector;
mod terms;
