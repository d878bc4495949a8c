//! Reads from /proc the CPU time and memory that a measured operator has used, and the hardware
//! that the benchmark runs on.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use operator_testkit::Process;

/// A process is idle if it uses less than [`IDLE_SHARE`] of one core for this long.
const IDLE_PERIOD: Duration = Duration::from_millis(1500);
const IDLE_SHARE: f64 = 0.02;
/// [`until_idle`] gives up after this many periods in which the process was busy.
const MAX_IDLE_CHECKS: usize = 1000;
/// Linux's `USER_HZ`, the unit of the CPU times in /proc/PID/stat.
const CLOCK_TICKS_PER_SECOND: f64 = 100.0;

/// What a process has used since its start.
#[derive(Clone, Copy)]
pub struct Cost {
    /// User and system time together.
    pub cpu_seconds: f64,
    /// The most memory that has been resident.
    pub peak_mib: f64,
}

impl Cost {
    pub fn of(process: &Process) -> Result<Self> {
        Ok(Self { cpu_seconds: cpu_seconds(process)?, peak_mib: peak_mib(process)? })
    }
}

/// The kernel has two counts of CPU time, and each can be too low, so the higher count is taken.
/// `schedstat` is in nanoseconds, but lacks the threads that have ended. `stat` has those threads,
/// but is rounded down to clock ticks.
fn cpu_seconds(process: &Process) -> Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in fs::read_dir(format!("/proc/{}/task", process.id()))?.flatten() {
        // A thread may end between the listing and the reading.
        if let Some(of_thread) = thread_nanoseconds(&thread.path()) {
            nanoseconds += of_thread;
        }
    }
    Ok((nanoseconds / 1e9).max(cpu_clock_ticks(process)? / CLOCK_TICKS_PER_SECOND))
}

/// The CPU time of one thread, which is the first field of its `schedstat`.
fn thread_nanoseconds(thread: &Path) -> Option<f64> {
    let schedstat = fs::read_to_string(thread.join("schedstat")).ok()?;
    schedstat.split(' ').next()?.parse().ok()
}

fn cpu_clock_ticks(process: &Process) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id()))?;
    // The program's name is in parentheses and may have spaces. `utime` and `stime` are the 12th
    // and 13th fields after it.
    let (_, after_name) = stat.rsplit_once(") ").context("/proc/PID/stat has no name")?;
    let mut fields = after_name.split(' ').skip(11);
    let user: f64 = fields.next().context("/proc/PID/stat has no utime")?.parse()?;
    let system: f64 = fields.next().context("/proc/PID/stat has no stime")?.parse()?;
    Ok(user + system)
}

/// The most memory that has been resident, which Linux calls the high-water mark (`VmHWM`). It
/// cannot be read once the process has ended.
pub fn peak_mib(process: &Process) -> Result<f64> {
    Ok(field_in_kib(&format!("/proc/{}/status", process.id()), "VmHWM")? / 1024.0)
}

pub async fn until_idle(process: &Process) -> Result<()> {
    for _ in 0..MAX_IDLE_CHECKS {
        let before = cpu_seconds(process)?;
        tokio::time::sleep(IDLE_PERIOD).await;
        if cpu_seconds(process)? - before < IDLE_SHARE * IDLE_PERIOD.as_secs_f64() {
            return Ok(());
        }
    }
    bail!("the contender never gets idle")
}

/// A sentence on the hardware, to go with the figures.
pub fn machine() -> Result<String> {
    // On Arm, /proc/cpuinfo names no model.
    let model =
        field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
    let gib = field_in_kib("/proc/meminfo", "MemTotal")? / (1024.0 * 1024.0);
    let cores = std::thread::available_parallelism()?;
    Ok(format!(
        "Hardware: {cores} cores ({model}) and {gib:.0} GiB, shared by etcd, kube-apiserver and \
         the contender."
    ))
}

/// The value in the line `NAME: VALUE` of a file.
fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let line = text.lines().find(|line| line.starts_with(name))?;
    let (_, value) = line.split_once(':')?;
    Some(value.trim().to_owned())
}

fn field_in_kib(file: &str, name: &str) -> Result<f64> {
    let value = field(file, name).with_context(|| format!("cannot read {name} from {file}"))?;
    Ok(value.trim_end_matches(" kB").parse()?)
}
