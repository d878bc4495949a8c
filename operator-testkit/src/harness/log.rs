//! The log of a harness's operators, which is kept in memory and apart from other tests' logs.

use std::{collections::VecDeque, io, sync::Arc};

use parking_lot::Mutex;
use tracing::{level_filters::LevelFilter, subscriber::DefaultGuard};
use tracing_subscriber::EnvFilter;

/// The log keeps this many lines, and drops the oldest.
const MAX_LINES: usize = 10_000;
const LINES_IN_AN_EXCERPT: usize = 40;

/// The newest lines of the log, oldest first. Clones share the same lines.
#[derive(Clone, Default)]
pub(super) struct Log(Arc<Mutex<VecDeque<String>>>);

impl Log {
    /// Collects what the calling thread logs, until the guard is dropped. Each operator has a
    /// thread of its own, which calls this method first.
    pub(super) fn capture_this_thread(self) -> DefaultGuard {
        let mut levels =
            EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
        // kube's client logs whole responses, which may hold a Secret.
        if let Ok(quiet) = "kube_client=off".parse() {
            levels = levels.add_directive(quiet);
        }
        let subscriber = tracing_subscriber::fmt()
            .with_env_filter(levels)
            .with_ansi(false)
            .with_target(false)
            .with_writer(move || self.clone());
        tracing::subscriber::set_default(subscriber.finish())
    }

    pub(super) fn text(&self) -> String {
        self.last_lines(MAX_LINES)
    }

    /// The end of the log under a heading, for the report of a failure.
    pub(super) fn excerpt(&self) -> String {
        format!("--- the end of the operator's log\n{}", self.last_lines(LINES_IN_AN_EXCERPT))
    }

    fn last_lines(&self, count: usize) -> String {
        let lines = self.0.lock();
        let skipped = lines.len().saturating_sub(count);
        lines.iter().skip(skipped).map(String::as_str).collect()
    }
}

/// The subscriber writes each line with a single call.
impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut lines = self.0.lock();
        if lines.len() >= MAX_LINES {
            lines.pop_front();
        }
        lines.push_back(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
