//! Reads the record that earlier processes have stored on the object, and adapts it to this
//! release's handlers. docs/record.md has the format.
//!
//! One rule decides every doubt. An update or field handler that may have a change to handle runs.
//! A create handler that may have finished does not.

mod children;
mod kopf;
mod load;
mod rekey;
mod renames;
mod ticks;
mod version;

pub use self::version::{Earlier, RecordedIn};
