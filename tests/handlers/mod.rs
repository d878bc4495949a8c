//! When handlers run, and what their errors, records and finalizers lead to.

mod bad_edits;
mod bounds;
mod changes;
mod committing;
mod daemons;
mod decoding;
mod embedding;
mod extractors;
mod filters;
mod finalizers;
mod hanging;
mod inheriting;
mod isolation;
mod kopf;
mod lifecycle;
mod limits;
mod records;
mod refusals;
mod releases;
mod retries;
mod sources;
mod steps;
mod stopping;
mod timers;
mod undecodable;
mod woken;
