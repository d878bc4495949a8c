//! Works on a CRD's OpenAPI schema, as JSON.
//!
//! - [`make_exact`] corrects the schema that is derived from a Rust type, so that the API server
//!   stores only objects that the type can decode, and prunes nothing that the type reads.
//! - [`add_aliases`] adds the earlier names of renamed fields, so that their stored values stay.
//! - [`add_kstatus`] adds the status fields by which tools such as Flux tell that an object is
//!   ready.
//! - [`partial`] fills the gaps in an incomplete object, so that it can be converted.

mod aliases;
mod descriptions;
mod exact;
mod kstatus;
pub mod partial;

pub use self::{
    aliases::{
        Probed, add_aliases, aliases, main_name, remove_repeated_aliases, use_aliases,
        use_main_names,
    },
    descriptions::{has_descriptions, remove_descriptions},
    exact::make_exact,
    kstatus::{add_kstatus, has_kstatus_default},
};

/// The keyword that makes the API server store the fields that a schema does not name. Without it,
/// the server prunes them.
pub const PRESERVE: &str = "x-kubernetes-preserve-unknown-fields";
