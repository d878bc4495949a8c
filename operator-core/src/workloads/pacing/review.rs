//! When a turn ends, and when it halts the rollout.
//!
//! This goes by the workload's status alone, so it needs no call of the workload's handler. That
//! handler may be failing, or may have finished for good. The first row that fits decides:
//!
//! | The workload | Its turn |
//! |---|---|
//! | Has the turn's template on every pod, and all pods are ready | Ends |
//! | Has halted the rollout, and is healthy again and held | Goes on, and the halt ends |
//! | Has made progress | Goes on, with its time starting anew |
//! | Has made no progress for less than the timeout | Goes on |
//! | Is healthy and held, as by the handler of `Members` | Is given back |
//! | Was unready before its turn, or never got the turn's template | Is given back |
//! | Is unready, or its controller cannot make the new pods | Halts the rollout |

use std::time::Duration;

use super::{PodCounts, TemplateDigest, Turn};
use crate::time::Time;

/// A time of progress that is further in the future than this comes from a clock that was wrong. The
/// turn would not time out until then, so its time starts anew.
const LARGEST_SKEW: Duration = Duration::from_secs(60);

/// A workload that holds a turn, as it is now.
#[derive(Clone, Copy)]
pub struct Sighting {
    /// The template that it has, if its annotation says so.
    pub applied: Option<TemplateDigest>,
    /// Its pods.
    pub pods: PodCounts,
}

/// What is to become of a turn.
#[derive(Clone, Debug, PartialEq)]
pub enum Review {
    /// Nothing changes.
    Unchanged,
    /// The restart is complete.
    Finished,
    /// The restart is not complete, but it must not hold up the others any longer.
    GivenBack,
    /// The turn goes on in this state, which may have begun or ended a halt.
    Changed(Box<Turn>),
}

impl Turn {
    /// Decides by the table at the top of the file. `times_out_at` is when the time for progress is
    /// up, and both times are on the wall clock.
    pub fn review(&self, seen: &Sighting, times_out_at: Time, now: Time) -> Review {
        let pods = &seen.pods;
        let has_target = seen.applied == Some(self.target);
        if has_target && pods.is_rolled_out() {
            return Review::Finished;
        }
        let is_healthy = pods.is_observed && pods.is_healthy();
        let mut next = self.clone();
        next.unready_before &= !is_healthy;
        if self.progressed_at > now + LARGEST_SKEW {
            next.progressed_at = now;
        } else if self.halted && is_healthy && pods.is_held {
            next.halted = false;
            next.progressed_at = now;
        } else if has_target && pods.progress() > self.progress {
            next.progress = pods.progress();
            next.progressed_at = now;
        } else if now >= times_out_at && !self.halted {
            let has_restarted_nothing = !has_target && !self.binding;
            // A Deployment whose new pods are refused, as by a quota, still looks healthy.
            let is_held_up = pods.is_healthy() && (pods.is_held || !has_target);
            if is_held_up || self.unready_before || has_restarted_nothing {
                return Review::GivenBack;
            }
            next.halted = true;
        }
        if next == *self { Review::Unchanged } else { Review::Changed(Box::new(next)) }
    }
}
