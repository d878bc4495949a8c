//! The settings of a `HarnessBuilder` that say what a test is to check.
//!
//! [`Harness::explore`] runs a test's scenario many times, each time with another fault, and
//! compares how the runs end. These settings say what else to check, and how many runs to make.

use std::{fmt, sync::Arc};

use futures::future::LocalBoxFuture;
use operator_runtime::Operator;
use serde_json::Value;

use super::Harness;

/// Says why these objects break an invariant, if they do.
pub(super) type Check = dyn Fn(&[&Value]) -> Result<(), String> + Send + Sync;

/// One call of `HarnessBuilder::always`.
#[derive(Clone)]
pub(super) struct Always {
    pub(super) name: String,
    /// The path of the objects' collection, given the test's namespace.
    pub(super) path: fn(&str) -> String,
    pub(super) check: Arc<Check>,
}

/// Gives an operator the URL of a proxy.
pub(super) type GiveUrl = dyn Fn(Operator, String) -> Operator + Send + Sync;

/// A check of the test's own, which must pass at the end of each run.
pub(super) type Invariant =
    dyn for<'a> Fn(&'a Harness) -> LocalBoxFuture<'a, anyhow::Result<()>> + Send + Sync;

/// The path and the values from each call of `values`, or why those are no JSON.
pub(super) type GivenValues = Vec<(String, Result<Vec<Value>, String>)>;

#[derive(Clone, Default)]
pub(super) struct Checks {
    pub(super) invariants: Vec<Arc<Invariant>>,
    pub(super) always: Vec<Always>,
    /// The URL of each outside system, and how the operator gets it.
    pub(super) outside: Vec<(String, Arc<GiveUrl>)>,
    pub(super) values: GivenValues,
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
