//! A CRD's OpenAPI schema, as JSON.

mod exact;
mod kstatus;
pub mod partial;

pub use self::{
    exact::make_exact,
    kstatus::{add_kstatus, has_kstatus_default},
};

/// Keeps the fields that a schema does not name.
pub const PRESERVE: &str = "x-kubernetes-preserve-unknown-fields";
