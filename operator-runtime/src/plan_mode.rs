//! Whether this process runs the command `plan`, in which nothing may be stored in the cluster.
//!
//! `plan` shows what the operator would do, by sending each write as a dry run. A *session* is one
//! login to the API server, and has a switch that turns its writes into dry runs.
//!
//! It is not enough to switch the command's own session. The user's `main` or a startup handler can
//! open more sessions with `Operator::connect`, even on an `Operator` that the command never sees.
//! So all sessions of the process share the one switch in this file.

use std::sync::LazyLock;

use operator_core::{
    client::{DryRun, DryRunSwitch},
    redact::Secrecy,
};

static SWITCH: LazyLock<DryRunSwitch> = LazyLock::new(DryRunSwitch::default);

/// The process's switch, which `login.rs` gives to each session that it opens.
pub(crate) fn switch() -> DryRunSwitch {
    SWITCH.clone()
}

/// Turns the writes of every session into dry runs, until the process ends. Returns the state of
/// the dry run, which notes those writes. A second call only returns the same state.
pub(crate) fn begin() -> &'static DryRun {
    SWITCH.turn_on()
}

/// Whether [`begin`] has been called.
pub(crate) fn is_on() -> bool {
    SWITCH.dry_run().is_some()
}

/// Keeps the secret values of `json`, an object that a handler is given, out of the output of
/// `plan`. `secrecy` says which fields of the object are secret. Under any other command, this
/// function does nothing.
pub(crate) fn note_secrets(secrecy: &Secrecy, json: &[u8]) {
    if let Some(dry_run) = SWITCH.dry_run() {
        dry_run.note_secrets(secrecy, json);
    }
}
