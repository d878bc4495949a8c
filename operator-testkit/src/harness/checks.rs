//! What a builder holds for an exploration.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use futures::future::LocalBoxFuture;

use super::Harness;

pub(super) type Invariant =
    dyn for<'a> Fn(&'a Harness) -> LocalBoxFuture<'a, anyhow::Result<()>> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Checks {
    pub(super) invariants: Vec<Arc<Invariant>>,
    pub(super) ignored: Vec<String>,
    pub(super) most_points: Option<usize>,
}

// A panic in an invariant is caught and reported, and programs may rely on the builder having
// these.
impl UnwindSafe for Checks {}
impl RefUnwindSafe for Checks {}

impl fmt::Debug for Checks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Checks").field("ignored", &self.ignored).finish_non_exhaustive()
    }
}
