//! The soak test: three replicas of an operator run under random edits and random faults.
//!
//! 1. `users` edit the Volumes, `rivals` cause conflicts, `admission` changes the children, and
//!    `chaos` injects faults.
//! 2. Meanwhile the handlers of the `subject` write each call to a `journal`, and a `witness`
//!    watches each state of the Volumes.
//! 3. When the faults have stopped and the operator has caught up, `judge` and `children` look for
//!    each `offence` in that evidence.

mod admission;
mod chaos;
mod children;
mod first_release;
mod journal;
mod judge;
mod next_release;
mod offence;
mod replicas;
mod rivals;
mod staging;
mod subject;
mod users;
mod volume;
mod witness;

use std::{
    fs,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, bail, ensure};
use clap::Parser;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, CustomResourceExt, api::ListParams};
use operator_testkit::{ControlPlane, Objects, Process, until};
use serde_json::json;
use xtask::cargo;

use self::{
    chaos::Chaos,
    journal::Release,
    judge::{Evidence, Verdict},
    offence::Offence,
    subject::CHILD_NAMESPACE,
    users::Users,
    volume::Volume,
    witness::Witness,
};

/// How long the operator may take to catch up after the last fault.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(150);
/// A broken operator never catches up, so there is no point in waiting long.
const CATCH_UP_LIMIT_IF_BROKEN: Duration = Duration::from_secs(12);
/// How long to wait before each verdict while the operator catches up.
const VERDICT_PERIOD: Duration = Duration::from_secs(2);
/// At the end, the operator must have sent no write for this long.
const REST: Duration = Duration::from_secs(5);

/// Run three replicas under random edits and faults, and judge what they did
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    /// Decides the edits and the faults. An even seed runs with --shards 8, and an odd seed with
    /// --leader-elect
    #[arg(long)]
    seed: u64,
    /// How long the faults go on
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Run an operator that is broken on purpose, and succeed only if the judge finds each of its
    /// offences
    #[arg(long)]
    broken: bool,
}

impl Options {
    /// The broken operator has no election, so that its replicas repeat and overlap each other.
    fn election(&self) -> Option<&'static str> {
        if self.broken {
            None
        } else if self.seed.is_multiple_of(2) {
            Some("--shards=8")
        } else {
            Some("--leader-elect")
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    if std::env::var_os(admission::VARIABLE).is_some() {
        return admission::main().await;
    }
    match std::env::var_os(subject::JOURNAL) {
        Some(journal) if std::env::var_os(subject::NEXT_RELEASE).is_some() => {
            subject::main(&journal, Release::Next, next_release::MODULE).await
        }
        Some(journal) => subject::main(&journal, Release::First, first_release::MODULE).await,
        None => xtask::exit_code(run(Options::parse()).await),
    }
}

async fn run(options: Options) -> Result<()> {
    let plane = ControlPlane::start().await?;
    let mut soak = Soak::start(&plane, &options).await?;
    println!(
        "seed {}: {} for {}",
        options.seed,
        options.election().unwrap_or("a broken operator"),
        humantime::format_duration(options.duration)
    );
    if options.broken {
        staging::stage_offences(&soak.volumes, &soak.volume_api, &mut soak.witness).await?;
    }
    let rivals_summary = soak.disturb().await?;
    let verdict = soak.final_verdict().await?;

    println!("{}", soak.users.summary());
    println!("{}", soak.chaos.summary());
    println!("{}", soak.witness.summary());
    println!("{}", verdict.summary);
    println!("{rivals_summary}");
    print_findings(&verdict, if options.broken { 1 } else { 5 });
    println!("replicas that ended by themselves: {}", soak.chaos.replicas.crashes);

    if options.broken {
        require_each_offence(&verdict)?;
    } else {
        soak.require_no_offence(&verdict)?;
        soak.chaos.require_renames_fired(&journal::read(&soak.journal)?)?;
    }
    // Each restart of the server expires the watch, and may also expire the list that follows.
    ensure!(
        soak.witness.gaps <= 2 * soak.chaos.server_restarts(),
        "the witness's watch expired more often than restarts explain"
    );
    Ok(())
}

struct Soak<'a> {
    plane: &'a ControlPlane,
    options: &'a Options,
    /// The Volumes as JSON, for writing.
    volumes: Objects,
    /// The Volumes as a type, for listing and watching.
    volume_api: Api<Volume>,
    journal: PathBuf,
    chaos: Chaos<'a>,
    users: Users,
    witness: Witness,
    _admission: Process,
}

impl<'a> Soak<'a> {
    /// Installs the CRD, and starts the admission webhook and the replicas.
    async fn start(plane: &'a ControlPlane, options: &'a Options) -> Result<Self> {
        let crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        Objects::new(plane.client()?, crds).create(json!(Volume::crd())).await?;
        let volumes =
            Objects::new(plane.client()?, "/apis/soak.example.com/v1/namespaces/default/volumes");
        until("the CRD to be served", async || volumes.list().await.ok()).await?;
        let admission = admission::start(plane).await?;

        let journal = plane.kubeconfig().with_file_name("journal");
        fs::write(&journal, "")?;
        let settings = subject::Settings {
            journal: journal.clone(),
            election: options.election(),
            is_broken: options.broken,
        };
        Ok(Self {
            plane,
            options,
            volumes: volumes.clone(),
            volume_api: Api::default_namespaced(plane.client()?),
            journal,
            chaos: Chaos::start(plane, volumes.clone(), options.seed, &settings).await?,
            users: Users::new(volumes, options.seed),
            witness: Witness::default(),
            _admission: admission,
        })
    }

