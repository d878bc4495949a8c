//! Carries out what the planner says. A worker holds an object for one turn: until there is nothing
//! to do but wait.

mod attempt;
mod daemon;
mod report;
mod write;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use operator_core::{
    failure::{Cause, Failure},
    object::Object,
    plan::{EventKind, Handler, Kind, Memory, Notice, Planner, Recovery, Step, Write},
    time::Time,
};

use crate::{
    clock,
    cluster::{Cluster, Resource},
    handler::{Env, span},
    ownership::Term,
    registry::{Functions, Judgement, Registry},
    store::{Inbox, Lane, Mind, Presence, Slot, Stored},
};

/// After this many steps, an object that is still busy goes to the back of the queue.
const STEPS_PER_TURN: usize = 32;
/// During a drain, how often an object is looked at whose outcome has yet to land.
const LAST_WRITE_POLL: Duration = Duration::from_millis(250);

struct Turn<'a> {
    env: &'a Env,
    registry: &'a Arc<Registry>,
    cluster: &'a Arc<Cluster>,
    watched: &'a Resource,
    functions: &'a Functions,
    slot: &'a Arc<Slot>,
    term: Arc<Term>,
    uid: Arc<str>,
    mind: Box<Mind>,
    /// The state that is planned on.
    stored: Stored,
    object: Arc<Object>,
    presence: Presence,
    events: VecDeque<(EventKind, Stored)>,
}

enum End {
    Wait(Option<Time>),
    Yield,
    Forget,
}

pub(crate) async fn work(env: Env, registry: Arc<Registry>) {
    let cluster = &env.cluster;
    loop {
        let slot = cluster.queue.next().await;
        let mut alarm = None;
        if let Some(mut turn) = Turn::begin(&env, &registry, &slot) {
            let term = turn.term.clone();
            alarm = term.fence(turn.play()).await.and_then(|end| turn.end(end));
        }
        cluster.queue.release(&slot, alarm);
    }
}

impl<'a> Turn<'a> {
    fn begin(env: &'a Env, registry: &'a Arc<Registry>, slot: &'a Arc<Slot>) -> Option<Self> {
        let cluster = &env.cluster;
        let watched = &cluster.resources[slot.resource];
        let mut state = slot.lock();
        let life = state.oldest().filter(|life| life.is_ours())?;
        let term = life.term.clone()?;
        let knows_children =
            || watched.child_kinds.iter().all(|kind| cluster.resources[*kind].is_listed_since(term.began));
        let is_left_to_others = term.stopping.is_cancelled() && life.presence != Presence::Gone;
        if !life.visited && (is_left_to_others || !cluster.is_ready_for(watched) || !knows_children()) {
            return None;
        }
        let is_first = !life.visited;
        life.visited = true;
        let fresh = || {
            Box::new(Mind {
                memory: Memory::new(life.existed_at_start),
                decodable: None,
                stale: false,
                belongings: None,
            })
        };
        let mut mind = life.mind.take().unwrap_or_else(fresh);
        // The watch no longer tells us about it.
        mind.stale |= life.presence == Presence::OutOfSight;
        let (uid, stored, presence) = (life.uid.clone(), life.newest.clone(), life.presence);
        drop(state);
        let object = Arc::new(Object::parse(&stored.json));
        if is_first {
            report::notice_kopf(cluster, watched, &object);
        }
        Some(Self {
            env,
            registry,
            cluster,
            watched,
            functions: &registry.by_resource[slot.resource],
            slot,
            term,
            uid,
            mind,
            stored,
            object,
            presence,
            events: VecDeque::new(),
        })
    }

