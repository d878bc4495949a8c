//! The operator under test. xtask becomes it when [`JOURNAL`] is set.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use kube::api::Patch;
use operator_runtime::prelude::*;

use super::journal::{self, Handler, Line, Phase};

pub const JOURNAL: &str = "SOAK_JOURNAL";
pub const BROKEN: &str = "SOAK_BROKEN";
/// A broken operator skips the work for this size, and on an update writes to [`DECOY`] instead.
pub const SKIPPED_SIZE: u32 = 1;
pub const DECOY: &str = "decoy";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "soak.example.com", version = "v1", kind = "Volume", namespaced, status = "VolumeStatus")]
pub struct VolumeSpec {
    size: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VolumeStatus {
    size: Option<u32>,
    /// The object that the handler was called for.
    uid: Option<String>,
}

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
    Ok(VolumeStatus { size: Some(size), uid: volume.uid() })
}

#[on::create(backoff = "200ms")]
async fn provision(volume: &Volume, world: State<World>) -> Result<Option<VolumeStatus>> {
    // Or a repeat would make up for the skipped update.
    if world.is_broken && volume.spec.size == SKIPPED_SIZE {
        return Ok(None);
    }
    act(&world, Handler::Create, volume).await.map(Some)
}

#[on::update(field = "spec.size", backoff = "200ms")]
async fn resize(volume: &Volume, world: State<World>, client: Client) -> Result<Option<VolumeStatus>> {
    if world.is_broken && volume.spec.size == SKIPPED_SIZE {
        let volumes = Api::<Volume>::default_namespaced(client);
        // It takes the write back, so that only the witness can know of it.
        for uid in [volume.uid(), None] {
            let status = Patch::Merge(json!({"status": {"uid": uid}}));
            volumes.patch_status(DECOY, &Default::default(), &status).await?;
        }
        return Ok(None);
    }
    act(&world, Handler::Update, volume).await.map(Some)
}

#[on::delete(backoff = "200ms")]
async fn deprovision(volume: &Volume, world: State<World>) -> Result<()> {
    ensure!(!world.is_broken, Permanent::new("broken on purpose"));
    act(&world, Handler::Delete, volume).await.map(drop)
}

pub async fn main(journal: &std::ffi::OsStr) -> ExitCode {
    let Ok(journal) = File::options().append(true).open(journal) else { return ExitCode::FAILURE };
    Operator::new("soak.example.com")
        .state(World { journal, is_broken: std::env::var_os(BROKEN).is_some() })
        .cli()
        .await
}
