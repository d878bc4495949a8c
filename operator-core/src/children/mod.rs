//! The decisions about children. The runtime's `children/` carries them out.
//!
//! A *child* is an object that a handler makes for its own object, the *parent*. The *desired
//! object* is what the handler gives to `apply`, and the *live* one is what the server has. Two
//! rules decide everything:
//!
//! 1. A child is right when the desired object is unchanged and its fields are still ours. Values
//!    are not compared, so what admission did is no drift, and a restart changes no answer.
//! 2. Nothing is destroyed on a guess. A child is replaced only when the desired object's body has
//!    changed, and each write is conditional on the state that was judged.
//!
//! Start at [`decide`] for applying a child, and at [`removal`] for letting go of one.

mod action;
pub mod admitted;
pub mod bookkeeping;
mod desired;
mod drift;
pub(crate) mod field_set;
pub mod fields;
pub mod jobs;
mod live;
mod owner;
pub mod refusal;
pub mod removal;
pub mod replacement;
pub mod witness;

pub use self::{
    action::{Action, Policy, Reason, Refusal, Refused, Repair, Situation, Take, decide},
    desired::Desired,
    drift::Drift,
    live::{LiveChild, Managers},
    owner::{Claim, Parent, ParentLink, can_own, controller, is_adoptable, unblock_owner_deletion},
};

/// The finalizer that the server adds for `--cascade=foreground`.
const FOREGROUND_FINALIZER: &str = "foregroundDeletion";

/// How a parent is being deleted, if not in the background. If both were asked for, the greater one
/// wins, since it deletes less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cascade {
    /// The parent waits for its children.
    Foreground,
    /// The children stay.
    Orphan,
}

impl Cascade {
    /// Reads it from the finalizers of an object that is being deleted.
    pub fn of(has_finalizer: impl Fn(&str) -> bool) -> Option<Self> {
        if has_finalizer("orphan") {
            Some(Self::Orphan)
        } else if has_finalizer(FOREGROUND_FINALIZER) {
            Some(Self::Foreground)
        } else {
            None
        }
    }
}

/// The `propagationPolicy` with which a child is deleted.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub enum Propagation {
    /// What the child owns goes after it. Without this, a Job would leave its pods behind.
    Background,
    /// What the child owns goes before it.
    Foreground,
    /// What the child owns stays.
    Orphan,
}
