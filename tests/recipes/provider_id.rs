use std::{sync::Arc, time::UNIX_EPOCH};

use operator_runtime::prelude::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Disk", namespaced, status = "DiskStatus")]
struct DiskSpec {
    gib: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
struct DiskStatus {
    /// When the provider was last asked for a disk, in seconds since 1970.
    requested: Option<u64>,
    id: Option<String>,
}

/// Your provider's client. `create` makes a new disk at each call, and chooses its id.
#[async_trait::async_trait]
trait Provider: Send + Sync {
    async fn create(&self, gib: u32, tag: &str) -> Result<String>;
    async fn find(&self, tag: &str) -> Result<Option<String>>;
    /// It is no error if the disk is gone.
    async fn delete(&self, id: &str) -> Result<()>;
}
type Cloud = State<Arc<dyn Provider>>;

/// The longest time from a request until `find` shows its disk. It includes the handler's timeout.
const SHOWS_WITHIN_SECONDS: u64 = 300;

#[on::create(timeout = "1m")]
async fn provision(disk: &Disk, cloud: Cloud, attempt: Attempt, edit: Edit) -> Result<DiskStatus> {
    let id = match existing(disk, &cloud, &attempt).await? {
        Some(id) => id,
        None => {
            edit.status(json!({"requested": seconds(&attempt)?}));
            if let Err(error) = edit.commit().await {
                // Nothing was requested, so the next attempt has no disk to wait for.
                edit.status(json!({"requested": null}));
                return Err(error);
            }
            cloud.create(disk.spec.gib, &tag(disk)?).await?
        }
    };
    Ok(DiskStatus { id: Some(id), requested: None })
}

#[on::delete]
async fn deprovision(disk: &Disk, cloud: Cloud, attempt: Attempt) -> Result<()> {
    match existing(disk, &cloud, &attempt).await? {
        Some(id) => cloud.delete(&id).await,
        None => Ok(()),
    }
}

/// The id of the object's disk, or `None` if there is certainly no disk. In doubt, it waits.
async fn existing(disk: &Disk, cloud: &Cloud, attempt: &Attempt) -> Result<Option<String>> {
    let status = disk.status.clone().unwrap_or_default();
    let (None, Some(requested)) = (&status.id, status.requested) else { return Ok(status.id) };
    let would_show = seconds(attempt)? >= requested.saturating_add(SHOWS_WITHIN_SECONDS);
    let found = cloud.find(&tag(disk)?).await?;
    ensure!(found.is_some() || would_show, Waiting::new("a disk was requested, and may yet show"));
    Ok(found)
}

fn tag(disk: &Disk) -> Result<String> {
    disk.uid().context("the Disk has no UID")
}

fn seconds(attempt: &Attempt) -> Result<u64> {
    Ok(attempt.now().duration_since(UNIX_EPOCH)?.as_secs())
}

fn operator(provider: Arc<dyn Provider>) -> Operator {
    Operator::new("disks.example.com").crd::<Disk>().state(provider)
}
