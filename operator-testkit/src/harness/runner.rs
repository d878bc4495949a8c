//! Runs an operator on a thread and a runtime of its own.
//!
//! The thread gives the operator its own log and clock. Shutting the runtime down drops all of the
//! operator's tasks at once, which is how a crash is simulated.

use std::{
    future::pending,
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::Duration,
};

use operator_runtime::{__private::ObservedOperator, Operator};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::sync::oneshot;

use super::log::Log;
use crate::{Error, FaultProxy, error::Doing, plane, until, until_within};

pub(super) const START_TIMEOUT: Duration = Duration::from_secs(60);

/// An operator from [`Harness::spawn`](crate::Harness::spawn).
///
/// Dropping this value ends the operator as kill -9 would. An operator that ends that way leaves
/// its Leases and its webhook configurations behind.
#[must_use = "the operator crashes when this is dropped"]
pub struct RunningOperator {
    /// Sending on this channel stops the operator gracefully.
    stop: Option<oneshot::Sender<()>>,
    /// Nothing is sent on this channel. Dropping the sender crashes the operator.
    keep_alive: Option<oneshot::Sender<()>>,
    thread: JoinHandle<Result<(), Error>>,
    status: OperatorStatus,
    /// The proxy that serves only this operator, in a crash test. It is kept here so that it closes
    /// together with the operator.
    _own_proxy: Option<FaultProxy>,
}

/// What an operator needs in order to start.
pub(super) struct Launch {
    pub(super) operator: Operator,
    /// The runtime's hooks for this start of the operator, which also run the operator.
    pub(super) observed: Arc<ObservedOperator>,
    pub(super) kubeconfig: Value,
    /// A proxy that serves only this operator, and closes when the operator ends.
    pub(super) own_proxy: Option<FaultProxy>,
    pub(super) log: Log,
}

/// How the test ends an operator.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// As on SIGTERM.
    Graceful,
    /// As on kill -9.
    Crash,
}

/// Tells whether an operator is running and ready. Only the operator's own future holds the
/// `ObservedOperator`, so the `Weak` can be upgraded exactly while the operator runs.
#[derive(Clone)]
pub(super) struct OperatorStatus(Weak<ObservedOperator>);

impl RunningOperator {
    pub(super) fn spawn(launch: Launch) -> Result<Self, Error> {
        let Launch { operator, observed, kubeconfig, own_proxy, log } = launch;
        // Only its owner can read a temporary file, which matters because a kubeconfig has a token.
        let file = NamedTempFile::new().doing("write a kubeconfig")?;
        std::fs::write(&file, kubeconfig.to_string()).doing("write a kubeconfig")?;

        let status = OperatorStatus(Arc::downgrade(&observed));
        let (stop, stop_receiver) = oneshot::channel();
        let (keep_alive, crashed) = oneshot::channel();
        let run_until_crashed = async move {
            let run = observed.run(operator, file.path().into(), until_sent(stop_receiver));
            tokio::select! {
                biased;
                _ = crashed => Ok(()),
                ended = run => ended.doing("run the operator"),
            }
        };
        let thread = thread::Builder::new().name("operator".into()).spawn(move || {
            let _capturing = log.capture_this_thread();
            let runtime = plane::runtime()?;
            let ended = runtime.block_on(run_until_crashed);
            runtime.shutdown_background();
            ended
        });
        Ok(Self {
            stop: Some(stop),
            keep_alive: Some(keep_alive),
            thread: thread.doing("start a thread")?,
            status,
            _own_proxy: own_proxy,
        })
    }

    /// Waits until the operator's watches are live.
    ///
    /// # Errors
    /// The operator's own error if it ends first, or the report of `/readyz` after a minute.
    pub async fn ready(self) -> Result<Self, Error> {
        let has_started = async || self.status.is_ready_or_ended().then_some(());
        let waited = until_within(START_TIMEOUT, "the operator to start", has_started).await;
        if let Err(timeout) = waited {
            return Err(Error::Other(format!("{timeout}: {}", self.status.why_not_ready())));
        }
        if self.is_running() {
            return Ok(self);
        }
        self.ended().await?;
        Err(Error::Other("the operator ended before it was ready".into()))
    }

    /// Whether the operator is still running.
    pub fn is_running(&self) -> bool {
        self.status.is_running()
    }

    /// Stops the operator as SIGTERM would.
    ///
    /// # Errors
    /// As [`ended`](Self::ended).
    pub async fn stop(self) -> Result<(), Error> {
        self.end(Ending::Graceful).await
    }

    /// Waits until the operator ends by itself, as it does when it cannot start or gives up on a
    /// watch.
    ///
    /// # Errors
    /// The error that the operator ended with, or that it still runs after a minute.
    pub async fn ended(self) -> Result<(), Error> {
        until("the operator to end", async || self.thread.is_finished().then_some(())).await?;
        self.thread.join().unwrap_or_else(|_| Err(Error::Other("the operator panicked".into())))
    }

    pub(super) async fn end(mut self, ending: Ending) -> Result<(), Error> {
        match ending {
            Ending::Crash => self.keep_alive = None,
            Ending::Graceful => {
                if let Some(stop) = self.stop.take() {
                    // This fails if the operator has ended already, and `ended` then says why.
                    let _ = stop.send(());
                }
            }
        }
        self.ended().await
    }

    pub(super) fn status(&self) -> OperatorStatus {
        self.status.clone()
    }
}

impl OperatorStatus {
    pub(super) fn is_running(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub(super) fn is_ready_or_ended(&self) -> bool {
        self.0.upgrade().is_none_or(|operator| operator.readiness().is_ok())
    }

    pub(super) fn why_not_ready(&self) -> String {
        match self.0.upgrade().map(|operator| operator.readiness()) {
            Some(Ok(())) => "it has only just become ready".into(),
            Some(Err(report)) => report,
            None => "it has ended".into(),
        }
    }
}

/// Waits for the signal to stop gracefully. If the sender is dropped instead, the test has dropped
/// the [`RunningOperator`], which means a crash. No graceful stop may begin then, so this function
/// never returns.
async fn until_sent(receiver: oneshot::Receiver<()>) {
    if receiver.await.is_err() {
        pending().await
    }
}
