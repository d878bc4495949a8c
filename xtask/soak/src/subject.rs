//! The operator under test. The soak's own binary runs as this operator when [`JOURNAL`] is set.
//!
//! With [`BROKEN`] set, the operator commits each offence on purpose, to test the judge.

use std::{
    ffi::OsStr,
    fs::File,
    path::PathBuf,
    process::Command,
    time::{Duration, SystemTime},
};

use anyhow::Context as _;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{Patch, PatchParams};
use operator_runtime::prelude::*;

use super::{
    journal::{self, Handler, Line, Phase, Release},
    volume::{Volume, VolumeStatus, password_in},
};

/// The variable that holds the journal's path.
pub const JOURNAL: &str = "SOAK_JOURNAL";
const BROKEN: &str = "SOAK_BROKEN";
/// If this variable is set, the operator has the handlers of next_release.rs in place of those of
/// first_release.rs.
pub const NEXT_RELEASE: &str = "SOAK_NEXT_RELEASE";

/// Where the ConfigMaps go. An owner reference cannot cross namespaces, so the operator itself must
/// delete these children.
pub const CHILD_NAMESPACE: &str = "kube-public";
/// A value in each ConfigMap, which admission replaces.
pub const IMAGE: &str = "driver";

/// The broken operator skips the work for this size.
pub const SKIPPED_SIZE: u32 = 1;
/// The Volume to which the broken operator writes, in place of an update that it skips.
pub const DECOY: &str = "decoy";
/// The Volume that the broken operator gives new passwords for ever, and whose old ConfigMaps stay.
pub const SKIPPED: &str = "skipped";
/// The Volume for which the broken operator makes no ConfigMap.
pub const CHILDLESS: &str = "childless";
/// The only Volume that the broken operator lets be deleted. Its id is wrong, and its ConfigMap
/// stays behind.
pub const ORPHANING: &str = "orphaning";

/// How each replica is started.
pub struct Settings {
    pub journal: PathBuf,
    /// The flag for leader election or for shards. Without one, every replica handles every object.
    pub election: Option<&'static str>,
    pub is_broken: bool,
}

impl Settings {
    /// The command of a replica, which still needs a `KUBECONFIG`.
    pub fn command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env_clear().env(JOURNAL, &self.journal);
        if self.is_broken {
            command.env(BROKEN, "1");
        }
        command.args(["--health-addr=off", "--lease-duration=6s", "--grace-period=5s"]);
        if let Some(flag) = self.election {
            command.arg(flag);
        }
        Ok(command)
    }
}

/// What the handlers share.
pub struct World {
    journal: File,
    release: Release,
    is_broken: bool,
}

/// Writes the end of a call to the journal when it is dropped, so also if the call is cancelled.
struct CallEnd<'a> {
    journal: &'a File,
    line: Line,
}

impl Drop for CallEnd<'_> {
    fn drop(&mut self) {
        self.line.time = SystemTime::now();
        if let Err(error) = journal::append(self.journal, &self.line) {
            eprintln!("cannot write to the journal: {error:#}");
        }
    }
}

/// Stands for a call to a cloud provider. The call has its effect at once, and then takes a while.
/// One call in ten is slow, and one in ten fails after it has had its effect. Each
/// creation gets a new id.
async fn call_provider(world: &World, handler: Handler, volume: &Volume) -> Result<VolumeStatus> {
    let new_id = match handler {
        Handler::Create => Some(format!("vol-{:x}", fastrand::u64(..))),
        Handler::Update | Handler::Delete => None,
    };
    let line = Line {
        time: SystemTime::now(),
        process: std::process::id(),
        release: world.release,
        handler,
        phase: Phase::Began,
        id: new_id.clone().or(volume.status_or_empty().id),
        name: volume.name_any(),
        uid: volume.require_uid()?.to_owned(),
        generation: volume.metadata.generation.context("the Volume has no generation")?,
        size: volume.spec.size,
    };
    journal::append(&world.journal, &line)?;
    let mut end = CallEnd { journal: &world.journal, line: Line { phase: Phase::Failed, ..line } };

    let millis = if one_in_ten() { 1500 } else { fastrand::u64(..100) };
    tokio::time::sleep(Duration::from_millis(millis)).await;
    ensure!(!one_in_ten(), "the provider is busy");
    end.line.phase = Phase::Succeeded;
    Ok(VolumeStatus {
        id: new_id,
        size: Some(volume.spec.size),
        uid: volume.uid(),
        ..Default::default()
    })
}

