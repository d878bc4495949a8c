//! Collects what one object's handlers would have done in a real run. The dry run of the command
//! `plan` fills a [`Trace`] as the handlers send requests, and `plan` then prints it.
//!
//! A handler decides how many requests it makes and how much it reads, so a trace limits the writes
//! and the secret values that it takes in.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use http::Method;
use serde_json::Value;

use super::exchange::WholeReply;
use crate::{
    backoff::fingerprint,
    failure::Failure,
    plan::{PacedRestart, Target, is_for_lack_of},
    redact::Scrubber,
};

/// The most distinct writes that a trace takes in. The refusals, the warnings and the unpredicted
/// effects each have this limit too.
const MOST_ENTRIES: usize = 10_000;
/// The limit on the JSON from which secret values are collected. The scrubber stores each value in
/// several encodings, which take many times the value's size.
const MOST_SECRET_BYTES: usize = 256 << 10;

/// What one object's handlers would have done.
///
/// A trace goes through these states:
///
/// - **Recording.** The handlers run. Each write is sent as a dry run, and is added to `writes` if
///   the server accepts it, or else to `refusals`. After a delete the object reads as missing, and
///   can be created again.
/// - **Repeating.** A handler is called a second time, to find output that differs from call to
///   call, such as a random password. A write that was sent before gets the same reply, with no
///   request. Any other accepted write is added to `varying`. Recorded deletes are ignored, so the
///   handler finds the cluster as it did the first time. Afterwards the trace records again.
/// - **Finished.** [`DryRun::trace`](super::DryRun::trace) adds the secret values that were read
///   elsewhere in the process, and returns the trace.
#[derive(Default)]
pub struct Trace {
    /// The writes that the server accepted, in order.
    pub writes: Vec<DryWrite>,
    /// Why the server refused the latest write to each object. A handler may go on regardless.
    pub refusals: BTreeMap<Target, Failure>,
    /// What the server warned of when it accepted a write, such as a pod template that Pod Security
    /// would refuse.
    pub server_warnings: BTreeSet<(Target, String)>,
    /// What `plan` cannot know the effect of, such as a request that has no dry run.
    pub unpredicted: BTreeSet<String>,
    /// The operator's own warnings, which a real run would post as Events.
    pub warnings: BTreeSet<String>,
    /// The secret values in what was handed to the handlers.
    pub scrubber: Scrubber,
    /// The handlers may have read a secret value that `scrubber` does not know, as when they have
    /// listed Secrets. `plan` must then show no values at all.
    pub hides_values: bool,
    /// The objects that a handler wrote differently when it was called again.
    pub varying: Vec<Target>,
    /// What is known about the restart of each workload whose restarts are paced.
    pub restarts: BTreeMap<Target, PacedRestart>,
    pub(super) phase: Phase,
    /// The total size of the objects that the handlers have read and that have secret fields.
    secret_bytes: usize,
    /// The fingerprints of the objects that `secret_bytes` counts.
    secret_objects: HashSet<u64>,
    /// The reply to each write, by the request's fingerprint.
    replies: HashMap<u64, WholeReply>,
}

/// The state of an unfinished [`Trace`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Recording,
    Repeating,
}

/// A write that the server accepted as a dry run.
pub struct DryWrite {
    /// What was written to.
    pub target: Target,
    /// What a real write would have done.
    pub effect: Effect,
}

/// What a write would have done to its object.
pub enum Effect {
    /// The object would be created like this.
    Create(Value),
    /// The object would change.
    Update {
        /// The object as it is stored.
        before: Value,
        /// The object after the write.
        after: Value,
    },
    /// The object would be created again, after an earlier write has deleted it.
    Replace {
        /// The object as it is stored.
        before: Value,
        /// The new object.
        after: Value,
        /// Whether `after` has the server's defaults. If not, the server could not try the new
        /// object out, and `after` is the request's body.
        has_defaults: bool,
    },
    /// The object would be deleted. The value is the object as it is stored.
    Delete(Value),
    /// A write whose effect cannot be shown as a change to an object, such as a Pod's `eviction` or
    /// the deletion of a collection.
    Other(Method),
}

