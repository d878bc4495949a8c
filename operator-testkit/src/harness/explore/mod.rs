//! Crash-tests an operator: runs a scenario once for each fault that could befall the operator, and
//! checks that each run ends like a run with no fault.
//!
//! - The *scenario* is the test's function, which creates and edits objects.
//! - A *run* plays the scenario once, with a new operator in a new namespace.
//! - A *clean run* has no fault. Two clean runs make the *baseline*. Whatever differs between those
//!   two, such as a generated password, *varies by nature*, and may differ in other runs too.
//! - A *fault point* is one fault at one place, such as a crash before the first creation of a
//!   Secret. The fault points are derived from the writes and watches of the clean runs.
//!
//! This file has the public methods. The work is done in this order:
//!
//! 1. `exploration.rs` makes the clean runs, and then a run for each fault point (`point.rs`).
//! 2. `run.rs` makes one run. Meanwhile `intercept.rs` notes each write (`write.rs`) and injects
//!    the fault, `supervisor.rs` crashes and restarts the operator (`phase.rs`), and
//!    `late_watch.rs` delays a watch.
//! 3. `listing.rs` lists the objects at the end of the run. `fields.rs` makes them comparable, and
//!    `outcome.rs` has all that is known about the run.
//! 4. `baseline.rs` compares the run with the clean runs (`end_state.rs`), and `report.rs` words
//!    the result.
//!
//! `vary/` makes such runs too, with edits in place of faults. `runs.rs` has what the two share.

mod baseline;
mod end_state;
mod exploration;
mod fields;
mod ignored;
mod intercept;
mod late_watch;
mod listing;
mod outcome;
mod phase;
mod point;
mod report;
mod run;
mod runs;
mod supervisor;
mod vary;
mod write;

use std::sync::Arc;

use operator_runtime::Operator;

use self::{
    exploration::Exploration,
    run::{LastRestart, Setup},
};
pub(super) use self::{intercept::Interceptor, phase::Phase};
use crate::{Error, Harness, HarnessBuilder};

impl Harness {
    /// Crash-tests an operator.
    ///
    /// It runs `scenario` twice with no fault. Then it runs it with a crash before each write of
    /// the operator, a crash after it, and its reply lost; with each watch late; and with the
    /// operator down during each edit. Each run must end like the clean ones, and one more restart
    /// must change nothing.
    ///
    /// ```no_run
    /// # use operator_runtime::prelude::*;
    /// # use operator_testkit::Harness;
    /// async fn scenario(harness: &Harness) -> Result<()> {
    ///     harness.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: world}}").await?;
    ///     Ok(harness.settle().await?)
    /// }
    ///
    /// # async fn test() -> Result<()> {
    /// Harness::explore(|| Operator::new("greeter.example.com"), scenario).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// For the first run that ends otherwise: its fault point, the difference, and how to replay
    /// it. Also if the clean runs fail or disagree, or the operator writes nothing.
    pub async fn explore(
        operator: impl Fn() -> Operator + Send + Sync + 'static,
        scenario: impl AsyncFn(&Harness) -> anyhow::Result<()>,
    ) -> Result<(), Error> {
        Self::builder().explore(operator, scenario).await
    }
}

impl HarnessBuilder {
    /// For [`explore`](Self::explore): adds a check for the end of each run, such as a check of
    /// your fake of an outside system. Runs go side by side, so have the fake keep them apart by
    /// [namespace](Harness::namespace).
    pub fn invariant(
        mut self,
        check: impl AsyncFn(&Harness) -> anyhow::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let check = Arc::new(check);
        self.checks.invariants.push(Arc::new(move |harness| {
            let check = check.clone();
            Box::pin(async move { check(harness).await })
        }));
        self
    }

    /// For [`explore`](Self::explore) and [`vary`](Self::vary): this field may differ between runs.
    /// The path leaves out the indexes of lists, as in `status.conditions.message`. It is for any
    /// object, unless it names one as a report does: `secrets db: data.password`.
    ///
    /// A field of the spec that is ignored may also change nothing under `vary`.
    pub fn ignore(mut self, path: impl Into<String>) -> Self {
        self.checks.ignored.push(path.into());
        self
    }

    /// For [`explore`](Self::explore): tries no more fault points than this, evenly spread. The
    /// default is 300. It also limits the edits of [`vary`](Self::vary).
    pub fn max_fault_points(mut self, limit: usize) -> Self {
        self.checks.max_fault_points = Some(limit);
        self
    }

    /// [`Harness::explore`], with these settings for each run.
    ///
    /// # Errors
    /// As [`Harness::explore`].
    pub async fn explore(
        self,
        operator: impl Fn() -> Operator + Send + Sync + 'static,
        scenario: impl AsyncFn(&Harness) -> anyhow::Result<()>,
    ) -> Result<(), Error> {
        let setup = Setup::new(&self, operator, LastRestart::Check)?;
        let result = Exploration { setup: &setup, scenario }.explore().await;
        setup.with_unused_ignores(result)
    }
}
