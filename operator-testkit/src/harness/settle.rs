//! Waits until the operator has nothing left to do, and moves its clock.
//!
//! The operator runs in the test's process, so the harness's `observer` can read its queues, and
//! compare its objects with those that the API server lists. No wait here is for a fixed time.

use std::time::{Duration, Instant};

use operator_runtime::__private::{PendingWork, WaitFor};

use super::Harness;
use crate::{Error, until_within};

/// How many of the busy objects the error of a timeout shows.
const OBJECTS_SHOWN: usize = 3;

impl Harness {
    /// Waits until the operator has seen every change and has nothing to do.
    ///
    /// A handler that is being retried counts as something to do. A handler does not count if it
    /// has failed for good (is parked), has returned `Waiting`, or is due only later.
    ///
    /// # Errors
    /// When the time is up. The text shows the objects, their records and the end of the operator's
    /// log.
    pub async fn settle(&self) -> Result<(), Error> {
        self.until_idle(WaitFor::DueWorkAndRetries).await
    }

    /// Moves the operator's clock forward, and waits for the work that is then due. It first waits
    /// for the work that is due now. The clock stays ahead through restarts.
    ///
    /// Timers, back-offs, requeues, `deadline`, `debounce`, `Stop::sleep` and the
    /// [workloads](crate::Workloads) follow that clock. `timeout`, `rate`, the API server and a
    /// handler's own sleeps do not. A timer that is due many times over runs once. A daemon or a
    /// source is woken, but not waited for. A wait that begins after the move is not shortened by
    /// the move.
    ///
    /// # Errors
    /// As [`settle`](Self::settle), except that a handler may be failing.
    pub async fn advance(&self, by: Duration) -> Result<(), Error> {
        self.finish_due_work().await?;
        self.observer.advance(by);
        self.workloads.advance_clock(by);
        self.finish_due_work().await
    }

    /// Waits for the work that is due now. A test may move the clock while the operator is stopped,
    /// and then only the workloads have work.
    async fn finish_due_work(&self) -> Result<(), Error> {
        if self.is_running() {
            self.until_idle(WaitFor::DueWork).await?;
        } else if self.running_workloads.is_some() {
            self.workloads.step().await?;
        }
        Ok(())
    }

    /// Waits until none of the work that `wait_for` names is pending. Fails if no operator runs.
    pub(super) async fn until_idle(&self, wait_for: WaitFor) -> Result<(), Error> {
        let began = Instant::now();
        let mut pending = Vec::new();
        let waited = until_within(self.patience, "the operator to settle", async || {
            // `pending_work` lists every watched resource, which is wasted while the operator is
            // visibly busy. In the second half of the wait it runs anyway, so that a timeout can
            // name the busy objects.
            if self.observer.is_working() && began.elapsed() < self.patience / 2 {
                return None;
            }
            pending = self.pending_work(wait_for).await;
            (pending.is_empty() || !self.is_running()).then_some(())
        })
        .await;
        self.check_always().await?;
        match waited {
            Ok(()) if self.is_running() => Ok(()),
            Ok(()) => Err(self.failure("the operator is not running", &[])),
            Err(timeout) => Err(self.explain_timeout(&timeout, pending)),
        }
    }

    /// What the operator and the stand-in for the workload controllers still have to do.
    async fn pending_work(&self, wait_for: WaitFor) -> Vec<PendingWork> {
        let workload_changes = self.workloads.changes();
        let phase = self.phase();
        let pending = self.observer.pending_work(self.admin.clone(), wait_for).await;

        // In a crash test (`explore`), the operator may have been crashed or restarted during the
        // check. An empty result would then prove nothing.
        if !phase.is_up() || phase != self.phase() {
            return vec![PendingWork::new("the operator is being restarted")];
        }
        let pending = pending.unwrap_or_else(|error| vec![PendingWork::new(error.to_string())]);
        // Workloads matter only if the operator is idle, and the test lets them become ready.
        if !pending.is_empty() || self.running_workloads.is_none() {
            return pending;
        }

        // The operator is idle, but a workload that becomes ready would wake it.
        if let Err(error) = self.workloads.step().await {
            return vec![PendingWork::new(format!("a workload cannot advance: {error}"))];
        }
        if self.workloads.changes() != workload_changes {
            return vec![PendingWork::new("workloads are still changing")];
        }
        Vec::new()
    }

    fn explain_timeout(&self, timeout: &Error, mut pending: Vec<PendingWork>) -> Error {
        pending.truncate(OBJECTS_SHOWN);
        let reasons: Vec<_> = pending.iter().map(|work| work.reason.as_str()).collect();
        let mut text = format!("{timeout}: {}", reasons.join("; "));

        let calls = self.calls();
        let last_error = calls.iter().rev().find_map(|call| Some((call, call.error.as_ref()?)));
        if let Some((call, error)) = last_error {
            text += &format!("; the last error was of {}: {error}", call.handler);
        }

        let objects: Vec<_> = pending.into_iter().filter_map(|work| work.object).collect();
        self.failure(text, &objects)
    }
}
