//! The data that [`Memory`](super::Memory) keeps about pending writes.

use std::time::Duration;

use serde_json::Value;

use super::HandlerIndex;
use crate::{json::digest::Digest, object::Object, status::StatusPatch, time::Time};

/// The least time between retries of a refused write, even if the object changes constantly.
const LEAST_SPACING: Duration = Duration::from_secs(1);

/// A conditional write.
#[derive(Clone, Debug)]
pub struct Write {
    /// The body to send.
    pub patch: Value,
    pub(super) part: Part,
    /// The handler's part of the patch.
    pub(super) change: Value,
    /// It takes the object over from kopf.
    pub(super) adopts: bool,
    /// The `seq` of the record in the patch, if there is one.
    pub(super) seq: Option<u64>,
    /// It follows a conflict, and goes out as a [JSON patch](crate::json::json_patch) that others'
    /// changes do not fail.
    pub is_json_patch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    Status,
    Edit,
    Record,
}

/// A handler's unwritten changes. Other handlers' changes are merged in only while the server
/// refuses it.
#[derive(Debug, Default)]
pub(super) struct Pending {
    /// `None` for a write of the SDK's own conditions that no handler's outcome led to.
    pub(super) author: Option<HandlerIndex>,
    /// Changes of the status, each with its author.
    pub(super) status: Vec<(HandlerIndex, StatusPatch)>,
    /// Merge patches for the rest of the object, each with its author.
    pub(super) edits: Vec<(HandlerIndex, Value)>,
    /// Its author is still running, and waits for this write before its next step.
    pub(super) is_for_step: bool,
    pub(super) counted: bool,
    /// A write that got no answer and so may have been applied, and the state that it was based on.
    pub(super) unconfirmed: Option<Box<(Write, Object)>>,
}

/// A part of the status that the SDK derives from handlers' outcomes.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Derived {
    /// The condition of this type.
    Condition(String),
    /// `observedGeneration`, `Reconciling` and `Stalled`.
    Kstatus,
}

/// A [`Derived`] part that is to be brought up to date.
#[derive(Debug)]
pub(super) struct Outdated {
    pub(super) part: Derived,
    /// The handler that finished last, if one did.
    pub(super) author: Option<HandlerIndex>,
    /// The generation that it saw.
    pub(super) generation: Option<i64>,
    /// What was wrong when it finished. A newer state of the object may have reset that since.
    pub(super) problem: Option<Problem>,
    /// Its own error, if that is ignored.
    pub(super) ignored: Option<Problem>,
    /// How many handlers have finished on this generation while others were due.
    pub(super) runs: usize,
    /// It goes out with the next status write, and is then up to date.
    pub(super) is_decided: bool,
}

/// Why a handler has not succeeded.
#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub(super) reason: String,
    pub(super) message: String,
    /// It does not go away by itself.
    pub(super) is_final: bool,
}

/// Who put the operator's finalizer on, as far as this process has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum FinalizerOwner {
    #[default]
    Unknown,
    Nobody,
    Us,
    /// Another release or installation of this operator.
    Peer,
}

/// The changes that a handler with a `debounce` has yet to run for.
#[derive(Debug)]
pub(super) struct Debounce {
    pub(super) handler: HandlerIndex,
    /// Its input when it was last looked at.
    pub(super) input: Option<Digest>,
    pub(super) first: Time,
    pub(super) last: Time,
}

/// Counts rounds of writes since the last external cause.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LoopDetector {
    pub(super) authors: u64,
    pub(super) rounds: u32,
}

/// A pause before a write is tried again.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) since: Time,
    /// `None` once the pause has expired. `failures` is kept until the write succeeds.
    pub(super) until: Option<Time>,
    pub(super) failures: u32,
    /// The server refused the write, as opposed to being unavailable.
    pub(super) refused: bool,
    /// A change of the object ends the pause.
    pub(super) lifts: bool,
    /// The object has changed since the write was first refused.
    pub(super) overtaken: bool,
}

impl Block {
    pub(super) fn pause(now: Time, until: Time) -> Self {
        Self {
            since: now,
            until: Some(until),
            failures: 0,
            refused: false,
            lifts: true,
            overtaken: false,
        }
    }

    pub(super) fn expire(&mut self, now: Time) {
        self.until.take_if(|until| *until <= now);
    }

    pub(super) fn object_changed(&mut self) {
        self.overtaken |= self.refused;
        self.lift();
    }

    /// Notes that there is a newer outcome. Returns whether the blocked one had been refused.
    pub(super) fn superseded(&mut self) -> bool {
        if self.refused {
            self.lift();
        }
        self.refused
    }

    fn lift(&mut self) {
        if self.lifts {
            self.until = self.until.min(Some(self.since + LEAST_SPACING));
        }
    }
}

/// Why no handler can run for an object until a person acts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Hold {
    Undecodable,
    /// The record names a create handler that the operator no longer has.
    HandlerRenamed,
    RecordTooNew,
    KopfStateUnreadable,
}

impl Hold {
    /// The reason of the Event that reports it.
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Undecodable => "Undecodable",
            Self::HandlerRenamed => "HandlerHeld",
            Self::RecordTooNew => "RecordTooNew",
            Self::KopfStateUnreadable => "KopfStateUnreadable",
        }
    }
}
