//! Repeats a request that start-up cannot do without, until it succeeds or fails for good. Examples
//! are the check of the credentials and the installation of CRDs.

use crate::{backoff::Backoff, failure::Failure};

/// Work that [`retry`] repeats.
pub trait Retried {
    /// The result of an attempt that succeeds.
    type Output;

    /// Makes one attempt.
    fn attempt(&mut self) -> impl Future<Output = Result<Self::Output, Failure>> + Send;

    /// Whether to stop after this failure. It is asked once for each failed attempt.
    fn gives_up(&mut self, failure: &Failure) -> bool;

    /// Tells the user of a failure after which another attempt follows.
    fn report_retry(&mut self, failure: Failure);
}

/// Makes attempts, with [`Backoff::CONNECTION`] between them. The error is the failure at which
/// `work` gave up.
pub async fn retry<W: Retried>(mut work: W) -> Result<W::Output, Failure> {
    let mut failures: u32 = 0;
    loop {
        let failure = match work.attempt().await {
            Ok(output) => return Ok(output),
            Err(failure) => failure,
        };
        if work.gives_up(&failure) {
            return Err(failure);
        }
        work.report_retry(failure);
        failures = failures.saturating_add(1);
        tokio::time::sleep(Backoff::CONNECTION.delay(failures, fastrand::u64(..))).await;
    }
}
