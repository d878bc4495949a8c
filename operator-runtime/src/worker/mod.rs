//! Workers, which run an object's handlers and write their results.
//!
//! A worker takes an object from the queue and makes a *pass* over it. In a pass it asks the
//! planner for a step, carries the step out, and asks again, until there is nothing to do but wait.
//! The planner makes every decision and does no I/O. The worker does the I/O.
//!
//! An object has one worker at a time, and a pass is cancelled as soon as this replica no longer
//! holds the Lease of the object's shard.
//!
//! A replica *drains* before it gives up a Lease, as at shutdown: running handlers finish and their
//! results are written, but no new handler starts.
//!
//! `pool.rs` runs the workers. This file begins and ends a pass, and `steps.rs` has the loop in
//! between. The other files each add the methods of [`Pass`] for one kind of step.

mod attempt;
mod call;
mod checkpoint;
mod children;
mod daemon;
mod during;
mod events;
mod inbox;
mod limits;
mod pool;
mod prediction;
mod report;
mod steps;
mod version;
mod write;

use std::{collections::VecDeque, sync::Arc};

use operator_core::{
    children::Cascade,
    object::Object,
    planner::{Event, EventKind, HandlerIndex, Lifecycle, Memory, Notice, Planner},
    time::Time,
};

use crate::{
    clock,
    cluster::{Cluster, Resource},
    handler::Env,
    ownership::HeldLease,
    registry::{Functions, ObjectMatcher, Registry},
    store::{Presence, Priority, StoreEntry, StoredObject, Ticket, TrackedObject, WorkerState},
};

use self::pool::Seat;
pub(crate) use self::{
    pool::run,
    prediction::{LONGEST_CALL, Prediction, predict},
};

/// One worker's pass over one object.
struct Pass<'a> {
    env: &'a Env,
    registry: &'a Arc<Registry>,
    cluster: &'a Arc<Cluster>,
    resource: &'a Resource,
    /// The user's functions for `resource`.
    functions: &'a Functions,
    entry: &'a Arc<StoreEntry>,
    lease: Arc<HeldLease>,
    /// Which of the entry's objects this pass is for.
    uid: Arc<str>,
    /// What workers remember about the object between passes. It is taken out of the entry until
    /// the pass ends, so that using it needs no lock.
    worker_state: Box<WorkerState>,
    /// The state that the planner is shown. The store may have a newer state until `catch_up`.
    stored: StoredObject,
    /// `stored`, in the form that the planner reads.
    object: Arc<Object>,
    /// The object's presence as of the last `catch_up`.
    presence: Presence,
    /// Whether the object's deletion is in the foreground or orphans its children, as of the last
    /// `catch_up`.
    cascade: Option<Cascade>,
    /// The planner's last step was `Step::Limited`: a handler is due, but may not start yet.
    is_limited: bool,
    /// Warnings that a *rival*, which is another controller, keeps undoing the operator's writes.
    /// They wait here until `name_the_rival` has looked up that controller's name.
    about_a_rival: Vec<Notice>,
    /// The worker's place in the pool. `None` in a pass for the command `plan`.
    seat: Option<&'a mut Seat>,
    /// Watch events that were taken from the inbox, and that `on::event` has yet to get.
    events: VecDeque<(EventKind, StoredObject)>,
    /// The granted ticket of the handler that is about to be called, if that handler has a limit.
    ticket: Option<(HandlerIndex, Arc<Ticket>)>,
    /// `Some` only in a pass for the command `plan`.
    prediction: Option<Box<Prediction>>,
}

/// Why a pass has ended. A time says when to queue the object, even if nothing wakes it.
enum End {
    /// The planner has nothing to do now.
    Rest(Option<Time>),
    /// There may be work, but something is in the way, such as a failed request or a drain.
    Wait(Option<Time>),
    /// The pass has used up its steps, and the object goes to the back of the queue.
    Yield,
    /// The object is gone or out of scope, and this was its last pass.
    Forget,
}