    /// Runs the faults, the users and the rivals for `--duration`, while the witness watches.
    /// Returns a summary of what the rivals did.
    async fn disturb(&mut self) -> Result<String> {
        let maps = format!("/api/v1/namespaces/{CHILD_NAMESPACE}/configmaps");
        let maps = Objects::new(self.plane.client()?, maps);
        let secrets = Objects::new(self.plane.client()?, "/api/v1/namespaces/default/secrets");
        let end = Instant::now() + self.options.duration;
        let disturbances = async {
            tokio::join!(
                self.chaos.inject_until(end),
                self.users.work_until(end),
                rivals::write_statuses(&self.volumes, end),
                rivals::tamper(&maps, &secrets, self.options.seed, end),
            )
        };
        let (injected, (), foreign_writes, tamperings) = tokio::select! {
            results = disturbances => results,
            never = self.witness.watch(&self.volume_api) => never,
        };
        injected?;
        ensure!(foreign_writes > 0 && tamperings > 0, "the rivals got nothing done");
        Ok(format!("{foreign_writes} foreign status writes, {tamperings} tamperings with children"))
    }

    /// Judges again and again, until no finding may still heal, or the time to catch up is over.
    async fn final_verdict(&mut self) -> Result<Verdict> {
        let limit = if self.options.broken { CATCH_UP_LIMIT_IF_BROKEN } else { CATCH_UP_LIMIT };
        let deadline = Instant::now() + limit;
        loop {
            // The watch never ends, so this is a pause during which the witness goes on watching.
            let _ =
                tokio::time::timeout(VERDICT_PERIOD, self.witness.watch(&self.volume_api)).await;
            self.chaos.replicas.replace_crashed()?;
            let verdict = self.judge().await?;
            let may_improve = verdict.findings.iter().any(|finding| finding.offence.may_heal());
            if !may_improve || Instant::now() > deadline {
                return Ok(verdict);
            }
        }
    }

    async fn judge(&mut self) -> Result<Verdict> {
        let journal = journal::read(&self.journal)?;
        // The parents are listed before the children. So if a child's parent is not in the list,
        // the child has really outlived it.
        let all = ListParams::default();
        let volumes = self.volume_api.list(&all).await?.items;
        let maps = Api::<ConfigMap>::namespaced(self.plane.client()?, CHILD_NAMESPACE);
        let maps = maps.list(&all).await?.items;
        let secrets = Api::<Secret>::namespaced(self.plane.client()?, "default");
        let secrets = secrets.list(&all).await?.items;
        admission::require_fired(&maps, &secrets)?;
        self.witness
            .must_see(&self.volume_api, "the last states", |witness| {
                volumes.iter().all(|volume| witness.has_reached(volume))
            })
            .await?;

        let forced = &self.users.forced;
        let mut verdict = judge::judge(&Evidence {
            journal: &journal,
            volumes: &volumes,
            forced,
            witness: &self.witness,
            interruptions: &self.chaos.replicas.interruptions()?,
            outages: &self.chaos.outages,
        })?;
        verdict.findings.extend(children::judge(&volumes, &maps, &secrets, forced)?);
        for write in self.chaos.writes_since(SystemTime::now() - REST) {
            verdict.findings.push(Offence::EndlessWrites.because(write));
        }
        Ok(verdict)
    }

    fn require_no_offence(&self, verdict: &Verdict) -> Result<()> {
        let replicas = &self.chaos.replicas;
        if !verdict.findings.is_empty() || replicas.crashes > 0 || replicas.any_has_panicked()? {
            // The control plane's folder is removed at the end, so the evidence is copied out.
            let folder = cargo::target().join(format!("soak-{}", std::process::id()));
            fs::create_dir_all(&folder)?;
            fs::copy(&self.journal, folder.join("journal"))?;
            replicas.copy_logs_to(&folder)?;
            let seed = self.options.seed;
            bail!("seed {seed} failed; the journal and the logs are in {}", folder.display());
        }
        ensure!(
            verdict.never_recorded.is_empty(),
            "the witness saw no success of {:?} recorded",
            verdict.never_recorded
        );
        Ok(())
    }
}

/// Prints the count of each offence, with the evidence of its first `examples` findings.
fn print_findings(verdict: &Verdict, examples: usize) {
    for offence in Offence::ALL {
        let findings: Vec<_> =
            verdict.findings.iter().filter(|finding| finding.offence == offence).collect();
        println!("{}: {}", offence.name(), findings.len());
        for finding in findings.iter().take(examples) {
            println!("    {}", finding.evidence);
        }
    }
}

fn require_each_offence(verdict: &Verdict) -> Result<()> {
    for offence in Offence::ALL {
        let is_found = verdict.findings.iter().any(|finding| finding.offence == offence);
        ensure!(is_found, "the judge found no {}", offence.name());
    }
    Ok(())
}
