//! The decision logic of `operator-runtime`. It does no I/O and spawns no tasks.
//!
//! Depend on `operator-runtime` instead: only what it re-exports is a stable API.
#![deny(missing_docs)]

pub mod condition;
pub mod field_selector;
pub mod nearest;
pub mod path;
pub mod schedule;
pub mod selector;

#[cfg(feature = "cluster")]
pub mod admission;
#[cfg(feature = "cluster")]
pub mod backoff;
#[cfg(feature = "cluster")]
pub mod children;
#[cfg(feature = "cluster")]
pub mod diff;
#[cfg(feature = "cluster")]
pub mod digest;
#[cfg(feature = "cluster")]
pub mod dry_run;
#[cfg(feature = "cluster")]
pub mod events;
#[cfg(feature = "cluster")]
pub mod failure;
#[cfg(feature = "cluster")]
mod float;
#[cfg(feature = "cluster")]
pub mod json;
#[cfg(feature = "cluster")]
pub mod json_patch;
#[cfg(feature = "cluster")]
pub mod kopf;
#[cfg(feature = "cluster")]
pub mod lease;
#[cfg(feature = "cluster")]
pub mod managed_fields;
#[cfg(feature = "cluster")]
pub mod name;
#[cfg(feature = "cluster")]
pub mod object;
#[cfg(feature = "cluster")]
pub mod patch;
#[cfg(feature = "cluster")]
pub mod planner;
#[cfg(feature = "cluster")]
pub mod raw;
#[cfg(feature = "cluster")]
pub mod rbac;
#[cfg(feature = "cluster")]
pub mod readiness;
#[cfg(feature = "cluster")]
pub mod record;
#[cfg(feature = "cluster")]
pub mod redact;
#[cfg(feature = "cluster")]
pub mod resource;
#[cfg(feature = "cluster")]
pub mod schema;
#[cfg(feature = "cluster")]
pub mod status;
#[cfg(feature = "cluster")]
pub mod time;
#[cfg(feature = "cluster")]
pub mod user_content;