/// Whether an object that has had no pass yet may have its first now.
fn may_have_first_pass(
    cluster: &Cluster,
    entry: &Arc<StoreEntry>,
    presence: Presence,
    lease: &HeldLease,
) -> bool {
    if is_left_to_next_holder(presence, lease) {
        return false;
    }
    // An object whose namespace has left the scope only needs a last pass, to take the finalizer
    // off. That pass must not wait for a list, which may never come.
    presence == Presence::OutOfScope || cluster.is_ready_for(entry, lease)
}

/// Whether this replica is giving up `lease`, and leaves an object's new work to the next holder.
/// A deleted object's work is never left, since the next holder will not see that object.
fn is_left_to_next_holder(presence: Presence, lease: &HeldLease) -> bool {
    presence != Presence::Gone && lease.stopping.is_cancelled()
}

/// The worker state with which an object begins its first pass.
fn first_worker_state(resource: &Resource, tracked: &TrackedObject) -> Box<WorkerState> {
    Box::new(WorkerState {
        memory: Memory::new(tracked.existed_at_start),
        decodable: None,
        stale: false,
        is_gone_out_of_scope: false,
        version_reads: 0,
        must_claim_children: !resource.child_kinds.is_empty(),
        handler_resources: None,
    })
}

impl<'a> Pass<'a> {
    /// Begins a pass on the entry's oldest object. Returns `None` if that object is not this
    /// replica's to handle, or cannot have its first pass yet.
    fn begin(
        env: &'a Env,
        registry: &'a Arc<Registry>,
        entry: &'a Arc<StoreEntry>,
    ) -> Option<Self> {
        let cluster = &env.cluster;
        let resource = &cluster.resources[entry.resource];
        let mut state = entry.lock();
        let tracked = state.oldest()?;
        if !tracked.is_ours() {
            return None;
        }
        let lease = tracked.lease.clone()?;
        let presence = tracked.presence;
        let is_first_pass = !tracked.visited;
        if is_first_pass && !may_have_first_pass(cluster, entry, presence, &lease) {
            return None;
        }
        tracked.visited = true;
        let mut worker_state =
            tracked.worker_state.take().unwrap_or_else(|| first_worker_state(resource, tracked));
        if presence == Presence::FilteredOut {
            // The watch no longer delivers this object, so the store's copy may be out of date.
            worker_state.stale = true;
        }
        let uid = tracked.uid.clone();
        let stored = tracked.newest.clone();
        let cascade = tracked.cascade;
        drop(state);

        let object = Arc::new(Object::shared(&stored.json.text()));
        if is_first_pass {
            report::warn_of_kopf(cluster, resource, &object);
        }
        Some(Self {
            env,
            registry,
            cluster,
            resource,
            functions: &registry.by_resource[entry.resource],
            entry,
            lease,
            uid,
            worker_state,
            stored,
            object,
            presence,
            cascade,
            is_limited: false,
            about_a_rival: Vec::new(),
            seat: None,
            events: VecDeque::new(),
            ticket: None,
            prediction: None,
        })
    }

    /// Ends the pass. Returns when to queue the object, even if nothing wakes it.
    fn end(mut self, end: End) -> Option<Time> {
        let mut trouble = self.planner(|planner| planner.trouble());
        trouble.limited = self.is_limited;
        for notice in std::mem::take(&mut self.about_a_rival) {
            report::publish(self.cluster, self.resource, &self.object, notice);
        }
        self.drop_needless_dependencies();
        if let End::Wait(_) = end {
            self.give_up_tickets();
        }
        let Self { cluster, resource, entry, uid, worker_state, mut events, .. } = self;
        if let End::Forget = end {
            let has_next_object = resource.store.forget(entry, &uid);
            if has_next_object {
                cluster.queue.wake(entry, Priority::Live);
            }
            return None;
        }
        entry.with_tracked(&uid, |tracked| {
            tracked.worker_state = Some(worker_state);
            tracked.trouble = trouble;
            // Undelivered events go back into the inbox, ahead of those that have come since.
            if !events.is_empty() {
                events.append(&mut tracked.inbox().events);
                tracked.inbox().events = events;
            }
        });
        if let End::Rest(requeue_at) | End::Wait(requeue_at) = end {
            return requeue_at;
        }
        // The pass has yielded.
        cluster.queue.wake(entry, Priority::Timed);
        None
    }

