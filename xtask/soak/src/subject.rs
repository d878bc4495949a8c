//! The operator under test. The soak's binary becomes it when [`JOURNAL`] is set.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::Patch;
use operator_runtime::prelude::*;

use super::{
    journal::{self, Handler, Line, Phase},
    volume::{Volume, VolumeStatus},
};

pub const JOURNAL: &str = "SOAK_JOURNAL";
pub const BROKEN: &str = "SOAK_BROKEN";
/// A broken operator skips the work for this size, and on an update writes to [`DECOY`] instead.
pub const SKIPPED_SIZE: u32 = 1;
pub const DECOY: &str = "decoy";
/// It gives this one a new password again and again, and never prunes its children.
pub const SKIPPED: &str = "skipped";
/// It makes no child for this one.
pub const CHILDLESS: &str = "childless";
/// It lets this one go, and leaves its child.
pub const ORPHANING: &str = "orphaning";
/// If this is set, the operator is the next release.
pub const NEXT_RELEASE: &str = "SOAK_NEXT_RELEASE";
/// No owner reference reaches there, so the operator itself must delete these children.
pub const CHILD_NAMESPACE: &str = "kube-public";

struct World {
    journal: File,
    is_broken: bool,
}

/// Notes the end of an attempt however it comes.
struct Call<'a>(&'a File, Line);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.1.time = SystemTime::now();
        let _ = journal::append(self.0, &self.1);
    }
}

/// Has its effect at once, takes a while, and now and then fails after that.
async fn act(world: &World, handler: Handler, volume: &Volume) -> Result<VolumeStatus> {
    let (name, uid, size) = (volume.name_any(), volume.uid().unwrap_or_default(), volume.spec.size);
    let generation = volume.metadata.generation.unwrap_or_default();
    let line = Line {
        time: SystemTime::now(),
        process: std::process::id(),
        handler,
        phase: Phase::Began,
        name,
        uid,
        generation,
        size,
    };
    journal::append(&world.journal, &line)?;
    let mut call = Call(&world.journal, Line { phase: Phase::Ended, ..line });
    tokio::time::sleep(Duration::from_millis(if fastrand::u8(..10) == 0 {
        1500
    } else {
        fastrand::u64(..100)
    }))
    .await;
    ensure!(fastrand::u8(..10) != 0, "the provider is busy");
    call.1.phase = Phase::Succeeded;
    Ok(VolumeStatus { size: Some(size), uid: volume.uid(), ..Default::default() })
}

#[on::create(backoff = "200ms", condition = "Ready")]
async fn provision(volume: &Volume, world: State<World>) -> Result<Option<VolumeStatus>> {
    // Or a repeat would make up for the skipped update.
    if world.is_broken && volume.spec.size == SKIPPED_SIZE {
        return Ok(None);
    }
    act(&world, Handler::Create, volume).await.map(Some)
}

#[on::update(field = "spec.size", backoff = "200ms", condition = "Ready")]
async fn resize(
    volume: &Volume,
    world: State<World>,
    client: Client,
    steps: Steps,
) -> Result<Option<VolumeStatus>> {
    if world.is_broken && volume.spec.size == SKIPPED_SIZE {
        let volumes = Api::<Volume>::default_namespaced(client);
        // It takes the write back, so that only the witness can know of it.
        for uid in [volume.uid(), None] {
            let status = Patch::Merge(json!({"status": {"uid": uid}}));
            volumes.patch_status(DECOY, &Default::default(), &status).await?;
        }
        return Ok(None);
    }
    // A step that outlived its change would show as a wrong size.
    let size = steps.run("reserve", async { Ok(volume.spec.size) }).await?;
    Ok(Some(VolumeStatus { size: Some(size), ..act(&world, Handler::Update, volume).await? }))
}

fn new_password(volume: &Volume) -> Result<Secret> {
    let data = json!({"password": format!("{:x}", fastrand::u64(..))});
    Ok(serde_json::from_value(
        json!({"metadata": {"name": volume.name_any()}, "stringData": data}),
    )?)
}

/// Keeps one ConfigMap for the size, and a password that outlives the Volume and passes to the next
/// of its name.
#[on::reconcile(backoff = "200ms", condition = "Ready")]
async fn publish(
    volume: &Volume,
    world: State<World>,
    secrets: Children<Secret>,
    maps: Children<ConfigMap>,
) -> Result<(VolumeStatus, Requeue)> {
    let (name, uid, size) = (volume.name_any(), volume.uid().unwrap_or_default(), volume.spec.size);
    let metadata = json!({"name": format!("{uid}.{size}"), "namespace": CHILD_NAMESPACE});
    let map =
        serde_json::from_value(json!({"metadata": metadata, "data": {"size": size.to_string()}}))?;
    let (mut secret, mut requeue) =
        (secrets.keeping().ensure(&name, || new_password(volume)).await?, Requeue::never());
    match &*name {
        SKIPPED if world.is_broken => {
            maps.apply(map).await?;
            secret = secrets.keeping().apply(new_password(volume)?).await?;
            requeue = Requeue::after(Duration::from_millis(500));
        }
        CHILDLESS if world.is_broken => {}
        ORPHANING if world.is_broken => drop(maps.keeping().apply(map).await?),
        _ => drop(maps.sync([map]).await?),
    }
    let password = json!(secret.data)["password"].as_str().map(str::to_owned);
    Ok((VolumeStatus { published: Some(size), password, ..Default::default() }, requeue))
}

#[on::delete(backoff = "200ms")]
async fn deprovision(volume: &Volume, world: State<World>) -> Result<()> {
    ensure!(
        !world.is_broken || volume.name_any() == ORPHANING,
        Permanent::new("broken on purpose")
    );
    act(&world, Handler::Delete, volume).await.map(drop)
}

pub async fn main(journal: &std::ffi::OsStr) -> ExitCode {
    let Ok(journal) = File::options().append(true).open(journal) else { return ExitCode::FAILURE };
    let mut operator = Operator::new("soak.example.com").module(module_path!());
    if std::env::var_os(NEXT_RELEASE).is_some() {
        operator = operator.module(super::next_release::MODULE);
    }
    operator.state(World { journal, is_broken: std::env::var_os(BROKEN).is_some() }).cli().await
}
