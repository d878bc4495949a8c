//! Whether this process runs the command `plan`, in which nothing may be stored in the cluster.
//!
//! Each session has a switch that turns its writes into dry runs. But `main` or a startup handler
//! can open more sessions with `Operator::connect`, even on an `Operator` that the command never
//! sees. So every session that the process logs in to gets the same switch.

use std::sync::LazyLock;

use operator_core::{
    client::{DryRun, DryRunSwitch},
    redact::Secrecy,
};

static SWITCH: LazyLock<DryRunSwitch> = LazyLock::new(DryRunSwitch::default);

/// The switch to open a session with.
pub(crate) fn switch() -> DryRunSwitch {
    SWITCH.clone()
}

/// Makes every session of the process a dry run, for good.
pub(crate) fn begin() -> &'static DryRun {
    SWITCH.turn_on()
}

/// Whether [`begin`] has been called.
pub(crate) fn is_on() -> bool {
    SWITCH.dry_run().is_some()
}

/// Keeps the secret values of `json`, an object that a handler is handed, out of the output of
/// `plan`. Under any other command, it does nothing.
pub(crate) fn note_secrets(secrecy: &Secrecy, json: &[u8]) {
    if let Some(dry_run) = SWITCH.dry_run() {
        dry_run.note_secrets(secrecy, json);
    }
}
