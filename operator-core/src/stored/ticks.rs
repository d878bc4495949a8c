//! What the record stores about one timer, so that its schedule outlasts a restart. docs/record.md
//! has the format.

use serde::{Deserialize, Serialize};

use crate::{json::digest::Digest, time::Time};

/// One timer's last and next tick. Times are on the wall clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticks {
    /// The digest of the schedule from which `next` was worked out.
    pub schedule: Digest,
    /// The last tick that has succeeded, or has failed for good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last: Option<Time>,
    /// The tick that is under way, or else the one that comes next.
    pub next: Time,
    /// Why the latest attempt has not succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trouble: Option<TickTrouble>,
}

/// How a tick's latest attempt has ended, if not in success.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TickTrouble {
    /// The tick `next` has returned `Waiting`. It is finished before any later tick begins.
    Waiting,
    /// The tick `next` has failed, and is tried again until a later tick is due.
    Retrying,
    /// The tick `last` has failed for good.
    Failed {
        /// Its error.
        error: String,
        /// The reason for conditions, if the error gave one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
}

/// A tick that has had an attempt, and has not succeeded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BegunTick {
    /// The time that it is for. Its idempotency key is made of this, so neither an edit nor a step of
    /// the clock may move it.
    pub scheduled: Time,
    /// Its last attempt has returned `Waiting`.
    pub is_waiting: bool,
}

impl Ticks {
    /// For the command `retry`: a tick that has failed for good is due again.
    pub(crate) fn retry(&mut self) {
        if matches!(self.trouble, Some(TickTrouble::Failed { .. })) {
            self.next = self.last.unwrap_or(self.next);
            self.trouble = Some(TickTrouble::Retrying);
        }
    }

    /// What to store while the result of the last tick has yet to be written. After a crash, that
    /// tick then runs again.
    pub(crate) fn with_last_unfinished(&self) -> Self {
        match (self.last, &self.trouble) {
            (Some(last), None) => {
                Self { next: last, trouble: Some(TickTrouble::Retrying), ..self.clone() }
            }
            _ => self.clone(),
        }
    }
}
