//! The settings of a `HarnessBuilder` that only a crash test reads.
//!
//! [`Harness::explore`] runs a test's scenario many times, each time with another fault, and
//! compares how the runs end. These settings say what else to check, and how many runs to make.

use std::{fmt, sync::Arc};

use futures::future::LocalBoxFuture;

use super::Harness;

/// A check of the test's own, which must pass at the end of each run.
pub(super) type Invariant =
    dyn for<'a> Fn(&'a Harness) -> LocalBoxFuture<'a, anyhow::Result<()>> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Checks {
    pub(super) invariants: Vec<Arc<Invariant>>,
    /// The paths of the fields that may differ between runs.
    pub(super) ignored: Vec<String>,
    /// The most runs with a fault to make; `None` for the default.
    pub(super) max_fault_points: Option<usize>,
}

/// Written by hand, since an invariant is a closure and has no `Debug`.
impl fmt::Debug for Checks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Checks").field("ignored", &self.ignored).finish_non_exhaustive()
    }
}
