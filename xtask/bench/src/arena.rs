//! A control plane with objects in it, and the processes that run against it.
//!
//! A *contender* is an operator that the benchmark measures, and the objects are mostly
//! [Things](things). A contender's progress is read from the server's audit log, so that watching
//! the contender puts no load on the server.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::PathBuf,
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use operator_testkit::{Audited, ControlPlane, Objects, Process, User, until};

use super::{
    builds, contender,
    meter::{self, Cost},
    plain_client::Task,
    things,
};

const POLL_PERIOD: Duration = Duration::from_millis(50);
/// How often the whole audit log is parsed, to look for a watch.
const WATCH_POLL_PERIOD: Duration = Duration::from_millis(500);
/// A contender that has sent no request for this long may be done.
const SILENCE: Duration = Duration::from_millis(1500);
const LONGEST_RUN: Duration = Duration::from_secs(1800);
/// How many bytes from the end of a failed contender's log are shown.
const LOG_TAIL: usize = 3000;

pub struct Arena {
    pub plane: ControlPlane,
    /// The program that creates and checks many objects quickly. See [`Task`].
    plain_client: PathBuf,
    /// How many processes have been started. It gives each a name of its own.
    pub started: usize,
}

/// A contender's process, which is killed when this is dropped. Each has a user of its own, by
/// which the audit log tells its requests apart.
pub struct RunningContender {
    pub process: Process,
    began: SystemTime,
    user: User,
    audit_log: BufReader<File>,
    /// How many lines the audit log has gained since the process began.
    logged_requests: usize,
}

impl Arena {
    /// An arena with the CRD of Things, and no Thing.
    pub async fn new() -> Result<Self> {
        let arena = Self {
            plain_client: builds::KUBE_RS.executable("plain")?,
            plane: ControlPlane::start().await?,
            started: 0,
        };
        things::install_crd(&arena.plane).await?;
        arena.until_watch_cache_is_filled().await?;
        Ok(arena)
    }

    /// An arena with `count` Things, and a backup of them for [`reset`](Self::reset).
    pub async fn with_things(count: usize, payload_bytes: usize) -> Result<Self> {
        let arena = Self::new().await?;
        arena.run(Task::CreateThings { payload_bytes }, count)?;
        arena.plane.back_up_etcd().await?;
        Ok(arena)
    }

    /// Starts a new etcd and a new API server on the last backup, so that each run begins alike.
    pub async fn reset(&self) -> Result<()> {
        self.plane.restore_etcd().await?;
        self.until_watch_cache_is_filled().await
    }

    /// Waits until the API server has filled its watch cache of Things. Until then the server
    /// refuses a watch, and a contender would lose time in a back-off.
    async fn until_watch_cache_is_filled(&self) -> Result<()> {
        let things = self.things()?;
        // Only the cache serves a list at version 0. The selector keeps the reply empty. `get`
        // appends its argument to the collection's path, so with a query it sends a list.
        let query = "?resourceVersion=0&labelSelector=none";
        until("the server's cache", async || things.get(query).await.ok().flatten()).await?;
        Ok(())
    }

    pub fn things(&self) -> Result<Objects> {
        things::in_namespace(&self.plane, "default")
    }

    /// Has the plain client do `task` for `count` objects.
    pub fn run(&self, task: Task, count: usize) -> Result<()> {
        ensure!(self.try_task(task, count)?, "the plain client failed at {task:?}");
        Ok(())
    }

    /// Like [`run`](Self::run), but returns whether the plain client has succeeded.
    fn try_task(&self, task: Task, count: usize) -> Result<bool> {
        let mut command = contender::without_environment(&self.plain_client);
        command.args(task.arguments(count)).env("KUBECONFIG", self.plane.kubeconfig());
        Ok(command.status()?.success())
    }

    /// Starts a contender, as a new user of the control plane.
    pub async fn start(&mut self, command: &mut Command) -> Result<RunningContender> {
        self.started += 1;
        let name = format!("contender-{}", self.started);
        let user = self.plane.user(&name).await?;
        // The kubeconfig is in the control plane's folder, which also has the logs.
        let log = self.plane.kubeconfig().with_file_name(name);
        let audit_log = File::open(self.plane.kubeconfig().with_file_name("audit.log"))?;
        let mut audit_log = BufReader::new(audit_log);
        audit_log.seek(SeekFrom::End(0))?;
        let began = SystemTime::now();
        let process = Process::spawn(command.env("KUBECONFIG", user.kubeconfig()), log)?;
        Ok(RunningContender { process, began, user, audit_log, logged_requests: 0 })
    }

