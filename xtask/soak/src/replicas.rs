//! The processes of the operator under test. Each reaches the API server through a proxy of its
//! own.
//!
//! As in a Deployment, a process that has ended is replaced. Each end and each freeze is noted,
//! since the judge excuses some repeats after them.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use operator_testkit::{ControlPlane, Fault, FaultProxy, Injected, Process, User};
use serde_json::{Value, json};

use super::{journal::Release, subject};

pub const COUNT: usize = 3;
const LATENCY: Duration = Duration::from_millis(30);

// What the runtime logs when a replica gains or gives up a Lease.
const TOOK_LEASE: &str = "took the Lease";
const LOST_LEASE: &str = "lost the Lease";
const HANDING_OVER_LEASE: &str = "handing over the Lease";

/// A process ended, gave up a Lease, or was frozen. It may then have left a record unwritten.
#[derive(Clone)]
pub struct Interruption {
    pub process: u32,
    pub time: SystemTime,
    /// Only a freeze has this. The whole span of a freeze counts, and not only its start: under
    /// load, a thread can run on for a while after the signal was sent.
    pub thawed: Option<SystemTime>,
}

impl Interruption {
    pub fn is_freeze(&self) -> bool {
        self.thawed.is_some()
    }

    /// Whether it happened to `process` at some time from `from` to `to`.
    pub fn hit(&self, process: u32, from: SystemTime, to: SystemTime) -> bool {
        let end = self.thawed.unwrap_or(self.time);
        self.process == process && self.time <= to && end >= from
    }
}

struct Replica {
    process: Process,
    proxy: FaultProxy,
    latency: Injected,
    /// Starts the process that replaces this one.
    command: Command,
}

pub struct Replicas<'a> {
    plane: &'a ControlPlane,
    replicas: Vec<Replica>,
    /// The log of each process that has ever run, by its process ID.
    logs: BTreeMap<u32, PathBuf>,
    ends_and_freezes: Vec<Interruption>,
    /// How many processes ended by themselves, or failed when they were asked to stop.
    pub crashes: usize,
}

impl<'a> Replicas<'a> {
    /// The replicas log in as `user`, with the token in `token_file`.
    pub async fn start(
        plane: &'a ControlPlane,
        user: &User,
        token_file: &Path,
        settings: &subject::Settings,
    ) -> Result<Self> {
        let mut replicas = Self {
            plane,
            replicas: Vec::new(),
            logs: BTreeMap::new(),
            ends_and_freezes: Vec::new(),
            crashes: 0,
        };
        for _ in 0..COUNT {
            let proxy = FaultProxy::start(plane).await?;
            let kubeconfig = proxy.kubeconfig(user)?;
            use_token_file(&kubeconfig, token_file)?;
            let mut command = settings.command()?;
            command.env("KUBECONFIG", kubeconfig);
            let process = spawn(&mut command, plane, &mut replicas.logs)?;
            let latency = proxy.inject(Fault::latency(LATENCY));
            replicas.replicas.push(Replica { process, proxy, latency, command });
        }
        Ok(replicas)
    }

    pub fn proxy(&self, index: usize) -> &FaultProxy {
        &self.replicas[index].proxy
    }

    pub fn holds_a_lease(&self, index: usize) -> bool {
        let log = self.replicas[index].process.log();
        let given_up = log.matches(LOST_LEASE).count() + log.matches(HANDING_OVER_LEASE).count();
        log.matches(TOOK_LEASE).count() > given_up
    }

    /// Replaces each process that has ended by itself.
    pub fn replace_crashed(&mut self) -> Result<()> {
        for index in 0..COUNT {
            if self.replicas[index].process.status().is_some() {
                self.crashes += 1;
                self.replace(index)?;
            }
        }
        Ok(())
    }

    /// Sends SIGKILL, and starts a new process.
    pub fn kill(&mut self, index: usize) -> Result<()> {
        self.replicas[index].process.kill();
        self.replace(index)
    }

    /// Sends SIGTERM, waits for the process to end, and starts a new one.
    pub async fn restart(&mut self, index: usize) -> Result<()> {
        let process = &mut self.replicas[index].process;
        process.terminate();
        if !process.exited().await?.success() {
            self.crashes += 1;
        }
        self.replace(index)
    }

    pub async fn restart_as(&mut self, index: usize, release: Release) -> Result<()> {
        let command = &mut self.replicas[index].command;
        match release {
            Release::First => command.env_remove(subject::NEXT_RELEASE),
            Release::Next => command.env(subject::NEXT_RELEASE, "1"),
        };
        self.restart(index).await
    }

    pub async fn freeze(&mut self, index: usize, duration: Duration) {
        let process = &mut self.replicas[index].process;
        let time = SystemTime::now();
        process.freeze();
        tokio::time::sleep(duration).await;
        let thawed = Some(SystemTime::now());
        self.ends_and_freezes.push(Interruption { process: process.id(), time, thawed });
        process.thaw();
    }

    /// Notes that a process has ended, and starts its successor, as a kubelet would.
    fn replace(&mut self, index: usize) -> Result<()> {
        let replica = &mut self.replicas[index];
        let process = replica.process.id();
        self.ends_and_freezes.push(Interruption { process, time: SystemTime::now(), thawed: None });
        replica.process = spawn(&mut replica.command, self.plane, &mut self.logs)?;
        Ok(())
    }

    /// The ends and freezes so far, and each time that a process logged that it gave up a Lease.
    pub fn interruptions(&self) -> Result<Vec<Interruption>> {
        let mut interruptions = self.ends_and_freezes.clone();
        for (&process, log) in &self.logs {
            for line in read_log(log)?.lines() {
                if (line.contains(LOST_LEASE) || line.contains(HANDING_OVER_LEASE))
                    && let Some((timestamp, _)) = line.split_once(' ')
                    && let Ok(time) = humantime::parse_rfc3339(timestamp)
                {
                    interruptions.push(Interruption { process, time, thawed: None });
                }
            }
        }
        Ok(interruptions)
    }

    pub fn any_has_panicked(&self) -> Result<bool> {
        for log in self.logs.values() {
            if read_log(log)?.contains("panicked") {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// How many requests the proxies have delayed.
    pub fn delayed_requests(&self) -> usize {
        self.replicas.iter().map(|replica| replica.latency.hits()).sum()
    }

    /// Each copy is named by its process ID, which the journal's lines have too.
    pub fn copy_logs_to(&self, folder: &Path) -> Result<()> {
        for (process, log) in &self.logs {
            fs::copy(log, folder.join(format!("{process}.log")))?;
        }
        Ok(())
    }
}

/// Replaces the credentials in a kubeconfig, so that the token can change while a replica runs.
fn use_token_file(kubeconfig: &Path, token_file: &Path) -> Result<()> {
    let mut config: Value = serde_json::from_slice(&fs::read(kubeconfig)?)?;
    config["users"][0]["user"] = json!({"tokenFile": token_file});
    Ok(fs::write(kubeconfig, config.to_string())?)
}

/// Starts a process with a new log, and adds that log to `logs`.
fn spawn(
    command: &mut Command,
    plane: &ControlPlane,
    logs: &mut BTreeMap<u32, PathBuf>,
) -> Result<Process> {
    let log = plane.kubeconfig().with_file_name(format!("replica-{}.log", logs.len()));
    let process = Process::spawn(command, &log)?;
    logs.insert(process.id(), log);
    Ok(process)
}

fn read_log(log: &Path) -> Result<String> {
    let bytes = fs::read(log).with_context(|| format!("cannot read {}", log.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
