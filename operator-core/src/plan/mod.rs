//! What the command `plan` needs to know: which requests have a dry run, and what their replies
//! would change.

mod changes;
mod crd;
mod request;

pub use self::{
    changes::{FieldChange, changes, has_pod_restart, set_changes, without_bookkeeping},
    crd::{CrdChange, Misfit, misfits},
    request::{Target, Treatment, delete_options, with_dry_run},
};
