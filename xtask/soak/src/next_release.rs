//! The handlers that the next release of the operator under test adds.
//!
//! They do nothing but leave entries in the records. After a rollback, the earlier release must
//! cope with those entries, for which it has no handlers.

use operator_runtime::prelude::*;

use super::volume::Volume;

pub const MODULE: &str = module_path!();

#[on::update]
async fn audit(_volume: &Volume, _diff: Diff) {}

#[on::delete]
async fn archive(_volume: &Volume) {}
