//! What a process has cost, as the kernel counts it.

use std::{fs, time::Duration};

use anyhow::{Context, Result, bail};
use operator_testkit::Process;

const QUIET_FOR: Duration = Duration::from_millis(1500);
/// Of one core.
const QUIET_BELOW: f64 = 0.02;

/// Seconds and MiB.
#[derive(Clone, Copy)]
pub struct Cost {
    pub cpu: f64,
    pub peak: f64,
}

impl Cost {
    pub fn of(process: &Process) -> Result<Self> {
        Ok(Self { cpu: cpu(process)?, peak: peak_memory(process)? })
    }
}

/// User and system time together, in seconds.
pub fn cpu(process: &Process) -> Result<f64> {
    let of_thread = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    };
    let of_live_threads: f64 =
        fs::read_dir(format!("/proc/{}/task", process.id()))?.flatten().filter_map(of_thread).sum();
    // In hundredths, but it includes the threads that have ended.
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id()))?;
    let ticks: f64 = stat
        .rsplit(") ")
        .next()
        .unwrap_or_default()
        .split(' ')
        .skip(11)
        .take(2)
        .filter_map(|ticks| ticks.parse::<f64>().ok())
        .sum();
    Ok((of_live_threads / 1e9).max(ticks / 100.0))
}

/// The most that it has had resident, in MiB.
pub fn peak_memory(process: &Process) -> Result<f64> {
    Ok(field(&format!("/proc/{}/status", process.id()), "VmHWM")
        .context("it has ended")?
        .trim_end_matches(" kB")
        .parse::<f64>()?
        / 1024.0)
}

pub async fn until_quiet(process: &Process) -> Result<()> {
    for _ in 0..1000 {
        let before = cpu(process)?;
        tokio::time::sleep(QUIET_FOR).await;
        if cpu(process)? - before < QUIET_BELOW * QUIET_FOR.as_secs_f64() {
            return Ok(());
        }
    }
    bail!("it never comes to rest")
}

pub fn machine() -> String {
    let model =
        field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
    let memory = field("/proc/meminfo", "MemTotal")
        .and_then(|size| size.trim_end_matches(" kB").parse::<f64>().ok())
        .unwrap_or_default();
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    format!(
        "Hardware: {cores} cores ({model}) and {:.0} GiB, shared by etcd, kube-apiserver and the \
         contender.",
        memory / f64::from(1 << 20)
    )
}

fn field(file: &str, name: &str) -> Option<String> {
    Some(
        fs::read_to_string(file)
            .ok()?
            .lines()
            .find(|line| line.starts_with(name))?
            .split_once(':')?
            .1
            .trim()
            .into(),
    )
}