fn one_in_ten() -> bool {
    fastrand::u8(..10) == 0
}

#[on::create(backoff = "200ms", condition = "Ready")]
async fn provision(volume: &Volume, world: State<World>) -> Result<Option<VolumeStatus>> {
    // The create handler skips this size too. Otherwise a repeat of it could do the work of the
    // skipped update, and hide the lost change.
    if world.is_broken && volume.spec.size == SKIPPED_SIZE {
        return Ok(None);
    }
    let mut status = call_provider(&world, Handler::Create, volume).await?;
    if world.is_broken && volume.name_any() == ORPHANING {
        status.id = Some("made-up".into());
    }
    Ok(Some(status))
}

/// The body of the update handler, which each release declares under a name of its own.
pub async fn change_size(
    volume: &Volume,
    world: &World,
    client: Client,
    steps: Steps,
) -> Result<Option<VolumeStatus>> {
    if world.is_broken && volume.spec.size == SKIPPED_SIZE {
        let volumes = Api::<Volume>::default_namespaced(client);
        // The second write undoes the first, so that only the witness can know of it.
        for uid in [volume.uid(), None] {
            let status = Patch::Merge(json!({"status": {"uid": uid}}));
            volumes.patch_status(DECOY, &PatchParams::default(), &status).await?;
        }
        return Ok(None);
    }
    // If the SDK reused this step's result for a later change, the status would get a wrong size.
    let size = steps.run("reserve", async { Ok(volume.spec.size) }).await?;
    let status = call_provider(world, Handler::Update, volume).await?;
    Ok(Some(VolumeStatus { size: Some(size), ..status }))
}

/// Keeps one ConfigMap for the current size, and a Secret with a password. The Secret outlives the
/// Volume, and passes to the next Volume of that name.
#[on::reconcile(backoff = "200ms", condition = "Ready")]
async fn publish(
    volume: &Volume,
    world: State<World>,
    secrets: Children<Secret>,
    maps: Children<ConfigMap>,
) -> Result<(VolumeStatus, Requeue)> {
    let name = volume.name_any();
    let map = config_map(volume)?;
    let mut secret = secrets.keeping().ensure(&name, || new_password(volume)).await?;
    let mut requeue = Requeue::never();
    match name.as_str() {
        SKIPPED if world.is_broken => {
            // Unlike `sync`, `apply` leaves the ConfigMaps of earlier sizes.
            maps.apply(map).await?;
            secret = secrets.keeping().apply(new_password(volume)?).await?;
            requeue = Requeue::after(Duration::from_millis(500));
        }
        CHILDLESS if world.is_broken => {}
        ORPHANING if world.is_broken => {
            maps.keeping().apply(map).await?;
        }
        _ => {
            maps.sync([map]).await?;
        }
    }
    let status = VolumeStatus {
        published: Some(volume.spec.size),
        password: password_in(&secret),
        ..Default::default()
    };
    Ok((status, requeue))
}

/// Its name has the size in it, so that each new size replaces the ConfigMap.
fn config_map(volume: &Volume) -> Result<ConfigMap> {
    let uid = volume.require_uid()?;
    let size = volume.spec.size;
    Ok(serde_json::from_value(json!({
        "metadata": {"name": format!("{uid}.{size}"), "namespace": CHILD_NAMESPACE},
        "data": {"size": size.to_string(), "image": IMAGE},
    }))?)
}

fn new_password(volume: &Volume) -> Result<Secret> {
    Ok(serde_json::from_value(json!({
        "metadata": {"name": volume.name_any()},
        "stringData": {"password": format!("{:x}", fastrand::u64(..))},
    }))?)
}

#[on::delete(backoff = "200ms")]
async fn deprovision(volume: &Volume, world: State<World>) -> Result<()> {
    if world.is_broken && volume.name_any() != ORPHANING {
        bail!(Permanent::new("broken on purpose"));
    }
    call_provider(&world, Handler::Delete, volume).await?;
    Ok(())
}

/// `module` has the handlers that only this `release` has.
pub async fn main(journal: &OsStr, release: Release, module: &str) -> ExitCode {
    let journal = match File::options().append(true).open(journal) {
        Ok(file) => file,
        Err(error) => {
            eprintln!("cannot open the journal {}: {error}", journal.display());
            return ExitCode::FAILURE;
        }
    };
    let operator = Operator::new("soak.example.com").module(module_path!()).module(module);
    let is_broken = std::env::var_os(BROKEN).is_some();
    operator.state(World { journal, release, is_broken }).cli().await
}
