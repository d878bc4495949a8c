//! For operators of databases: [`Members`], paced restarts with their [`Window`], and helpers
//! for the names and pod templates of workloads.
//!
//! This is a layer above [`Children`](crate::extract::Children). The manual's page "Members" shows
//! how the parts go together.

mod members;
mod names;
mod pacing;
mod pod_override;
mod restart_on;

pub use self::{
    members::{Member, MemberSet, Members},
    names::child_name,
    pacing::{Window, Workload},
    pod_override::PodOverride,
    restart_on::{PodData, restart_on},
};
