//! A control plane with the objects in it, and the contenders that run against it.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use operator_testkit::{Audited, ControlPlane, Objects, Process, User, until};
use serde_json::{Value, json};
use xtask::{cargo, python};

use super::{
    builds,
    meter::{self, Cost},
};

pub const PAYLOAD: usize = 200;
pub const THINGS: &str = "/apis/bench.example.com/v1/namespaces/default/things";
const POLL: Duration = Duration::from_millis(50);
const SILENCE: Duration = Duration::from_millis(1500);
const LONGEST_RUN: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Contender {
    Reconcile,
    KubeRs,
    KubeRsStripped,
    Create,
    Kopf,
    Plain,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::Reconcile => "on::reconcile",
            Self::KubeRs => "kube-rs",
            Self::KubeRsStripped => "kube-rs, stripped",
            Self::Create => "on::create",
            Self::Kopf => "kopf",
            Self::Plain => "plain client",
        }
    }

    /// It builds the program if need be.
    pub fn command(self, objects: usize) -> Result<Command> {
        Ok(match self {
            Self::Reconcile => sdk("reconcile")?,
            Self::Create => sdk("create")?,
            Self::KubeRs | Self::KubeRsStripped => {
                let mut command = bare(&builds::KUBE_RS.executable("bench-kube-rs")?);
                command.envs((self == Self::KubeRsStripped).then_some(("STRIP", "1")));
                command
            }
            Self::Kopf => {
                let mut command = bare(&python::programs()?.join("kopf"));
                command
                    .args(["run", "--standalone", "--all-namespaces"])
                    .arg(cargo::root().join("bench/kopf_peer.py"));
                command.env("PYTHONDONTWRITEBYTECODE", "1");
                command
            }
            Self::Plain => {
                let mut command = bare(&builds::KUBE_RS.executable("plain")?);
                command.args(["patch", &objects.to_string()]);
                command
            }
        })
    }
}

/// With no variable that could tune it, or lead it to another cluster.
fn bare(executable: &Path) -> Command {
    let mut command = Command::new(executable);
    command.env_clear();
    command
}

pub fn sdk(handlers: &str) -> Result<Command> {
    let mut command = bare(&builds::SDK.executable("bench-sdk")?);
    command.env("HANDLERS", handlers).env("OPERATOR_HEALTH_ADDR", "127.0.0.1:0");
    Ok(command)
}

/// This SDK and kube-rs on one job, in the order of `SIDES`.
pub fn pair(job: &str) -> Result<[Command; 2]> {
    let mut peer = bare(&builds::KUBE_RS.executable("peers")?);
    peer.env("JOB", job);
    Ok([sdk(job)?, peer])
}

