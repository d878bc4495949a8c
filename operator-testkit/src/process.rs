//! Child processes that cannot outlive this one, however it ends.

use std::{
    ffi::OsStr,
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Error, error::Doing, until};

/// A shell that reads from a pipe, and runs a cleanup command if the pipe closes without a newline.
/// No destructor runs after Ctrl-C, an abort or kill -9, but the kernel still closes the pipe.
pub(crate) struct Watchdog(Child);

impl Watchdog {
    pub(crate) fn new(script: &str, argument: impl AsRef<OsStr>) -> Result<Self, Error> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("read -r _ || {{ {script}; }}"), "watchdog"]).arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        shell.spawn().map(Self).doing("start /bin/sh")
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // A newline cancels the cleanup command. The write fails only if the shell has already
        // exited.
        let _ = self.0.stdin.take().map(|mut pipe| pipe.write_all(b"\n"));
        let _ = self.0.wait();
    }
}

/// A program that is killed when this value is dropped or this process ends.
pub struct Process {
    child: Child,
    log: PathBuf,
    watchdog: Option<Watchdog>,
}

impl Process {
    /// Starts `command` with its output appended to the file `log`.
    ///
    /// # Errors
    /// If it cannot be started.
    pub fn spawn(command: &mut Command, log: impl AsRef<Path>) -> Result<Self, Error> {
        let log = log.as_ref().to_owned();
        let open = || {
            File::options()
                .create(true)
                .append(true)
                .open(&log)
                .doing(format_args!("open {}", log.display()))
        };
        let child =
            command.stdin(Stdio::null()).stdout(open()?).stderr(open()?).process_group(0).spawn();
        let child = child.doing(format_args!("start {}", command.get_program().display()))?;
        let mut process = Self { child, log, watchdog: None };
        process.watchdog = Some(Watchdog::new("kill -9 \"$1\"", process.id().to_string())?);
        Ok(process)
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its output so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into()
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok().flatten();
        // Cancel the watchdog after exit, since the PID may be reused.
        self.watchdog.take_if(|_| status.is_some());
        status
    }

    /// Waits up to a minute for it to end.
    ///
    /// # Errors
    /// If it does not.
    pub async fn exited(&mut self) -> Result<ExitStatus, Error> {
        until("the process to end", async || self.status()).await
    }

    /// Sends SIGTERM.
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
    }

    /// Sends SIGINT, as Ctrl-C does.
    pub fn interrupt(&mut self) {
        self.signal(Signal::INT);
    }

    /// Sends SIGSTOP: it stands still, as on a paused machine, until [`thaw`](Self::thaw).
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    /// Sends SIGCONT.
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Sends SIGKILL, and waits until it has ended.
    pub fn kill(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.watchdog = None;
    }

    fn signal(&mut self, signal: Signal) {
        if self.status().is_none() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    pub(crate) fn last_lines(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
