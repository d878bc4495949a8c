//! Admission and conversion.

pub mod local_run;
mod service;
mod versions;
