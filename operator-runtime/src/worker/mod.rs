//! Carries out the planner's steps. A worker holds an object for one pass, which lasts until there
//! is nothing to do but wait.

mod attempt;
mod children;
mod daemon;
mod during;
mod limits;
mod prediction;
mod report;
mod version;
mod write;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use operator_core::{
    client::LARGE_OBJECT,
    failure::{Cause, Failure},
    object::Object,
    planner::{
        EventKind, HandlerIndex, HandlerKind, Memory, Notice, Planner, Recovery, Step, Write,
    },
    time::Time,
};

use crate::{
    clock,
    cluster::{Cluster, Resource},
    handler::{Env, span},
    ownership::HeldLease,
    registry::{Functions, ObjectMatcher, Registry},
    store::{Inbox, Presence, Priority, StoreEntry, StoredObject, Ticket, WorkerState},
};

pub(crate) use self::prediction::{LONGEST_CALL, Prediction, predict};

/// After this many steps, an object that is still busy goes to the back of the queue.
const STEPS_PER_PASS: usize = 32;
/// During a drain, how often an object with an unwritten outcome is requeued.
const LAST_WRITE_POLL: Duration = Duration::from_millis(250);

struct Pass<'a> {
    env: &'a Env,
    registry: &'a Arc<Registry>,
    cluster: &'a Arc<Cluster>,
    resource: &'a Resource,
    functions: &'a Functions,
    entry: &'a Arc<StoreEntry>,
    lease: Arc<HeldLease>,
    uid: Arc<str>,
    worker_state: Box<WorkerState>,
    /// The state that is planned on.
    stored: StoredObject,
    object: Arc<Object>,
    presence: Presence,
    events: VecDeque<(EventKind, StoredObject)>,
    /// The granted ticket of the handler that is about to be called.
    ticket: Option<(HandlerIndex, Arc<Ticket>)>,
    /// Only in a pass for `plan`.
    prediction: Option<Box<Prediction>>,
}

enum End {
    /// The planner has nothing to do now.
    Rest(Option<Time>),
    /// Something keeps the pass from going on.
    Wait(Option<Time>),
    Yield,
    Forget,
}

pub(crate) async fn work(env: Env, registry: Arc<Registry>) {
    let cluster = &env.cluster;
    loop {
        let entry = cluster.queue.next().await;
        let mut requeue_at = None;
        if let Some(mut pass) = Pass::begin(&env, &registry, &entry) {
            let lease = pass.lease.clone();
            requeue_at = lease.fence(pass.run()).await.and_then(|end| pass.end(end));
        }
        cluster.queue.release(&entry, requeue_at);
    }
}

