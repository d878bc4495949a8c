//! Brings a pass up to date with what has happened to its object meanwhile.
//!
//! While a worker waits for a handler or a request, the watch may store a newer state, and others
//! may leave messages in the object's [`Inbox`]. Between two steps the worker *catches up*: it
//! takes both from the entry, and tells the planner.

use std::{collections::BTreeMap, sync::Arc};

use operator_core::{
    object::Object,
    planner::{HandlerIndex, HandlerKind, Rules, Trigger},
};

use super::Pass;
use crate::{
    handler::span,
    store::{ChildChange, EndedDaemon, Inbox, Presence},
};

/// A handler to trigger. Triggers with the same target merge, and the last reason is kept.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    handler: HandlerIndex,
    /// Another of the object's reconcilers made the change, so the two may be in a loop.
    is_from_own_handler: bool,
}

impl Pass<'_> {
    /// Reads the entry's newest state and its inbox. Returns whether there was anything new.
    pub(super) fn catch_up(&mut self) -> bool {
        let mut state = self.entry.lock();
        let Some(tracked) = state.tracked(&self.uid) else { return false };
        let mut inbox = tracked.inbox.take();
        // The inbox is bounded and `self.events` is not. So new events stay in the entry until the
        // events that this pass has taken before are delivered.
        if let Some(inbox) = &mut inbox
            && !inbox.events.is_empty()
            && !self.events.is_empty()
        {
            tracked.inbox().events = std::mem::take(&mut inbox.events);
        }
        self.worker_state.memory.note_cascade(tracked.cascade);
        let newest = tracked.newest.clone();
        let presence = tracked.presence;
        drop(state);

        let has_new_state = newest.version != self.stored.version;
        if has_new_state {
            self.set_state(newest);
        } else {
            // Share the store's copy of the bytes, and free ours.
            self.stored = newest;
        }
        let has_new_presence = presence != self.presence;
        if has_new_presence && presence == Presence::FilteredOut {
            // The watch no longer delivers this object, so the store's copy may be out of date.
            self.worker_state.stale = true;
        }
        self.presence = presence;
        self.planner(|planner, _| planner.set_in_scope(presence != Presence::OutOfScope));
        if presence == Presence::Gone {
            self.worker_state.memory.mark_gone();
        }
        let has_messages = inbox.is_some();
        if let Some(inbox) = inbox {
            self.read_inbox(*inbox);
        }
        has_new_state || has_new_presence || has_messages
    }

    fn read_inbox(&mut self, inbox: Inbox) {
        let Inbox {
            first,
            events,
            events_dropped,
            triggers,
            children,
            must_claim_children,
            checkpoints,
            daemon_edits,
            daemons_ended,
        } = inbox;
        if must_claim_children {
            self.worker_state.must_claim_children = true;
        }
        if !checkpoints.is_empty() {
            self.worker_state.resources().checkpoints.extend(checkpoints);
        }
        if let Some(first) = first {
            self.planner(|planner, _| planner.recall(&Object::shared(&first.json.text())));
        }
        self.events.extend(events);
        if events_dropped > 0 {
            let _entered = span(&self.object, "").entered();
            tracing::warn!("`on::event` cannot keep up; {events_dropped} events were dropped");
        }
        self.pass_on_triggers(triggers, children);
        for (daemon, patch) in daemon_edits {
            self.planner(|planner, _| planner.edited(daemon, vec![patch]));
        }
        for EndedDaemon { run, seen, outcome } in daemons_ended {
            if let Some(resources) = &mut self.worker_state.handler_resources {
                resources.daemons.retain(|(daemon, _)| *daemon != run.handler);
            }
            self.planner(|planner, _| planner.finished(&run, &seen, outcome));
        }
    }

    /// Tells the planner which handlers are triggered: those named in `triggers`, and for each
    /// change of a child every reconciler but the one that made the change.
    fn pass_on_triggers(
        &mut self,
        triggers: Vec<(HandlerIndex, Arc<Trigger>)>,
        children: Vec<(ChildChange, Arc<Trigger>)>,
    ) {
        let rules = &self.resource.rules;
        let mut merged = BTreeMap::new();
        for (handler, reason) in triggers {
            merged.insert(Target { handler, is_from_own_handler: false }, reason);
        }
        for (change, reason) in children {
            let author = self.take_author(change);
            // The sweep is the SDK's own handler for children. It puts marks on them, and the
            // reconcilers run after that anyway.
            if author.as_ref().is_some_and(|author| is_sweep(rules, author)) {
                continue;
            }
            for (index, handler) in rules.indexed() {
                let is_author = author.as_ref() == Some(&handler.key);
                if matches!(handler.kind, HandlerKind::Reconcile) && !is_author {
                    let target = Target { handler: index, is_from_own_handler: author.is_some() };
                    merged.insert(target, reason.clone());
                }
            }
        }
        for (Target { handler, is_from_own_handler }, reason) in merged {
            self.planner(|planner, _| planner.trigger(handler, reason, is_from_own_handler));
        }
    }

    /// The key of the object's handler that made `change`; `None` if somebody else made it.
    fn take_author(&self, change: ChildChange) -> Option<Arc<str>> {
        self.worker_state.handler_resources.as_ref()?.own_writes.take(change)
    }
}

fn is_sweep(rules: &Rules, key: &str) -> bool {
    let mut handlers = rules.handlers.iter();
    handlers.any(|handler| matches!(handler.kind, HandlerKind::Sweep) && *handler.key == *key)
}
