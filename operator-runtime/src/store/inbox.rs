//! Messages for the worker that handles an object next.
//!
//! During a *pass*, which is one worker's turn with an object, the worker has the object's
//! `WorkerState` to itself. So the watch, a daemon, or a change of a related object cannot update
//! that state. Each leaves a message in the [`Inbox`] and queues the object, and the worker reads
//! the inbox between two steps.

use std::{collections::VecDeque, sync::Arc};

use operator_core::{
    object::Object,
    planner::{EventKind, HandlerIndex, Outcome, Run, Trigger},
    status::Patch,
};

use super::{ChildChange, DaemonRequest, StoredObject};

/// The most items that a list in an [`Inbox`] may have.
pub(crate) const INBOX_LIMIT: usize = 1024;
/// The most bytes of JSON that the events in an inbox may take, not counting the newest event.
const EVENT_BYTES: usize = 4 << 20;

/// What has arrived for an object since a worker last read its inbox.
#[derive(Default)]
pub(crate) struct Inbox {
    /// The object's JSON as it was first seen, if the object changed before its first pass. It may
    /// have the annotation with the handlers' progress, which a `kubectl replace` has removed
    /// since.
    pub(crate) first: Option<StoredObject>,
    /// Watch events for `on::event` handlers, oldest first.
    pub(crate) events: VecDeque<(EventKind, StoredObject)>,
    /// How many events were dropped to make room for newer events.
    pub(crate) events_dropped: usize,
    /// Handlers that a related object or an `on::source` function has triggered, each with the
    /// reason.
    pub(crate) triggers: Vec<(HandlerIndex, Arc<Trigger>)>,
    /// Changes of the object's children. A change does not wake the handler that made it.
    pub(crate) children: Vec<(ChildChange, Arc<Trigger>)>,
    /// A child has lost its label, or has come from a backup, so the worker must label and annotate
    /// it as this object's child again.
    pub(crate) must_claim_children: bool,
    /// The writes that daemons have asked for, and are waiting for.
    pub(crate) checkpoints: Vec<DaemonRequest>,
    /// What daemons have put into their `Edit`, oldest first.
    pub(crate) daemon_edits: VecDeque<(HandlerIndex, Patch)>,
    pub(crate) daemons_ended: Vec<EndedDaemon>,
}

/// A daemon that has returned, failed or been cancelled.
pub(crate) struct EndedDaemon {
    pub(crate) run: Run,
    /// The state of the object that the daemon was started with.
    pub(crate) seen: Arc<Object>,
    pub(crate) outcome: Outcome,
}

impl Inbox {
    /// Adds a watch event. If the inbox is full, the oldest events are dropped and counted.
    pub(super) fn push_event(&mut self, kind: EventKind, state: StoredObject) {
        let mut bytes: usize = self.events.iter().map(|(_, state)| state.json.len()).sum();
        while self.events.len() >= INBOX_LIMIT || bytes > EVENT_BYTES {
            let Some((_, oldest)) = self.events.pop_front() else { break };
            bytes -= oldest.json.len();
            self.events_dropped += 1;
        }
        self.events.push_back((kind, state));
    }

    /// Adds a daemon's edit. If the inbox is full, the oldest edit is dropped.
    pub(crate) fn push_daemon_edit(&mut self, daemon: HandlerIndex, patch: Patch) {
        if self.daemon_edits.len() >= INBOX_LIMIT {
            self.daemon_edits.pop_front();
        }
        self.daemon_edits.push_back((daemon, patch));
    }
}
