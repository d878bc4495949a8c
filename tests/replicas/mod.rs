//! Several processes of one operator.

mod leader;
pub mod shards;
mod take_over;
