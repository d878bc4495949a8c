//! The handlers that only the next release of the operator under test has.
//!
//! `scale` is the first release's `resize`, renamed with no `id`. The other two do nothing but
//! leave entries in the records. After a rollback, the first release must cope with the entries of
//! all three, for which it has no handlers.

use operator_runtime::prelude::*;

use super::{
    subject::{World, change_size},
    volume::{Volume, VolumeStatus},
};

pub const MODULE: &str = module_path!();

#[on::update(field = "spec.size", backoff = "200ms", condition = "Ready")]
async fn scale(
    volume: &Volume,
    world: State<World>,
    client: Client,
    steps: Steps,
) -> Result<Option<VolumeStatus>> {
    change_size(volume, &world, client, steps).await
}

#[on::update]
async fn audit(_volume: &Volume, _diff: Diff) {}

#[on::delete]
async fn archive(_volume: &Volume) {}
