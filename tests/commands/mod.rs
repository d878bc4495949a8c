//! An operator's binary: its commands, its flags, and what it prints and serves.

mod command_line;
mod crd_changes;
mod diagnosis;
mod freeing;
pub mod generated_files;
mod large_chart;
mod migrate;
mod observability;
mod permissions;
mod plan;
mod plan_findings;
pub mod platforms;
mod shipping;
mod stale_crd;
mod trouble;