    /// Starts a contender, and waits until it has listed and watches each of `resources`.
    pub async fn start_and_watch(
        &mut self,
        command: &mut Command,
        resources: &[&str],
    ) -> Result<RunningContender> {
        let mut running = self.start(command).await?;
        self.until_watching(&mut running, resources).await?;
        Ok(running)
    }

    /// Starts a contender, and waits until `count` Things have the right status.
    pub async fn start_and_converge(
        &mut self,
        command: &mut Command,
        count: usize,
    ) -> Result<RunningContender> {
        let mut running = self.start(command).await?;
        self.until_converged(&mut running, count).await?;
        Ok(running)
    }

    pub fn requests(&self, running: &RunningContender) -> Vec<Audited> {
        self.plane.requests_by(&running.user.name())
    }

    /// Waits until the contender is idle, and `count` Things have their size in their status.
    pub async fn until_converged(
        &self,
        running: &mut RunningContender,
        count: usize,
    ) -> Result<()> {
        self.until_status_is_size_plus(running, count, 0).await
    }

    /// Waits until the contender is idle, and `count` Things have their size plus `surplus` in
    /// their status.
    pub async fn until_status_is_size_plus(
        &self,
        running: &mut RunningContender,
        count: usize,
        surplus: usize,
    ) -> Result<()> {
        // The check lists every Thing, so it runs only when the contender seems to be done.
        loop {
            running.until_silent(count).await?;
            // The watch events for its own writes may still keep the contender busy. A contender
            // that has exited, as the plain client does, has no CPU use to wait for.
            if running.process.status().is_none() {
                meter::until_idle(&running.process).await?;
            }
            if self.try_task(Task::Check { surplus }, count)? {
                return Ok(());
            }
        }
    }

    /// Waits until the contender watches each of `resources`, and is idle.
    pub async fn until_watching(
        &self,
        running: &mut RunningContender,
        resources: &[&str],
    ) -> Result<()> {
        while !resources.iter().all(|resource| self.has_watched(running, resource)) {
            tokio::time::sleep(WATCH_POLL_PERIOD).await;
            running.poll().await?;
        }
        meter::until_idle(&running.process).await
    }

    fn has_watched(&self, running: &RunningContender, resource: &str) -> bool {
        self.requests(running).iter().any(|request| {
            request.verb == "watch" && request.code == 200 && request.resource == resource
        })
    }
}

impl RunningContender {
    /// What the process has cost so far.
    pub fn cost(&self) -> Result<Cost> {
        Cost::of(&self.process)
    }

    /// The time from the start of the process to the last write among `requests`.
    pub fn seconds_to_last_write(&self, requests: &[Audited]) -> Result<f64> {
        let writes = requests.iter().filter(|request| request.is_write());
        let last = writes.map(|write| write.time).max().context("it wrote nothing")?;
        Ok(last.duration_since(self.began)?.as_secs_f64())
    }

    /// Waits until the server has logged at least `count` requests since the process began.
    pub async fn until_requests(&mut self, count: usize) -> Result<()> {
        loop {
            self.poll().await?;
            if self.logged_requests >= count {
                return Ok(());
            }
        }
    }

    /// Waits until the server has logged at least `count` requests, and then none for [`SILENCE`].
    async fn until_silent(&mut self, count: usize) -> Result<()> {
        let mut seen = 0;
        let mut silent_since = Instant::now();
        while silent_since.elapsed() < SILENCE || seen < count {
            self.poll().await?;
            if self.logged_requests != seen {
                seen = self.logged_requests;
                silent_since = Instant::now();
            }
        }
        Ok(())
    }

    /// Waits a moment, and counts the new lines of the audit log. Parsing those lines would take
    /// CPU from the contender. Fails if the process has failed, or has run for too long.
    pub async fn poll(&mut self) -> Result<()> {
        tokio::time::sleep(POLL_PERIOD).await;
        while self.audit_log.skip_until(b'\n')? > 0 {
            self.logged_requests += 1;
        }
        let has_failed = self.process.status().is_some_and(|status| !status.success());
        if has_failed || self.began.elapsed()? > LONGEST_RUN {
            let log = self.process.log();
            let tail = &log[log.ceil_char_boundary(log.len().saturating_sub(LOG_TAIL))..];
            bail!("the contender failed or never finished; its log ends:\n{tail}");
        }
        Ok(())
    }
}

pub fn count_writes(requests: &[Audited]) -> usize {
    requests.iter().filter(|request| request.is_write()).count()
}
