//! The decisions that pace the restarts of a fleet, so that a release does not restart it at once.
//!
//! A *workload* is a Deployment, a StatefulSet or a DaemonSet, and a *restart* is a change of its
//! pod template. A restart is *asked for* if a person has caused it, by an edit of the parent or by
//! `kubectl rollout restart`. Such a restart begins at once. Any other restart waits for a *turn*,
//! of which the whole installation has only a few.
//!
//! | To learn | Read |
//! |---|---|
//! | Whether a restart is asked for, and what a workload stores to tell | `state.rs` |
//! | What is applied while a restart waits | `template.rs` |
//! | Who gets a turn | `turns.rs` |
//! | When a turn ends, and when it halts the rollout | `review.rs` |
//! | How far a workload's pods have come | `pods.rs` |
//! | When a maintenance window is open | `window.rs` |

mod pods;
mod review;
mod state;
pub mod template;
#[cfg(test)]
mod tests;
mod turns;
mod window;

pub use self::{
    pods::PodCounts,
    review::{Review, Sighting},
    state::{Observation, ParentVersion, TemplateState},
    template::TemplateDigest,
    turns::{Answer, MOST_TURNS, ParentRef, Request, Turn, Turns, Wait, WorkloadRef},
    window::WindowState,
};

/// The type of the parent's condition that says why a restart waits.
pub const CONDITION: &str = "RestartPending";