impl<'a> Pass<'a> {
    fn begin(
        env: &'a Env,
        registry: &'a Arc<Registry>,
        entry: &'a Arc<StoreEntry>,
    ) -> Option<Self> {
        let cluster = &env.cluster;
        let resource = &cluster.resources[entry.resource];
        let mut state = entry.lock();
        let tracked = state.oldest().filter(|tracked| tracked.is_ours())?;
        let lease = tracked.lease.clone()?;

        let is_left_to_others = lease.stopping.is_cancelled() && tracked.presence != Presence::Gone;
        // Letting go of an object must not wait for a list, which may never come.
        let is_ready =
            || tracked.presence == Presence::OutOfScope || cluster.is_ready_for(entry, &lease);
        if !tracked.visited && (is_left_to_others || !is_ready()) {
            return None;
        }
        let is_first = !tracked.visited;
        tracked.visited = true;
        let mut worker_state = tracked.worker_state.take().unwrap_or_else(|| {
            let memory = Memory::new(tracked.existed_at_start);
            let must_claim_children = !resource.child_kinds.is_empty();
            Box::new(WorkerState {
                memory,
                decodable: None,
                stale: false,
                version_reads: 0,
                must_claim_children,
                handler_resources: None,
            })
        });
        // The watch no longer delivers a filtered-out object, so it must be reread.
        worker_state.stale |= tracked.presence == Presence::FilteredOut;
        let (uid, stored, presence) =
            (tracked.uid.clone(), tracked.newest.clone(), tracked.presence);
        drop(state);
        let object = Arc::new(Object::shared(&stored.json.text()));
        if is_first {
            report::notice_kopf(cluster, resource, &object);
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
            events: VecDeque::new(),
            ticket: None,
            prediction: None,
        })
    }

    fn end(mut self, end: End) -> Option<Time> {
        let trouble = self.planner(|planner, object| planner.trouble(object));
        self.drop_needless_dependencies();
        if let End::Wait(_) = end {
            self.give_up_tickets();
        }
        let Self { cluster, resource, entry, uid, worker_state, mut events, .. } = self;
        if let End::Forget = end {
            if resource.store.forget(entry, &uid) {
                cluster.queue.wake(entry, Priority::Live);
            }
            return None;
        }
        entry.with_tracked(&uid, |tracked| {
            tracked.worker_state = Some(worker_state);
            tracked.trouble = trouble;
            if !events.is_empty() {
                events.append(&mut tracked.inbox().events);
                tracked.inbox().events = events;
            }
        });
        if let End::Rest(requeue_at) | End::Wait(requeue_at) = end {
            return requeue_at;
        }
        cluster.queue.wake(entry, Priority::Timed);
        None
    }

    async fn run(&mut self) -> End {
        self.catch_up();
        for _ in 0..STEPS_PER_PASS {
            // A step may await nothing, and a worker that never yields would starve the watches.
            tokio::task::coop::consume_budget().await;
            self.lease.check().await;
            if self.presence == Presence::Suspended {
                return End::Wait(None);
            }
            if self.presence == Presence::OutOfScope
                && self.planner(|planner, object| planner.gives_up_leaving(object))
            {
                return End::Forget;
            }
            let must_reread = self.worker_state.stale && self.presence != Presence::Gone;
            if must_reread && let Err(retry) = self.reread().await {
                return End::Wait(Some(retry));
            }
            if self.presence == Presence::NotFound {
                return End::Wait(None);
            }
            if let Some(recorded) =
                self.planner(|planner, object| planner.version_to_compare(object))
                && let Err(retry) = Box::pin(self.move_to_version(recorded)).await
            {
                return End::Wait(Some(retry));
            }
            let is_ready = self.is_ready();
            if is_ready
                && self.worker_state.must_claim_children
                && let Err(retry) = Box::pin(self.claim_children()).await
            {
                return End::Wait(Some(retry));
            }
            self.serve_daemons().await;
            let mut matcher = self.matcher();
            let step = self.plan(&mut matcher, is_ready);
            if matcher.all_decoded()
                && self.resource.has_handler(|kind| matches!(kind, HandlerKind::Delete { .. }))
            {
                self.worker_state.decodable = Some(self.stored.json.text());
            }
            match step {
                // Plan on the reply without `catch_up`, so that an intent is followed by its
                // attempt.
                Step::Write(write) => {
                    drop(matcher);
                    match self.write(&write).await {
                        Err((_, Recovery::Reread(time))) if time > clock::now() => {
                            return End::Wait(Some(time));
                        }
                        _ => continue,
                    }
                }
                Step::StopDaemon(index) => self.stop_daemon(index),
                Step::Run(_) | Step::StartDaemon(_) if self.is_draining() => {
                    let unsaved = !self.worker_state.memory.is_saved();
                    return End::Wait(unsaved.then(|| clock::now() + LAST_WRITE_POLL));
                }
                Step::Run(run) => self.run_handler(run, &mut matcher).await,
                Step::StartDaemon(run) => self.start_daemon(run, &mut matcher),
                Step::Wait(_) | Step::Forget
                    if !self.events.is_empty() && !self.is_draining() && is_ready =>
                {
                    self.deliver_events().await
                }
                Step::Forget if !self.events.is_empty() && !is_ready => return End::Wait(None),
                Step::Wait(requeue_at) if !self.catch_up() => return End::Rest(requeue_at),
                Step::Wait(_) => {}
                Step::Forget => return End::Forget,
            }
            self.catch_up();
        }
        if self.is_ready() {
            self.deliver_events().await;
        }
        End::Yield
    }

    /// Whether new work is left to the Lease's next holder. A deleted object's is not: that replica
    /// will not see it.
    fn is_draining(&self) -> bool {
        self.presence != Presence::Gone && self.lease.stopping.is_cancelled()
    }

    /// Calls the planner, and publishes its notices as log lines and Events.
    fn planner<T>(&mut self, ask: impl FnOnce(&mut Planner<'_>, &Object) -> T) -> T {
        let mut notices: Vec<Notice> = Vec::new();
        let status_subresource =
            self.resource.served().is_some_and(|served| served.status_subresource);
        let (rules, memory) = (&self.resource.rules, &mut self.worker_state.memory);
        let mut planner =
            Planner { rules, memory, now: clock::now(), status_subresource, notices: &mut notices };
        let answer = ask(&mut planner, &self.object);
        for notice in notices {
            match &mut self.prediction {
                Some(prediction) => prediction.note(notice),
                None => report::publish(self.cluster, self.resource, &self.object, notice),
            }
        }
        answer
    }

    fn matcher(&self) -> ObjectMatcher<'a> {
        let leaving = self.object.is_deleting() || self.presence == Presence::Gone;
        let decodable = self.worker_state.decodable.clone().filter(|_| leaving);
        ObjectMatcher::new(
            &self.functions.handlers,
            self.stored.json.text(),
            decodable,
            &self.object,
        )
    }

    fn set_state(&mut self, stored: StoredObject) {
        self.object = Arc::new(Object::shared(&stored.json.text()));
        self.stored = stored;
    }

    /// Reads the entry's newest state and its inbox. Returns whether there was anything new.
    fn catch_up(&mut self) -> bool {
        let take_events = self.events.is_empty();
        let delta = self.entry.with_tracked(&self.uid, |tracked| {
            let mut inbox = tracked.inbox.take();
            // New events stay in the bounded inbox until those already taken are delivered.
            if let Some(inbox) =
                inbox.as_mut().filter(|inbox| !take_events && !inbox.events.is_empty())
            {
                tracked.inbox().events = std::mem::take(&mut inbox.events);
            }
            self.worker_state.memory.note_cascade(tracked.cascade);
            (tracked.newest.clone(), tracked.presence, inbox)
        });
        let Some((newest, presence, inbox)) = delta else { return false };
        let changed =
            newest.version != self.stored.version || presence != self.presence || inbox.is_some();
        if newest.version != self.stored.version {
            self.set_state(newest);
        } else {
            // Share the store's copy of the bytes, and free ours.
            self.stored = newest;
        }
        self.worker_state.stale |= presence == Presence::FilteredOut && self.presence != presence;
        self.presence = presence;
        self.planner(|planner, _| planner.set_in_scope(presence != Presence::OutOfScope));
        if presence == Presence::Gone {
            self.worker_state.memory.mark_gone();
        }
        if let Some(inbox) = inbox {
            self.read_inbox(*inbox);
        }
        changed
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
        self.worker_state.must_claim_children |= must_claim_children;
        if !checkpoints.is_empty() {
            self.worker_state
                .handler_resources
                .get_or_insert_default()
                .checkpoints
                .extend(checkpoints);
        }
        let rules = &self.resource.rules;
        if let Some(first) = first {
            self.planner(|planner, _| planner.recall(&Object::shared(&first.json.text())));
        }
        self.events.extend(events);
        if events_dropped > 0 {
            let _entered = span(&self.object, "").entered();
            tracing::warn!("`on::event` cannot keep up; {events_dropped} events were dropped");
        }
        let mut triggers: BTreeMap<_, _> =
            triggers.into_iter().map(|(index, why)| ((index, false), why)).collect();
        for (change, why) in children {
            let author = self
                .worker_state
                .handler_resources
                .as_ref()
                .and_then(|kept| kept.own_writes.take(change));
            // The sweep's handler also puts marks on children, and reconcilers run after that
            // anyway.
            if rules.handlers.iter().any(|handler| {
                matches!(handler.kind, HandlerKind::Sweep) && Some(&handler.key) == author.as_ref()
            }) {
                continue;
            }
            for (index, handler) in rules.indexed() {
                if matches!(handler.kind, HandlerKind::Reconcile)
                    && Some(&handler.key) != author.as_ref()
                {
                    triggers.insert((index, author.is_some()), why.clone());
                }
            }
        }
        for ((index, is_from_own_handler), why) in triggers {
            self.planner(|planner, _| planner.trigger(index, why, is_from_own_handler));
        }
        for (daemon, patch) in daemon_edits {
            self.planner(|planner, _| planner.edited(daemon, vec![patch]));
        }
        for (run, seen, outcome) in daemons_ended {
            if let Some(resources) = &mut self.worker_state.handler_resources {
                resources.daemons.retain(|(index, _)| *index != run.handler);
            }
            self.planner(|planner, _| planner.finished(&run, &seen, outcome));
        }
    }

    async fn write(&mut self, write: &Write) -> Result<(), (Failure, Recovery)> {
        let _permit = if self.stored.json.len() >= LARGE_OBJECT {
            // What was decoded of it would be a second copy in each worker that waits.
            self.set_state(self.stored.clone());
            self.cluster.api.large_write_permit().await
        } else {
            None
        };
        self.lease.check().await;
        let written = match self.prediction.as_ref().map(|prediction| prediction.live.clone()) {
            Some(live) => Box::pin(self.write_in_memory(&live, write)).await,
            None => {
                write::patch(&self.cluster.api, self.resource, self.entry, &self.object, write)
                    .await
            }
        };
        match written {
            Ok(stored) => {
                let before = self.object.clone();
                self.set_state(stored);
                self.planner(|planner, after| planner.written(write, &before, after));
                if let Some(state) = write.state_after(&before) {
                    let json = state.value().to_string().into_bytes().into();
                    self.set_state(StoredObject { json, version: before.version() });
                }
                Ok(())
            }
            Err(failure) => {
                let recovery =
                    self.planner(|planner, object| planner.write_failed(write, object, &failure));
                self.worker_state.stale = recovery != Recovery::Replan;
                Err((failure, recovery))
            }
        }
    }

    /// Reads the object from the server. The error is the time at which to retry.
    async fn reread(&mut self) -> Result<(), Time> {
        match write::reread(&self.cluster.api, self.resource, self.entry, &self.uid).await {
            Ok(stored) => self.set_state(stored),
            Err(failure) if *failure.cause() == Cause::Gone => {
                self.resource.store.on_not_found(self.entry, &self.uid);
                self.catch_up();
                // No watch will say so.
                if self.presence == Presence::OutOfScope {
                    self.worker_state.memory.mark_gone();
                }
            }
            Err(failure) => {
                return Err(
                    self.planner(|planner, object| planner.read_failed(object.uid(), &failure))
                );
            }
        }
        self.worker_state.stale = false;
        Ok(())
    }
}
