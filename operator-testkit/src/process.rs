//! Runs programs that cannot outlive the test's process, however that process ends.
//!
//! A test that is interrupted must not leave etcd and kube-apiserver running. Usually `Drop` kills
//! a program. Where no destructor runs, the program's [`Watchdog`] kills it.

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

/// How many lines of a program's output an error shows.
const LINES_IN_AN_ERROR: usize = 10;

/// Runs a clean-up command if the test's process ends without dropping this value.
///
/// The watchdog is a shell that waits to read a line from a pipe. `Drop` sends that line, and the
/// shell exits. After Ctrl-C, an abort or kill -9 no destructor runs, but the kernel closes the
/// pipe. The shell's `read` then fails, and the shell runs the command.
pub(crate) struct Watchdog(Child);

impl Watchdog {
    /// Starts the watchdog's shell. `script` is the clean-up command, in which `$1` is `argument`.
    pub(crate) fn new(script: &str, argument: impl AsRef<OsStr>) -> Result<Self, Error> {
        let mut shell = Command::new("/bin/sh");
        // The word after the script becomes `$0`.
        shell.args(["-c", &format!("read -r _ || {{ {script}; }}"), "watchdog"]).arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a process group of its own, the shell does not get the Ctrl-C that ends the test.
        shell.process_group(0);
        shell.spawn().map(Self).doing("start /bin/sh")
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some(mut pipe) = self.0.stdin.take() {
            // The line cancels the clean-up. The write fails only if the shell has already exited.
            let _ = pipe.write_all(b"\n");
        }
        let _ = self.0.wait();
    }
}

/// A program that is killed when this value is dropped or the test's process ends.
pub struct Process {
    child: Child,
    /// The file that has the program's standard output and standard error.
    log: PathBuf,
    /// Kills the program if the test's process dies. `None` once the program has ended, because its
    /// process id may then go to another process, which the watchdog must not kill.
    watchdog: Option<Watchdog>,
}

impl Process {
    /// Starts `command` with its output appended to the file `log`.
    ///
    /// # Errors
    /// If the program cannot be started.
    pub fn spawn(command: &mut Command, log: impl AsRef<Path>) -> Result<Self, Error> {
        let log = log.as_ref().to_owned();
        command.stdin(Stdio::null()).stdout(open_log(&log)?).stderr(open_log(&log)?);
        // In a process group of its own, the program gets only the signals that the test sends.
        let spawned = command.process_group(0).spawn();
        let child = spawned.doing(format_args!("start {}", command.get_program().display()))?;
        // The `Process` is made first, so that it kills the program if the watchdog cannot start.
        let mut process = Self { child, log, watchdog: None };
        process.watchdog = Some(Watchdog::new("kill -9 \"$1\"", process.id().to_string())?);
        Ok(process)
    }

    /// The program's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The program's output so far.
    pub fn log(&self) -> String {
        // A log that has been removed, as with its temporary folder, counts as empty.
        let bytes = std::fs::read(&self.log).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into()
    }

    /// How the program ended, or `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok().flatten();
        if status.is_some() {
            self.watchdog = None;
        }
        status
    }

    /// Waits up to a minute for the program to end.
    ///
    /// # Errors
    /// If the program still runs after that.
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

    /// Sends SIGSTOP. The program stands still, as on a paused machine, until [`thaw`](Self::thaw).
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    /// Sends SIGCONT.
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Sends SIGKILL, and waits until the program has ended.
    pub fn kill(&mut self) {
        // Both fail only if the program has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.watchdog = None;
    }

    /// Sends `signal`, unless the program has ended: its process id may have been reused by then.
    fn signal(&mut self, signal: Signal) {
        if self.status().is_none() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    /// The end of the program's output, for an error message.
    pub(crate) fn last_lines(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LINES_IN_AN_ERROR)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn open_log(path: &Path) -> Result<File, Error> {
    let file = File::options().create(true).append(true).open(path);
    file.doing(format_args!("open {}", path.display()))
}