    fn end(mut self, end: End) -> Option<Time> {
        let trouble = self.planner(|planner, object| planner.trouble(object));
        let Self { cluster, watched, slot, uid, mind, mut events, .. } = self;
        if let End::Forget = end {
            if watched.store.forget(slot, &uid) {
                cluster.queue.wake(slot, Lane::Live);
            }
            return None;
        }
        slot.with_life(&uid, |life| {
            (life.mind, life.trouble) = (Some(mind), trouble);
            if !events.is_empty() {
                events.append(&mut life.inbox().events);
                life.inbox().events = events;
            }
        });
        match end {
            End::Wait(alarm) => alarm,
            _ => {
                cluster.queue.wake(slot, Lane::Timed);
                None
            }
        }
    }

    async fn play(&mut self) -> End {
        self.catch_up();
        for _ in 0..STEPS_PER_TURN {
            // A step may await nothing, and a worker that never yields would starve the watches.
            tokio::task::coop::consume_budget().await;
            self.term.check().await;
            if self.mind.stale
                && self.presence != Presence::Gone
                && let Err(retry) = self.reread().await
            {
                return End::Wait(Some(retry));
            }
            if self.presence == Presence::Vanished {
                return End::Wait(None);
            }
            let mut judgement = self.judgement();
            let step = self.planner(|planner, object| planner.plan(object, &mut judgement));
            if judgement.all_decoded() && self.watched.has_handler(|kind| matches!(kind, Kind::Delete { .. }))
            {
                self.mind.decodable = Some(self.stored.json.clone());
            }
            match step {
                // The reply is planned on as it is, so that an intent is followed by its attempt.
                Step::Write(write) => match self.write(&write).await {
                    Err((_, Recovery::Reread(time))) if time > clock::now() => return End::Wait(Some(time)),
                    _ => continue,
                },
                Step::StopDaemon(index) => self.stop_daemon(index),
                Step::Run(_) | Step::StartDaemon(_) if self.is_draining() => {
                    return End::Wait((!self.mind.memory.is_saved()).then(|| clock::now() + LAST_WRITE_POLL));
                }
                Step::Run(run) => self.run(run, &mut judgement).await,
                Step::StartDaemon(run) => self.start_daemon(run, &mut judgement),
                Step::Wait(_) | Step::Forget if !self.events.is_empty() && !self.is_draining() => {
                    self.deliver_events().await
                }
                Step::Wait(alarm) if !self.catch_up() => return End::Wait(alarm),
                Step::Wait(_) => {}
                Step::Forget => return End::Forget,
            }
            self.catch_up();
        }
        self.deliver_events().await;
        End::Yield
    }

    /// Whether new work is left to whoever comes next. Nobody after us will see an object that is gone.
    fn is_draining(&self) -> bool {
        self.presence != Presence::Gone && self.term.stopping.is_cancelled()
    }

    /// Asks the planner, and tells people what it has to say.
    fn planner<T>(&mut self, ask: impl FnOnce(&mut Planner<'_>, &Object) -> T) -> T {
        let mut notices: Vec<Notice> = Vec::new();
        let status_subresource = self.watched.served().is_some_and(|served| served.status_subresource);
        let mut planner = Planner {
            rules: &self.watched.rules,
            memory: &mut self.mind.memory,
            now: clock::now(),
            status_subresource,
            notices: &mut notices,
        };
        let answer = ask(&mut planner, &self.object);
        notices.into_iter().for_each(|notice| report::tell(self.cluster, self.watched, &self.object, notice));
        answer
    }

    fn judgement(&self) -> Judgement<'a> {
        let leaving = self.object.is_deleting() || self.presence == Presence::Gone;
        Judgement::new(
            &self.functions.handlers,
            self.stored.json.clone(),
            self.mind.decodable.clone().filter(|_| leaving),
            &self.object,
        )
    }

    fn adopt(&mut self, stored: Stored) {
        self.object = Arc::new(Object::parse(&stored.json));
        self.stored = stored;
    }

