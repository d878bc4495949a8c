//! The decisions about workloads and their pod templates. The runtime's `workloads/` carries them
//! out. It is a layer above children: the planner knows nothing of it.

pub mod members;
pub mod names;
pub mod pacing;
pub mod pod_override;
pub mod restart_on;
mod strategic_merge;
