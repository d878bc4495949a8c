//! What the next release of the operator under test adds. A rollback finds their entries in the
//! records.

use operator_runtime::prelude::*;

use super::volume::Volume;

pub const MODULE: &str = module_path!();

#[on::update]
async fn audit(_volume: &Volume, _diff: Diff) {}

#[on::delete]
async fn archive(_volume: &Volume) {}
