//! Injects random faults into the replicas, their connections, their credentials and the API
//! server.
//!
//! The seed alone decides the faults, their order and their lengths.

use std::{
    collections::BTreeMap,
    fs,
    ops::Range,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use operator_testkit::{ControlPlane, Objects, User, until};
use serde_json::json;
use tokio::time::sleep;

use super::{
    journal::{Handler, Line, Phase, Release},
    replicas::{self, Replicas},
    subject,
    users::manifest,
};

/// How long writes are still delayed after an outage has ended: a replica must wait out a back-off,
/// or notice that its connection is dead.
const RECOVERY: Duration = Duration::from_secs(3);

/// The Volume that is edited after each rollout. The users never touch it.
const ROLLOUT_PROBE: &str = "rollout-probe";
/// The first size of the Volumes that this module makes. The broken operator does not skip it.
const PROBE_SIZE: u32 = subject::SKIPPED_SIZE + 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// All replicas move to the next release, one by one. The following time, they move back.
    Rollout,
    Kill,
    Freeze,
    /// One replica stops gracefully, and is replaced.
    Restart,
    ServerRestart,
    /// The replicas lose all their permissions for a while.
    RbacRevocation,
    /// The token file gets a new token, and the old token stops working.
    ExpiredToken,
    /// One replica's requests hang for a while.
    Stall,
    /// One replica's open connections go silent for good, and are not closed.
    DeadConnections,
    /// For a while, each write of a status gets 403. All other requests pass.
    StatusForbidden,
    /// The same with 503.
    StatusUnavailable,
}

impl Fault {
    const ALL: [Self; 11] = [
        Self::Rollout,
        Self::Kill,
        Self::Freeze,
        Self::Restart,
        Self::ServerRestart,
        Self::RbacRevocation,
        Self::ExpiredToken,
        Self::Stall,
        Self::DeadConnections,
        Self::StatusForbidden,
        Self::StatusUnavailable,
    ];

    fn plural(self) -> &'static str {
        match self {
            Self::Rollout => "releases and rollbacks",
            Self::Kill => "kills",
            Self::Freeze => "freezes",
            Self::Restart => "rolling restarts",
            Self::ServerRestart => "server restarts",
            Self::RbacRevocation => "RBAC revocations",
            Self::ExpiredToken => "expired tokens",
            Self::Stall => "stalls",
            Self::DeadConnections => "dead connections",
            Self::StatusForbidden => "spells of 403 for statuses",
            Self::StatusUnavailable => "spells of 503 for statuses",
        }
    }

    /// Whether handlers go on running during this fault, while their records cannot be stored.
    fn is_outage(self) -> bool {
        matches!(
            self,
            Self::ServerRestart | Self::RbacRevocation | Self::Stall | Self::DeadConnections
        )
    }
}

pub struct Chaos<'a> {
    plane: &'a ControlPlane,
    volumes: Objects,
    /// The user that all replicas log in as.
    user: User,
    token_file: PathBuf,
    /// The number of the token that is in the token file.
    token_number: usize,
    rng: fastrand::Rng,
    pub replicas: Replicas<'a>,
    /// The spans of time in which handlers could run, but their records could not be stored.
    pub outages: Vec<Range<SystemTime>>,
    /// How often each fault has been injected.
    counts: BTreeMap<Fault, usize>,
}

impl<'a> Chaos<'a> {
    /// Starts the replicas, with no fault yet.
    pub async fn start(
        plane: &'a ControlPlane,
        volumes: Objects,
        seed: u64,
        settings: &subject::Settings,
    ) -> Result<Self> {
        let user = plane.user("soak").await?;
        let token_file = plane.kubeconfig().with_file_name("token");
        let token_number = 1;
        issue_token(&user, token_number, &token_file).await?;
        let replicas = Replicas::start(plane, &user, &token_file, settings).await?;
        // An edit counts as an update only after the create handler has run.
        volumes.create(manifest(ROLLOUT_PROBE, PROBE_SIZE)).await?;
        volumes.until(ROLLOUT_PROBE, |volume| volume["status"]["size"] == PROBE_SIZE).await?;
        Ok(Self {
            plane,
            volumes,
            user,
            token_file,
            token_number,
            // The users draw from the seed itself, and the faults must not mirror their edits.
            rng: fastrand::Rng::with_seed(!seed),
            replicas,
            outages: Vec::new(),
            counts: BTreeMap::new(),
        })
    }

    /// Injects each kind of fault once, in a random order, and then starts over.
    pub async fn inject_until(&mut self, end: Instant) -> Result<()> {
        let mut upcoming = Vec::new();
        loop {
            sleep(Duration::from_millis(self.rng.u64(1000..4000))).await;
            self.replicas.replace_crashed()?;
            if Instant::now() >= end {
                return Ok(());
            }
            if upcoming.is_empty() {
                upcoming.extend(Fault::ALL);
                self.rng.shuffle(&mut upcoming);
            }
            let fault = upcoming.remove(upcoming.len() - 1);
            let began = SystemTime::now();
            self.inject(fault).await?;
            if fault.is_outage() {
                self.outages.push(began..SystemTime::now() + RECOVERY);
            }
            *self.counts.entry(fault).or_default() += 1;
        }
    }

    /// Three times out of four, this is a replica that holds a Lease: a fault in a standby proves
    /// little.
    fn pick_victim(&mut self) -> usize {
        // Both numbers are always drawn. Otherwise timing, which decides who holds a Lease, would
        // change all later faults of a seed.
        let drawn = self.rng.usize(..replicas::COUNT);
        let wants_holder = self.rng.u8(..4) != 0;
        if !wants_holder {
            return drawn;
        }
        replicas_from(drawn).find(|index| self.replicas.holds_a_lease(*index)).unwrap_or(drawn)
    }

