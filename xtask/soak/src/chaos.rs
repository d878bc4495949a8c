//! The replicas, and all that is done to them.

use std::{
    collections::BTreeMap,
    fs,
    ops::Range,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use operator_testkit::{ControlPlane, Fault, FaultProxy, Injected, Process, User};
use serde_json::{Value, json};
use tokio::time::sleep;
use xtask::cargo;

use super::subject;

const REPLICAS: usize = 3;
const SERVER_RESTARTS: &str = "server restarts";
const RELEASES: &str = "releases and rollbacks";
const LATENCY: Duration = Duration::from_millis(30);
/// How long after its end an outage still holds writes up: a back-off, or the time to notice a dead
/// connection.
const RECOVERY: Duration = Duration::from_secs(3);
const FAULTS: [&str; 9] = [
    RELEASES,
    "kills",
    "freezes",
    "rolling restarts",
    SERVER_RESTARTS,
    "RBAC revocations",
    "expired tokens",
    "stalls",
    "dead connections",
];

/// A moment at which a process lost what it knew, or stood still.
#[derive(Clone)]
pub struct Break {
    pub process: u32,
    pub time: SystemTime,
    /// For a freeze, when it ended. Under load, a thread can run on for a while after the signal
    /// was sent.
    pub thawed: Option<SystemTime>,
}

struct Replica {
    process: Process,
    proxy: FaultProxy,
    latency: Injected,
    command: Command,
}

pub struct Chaos<'a> {
    plane: &'a ControlPlane,
    user: User,
    rng: fastrand::Rng,
    replicas: Vec<Replica>,
    /// The log of each process that there has been.
    logs: BTreeMap<u32, PathBuf>,
    breaks: Vec<Break>,
    /// When handlers could run, and their records not be stored.
    pub outages: Vec<Range<SystemTime>>,
    pub unasked_ends: usize,
    tokens: usize,
    done: BTreeMap<&'static str, usize>,
}

impl<'a> Chaos<'a> {
    pub async fn start(
        plane: &'a ControlPlane,
        seed: u64,
        journal: &Path,
        election: Option<&str>,
        broken: bool,
    ) -> Result<Self> {
        fs::write(journal, "")?;
        let (user, rng) = (plane.user("soak").await?, fastrand::Rng::with_seed(!seed));
        let (replicas, logs, breaks, outages, tokens, done) = Default::default();
        let mut chaos = Self {
            plane,
            user,
            rng,
            replicas,
            logs,
            breaks,
            outages,
            unasked_ends: 0,
            tokens,
            done,
        };
        chaos.renew_token().await?;
        for _ in 0..REPLICAS {
            let proxy = FaultProxy::start(plane).await?;
            let kubeconfig = proxy.kubeconfig(&chaos.user)?;
            let mut config: Value = serde_json::from_slice(&fs::read(&kubeconfig)?)?;
            config["users"][0]["user"] = json!({"tokenFile": chaos.file("token")});
            fs::write(&kubeconfig, config.to_string())?;
            let mut command = Command::new(std::env::current_exe()?);
            command
                .env_clear()
                .env(subject::JOURNAL, journal)
                .envs(broken.then_some((subject::BROKEN, "1")))
                .env("KUBECONFIG", kubeconfig);
            command
                .args(["--health-addr=off", "--lease-duration=6s", "--grace-period=5s"])
                .args(election);
            let process = spawn(&mut command, plane, &mut chaos.logs)?;
            chaos.replicas.push(Replica {
                process,
                latency: proxy.inject(Fault::latency(LATENCY)),
                proxy,
                command,
            });
        }
        Ok(chaos)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.plane.kubeconfig().with_file_name(name)
    }

    async fn renew_token(&mut self) -> Result<()> {
        self.tokens += 1;
        fs::write(
            self.file("token.new"),
            self.user.revocable_token(&self.tokens.to_string()).await?,
        )?;
        Ok(fs::rename(self.file("token.new"), self.file("token"))?)
    }

    pub fn revive(&mut self) -> Result<()> {
        for index in 0..REPLICAS {
            if self.replicas[index].process.status().is_some() {
                self.unasked_ends += 1;
                self.replace(index)?;
            }
        }
        Ok(())
    }

    /// As the kubelet would.
    fn replace(&mut self, index: usize) -> Result<()> {
        let replica = &mut self.replicas[index];
        self.breaks.push(Break {
            process: replica.process.id(),
            time: SystemTime::now(),
            thawed: None,
        });
        replica.process = spawn(&mut replica.command, self.plane, &mut self.logs)?;
        Ok(())
    }

    async fn restart(&mut self, index: usize) -> Result<()> {
        let process = &mut self.replicas[index].process;
        process.terminate();
        self.unasked_ends += usize::from(!process.exited().await?.success());
        self.replace(index)
    }

    /// The replicas' writes since then, Leases aside.
    pub fn writes_since(&self, time: SystemTime) -> Vec<String> {
        let requests = self.plane.requests_by(&self.user.name()).into_iter();
        let writes =
            requests.filter(|it| it.is_write() && it.resource != "leases" && it.time >= time);
        writes.map(|write| format!("{} {} {}", write.verb, write.resource, write.name)).collect()
    }

