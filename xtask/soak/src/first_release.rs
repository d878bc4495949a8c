//! The handler that only the first release of the operator under test has. The next release has it
//! under another name.

use operator_runtime::prelude::*;

use super::{
    subject::{World, change_size},
    volume::{Volume, VolumeStatus},
};

pub const MODULE: &str = module_path!();

#[on::update(field = "spec.size", backoff = "200ms", condition = "Ready")]
async fn resize(
    volume: &Volume,
    world: State<World>,
    client: Client,
    steps: Steps,
) -> Result<Option<VolumeStatus>> {
    change_size(volume, &world, client, steps).await
}
