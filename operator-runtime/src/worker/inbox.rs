//! Brings a pass up to date with what has happened to its object meanwhile.
//!
//! While a worker waits for a handler or a request, the watch may store a newer state, and others
//! may leave messages in the object's [`Inbox`]. Between two steps the worker *catches up*: it
//! takes both from the entry, and tells the planner.

use std::{collections::VecDeque, sync::Arc};

use operator_core::{
    children::Cascade,
    object::Object,
    planner::{Author, Event, HandlerIndex, Wake},
    status::Patch,
};

use super::Pass;
use crate::{
    handler::span,
    store::{ChildChange, EndedDaemon, Inbox, Presence, StoredObject, TrackedObject},
};

/// What the store knows about the object. It is copied out, so that the entry's lock is held only
/// briefly.
pub(super) struct News {
    newest: StoredObject,
    presence: Presence,
    cascade: Option<Cascade>,
}

impl News {
    pub(super) fn of(tracked: &TrackedObject) -> Self {
        Self {
            newest: tracked.newest.clone(),
            presence: tracked.presence,
            cascade: tracked.cascade,
        }
    }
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
        let news = News::of(tracked);
        drop(state);

        let has_changed = self.take_in(news);
        let has_messages = inbox.is_some();
        if let Some(inbox) = inbox {
            self.read_inbox(*inbox);
        }
        has_changed || has_messages
    }

    /// Updates the pass with what the store knows. Returns whether the object's state or presence
    /// has changed.
    pub(super) fn take_in(&mut self, News { newest, presence, cascade }: News) -> bool {
        let has_new_state = newest.version != self.stored.version;
        if has_new_state {
            self.set_state(newest);
        } else {
            // The version is the same. Share the store's copy of the JSON, and free the pass's
            // copy.
            self.stored = newest;
        }
        let has_new_presence = presence != self.presence;
        if has_new_presence && presence == Presence::FilteredOut {
            // The watch no longer delivers this object, so the store's copy may be out of date.
            self.worker_state.stale = true;
        }
        self.presence = presence;
        self.cascade = cascade;
        has_new_state || has_new_presence
    }

    /// Passes each message on to the planner, or keeps it for a later step of this pass.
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
        // A state that was replaced before the first pass may have the annotation with the
        // handlers' progress, which a `kubectl replace` has removed since.
        if let Some(first) = first {
            self.planner_at(&Arc::new(Object::shared(&first.json.text())), |planner| {
                planner.recall()
            });
        }
        self.events.extend(events);
        if events_dropped > 0 {
            let _entered = span(&self.object, "").entered();
            tracing::warn!("`on::event` cannot keep up; {events_dropped} events were dropped");
        }
        for (handler, trigger) in triggers {
            self.tell_planner(Event::Woken(Wake::Reader(handler, trigger)));
        }
        for (change, trigger) in children {
            let author = self.take_author(change);
            self.tell_planner(Event::Woken(Wake::Child { author, trigger }));
        }
        self.pass_on_daemon_edits(daemon_edits);
        for EndedDaemon { run, seen, outcome } in daemons_ended {
            if let Some(resources) = &mut self.worker_state.handler_resources {
                resources.daemons.retain(|(daemon, _)| *daemon != run.handler);
            }
            self.tell_planner(Event::Finished { run: &run, seen: &seen, outcome });
        }
    }

    pub(super) fn pass_on_daemon_edits(&mut self, edits: VecDeque<(HandlerIndex, Patch)>) {
        for (handler, patch) in edits {
            self.tell_planner(Event::Edited {
                handler,
                changes: vec![patch].into(),
                generation: None,
            });
        }
    }

    /// Who made this change of a child: one of the object's handlers, or somebody else. This uses
    /// up the note in `OwnWrites`. The planner does not wake a handler for its own change.
    fn take_author(&self, change: ChildChange) -> Author {
        if change == ChildChange::Unknown {
            return Author::Unknown;
        }
        let resources = self.worker_state.handler_resources.as_ref();
        let key = resources.and_then(|resources| resources.own_writes.take(change));
        let handler = key.and_then(|key| self.resource.rules.index_of(&key));
        handler.map_or(Author::Other, Author::Handler)
    }
}