    /// Each kind of fault once, in a random order, and then again.
    pub async fn rage_until(&mut self, end: Instant) -> Result<()> {
        let mut deck = Vec::new();
        loop {
            sleep(Duration::from_millis(self.rng.u64(1000..4000))).await;
            self.revive()?;
            if Instant::now() >= end {
                return Ok(());
            }
            if deck.is_empty() {
                deck.extend(FAULTS);
                self.rng.shuffle(&mut deck);
            }
            let fault = deck.pop().unwrap_or_default();
            let began = SystemTime::now();
            self.strike(fault).await?;
            if [SERVER_RESTARTS, "RBAC revocations", "stalls", "dead connections"].contains(&fault)
            {
                self.outages.push(began..SystemTime::now() + RECOVERY);
            }
            *self.done.entry(fault).or_default() += 1;
        }
    }

    /// Mostly one that is at work, since a fault in a standby proves little.
    fn victim(&mut self) -> usize {
        // Both are drawn whoever holds a Lease, or timing would change every later fault.
        let (first, wants_holder) = (self.rng.usize(..REPLICAS), self.rng.u8(..4) != 0);
        let holds = |index: &usize| {
            let log = self.replicas[*index].process.log();
            log.matches("took the Lease").count()
                > log.matches("lost the Lease").count() + log.matches("handing over").count()
        };
        let holder = (first..first + REPLICAS).map(|index| index % REPLICAS).find(holds);
        holder.filter(|_| wants_holder).unwrap_or(first)
    }

    async fn strike(&mut self, fault: &str) -> Result<()> {
        // From well within the Lease to well past it.
        let (victim, span) = (self.victim(), Duration::from_millis(self.rng.u64(1000..9000)));
        let Replica { process, proxy, .. } = &mut self.replicas[victim];
        match fault {
            "kills" => {
                process.kill();
                self.replace(victim)?;
            }
            "freezes" => {
                let time = SystemTime::now();
                process.freeze();
                sleep(span).await;
                self.breaks.push(Break {
                    process: process.id(),
                    time,
                    thawed: Some(SystemTime::now()),
                });
                process.thaw();
            }
            "rolling restarts" => self.restart(victim).await?,
            RELEASES => {
                let is_rollback = self.done.get(RELEASES).is_some_and(|done| done % 2 == 1);
                for index in (victim..victim + REPLICAS).map(|index| index % REPLICAS) {
                    let command = &mut self.replicas[index].command;
                    if is_rollback {
                        command.env_remove(subject::NEXT_RELEASE);
                    } else {
                        command.env(subject::NEXT_RELEASE, "1");
                    }
                    self.restart(index).await?;
                    sleep(span / 2).await;
                }
            }
            SERVER_RESTARTS => self.plane.start_api_server().await?,
            "RBAC revocations" => {
                self.user.allow(None, json!([])).await?;
                sleep(span).await;
                self.user.allow_everything().await?;
            }
            "expired tokens" => {
                self.renew_token().await?;
                self.user.revoke_token(&(self.tokens - 1).to_string()).await?;
            }
            "stalls" => {
                let _stall = proxy.inject(Fault::stall());
                sleep(span).await;
            }
            _ => proxy.freeze_connections(),
        }
        self.revive()
    }

    /// The ends and freezes that were seen from outside, and the Leases that each process says it
    /// gave up.
    pub fn breaks(&self) -> Vec<Break> {
        let mut breaks = self.breaks.clone();
        for (process, log) in &self.logs {
            let log = fs::read_to_string(log).unwrap_or_default();
            let ends = log.lines().filter(|line| {
                line.contains("lost the Lease") || line.contains("handing over the Lease")
            });
            let times =
                ends.filter_map(|line| humantime::parse_rfc3339(line.split(' ').next()?).ok());
            breaks.extend(times.map(|time| Break { process: *process, time, thawed: None }));
        }
        breaks
    }

    pub fn server_restarts(&self) -> usize {
        self.done.get(SERVER_RESTARTS).copied().unwrap_or_default()
    }

    pub fn has_panicked(&self) -> bool {
        self.logs
            .values()
            .any(|log| fs::read_to_string(log).is_ok_and(|log| log.contains("panicked")))
    }

    pub fn summary(&self) -> String {
        let delayed: usize = self.replicas.iter().map(|replica| replica.latency.hits()).sum();
        let counts = self.done.iter().chain([(&"delayed requests", &delayed)]);
        counts.map(|(fault, count)| format!("{count} {fault}")).collect::<Vec<_>>().join(", ")
    }

    pub fn keep_evidence(&self, journal: &Path) -> Result<PathBuf> {
        let folder = cargo::target().join(format!("soak-{}", std::process::id()));
        fs::create_dir_all(&folder)?;
        fs::copy(journal, folder.join("journal"))?;
        self.logs.iter().try_for_each(|(process, log)| {
            fs::copy(log, folder.join(format!("{process}.log"))).map(drop)
        })?;
        Ok(folder)
    }
}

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
