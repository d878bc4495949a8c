//! The builder's settings that only an exploration reads.

use std::{fmt, sync::Arc};

use futures::future::LocalBoxFuture;

use super::Harness;

pub(super) type Invariant =
    dyn for<'a> Fn(&'a Harness) -> LocalBoxFuture<'a, anyhow::Result<()>> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Checks {
    pub(super) invariants: Vec<Arc<Invariant>>,
    /// The paths of the fields that may differ between runs.
    pub(super) ignored: Vec<String>,
    pub(super) max_fault_points: Option<usize>,
}

impl fmt::Debug for Checks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Checks").field("ignored", &self.ignored).finish_non_exhaustive()
    }
}
