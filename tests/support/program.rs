//! Runs an operator's binary, for a test of its command line, its signals or its crash.

use std::{
    ops::{Deref, DerefMut},
    path::Path,
    process::Command,
    sync::atomic::{AtomicU16, Ordering},
};

use operator_testkit::Process;
use tempfile::NamedTempFile;

use crate::{logs, until_none_left};

const LINES_SHOWN: usize = 40;

/// An operator in a process of its own.
pub struct Program {
    process: Process,
    _log: NamedTempFile,
}

impl Program {
    /// A command that finds no cluster but the one that a test gives it.
    pub fn command(executable: impl AsRef<Path>) -> Command {
        let mut command = Command::new(executable.as_ref());
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", "/nonexistent")
            .env("OPERATOR_HEALTH_ADDR", "127.0.0.1:0");
        command
    }

    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self { process: Process::spawn(command, &log).unwrap(), _log: log }
    }

    /// Spawns it, and waits until its watches are live.
    pub async fn start(command: &mut Command) -> Self {
        let program = Self::spawn(command);
        program.until_health("/readyz", 200, "").await;
        program
    }

    /// Runs it to a failure, and returns its output.
    pub async fn failure(command: &mut Command) -> String {
        let mut program = Self::spawn(command);
        assert!(matches!(program.exited().await.unwrap().code(), Some(1 | 2)));
        program.log()
    }

    pub async fn stop(&mut self) {
        self.terminate();
        assert!(self.exited().await.unwrap().success());
    }

    pub async fn until_logged(&self, text: &str) -> String {
        logs::until_logged(|| self.log(), text).await
    }

    pub async fn until_health(&self, path: &str, code: u16, text: &str) -> String {
        logs::until_health(|| self.log(), path, code, text).await
    }

    /// Waits until no object of `resource` is queued or being handled. A scrape is no snapshot, so
    /// two scrapes in a row must say so.
    pub async fn until_idle(&self, resource: &str) {
        let waited = until_none_left("the operator to be idle", async || {
            let first = self.busy_objects(resource).await.unwrap_or(usize::MAX);
            if first > 0 {
                return first;
            }
            self.busy_objects(resource).await.unwrap_or(usize::MAX)
        });
        waited.await.unwrap();
    }

    /// How many objects are queued or being handled, or `None` if `/metrics` does not say yet.
    async fn busy_objects(&self, resource: &str) -> Option<usize> {
        let (_, metrics) = logs::ask_health(&self.log(), "/metrics").await?;
        let mut busy = 0;
        for gauge in ["queue_depth", "running_objects"] {
            let series = format!("operator_{gauge}{{resource=\"{resource}\"}} ");
            let value = metrics.lines().find_map(|line| line.strip_prefix(&series))?;
            busy += value.parse::<f64>().unwrap() as usize;
        }
        Some(busy)
    }

    pub fn complaints(&self) -> Vec<String> {
        logs::complaints(&self.log())
    }
}

impl Deref for Program {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Program {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let last_lines = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
            println!("--- the end of the program's log\n{}", last_lines.join("\n"));
        }
    }
}

/// A loopback address to give to a server. It is below the ports that the kernel and the testkit
/// hand out.
pub fn free_address() -> std::net::SocketAddr {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    // Test binaries that run at the same time begin at different ports.
    let first_port = 10_000 + (std::process::id() % 40) as u16 * 100;
    loop {
        let address = ([127, 0, 0, 1], first_port + NEXT.fetch_add(1, Ordering::SeqCst)).into();
        if std::net::TcpListener::bind(address).is_ok() {
            return address;
        }
    }
}