    async fn inject(&mut self, fault: Fault) -> Result<()> {
        let victim = self.pick_victim();
        // A Lease lasts 6 s, so some faults end well before it expires, and some well after.
        let duration = Duration::from_millis(self.rng.u64(1000..9000));
        match fault {
            Fault::Rollout => {
                let is_rollback = self.count(Fault::Rollout) % 2 == 1;
                let release = if is_rollback { Release::First } else { Release::Next };
                for index in replicas_from(victim) {
                    self.replicas.restart_as(index, release).await?;
                    sleep(duration / 2).await;
                }
                // The users may have stopped by now, and the renamed handler must get an edit.
                let size = PROBE_SIZE + 1 + u32::try_from(self.count(Fault::Rollout))?;
                self.volumes.patch(ROLLOUT_PROBE, json!({"spec": {"size": size}})).await?;
            }
            Fault::Kill => self.replicas.kill(victim)?,
            Fault::Freeze => self.replicas.freeze(victim, duration).await,
            Fault::Restart => self.replicas.restart(victim).await?,
            Fault::ServerRestart => self.plane.start_api_server().await?,
            Fault::RbacRevocation => {
                self.user.allow(None, json!([])).await?;
                sleep(duration).await;
                self.user.allow_everything().await?;
            }
            Fault::ExpiredToken => {
                let old_number = self.token_number;
                self.token_number += 1;
                issue_token(&self.user, self.token_number, &self.token_file).await?;
                self.user.revoke_token(&old_number.to_string()).await?;
            }
            Fault::Stall => {
                let _stall = self.replicas.proxy(victim).inject(operator_testkit::Fault::stall());
                sleep(duration).await;
            }
            Fault::DeadConnections => self.replicas.proxy(victim).freeze_connections(),
            Fault::StatusForbidden => self.refuse_statuses(403, duration).await?,
            Fault::StatusUnavailable => self.refuse_statuses(503, duration).await?,
        }
        self.replicas.replace_crashed()
    }

    /// Answers every replica's status writes with `code`. Meanwhile a Volume is created and
    /// deleted, so that a write is refused even if the users have stopped, and so that a delete
    /// handler needs an id which the server has never stored.
    async fn refuse_statuses(&self, code: u16, duration: Duration) -> Result<()> {
        let mut refusals = Vec::new();
        for index in 0..replicas::COUNT {
            refusals.push(self.replicas.proxy(index).inject(status_refusal(code)));
        }
        let number = self.count(Fault::StatusForbidden) + self.count(Fault::StatusUnavailable);
        let name = format!("refused-{number}");
        self.volumes.create(manifest(&name, PROBE_SIZE)).await?;
        sleep(duration / 2).await;
        until("a status write to be refused", async || {
            refusals.iter().any(|refusal| refusal.hits() > 0).then_some(())
        })
        .await?;
        self.volumes.delete(&name).await?;
        sleep(duration / 2).await;
        Ok(())
    }

    /// Fails unless the update handler has run under its new name after a rollout, and under its
    /// old name again after a rollback.
    pub fn require_renames_fired(&self, journal: &[Line]) -> Result<()> {
        let mut releases = Vec::new();
        for line in journal {
            if line.handler == Handler::Update && line.phase == Phase::Succeeded {
                releases.push(line.release);
            }
        }
        let rollouts = self.count(Fault::Rollout);
        if rollouts >= 1 {
            ensure!(releases.contains(&Release::Next), "the renamed update handler never ran");
        }
        if rollouts >= 2 {
            let went_back = releases.windows(2).any(|two| two == [Release::Next, Release::First]);
            ensure!(went_back, "the update handler never ran after a rollback");
        }
        Ok(())
    }

    fn count(&self, fault: Fault) -> usize {
        self.counts.get(&fault).copied().unwrap_or(0)
    }

    pub fn server_restarts(&self) -> usize {
        self.count(Fault::ServerRestart)
    }

    /// Describes each write of the replicas since `time`, other than to Leases.
    pub fn writes_since(&self, time: SystemTime) -> Vec<String> {
        let mut writes = Vec::new();
        for request in self.plane.requests_by(&self.user.name()) {
            if request.is_write() && request.resource != "leases" && request.time >= time {
                writes.push(format!("{} {} {}", request.verb, request.resource, request.name));
            }
        }
        writes
    }

    pub fn summary(&self) -> String {
        let mut parts = Vec::new();
        for (fault, count) in &self.counts {
            parts.push(format!("{count} {}", fault.plural()));
        }
        parts.push(format!("{} delayed requests", self.replicas.delayed_requests()));
        parts.join(", ")
    }
}

/// Answers each write of a status as RBAC does with 403, or as an overloaded server does with 503.
fn status_refusal(code: u16) -> operator_testkit::Fault {
    let (reason, message) = match code {
        403 => ("Forbidden", r#"User "soak" cannot patch resource "volumes/status""#),
        _ => ("ServiceUnavailable", "the server is currently unable to handle the request"),
    };
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    });
    operator_testkit::Fault::reply(code, status)
        .on(|request| request.method != "GET" && request.uri.contains("/status"))
}

/// The index of each replica, beginning with `first` and wrapping around.
fn replicas_from(first: usize) -> impl Iterator<Item = usize> {
    (first..first + replicas::COUNT).map(|index| index % replicas::COUNT)
}

/// Puts a new token into `file`. The file is replaced by a rename, so that a replica never reads
/// half a token.
async fn issue_token(user: &User, number: usize, file: &Path) -> Result<()> {
    let staged = file.with_extension("new");
    fs::write(&staged, user.revocable_token(&number.to_string()).await?)?;
    Ok(fs::rename(staged, file)?)
}
