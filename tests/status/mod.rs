//! What an operator writes: results, conditions, Events and schemas, and writes that fail.

mod admission_denial;
mod brake;
mod cluster_scoped_events;
mod conditions;
mod contention;
mod kstatus;
mod ownership;
mod present;
mod readiness;
mod results;
mod schemas;
mod several_writers;
pub(crate) mod unstored;
mod writes;
