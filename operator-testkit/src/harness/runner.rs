//! An operator on a thread of its own, so that it has its own log and can be made to crash.

use std::{collections::VecDeque, io, sync::Arc, thread::JoinHandle};

use kube::Client;
use operator_runtime::Operator;
use parking_lot::Mutex;

use tokio::sync::oneshot;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::{Error, error::Doing, plane, until};

const LINES_KEPT: usize = 10_000;

#[derive(Clone, Default)]
pub(super) struct Log(Arc<Mutex<VecDeque<String>>>);

impl Log {
    pub(super) fn last(&self, count: usize) -> String {
        let lines = self.0.lock();
        lines.iter().skip(lines.len().saturating_sub(count)).map(String::as_str).collect()
    }
}

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut lines = self.0.lock();
        if lines.len() >= LINES_KEPT {
            lines.pop_front();
        }
        lines.push_back(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it simulates a crash.
pub(super) struct Runner {
    stop: Option<oneshot::Sender<()>>,
    alive: Option<oneshot::Sender<()>>,
    thread: JoinHandle<Result<(), Error>>,
}

impl Runner {
    /// `connect` is called on the new thread, since a client belongs to one runtime.
    pub(super) fn spawn(
        operator: Operator,
        connect: impl FnOnce() -> Result<Client, Error> + Send + 'static,
        log: Log,
    ) -> Result<Self, Error> {
        let ((stop, stopped), (alive, crashed)) = (oneshot::channel(), oneshot::channel());
        let run = async move {
            let stopped = async {
                if stopped.await.is_err() {
                    std::future::pending().await
                }
            };
            tokio::select! {
                biased;
                _ = crashed => Ok(()),
                ended = operator.run(connect()?, stopped) => ended.doing("run the operator"),
            }
        };
        let thread = std::thread::Builder::new().name("operator".into()).spawn(move || {
            let mut levels = EnvFilter::builder()
                .with_default_directive(LevelFilter::INFO.into())
                .from_env_lossy();
            // kube's client logs whole responses.
            if let Ok(quiet) = "kube_client=off".parse() {
                levels = levels.add_directive(quiet);
            }
            let lines = tracing_subscriber::fmt()
                .with_env_filter(levels)
                .with_ansi(false)
                .with_target(false);
            let _subscribed =
                tracing::subscriber::set_default(lines.with_writer(move || log.clone()).finish());
            let runtime = plane::runtime()?;
            let ended = runtime.block_on(run);
            runtime.shutdown_background();
            ended
        });
        Ok(Self { stop: Some(stop), alive: Some(alive), thread: thread.doing("start a thread")? })
    }

    pub(super) fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    pub(super) async fn end(mut self, gracefully: bool) -> Result<(), Error> {
        if !gracefully {
            self.alive = None;
        } else if let Some(stop) = self.stop.take() {
            let _ = stop.send(());
        }
        until("the operator to end", async || self.has_ended().then_some(())).await?;
        self.thread.join().unwrap_or_else(|_| Err(Error::Other("the operator panicked".into())))
    }
}
