//! Several processes of one operator.

mod by_default;
mod leader;
pub mod shards;
mod take_over;