    /// Whether this replica is giving up the Lease, and so starts no new handler for the object.
    fn is_draining(&self) -> bool {
        is_left_to_next_holder(self.presence, &self.lease)
    }

    /// Whether the resource's status is written through `/status`.
    fn has_status_subresource(&self) -> bool {
        self.resource.served().is_some_and(|served| served.status_subresource)
    }

    /// Whether the object is live, being deleted, gone or out of scope. The object's JSON shows
    /// only the first two, so the store's presence decides the others.
    fn lifecycle(&self) -> Lifecycle {
        let shown = Lifecycle::of(&self.object);
        // `None` sorts before `Some`, so the cascade stays known after its finalizer has gone.
        let cascade = self.cascade.max(shown.cascade());
        match self.presence {
            Presence::OutOfScope => {
                Lifecycle::OutOfScope { exists: !self.worker_state.is_gone_out_of_scope }
            }
            Presence::Gone => Lifecycle::Gone(cascade),
            _ if shown.is_deleted() => Lifecycle::Deleting(cascade),
            _ => Lifecycle::Live,
        }
    }

    /// Calls the planner with the object's memory and state. The notices that the planner raises
    /// are then published as log lines and Events.
    fn planner<T>(&mut self, ask: impl FnOnce(&mut Planner<'_>) -> T) -> T {
        let mut notices: Vec<Notice> = Vec::new();
        let mut planner = Planner {
            status_subresource: self.has_status_subresource(),
            lifecycle: self.lifecycle(),
            rules: &self.resource.rules,
            object: &self.object,
            memory: &mut self.worker_state.memory,
            now: clock::now(),
            skew: clock::skew(),
            notices: &mut notices,
        };
        let answer = ask(&mut planner);
        for notice in notices {
            match &mut self.prediction {
                Some(prediction) => prediction.note(notice),
                None if notice.has_a_rival() => self.about_a_rival.push(notice),
                None => report::publish(self.cluster, self.resource, &self.object, notice),
            }
        }
        answer
    }

    /// Like [`Self::planner`], for a state of the object other than the present state.
    fn planner_at<T>(&mut self, state: &Arc<Object>, ask: impl FnOnce(&mut Planner<'_>) -> T) -> T {
        let present = std::mem::replace(&mut self.object, state.clone());
        let answer = self.planner(ask);
        self.object = present;
        answer
    }

    fn tell_planner(&mut self, event: Event<'_>) {
        self.planner(|planner| planner.handle(event));
    }

    /// Makes the matcher, which decodes the present state into the handlers' types and calls their
    /// `when` filters. The results that earlier handlers have returned, and that the server has not
    /// stored yet, are laid over that state.
    fn matcher(&mut self) -> ObjectMatcher<'a> {
        // An object that no longer decodes must still be cleaned up, so for a deleted object the
        // matcher may fall back on the last state that did decode.
        let fallback =
            if self.lifecycle().is_deleted() { self.worker_state.decodable.clone() } else { None };
        let json = match self.planner(|planner| planner.overlaid()) {
            Some(overlaid) => overlaid.json(),
            None => self.stored.json.text(),
        };
        ObjectMatcher::new(&self.functions.handlers, json, fallback, &self.object)
    }

    /// Makes `stored` the state that the planner is shown.
    fn set_state(&mut self, stored: StoredObject) {
        self.object = Arc::new(Object::shared(&stored.json.text()));
        self.stored = stored;
    }
}
