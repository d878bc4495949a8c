//! Admission and conversion.

pub mod local_run;
mod service;
pub mod versions;