pub async fn install_things(plane: &ControlPlane) -> Result<()> {
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let spec = object(json!({"size": {"type": "integer"}, "payload": {"type": "string"}}));
    let schema = object(
        json!({"spec": spec, "status": object(json!({"size": {"type": "integer"}, "foreign": {"type": "integer"}}))}),
    );
    let version = json!({"name": "v1", "served": true, "storage": true, "subresources": {"status": {}}, "schema": {"openAPIV3Schema": schema}});
    let spec = json!({"group": "bench.example.com", "scope": "Namespaced", "names": {"kind": "Thing", "plural": "things"}, "versions": [version]});
    let crds =
        Objects::new(plane.client()?, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
    crds.create(json!({"metadata": {"name": "things.bench.example.com"}, "spec": spec})).await?;
    Ok(())
}

pub struct Arena {
    pub plane: ControlPlane,
    plain: PathBuf,
    pub entrants: usize,
}

/// One process, with a user of its own.
pub struct Entrant {
    pub process: Process,
    pub began: SystemTime,
    user: User,
    audit: BufReader<File>,
    /// The lines that the server has logged since it began.
    requests: usize,
}

impl Arena {
    pub async fn new() -> Result<Self> {
        let arena = Self {
            plain: builds::KUBE_RS.executable("plain")?,
            plane: ControlPlane::start().await?,
            entrants: 0,
        };
        install_things(&arena.plane).await?;
        arena.until_warm().await?;
        Ok(arena)
    }

    /// One with `objects` Things, which [`reset`](Self::reset) comes back to.
    pub async fn with_things(objects: usize, payload: usize) -> Result<Self> {
        let arena = Self::new().await?;
        arena.must("create", objects, payload)?;
        arena.plane.back_up_etcd().await?;
        Ok(arena)
    }

    /// A new etcd and a new API server, on a copy of the same data.
    pub async fn reset(&self) -> Result<()> {
        self.plane.restore_etcd().await?;
        self.until_warm().await
    }

    /// Until its watch cache is filled, the server turns a watch away.
    async fn until_warm(&self) -> Result<()> {
        let things = self.things()?;
        Ok(until("the server's cache", async || {
            things.get("?resourceVersion=0&labelSelector=none").await.ok().flatten()
        })
        .await
        .map(drop)?)
    }

    pub fn things(&self) -> Result<Objects> {
        Ok(Objects::new(self.plane.client()?, THINGS))
    }

    fn plain(&self, task: &str, count: usize, number: usize) -> Result<bool> {
        let mut command = bare(&self.plain);
        command.arg(task).args([count, number].map(|number| number.to_string()));
        Ok(command.env("KUBECONFIG", self.plane.kubeconfig()).status()?.success())
    }

    /// Runs a task of the plain client.
    pub fn must(&self, task: &str, count: usize, number: usize) -> Result<()> {
        ensure!(self.plain(task, count, number)?, "the plain client failed at `{task}`");
        Ok(())
    }

    pub async fn cost_to_converge(
        &mut self,
        command: &mut Command,
        objects: usize,
    ) -> Result<Cost> {
        let mut entrant = self.enter(command).await?;
        self.until_converged(&mut entrant, objects).await?;
        Cost::of(&entrant.process)
    }

    pub async fn enter(&mut self, command: &mut Command) -> Result<Entrant> {
        self.entrants += 1;
        let (name, folder) = (format!("entrant-{}", self.entrants), self.plane.kubeconfig());
        let user = self.plane.user(&name).await?;
        let mut audit = BufReader::new(File::open(folder.with_file_name("audit.log"))?);
        audit.seek(SeekFrom::End(0))?;
        let began = SystemTime::now();
        let process = Process::spawn(
            command.env("KUBECONFIG", user.kubeconfig()),
            folder.with_file_name(name),
        )?;
        Ok(Entrant { process, began, user, audit, requests: 0 })
    }

    pub fn requests(&self, entrant: &Entrant) -> Vec<Audited> {
        self.plane.requests_by(&entrant.user.name())
    }

    /// Waits until the entrant has fallen silent and come to rest, and `objects` Things have the
    /// right status.
    pub async fn until_converged(&self, entrant: &mut Entrant, objects: usize) -> Result<()> {
        self.until_status_is_above(0, entrant, objects).await
    }

    /// The same, for a status that is `by` above the size.
    pub async fn until_status_is_above(
        &self,
        by: usize,
        entrant: &mut Entrant,
        objects: usize,
    ) -> Result<()> {
        loop {
            let (mut count, mut since) = (0, Instant::now());
            while since.elapsed() < SILENCE || count < objects {
                if entrant.poll().await? != count {
                    (count, since) = (entrant.requests, Instant::now());
                }
            }
            // Echoes of its writes may still keep it busy.
            if entrant.process.status().is_none() {
                meter::until_quiet(&entrant.process).await?;
            }
            if self.plain("check", objects, by)? {
                return Ok(());
            }
        }
    }

    /// Waits until the entrant watches each of `resources`, and has come to rest.
    pub async fn until_watching(&self, entrant: &mut Entrant, resources: &[&str]) -> Result<()> {
        while !resources.iter().all(|resource| self.has_watched(entrant, resource)) {
            tokio::time::sleep(SILENCE / 3).await;
            entrant.poll().await?;
        }
        meter::until_quiet(&entrant.process).await
    }

    fn has_watched(&self, entrant: &Entrant, resource: &str) -> bool {
        let is_one = |request: &Audited| {
            request.verb == "watch" && request.code == 200 && request.resource == resource
        };
        self.requests(entrant).iter().any(is_one)
    }
}

impl Entrant {
    /// From its start to the last write among its `requests`.
    pub fn seconds_to_converge(&self, requests: &[Audited]) -> Result<f64> {
        let writes = requests.iter().filter(|request| request.is_write());
        let last = writes.map(|write| write.time).max().context("it wrote nothing")?;
        Ok(last.duration_since(self.began)?.as_secs_f64())
    }

    /// Counts the audit log's lines without reading them, so that watching costs the race nothing.
    pub async fn poll(&mut self) -> Result<usize> {
        tokio::time::sleep(POLL).await;
        while self.audit.skip_until(b'\n')? > 0 {
            self.requests += 1;
        }
        if self.process.status().is_some_and(|status| !status.success())
            || self.began.elapsed()? > LONGEST_RUN
        {
            let log = self.process.log();
            bail!(
                "the contender failed or never finished; its log ends:\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(3000))..]
            );
        }
        Ok(self.requests)
    }
}
