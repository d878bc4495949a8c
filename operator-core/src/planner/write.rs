//! One patch for the object, with what the planner must know about it when the answer comes.
//!
//! Each patch carries the `resourceVersion` that it was worked out from. So it applies to exactly
//! that state or fails, which makes it safe to send the whole list of finalizers. After a conflict,
//! the next try tests only what it changes.

use std::sync::Arc;

use serde_json::{Value, json};

use super::HandlerIndex;
use crate::{
    json::{json_patch, patch},
    object::Object,
    status::StatusPatch,
    time::Time,
};

/// The next write of what handlers have returned, and of the SDK's conditions.
pub(super) enum OutboxWrite {
    Now(Write),
    /// It changes only the SDK's conditions, and can wait until no handler can start.
    IfIdle(Write),
    None,
}

/// A conditional write.
#[derive(Clone, Debug, Default)]
pub struct Write {
    /// The body to send, as a merge patch.
    pub patch: Value,
    /// It goes to `/status`.
    pub to_status: bool,
    /// It follows a conflict, and goes out as a [JSON patch](crate::json::json_patch) that others'
    /// changes do not fail.
    pub is_json_patch: bool,
    /// The API server must refuse it instead of pruning a field. It says that a handler has
    /// succeeded, which would be untrue if part of that handler's result were lost.
    pub is_strict: bool,
    /// The name of the reconciler or timer under whose own field manager it goes, if any.
    pub owner: Option<Arc<str>>,
    /// The patch without its preconditions, the record and the finalizer.
    pub(super) change: Value,
    pub(super) status: Option<SentStatus>,
    /// Each author's merge patch for the rest of the object.
    pub(super) edits: Vec<(HandlerIndex, Value)>,
    /// The SDK's own conditions, if it changes them.
    pub(super) conditions: Option<Derived>,
    /// The `seq` of the record, if it has a record.
    pub(super) seq: Option<u64>,
    /// Identifies the record and the finalizer that it writes, for the brake.
    pub(super) record_key: Option<u64>,
    /// Its record says that this handler began an attempt at this time.
    pub(super) intent: Option<(HandlerIndex, Time)>,
    /// It takes the object over from kopf.
    pub(super) adopts: bool,
}

/// One handler's part of a write of the status.
#[derive(Clone, Debug)]
pub(super) struct SentStatus {
    pub(super) author: Option<HandlerIndex>,
    /// The author's key if this comes from the shelf; `None` for the head of the queue.
    pub(super) shelved_under: Option<Arc<str>>,
    /// The merge patch for `.status`.
    pub(super) change: Value,
}

/// What the SDK's own conditions and `observedGeneration` should say.
#[derive(Clone, Debug, Default)]
pub(super) struct Derived {
    pub(super) patches: Vec<StatusPatch>,
}

impl Write {
    /// Whether it holds nothing but the record, and perhaps the finalizer.
    pub fn is_for_record(&self) -> bool {
        !self.changes_status() && self.edits.is_empty()
    }

    pub(super) fn changes_status(&self) -> bool {
        self.status.is_some() || self.conditions.is_some()
    }

    /// The handlers whose changes it has.
    pub(super) fn authors(&self) -> impl Iterator<Item = HandlerIndex> {
        let of_status = self.status.as_ref().and_then(|status| status.author);
        of_status.into_iter().chain(self.edits.iter().map(|(author, _)| *author))
    }

    /// For a JSON patch of the record: the state to go on from, without what others wrote
    /// meanwhile. Otherwise an intent would be out of date before each attempt.
    pub fn state_after(&self, before: &Object) -> Option<Object> {
        if self.is_json_patch && self.is_for_record() && !before.body_missing() {
            Some(before.patched(&self.patch))
        } else {
            None
        }
    }

    /// What this write alone made of `before`, given the server's reply to a JSON patch.
    pub(super) fn own_effect(&self, before: &Object, reply: &Object) -> Object {
        let edits_body =
            patch::members(&self.change).any(|(key, _)| key != "metadata" && key != "status");
        let next_generation = before.generation().map(|generation| generation.saturating_add(1));
        let is_own = edits_body && reply.generation() == next_generation;
        let generation = if is_own { next_generation } else { before.generation() };
        let metadata =
            json!({"generation": generation, "resourceVersion": reply.resource_version()});
        before
            .patched(&json_patch::as_stored(&self.change, before.value(), reply.value()))
            .patched(&patch::under("metadata", metadata))
    }
}