    /// Takes in what has come since the last look. Returns whether there was anything.
    fn catch_up(&mut self) -> bool {
        let take_events = self.events.is_empty();
        let news = self.slot.with_life(&self.uid, |life| {
            let mut inbox = life.inbox.take();
            // Events stay where their number is bounded until those in hand are delivered.
            if let Some(inbox) = inbox.as_mut().filter(|inbox| !take_events && !inbox.events.is_empty()) {
                life.inbox().events = std::mem::take(&mut inbox.events);
            }
            if life.orphaning {
                self.mind.memory.note_orphaning();
            }
            (life.newest.clone(), life.presence, inbox)
        });
        let Some((newest, presence, inbox)) = news else { return false };
        let changed = newest.version != self.stored.version || presence != self.presence || inbox.is_some();
        if newest.version != self.stored.version {
            self.adopt(newest);
        } else {
            // One copy of the bytes is enough.
            self.stored = newest;
        }
        self.mind.stale |= presence == Presence::OutOfSight && self.presence != presence;
        self.presence = presence;
        if presence == Presence::Gone {
            self.mind.memory.depart();
        }
        inbox.into_iter().for_each(|inbox| self.read_inbox(*inbox));
        changed
    }

    fn read_inbox(&mut self, inbox: Inbox) {
        let Inbox { first, events, events_dropped, pokes, children, daemon_edits, daemons_ended } = inbox;
        let rules = &self.watched.rules;
        if let Some(first) = first {
            self.planner(|planner, _| planner.recall(&Object::parse(&first.json)));
        }
        self.events.extend(events);
        if events_dropped > 0 {
            span(&self.object, "").in_scope(|| {
                tracing::warn!("`on::event` cannot keep up; {events_dropped} events were dropped")
            });
        }
        let mut pokes: BTreeSet<_> = pokes.into_iter().map(|index| (index, false)).collect();
        for version in children {
            let author = version.and_then(|version| self.mind.belongings.as_ref()?.own_writes.take(version));
            let woken = |handler: &Handler| {
                matches!(handler.kind, Kind::Reconcile) && Some(&handler.key) != author.as_ref()
            };
            pokes.extend(
                rules
                    .indexed()
                    .filter(|(_, handler)| woken(handler))
                    .map(|(index, _)| (index, author.is_some())),
            );
        }
        for (index, is_echo) in pokes {
            self.planner(|planner, _| planner.poke(index, is_echo));
        }
        for (daemon, patch) in daemon_edits {
            self.planner(|planner, _| planner.edited(daemon, vec![patch]));
        }
        for (run, seen, outcome) in daemons_ended {
            self.mind
                .belongings
                .iter_mut()
                .for_each(|belongings| belongings.daemons.retain(|(index, _)| *index != run.handler));
            self.planner(|planner, _| planner.finished(&run, &seen, outcome));
        }
    }

    async fn write(&mut self, write: &Write) -> Result<(), (Failure, Recovery)> {
        self.term.check().await;
        match write::patch(&self.cluster.api, self.watched, self.slot, &self.uid, write).await {
            Ok(stored) => {
                let before = self.object.clone();
                self.adopt(stored);
                self.planner(|planner, after| planner.written(write, &before, after));
                Ok(())
            }
            Err(failure) => {
                let recovery = self.planner(|planner, object| planner.write_failed(write, object, &failure));
                self.mind.stale = recovery != Recovery::Replan;
                Err((failure, recovery))
            }
        }
    }

    /// An error is the time to try again.
    async fn reread(&mut self) -> Result<(), Time> {
        match write::reread(&self.cluster.api, self.watched, self.slot, &self.uid).await {
            Ok(stored) => self.adopt(stored),
            Err(failure) if *failure.cause() == Cause::Gone => {
                self.watched.store.vanish(self.slot, &self.uid);
                self.catch_up();
            }
            Err(failure) => {
                return Err(self.planner(|planner, object| planner.read_failed(object.uid(), &failure)));
            }
        }
        self.mind.stale = false;
        Ok(())
    }
}