impl Trace {
    /// Whether further writes must be refused.
    pub(super) fn is_full(&self) -> bool {
        self.replies.len() >= MOST_ENTRIES
    }

    pub(super) fn add_unpredicted(&mut self, what: String) {
        if self.unpredicted.len() < MOST_ENTRIES {
            self.unpredicted.insert(what);
        }
    }

    pub(super) fn add_warning(&mut self, warning: String) {
        if self.phase == Phase::Recording && self.warnings.len() < MOST_ENTRIES {
            self.warnings.insert(warning);
        }
    }

    pub(super) fn add_server_warnings(&mut self, target: &Target, warnings: &[String]) {
        for warning in warnings {
            if self.phase == Phase::Recording && self.server_warnings.len() < MOST_ENTRIES {
                self.server_warnings.insert((target.clone(), warning.clone()));
            }
        }
    }

    pub(super) fn add_refusal(&mut self, target: Target, refusal: Failure) {
        if self.phase == Phase::Recording && self.refusals.len() < MOST_ENTRIES {
            self.refusals.insert(target, refusal);
        }
    }

    /// The missing object that caused `refusal`, if an earlier write of this trace would have
    /// created that object. An example is a Namespace that was created only as a dry run.
    pub(super) fn creation_behind(&self, refusal: &Failure) -> Option<Target> {
        let creation = self.writes.iter().find(|write| {
            matches!(write.effect, Effect::Create(_)) && is_for_lack_of(refusal, &write.target)
        })?;
        Some(creation.target.clone())
    }

    /// Records a write that was sent. `write` is `None` if the server refused it.
    pub(super) fn record(
        &mut self,
        request_fingerprint: u64,
        reply: WholeReply,
        write: Option<DryWrite>,
    ) {
        if let Some(write) = write {
            self.add_server_warnings(&write.target, &reply.warnings);
            self.add_write(write);
        }
        self.replies.insert(request_fingerprint, reply);
    }

    fn add_write(&mut self, write: DryWrite) {
        if self.phase == Phase::Repeating {
            self.varying.push(write.target);
            return;
        }
        // The server has now accepted a write to this object, so an earlier refusal no longer
        // matters. For example, a child's update was refused, and the child is replaced instead.
        if write.target.name.is_some() {
            self.refusals.remove(&write.target);
        }
        self.writes.push(write);
    }

    /// While a handler is called a second time, the reply that the same request got earlier. `None`
    /// means that the request must be sent.
    pub(super) fn reply_to_repeat(&self, request_fingerprint: u64) -> Option<WholeReply> {
        match self.phase {
            Phase::Recording => None,
            Phase::Repeating => self.replies.get(&request_fingerprint).cloned(),
        }
    }

    /// The last state of an object, if the latest write to the object has deleted it.
    pub(super) fn deleted(&self, target: &Target) -> Option<Value> {
        // The second call of a handler must find the object as the first call did.
        if self.phase == Phase::Repeating {
            return None;
        }
        let latest = self.writes.iter().rfind(|write| write.target == *target)?;
        match &latest.effect {
            Effect::Delete(before) => Some(before.clone()),
            _ => None,
        }
    }

    /// Counts `json`, an object with secret fields, against [`MOST_SECRET_BYTES`]. Returns whether
    /// the caller should collect the object's secret values: not if they were collected before, and
    /// not if the limit is passed. Passing the limit sets `hides_values`.
    pub(super) fn admit_secrets(&mut self, json: &[u8]) -> bool {
        if self.secret_bytes > MOST_SECRET_BYTES {
            return false;
        }
        let is_new = self.secret_objects.insert(fingerprint(json));
        if !is_new {
            return false;
        }
        self.secret_bytes += json.len();
        if self.secret_bytes > MOST_SECRET_BYTES {
            self.hides_values = true;
            return false;
        }
        true
    }
}
